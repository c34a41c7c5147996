"""Sorts parameters into as few calls of `adam_step` as their kinds allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core import torch_internals
from transformer_fp8._core.extension import ops
from transformer_fp8._optim.layout import Place, own_part
from transformer_fp8._optim.state import FIRST, SCALES, SECOND, Form, State


class Work(NamedTuple):
    parameter: Tensor
    gradient: Tensor
    state: State
    form: Form
    number: int  # among all of the optimizer's parameters
    place: Place


class _Kind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    gradient_dtype: torch.dtype
    form: Form
    step: int


def update(all_work: Iterable[Work], group: Mapping[str, Any]) -> None:
    batches: dict[_Kind, list[Work]] = defaultdict(list)
    for work in all_work:
        parameter, step = work.parameter, int(work.state["step"]) + 1
        device = own_part(parameter).device
        batches[_Kind(device, parameter.dtype, work.gradient.dtype, work.form, step)].append(work)
    for kind, batch in batches.items():
        if kind.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError(
                "a CUDA graph would replay one step's number and random bits for ever. Call "
                "optimizer.step() outside the graph."
            )
        _step(batch, kind, group)
        for work in batch:
            work.state["step"].fill_(kind.step)
        torch.autograd.graph.increment_version([work.parameter for work in batch])


def _step(batch: list[Work], kind: _Kind, group: Mapping[str, Any]) -> None:
    def entries(key: str | None) -> list[Tensor]:
        return [] if key is None else [own_part(work.state[key]) for work in batch]

    form = kind.form
    beta1, beta2 = group["betas"]
    ops.adam_step.default(
        weights=[own_part(work.parameter) for work in batch],
        grads=[_own_gradient(work) for work in batch],
        firsts=entries(form.key_of(FIRST)),
        seconds=entries(form.key_of(SECOND)),
        first_scales=entries(FIRST + SCALES if form.is_coded else None),
        second_scales=entries(SECOND + SCALES if form.is_coded else None),
        extras=entries(form.extra),
        numbers=[work.number for work in batch],
        origins=[work.place.origin for work in batch],
        row_strides=[work.place.row_stride for work in batch],
        step=kind.step,
        seed=group["seed"],
        lr=float(group["lr"]),
        beta1=float(beta1),
        beta2=float(beta2),
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled=bool(group["decoupled_weight_decay"]),
        bias_correction=bool(group["bias_correction"]),
        maximize=bool(group["maximize"]),
    )


def _own_gradient(work: Work) -> Tensor:
    parameter: Any = work.parameter
    gradient: Any = work.gradient
    # Under sequence parallelism, a norm's gradient is still a partial sum.
    if torch_internals.is_dtensor(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(parameter.device_mesh, parameter.placements)
    part = own_part(gradient)
    if type(part) is not Tensor and hasattr(part, "wait"):  # the collective is in flight
        part = part.wait()
    return part if part.dtype == parameter.dtype else part.float()
