// Chooses the instruction set, and spreads its kernels over threads.
#include "backends/cpu/backend.h"

#include <algorithm>
#include <atomic>

#include "core/history.h"

namespace tfp8::cpu {

namespace plain {
extern const Kernels kKernels;
}
#ifdef TFP8_X86
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
#endif

namespace {

// Below these, waking another thread costs more than it saves.
constexpr int64_t kElementsPerThread = int64_t{1} << 15;
constexpr int64_t kMultipliesPerThread = int64_t{1} << 19;

float* thread_scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), ceil_div(floats, 16)));
  return reinterpret_cast<float*>(lines.data());
}

// A product in equal blocks, as large as fit in cache, and a whole number of them for each thread.
class Blocks {
 public:
  Blocks(const Product& product, const ProductKernel& kernel, int64_t threads)
      : product_(&product),
        kernel_(&kernel),
        row_steps_(ceil_div(product.n, kernel.row_step)),
        col_steps_(ceil_div(product.m, kernel.col_step)),
        down_(ceil_div(product.n, kernel.max_rows)),
        across_(ceil_div(product.m, kernel.max_cols)) {
    while (count() % threads != 0 && count() < 8 * threads) {
      if (across_ < col_steps_ && product.m / across_ >= product.n / down_) {
        ++across_;
      } else if (down_ < row_steps_) {
        ++down_;
      } else {
        break;
      }
    }
  }

  int64_t count() const { return down_ * across_; }

  void multiply(int64_t block) const {
    const int64_t i = block % down_;
    const int64_t j = block / down_;
    kernel_->run(*product_,
                 {row_at(i), row_at(i + 1) - row_at(i), col_at(j), col_at(j + 1) - col_at(j)},
                 thread_scratch(kernel_->scratch_floats(*product_)));
  }

 private:
  int64_t row_at(int64_t i) const {
    return std::min(product_->n, i * row_steps_ / down_ * kernel_->row_step);
  }
  int64_t col_at(int64_t j) const {
    return std::min(product_->m, j * col_steps_ / across_ * kernel_->col_step);
  }

  const Product* product_;
  const ProductKernel* kernel_;
  int64_t row_steps_, col_steps_, down_, across_;
};

int64_t multiplies(const Product& product) { return product.n * product.m * product.k; }

class CpuBackend final : public KernelBackend {
 public:
  CpuBackend(const Kernels& kernels, Threads threads) : kernels_(kernels), threads_(threads) {}

  std::string name() const override { return std::string("cpu-") + kernels_.name; }

  int64_t cast_scratch(int64_t rows, int64_t cols, bool column_sums) const override {
    return column_sums ? ceil_div(rows, kTileRows) * padded(cols) : 0;
  }

  void cast(const Cast& cast) const override {
    const bool measure_first = !writes_at_once(cast.stored, cast.rule);
    CastPass pass{&cast.source, cast.rule.format, 1, nullptr, nullptr, nullptr};
    if (cast.column_sums != nullptr) pass.strip_sums = cast.scratch;
    if (!measure_first) {
      pass.scale = cast.stored->scale;
      pass.data = cast.data;
      pass.transposed = cast.transposed;
    }
    const float amax = run_pass(pass);
    *cast.record = settle_scale(cast.stored, cast.measure ? amax : 0, cast.rule);
    if (cast.running_amax != nullptr) raise(*cast.running_amax, amax);

    const bool wants_bytes = cast.data != nullptr || cast.transposed != nullptr;
    if (wants_bytes && (measure_first || cast.record->mark != 0)) {
      run_pass(
          {&cast.source, pass.format, cast.record->scale, cast.data, cast.transposed, nullptr});
    }
    if (cast.column_sums != nullptr) {
      add_strips({cast.scratch, ceil_div(cast.source.rows, kTileRows), padded(cast.source.cols),
                  cast.source.cols, cast.column_sums, cast.sums_dtype});
    }
  }

  void cast_blocks(const BlockCast& cast) const override {
    const ScaleGrid grid = cast.grid();
    const int64_t across = grid.tiles_across();
    const int64_t elements = std::min<int64_t>(cast.source.rows, kBlockSide) * kBlockSide;
    for (const bool measuring : {true, false}) {
      if (measuring && !lines_span_tiles(cast)) continue;
      for_each(grid.tiles_down() * across, elements, [&](int64_t tile) {
        kernels_.cast_block_tile(cast, measuring, tile / across * kBlockSide,
                                 tile % across * kBlockSide);
      });
    }
  }

  bool clear(float* values, int64_t count) const override {
    std::fill_n(values, count, 0.0F);
    return true;
  }

  bool add_strips(const StripSums& sums) const override {
    for_each(ceil_div(sums.cols, kTileCols), sums.count * kTileCols,
             [&](int64_t tile) { kernels_.finish_sums(sums, tile * kTileCols); });
    return true;
  }

  void transpose(const Transposition& transposition) const override {
    const int64_t across = ceil_div(transposition.cols, kTileCols);
    for_each(ceil_div(transposition.rows, kTileRows) * across, kTileRows * kTileCols / 4,
             [&](int64_t tile) {
               kernels_.transpose_tile(transposition, tile / across * kTileRows,
                                       tile % across * kTileCols);
             });
  }

  void produce(const Source& source, void* out) const override {
    for_each(source.rows, source.cols,
             [&](int64_t row) { kernels_.produce_row(source, row, out); });
  }

  int64_t product_scratch() const override { return 0; }
  bool adds_bias(Dtype /*dtype*/) const override { return true; }
  bool pads_rows(Grain /*grain*/) const override { return false; }
  bool pads_columns() const override { return false; }

  Declined product(const Product& product) const override {
    if (kernels_.product == nullptr) return {.declined = true, .warning = {}};
    const int64_t threads = threads_for(multiplies(product));
    const Blocks blocks(product, kernels_.product(product), threads);
    for_ranges(blocks.count(), ceil_div(blocks.count(), threads), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) blocks.multiply(block);
    });
    return {};
  }

  // Experts differ in size, so each thread takes the next block when it is free.
  Declined products(std::span<const Product> products) const override {
    if (kernels_.product == nullptr) return {.declined = true, .warning = {}};
    int64_t total = 0;
    for (const Product& product : products) total += multiplies(product);
    const int64_t threads = threads_for(total);
    std::vector<std::pair<Blocks, int64_t>> tasks;
    for (const Product& product : products) {
      const int64_t share = ceil_div(multiplies(product) * threads, total);
      const Blocks blocks(product, kernels_.product(product), share);
      for (int64_t block = 0; block < blocks.count(); ++block) tasks.emplace_back(blocks, block);
    }
    std::atomic<size_t> next = 0;
    for_ranges(threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
      for (size_t task = next++; task < tasks.size(); task = next++) {
        tasks[task].first.multiply(tasks[task].second);
      }
    });
    return {};
  }

  Grouping grouping() const override { return Grouping::Exact; }

  void combine(const Routed& routed, const float* weights, void* out) const override {
    for_each(routed.tokens, routed.choices * routed.cols,
             [&](int64_t token) { kernels_.combine_token(routed, weights, token, out); });
  }

  void dot_rows(const Routed& routed, const void* tokens, float* out) const override {
    for_each(routed.tokens, routed.choices * routed.cols,
             [&](int64_t token) { kernels_.dot_token(routed, tokens, token, out); });
  }

  void update_scales(const ScaleUpdate& update) const override {
    for (int64_t row = 0; row < update.rows; ++row) {
      const float* state = update.state + row * update.stride;
      const auto& record = *reinterpret_cast<const ScaleRecord*>(state);
      if (record.amax == 0) continue;
      const int64_t evicted = next_position(record, update.history_length);
      float older_max = 0;
      for (int64_t i = 0; i < update.history_length; ++i) {
        if (i != evicted) older_max = larger(older_max, state[kRecordSize + i]);
      }
      advance_row(update, row, older_max);
    }
  }

  void norm_stats(const NormStats& norm) const override {
    for_each(norm.rows, norm.cols, [&](int64_t row) { kernels_.norm_stats_row(norm, row); });
  }

  void norm_backward(const NormBackward& norm) const override {
    for_each(ceil_div(norm.rows, kNormStripRows), kNormStripRows * norm.cols,
             [&](int64_t strip) { kernels_.norm_backward_strip(norm, strip); });
  }

  void rotate(const Rotation& rotation) const override {
    for_each(rotation.outer * rotation.inner, rotation.heads * rotation.width,
             [&](int64_t token) { kernels_.rotate_token(rotation, token); });
  }

  void add_residual(const Residual& residual) const override {
    for_each(residual.rows, residual.cols,
             [&](int64_t row) { kernels_.add_residual_row(residual, row); });
  }

  void adam_step(const AdamRule& rule, std::span<const AdamTensor> tensors) const override {
    for (const AdamTensor& tensor : tensors) {
      for_ranges(
          tensor.rows * tensor.blocks_across(), kElementsPerThread / kMomentBlock,
          [&](int64_t begin, int64_t end) { kernels_.adam_blocks(rule, tensor, begin, end); });
    }
  }

  void cross_entropy(const CrossEntropy& loss) const override {
    for_each(loss.rows, loss.cols, [&](int64_t row) { kernels_.cross_entropy_row(loss, row); });
  }

 private:
  // Work for one thread does not go through the pool, nor into a std::function, which allocates.
  template <class Body>
  void for_ranges(int64_t size, int64_t grain, const Body& body) const {
    if (size <= grain) return body(0, size);
    threads_.for_ranges(size, grain, body);
  }

  template <class Body>
  void for_each(int64_t size, int64_t elements_each, const Body& body) const {
    const int64_t grain = ceil_div(kElementsPerThread, std::max<int64_t>(elements_each, 1));
    for_ranges(size, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  }

  int64_t threads_for(int64_t work) const {
    return std::clamp<int64_t>(work / kMultipliesPerThread, 1, threads_.count());
  }

  float run_pass(const CastPass& pass) const {
    const Source& source = *pass.source;
    float amax = 0;
    // A norm stays in tiles, which widen its gains once for many rows.
    if (pass.transposed == nullptr && pass.strip_sums == nullptr &&
        source.producer != Producer::Norm) {
      for_each(padded(source.rows), source.rows * source.cols / padded(source.rows + 1),
               [&](int64_t row) { raise(amax, kernels_.cast_row(pass, row)); });
      return amax;
    }
    const int64_t across = ceil_div(source.cols, kTileCols);
    const int64_t elements = std::min(source.rows, kTileRows) * std::min(source.cols, kTileCols);
    for_each(ceil_div(source.rows, kTileRows) * across, elements, [&](int64_t tile) {
      raise(amax, kernels_.cast_tile(pass, tile / across * kTileRows, tile % across * kTileCols));
    });
    return amax;
  }

  const Kernels& kernels_;
  Threads threads_;
};

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef TFP8_X86
  // Every CPU with AVX2 and FMA has F16C, and every one with AVX-512 BF16 has BW, DQ and VL.
  if (__builtin_cpu_supports("avx512bf16")) found.push_back(&avx512::kKernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back(&avx2::kKernels);
  }
#endif
  found.push_back(&plain::kKernels);
  return found;
}

std::unique_ptr<KernelBackend> make_backend(const Kernels& kernels, Threads threads) {
  return std::make_unique<CpuBackend>(kernels, threads);
}

}  // namespace tfp8::cpu
