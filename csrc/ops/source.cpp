#include "ops/source.h"

#include <ATen/OpMathType.h>

#include "ops/codec.h"
#include "ops/operator.h"

namespace tfp8::ops {

CheckedSource checked_source(at::TensorList input, at::IntArrayRef producer,
                             const OptionalTensor& aux, const OptionalTensor& gain,
                             const OptionalTensor& shift, const OptionalTensor& keep) {
  TORCH_CHECK_VALUE(!input.empty(), "input must hold at least one matrix");
  const Tensor& first = input.front();
  check_floating(first, "input");
  const at::Device device = first.device();
  SourceTensors tensors = decode_producer(producer);
  const bool beside = tensors.side_by_side;
  c10::SymInt total = 0;
  for (const Tensor& part : input) {
    check_matrix(part, "input");
    check_shape(part, "a part of the input",
                {(beside ? first : part).sym_size(0), (beside ? part : first).sym_size(1)}, device);
    check_dtype(part, "a part of the input", first.scalar_type());
    total += part.sym_size(beside ? 1 : 0);
  }
  c10::SymInt rows = beside ? first.sym_size(0) : total;
  c10::SymInt cols = beside ? total : first.sym_size(1);

  const bool has_halves = tensors.producer == Producer::ActivationGrad && tensors.gated;
  TORCH_CHECK_VALUE(has_halves || tensors.half == Half::Both, "producer ", producer,
                    " has no halves");
  tensors.parts = input.vec();
  tensors.aux = aux.value_or(Tensor());
  tensors.gain = gain.value_or(Tensor());
  tensors.shift = shift.value_or(Tensor());
  tensors.keep = keep.value_or(Tensor());
  const bool norm = tensors.producer == Producer::Norm;
  const bool gather = tensors.producer == Producer::Gather;
  TORCH_CHECK_VALUE(
      tensors.aux.defined() == (norm || gather || tensors.producer == Producer::ActivationGrad) &&
          (gather || tensors.gain.defined() == norm) && (norm || !tensors.shift.defined()),
      "aux, gain and shift do not match producer ", producer);
  if (gather) {
    TORCH_CHECK_VALUE(input.size() == 1, "a gather reads one matrix, not ", input.size());
    rows = tensors.aux.sym_numel();
    check_shape(tensors.aux, "the rows' tokens", {rows}, device);
    check_dtype(tensors.aux, "the rows' tokens", at::kInt);
    if (tensors.gain.defined()) {
      check_shape(tensors.gain, "the rows' weights", {rows}, device);
      check_dtype(tensors.gain, "the rows' weights", at::toOpMathType(first.scalar_type()));
    }
  } else if (norm) {
    check_shape(tensors.aux, "the norm's statistics", {rows, 2}, device);
    check_dtype(tensors.aux, "the norm's statistics", at::toOpMathType(first.scalar_type()));
    check_shape(tensors.gain, "the norm's weight", {cols}, device);
    if (tensors.shift.defined()) check_shape(tensors.shift, "the norm's bias", {cols}, device);
  } else if (tensors.producer != Producer::Identity) {
    TORCH_CHECK_VALUE(!tensors.gated || cols % 2 == 0,
                      "a gated activation needs an even width, not ", cols);
    const c10::SymInt width = tensors.gated ? cols / 2 : cols;
    if (tensors.producer == Producer::Activation) {
      cols = width;
    } else {
      check_shape(tensors.aux, "the activation's gradient", {rows, width}, device);
      check_dtype(tensors.aux, "the activation's gradient", first.scalar_type());
      if (tensors.half != Half::Both) cols = width;
    }
  }
  if (tensors.keep.defined()) {
    check_shape(tensors.keep, "keep", {rows}, device);
    check_dtype(tensors.keep, "keep", at::kBool);
  }
  return {std::move(tensors), std::move(rows), std::move(cols)};
}

}  // namespace tfp8::ops
