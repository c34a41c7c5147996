// Hands the CUDA backend to Python, with every output poisoned and fenced.
#include <algorithm>
#include <cstring>
#include <list>
#include <stdexcept>
#include <vector>

#include "backends/cuda/backend.h"
#include "card.h"

namespace {

using namespace tfp8;

// Stands in for outputs during one call, then checks the fences and copies the results back. Under
// AddressSanitizer its own, tighter, red zones do the fencing.
class Outputs {
 public:
  template <class T>
  void replace(T*& pointer, int64_t bytes) {
    if (pointer == nullptr) return;
    buffers_.push_back({pointer, std::vector<unsigned char>(bytes + 2 * kFence, kPoison)});
    pointer = reinterpret_cast<T*>(buffers_.back().bytes.data() + kFence);
  }

  // For memory that the kernel reads too. It keeps its place within 16 bytes.
  template <class T>
  void replace_in_place(T*& pointer, int64_t bytes) {
    if (pointer == nullptr) return;
    const int64_t lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(pointer) % 16);
    auto* start = reinterpret_cast<unsigned char*>(pointer) - lead;
    const unsigned char* original = start;
    replace(start, lead + bytes);
    buffers_.back().lead = lead;
    pointer = reinterpret_cast<T*>(std::copy_n(original + lead, bytes, start + lead) - bytes);
  }

  void copy_back() const {
    const auto touched = [](unsigned char byte) { return byte != kPoison; };
    for (const auto& [original, bytes, lead] : buffers_) {
      if (std::any_of(bytes.begin(), bytes.begin() + kFence + lead, touched) ||
          std::any_of(bytes.end() - kFence, bytes.end(), touched)) {
        throw std::logic_error("a kernel wrote outside an output");
      }
      std::copy(bytes.begin() + kFence + lead, bytes.end() - kFence,
                static_cast<unsigned char*>(original) + lead);
    }
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kFence = 0;
#else
  static constexpr int64_t kFence = int64_t{1} << 17;
#endif
  // Huge, or NaN, in every format.
  static constexpr unsigned char kPoison = 0x7E;
  struct Buffer {
    void* original;
    std::vector<unsigned char> bytes;
    int64_t lead = 0;
  };
  std::list<Buffer> buffers_;
};

class Fenced final : public KernelBackend {
 public:
  std::string name() const override { return "host-" + inner_->name(); }

  int64_t cast_scratch(int64_t rows, int64_t cols, bool sums) const override {
    return inner_->cast_scratch(rows, cols, sums);
  }

  void cast(const Cast& original) const override {
    Outputs outputs;
    inner_->cast(fenced(original, outputs));
    outputs.copy_back();
  }

  void cast_halves(const Cast& gate, const Cast& value) const override {
    Outputs outputs;
    inner_->cast_halves(fenced(gate, outputs), fenced(value, outputs));
    outputs.copy_back();
  }

  void transpose(const Transposition& original) const override {
    Transposition transposition = original;
    Outputs outputs;
    outputs.replace(transposition.out, padded(original.rows) * padded(original.cols));
    inner_->transpose(transposition);
    outputs.copy_back();
  }

  void cast_blocks(const BlockCast& original) const override {
    BlockCast cast = original;
    const ScaleGrid grid = cast.grid();
    Outputs outputs;
    outputs.replace(cast.data, grid.rows * grid.cols);
    outputs.replace(cast.transposed, grid.rows * grid.cols);
    outputs.replace(cast.scales, grid.bytes());
    outputs.replace(cast.transposed_scales, cast.grid(true).bytes());
    outputs.replace(cast.strip_sums, 4 * grid.tiles_down() * grid.cols);
    inner_->cast_blocks(cast);
    outputs.copy_back();
  }

  void produce(const Source& source, void* out) const override {
    Outputs outputs;
    outputs.replace(out, source.rows * source.cols * size_of(source.dtype));
    inner_->produce(source, out);
    outputs.copy_back();
  }

  int64_t product_scratch() const override { return inner_->product_scratch(); }
  bool adds_bias(Dtype dtype) const override { return inner_->adds_bias(dtype); }
  bool pads_rows(Grain grain) const override { return inner_->pads_rows(grain); }

  int64_t product_staging(const Product& product) const override {
    return inner_->product_staging(product);
  }

  Declined product(const Product& original) const override {
    Product product = original;
    Outputs outputs;
    outputs.replace(product.staging, product_staging(product));
    Declined answer = inner_->product(product);
    outputs.copy_back();
    return answer;
  }

  Grouping grouping() const override { return inner_->grouping(); }

  void combine(const Routed& routed, const float* weights, void* out) const override {
    Outputs outputs;
    outputs.replace(out, routed.tokens * routed.cols * size_of(routed.dtype));
    inner_->combine(routed, weights, out);
    outputs.copy_back();
  }

  void dot_rows(const Routed& routed, const void* tokens, float* out) const override {
    Outputs outputs;
    outputs.replace(out, 4 * routed.tokens * routed.choices);
    inner_->dot_rows(routed, tokens, out);
    outputs.copy_back();
  }

  void update_scales(const ScaleUpdate& update) const override { inner_->update_scales(update); }

  void norm_stats(const NormStats& original) const override {
    NormStats norm = original;
    Outputs outputs;
    outputs.replace(norm.stats, norm.rows * int64_t{sizeof(RowStats)});
    inner_->norm_stats(norm);
    outputs.copy_back();
  }

  int64_t norm_strips(int64_t rows, int64_t cols) const override {
    return inner_->norm_strips(rows, cols);
  }

  void norm_backward(const NormBackward& original) const override {
    NormBackward norm = original;
    Outputs outputs;
    outputs.replace(norm.grad_input, norm.rows * norm.cols * size_of(norm.dtype));
    outputs.replace(norm.strips, 8 * norm_strips(norm.rows, norm.cols) * norm.cols);
    inner_->norm_backward(norm);
    outputs.copy_back();
  }

  void rotate(const Rotation& original) const override {
    Rotation rotation = original;
    Outputs outputs;
    outputs.replace(rotation.out, rotation.outer * rotation.inner * rotation.heads *
                                      rotation.width * size_of(rotation.dtype));
    inner_->rotate(rotation);
    outputs.copy_back();
  }

  void add_residual(const Residual& original) const override {
    Residual residual = original;
    Outputs outputs;
    outputs.replace(residual.out, residual.rows * residual.cols * size_of(residual.dtype));
    inner_->add_residual(residual);
    outputs.copy_back();
  }

  void adam_step(const AdamRule& rule, std::span<const AdamTensor> originals) const override {
    std::vector<AdamTensor> tensors(originals.begin(), originals.end());
    Outputs outputs;
    for (AdamTensor& tensor : tensors) {
      const int64_t count = tensor.rows * tensor.cols;
      outputs.replace_in_place(tensor.weight, count * size_of(weight_dtype(rule.form)));
      outputs.replace_in_place(tensor.first, count * size_of(rule.moments));
      outputs.replace_in_place(tensor.second, count * size_of(rule.moments));
      outputs.replace_in_place(tensor.first_scales, tensor.rows * tensor.blocks_across());
      outputs.replace_in_place(tensor.second_scales, tensor.rows * tensor.blocks_across());
      outputs.replace_in_place(tensor.extra, count * extra_size(rule.form));
    }
    inner_->adam_step(rule, tensors);
    outputs.copy_back();
  }

  void cross_entropy(const CrossEntropy& original) const override {
    CrossEntropy loss = original;
    Outputs outputs;
    outputs.replace_in_place(loss.logits,
                             ((loss.rows - 1) * loss.stride + loss.cols) * size_of(loss.dtype));
    outputs.replace(loss.losses, 4 * loss.rows);
    inner_->cross_entropy(loss);
    outputs.copy_back();
  }

 private:
  Cast fenced(Cast cast, Outputs& outputs) const {
    const Source& source = cast.source;
    outputs.replace(cast.record, sizeof(ScaleRecord));
    outputs.replace(cast.data, padded(source.rows) * padded(source.cols));
    outputs.replace(cast.transposed, padded(source.rows) * padded(source.cols));
    outputs.replace(cast.column_sums, source.cols * size_of(cast.sums_dtype));
    outputs.replace(cast.scratch,
                    4 * cast_scratch(source.rows, source.cols, cast.column_sums != nullptr));
    return cast;
  }

  std::unique_ptr<KernelBackend> inner_ = cuda::make_backend(
      next_device_++,
      {host::stream, [] { return reinterpret_cast<cublasLtHandle_t>(&host::counts); }});
  // Each card is a new device, so that no plan made for another is found in the cache.
  static inline int next_device_ = 0;
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

host::Card* host_card() { return &host::card; }
host::Counts* host_counts() { return &host::counts; }

// For the card as it is now. The previous backend dies.
const tfp8::KernelBackend* host_backend() {
  static std::unique_ptr<Fenced> backend;
  backend = std::make_unique<Fenced>();
  return backend.get();
}
}
#pragma GCC visibility pop
