"""Finding out what a module or function computes, by running it on small tensors on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core import torch_internals
from transformer_fp8._core.activations import IN_PYTORCH

# How far two FP32 evaluations of one formula may differ. The two GELUs differ ten times as much.
_TOLERANCE = 1e-5
# The sizes of a probe's inputs. A norm's epsilon shows at the smallest, and a clamp at the largest.
MAGNITUDES = (0.03, 1.0, 300.0)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Whatever modes the caller is in, and without drawing its random numbers."""
    with (
        torch_internals.outside_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def copy_with(module: Any, stock: Any, replaced: dict[str, Any]) -> Any:
    """A shallow copy of class `stock`, in which dotted paths lead to other values."""
    copy = object.__new__(stock)
    vars(copy).update(vars(module))
    inner: dict[str, dict[str, Any]] = {}
    for path, value in replaced.items():
        name, _, rest = path.partition(".")
        if rest:
            inner.setdefault(name, {})[rest] = value
        else:
            vars(copy)[name] = value
    for name, values in inner.items():
        holder = getattr(module, name)
        vars(copy)[name] = unhooked(copy_with(holder, type(holder), values))
    return copy


def unhooked(callee: Any) -> Callable[..., Any]:
    """Calls a module so that no hook sees it."""
    if not isinstance(callee, torch.nn.Module):
        function: Callable[..., Any] = callee
        return function
    return lambda *args, **kwargs: type(callee).forward(callee, *args, **kwargs)


def behaviour(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Its outputs, and the gradients of its inputs. None if it does not take them."""
    leaves = [input.clone().requires_grad_() for input in inputs]
    try:
        result = function(*leaves)
        outputs = list(result) if isinstance(result, tuple) else [result]
        weights = [torch.arange(x.numel()).sin().view(x.shape).to(x.dtype) for x in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, weights)]
    except Exception:  # it is somebody else's code, and may refuse in any way
        return None


def agree(found: list[Tensor] | None, expected: list[Tensor] | None) -> bool:
    if found is None or expected is None or len(found) != len(expected):
        return False
    return all(
        a.shape == b.shape and a.dtype == b.dtype and bool((a - b).norm() <= _TOLERANCE * b.norm())
        for a, b in zip(found, expected, strict=True)
    )


def is_stateless(activation: Any) -> bool:
    if not isinstance(activation, torch.nn.Module):
        return True
    return not [*activation.children(), *activation.parameters(), *activation.buffers()]


def in_mode(activation: Any, training: bool) -> Any:
    if isinstance(activation, torch.nn.Module):
        activation = copy_with(activation, type(activation), {"training": training})
    return unhooked(activation)


def activation_name(activation: Any) -> str | None:
    """Which of our kernels' activations it is, in training and out of it."""
    if not callable(activation) or not is_stateless(activation):
        return None
    with isolated():
        inputs = [magnitude * random(4, 16) for magnitude in MAGNITUDES]
        modes = [in_mode(activation, training) for training in (True, False)]
        found = [behaviour(mode, [input]) for mode in modes for input in inputs]
        for name, ours in IN_PYTORCH.items():
            if all(map(agree, found, (behaviour(ours, [x]) for _ in modes for x in inputs))):
                return name
    return None
