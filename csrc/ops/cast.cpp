// cast, cast_recording and produce.
#include "ops/operator.h"
#include "ops/portable.h"
#include "ops/selection.h"
#include "ops/source.h"

namespace tfp8::ops {
namespace {

using Tensors4 = std::tuple<Tensor, Tensor, Tensor, Tensor>;

CastResult allocate(const CheckedSource& source, const CastOutputs& outputs) {
  const at::TensorOptions bytes = source.first().options().dtype(at::kByte);
  const c10::SymInt rows = sym_padded(source.rows);
  const c10::SymInt cols = sym_padded(source.cols);
  CastResult result;
  if (outputs.data) result.data = at::empty_symint({rows, cols}, bytes);
  if (outputs.transposed) result.transposed = at::empty_symint({cols, rows}, bytes);
  if (outputs.sums) result.sums = at::empty_symint({source.cols}, bytes.dtype(outputs.sums));
  result.record = at::empty({kRecordSize}, bytes.dtype(at::kFloat));
  return result;
}

CastResult cast_natively(const Backend& backend, CheckedSource& source, const ScaleRule& rule,
                         const Tensor& stored, bool measure, bool record,
                         const CastOutputs& outputs) {
  CastResult result = allocate(source, outputs);
  const Tensor aligned = packed(stored);
  Cast cast{.source = source.native(),
            .rule = rule,
            .stored = pointer<ScaleRecord>(aligned),
            .running_amax = record ? pointer<float>(stored) + kAmax * stored.stride(0) : nullptr,
            .measure = measure,
            .record = pointer<ScaleRecord>(result.record),
            .data = pointer<uint8_t>(result.data),
            .transposed = pointer<uint8_t>(result.transposed),
            .column_sums = pointer(result.sums),
            .sums_dtype = dtype_of(outputs.sums.value_or(at::kFloat), "the column sums"),
            .scratch = nullptr};
  Tensor scratch;
  const int64_t floats =
      backend.cast_scratch(cast.source.rows, cast.source.cols, outputs.sums.has_value());
  if (floats > 0) scratch = at::empty({floats}, result.record.options());
  cast.scratch = pointer<float>(scratch);
  backend.cast(cast);
  return result;
}

Tensors4 run_cast(CheckedSource source, const ScaleRule& rule, const Tensor& stored, bool measure,
                  bool record, const CastOutputs& outputs) {
  const at::Device device = source.first().device();
  dtype_of(source.first().scalar_type(), "an FP8 cast's input");
  TORCH_CHECK_VALUE(stored.defined() == (rule.source != ScaleSource::Measured), "scale source ",
                    static_cast<int>(rule.source), stored.defined() ? " takes no" : " needs a",
                    " stored scale");
  TORCH_CHECK_VALUE(measure || rule.source == ScaleSource::Stored, "scale source ",
                    static_cast<int>(rule.source), " needs measure=True");
  if (stored.defined()) check_record(stored, "the stored scale", device);

  const c10::DeviceGuard guard(device);
  CastResult result;
  if (device.is_meta()) {
    result = allocate(source, outputs);
  } else if (const Backend* backend = backend_for(device)) {
    result = cast_natively(*backend, source, rule, stored, measure, record, outputs);
  } else {
    result = portable::cast(source.tensors, rule, stored, measure, record, outputs);
  }
  const auto or_empty = [&](const Tensor& tensor) {
    return tensor.defined() ? tensor : at::empty({0}, result.record.options());
  };
  return {or_empty(result.data), or_empty(result.transposed), result.record, or_empty(result.sums)};
}

Tensors4 cast_kernel(at::TensorList input, at::IntArrayRef rule, const OptionalTensor& stored,
                     bool measure, bool data, bool transposed, std::optional<at::ScalarType> sums,
                     at::IntArrayRef producer, const OptionalTensor& aux,
                     const OptionalTensor& gain, const OptionalTensor& shift,
                     const OptionalTensor& keep) {
  return run_cast({input, producer, aux, gain, shift, keep}, parse_rule(rule),
                  stored.value_or(Tensor()), measure, false, {data, transposed, sums});
}

// Apart from `cast` so that only calls which change state are declared to.
Tensors4 cast_recording_kernel(at::TensorList input, at::IntArrayRef rule, const Tensor& state,
                               bool data, bool transposed, std::optional<at::ScalarType> sums,
                               at::IntArrayRef producer, const OptionalTensor& aux,
                               const OptionalTensor& gain, const OptionalTensor& shift,
                               const OptionalTensor& keep) {
  return run_cast({input, producer, aux, gain, shift, keep}, parse_rule(rule), state, true, true,
                  {data, transposed, sums});
}

Tensor produce_kernel(at::TensorList input, at::IntArrayRef producer, const OptionalTensor& aux,
                      const OptionalTensor& gain, const OptionalTensor& shift,
                      const OptionalTensor& keep) {
  CheckedSource source(input, producer, aux, gain, shift, keep);
  const c10::DeviceGuard guard(source.first().device());
  Tensor out = at::empty_symint({source.rows, source.cols}, source.first().options());
  if (out.is_meta() || out.numel() == 0) return out;
  const Backend* backend = backend_for(out.device(), out.scalar_type());
  if (backend == nullptr) return out.copy_(portable::produce(source.tensors));
  backend->produce(source.native(), out.data_ptr());
  return out;
}

CastResult dispatch_cast(const SourceTensors& source, const ScaleRule& rule, const Tensor& stored,
                         bool measure, bool record, const CastOutputs& outputs) {
  static const auto plain = find_operator<decltype(cast_kernel)>("transformer_fp8::cast");
  static const auto recording =
      find_operator<decltype(cast_recording_kernel)>("transformer_fp8::cast_recording");
  const std::array<int64_t, kRuleSize> fields = {static_cast<int64_t>(rule.format),
                                                 static_cast<int64_t>(rule.source), rule.margin,
                                                 rule.power_of_two};
  const auto call = [&](const auto& op, const auto&... scale) {
    return op.call(source.parts, fields, scale..., outputs.data, outputs.transposed, outputs.sums,
                   producer_argument(source), optional(source.aux), optional(source.gain),
                   optional(source.shift), optional(source.keep));
  };
  auto [data, transposed, scale, sums] =
      record ? call(recording, stored) : call(plain, optional(stored), measure);
  return {std::move(data), std::move(transposed), std::move(scale), std::move(sums)};
}

}  // namespace

ScaleRule parse_rule(at::IntArrayRef rule) {
  TORCH_CHECK_VALUE(rule.size() == kRuleSize, "rule must have 4 entries, not ", rule);
  return {parse_format(rule[0]), parse_enum(rule[1], ScaleSource::Guarded, "scale source"),
          parse_margin(rule[2]), rule[3] != 0};
}

CastResult cast(const SourceTensors& source, const ScaleRule& rule, const Tensor& stored,
                bool record, CastOutputs outputs) {
  return dispatch_cast(source, rule, stored, true, record, outputs);
}

CastResult cast_again(const SourceTensors& source, Format format, const Tensor& record,
                      CastOutputs outputs) {
  return dispatch_cast(source, {format, ScaleSource::Stored, 0, false}, record, false, false,
                       outputs);
}

Tensor produce(const SourceTensors& source) {
  static const auto op = find_operator<decltype(produce_kernel)>("transformer_fp8::produce");
  return op.call(source.parts, producer_argument(source), optional(source.aux),
                 optional(source.gain), optional(source.shift), optional(source.keep));
}

TORCH_LIBRARY(transformer_fp8, library) {
  const std::string tail =
      std::string("bool data=True, bool transposed=False, ScalarType? sums=None, ") +
      kSourceArguments + ") -> (Tensor, Tensor, Tensor, Tensor)";
  define<cast_kernel>(
      library, "cast",
      "(Tensor[] input, int[] rule, Tensor? stored=None, bool measure=True, " + tail);
  define<cast_recording_kernel>(library, "cast_recording",
                                "(Tensor[] input, int[] rule, Tensor(a!) state, " + tail);
  define<produce_kernel>(library, "produce",
                         std::string("(Tensor[] input, ") + kSourceArguments + ") -> Tensor");
}

}  // namespace tfp8::ops
