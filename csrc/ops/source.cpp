#include "ops/source.h"

#include <ATen/OpMathType.h>

#include "ops/operator.h"

namespace tfp8::ops {

std::array<int64_t, 4> producer_argument(const SourceTensors& source) {
  return {static_cast<int64_t>(source.producer), static_cast<int64_t>(source.activation),
          source.gated, source.zero_centered};
}

CheckedSource::CheckedSource(at::TensorList input, at::IntArrayRef producer,
                             const OptionalTensor& aux, const OptionalTensor& gain,
                             const OptionalTensor& shift, const OptionalTensor& keep)
    : tensors{.parts = input.vec(),
              .aux = aux.value_or(Tensor()),
              .gain = gain.value_or(Tensor()),
              .shift = shift.value_or(Tensor()),
              .keep = keep.value_or(Tensor())} {
  TORCH_CHECK_VALUE(!input.empty(), "input must hold at least one matrix");
  check_floating(first(), "input");
  const at::Device device = first().device();
  for (const Tensor& part : input) {
    check_matrix(part, "input");
    check_shape(part, "a part of the input", {part.sym_size(0), first().sym_size(1)}, device);
    check_dtype(part, "a part of the input", first().scalar_type());
    rows += part.sym_size(0);
  }
  cols = first().sym_size(1);

  if (!producer.empty()) {
    TORCH_CHECK_VALUE(producer.size() == 4, "producer must have 4 entries, not ", producer);
    tensors.producer = parse_enum(producer[0], Producer::ActivationGrad, "producer");
    tensors.activation = parse_enum(producer[1], Activation::Sigmoid, "activation");
    tensors.gated = producer[2] != 0;
    tensors.zero_centered = producer[3] != 0;
  }
  const bool norm = tensors.producer == Producer::Norm;
  TORCH_CHECK_VALUE(
      tensors.aux.defined() == (norm || tensors.producer == Producer::ActivationGrad) &&
          tensors.gain.defined() == norm && (norm || !tensors.shift.defined()),
      "aux, gain and shift do not match producer ", producer);
  if (norm) {
    check_shape(tensors.aux, "the norm's statistics", {rows, 2}, device);
    check_dtype(tensors.aux, "the norm's statistics", at::toOpMathType(first().scalar_type()));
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
      check_dtype(tensors.aux, "the activation's gradient", first().scalar_type());
    }
  }
  if (tensors.keep.defined()) {
    check_shape(tensors.keep, "keep", {rows}, device);
    check_dtype(tensors.keep, "keep", at::kBool);
  }
}

Source CheckedSource::native() {
  std::vector<Tensor>& parts = tensors.parts;
  if (parts.size() > kMaxParts) parts = {at::cat(parts)};
  const bool strided = parts.size() == 1 && parts[0].stride(1) == 1;
  if (!strided) {
    for (Tensor& part : parts) part = part.contiguous();
  }
  for (Tensor* tensor : {&tensors.aux, &tensors.gain, &tensors.shift, &tensors.keep}) {
    if (tensor->defined()) *tensor = tensor->contiguous();
  }

  Source source{};
  source.dtype = dtype_of(first().scalar_type(), "input");
  source.rows = rows.expect_int();
  source.cols = cols.expect_int();
  source.stride = strided ? first().stride(0) : first().size(1);
  int64_t start = 0;
  for (size_t i = 0; i < kMaxParts; ++i) {
    source.part_start[i] = start;
    if (i >= parts.size()) continue;
    source.part[i] = parts[i].data_ptr();
    start += parts[i].size(0);
  }
  source.keep = pointer<uint8_t>(tensors.keep);
  source.producer = tensors.producer;
  source.activation = tensors.activation;
  source.gated = tensors.gated;
  source.grad = pointer(tensors.aux);
  source.stats = pointer<RowStats>(tensors.aux);
  source.gain = vector_of(tensors.gain, "the norm's weight");
  source.shift = vector_of(tensors.shift, "the norm's bias");
  source.gain_offset = tensors.zero_centered ? 1 : 0;
  return source;
}

}  // namespace tfp8::ops
