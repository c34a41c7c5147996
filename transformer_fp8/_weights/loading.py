"""Reading a weight's entries in a state dict, which may hold FP8 bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transformer_fp8._core.specs import Grain
from transformer_fp8._core.torch_internals import (
    is_dtensor,
    local_origin,
    local_tensor,
    with_local_tensor,
)
from transformer_fp8._weights import encoding
from transformer_fp8._weights.encoding import BYTE_DTYPES
from transformer_fp8._weights.frozen_tensor import FrozenWeight
from transformer_fp8._weights.layouts import EXPERT_GRAINS, Layout, are_free, candidates, layout_of

_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_OTHER_FP8_DTYPES = (torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Published beside a weight. We measure every input, which clips nothing, so these are not needed.
_STATIC_INPUT_SCALES = ("input_scale", "activation_scale")


class Saved(NamedTuple):
    """One weight in FP8."""

    parts: list[Tensor]  # int8
    scale_inv: Tensor
    scale_dtype: torch.dtype = torch.float32  # that the scales came in


def scale_name(names: list[str]) -> str:
    """Split parameters share one."""
    return f"{names[0] if len(names) == 1 else 'weight'}_scale_inv"


def read_parts(
    layer: nn.Module, names: list[str], state_dict: dict[str, Any], prefix: str
) -> list[Tensor]:
    """All the parts of one weight, in the layer's shapes."""
    keys = [prefix + name for name in names]
    if missing := [key for key in keys if not isinstance(state_dict.get(key), Tensor)]:
        raise ValueError(f"the FP8 weight '{keys[0]}' cannot be loaded without '{missing[0]}'")
    parts = [state_dict[key] for key in keys]
    if [part.shape for part in parts] != [getattr(layer, name).shape for name in names]:
        raise ValueError(f"size mismatch for {keys[0]}: it has shape {tuple(parts[0].shape)}")
    return parts


def read_bytes(
    layer: Any, names: list[str], state_dict: dict[str, Any], prefix: str
) -> Saved | None:
    """The weight, if it was saved in FP8. Its scales are taken out of the state dict."""
    dtypes = {name: getattr(state_dict.get(prefix + name), "dtype", None) for name in names}
    for name, dtype in dtypes.items():
        check_format(dtype, prefix + name)
    if not any(dtype in BYTE_DTYPES for dtype in dtypes.values()):
        return None
    key, scale_key = prefix + names[0], prefix + scale_name(names)
    # This name is compressed-tensors' and vLLM's. Beside int8 it would mean integers.
    published = dtypes[names[0]] == torch.float8_e4m3fn
    if published and scale_key not in state_dict and f"{key}_scale" in state_dict:
        scale_key = f"{key}_scale"
    if scale_key not in state_dict:
        raise ValueError(f"the FP8 weight '{key}' cannot be loaded without '{scale_key}'")
    parts = [
        part if part.dtype == torch.int8 else part.view(torch.int8)
        for part in read_parts(layer, names, state_dict, prefix)
    ]
    scale = state_dict.pop(scale_key)
    scale_inv = checked_scales(scale, encoding.shape_of(parts), scale_key, layer._flipped)
    for name in _STATIC_INPUT_SCALES if published else ():
        if not hasattr(layer, name):
            state_dict.pop(prefix + name, None)
    return Saved(parts, scale_inv, scale.dtype)


def read_for_frozen(
    layer: Any, names: list[str], state_dict: dict[str, Any], prefix: str
) -> Saved | list[Tensor] | None:
    """The weight in FP8, or else parts that are still to be cast, or None if it is absent."""
    if (stored := read_bytes(layer, names, state_dict, prefix)) is not None:
        return stored
    key, scale_key = prefix + names[0], prefix + scale_name(names)
    if scale_key not in state_dict and not any(prefix + name in state_dict for name in names):
        return None
    parts = read_parts(layer, names, state_dict, prefix)
    if scale_key in state_dict:
        if (stored := _read_scaled_values(layer, parts, state_dict, scale_key)) is not None:
            return stored
        raise ValueError(f"'{scale_key}' needs FP8 bytes, but '{key}' is {parts[0].dtype}")
    if is_dtensor(parts[0]):
        raise ValueError(
            f"'{key}' is sharded and not in FP8, but the layer is frozen. Load it before sharding."
        )
    return parts


def are_own_values(layer: nn.Module, names: list[str], parts: list[Tensor]) -> bool:
    """Whether a frozen layer holds just these already."""
    return all(
        isinstance(own, FrozenWeight)
        and not (own.is_meta or part.is_meta)
        and torch.equal(own.dense().to(part), part)
        for own, part in zip(map(layer._parameters.get, names), parts, strict=True)
    )


def without_repeats(scale_inv: Tensor) -> Tensor:
    """A weight with one free scale may be exported with that scale in every block."""
    readable = scale_inv.dim() == 2 and not scale_inv.is_meta and are_free(scale_inv)
    is_one = readable and bool((scale_inv == scale_inv[0, 0]).all())
    return scale_inv[0, 0].clone() if is_one else scale_inv


def _read_scaled_values(
    layer: Any, parts: list[Tensor], state_dict: dict[str, Any], scale_key: str
) -> Saved | None:
    """Floating-point parts that come with scales: a frozen layer's own parameters, or a copy."""
    shape = encoding.shape_of(parts)
    scale_inv = checked_scales(state_dict[scale_key], shape, scale_key, layer._flipped)
    layout = layout_of(scale_inv, shape, Layout(flipped=layer._flipped))
    found = []
    for part, origin in zip(parts, origins(parts), strict=True):
        values = local_tensor(part)
        if isinstance(values, FrozenWeight):  # DCP writes the bytes into it, then loads it
            codes: Tensor | None = values.codes
        else:
            codes = encoding.encode_exactly(values, scale_inv.to(values.device), layout, origin)
        if codes is None:
            return None
        found.append(with_local_tensor(part, codes))
    return Saved(found, scale_inv)


def origins(parts: list[Tensor]) -> Iterator[tuple[int, int]]:
    """Where this rank's share of each part begins in the whole weight."""
    row = 0
    for part in parts:
        top, left, *_ = local_origin(part) if is_dtensor(part) else (0, 0)
        yield row + top, left
        row += len(part)


def check_format(dtype: torch.dtype | None, key: str) -> None:
    if dtype in _OTHER_FP8_DTYPES:
        raise ValueError(f"'{key}' is {dtype}, but FP8 weights must be torch.float8_e4m3fn")


def checked_scales(scale: Any, shape: Sequence[int], key: str, flipped: bool = False) -> Tensor:
    """Scales as anybody publishes them, in our form. Their values do not change."""
    are_exponents = getattr(scale, "dtype", None) in _EXPONENT_DTYPES
    if not (isinstance(scale, Tensor) and (scale.is_floating_point() or are_exponents)):
        raise ValueError(f"'{key}' must hold floating-point scales or exponents, not {scale!r}")
    # Scales that come as exponents are tried as MX first, since only MX is saved that way.
    layouts = candidates(Layout(Grain.MICRO if are_exponents else Grain.TENSOR, flipped))
    if len(shape) > 2:
        layouts = [Layout(grain, flipped) for grain in EXPERT_GRAINS]
    shapes = {layout: layout.scale_shape(shape) for layout in layouts}
    if scale.shape not in shapes.values():
        by_rows = shapes[Layout(Grain.ROW, flipped)]
        if scale.numel() != 1 and scale.shape != (math.prod(by_rows),):
            allowed = ", ".join(map(str, sorted(set(shapes.values()))))
            raise ValueError(
                f"'{key}' has shape {tuple(scale.shape)}, but the scales of a {tuple(shape)} "
                f"weight have one of {allowed}"
            )
        scale = scale.reshape(() if scale.numel() == 1 else by_rows)
        scale = scale.expand(by_rows).clone() if len(shape) > 2 else scale
    grain = next(layout.grain for layout in layouts if shapes[layout] == scale.shape)

    scale_inv = (scale.view(torch.float8_e8m0fnu) if are_exponents else scale).detach().float()
    if not scale.is_meta and len(bad := scale_inv[~(scale_inv.isfinite() & (scale_inv > 0))]):
        raise ValueError(f"'{key}' is damaged: it holds {bad[0].item()}")
    if grain is not Grain.MICRO:
        return scale_inv
    if are_exponents:
        return scale.detach().view(torch.uint8)
    exponents = scale_inv.to(torch.float8_e8m0fnu)
    if not scale.is_meta and len(bad := scale_inv[exponents.float() != scale_inv]):
        raise ValueError(f"'{key}' holds {bad[0].item()}, but MX scales must be powers of two")
    return exponents.view(torch.uint8)
