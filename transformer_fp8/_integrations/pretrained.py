"""`save_pretrained` for frozen models. `from_pretrained` would take their bytes for integers."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import Tensor, nn

from transformer_fp8._convert import classes
from transformer_fp8._core.models import model_of, plain_name
from transformer_fp8._core.torch_internals import state_dict_pre_hooks
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._weights.store import store_of


class SavesValues:
    """Goes in front of a frozen model's class, whose name it keeps."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self
        stock = super().save_pretrained  # type: ignore[misc]
        arguments = inspect.signature(stock).bind(*args, **kwargs)
        # With an adapter loaded, it saves nothing but that.
        if not getattr(model, "_hf_peft_config_loaded", False):
            if kwargs.get("distributed_checkpoint"):
                raise NotImplementedError(
                    "distributed_checkpoint=True is not implemented for a model that is frozen in "
                    "FP8. Use transformer_fp8.export."
                )
            given = arguments.arguments.get("state_dict")
            state_dict = dict(model.state_dict() if given is None else given)
            arguments.arguments["state_dict"] = _widened(model, state_dict)
        return stock(*arguments.args, **arguments.kwargs)


def _widened(model: nn.Module, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    for path, module in model.named_modules():
        if store_of(module).rounded and any(p.is_meta for p in module.parameters(recurse=False)):
            raise NotImplementedError(
                f"{path} is frozen in FP8 and offloaded, which save_pretrained cannot write. Save "
                "the model before dispatching it."
            )
        for name in {path, plain_name(path)}:
            store_of(module).widen(module, state_dict, f"{name}." if name else "")
    return state_dict


def is_pretrained(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def guard(frozen: nn.Module) -> None:
    model = model_of(frozen)
    for module in filter(is_pretrained, model.modules()):
        if not isinstance(module, SavesValues):
            stock: Any = type(module)
            classes.set_class(module, classes.combined(stock, SavesValues))
    if _may_be_part_of_a_pretrained_model(model) and not _warning_hooks(model):
        model.register_state_dict_pre_hook(warn_if_saved_by_parent)


def _may_be_part_of_a_pretrained_model(model: Any) -> bool:
    if is_pretrained(model):
        return model.base_model is model
    members = list(model.modules())
    return not any(map(is_pretrained, members)) and any(
        cls.__module__.startswith("transformers.models.")
        for member in members
        for cls in type(member).__mro__
    )


def warn_if_saved_by_parent(module: Any, prefix: str, keep_vars: bool) -> None:
    """A module cannot see its parents, so this is all that we can do for theirs."""
    place = plain_name(prefix.removesuffix("."))
    in_parent = place == module.base_model_prefix if is_pretrained(module) else bool(place)
    if in_parent and not _is_guarded_from_above(module):
        warn_once(
            f"only '{place}' was given to freeze, so the whole model's save_pretrained would write "
            "FP8 bytes that from_pretrained misreads. Use transformer_fp8.export, or first convert "
            "the whole model and then freeze the part."
        )


def _is_guarded_from_above(module: nn.Module) -> bool:
    model = model_of(module)
    return model is not module and isinstance(model, SavesValues)


def _warning_hooks(module: nn.Module) -> list[int]:
    return [
        key for key, hook in state_dict_pre_hooks(module).items() if hook is warn_if_saved_by_parent
    ]


def unguard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, SavesValues):
            classes.remove_mixin(module, SavesValues)
        for key in _warning_hooks(module):
            del state_dict_pre_hooks(module)[key]
