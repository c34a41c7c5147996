// The pretend GPU: what the tests can set, and what they can count. backends.py mirrors both.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

namespace host {

struct Card {
  int64_t arch;
  int64_t cublas_version;
  int64_t multiprocessors;
  int64_t reversed;          // run blocks, warps and lanes from last to first
  int64_t accumulator_bits;  // 0 for FP32
  int64_t no_algorithm;      // heuristic queries find nothing
  int64_t no_kernel_image;   // the build has no code for this card
  int64_t wrong_products;    // a broken library: every product is NaN
  int64_t misread_mode;      // a wrong guess: in this scale mode, every row gets the first's scale
  int64_t refused_mode;      // a wrong guess: this scale mode is an error
  int64_t ignores_beta;      // a wrong guess: the output is always overwritten
  int64_t keep_products;     // describe each product for host_take_products
  int64_t watch_begin, watch_end;
};

struct Counts {
  int64_t kernels, products, heuristics, watched_bytes;
  int64_t encoded;  // values that were rounded to FP8
};

extern Card card;
extern Counts counts;

// Not the default stream, so that work which forgets to pass it on is caught.
cudaStream_t stream();

// Checks the launch, then runs `kernel` once for each thread.
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);

// fibers.cpp
void run_block(unsigned threads, const std::function<void()>& kernel);
void barrier();
uint32_t shuffle_xor(uint32_t value, int distance);

extern uint3 thread_index, block_index;
extern dim3 grid_size;

}  // namespace host
