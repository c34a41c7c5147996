"""Our part in transformers' own loading, through its interface for quantizers.

transformers finds the files, builds the model, places it, shows progress and reads one tensor at
a time. We only say what is kept of each. Importing this registers the quantizer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from transformer_fp8._integrations.checkpoints import routes
from transformer_fp8._integrations.checkpoints.files import COMPANIONS, Files
from transformer_fp8._integrations.checkpoints.plan import Plan
from transformer_fp8._integrations.experts import llama4
from transformer_fp8.recipe import Recipe

_METHOD = "transformer_fp8"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_IGNORED_KEYS = "_keys_to_ignore_on_load_unexpected"


class Request(QuantizationConfigMixin):
    """Passed as `quantization_config`, and shared with the quantizer that transformers makes."""

    quant_method = _METHOD

    def __init__(self, files: Files, recipe: Recipe | None) -> None:
        self.files, self.recipe = files, recipe
        self.plan: Plan | None = None
        self.error: Exception | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Request:
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


class _Rewrite(ConversionOps):
    def __init__(self, request: Request) -> None:
        self._request = request

    def convert(self, input_dict: Any, *, full_layer_name: str, **_: Any) -> dict[str, Tensor]:
        assert self._request.plan is not None
        try:
            return self._request.plan.rewritten(full_layer_name, routes.unlisted(input_dict))
        except Exception as error:  # transformers would only log it
            self._request.error = self._request.error or error
            raise


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Request
    is_trainable = True
    _added: Sequence[Any] = ()  # to the model's own conversions

    def is_serializable(self) -> bool:
        return False  # it is gone by the time that anybody has the model

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = device_map if isinstance(device_map, Mapping) else {}
        on_cpu = [name for name, place in places.items() if str(place) == "cpu"]
        offloaded = [name for name, place in places.items() if place == "disk"]
        if offloaded or 0 < len(on_cpu) < len(places):
            name = (offloaded or on_cpu)[0]
            raise NotImplementedError(
                f"device_map offloads {name or 'the model'!r} to {places[name]!r}, which "
                "from_pretrained does not implement. Open the model on the CPU, and give it to "
                "accelerate.dispatch_model."
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype}")
        return dtype

    def preprocess_model(self, model: Any, checkpoint_files: list[Any], **_: Any) -> None:
        """Unlike the inherited one, it does not mark the model as quantized."""
        self._model = model
        del model.config.quantization_config
        for file in checkpoint_files:
            self.quantization_config.files.add(str(file))

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The first call that shows the model's conversions, and it precedes the device map."""
        request, model = self.quantization_config, self._model
        if any(map(llama4.is_experts, model.modules())):
            self._added = llama4.conversions(request.files.entries)
            weight_conversions = [*weight_conversions, *self._added]
        self._plan = request.plan = Plan(model, request.files, weight_conversions, request.recipe)
        self._ignored = getattr(model, _IGNORED_KEYS)
        if self._plan.is_published:
            setattr(model, _IGNORED_KEYS, {*(self._ignored or ()), COMPANIONS})
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if param_name in self._plan.in_fp8 else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._plan.rewrites

    def get_quantize_ops(self) -> ConversionOps:
        return _Rewrite(self.quantization_config)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        setattr(model, _IGNORED_KEYS, self._ignored)
        del model.hf_quantizer
        # `save_pretrained` would reverse our conversions, into files that transformers cannot read.
        if self._added:
            vars(model).pop("_weight_conversions", None)
