"""The private names of PyTorch that we rely on, so that a new release is checked in one place.

Each is looked up when it is used, so a renamed one cannot break `import`. Elsewhere we use only
what every extension does: a module's `_parameters`, `_buffers` and `_modules`, and the methods that
subclasses override.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

# The autograd engine

NO_BACKWARD = -1


def backward_pass() -> int:
    """The number of the backward pass that this thread is running, or NO_BACKWARD."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return not torch.compiler.is_compiling() and backward_pass() != NO_BACKWARD


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes."""
    return torch._C._autograd._get_sequence_nr()


def running_node() -> tuple[int, bool] | None:
    """The number of the node being run, and whether it is an `autograd.Function` in Python."""
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    return node._sequence_nr(), isinstance(node, torch.autograd.function.BackwardCFunction)


def in_function_forward() -> bool:
    """`autograd.Function.forward` turns forward-mode AD off, which `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def pack_hook() -> Callable[..., Any] | None:
    """The pack hook of the innermost `saved_tensors_hooks`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def in_non_reentrant_recomputation() -> bool:
    return getattr(pack_hook(), "__qualname__", "").startswith("_recomputation_hook.")


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Tensors


def making_fake_tensors() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def outside_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


def version(tensor: Tensor) -> int:
    """Rises with each write that autograd sees. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def written_tensors(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that this call writes to. A collective's schema does not mark its own."""
    if operator.namespace == "c10d":
        written = [args[0]] if operator.overloadpacket.__name__.endswith("_") else []
    else:
        given = named_arguments(operator, args, kwargs)
        written = [given.get(item.name) for item in operator._schema.arguments if item.is_write]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, Tensor)]


# What `.to()` and `.pin_memory()` reach the dispatcher as.
MOVES = (torch.ops.aten._to_copy, torch.ops.aten._pin_memory)


class ReadOnlyTensor(Tensor):
    """Refuses `.data = ...`. Create it in inference mode, so that writes in place raise too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data = property(lambda self: self)  # type: ignore[assignment]


class WrapperTensor(Tensor):
    """A tensor with no memory of its own, which handles operators in `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shaped_like(cls, like: Tensor, dtype: torch.dtype) -> Any:
        layout = like.shape, like.stride(), like.storage_offset()
        # A view of an ordinary tensor needs a version counter, even in inference mode.
        with torch.inference_mode(like.is_inference()):
            return Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=like.device)

    @classmethod
    def of_shape(cls, shape: list[int], dtype: torch.dtype, device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def dense(self) -> Tensor:
        """Its values as an ordinary tensor."""
        raise NotImplementedError

    # These read memory without asking the dispatcher.
    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def is_parameter(self) -> bool:
        return bool(vars(self).get("_is_param"))

    def as_parameter(self) -> Any:
        self._is_param = True
        return self

    def take_layout_of(self, other: WrapperTensor) -> None:
        """Its shape, dtype and device, as assigning to `.data` would."""
        torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]


def swap_data(parameter: Tensor, data: Tensor, dropped: tuple[str, ...]) -> None:
    """Changes even its class in place. Keeps the attributes that are not `dropped`."""
    new = nn.Parameter(data, parameter.requires_grad)
    dropped = (*dropped, "_is_param")
    vars(new).update({key: value for key, value in vars(parameter).items() if key not in dropped})
    torch.utils.swap_tensors(parameter, new)


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def scaled_mm(*args: Any, **kwargs: Any) -> Tensor:
    return torch._scaled_mm(*args, **kwargs)


# Modules

# The attributes under which FSDP1, checkpointing, torch.compile and DDP keep what they wrap.
WRAPPED_MODULE_NAMES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "module")


def state_dict_metadata(state_dict: Any) -> Any:
    return getattr(state_dict, "_metadata", None)


def saved_tensor_names(module: nn.Module) -> list[str]:
    """The module's own parameters and persistent buffers."""
    return [
        name
        for name, tensor in {**module._parameters, **module._buffers}.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    ]


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


def remove_forward_pre_hooks(module: nn.Module, unwanted: Callable[[Any], bool]) -> None:
    for key in [key for key, hook in module._forward_pre_hooks.items() if unwanted(hook)]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def own_parameters(module: nn.Module) -> Any:
    """The table itself, which some libraries replace with one of their own."""
    return module._parameters


def state_dict_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._state_dict_pre_hooks


def is_watched(
    module: Any, harmless: int = 0, harmless_before: int = 0, may_be_wrapped: bool = False
) -> bool:
    """Whether a call runs more than its class's forward, and so many harmless forward hooks."""
    if not isinstance(module, nn.Module):
        return False
    return (
        len(module._forward_hooks) > harmless
        or len(module._forward_pre_hooks) > harmless_before
        or any((module._backward_hooks, module._backward_pre_hooks))
        or module._compiled_call_impl is not None
        or ("forward" in module.__dict__ and not may_be_wrapped)
    )


def has_output_hooks(module: nn.Module, harmless: int) -> bool:
    """Whether any hook, but for so many forward ones, sees its output or that one's gradient."""
    backward = module._backward_hooks or module._backward_pre_hooks
    return len(module._forward_hooks) > harmless or bool(backward)


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


# Distributed


def live_groups() -> dict[Any, Any]:
    """Each process group that has not been destroyed, and its name."""
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    return dist.distributed_c10d._world.pg_names


def in_context_parallel() -> bool:
    """`context_parallel` swaps torch's attention function for another from its own table."""
    attention = sys.modules.get(
        "torch.distributed.tensor.experimental._context_parallel._attention"
    )
    current = torch.nn.functional.scaled_dot_product_attention
    return attention is not None and current in attention._replaced_functions


def was_given_to_join(ddp: Any) -> bool:
    """Whether this DDP model was ever passed to `Join`, even one that has ended."""
    return bool(ddp._join_config.enable)


def flattened_modules(parameter: Tensor) -> list[nn.Module]:
    """The modules whose parameters FSDP1 has flattened into this one."""
    return [info.module for info in getattr(parameter, "_param_infos", ())]


def is_flattened(parameter: Tensor) -> bool:
    """Whether it is one of FSDP1's flat parameters, or a view of one."""
    return getattr(parameter, "_fsdp_flattened", False)


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made it."""
    return getattr(module, "_is_replica", False)


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "placements")


def local_tensor(tensor: Any) -> Any:
    """A DTensor's own part, the very object and not a view of it. Any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def with_local_tensor(tensor: Any, local: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """`local` in the place of `local_tensor(tensor)`, in a new DTensor if that was one.

    `shape` is that of the whole, if it is not `tensor`'s.
    """
    if not is_dtensor(tensor):
        return local
    # Not from_local, which moves it to the mesh's device: FSDP may keep it on the host.
    meta = tensor._spec.tensor_meta._replace(dtype=local.dtype)
    if shape is not None:
        whole = torch.empty(shape, device="meta")
        meta = meta._replace(shape=whole.shape, stride=whole.stride())
    spec = dataclasses.replace(tensor._spec, tensor_meta=meta)
    dtensor: Tensor = type(tensor)(local, spec, requires_grad=False)
    return dtensor


def local_origin(dtensor: Any) -> tuple[int, ...]:
    """The index in the whole tensor at which this rank's part begins."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = dtensor.device_mesh, dtensor.placements
    return tuple(compute_local_shape_and_global_offset(dtensor.shape, mesh, placements)[1])


def set_local_tensor(dtensor: Any, local: Tensor) -> None:
    dtensor._local_tensor = local


def is_fsdp2(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_fsdp2_root(module: Any) -> bool:
    """Known once the module has begun its first forward pass."""
    return is_fsdp2(module) and bool(module._get_fsdp_state()._is_root)


class Fsdp2Parameter:
    """What `fully_shard` keeps about one parameter."""

    def __init__(self, managed: Any) -> None:
        self._managed = managed
        self.module: nn.Module = managed._module_info.module
        # A loader may have replaced the one that FSDP made, which it learns at the first forward.
        self.sharded: Tensor = getattr(self.module, managed._module_info.param_name)
        self.was_gathered = hasattr(managed, "_unsharded_param")
        # An integer `reshard_after_forward`, which torch cannot combine with all-gather hooks.
        self.reshards_in_part = managed.post_forward_mesh_info not in (None, managed.mesh_info)

    def reread(self) -> None:
        """After its local tensor has been replaced by one with all-gather hooks."""
        self._managed._sharded_param_data = local_tensor(self.sharded).view(-1)
        self._managed.reset_sharded_param()
        self._managed._init_extensions()


def fsdp2_parameters(model: nn.Module) -> Iterator[Fsdp2Parameter]:
    module: Any
    for module in filter(is_fsdp2, model.modules()):
        state = module._get_fsdp_state()
        # Older releases have one group, or none.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            yield from map(Fsdp2Parameter, group.fsdp_params)


# Tracing a step


def intercepting(handler: Callable[[Any, Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside it, `handler(operator, args, kwargs)` runs in place of each operator."""

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handler(func, args, kwargs or {})

    return Mode()


def arguments_with_defaults(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | named_arguments(operator, args, kwargs)


def temporary_library(namespace: str) -> contextlib.AbstractContextManager[torch.library.Library]:
    """Its kernels are removed on the way out."""
    return torch.library._scoped_library(namespace, "IMPL")


def cudnn_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    output: Tensor
    output, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, bias, True, dropout, is_causal, scale=scale
    )
    return output


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor | None, longest: int, before: int
) -> Tensor:
    """Causal, as `varlen_attn` runs it. That function hides the operator from a trace."""
    output: Tensor
    output, *_ = torch.ops.aten._flash_attention_forward(
        *(query, key, value, offsets, offsets, longest, longest, 0.0, True, False),
        window_size_left=before,
    )
    return output
