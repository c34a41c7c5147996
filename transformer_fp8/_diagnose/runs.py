"""Running a user's model on their batch, watching it, and leaving no trace."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._core.models import plain_name
from transformer_fp8._core.torch_internals import (
    in_backward,
    is_dtensor,
    outside_dispatch_modes,
    pytree,
)
from transformer_fp8._diagnose import experts
from transformer_fp8._integrations.fusion.base import Fused
from transformer_fp8._integrations.loss import model as fused_loss
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._parallel.tensor import check_whole
from transformer_fp8._precision import regions
from transformer_fp8._precision.switch import Switch

FP8_OFF = regions.Setting(enabled=False, calibrating=False, recipe=None, group=None)
_SAMPLED_VALUES = 256


def check_model(role: str, model: nn.Module, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the {role} must be an nn.Module, not {model!r}")
    check_whole(model, caller)
    for name, parameter in model.named_parameters():
        if parameter.is_meta or is_dtensor(parameter) or "_fsdp_wrapped" in name:
            raise ValueError(
                f"the {role}'s {name} is sharded or offloaded. {caller} needs whole models."
            )


def named_modules(model: nn.Module) -> dict[str, Any]:
    """Without wrappers: of modules that share a plain name, the innermost."""
    return {plain_name(path): module for path, module in model.named_modules()}


def floating(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, item.name) for item in fields(value)]
    nested = value if isinstance(value, list | tuple) else ()
    return [tensor for item in nested for tensor in floating(item)]


def is_broken(tensors: Iterable[Tensor]) -> bool:
    """Masks and masked logits hold -inf on purpose."""
    return any(bool((tensor.isnan() | tensor.isposinf()).any()) for tensor in tensors)


def relative(actual: Tensor, expected: Tensor) -> float:
    expected = expected.detach().double()
    actual = actual.detach().to(expected)
    same = actual == expected
    error = torch.where(same, 0, actual - expected).norm()
    return float(error / expected.nan_to_num(0, 0, 0).norm()) if error != 0 else 0.0


def _random_states(devices: list[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


def switches(model: nn.Module) -> list[Switch]:
    """Those of its fused paths."""
    fused = (module for module in model.modules() if isinstance(module, Fused))
    return [module._fp8_switch for module in fused if module._fp8_fusion is not None]


@contextlib.contextmanager
def unchanged(model: nn.Module) -> Iterator[list[torch.device]]:
    """Restores buffers, scaling state and random state. Yields the model's CUDA devices."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    # These rescale their weight's rows in place as they look them up.
    embeddings: list[Any] = [m for m in model.modules() if getattr(m, "max_norm", None)]
    tables = [(m.weight, m.weight.detach().clone()) for m in embeddings]
    layers = [module for module in model.modules() if isinstance(module, Fp8Module)]
    tallies = [layer._tallies for layer in layers]
    accumulating = [layer for layer in layers if layer.fuse_wgrad_accumulation]
    for layer in layers:
        layer._tallies = []
    for layer in accumulating:
        layer.fuse_wgrad_accumulation = False
    devices = list({p.device for p in model.parameters() if p.is_cuda})
    try:
        with torch.random.fork_rng(devices), contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer._precision.preserved())
            for switch in switches(model):
                stack.enter_context(switch.preserved())
            stack.enter_context(fused_loss.suspended(model))
            yield devices
    finally:
        for layer in accumulating:
            layer.fuse_wgrad_accumulation = True
        for weight, value in tables:
            weight.data.copy_(value)
        for module, name, buffer, value in buffers:
            module._buffers[name] = buffer
            if buffer.shape != value.shape or not torch.equal(buffer, value):
                buffer.data = value
        for layer, own in zip(layers, tallies, strict=True):
            layer._tallies = own


@dataclass
class Capture:
    """One call of a layer, as matrices without the padded rows."""

    input: Tensor
    keep: Tensor | None
    grad: Tensor | None = None
    from_loss: bool = False  # or else the gradient's size is our own invention
    routing: tuple[Any, ...] = ()  # what experts take after their input

    def rows(self, tensor: Tensor) -> Tensor:
        matrix = tensor.detach().reshape(-1, tensor.shape[-1])
        return matrix.clone() if self.keep is None else matrix[self.keep.flatten()]


# Given a layer's name, its call and its output, returns what should get the output's gradient.
Listener = Callable[[str, Capture, Tensor], Callable[[Tensor], None] | None]


@dataclass
class Run:
    output: Tensor | None = None  # the first floating-point output that is not the loss
    loss: Tensor | None = None
    broken: bool = False
    random: bool = False
    reentrant: bool = False  # checkpointing of that kind stopped the backward pass
    captures: dict[str, Capture] = field(default_factory=dict)
    # In the order in which modules returned: some output values, and whether the output and the
    # input were broken.
    trace: dict[str, tuple[Tensor, bool, bool]] = field(default_factory=dict)


class Batch:
    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype | None
    ) -> None:
        """Floating-point arguments of `dtype` follow each model's own."""
        self.arguments, self._dtype = (args, kwargs), dtype

    def for_model(self, model: nn.Module) -> Any:
        device = next((p.device for p in model.parameters()), None)

        def fresh(value: Any) -> Any:
            if isinstance(value, Tensor):
                dtype = dtype_of(model) if value.dtype == self._dtype else None
                return value.detach().to(device, dtype or value.dtype, copy=True)
            is_cache = isinstance(value, InferenceParams) or hasattr(value, "get_seq_length")
            return copy.deepcopy(value) if is_cache else value

        return pytree.tree_map(fresh, self.arguments)


def dtype_of(model: nn.Module) -> torch.dtype | None:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), None)


def run(
    model: nn.Module,
    batch: Batch,
    setting: regions.Setting | None,
    *,
    trace: bool = False,
    capture: Iterable[str] = (),
    listener: Listener | None = None,
) -> Run:
    """With `capture`, also takes those layers' inputs and, by a backward pass, their gradients.

    `listener` hears of every call. Without one, the run keeps each layer's largest input.
    """
    result, modules, capture = Run(), named_modules(model), list(capture)
    listener = listener or functools.partial(_keep_largest, result)
    anchors: list[Tensor] = []
    with contextlib.ExitStack() as stack:
        devices = stack.enter_context(unchanged(model))
        stack.enter_context(regions.restored(setting))
        stack.enter_context(torch.set_grad_enabled(bool(capture)))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        hooks = [(name, _tracer(result, name)) for name in (modules if trace else ())]
        hooks += [(name, _capturer(listener, name, anchors)) for name in capture]
        for name, hook in hooks:
            stack.enter_context(
                modules[name].register_forward_hook(_unobserved(hook), with_kwargs=True)
            )

        args, kwargs = batch.for_model(model)
        before = _random_states(devices)
        returned = modules[""](*args, **kwargs)
        result.random = not all(map(torch.equal, before, _random_states(devices)))
        outputs = floating(returned)
        result.broken = is_broken(outputs)
        # A router's loss is returned even without labels, and is not the model's.
        has_router_loss = isinstance(returned, Mapping) and "aux_loss" in returned
        scalars = floating(returned.get("loss")) if has_router_loss else outputs
        result.loss = next((tensor for tensor in scalars if tensor.dim() == 0), None)
        result.output = next((tensor for tensor in outputs if tensor.dim() > 0), result.loss)
        if anchors and result.output is not None:
            objective = result.output if result.loss is None else result.loss
            result.reentrant = not _backward(objective, anchors)
    result.loss, result.output = (
        x if x is None else x.detach() for x in (result.loss, result.output)
    )
    return result


def _backward(objective: Tensor, anchors: list[Tensor]) -> bool:
    """False if reentrant checkpointing forbids the pass. `compare` then invents gradients."""
    try:
        if objective.requires_grad:
            seed = noise_like(objective) if objective.dim() else None
            torch.autograd.grad(objective, anchors, seed, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        return False
    return True


def noise_like(tensor: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)


def _unobserved(hook: Any) -> Any:
    """Selective checkpointing counts operators, and ours differ between a call and its repeat."""

    def run(*args: Any) -> Any:
        with outside_dispatch_modes():
            return hook(*args)

    return run


def _tracer(result: Run, name: str) -> Any:
    def hook(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not (outputs := floating(output)[:1]) or in_backward():
            return
        values = outputs[0].detach().flatten()
        # No mask comes out of a layer with weights.
        broken = is_broken([values.abs() if module._parameters else values])
        sample = values[:: 1 + len(values) // _SAMPLED_VALUES].clone()
        if name not in result.trace or (broken and not result.trace[name][1]):
            result.trace.pop(name, None)
            result.trace[name] = (sample, broken, broken and is_broken(floating((args, kwargs))))

    return hook


def _keep_largest(result: Run, name: str, capture: Capture, output: Tensor) -> Any:
    earlier = result.captures.get(name)
    if earlier is not None and not capture.input.abs().max() > earlier.input.abs().max():
        return None
    result.captures[name] = capture

    def keep_gradient(grad: Tensor) -> None:
        capture.grad, capture.from_loss = capture.rows(grad), result.loss is not None

    return keep_gradient


def _capturer(listener: Listener, name: str, anchors: list[Tensor]) -> Any:
    def hook(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        first = output if isinstance(output, Tensor) else output[0]
        # A leaf of our own draws the gradient here, whichever parameters are frozen.
        anchor = first.new_zeros((), requires_grad=True)
        first = first + anchor
        capture = Capture(floating((args, kwargs))[0], kwargs.get("_keep"))
        if experts.are_experts(module):
            _, *routing = inspect.signature(module.forward).bind(*args, **kwargs).args
            capture.routing = tuple(pytree.tree_map_only(Tensor, Tensor.detach, routing))
        if in_backward() or not first.numel():
            capture.input = first.new_empty(0)
        else:
            capture.input = capture.rows(capture.input)
        receiver = listener(name, capture, first) if capture.input.numel() else None
        if receiver is not None and first.requires_grad:
            anchors.append(anchor)
            first.register_hook(lambda grad: None if grad is None else receiver(grad))
        return first if isinstance(output, Tensor) else (first, *output[1:])

    return hook
