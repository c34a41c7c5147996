// The CUDA runtime of the pretend GPU: its attributes, launch limits and shared memory.
#include "card.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <stdexcept>

namespace {
// All that a kernel gets without opting in to more.
constexpr size_t kSharedLimit = size_t{48} * 1024;
constexpr unsigned char kPoison = 0xFF;
}  // namespace

namespace tfp8::cuda {
uint4 shared_memory[kSharedLimit / sizeof(uint4)];
}

namespace host {

Card card;
Counts counts;
uint3 thread_index, block_index;
dim3 grid_size;

cudaStream_t stream() { return reinterpret_cast<cudaStream_t>(&card); }

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (card.no_kernel_image != 0) return cudaErrorNoKernelImageForDevice;
  if (config.stream != stream()) return cudaErrorInvalidResourceHandle;
  if (config.dynamicSmemBytes > kSharedLimit) return cudaErrorInvalidValue;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  if (grid.y * grid.z * block.y * block.z != 1 || block.x % 32 != 0) {
    throw std::logic_error("the shim runs one-dimensional grids of whole warps");
  }

  ++counts.kernels;
  grid_size = grid;
  auto* shared = reinterpret_cast<unsigned char*>(tfp8::cuda::shared_memory);
  unsigned char* beyond = shared + config.dynamicSmemBytes;
  const size_t spare = kSharedLimit - config.dynamicSmemBytes;
  ASAN_UNPOISON_MEMORY_REGION(shared, kSharedLimit);
  memset(beyond, kPoison, spare);
  ASAN_POISON_MEMORY_REGION(beyond, spare);
  for (unsigned i = 0; i < grid.x; ++i) {
    block_index = {card.reversed != 0 ? grid.x - 1 - i : i, 0, 0};
    // A huge number rather than NaN, which fmaxf would hide.
    memset(shared, 0x7E, config.dynamicSmemBytes);
    run_block(block.x, kernel);
  }
  ASAN_UNPOISON_MEMORY_REGION(beyond, spare);
  if (std::any_of(beyond, beyond + spare, [](unsigned char byte) { return byte != kPoison; })) {
    throw std::logic_error("a kernel wrote past its shared memory");
  }
  return cudaSuccess;
}

}  // namespace host

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int /*device*/) {
  if (attr == cudaDevAttrComputeCapabilityMajor) {
    *value = static_cast<int>(host::card.arch / 10);
  } else if (attr == cudaDevAttrComputeCapabilityMinor) {
    *value = static_cast<int>(host::card.arch % 10);
  } else if (attr == cudaDevAttrMultiProcessorCount) {
    *value = static_cast<int>(host::card.multiprocessors);
  } else {
    return cudaErrorInvalidValue;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "the host shim refused the call"; }
