// The portable backend's primitives.
#include <ATen/OpMathType.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>

#include "backends/layout.h"
#include "backends/portable/portable.h"

namespace tfp8::portable {
namespace {

Tensor widen(const Tensor& tensor) { return tensor.to(at::toOpMathType(tensor.scalar_type())); }

Activated<Tensor> activate(Activation kind, const Tensor& x) {
  const Tensor one = at::ones_like(x);
  switch (kind) {
    case Activation::Gelu:
      return {at::gelu(x, "tanh"), at::gelu_backward(one, x, "tanh")};
    case Activation::ExactGelu:
      return {at::gelu(x), at::gelu_backward(one, x)};
    case Activation::QuickGelu:
      return {x * at::sigmoid(1.702 * x), at::silu_backward(one, 1.702 * x)};
    case Activation::Silu:
      return {at::silu(x), at::silu_backward(one, x)};
    case Activation::Relu:
      return {at::relu(x), at::threshold_backward(one, x, 0)};
    case Activation::SquaredRelu:
      return {at::relu(x).square(), 2 * at::relu(x)};
    case Activation::Sigmoid:
      break;
  }
  return {at::sigmoid(x), at::sigmoid_backward(one, at::sigmoid(x))};
}

Tensor normalize(const Tensor& x, const Tensor& stats) {
  return (x - stats.narrow(1, 0, 1)) * stats.narrow(1, 1, 1);
}

Tensor gain_of(const Tensor& gain, bool zero_centered, const Tensor& like) {
  return gain.to(like.scalar_type()) + (zero_centered ? 1 : 0);
}

// matrix[indices], and zeros where an index names no row.
Tensor rows_at(const Tensor& matrix, const Tensor& indices) {
  const int64_t count = matrix.size(0);
  const Tensor known = at::where((indices >= 0) & (indices < count), indices, count);
  return at::constant_pad_nd(matrix, {0, 0, 0, 1}).index_select(0, known);
}

// Values that belong to no row stay zero, even under a weight that is NaN.
Tensor where_present(const Tensor& values, const Tensor& indices, int64_t count) {
  return at::where(((indices >= 0) & (indices < count)).unsqueeze(1), values, 0);
}

Tensor apply_producer(const SourceTensors& source, const Tensor& x) {
  if (source.producer == Producer::Gather) {
    Tensor rows = rows_at(x, source.aux);
    if (!source.gain.defined()) return rows;
    return where_present(rows * source.gain.unsqueeze(1), source.aux, x.size(0));
  }
  if (source.producer == Producer::Identity) return x;
  if (source.producer == Producer::Norm) {
    const Tensor scaled = normalize(x, source.aux) * gain_of(source.gain, source.zero_centered, x);
    return source.shift.defined() ? scaled + source.shift.to(x.scalar_type()) : scaled;
  }
  const int64_t width = source.gated ? x.size(1) / 2 : x.size(1);
  const auto [value, slope] = activate(source.activation, x.narrow(1, 0, width));
  if (source.producer == Producer::Activation) {
    return source.gated ? value * x.narrow(1, width, width) : value;
  }
  const Tensor grad = widen(source.aux);
  if (!source.gated) return slope * grad;
  if (source.half == Half::Value) return value * grad;
  const Tensor gate = slope * x.narrow(1, width, width) * grad;
  return source.half == Half::Gate ? gate : at::cat({gate, value * grad}, 1);
}

// Tensor by tensor: dividing by a scalar multiplies by its reciprocal, which rounds differently.
Tensor scale_for(const Tensor& amax, const Tensor& fp8_max, int margin) {
  return (fp8_max / amax / headroom(margin)).clamp(kSmallestScale, kLargestScale);
}

Tensor settle_scale(const Tensor& stored, const Tensor& amax, const ScaleRule& rule) {
  const Tensor fresh = fresh_scale(amax, rule);
  Tensor scale = rule.source == ScaleSource::Measured ? fresh : stored[kScale];
  Tensor recast = at::zeros_like(amax);
  if (rule.source == ScaleSource::Guarded) {
    const Tensor landed = amax * scale;
    const Tensor stale =
        (stored[kMark] == 0) | (landed > kClipTolerance * format_max(rule.format)) |
        (landed * headroom(rule.margin) < facts_of(rule.format).lowest_useful_amax);
    recast = stale & (amax != 0) & (fresh != scale);
    scale = at::where(recast, fresh, scale);
  } else if (rule.source == ScaleSource::Hinted) {
    recast = fresh != scale;
    scale = fresh;
  }
  return at::stack({at::ones_like(scale) / scale, scale, amax, recast.to(at::kFloat)});
}

// Not every card and build has it, and the only way to ask is to try.
Tensor scaled_mm(const Tensor& left, const Tensor& right, const Tensor& one) {
  static std::atomic<bool> offered = true;
  try {
    if (offered) return at::_scaled_mm(left, right.t(), one, one, {}, {}, at::kFloat);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    offered = false;
  }
  return {};
}

// In FP32, or FP64 for FP64 input.
Tensor produced(const SourceTensors& source) {
  const Tensor x =
      widen(source.parts.size() == 1 ? source.parts[0]
                                     : at::cat(source.parts, source.side_by_side ? 1 : 0));
  const Tensor values = apply_producer(source, x.contiguous());
  return source.keep.defined() ? at::where(source.keep.unsqueeze(1), values, 0) : values;
}

Tensor fine_sums(const Operand& left, const Operand& right, int64_t rows) {
  const Tensor a = portable::dequantize(left).narrow(0, 0, rows);
  const Tensor b = portable::dequantize(right).t();
  if (!a.is_cuda()) return at::mm(a, b);
  // Powers of two fold into BF16 exactly.
  const Tensor short_a = a.to(at::kBFloat16);
  const Tensor short_b = b.to(at::kBFloat16);
  Tensor sums = at::mm(short_a, short_b, at::kFloat);
  if (!right.spec.free_scales) return sums;
  // Other scales need a second term. The two hold 16 bits, more than tensor cores' sums keep.
  return sums.add_(at::mm(short_a, b.sub_(short_b).to(at::kBFloat16), at::kFloat));
}

// In FP32, with padded columns.
Tensor product_sums(const Operand& left, const Operand& right, int64_t rows, bool try_scaled_mm) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (left.spec.grain != Grain::Tensor) return fine_sums(left, right, rows);
  const Tensor a = left.data.narrow(0, 0, rows).view(fp8_type(left.spec.format));
  const Tensor b = right.data.view(fp8_type(right.spec.format));
  Tensor sums;
  if (a.is_cuda()) {
    if (try_scaled_mm) sums = scaled_mm(a, b, at::ones({}, left.scales.options()));
    // BF16 holds every FP8 value exactly.
    if (!sums.defined()) sums = at::mm(a.to(at::kBFloat16), b.to(at::kBFloat16).t(), at::kFloat);
  } else {
    sums = at::mm(a.to(at::kFloat), b.to(at::kFloat).t());
  }
  return sums.mul_(tensor_scale_inv(left)).mul_(tensor_scale_inv(right));
}

void multiply(const Tensor& out, const ProductTensors& product, bool try_scaled_mm) {
  const auto pack = [](const Operand& operand) {
    return Operand{packed(operand.data), operand.scales, operand.spec};
  };
  const Tensor sums =
      product_sums(pack(product.left), pack(product.right), out.size(0), try_scaled_mm);
  finish_product(out, sums.narrow(1, 0, out.size(1)), product.bias, product.accumulate);
}

class PortableBackend final : public Backend {
 public:
  std::string name() const override { return "portable"; }

  CastResult cast(const CheckedSource& source, const CastSpec& spec, const StoredScale& stored,
                  const CastOutputs& outputs) const override {
    const Tensor values = produced(source.tensors);
    const Tensor amax = stored.measure && values.numel() > 0 ? finite_magnitude(values).amax()
                                                             : at::zeros({}, values.options());
    const Tensor record = settle_scale(stored.record, amax, spec.rule());
    if (stored.raise_amax) stored.record[kAmax].clamp_min_(amax);
    CastResult result{{{}, record, spec}, {{}, record, spec}, {}};
    if (outputs.sums) result.sums = values.sum(0).to(*outputs.sums);
    if (!outputs.straight && !outputs.transposed) return result;

    const Tensor bytes =
        pad_to(to_fp8(values, record[kScale], spec.format), kOperandAlignment, kOperandAlignment);
    if (outputs.straight) result.straight.data = bytes.contiguous();
    if (outputs.transposed) result.transposed.data = bytes.t().clone(at::MemoryFormat::Contiguous);
    return result;
  }

  std::array<CastResult, 2> cast_halves(const CheckedSource& source, const CastSpec& spec,
                                        const std::array<StoredScale, 2>& stored,
                                        const CastOutputs& outputs) const override {
    return {cast(source.with_half(Half::Gate), spec, stored[0], outputs),
            cast(source.with_half(Half::Value), spec, stored[1], outputs)};
  }

  CastResult cast_blocks(const CheckedSource& source, const CastSpec& spec,
                         const CastOutputs& outputs) const override {
    const Tensor unpadded = produced(source.tensors);
    const Tensor values = pad_to(unpadded, alignment_of(spec.grain), alignment_of(spec.grain));
    CastResult result = blank_result(spec);
    if (outputs.sums) result.sums = unpadded.sum(0).to(*outputs.sums);
    if (outputs.straight) result.straight = cast_rows(values, spec);
    if (outputs.transposed) result.transposed = cast_rows(values.t().contiguous(), spec);
    return result;
  }

  void produce(const Tensor& out, const CheckedSource& source) const override {
    out.copy_(produced(source.tensors));
  }

  void transpose(const Tensor& out, const Tensor& bytes) const override {
    out.copy_(pad_to(bytes, kOperandAlignment, kOperandAlignment).t());
  }

  Declined product(const Tensor& out, const ProductTensors& product) const override {
    multiply(out, product, /*try_scaled_mm=*/true);
    return {};
  }

  Declined products(at::ArrayRef<PlacedProduct> products) const override {
    for (const auto& [out, product] : products) multiply(out, product, /*try_scaled_mm=*/true);
    return {};
  }

  Grouping grouping() const override { return Grouping::Exact; }

  void combine(const Tensor& out, const Tensor& rows, const Tensor& positions,
               const Tensor& weights) const override {
    const Tensor slots = positions.flatten();
    Tensor chosen = widen(rows_at(rows, slots));
    if (weights.defined()) {
      chosen = where_present(chosen * weights.view({-1, 1}), slots, rows.size(0));
    }
    out.copy_(chosen.unflatten(0, positions.sizes()).sum(1));
  }

  void dot_rows(const Tensor& out, const Tensor& rows, const Tensor& positions,
                const Tensor& tokens) const override {
    const Tensor slots = positions.flatten();
    const Tensor own = widen(tokens).repeat_interleave(positions.size(1), 0);
    const Tensor dots = (widen(rows_at(rows, slots)) * own).sum(1, /*keepdim=*/true);
    out.copy_(where_present(dots, slots, rows.size(0)).view_as(out));
  }

  void update_scales(const Tensor& state, const ScaleUpdate& update, const Tensor& chosen_amax,
                     const Tensor& chosen_scale) const override {
    const Tensor newest = state.select(1, kAmax);
    const Tensor position = state.select(1, kMark).to(at::kLong).remainder(update.history_length);
    const Tensor history = state.narrow(1, kRecordSize, update.history_length)
                               .scatter(1, position.unsqueeze(1), newest.unsqueeze(1));

    const Tensor amax = chosen_amax.defined() ? chosen_amax
                        : update.most_recent  ? newest
                                              : history.amax(1);
    Tensor fp8_max = at::full_like(newest, format_max(update.forward_format));
    fp8_max.slice(0, kGradOutput, std::nullopt, kRoles).fill_(format_max(update.backward_format));
    const Tensor wanted =
        chosen_scale.defined() ? chosen_scale : scale_for(amax, fp8_max, update.margin);
    const Tensor judged = chosen_scale.defined() ? wanted : amax;
    const Tensor scale =
        at::where((judged > 0) & judged.isfinite(), wanted.clamp(kSmallestScale, kLargestScale),
                  state.select(1, kScale));

    const Tensor record = at::stack(
        {at::ones_like(scale) / scale, scale, at::zeros_like(scale), (position + 1).to(at::kFloat)},
        1);
    const Tensor used = state.narrow(1, 0, kRecordSize + update.history_length);
    used.copy_(at::where((newest != 0).unsqueeze(1), at::cat({record, history}, 1), used));
  }

  Tensor norm_stats(const Tensor& input, bool centered, double eps) const override {
    const Tensor x = widen(input);
    const Tensor mean = centered ? x.mean(1, true) : at::zeros({x.size(0), 1}, x.options());
    const Tensor variance = (x - mean).square().mean(1, true);
    // As in overflow_to_nan().
    return at::cat({mean, (variance + 0 * variance + eps).rsqrt()}, 1);
  }

  std::tuple<Tensor, Tensor> norm_backward(const NormGradTensors& norm) const override {
    const auto& [grad, input, stats, gain, skip, centered, zero_centered] = norm;
    const Tensor dy = widen(grad);
    const Tensor unit = normalize(widen(input), stats);
    const Tensor scaled = dy * gain_of(gain, zero_centered, dy);
    Tensor dx = scaled - unit * (scaled * unit).mean(1, true);
    if (centered) dx -= scaled.mean(1, true);
    dx *= stats.narrow(1, 1, 1);
    if (skip.defined()) dx += skip;
    return {dx.to(input.scalar_type()).contiguous(), at::stack({(dy * unit).sum(0), dy.sum(0)})};
  }

  void rotate(const Tensor& out, const Tensor& input, const Tensor& cos, const Tensor& sin,
              RotaryForm form) const override {
    const Tensor x = widen(input);
    const bool interleaved = form.interleaved;
    const int64_t pairs = cos.size(2) / (form.per_channel ? 2 : 1);
    const int64_t second = form.per_channel && !interleaved ? pairs : 0;
    const Tensor a = interleaved ? x.slice(3, 0, 2 * pairs, 2) : x.narrow(3, 0, pairs);
    const Tensor b = interleaved ? x.slice(3, 1, 2 * pairs, 2) : x.narrow(3, pairs, pairs);
    const auto entries = [&](const Tensor& table, int64_t first) {
      return table.narrow(2, first, pairs).unsqueeze(2).to(x.scalar_type());
    };
    const Tensor sin_a = form.backward ? -entries(sin, second) : entries(sin, 0);
    const Tensor sin_b = form.backward ? -entries(sin, 0) : entries(sin, second);
    const Tensor turned =
        at::stack({a * entries(cos, 0) - b * sin_a, b * entries(cos, second) + a * sin_b},
                  interleaved ? 4 : 3)
            .flatten(3);
    out.copy_(at::cat({turned, x.slice(3, 2 * pairs)}, 3));
  }

  void add_residual(const Tensor& out, const ResidualTensors& residual) const override {
    const auto& [branch, skip, bias, mask, scale, row_scale] = residual;
    Tensor value = bias.defined() ? widen(branch) + bias : widen(branch);
    value = (mask.defined() ? value * mask : value) * scale;
    if (row_scale.defined()) {
      value = at::where(row_scale.unsqueeze(1) == 0, 0, value * row_scale.unsqueeze(1));
    }
    out.copy_(skip.defined() ? value + skip : value);
  }

  void adam_step(const AdamRule& rule, at::ArrayRef<AdamTensors> parameters) const override {
    for (const AdamTensors& parameter : parameters) portable::adam_step(rule, parameter);
  }

  void cross_entropy(const Tensor& losses, const LossTensors& loss) const override {
    portable::cross_entropy(losses, loss);
  }
};

}  // namespace

const Backend& backend() {
  static const PortableBackend portable;
  return portable;
}

void widened_product(const Tensor& out, const ProductTensors& product) {
  multiply(out, product, /*try_scaled_mm=*/false);
}

Tensor finite_magnitude(const Tensor& values) { return values.abs().nan_to_num_(0, 0); }

Tensor fresh_scale(const Tensor& amax, const ScaleRule& rule) {
  Tensor scale = scale_for(amax, at::full_like(amax, format_max(rule.format)), rule.margin);
  if (rule.power_of_two) scale = scale.view(at::kInt).bitwise_and(-0x800000).view(at::kFloat);
  return at::where(amax == 0, 1, scale);
}

Tensor to_fp8(const Tensor& values, const Tensor& scale, Format format) {
  // PyTorch's own conversion does not saturate in every release, so clamp first.
  const float limit = format_max(format);
  const Tensor codes = (values * scale).clamp_(-limit, limit).to(fp8_type(format));
  return at::where(values.isfinite(), codes.view(at::kByte), kNanByte);
}

}  // namespace tfp8::portable
