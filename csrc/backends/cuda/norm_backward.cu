// The backward pass of LayerNorm and RMSNorm.
//
// A team of threads holds a row in registers, a packet to a thread, so every tensor is read once.
// A thread keeps its columns from row to row, and with them the parameters' sums. One block runs on
// each multiprocessor and leaves one strip. Nothing is atomic, so the sums repeat bit for bit.
#include "backends/cuda/packet.cuh"

namespace tfp8::cuda {
namespace {

// At 128 registers each, these fill a multiprocessor.
constexpr int kMostThreads = 512;
constexpr int kHalfWarp = kWarpSize / 2;
// With fewer, a block would move more bytes for its strip than for its rows.
constexpr int kLeastRowsPerTeam = 4;
constexpr int kSpan = kWarpSize * kPacket;

// Rows must also be whole quads in every dtype: loading by elements takes too many registers.
bool fits_in_registers(int64_t cols) { return cols <= kMostThreads * kPacket && cols % 8 == 0; }

// How a block's threads divide into teams.
struct Teams {
  int size;     // a power of two, or whole half warps
  int count;    // in a block
  int segment;  // the lanes of a team that one shuffle can span

  explicit Teams(int64_t cols) {
    const int64_t packets = ceil_div(cols, kPacket);
    size =
        packets < kHalfWarp ? lanes_for(packets) : static_cast<int>(round_up(packets, kHalfWarp));
    count = kMostThreads / size;
    segment = smaller(size & -size, int{kWarpSize});
  }

  TFP8_INLINE int threads() const { return static_cast<int>(round_up(size * count, kWarpSize)); }
};

struct BackwardLaunch {
  NormBackward norm;
  Teams teams;
};

// Over a row: the scaled gradient, alone and times the normalised input.
struct alignas(8) RowSums {
  float grad, product;
};

// One thread's columns. The gap spreads a warp's 128-bit accesses over all banks.
struct alignas(16) Shelf {
  Values values;
  float gap[4];
};

struct Exchange {
  // Rows take the two sets in turn, so that a row needs only one barrier.
  RowSums segments[2][kMostThreads / kHalfWarp];
  // First the gain, for which no registers are left, and in the end the parameters' sums.
  Shelf shelves[kMostThreads];
};

__device__ __forceinline__ RowSums segment_sum(RowSums sums, const Teams& teams) {
  return {lanes_sum(sums.grad, teams.segment), lanes_sum(sums.product, teams.segment)};
}

// One thread's place in its block.
struct Member {
  int team, col, count;
  int segment;               // in the block
  int first_read, end_read;  // the team's segments that this lane adds up

  __device__ __forceinline__ Member(const Teams& teams, int64_t cols) {
    const auto thread = static_cast<int>(threadIdx.x);
    const int segments = teams.size / teams.segment;
    team = thread / teams.size;
    col = thread % teams.size * kPacket;
    // The last warp may have threads to spare.
    count = team < teams.count ? packet_count(col, cols) : 0;
    segment = thread / teams.segment;
    first_read = team * segments + thread % teams.segment;
    end_read = team < teams.count ? (team + 1) * segments : 0;
  }

  // Every member gets the same bits.
  __device__ __forceinline__ RowSums team_sum(RowSums sums, const Teams& teams, int turn) const {
    sums = segment_sum(sums, teams);
    if (teams.size == teams.segment) return sums;
    RowSums* segments = shared<Exchange>().segments[turn];
    if ((threadIdx.x & (teams.segment - 1)) == 0) segments[segment] = sums;
    __syncthreads();
    sums = {0, 0};
#pragma unroll 1
    for (int i = first_read; i < end_read; i += teams.segment) {
      sums.grad += segments[i].grad;
      sums.product += segments[i].product;
    }
    return segment_sum(sums, teams);
  }
};

// Adds up the teams' sums of one parameter's gradient.
__device__ __forceinline__ void write_strip(const Values& sums, const Teams& teams, int cols,
                                            float* strip) {
  Shelf* shelves = shared<Exchange>().shelves;
#pragma unroll
  for (int i = 0; i < kPacket; ++i) shelves[threadIdx.x].values[i] = sums[i];
  __syncthreads();
  for (auto col = static_cast<int>(threadIdx.x); col < cols; col += teams.threads()) {
    float total = 0;
    for (int team = 0; team < teams.count; ++team) {
      total += shelves[team * teams.size + col / kPacket].values[col % kPacket];
    }
    strip[col] = total;
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    norm_backward_kernel(const __grid_constant__ BackwardLaunch job) {
  // The next row loads while this one is reduced. In FP32 there are no registers for that, and
  // twice the bytes are in flight anyway.
  constexpr bool kLoadsAhead = sizeof(T) == 2;
  const NormBackward& norm = job.norm;
  const Member me(job.teams, norm.cols);
  const int64_t step = int64_t{gridDim.x} * job.teams.count;
  const float per_col = 1 / static_cast<float>(norm.cols);

  // Past the last row everything reads as zero, and so adds nothing.
  Packet<T> x, grad, skip;
  RowStats stats;
  const auto count_in = [&](int64_t row) { return row < norm.rows ? me.count : 0; };
  const auto load = [&](Packet<T>& packet, const void* matrix, int64_t row) {
    packet.load_quads(static_cast<const T*>(matrix) + row * norm.cols + me.col, count_in(row));
  };
  const auto load_row = [&](int64_t row) {
    load(x, norm.input, row);
    load(grad, norm.grad, row);
    stats = row < norm.rows ? norm.stats[row] : RowStats{0, 0};
  };

  Values& gain = shared<Exchange>().shelves[threadIdx.x].values;
  load_vector(norm.gain, me.col, me.count, gain);
#pragma unroll
  for (float& value : gain) value += norm.gain_offset;
  Values gain_sums = {};
  Values shift_sums = {};

  int64_t first = int64_t{blockIdx.x} * job.teams.count;
  if (kLoadsAhead) load_row(first + me.team);
  for (int turn = 0; first < norm.rows; first += step, turn ^= 1) {
    const int64_t row = first + me.team;
    if (!kLoadsAhead) load_row(row);
    skip = {};
    if (norm.skip != nullptr) load(skip, norm.skip, row);

    const float rstd = stats.rstd;
    Values unit, scaled;
    RowSums sums{0, 0};
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      unit[i] = (x[i] - stats.mean) * rstd;
      scaled[i] = grad[i] * gain[i];
      gain_sums[i] += grad[i] * unit[i];
      shift_sums[i] += grad[i];
      sums.grad += scaled[i];
      sums.product += scaled[i] * unit[i];
    }
    if (kLoadsAhead) load_row(row + step);

    sums = me.team_sum(sums, job.teams, turn);
    const float mean_grad = norm.centered ? sums.grad * per_col : 0;
    const float mean_product = sums.product * per_col;
    Values result;
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      result[i] = skip[i] + (scaled[i] - mean_grad - unit[i] * mean_product) * rstd;
    }
    store_quads(static_cast<T*>(norm.grad_input) + row * norm.cols + me.col, count_in(row), result);
  }

  const auto cols = static_cast<int>(norm.cols);
  write_strip(gain_sums, job.teams, cols, norm.strips + blockIdx.x * norm.cols);
  __syncthreads();
  write_strip(shift_sums, job.teams, cols, norm.strips + (gridDim.x + blockIdx.x) * norm.cols);
}

// Each row's means of the scaled gradient, alone and times the normalised input.
struct StripMeans {
  float grad[kNormStripRows];
  float product[kNormStripRows];
};

// For any other width. It reads a strip twice, first with a warp to a row.
template <class T>
__global__ void __launch_bounds__(kThreads) two_pass_norm_backward_kernel(const NormBackward norm) {
  StripMeans& means = shared<StripMeans>();
  const int64_t first = int64_t{blockIdx.x} * kNormStripRows;
  const int rows = static_cast<int>(smaller<int64_t>(norm.rows - first, int64_t{kNormStripRows}));
  const T* inputs = static_cast<const T*>(norm.input) + first * norm.cols;
  const T* grads = static_cast<const T*>(norm.grad) + first * norm.cols;
  Packet<T> x, grad;
  Values gain;

  for (int r = static_cast<int>(threadIdx.x / kWarpSize); r < rows; r += kWarps) {
    const RowStats stats = norm.stats[first + r];
    float sum = 0;
    float product = 0;
    for (int64_t col = threadIdx.x % kWarpSize * kPacket; col < norm.cols; col += kSpan) {
      const int count = packet_count(col, norm.cols);
      x.load(inputs + r * norm.cols + col, count);
      grad.load(grads + r * norm.cols + col, count);
      load_vector(norm.gain, col, count, gain);
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        const float scaled = grad[i] * (gain[i] + norm.gain_offset);
        sum += scaled;
        product += scaled * ((x[i] - stats.mean) * stats.rstd);
      }
    }
    sum = warp_sum(sum);
    product = warp_sum(product);
    if (threadIdx.x % kWarpSize == 0) {
      means.grad[r] = norm.centered ? sum / static_cast<float>(norm.cols) : 0;
      means.product[r] = product / static_cast<float>(norm.cols);
    }
  }
  __syncthreads();

  // Now a thread owns columns, so that the parameter gradients stay in its registers.
  for (int64_t col = threadIdx.x * kPacket; col < norm.cols; col += kThreads * kPacket) {
    const int count = packet_count(col, norm.cols);
    load_vector(norm.gain, col, count, gain);
    Values gain_sums = {};
    Values shift_sums = {};
    for (int r = 0; r < rows; ++r) {
      const RowStats stats = norm.stats[first + r];
      x.load(inputs + r * norm.cols + col, count);
      grad.load(grads + r * norm.cols + col, count);
      Values result;
      load_vector({norm.skip, norm.dtype}, (first + r) * norm.cols + col, count, result);
#pragma unroll
      for (int i = 0; i < kPacket; ++i) {
        const float unit = (x[i] - stats.mean) * stats.rstd;
        const float scaled = grad[i] * (gain[i] + norm.gain_offset);
        gain_sums[i] += grad[i] * unit;
        shift_sums[i] += grad[i];
        result[i] += (scaled - means.grad[r] - unit * means.product[r]) * stats.rstd;
      }
      store_values(static_cast<T*>(norm.grad_input) + (first + r) * norm.cols + col, count, result);
    }
    store_values(norm.strips + blockIdx.x * norm.cols + col, count, gain_sums);
    store_values(norm.strips + (int64_t{gridDim.x} + blockIdx.x) * norm.cols + col, count,
                 shift_sums);
  }
}

}  // namespace

int64_t norm_strips(int64_t rows, int64_t cols, const Device& device) {
  if (!fits_in_registers(cols)) return ceil_div(rows, kNormStripRows);
  return smaller<int64_t>(ceil_div(rows, Teams(cols).count * kLeastRowsPerTeam),
                          device.multiprocessors);
}

void launch_norm_backward(const NormBackward& norm, const Device& device, cudaStream_t stream) {
  const int64_t blocks = norm_strips(norm.rows, norm.cols, device);
  with_dtype(norm.dtype, [&]<class T>() {
    if (!fits_in_registers(norm.cols)) {
      return launch(two_pass_norm_backward_kernel<T>, blocks, sizeof(StripMeans), stream, norm);
    }
    const Teams teams(norm.cols);
    launch(norm_backward_kernel<T>, blocks, sizeof(Exchange), stream, BackwardLaunch{norm, teams},
           teams.threads());
  });
}

}  // namespace tfp8::cuda
