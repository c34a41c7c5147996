"""The order in which named values cross the dispatcher. Its twin is csrc/ops/codec.cpp.

Operators take `int[]` and `Tensor[]`, which trace well. No other file counts their positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from torch import Tensor

from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import (
    ACTIVATIONS,
    Adapter,
    CastSpec,
    CastWeight,
    Fp8Format,
    Grain,
    Norm,
    Operand,
    Plan,
    Precision,
    Recording,
    Split,
)

_WEIGHT_POWER_OF_TWO = 7  # in a plan: the last field of the second rule
_ENDS = 4  # in a routing


def rule(spec: CastSpec) -> tuple[int, ...]:
    """The `rule` argument of a cast."""
    return (spec.format.value, spec.source.value, spec.margin, int(spec.power_of_two))


def encoded(plan: Plan) -> Plan:
    specs = (plan.input, plan.weight, plan.grad_output)
    rules = [field for spec in specs for field in rule(spec)]
    grains = [spec.grain.value for spec in specs]
    precisions = [plan.forward.value, plan.input_grad.value, plan.weight_grad.value]
    return plan._replace(encoded=(*rules, *grains, *precisions))


def in_high_precision(plan: Plan) -> Plan:
    """The same casts, which still record their amax, but no FP8 product."""
    high = Precision.HIGH
    return encoded(Plan(plan.input, plan.weight, plan.grad_output, high, high, high))


def for_experts(plan: Plan, activations: Grain, weight: Grain) -> Plan:
    """The same products, in E4M3 throughout and with these scales."""
    input, weights = (
        CastSpec(Fp8Format.E4M3, grain, power_of_two=True) for grain in (activations, weight)
    )
    precisions = [plan.forward, plan.input_grad, plan.weight_grad]
    if weight is Grain.TILE:  # block scales need the split accumulator
        precisions = [Precision.FP8 if p is Precision.FAST_FP8 else p for p in precisions]
    forward, input_grad, weight_grad = precisions
    return encoded(Plan(input, weights, input, forward, input_grad, weight_grad))


def head_plan(plan: Plan) -> tuple[int, ...]:
    """The `plan` of `linear_cross_entropy`. Beside the target's entry, E4M3 would round most
    probabilities to zero, so the gradient is always E5M2."""
    wide_range = plan._replace(grad_output=plan.grad_output._replace(format=Fp8Format.E5M2))
    return (*encoded(wide_range).encoded, int(Recording.OFF), 0)


def group_ends(routing: list[Tensor]) -> Tensor:
    """Where each expert's rows end."""
    return routing[_ENDS]


def product_arguments(
    plan: Plan,
    recording: Recording,
    *,
    weights: list[Tensor],
    biases: list[Tensor],
    records: list[Tensor],
    tallies: list[Tensor],
    cast: CastWeight | None,
    hint: Tensor | None,
    main_grad: Tensor | None,
    overwrite_main_grad: bool,
) -> tuple[Any, ...]:
    """What `linear`, `norm_linear` and `mlp` take for each of their products."""
    weight_cast = [] if hint is None else [hint]
    if cast is not None:
        weight_cast = [cast.forward.data, cast.forward.scales]
        if cast.transposed is not None:
            weight_cast += [cast.transposed.data, cast.transposed.scales]
    fields = (*plan.encoded, int(recording), int(overwrite_main_grad))
    if cast is not None and cast.free_scales:
        fields = (*fields[:_WEIGHT_POWER_OF_TWO], 0, *fields[_WEIGHT_POWER_OF_TWO + 1 :])
    return fields, weights, biases, records + tallies, weight_cast, main_grad


def parallel_arguments(
    group: str | None, size: int, rank: int, split: Split, sequence: bool
) -> tuple[Any, ...]:
    """What `linear`, `norm_linear` and `mlp` take last, on more than one rank."""
    return group, (size, rank, split.value, int(sequence))


class _Step(IntEnum):
    NORM = 0
    PROJECTIONS = 1
    ACTIVATION = 2
    GATHER = 3
    COMBINE = 4


class Steps:
    """The arguments of the `layer` or `expert_layer` operator, a step at a time."""

    def __init__(self) -> None:
        self._fields: list[int] = []
        self._numbers: list[float] = []
        self._tensors: list[Tensor] = []
        self._state: list[Tensor] = []

    def norm(self, norm: Norm, *, passes_input: bool) -> None:
        """`passes_input` adds a last output, the input, whose gradient the norm's pass adds."""
        flags = (norm.shift is not None, norm.centered, norm.zero_centered, passes_input)
        self._fields += [_Step.NORM.value, *[int(flag) for flag in flags]]
        self._numbers.append(norm.eps)
        self._tensors += [norm.gain] if norm.shift is None else [norm.gain, norm.shift]

    def projections(self, products: Sequence[tuple[tuple[Any, ...], Sequence[Adapter]]]) -> None:
        """Products of one input: for each, its `product_arguments` and its adapters."""
        self._fields += [_Step.PROJECTIONS.value, len(products)]
        for (plan, weights, biases, state, weight_cast, _), adapters in products:
            lists = (weights, biases, state, weight_cast, adapters)
            self._fields += [*plan, *[len(items) for items in lists]]
            self._tensors += [*weights, *biases, *weight_cast]
            self._state += state
            for adapter in adapters:
                self._tensors += [adapter.down, adapter.up]
                self._numbers += [adapter.scale, adapter.dropout]

    def activation(self, name: str, *, gated: bool) -> None:
        self._fields += [_Step.ACTIVATION.value, ACTIVATIONS.index(name), int(gated)]

    def gather(self, weights: Tensor | None = None) -> None:
        """From tokens to their experts' rows, each times its routing weight."""
        self._routing_step(_Step.GATHER, weights)

    def combine(self, weights: Tensor | None = None) -> None:
        """The way back: a token gets the weighted sum of its rows."""
        self._routing_step(_Step.COMBINE, weights)

    def _routing_step(self, step: _Step, weights: Tensor | None) -> None:
        self._fields += [step.value, int(weights is not None)]
        self._tensors += [] if weights is None else [weights]

    def run_experts(self, input: Tensor, routing: list[Tensor]) -> Tensor:
        output: Tensor = ops.expert_layer.default(
            input, routing, self._fields, self._numbers, self._tensors, self._state
        )
        return output

    def run(self, input: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = ops.layer.default(
            input, self._fields, self._numbers, self._tensors, self._state
        )
        return outputs


def cast(
    parts: list[Tensor], spec: CastSpec, stored: Tensor | None = None, *, measure: bool = True
) -> Operand:
    """The parts stacked, padded and cast. `stored` is the record of a stored scale."""
    if spec.grain != Grain.TENSOR:
        data, _, scales, _, _ = ops.cast_blocks(parts, spec.format.value, spec.grain.value)
    else:
        data, _, scales, _ = ops.cast(parts, rule(spec), stored, measure)
    return Operand(data, scales, spec)


def cast_weight(
    parts: list[Tensor], spec: CastSpec, stored: Tensor | None, *, record_amax: bool
) -> CastWeight:
    """Both layouts, from one read."""
    if spec.grain != Grain.TENSOR:
        data, transposed, scales, _, transposed_scales = ops.cast_blocks(
            parts, spec.format.value, spec.grain.value, transposed=True
        )
    else:
        operator = ops.cast_recording if record_amax else ops.cast
        data, transposed, scales, _ = operator(parts, rule(spec), stored, transposed=True)
        transposed_scales = scales
    return CastWeight(Operand(data, scales, spec), Operand(transposed, transposed_scales, spec))


def measure(parts: list[Tensor], spec: CastSpec) -> Tensor:
    """The scale record that a per-tensor cast of the stacked parts would have."""
    record: Tensor
    _, _, record, _ = ops.cast(parts, rule(spec), data=False)
    return record
