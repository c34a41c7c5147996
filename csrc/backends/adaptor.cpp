// The crossing from tensors to pointers: allocates outputs and scratch, and copies whatever a
// kernel cannot read in place.
#include "backends/adaptor.h"

#include <algorithm>
#include <array>

#include "backends/held_product.h"
#include "backends/layout.h"

namespace tfp8 {
namespace {

Vector vector_of(const Tensor& tensor, const char* what) {
  if (!tensor.defined()) return {nullptr, Dtype::Float32};
  return {tensor.data_ptr(), dtype_of(tensor.scalar_type(), what)};
}

Tensor dense(const Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

Routed routed_of(const Tensor& rows, const Tensor& positions) {
  return {rows.data_ptr(),
          dtype_of(rows.scalar_type(), "rows"),
          pointer<int32_t>(positions),
          rows.size(0),
          rows.size(1),
          positions.size(0),
          positions.size(1)};
}

// The pointers of view() live as long as this object.
class HeldSource {
 public:
  explicit HeldSource(const CheckedSource& source)
      : aux_(dense(source.tensors.aux)),
        gain_(dense(source.tensors.gain)),
        shift_(dense(source.tensors.shift)),
        keep_(dense(source.tensors.keep)) {
    const SourceTensors& tensors = source.tensors;
    tensors.side_by_side ? hold_side_by_side(tensors.parts) : hold_parts(tensors.parts);
    view_.dtype = dtype_of(source.first().scalar_type(), "input");
    view_.rows = source.rows.expect_int();
    view_.cols = source.cols.expect_int();
    view_.keep = pointer<uint8_t>(keep_);
    view_.producer = tensors.producer;
    view_.activation = tensors.activation;
    view_.gated = tensors.gated;
    view_.half = tensors.half;
    view_.width = tensors.producer == Producer::ActivationGrad ? aux_.size(1) : view_.cols;
    view_.grad = pointer(aux_);
    view_.stats = pointer<RowStats>(aux_);
    view_.gain = vector_of(gain_, "the norm's weight");
    view_.shift = vector_of(shift_, "the norm's bias");
    view_.tokens = pointer<int32_t>(aux_);
    view_.gain_offset = tensors.zero_centered ? 1 : 0;
  }

  const Source& view() const { return view_; }

 private:
  void hold_parts(at::TensorList parts) {
    if (parts.size() > kMaxParts) return hold_parts({at::cat(parts)});
    const bool strided = parts.size() == 1 && parts[0].stride(1) == 1;
    view_.stride = strided ? parts[0].stride(0) : parts[0].size(1);
    hold(parts, /*along=*/0, strided);
  }

  void hold_side_by_side(at::TensorList parts) {
    const auto fits = [](const Tensor& part) { return part.size(1) % kOperandAlignment == 0; };
    if (parts.size() == 1) return hold_parts(parts);
    if (parts.size() > kMaxParts || !std::all_of(parts.begin(), parts.end(), fits)) {
      return hold_parts({at::cat(parts, 1)});
    }
    view_.side_by_side = true;
    hold(parts, /*along=*/1, /*strided=*/false);
  }

  void hold(at::TensorList parts, int64_t along, bool strided) {
    for (size_t i = 0; i < kMaxParts; ++i) {
      view_.part_start[i + 1] = view_.part_start[i];
      if (i >= parts.size()) continue;
      parts_[i] = strided ? parts[i] : parts[i].contiguous();
      view_.part[i] = parts_[i].data_ptr();
      view_.part_start[i + 1] += parts[i].size(along);
    }
  }

  std::array<Tensor, kMaxParts> parts_;
  Tensor aux_, gain_, shift_, keep_;
  Source view_{};
};

// Likewise for a cast with one scale, whose outputs it allocates.
class HeldCast {
 public:
  HeldCast(const KernelBackend& kernels, const CheckedSource& checked, const Source& source,
           const CastSpec& spec, const StoredScale& stored, const CastOutputs& outputs)
      : result_(allocate_cast(checked, spec, outputs)), stored_(packed(stored.record)) {
    const at::TensorOptions floats = result_.straight.scales.options();
    if (outputs.sums) result_.sums = at::empty({source.cols}, floats.dtype(outputs.sums));
    const int64_t size = kernels.cast_scratch(source.rows, source.cols, outputs.sums.has_value());
    if (size > 0) scratch_ = at::empty({size}, floats);
    view_ = {
        .source = source,
        .rule = spec.rule(),
        .stored = pointer<ScaleRecord>(stored_),
        .running_amax = stored.raise_amax
                            ? pointer<float>(stored.record) + kAmax * stored.record.stride(0)
                            : nullptr,
        .measure = stored.measure,
        .record = pointer<ScaleRecord>(result_.straight.scales),
        .data = pointer<uint8_t>(result_.straight.data),
        .transposed = pointer<uint8_t>(result_.transposed.data),
        .column_sums = pointer(result_.sums),
        .sums_dtype = dtype_of(outputs.sums.value_or(at::kFloat), "the column sums"),
        .scratch = pointer<float>(scratch_),
    };
  }

  const Cast& view() const { return view_; }
  CastResult take_result() { return std::move(result_); }

 private:
  CastResult result_;
  Tensor stored_, scratch_;
  Cast view_{};
};

class Adaptor final : public Backend {
 public:
  explicit Adaptor(std::shared_ptr<const KernelBackend> kernels) : kernels_(std::move(kernels)) {}

  std::string name() const override { return kernels_->name(); }

  CastResult cast(const CheckedSource& source, const CastSpec& spec, const StoredScale& stored,
                  const CastOutputs& outputs) const override {
    const HeldSource held(source);
    HeldCast cast(*kernels_, source, held.view(), spec, stored, outputs);
    kernels_->cast(cast.view());
    return cast.take_result();
  }

  std::array<CastResult, 2> cast_halves(const CheckedSource& source, const CastSpec& spec,
                                        const std::array<StoredScale, 2>& stored,
                                        const CastOutputs& outputs) const override {
    const HeldSource held(source);
    Source half = held.view();
    half.half = Half::Gate;
    HeldCast gate(*kernels_, source, half, spec, stored[0], outputs);
    half.half = Half::Value;
    HeldCast value(*kernels_, source, half, spec, stored[1], outputs);
    kernels_->cast_halves(gate.view(), value.view());
    return {gate.take_result(), value.take_result()};
  }

  CastResult cast_blocks(const CheckedSource& source, const CastSpec& spec,
                         const CastOutputs& outputs) const override {
    CastResult result = allocate_cast(source, spec, outputs);
    const HeldSource held(source);
    BlockCast cast{.source = held.view(),
                   .format = spec.format,
                   .grain = spec.grain,
                   .data = pointer<uint8_t>(result.straight.data),
                   .scales = pointer(result.straight.scales),
                   .transposed = pointer<uint8_t>(result.transposed.data),
                   .transposed_scales = pointer(result.transposed.scales),
                   .strip_sums = nullptr,
                   .line_amax = nullptr};
    const ScaleGrid grid = cast.grid();
    const at::TensorOptions floats = source.first().options().dtype(at::kFloat);
    Tensor strips, lines;
    if (outputs.sums) strips = at::empty({grid.tiles_down(), grid.cols}, floats);
    if (spec.grain == Grain::Row) {
      lines = at::empty({(grid.tiles_down() + grid.tiles_across()) * kBlockSide}, floats);
      if (!kernels_->clear(pointer<float>(lines), lines.numel())) lines.zero_();
    }
    cast.strip_sums = pointer<float>(strips);
    cast.line_amax = pointer<float>(lines);
    kernels_->cast_blocks(cast);
    if (outputs.sums) result.sums = column_sums(strips, cast.source.cols, *outputs.sums);
    return result;
  }

  void produce(const Tensor& out, const CheckedSource& source) const override {
    kernels_->produce(HeldSource(source).view(), out.data_ptr());
  }

  void transpose(const Tensor& out, const Tensor& bytes) const override {
    const Tensor rows = bytes.stride(1) == 1 ? bytes : bytes.contiguous();
    kernels_->transpose({pointer<uint8_t>(rows), rows.size(0), rows.size(1), rows.stride(0),
                         pointer<uint8_t>(out)});
  }

  Declined product(const Tensor& out, const ProductTensors& product) const override {
    const Tensor scratch = scratch_beside(out, kernels_->product_scratch());
    const HeldProduct held(*kernels_, out, product, scratch);
    Declined answer = kernels_->product(held.view());
    if (!answer.declined) held.finish();
    return answer;
  }

  Declined products(at::ArrayRef<PlacedProduct> products) const override {
    const Tensor scratch = scratch_beside(products.front().out, kernels_->product_scratch());
    std::vector<HeldProduct> held;
    std::vector<Product> views;
    held.reserve(products.size());
    views.reserve(products.size());
    for (const auto& [out, product] : products) {
      views.push_back(held.emplace_back(*kernels_, out, product, scratch).view());
    }
    Declined answer = kernels_->products(views);
    if (answer.declined) return answer;
    for (const HeldProduct& each : held) each.finish();
    return answer;
  }

  Grouping grouping() const override { return kernels_->grouping(); }

  void combine(const Tensor& out, const Tensor& rows, const Tensor& positions,
               const Tensor& weights) const override {
    kernels_->combine(routed_of(rows, positions), pointer<float>(weights), out.data_ptr());
  }

  void dot_rows(const Tensor& out, const Tensor& rows, const Tensor& positions,
                const Tensor& tokens) const override {
    kernels_->dot_rows(routed_of(rows, positions), tokens.data_ptr(), pointer<float>(out));
  }

  void update_scales(const Tensor& state, const ScaleUpdate& options, const Tensor& chosen_amax,
                     const Tensor& chosen_scale) const override {
    const Tensor rows = packed(state);
    ScaleUpdate update = options;
    update.state = pointer<float>(rows);
    update.rows = rows.size(0);
    update.stride = rows.size(1);
    update.chosen_amax = pointer<float>(chosen_amax);
    update.chosen_scale = pointer<float>(chosen_scale);
    kernels_->update_scales(update);
    if (!rows.is_same(state)) state.copy_(rows);
  }

  Tensor norm_stats(const Tensor& input, bool centered, double eps) const override {
    const Tensor x = input.contiguous();
    Tensor stats = at::empty({x.size(0), 2}, x.options().dtype(at::kFloat));
    kernels_->norm_stats({x.data_ptr(), dtype_of(x.scalar_type(), "input"), x.size(0), x.size(1),
                          centered, static_cast<float>(eps), pointer<RowStats>(stats)});
    return stats;
  }

  std::tuple<Tensor, Tensor> norm_backward(const NormGradTensors& norm) const override {
    const Tensor dy = packed(norm.grad);
    const Tensor x = packed(norm.input);
    const Tensor row_stats = norm.stats.contiguous();
    const Tensor gains = norm.gain.contiguous();
    const Tensor skip = packed(norm.skip);
    const Tensor grad_input = at::empty(x.sizes(), x.options());
    const Tensor strips = at::empty({2, kernels_->norm_strips(x.size(0), x.size(1)), x.size(1)},
                                    x.options().dtype(at::kFloat));
    kernels_->norm_backward({dy.data_ptr(), x.data_ptr(), dtype_of(x.scalar_type(), "input"),
                             x.size(0), x.size(1), norm.centered, pointer<RowStats>(row_stats),
                             vector_of(gains, "the norm's weight"),
                             norm.zero_centered ? 1.0F : 0.0F, pointer(skip), grad_input.data_ptr(),
                             pointer<float>(strips)});
    return {grad_input, strips.sum(1)};
  }

  void rotate(const Tensor& out, const Tensor& input, const Tensor& cos, const Tensor& sin,
              RotaryForm form) const override {
    const auto readable = [](const Tensor& tensor) {
      const Tensor native = is_native(tensor.scalar_type()) ? tensor : tensor.to(at::kFloat);
      return native.stride(-1) == 1 ? native : native.contiguous();
    };
    const auto table_of = [](const Tensor& table) {
      const auto stride = [&](int64_t dim) { return table.size(dim) == 1 ? 0 : table.stride(dim); };
      return RotaryTable{vector_of(table, "a rotary table"), stride(0), stride(1)};
    };
    const Tensor x = readable(input);
    const Tensor cosines = readable(cos);
    const Tensor sines = readable(sin);
    kernels_->rotate({x.data_ptr(), dtype_of(x.scalar_type(), "input"), x.size(0), x.size(1),
                      x.size(2), x.size(3), cos.size(2) / (form.per_channel ? 2 : 1), x.stride(0),
                      x.stride(1), x.stride(2), table_of(cosines), table_of(sines), form,
                      out.data_ptr()});
  }

  void add_residual(const Tensor& out, const ResidualTensors& residual) const override {
    const Tensor branch = residual.branch.contiguous();
    kernels_->add_residual(
        {branch.data_ptr(), pointer(residual.skip), dtype_of(branch.scalar_type(), "branch"),
         dtype_of(out.scalar_type(), "the result"), branch.size(0), branch.size(1),
         vector_of(residual.bias, "bias"), pointer<uint8_t>(residual.mask),
         static_cast<float>(residual.scale), pointer<float>(residual.row_scale), out.data_ptr()});
  }

  void adam_step(const AdamRule& rule, at::ArrayRef<AdamTensors> parameters) const override {
    std::vector<AdamTensor> views;
    views.reserve(parameters.size());
    for (const AdamTensors& each : parameters) {
      views.push_back({pointer(each.weight), pointer(each.grad), pointer(each.first),
                       pointer(each.second), pointer<uint8_t>(each.first_scales),
                       pointer<uint8_t>(each.second_scales), pointer(each.extra),
                       each.weight.size(0), each.weight.size(1), each.key, each.origin,
                       each.row_stride});
    }
    kernels_->adam_step(rule, views);
  }

  void cross_entropy(const Tensor& losses, const LossTensors& loss) const override {
    const Tensor& logits = loss.logits;
    kernels_->cross_entropy({logits.data_ptr(), dtype_of(logits.scalar_type(), "logits"),
                             logits.size(0), logits.size(1), logits.stride(0),
                             pointer<int64_t>(loss.targets), pointer<float>(loss.class_weights),
                             pointer<float>(loss.factors), loss.form, pointer<float>(losses)});
  }

 private:
  Tensor column_sums(const Tensor& strips, int64_t cols, at::ScalarType dtype) const {
    Tensor sums = at::empty({cols}, strips.options().dtype(dtype));
    const bool done =
        kernels_->add_strips({pointer<float>(strips), strips.size(0), strips.size(1), cols,
                              sums.data_ptr(), dtype_of(dtype, "the column sums")});
    return done ? sums : strips.narrow(1, 0, cols).sum(0).to(dtype);
  }

  std::shared_ptr<const KernelBackend> kernels_;
};

}  // namespace

std::unique_ptr<Backend> adapt(std::shared_ptr<const KernelBackend> kernels) {
  return std::make_unique<Adaptor>(std::move(kernels));
}

}  // namespace tfp8
