// The casts with one scale (cast, cast_recording, cast_halves), raise_amax and produce.
#include <mutex>

#include "backends/backend.h"
#include "ops/codec.h"
#include "ops/operator.h"
#include "ops/scale_lock.h"
#include "ops/selection.h"
#include "ops/source.h"

namespace tfp8::ops {
namespace {

using Tensors4 = std::tuple<Tensor, Tensor, Tensor, Tensor>;

void check_cast(const CheckedSource& source, const CastSpec& spec, const StoredScale& stored) {
  dtype_of(source.first().scalar_type(), "an FP8 cast's input");
  TORCH_CHECK_VALUE(source.tensors.producer != Producer::Gather,
                    "gathered rows cannot be cast with one scale: use cast_blocks");
  const bool has_stored = stored.record.defined();
  TORCH_CHECK_VALUE(has_stored == (spec.source != ScaleSource::Measured), "scale source ",
                    static_cast<int>(spec.source), has_stored ? " takes no" : " needs a",
                    " stored scale");
  TORCH_CHECK_VALUE(stored.measure || spec.source == ScaleSource::Stored, "scale source ",
                    static_cast<int>(spec.source), " needs measure=True");
  if (has_stored) check_record(stored.record, "the stored scale", source.first().device());
}

CastResult meta_cast(const CheckedSource& source, const CastSpec& spec,
                     const CastOutputs& outputs) {
  CastResult result = allocate_cast(source, spec, outputs);
  if (outputs.sums) {
    result.sums = at::empty_symint({source.cols}, source.first().options().dtype(outputs.sums));
  }
  return result;
}

Tensors4 flattened(const CastResult& result) {
  const auto or_empty = [&](const Tensor& tensor) {
    return tensor.defined() ? tensor : at::empty({0}, result.straight.scales.options());
  };
  return {or_empty(result.straight.data), or_empty(result.transposed.data), result.straight.scales,
          or_empty(result.sums)};
}

CastResult unflattened(Tensors4 tensors, const CastSpec& spec) {
  auto& [data, transposed, record, sums] = tensors;
  return {{std::move(data), record, spec}, {std::move(transposed), record, spec}, std::move(sums)};
}

Tensors4 run_cast(const CheckedSource& source, at::IntArrayRef rule, const StoredScale& stored,
                  const CastOutputs& outputs) {
  const CastSpec spec = decode_rule(rule, Grain::Tensor);
  check_cast(source, spec, stored);
  const at::Device device = source.first().device();
  if (device.is_meta()) return flattened(meta_cast(source, spec, outputs));
  const c10::DeviceGuard guard(device);
  const Backend& backend = backend_for(device);
  const std::shared_lock lock(scale_lock());
  return flattened(backend.cast(source, spec, stored, outputs));
}

Tensors4 cast_kernel(at::TensorList input, at::IntArrayRef rule, const OptionalTensor& stored,
                     bool measure, bool data, bool transposed, std::optional<at::ScalarType> sums,
                     at::IntArrayRef producer, const OptionalTensor& aux,
                     const OptionalTensor& gain, const OptionalTensor& shift,
                     const OptionalTensor& keep) {
  return run_cast(checked_source(input, producer, aux, gain, shift, keep), rule,
                  {.record = stored.value_or(Tensor()), .measure = measure},
                  {data, transposed, sums});
}

// Apart from `cast` so that only calls which change state are declared to.
Tensors4 cast_recording_kernel(at::TensorList input, at::IntArrayRef rule, const Tensor& state,
                               bool data, bool transposed, std::optional<at::ScalarType> sums,
                               at::IntArrayRef producer, const OptionalTensor& aux,
                               const OptionalTensor& gain, const OptionalTensor& shift,
                               const OptionalTensor& keep) {
  return run_cast(checked_source(input, producer, aux, gain, shift, keep), rule,
                  {.record = state, .raise_amax = true}, {data, transposed, sums});
}

using Tensors8 = decltype(std::tuple_cat(Tensors4(), Tensors4()));

// The outputs of `cast` for the gate's half of a gated activation's gradient, then for the value's.
Tensors8 cast_halves_kernel(at::TensorList input, at::IntArrayRef rule,
                            const OptionalTensor& gate_stored, const OptionalTensor& value_stored,
                            bool data, bool transposed, std::optional<at::ScalarType> sums,
                            at::IntArrayRef producer, const Tensor& aux,
                            const OptionalTensor& keep) {
  const CheckedSource source = checked_source(input, producer, aux, {}, {}, keep);
  TORCH_CHECK_VALUE(source.tensors.half != Half::Both, "producer ", producer, " names no half");
  const CastSpec spec = decode_rule(rule, Grain::Tensor);
  const CastOutputs outputs{data, transposed, sums};
  const std::array stored = {StoredScale{gate_stored.value_or(Tensor())},
                             StoredScale{value_stored.value_or(Tensor())}};
  for (const StoredScale& scale : stored) check_cast(source, spec, scale);
  const at::Device device = source.first().device();
  std::array<CastResult, 2> halves;
  if (device.is_meta()) {
    halves = {meta_cast(source, spec, outputs), meta_cast(source, spec, outputs)};
  } else {
    const c10::DeviceGuard guard(device);
    const Backend& backend = backend_for(device);
    const std::shared_lock lock(scale_lock());
    halves = backend.cast_halves(source, spec, stored, outputs);
  }
  return std::tuple_cat(flattened(halves[0]), flattened(halves[1]));
}

void raise_amax_kernel(const Tensor& state, const Tensor& record) {
  check_record(state, "the stored scale", record.device());
  check_record(record, "the scale record", record.device());
  if (state.is_meta()) return;
  const std::scoped_lock lock(scale_lock());
  state[kAmax].clamp_min_(record[kAmax]);
}

Tensor produce_kernel(at::TensorList input, at::IntArrayRef producer, const OptionalTensor& aux,
                      const OptionalTensor& gain, const OptionalTensor& shift,
                      const OptionalTensor& keep) {
  const CheckedSource source = checked_source(input, producer, aux, gain, shift, keep);
  const c10::DeviceGuard guard(source.first().device());
  Tensor out = at::empty_symint({source.rows, source.cols}, source.first().options());
  if (out.is_meta() || out.numel() == 0) return out;
  backend_for(out.device(), out.scalar_type()).produce(out, source);
  return out;
}

CastResult dispatch_cast(const SourceTensors& source, const CastSpec& spec,
                         const StoredScale& stored, const CastOutputs& outputs) {
  static const auto plain = find_operator<decltype(cast_kernel)>("transformer_fp8::cast");
  static const auto recording =
      find_operator<decltype(cast_recording_kernel)>("transformer_fp8::cast_recording");
  const auto call = [&](const auto& op, const auto&... scale) {
    return op.call(source.parts, encode_rule(spec), scale..., outputs.straight, outputs.transposed,
                   outputs.sums, encode_producer(source), optional(source.aux),
                   optional(source.gain), optional(source.shift), optional(source.keep));
  };
  return unflattened(stored.raise_amax ? call(recording, stored.record)
                                       : call(plain, optional(stored.record), stored.measure),
                     spec);
}

}  // namespace

CastResult cast(const SourceTensors& source, const CastSpec& spec, const Tensor& stored,
                bool raise_amax, CastOutputs outputs) {
  return dispatch_cast(source, spec, {.record = stored, .raise_amax = raise_amax}, outputs);
}

CastResult cast_again(const SourceTensors& source, Format format, const Tensor& record,
                      CastOutputs outputs) {
  return dispatch_cast(source, {.format = format, .source = ScaleSource::Stored},
                       {.record = record, .measure = false}, outputs);
}

std::array<CastResult, 2> cast_halves(SourceTensors source, const CastSpec& spec,
                                      const std::array<Tensor, 2>& stored, CastOutputs outputs) {
  static const auto op =
      find_operator<decltype(cast_halves_kernel)>("transformer_fp8::cast_halves");
  source.half = Half::Gate;
  const auto [a, b, c, d, e, f, g, h] = op.call(
      source.parts, encode_rule(spec), optional(stored[0]), optional(stored[1]), outputs.straight,
      outputs.transposed, outputs.sums, encode_producer(source), source.aux, optional(source.keep));
  return {unflattened({a, b, c, d}, spec), unflattened({e, f, g, h}, spec)};
}

void raise_amax(const Tensor& state, const Tensor& record) {
  static const auto op = find_operator<decltype(raise_amax_kernel)>("transformer_fp8::raise_amax");
  op.call(state, record);
}

Tensor produce(const SourceTensors& source) {
  static const auto op = find_operator<decltype(produce_kernel)>("transformer_fp8::produce");
  return op.call(source.parts, encode_producer(source), optional(source.aux), optional(source.gain),
                 optional(source.shift), optional(source.keep));
}

TORCH_LIBRARY(transformer_fp8, library) {
  define<cast_kernel>(library,
                      "cast(Tensor[] input, int[] rule, Tensor? stored=None, bool measure=True, "
                      "bool data=True, bool transposed=False, ScalarType? sums=None, "
                      "int[] producer=[], Tensor? aux=None, Tensor? gain=None, Tensor? shift=None, "
                      "Tensor? keep=None) -> (Tensor, Tensor, Tensor, Tensor)");
  define<cast_recording_kernel>(
      library,
      "cast_recording(Tensor[] input, int[] rule, Tensor(a!) state, "
      "bool data=True, bool transposed=False, ScalarType? sums=None, "
      "int[] producer=[], Tensor? aux=None, Tensor? gain=None, Tensor? shift=None, "
      "Tensor? keep=None) -> (Tensor, Tensor, Tensor, Tensor)");
  define<cast_halves_kernel>(
      library,
      "cast_halves(Tensor[] input, int[] rule, Tensor? gate_stored, Tensor? value_stored, "
      "bool data, bool transposed, ScalarType? sums, int[] producer, Tensor aux, Tensor? keep=None)"
      " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  define<raise_amax_kernel>(library, "raise_amax(Tensor(a!) state, Tensor record) -> ()");
  define<produce_kernel>(
      library,
      "produce(Tensor[] input, int[] producer=[], Tensor? aux=None, Tensor? gain=None, "
      "Tensor? shift=None, Tensor? keep=None) -> Tensor");
}

}  // namespace tfp8::ops
