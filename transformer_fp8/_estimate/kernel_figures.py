"""Every figure about our own CUDA kernels that a price uses. Count again when a kernel changes."""

from __future__ import annotations

from typing import NamedTuple

from transformer_fp8._core.specs import Producer


class Instructions(NamedTuple):
    """On sm_90, for each element that a BF16 cast produces, in each of its two kinds of pass."""

    measuring: float
    writing: float
    summing: float = 0  # added to the first pass of a cast that also sums its columns


# The kernels of cast_aligned.cu, as tools/sass_counts.py counts them. By producer, activation, and
# whether that is gated.
ALIGNED_INSTRUCTIONS = {
    (Producer.IDENTITY, None, False): Instructions(4.5, 8.9, 2.5),
    (Producer.NORM, None, False): Instructions(10.0, 14.6),
    (Producer.ACTIVATION, "gelu", False): Instructions(12.5, 16.4),
    (Producer.ACTIVATION, "gelu_exact", False): Instructions(20.5, 24.5),
    (Producer.ACTIVATION, "gelu", True): Instructions(15.3, 19.6),
    (Producer.ACTIVATION, "silu", True): Instructions(12.2, 16.5),
    (Producer.ACTIVATION_GRAD, "gelu", False): Instructions(20.3, 24.5, 2.6),
    (Producer.ACTIVATION_GRAD, "gelu_exact", False): Instructions(23.2, 27.5, 2.3),
    (Producer.ACTIVATION_GRAD, "gelu", True): Instructions(13.0, 17.2, 2.1),
    (Producer.ACTIVATION_GRAD, "silu", True): Instructions(10.6, 14.7, 2.1),
}
# Every other cast, by producer and gating: the general kernel's usual way, for GELU and SwiGLU.
GENERAL_INSTRUCTIONS = {
    (Producer.IDENTITY, False): Instructions(9, 16),
    (Producer.NORM, False): Instructions(19, 26),
    (Producer.GATHER, False): Instructions(11, 18),  # not counted: the plain cast's, and a product
    (Producer.ACTIVATION, False): Instructions(28, 35),
    (Producer.ACTIVATION, True): Instructions(25, 32),
    (Producer.ACTIVATION_GRAD, False): Instructions(44, 51),
    (Producer.ACTIVATION_GRAD, True): Instructions(36, 43),
}

# For each element, in the kernels for BF16 weights or logits, as tools/step_counts.py counts them.
ADAM_INSTRUCTIONS = {"fp8": 118, "bf16": 86, "fp32": 72}
ADAM_TENSORS_IN_LAUNCH = 32
CROSS_ENTROPY_INSTRUCTIONS = Instructions(13.6, 14.5)  # the sums, and then the gradient

# Shares of the copy rate. These are assumed, not counted.
STREAMING_SHARE = 0.88
ROTATE_SHARE = 0.75

# The rows behind each row of FP32 partial sums, which is written once and read once.
CAST_STRIP_ROWS = 128
TWO_PASS_NORM_STRIP_ROWS = 32

# The norm's backward holds a row in registers if it is no wider than this, and a multiple of 8.
NORM_BLOCK_COLS = 8192
NORM_LEAST_TURNS = 4  # of a block, each over that many elements

MOST_PARTS = 3  # that a cast reads in place
