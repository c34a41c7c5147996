"""Stepping each parameter as soon as backward has its gradient, which is then freed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from transformer_fp8._core import torch_internals
from transformer_fp8._core.torch_internals import WrapperTensor, pytree
from transformer_fp8._optim.layout import own_part, spread_like

_VIEWS = ("detach", "alias")
_NORMS = ("linalg_vector_norm", "linalg__powsum", "_foreach_norm", "_foreach_powsum")
_SCALINGS = ("mul_", "_foreach_mul_")
_ADDITIONS = ("add", "add_")
_HUGE = 1e15  # FP32 holds the sum of many of its squares

# For each parameter, the hook of the latest optimizer that was given it.
_hooks: Any = WeakIdKeyDictionary()


class UsedGradient(WrapperTensor):
    """Stands for a freed gradient until `step()`. None there would let clipping do nothing.

    `Trainer` clips to infinity just to log the norm, and that must pass. So the norm is huge but
    finite: infinity then gives a factor of 1, which harms no other gradient, and a real limit less.
    """

    def dense(self) -> Tensor:
        raise _excluded("reading a gradient")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"UsedGradient({tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name in _VIEWS:
            return cls.shaped_like(args[0], args[0].dtype)
        if name in _NORMS:
            given = pytree.tree_map_only(cls, _huge, args)
            return func(*given, **kwargs or {})
        if name in _SCALINGS:
            factor = args[1]
            if isinstance(factor, Tensor) and factor.dim() == 0 and factor == 1:
                return args[0] if name == "mul_" else None
            raise _excluded("clipping or scaling gradients (in Trainer, set max_grad_norm=0)")
        if name in _ADDITIONS:
            raise _excluded("accumulating gradients, or a second backward pass before step(),")
        if name.startswith("_amp_"):
            raise _excluded("GradScaler")
        raise _excluded(f"{func}, as DistributedDataParallel or another optimizer would use it,")


def _huge(like: Tensor) -> Tensor:
    return torch.full((1,) * like.dim(), _HUGE, dtype=torch.float32, device=like.device)


def _excluded(what: str) -> RuntimeError:
    return RuntimeError(
        f"step_in_backward=True has already applied and freed this gradient, so {what} cannot "
        "work. Leave that out, or use step_in_backward=False."
    )


def is_used(gradient: Tensor | None) -> bool:
    return isinstance(torch_internals.local_tensor(gradient), UsedGradient)


def refuse_used(gradient: Tensor) -> None:
    if is_used(gradient):
        raise _excluded("a step of another optimizer")


def unwatch(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if parameter in _hooks:
            _hooks.pop(parameter).remove()


def watch(parameter: Tensor, step: Callable[[Tensor], bool]) -> None:
    """`step` is a method of an optimizer, which stops stepping once it is garbage."""
    if torch_internals.is_flattened(parameter):
        raise NotImplementedError(
            "step_in_backward=True is not implemented for FSDP1, which reduces a gradient after "
            "its parameter's hooks. Use fully_shard."
        )
    method = weakref.WeakMethod(step)

    @torch.compiler.disable
    def hook(ready: Tensor) -> None:
        if (current := method()) is not None and current(ready):
            gradient: Any = ready.grad
            part = own_part(gradient)
            ready.grad = spread_like(ready, UsedGradient.shaped_like(part, part.dtype))

    unwatch([parameter])
    _hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)
