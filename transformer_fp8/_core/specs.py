"""What a cast and a product are asked to do, by name. The enums mirror those of csrc/core."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Fp8Format(IntEnum):
    E4M3 = 0
    E5M2 = 1


class ScaleSource(IntEnum):
    MEASURED = 0  # from the tensor's own amax
    STORED = 1
    GUARDED = 2  # stored, unless that would clip or crush the tensor
    HINTED = 3  # as MEASURED, but an earlier cast's scale is tried first


class Grain(IntEnum):
    """Which values share a scale."""

    TENSOR = 0
    ROW = 1
    BLOCK = 2  # 1 x 128
    TILE = 3  # 128 x 128
    MICRO = 4  # 1 x 32


class Precision(IntEnum):
    FP8 = 0
    FAST_FP8 = 1  # partial sums may stay in reduced precision
    HIGH = 2
    DEQUANTIZED = 3  # HIGH for a backward product, on the values that the forward casts kept


class Recording(IntEnum):
    """Whether casts raise the amax of the delayed state."""

    OFF = 0
    TRAINING = 1
    CALIBRATING = 2


class Engine(IntEnum):
    """Which of PyTorch's kernels computes a block of attention."""

    CPU_FLASH = 0
    EFFICIENT = 1
    PRODUCTS = 2  # matrix products and a softmax


class Split(IntEnum):
    """Which of a weight's axes is divided among the ranks. A column is an output feature."""

    NONE = 0
    COLUMN = 1
    ROW = 2


class Role(IntEnum):
    """The tensors of a linear layer, in the order of their rows of delayed state."""

    INPUT = 0
    WEIGHT = 1
    GRAD_OUTPUT = 2


class Producer(IntEnum):
    """What a cast computes on the way."""

    IDENTITY = 0
    NORM = 1
    ACTIVATION = 2
    ACTIVATION_GRAD = 3
    GATHER = 4


ROLES = len(Role)
BLOCK_SIDE, MICRO_WIDTH = 128, 32
ALIGNMENT = 16  # of an operand's sides, and of an expert's rows
ACTIVATIONS = ("gelu", "gelu_exact", "qgelu", "silu", "relu", "srelu", "sigmoid")
TENSOR_CORE_EPSILON = 2.0**-13  # the step of their accumulators

# The fields of a scale record.
SCALE_INV, SCALE, AMAX, MARK = range(4)
RECORD_SIZE = 4

# The fields of a tally, which counts what casts did.
LARGEST, LOWEST_SCALE, ELEMENTS, CLIPPED, UNDERFLOWED, NON_FINITE, CASTS, RECASTS = range(8)
TALLY_SIZE = 8


class CastSpec(NamedTuple):
    """How one tensor is cast."""

    format: Fp8Format = Fp8Format.E4M3
    grain: Grain = Grain.TENSOR
    source: ScaleSource = ScaleSource.MEASURED
    margin: int = 0
    power_of_two: bool = False


class Operand(NamedTuple):
    """FP8 bytes and their scales: for one scale a record or a scalar, and otherwise a grid."""

    data: Tensor
    scales: Tensor
    spec: CastSpec


class CastWeight(NamedTuple):
    """A weight that is in FP8 already. Without `transposed`, backward transposes the bytes."""

    forward: Operand
    transposed: Operand | None = None
    free_scales: bool = False  # its fine scales may be other than powers of two


class Norm(NamedTuple):
    """A norm over the last dimension. Centred, it is LayerNorm, and otherwise RMSNorm."""

    gain: Tensor
    shift: Tensor | None
    centered: bool
    zero_centered: bool  # the gain is stored less one
    eps: float


class Adapter(NamedTuple):
    """A low-rank branch (LoRA), which adds `scale * dropout(x) @ down.T @ up.T` to a product."""

    down: Tensor
    up: Tensor
    scale: float
    dropout: float


class Plan(NamedTuple):
    """A recipe as the operators see it: three casts, and three products (fprop, dgrad, wgrad)."""

    input: CastSpec
    weight: CastSpec
    grad_output: CastSpec
    forward: Precision
    input_grad: Precision
    weight_grad: Precision
    encoded: tuple[int, ...] = ()  # filled in once by the codec, since every call sends it

    def spec(self, role: int) -> CastSpec:
        return (self.input, self.weight, self.grad_output)[role]
