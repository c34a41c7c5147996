"""One parameter's state: making it, and turning it from one form into another (docs/memory.md)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core import torch_internals
from transformer_fp8._core.extension import ops
from transformer_fp8._optim import layout
from transformer_fp8._optim.layout import own_part

VERSION = 1
MOMENT_DTYPES = {"fp8": torch.uint8, "bf16": torch.bfloat16, "fp32": torch.float32}
FIRST, SECOND = MOMENTS = ("exp_avg", "exp_avg_sq")
CODES, SCALES = "_codes", "_scales"
REMAINDER, MASTER = "remainder", "master_param"
_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TIE = -(2**15)  # the low bits, as an int16, of an FP32 halfway between two BF16 values

State = dict[str, Any]


class Form(NamedTuple):
    moments: torch.dtype
    extra: str | None  # the key of the weight's low bits

    @property
    def is_coded(self) -> bool:
        return self.moments == torch.uint8

    def key_of(self, moment: str) -> str:
        return moment + CODES if self.is_coded else moment

    def describes(self, state: State) -> bool:
        first = state.get(self.key_of(FIRST))
        extra = next((key for key in (REMAINDER, MASTER) if key in state), None)
        return first is not None and first.dtype == self.moments and extra == self.extra


def form_of(parameter: Tensor, group: Mapping[str, Any]) -> Form:
    if parameter.dtype not in _WEIGHT_DTYPES:
        raise TypeError(f"a parameter must be float32, bfloat16 or float16, not {parameter.dtype}")
    moments = MOMENT_DTYPES[group["state"] if layout.is_narrowable(parameter) else "fp32"]
    if parameter.dtype == torch.float16:
        return Form(moments, MASTER)
    keeps_remainder = group["remainders"] and parameter.dtype == torch.bfloat16
    return Form(moments, REMAINDER if keeps_remainder else None)


def fitted(given: Mapping[str, Any], parameter: Tensor, form: Form) -> State:
    """`given` in that form. It may be empty, of any form of ours, or torch's."""
    if FIRST in given and FIRST + CODES in given:
        # torch adds a full state dict's other keys to the optimizer's own, perhaps on one rank.
        raise ValueError(
            f"the state has both {FIRST!r} and {FIRST + CODES!r}, as when "
            "set_optimizer_state_dict is given a checkpoint of another form. Load that into the "
            "kind of optimizer that saved it, and pass its state_dict() to this one."
        )
    state: State = {"step": torch.tensor(float(given.get("step", 0)), device="cpu")}
    for name in MOMENTS:
        if not form.is_coded:
            values = _moment(given, name, parameter) if given else _zeros(parameter, form.moments)
            state[name] = layout.spread_like(parameter, values.to(form.moments))
            continue
        if name + CODES in given:
            codes, scales = _coded(given, name, parameter)
        elif given:
            codes, scales = ops.encode_moment(_entry(given, name, parameter), name == SECOND)
        else:
            codes = _zeros(parameter, torch.uint8)
            scales = codes.new_zeros(layout.scales_shape(codes))
        state[name + CODES] = layout.spread_like(parameter, codes)
        state[name + SCALES] = layout.spread_scales(parameter, scales)
    if form.extra is not None:
        make = _remainder if form.extra == REMAINDER else _master
        state[form.extra] = layout.spread_like(parameter, make(given, parameter))
    return state


def for_saving(state: State, parameter: Tensor, is_split: bool) -> State:
    """Widens, exactly, whatever cannot be sharded or gathered as it is."""
    saved = dict(state)
    flattened = torch_internals.is_flattened(parameter)
    if FIRST + CODES in state and (flattened or is_split or not layout.blocks_are_whole(parameter)):
        for name in MOMENTS:
            saved[name] = layout.spread_like(parameter, _moment(state, name, parameter))
            del saved[name + CODES], saved[name + SCALES]
    if flattened and (REMAINDER in state or MASTER in state):
        return {key: value.float() for key, value in saved.items()}  # FSDP1 gathers one dtype
    if REMAINDER in state and (is_split or torch_internals.is_dtensor(parameter)):
        # Neither NCCL nor gloo has int16.
        saved[REMAINDER] = layout.spread_like(parameter, own_part(state[REMAINDER]).int())
    return saved


def _zeros(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    part = own_part(parameter)
    return torch.zeros(part.shape, dtype=dtype, device=part.device)


def _entry(
    given: Mapping[str, Any], key: str, parameter: Tensor, shape: tuple[int, ...] | None = None
) -> Tensor:
    """This rank's part of it, beside the parameter."""
    if not isinstance(value := given.get(key), Tensor):
        raise ValueError(f"the optimizer's state has no tensor {key!r}: its keys are {list(given)}")
    placements = [getattr(each, "placements", None) for each in (value, parameter)]
    if None not in placements and placements[0] != placements[1]:
        raise ValueError(f"{key} is sharded as {placements[0]}, but its parameter {placements[1]}")
    part, wanted = own_part(value), shape or tuple(own_part(parameter).shape)
    if part.shape != wanted:
        raise ValueError(f"{key} has shape {tuple(part.shape)} on this rank, and not {wanted}")
    return part.detach().to(own_part(parameter).device).contiguous()


def _coded(given: Mapping[str, Any], name: str, parameter: Tensor) -> tuple[Tensor, Tensor]:
    codes = _entry(given, name + CODES, parameter)
    scales = _entry(given, name + SCALES, parameter, layout.scales_shape(codes))
    # A torch optimizer that has loaded them has cast them, and every float type holds a byte.
    return codes.to(torch.uint8), scales.to(torch.uint8)


def _moment(given: Mapping[str, Any], name: str, parameter: Tensor) -> Tensor:
    if name + CODES not in given:
        return _entry(given, name, parameter)
    values: Tensor = ops.decode_moment(*_coded(given, name, parameter), name == SECOND)
    return values


def _remainder(given: Mapping[str, Any], parameter: Tensor) -> Tensor:
    if REMAINDER in given:
        return _entry(given, REMAINDER, parameter).to(torch.int16)
    if MASTER not in given:
        return _zeros(parameter, torch.int16)
    # Transformer Engine keeps either kind under this key.
    master = _entry(given, MASTER, parameter)
    if master.dtype == torch.int16:
        return master
    low_bits = master.float().view(torch.int32).to(torch.int16)
    # At a tie we cannot tell whether the BF16 weight was rounded up or down, so it stays as it is.
    return low_bits.masked_fill_(low_bits == _TIE, 0)


def _master(given: Mapping[str, Any], parameter: Tensor) -> Tensor:
    source = _entry(given, MASTER, parameter) if MASTER in given else own_part(parameter).detach()
    return source.float().contiguous()
