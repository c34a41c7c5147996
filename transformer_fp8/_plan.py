"""The integers that describe a recipe to the operators. They mirror csrc/layers/linear.h.

A plan is a rule for each operand, a precision for each product, the recording mode, and whether
`main_grad` is overwritten.
"""

E4M3, E5M2 = range(2)
MEASURED, STORED, GUARDED = range(3)
FP8, FAST_FP8, HIGH = range(3)
NOT_RECORDING, TRAINING, CALIBRATING = range(3)

INPUT, WEIGHT, GRAD_OUTPUT = range(3)
OPERANDS = 3
RULE_SIZE = 4
RULES = OPERANDS * RULE_SIZE

# The fields of a scale record.
SCALE_INV, SCALE, AMAX, MARK = range(4)
RECORD_SIZE = 4

# What a cast may compute on the way (csrc/core/source.h and activation.h).
NORM, ACTIVATION, ACTIVATION_GRAD = range(1, 4)
PRODUCERS = {"norm": NORM, "activation": ACTIVATION, "activation gradient": ACTIVATION_GRAD}
ACTIVATIONS = ("gelu", "gelu_exact", "qgelu", "silu", "relu", "srelu", "sigmoid")

ALL_HIGH = (HIGH, HIGH, HIGH)
FP8_OFF = (0,) * RULES + ALL_HIGH


def rule(plan: tuple[int, ...], operand: int) -> tuple[int, ...]:
    return plan[operand * RULE_SIZE : (operand + 1) * RULE_SIZE]
