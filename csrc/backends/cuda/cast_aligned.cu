// The cast with one scale, for the sources that models have: BF16, aligned, and a multiple of 16
// wide. With an activation inside, a cast is bound by instruction issue and not by memory. So the
// formula, and whether a pass writes and sums, are fixed at compile time, and a tile is one
// unrolled stretch of code. tools/sass_counts.py counts it.
#include "backends/cuda/aligned_reader.cuh"
#include "backends/cuda/cast_passes.cuh"

namespace tfp8::cuda {
namespace {

constexpr int kMaxResults = 2;

// The most that need no spills. Before sm_89 the conversion is a call, which takes registers too.
template <class F, bool sums>
__host__ __device__ constexpr int resident_blocks(int arch) {
  if (F::kResults == 2) return sums || arch < 89 ? 1 : 2;
  return F::kProducer == Producer::Identity ? 3 : 2;
}

// Where one result goes. Each is optional.
struct Outputs {
  uint8_t* data;
  uint8_t* transposed;
  float* strip_sums;
};

struct Params {
  // A gated gradient's two results are two casts, or the left and right of the first.
  Cast casts[kMaxResults];
  bool two_casts;
  AlignedSource source;
  Outputs outputs[kMaxResults];
  uint32_t padded_rows, stride;  // of the outputs
  TileCount tiles;
  Pass pass;
};

template <int results>
struct Shared {
  TransposedTile transposed[results];
  WarpColumns sums[results];
  float maxima[results][kWarps];
};

// A thread's share of one result's tile.
struct Share {
  uint4 bytes[kThreadRows];
  Values sums;
};

template <class F, bool writes, bool sums>
__device__ __forceinline__ void cast_rows(const Params& params, const Duty (&duties)[F::kResults],
                                          uint32_t row, uint32_t col, Share (&shares)[F::kResults],
                                          float (&amax)[F::kResults]) {
  // As many rows are in flight as the registers hold.
  constexpr int kAhead = F::kResults == 2 && !sums ? 2 : kThreadRows;
  const AlignedReader<F> reader(params.casts[0].source, params.source, row, col);
  typename AlignedReader<F>::Row rows[kThreadRows];
#pragma unroll
  for (int r = 0; r < kAhead; ++r) reader.fetch(r, rows[r]);
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    Values values[F::kResults];
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      float results[F::kResults];
      reader.compute(r, rows[r], i, results);
#pragma unroll
      for (int k = 0; k < F::kResults; ++k) {
        if constexpr (sums)
          shares[k].sums[i] = r == 0 ? results[k] : shares[k].sums[i] + results[k];
        values[k][i] = inf_to_nan(results[k]);
        amax[k] = fmaxf(amax[k], fabsf(values[k][i]));
      }
    }
    if constexpr (writes) {
#pragma unroll
      for (int k = 0; k < F::kResults; ++k) {
        const auto scaled = [&](int i) { return values[k][i] * duties[k].scale; };
        shares[k].bytes[r] = to_fp8(params.casts[0].rule.format, scaled);
      }
    }
    if (r + kAhead < kThreadRows) reader.fetch(r + kAhead, rows[r + kAhead]);
  }
}

template <class F, bool writes, bool sums>
__device__ __forceinline__ void cast_tiles(const Params& params, const Duty (&duties)[F::kResults],
                                           float (&amax)[F::kResults]) {
  auto& memory = shared<Shared<F::kResults>>();
  const uint32_t width = params.source.width;
  const bool transposes = writes && params.casts[0].transposed != nullptr;
  for_each_tile(params.tiles, params.pass, [&](uint32_t down, uint32_t across) {
    const uint32_t tile_row = down * kTile, tile_col = across * kTile;
    const uint32_t row = tile_row + first_row(), col = tile_col + first_col();
    Share shares[F::kResults];
    cast_rows<F, writes, sums>(params, duties, row, col, shares, amax);

    // Padding comes in sixteens, so a thread's rows are all inside it or all outside.
    const bool inside = row < params.padded_rows && col < width;
#pragma unroll
    for (int k = 0; k < F::kResults; ++k) {
      if constexpr (writes) {
        if (inside && duties[k].writes && params.outputs[k].data != nullptr) {
          uint8_t* first = params.outputs[k].data + (uint64_t{row} * params.stride + col);
#pragma unroll
          for (int r = 0; r < kThreadRows; ++r) {
            *reinterpret_cast<uint4*>(first + uint64_t{params.stride} * r) = shares[k].bytes[r];
          }
        }
        if (transposes) {
          Columns columns;
          transpose_rows(shares[k].bytes, columns);
          stash_columns(columns, memory.transposed[k]);
        }
      }
      if constexpr (sums) stash_sums(shares[k].sums, memory.sums[k]);
    }
    if (!transposes && !sums) return;

    __syncthreads();
#pragma unroll
    for (int k = 0; k < F::kResults; ++k) {
      const Outputs& out = params.outputs[k];
      if (transposes && duties[k].writes) {
        write_columns(memory.transposed[k], tile_row, tile_col, params.padded_rows, width,
                      out.transposed);
      }
      if constexpr (sums) {
        write_sums(memory.sums[k], tile_col, width,
                   out.strip_sums + uint64_t{down} * params.stride);
      }
    }
    __syncthreads();
  });
}

template <class F, bool sums>
__global__ void __launch_bounds__(kThreads, resident_blocks<F, sums>(kCompiledArch))
    aligned_cast_kernel(const __grid_constant__ Params params) {
  constexpr int kLast = F::kResults - 1;
  auto& maxima = shared<Shared<F::kResults>>().maxima;
  const bool two_casts = kLast > 0 && params.two_casts;
  const Pass pass = sums ? Pass::Opening : params.pass;  // no other pass sums
  Duty duties[F::kResults];
  duties[0] = begin_pass(params.casts[0], pass, maxima[0]);
  duties[kLast] = two_casts ? begin_pass(params.casts[1], pass, maxima[kLast]) : duties[0];
  if (!duties[0].reads && !duties[kLast].reads) return;

  float amax[F::kResults] = {};
  if (duties[0].writes || duties[kLast].writes) {
    cast_tiles<F, true, sums>(params, duties, amax);
  } else {
    cast_tiles<F, false, sums>(params, duties, amax);
  }

  end_pass(params.casts[0], pass, two_casts ? amax[0] : fmaxf(amax[0], amax[kLast]), maxima[0]);
  if (two_casts) end_pass(params.casts[1], pass, amax[kLast], maxima[kLast]);
}

bool starts_aligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(uint4) == 0;
}

bool holds_whole_packets(const Source& source) {
  constexpr int64_t kPerLoad = sizeof(uint4) / sizeof(__nv_bfloat16);
  // Gated, x is twice as wide, and its columns too must fit 32 bits.
  constexpr int64_t kLargest = INT32_MAX / 2;
  if (source.dtype == Dtype::Float32 || source.width % kPacket != 0) return false;
  if (source.rows > kLargest || source.width > kLargest || source.stride > INT32_MAX) return false;
  if (source.stride % kPerLoad != 0) return false;
  for (int i = 0; i < kMaxParts; ++i) {
    const int64_t start = source.part_start[i];
    if (start == source.part_start[i + 1]) continue;
    if (!starts_aligned(source.part[i]) || start % kThreadRows != 0) return false;
  }
  for (const Vector& vector : {source.gain, source.shift}) {
    if (!starts_aligned(vector.data) || vector.dtype == Dtype::Float16) return false;
  }
  return source.producer != Producer::ActivationGrad || starts_aligned(source.grad);
}

AlignedSource aligned_source(const Source& source) {
  const auto narrow = [](int64_t size) { return static_cast<uint32_t>(size); };
  AlignedSource aligned{.parts = {}, .rows = narrow(source.rows), .width = narrow(source.width)};
  for (int i = 0; i < kMaxParts; ++i) {
    const void* data = source.part[i];
    const uint32_t start = narrow(source.part_start[i]);
    const uint32_t size = narrow(source.part_start[i + 1]) - start;
    aligned.parts[i] = size == 0             ? Part{data, UINT32_MAX, 0, 0}
                       : source.side_by_side ? Part{data, 0, start, size}
                                             : Part{data, start, 0, narrow(source.stride)};
  }
  return aligned;
}

// The outputs of a cast, from one of its columns on.
Outputs outputs_from(const Cast& cast, int64_t col) {
  const auto from = [](auto* start, int64_t offset) { return start ? start + offset : nullptr; };
  return {.data = from(cast.data, col),
          .transposed = from(cast.transposed, col * padded(cast.source.rows)),
          .strip_sums = cast.column_sums ? strip_sums(cast) + col : nullptr};
}

template <class F>
bool launch_formula(const Cast& cast, const Cast* value, const Device& device,
                    cudaStream_t stream) {
  if (cast.column_sums != nullptr && !F::kMaySum) return false;
  const Source& source = cast.source;
  Params params{.casts = {cast, value != nullptr ? *value : cast},
                .two_casts = value != nullptr,
                .source = aligned_source(source),
                .outputs = {outputs_from(cast, 0)},
                .padded_rows = static_cast<uint32_t>(padded(source.rows)),
                .stride = static_cast<uint32_t>(source.cols),
                .tiles = count_tiles(source.rows, source.width),
                .pass = Pass::Opening};
  if constexpr (F::kResults == 2) {
    params.outputs[1] = outputs_from(params.casts[1], params.two_casts ? 0 : source.width);
  }
  const auto closing = aligned_cast_kernel<F, false>;
  const auto opening = cast.column_sums != nullptr ? aligned_cast_kernel<F, F::kMaySum> : closing;
  const int wave = device.multiprocessors * resident_blocks<F, false>(device.arch);
  launch_passes(opening, closing, params, cast, wave, sizeof(Shared<F::kResults>), stream);
  return true;
}

using Launcher = bool (*)(const Cast&, const Cast*, const Device&, cudaStream_t);

// Each formula takes seconds to compile, so only the common activations have one.
template <Producer producer>
Launcher activation_launcher(const Source& source) {
  using enum Activation;
  if (source.gated) {
    if (source.activation == Silu) return launch_formula<Formula<producer, Silu, true>>;
    if (source.activation == Gelu) return launch_formula<Formula<producer, Gelu, true>>;
  } else {
    if (source.activation == Gelu) return launch_formula<Formula<producer, Gelu>>;
    if (source.activation == ExactGelu) return launch_formula<Formula<producer, ExactGelu>>;
  }
  return nullptr;
}

Launcher launcher_for(const Source& source) {
  if (source.dtype == Dtype::Float16) {
    using Plain = Formula<Producer::Identity, Activation::Gelu, false, __half>;
    return source.producer == Producer::Identity ? launch_formula<Plain> : nullptr;
  }
  switch (source.producer) {
    case Producer::Identity:
      return launch_formula<Formula<Producer::Identity>>;
    case Producer::Norm:
      return launch_formula<Formula<Producer::Norm>>;
    case Producer::Activation:
      return activation_launcher<Producer::Activation>(source);
    case Producer::ActivationGrad:
      return activation_launcher<Producer::ActivationGrad>(source);
    case Producer::Gather:
      break;
  }
  __builtin_unreachable();
}

}  // namespace

bool launch_aligned_cast(const Cast& cast, const Cast* value, const Device& device,
                         cudaStream_t stream) {
  const Source& source = cast.source;
  const bool lone_half = source.half != Half::Both && value == nullptr;
  if (lone_half || !holds_whole_packets(source)) return false;
  const Launcher launcher = launcher_for(source);
  return launcher != nullptr && launcher(cast, value, device, stream);
}

}  // namespace tfp8::cuda
