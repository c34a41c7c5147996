#include "backends/cpu/kernels.h"

#define TFP8_QUOTE(name) #name
#define TFP8_NAME(name) TFP8_QUOTE(name)

namespace tfp8::cpu::TFP8_ISA {

const Kernels kKernels = {
    .name = TFP8_NAME(TFP8_ISA),
    .cast_tile = cast_tile,
    .cast_row = cast_row,
    .cast_block_tile = cast_block_tile,
    .finish_sums = finish_sums,
    .transpose_tile = transpose_tile,
    .produce_row = produce_row,
    .norm_stats_row = norm_stats_row,
    .norm_backward_strip = norm_backward_strip,
    .rotate_token = rotate_token,
    .add_residual_row = add_residual_row,
    .combine_token = combine_token,
    .dot_token = dot_token,
    .adam_blocks = adam_blocks,
    .cross_entropy_row = cross_entropy_row,
#if defined(TFP8_AVX512) || defined(TFP8_AVX2)
    .product = product_kernel,
#else
    .product = nullptr,
#endif
};

}  // namespace tfp8::cpu::TFP8_ISA
