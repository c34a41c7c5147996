// Writes a Source out in high precision: a stand-alone norm, or an operand kept out of FP8.
#include "backends/cuda/producer.cuh"

namespace tfp8::cuda {
namespace {

// A warp spans this many columns, and a thread keeps its gains for this many rows.
constexpr int kSpan = kWarpSize * kPacket;
constexpr int kWarpRows = 4;
constexpr int kBlockRows = kWarps * kWarpRows;

struct Produce {
  Source source;
  void* out;
};

// Left to choose, nvcc 13.2 spills on sm_120 to fit a fourth block. Zero leaves it the choice.
template <class T, Producer producer>
constexpr int kResidentBlocks =
    kCompiledArch >= 120 && sizeof(T) == 2 && producer == Producer::Norm ? 3 : 0;

template <class T, Producer producer>
__global__ void __launch_bounds__(kThreads, (kResidentBlocks<T, producer>))
    produce_kernel(const __grid_constant__ Produce params) {
  const Source& source = params.source;
  const auto spans = static_cast<uint32_t>(ceil_div(source.cols, kSpan));
  const int64_t first =
      int64_t{blockIdx.x / spans} * kBlockRows + threadIdx.x / kWarpSize * kWarpRows;
  const int64_t col = int64_t{blockIdx.x % spans} * kSpan + threadIdx.x % kWarpSize * kPacket;
  if (col >= source.cols) return;
  const PacketReader<T, producer> reader(source, col);
#pragma unroll 1
  for (int64_t row = first; row < smaller(first + kWarpRows, source.rows); ++row) {
    Values values;
    reader.read(row, values);
    store_values(static_cast<T*>(params.out) + row * source.cols + col,
                 packet_count(col, source.cols), values);
  }
}

}  // namespace

void launch_produce(const Source& source, void* out, cudaStream_t stream) {
  const int64_t blocks = ceil_div(source.rows, kBlockRows) * ceil_div(source.cols, kSpan);
  with_source(source, [&]<class T, Producer producer>() {
    launch(produce_kernel<T, producer>, blocks, 0, stream, Produce{source, out});
  });
}

}  // namespace tfp8::cuda
