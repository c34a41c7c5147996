"""Loading a state dict where the layer, the checkpoint or both hold FP8 bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_fp8 import _plan
from transformer_fp8._extension import ops
from transformer_fp8._layers.frozen import (
    encode,
    has_power_of_two,
    holds_tiles,
    scale_name,
    stacked,
)
from transformer_fp8.recipe import Float8BlockScaling, Float8CurrentScaling

_BYTE_DTYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn)


def prepare_load(module: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Rewrites this module's entries, in FP8 or not, into the form that the module holds."""
    for names in module._weight_names():
        keys, scale_key = [prefix + name for name in names], prefix + scale_name(names)
        parts = [state_dict[key] for key in keys if isinstance(state_dict.get(key), Tensor)]
        is_bytes = any(part.dtype in _BYTE_DTYPES for part in parts)
        if not (is_bytes or (module._frozen_dtype and (parts or scale_key in state_dict))):
            continue
        if missing := [k for k in keys + [scale_key] * is_bytes if k not in state_dict]:
            raise ValueError(f"the FP8 weight '{keys[0]}' cannot be loaded without '{missing[0]}'")
        if [part.shape for part in parts] != [getattr(module, name).shape for name in names]:
            raise ValueError(f"size mismatch for {keys[0]}: it has shape {tuple(parts[0].shape)}")

        if is_bytes:
            parts = [part if part.dtype == torch.int8 else part.view(torch.int8) for part in parts]
            shape = sum(len(part) for part in parts), parts[0].shape[1]
            scale_inv = _checked_scales(state_dict.pop(scale_key), shape, scale_key)
        elif scale_key in state_dict:
            raise ValueError(f"'{scale_key}' needs FP8 bytes, but '{keys[0]}' is {parts[0].dtype}")
        else:
            data, scale_inv = encode(parts, holds_tiles(module), has_power_of_two(module.recipe))
            parts = list(data.split([len(part) for part in parts]))

        if module._frozen_dtype is None:
            values = ops.dequantize_stored(stacked(parts), scale_inv).to(
                getattr(module, names[0]).dtype
            )
            parts = list(values.split([len(part) for part in parts]))
        else:
            state_dict[scale_key] = _adopt(module, scale_name(names), scale_inv)
        state_dict.update(zip(keys, parts, strict=True))


def _checked_scales(scale_inv: Any, shape: tuple[int, int], key: str) -> Tensor:
    grid = tuple(-(-size // _plan.BLOCK_SIDE) for size in shape)
    if not (isinstance(scale_inv, Tensor) and scale_inv.is_floating_point()):
        raise ValueError(f"'{key}' must be a floating-point tensor, not {scale_inv!r}")
    if scale_inv.shape not in (grid, (), (1,)):
        raise ValueError(f"'{key}' must have shape () or {grid}, not {tuple(scale_inv.shape)}")
    scale_inv = scale_inv.float() if scale_inv.dim() == 2 else scale_inv.float().view(())
    if scale_inv.is_meta:
        return scale_inv
    if len(bad := scale_inv[~(scale_inv.isfinite() & (scale_inv > 0))]):
        raise ValueError(f"'{key}' is damaged: it holds {bad[0].item()}")
    if scale_inv.dim() and len(bad := scale_inv[torch.frexp(scale_inv).mantissa != 0.5]):
        # A weight frozen with one scale is exported with that scale in every block.
        if bool((scale_inv == bad[0]).all()):
            return bad[0].clone()
        raise ValueError(
            f"'{key}' holds {bad[0].item()}, but block scales must be powers of two. Load the "
            "checkpoint in high precision, and freeze that."
        )
    return scale_inv


def _adopt(module: Any, name: str, scale_inv: Tensor) -> Tensor:
    """The checkpoint's kind of scale wins, so that its bytes stay as they are."""
    own = getattr(module, name)
    if own.shape != scale_inv.shape:
        setattr(module, name, own.new_ones(scale_inv.shape))
        if (scaling := module._scaling).recipe is not None:
            recipe = Float8BlockScaling() if scale_inv.dim() else Float8CurrentScaling()
            scaling.configure(recipe, None, scaling.fp8_eval)
    return scale_inv
