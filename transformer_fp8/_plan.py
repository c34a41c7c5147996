"""The integers that describe a recipe to the operators. They mirror csrc/layers/linear.h.

A plan is a rule for each operand, a grain for each operand, a precision for each product, the
recording mode, and whether `main_grad` is overwritten.
"""

E4M3, E5M2 = range(2)
MEASURED, STORED, GUARDED = range(3)
TENSOR, ROW, BLOCK, TILE, MICRO = range(5)
FP8, FAST_FP8, HIGH = range(3)
NOT_RECORDING, TRAINING, CALIBRATING = range(3)

INPUT, WEIGHT, GRAD_OUTPUT = range(3)
OPERANDS = 3
RULE_SIZE = 4
GRAINS = OPERANDS * RULE_SIZE
PRECISIONS = GRAINS + OPERANDS
BLOCK_SIDE, MICRO_WIDTH = 128, 32

# The fields of a scale record.
SCALE_INV, SCALE, AMAX, MARK = range(4)
RECORD_SIZE = 4

# The fields of a tally (csrc/ops/inspect.cpp).
LARGEST, LOWEST_SCALE, ELEMENTS, CLIPPED, UNDERFLOWED, NON_FINITE, CASTS, RECASTS = range(8)
TALLY_SIZE = 8

# What a cast may compute on the way (csrc/core/source.h and activation.h).
NORM, ACTIVATION, ACTIVATION_GRAD = range(1, 4)
PRODUCERS = {"norm": NORM, "activation": ACTIVATION, "activation gradient": ACTIVATION_GRAD}
ACTIVATIONS = ("gelu", "gelu_exact", "qgelu", "silu", "relu", "srelu", "sigmoid")

ALL_HIGH = (HIGH, HIGH, HIGH)
FP8_OFF = (0,) * PRECISIONS + ALL_HIGH


def rule(plan: tuple[int, ...], operand: int) -> tuple[int, ...]:
    return plan[operand * RULE_SIZE : (operand + 1) * RULE_SIZE]


def grain(plan: tuple[int, ...], operand: int) -> int:
    return plan[GRAINS + operand]
