"""`from_pretrained`."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
from torch import nn

from transformer_fp8._convert import adoption, record
from transformer_fp8._convert.convert import convert
from transformer_fp8._convert.freeze import freeze
from transformer_fp8._integrations.checkpoints import schemes
from transformer_fp8._integrations.checkpoints.files import Files, opened
from transformer_fp8.recipe import Recipe, _check_recipe

if TYPE_CHECKING:
    from transformer_fp8._integrations.checkpoints.plan import Plan

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# A config would take these for its own fields, where transformers does not look for them.
_MODEL_OPTIONS = ("dtype", "torch_dtype", "attn_implementation", "experts_implementation")
_SHARD_LATER = "Open the model first, and then shard it."
_NOT_IMPLEMENTED = {
    "quantization_config": "The checkpoint, or else `recipe`, decides the scales.",
    "state_dict": "Use freeze, and then load_state_dict.",
    "gguf_file": "Load it with transformers, and freeze that.",
    "ignore_mismatched_sizes": "Open the model as it is, and then replace the layer.",
    "distributed_config": _SHARD_LATER,
    "device_mesh": _SHARD_LATER,
    "tp_plan": _SHARD_LATER,
    "tp_size": _SHARD_LATER,
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    model_class: Any = None,
    *,
    recipe: Recipe | None = None,
    **kwargs: Any,
) -> Any:
    """Opens a Hugging Face checkpoint as a frozen model, whose weights are stored in FP8.

    The model is never held whole in high precision. A checkpoint that is already in FP8 keeps its
    published bytes and scales, and the layers that it left in high precision stay so. A plain
    checkpoint is rounded one tensor at a time, to what `freeze` would give.

    Args:
        name_or_folder: A model's name on the hub, or its folder. An adapter's is refused.
        model_class: A model class of transformers, or an auto class. The default is
            `AutoModelForCausalLM`.
        recipe: The layers' recipe. For a plain checkpoint it chooses the scales, as in `freeze`.
            For one in FP8 it must fit the published scales, and by default one that does is chosen.
        **kwargs: Options for transformers' `from_pretrained`, such as `dtype`, `device_map` and
            `revision`. `use_kernels` is off unless you ask for it. These are refused:
            `quantization_config`, `state_dict`, `gguf_file`, `ignore_mismatched_sizes`,
            `distributed_config`, `device_mesh`, `tp_plan` and `tp_size`.

    Returns:
        The model. With `output_loading_info=True` it is a pair of the model and transformers'
        report.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(
            f"from_pretrained takes a name or a folder, not a {type(name_or_folder).__name__}"
        )
    _check_recipe(recipe, "recipe")
    for option, advice in _NOT_IMPLEMENTED.items():
        if kwargs.pop(option, None) not in (None, False):
            raise NotImplementedError(f"from_pretrained does not implement {option}. {advice}")
    import transformers

    from transformer_fp8._integrations.checkpoints.quantizer import Request

    name = os.fspath(name_or_folder)
    model_class = transformers.AutoModelForCausalLM if model_class is None else model_class
    if not (isinstance(model_class, type) and hasattr(model_class, "from_pretrained")):
        raise TypeError(f"model_class must be a model class of transformers, not {model_class!r}")
    # Hub kernels need a package and a download, and replace the very modules that we fuse.
    kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
    wants_report = kwargs.pop("output_loading_info", False)
    config, kwargs = _config(name, model_class, kwargs)
    with Files() as files:
        request = Request(files, recipe)
        try:
            model, report = model_class.from_pretrained(
                name, config=config, quantization_config=request, output_loading_info=True, **kwargs
            )
        except RuntimeError:
            if request.error is None:
                raise
            raise request.error from None
        except safetensors.SafetensorError:  # met while it looked for a dtype, and with no name
            config_file = transformers.utils.cached_file(name, "config.json", **_hub(kwargs))
            for file in sorted(Path(config_file).parent.glob("*.safetensors")):
                with opened(str(file)):
                    pass
            raise
    if request.plan is None:
        raise TypeError(f"{model_class.__name__} does not load as transformers' own models do")
    _check_loaded(model, request.plan, report["missing_keys"], config.architectures)
    _freeze(model, request.plan, recipe, report["missing_keys"])
    return (model, report) if wants_report else model


def _hub(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {option: kwargs[option] for option in _HUB_OPTIONS if option in kwargs}


def _config(name: str, model_class: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config without its scheme, for which transformers would use its own reader, and the
    options that are left for the model."""
    import transformers

    hub = _hub(kwargs)
    if transformers.utils.find_adapter_config_file(name, **hub) is not None:
        raise ValueError(
            f"'{name}' holds an adapter. Open its base model, and give that to "
            "peft.PeftModel.from_pretrained."
        )
    given = kwargs.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        source = name if given is None else given
        held = {option: kwargs.pop(option) for option in _MODEL_OPTIONS if option in kwargs}
        held |= {
            key: kwargs[key] for key in ("trust_remote_code", "code_revision") if key in kwargs
        }
        kind = getattr(model_class, "config_class", None)
        if kind is not None:  # it may read only a part of the file
            fields, _ = transformers.PreTrainedConfig.get_config_dict(source, **hub)
            schemes.check(fields.get("quantization_config"))
        config, kwargs = (kind or transformers.AutoConfig).from_pretrained(
            source, return_unused_kwargs=True, **kwargs
        )
        kwargs |= hub | held
    for part in schemes.with_sub_configs(config):
        schemes.check(vars(part).pop("quantization_config", None))
    return config, kwargs


def _check_loaded(model: Any, plan: Plan, missing: set[str], saved_as: list[str] | None) -> None:
    """A class other than the checkpoint's may add a head or a pooler, which start untrained."""
    if type(model).__name__ not in (saved_as or ()):
        base = {id(tensor) for tensor in model.base_model.state_dict(keep_vars=True).values()}
        tensors = model.state_dict(keep_vars=True)
        missing = {key for key in missing if id(tensors[key]) in base and "pooler." not in key}
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"the checkpoint lacks '{min(missing)}'{others}")
    for name, tensor in model.state_dict().items():
        plan.check_shape(name, tensor)


def _freeze(model: nn.Module, plan: Plan, recipe: Recipe | None, untrained: set[str]) -> None:
    published = plan.published()
    for each in published:
        adoption.check_recipe(each.layer, each.key, each.scale, recipe)
    adoption.adopt(model, published, {id(each.layer): recipe for each in published})
    for name, (file, key, dtype) in plan.origins.items():
        origin = str(Path(file).absolute()), key, dtype
        record.update(model.get_submodule(name.rpartition(".")[0]), origin=origin)
    if plan.is_published:
        adoption.leave_others_wide(model)
    if plan.widened:
        adoption.warn_of_widening(plan.widened)
    new = untrained & plan.in_fp8  # such as a pooler, which has yet to be trained
    convert(model, recipe, skip=lambda name, _: f"{name}.weight" in new)
    freeze(model)
