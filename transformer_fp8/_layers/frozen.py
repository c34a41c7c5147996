"""A layer's weights as FP8 bytes and inverse scales. docs/frozen-weights.md gives the format.

The bytes sit in an int8 parameter, since FSDP2's mixed precision would widen a float8 one.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8 import _plan
from transformer_fp8._extension import ops
from transformer_fp8.recipe import Float8BlockScaling, Float8CurrentScaling, Recipe

BYTE_DTYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn)


class _Building(threading.local):
    """What the innermost `fp8_model_init` asks of new layers."""

    enabled = False
    recipe: Recipe | None = None


building = _Building()


class FrozenWeight(nn.Parameter):
    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise RuntimeError(
                f"this {tuple(self.shape)} weight is frozen in FP8 and has no gradient. Train an "
                "adapter beside it, or call transformer_fp8.revert(model) first."
            )
        return self

    requires_grad = property(lambda _: False, requires_grad_)  # type: ignore[assignment, arg-type]


def uses_tiles(recipe: Recipe | None) -> bool:
    grain = _plan.TENSOR if recipe is None else _plan.grain(recipe._fields, _plan.WEIGHT)
    if grain not in (_plan.TENSOR, _plan.TILE):
        raise ValueError(
            f"{recipe} scales a weight differently for each product, so it cannot be stored. "
            "Pass Float8BlockScaling() or Float8CurrentScaling()."
        )
    return grain == _plan.TILE


def has_power_of_two(recipe: Recipe | None) -> bool:
    return recipe is not None and bool(_plan.rule(recipe._fields, _plan.WEIGHT)[-1])


def encode(parts: list[Tensor], tiles: bool, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """The stacked parts as unpadded int8 bytes, and their inverse scales."""
    parts = [
        part.detach().float() if part.dtype == torch.float64 else part.detach() for part in parts
    ]
    rows, cols = sum(len(part) for part in parts), parts[0].shape[1]
    if tiles:
        data, _, scales, *_ = ops.cast_blocks(parts, _plan.E4M3, _plan.TILE)
        scale_inv = scales[:, : -(-cols // _plan.BLOCK_SIDE)]
    else:
        data, _, record, _ = ops.cast(parts, (_plan.E4M3, _plan.MEASURED, 0, int(power_of_two)))
        scale_inv = record[_plan.SCALE_INV]
    return data[:rows, :cols].contiguous().view(torch.int8), scale_inv.clone().contiguous()


def scale_name(weights: list[str]) -> str:
    """Split parameters share one."""
    return f"{weights[0] if len(weights) == 1 else 'weight'}_scale_inv"


def stacked(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def decoded(module: Any, names: list[str]) -> tuple[Tensor, ...]:
    parts = [getattr(module, name) for name in names]
    values = ops.dequantize_stored(stacked(parts), getattr(module, scale_name(names)))
    return tuple(values.to(module._frozen_dtype).split([len(part) for part in parts]))


def freeze(module: Any, tiles: bool, power_of_two: bool = False) -> None:
    for names in module._weight_names():
        parts = [getattr(module, name) for name in names]
        dtype = parts[0].dtype
        data, scale_inv = encode(parts, tiles, power_of_two)
        for name, part in zip(names, data.split([len(part) for part in parts]), strict=True):
            if module._flipped:
                part = part.t().contiguous().t()  # as the forward product reads it
            setattr(module, name, FrozenWeight(part.clone() if names[1:] else part, False))
        module.register_buffer(scale_name(names), scale_inv)
    module._frozen_dtype = dtype


def thaw(module: Any) -> None:
    for names in module._weight_names():
        for name, values in zip(names, decoded(module, names), strict=True):
            setattr(module, name, nn.Parameter(values.clone() if names[1:] else values))
        delattr(module, scale_name(names))
    del module._frozen_dtype


@contextlib.contextmanager
def thawed(module: Any) -> Iterator[None]:
    if module._frozen_dtype is None:
        yield
        return
    tiles = holds_tiles(module)
    thaw(module)
    try:
        yield
    finally:
        freeze(module, tiles, has_power_of_two(module.recipe))


def holds_tiles(module: Any) -> bool:
    return bool(getattr(module, scale_name(module._weight_names()[0])).dim())


def operands(module: Any, plan: tuple[int, ...], weights: list[Tensor], index: int) -> list[Tensor]:
    """The `weight_cast` argument of a product."""
    scale_inv = module._buffers[scale_name(module._weight_names()[index])]
    stored = _plan.TILE if scale_inv.dim() else _plan.TENSOR
    in_fp8 = plan[_plan.PRECISIONS : _plan.PRECISIONS + 2] != _plan.ALL_HIGH[:2]
    if in_fp8 and _plan.grain(plan, _plan.WEIGHT) != stored:
        raise ValueError(
            f"{module._scaling.latest_recipe} cannot use a weight that was frozen with "
            f"{'128 x 128' if scale_inv.dim() else 'per-tensor'} scales"
        )
    return [stacked(weights), scale_inv.t() if module._flipped else scale_inv]


@contextlib.contextmanager
def keeping_dtypes(module: Any, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Around `Module._apply`: bytes and scales may move, but a change of dtype is only noted."""
    groups = module._weight_names()
    names = [name for group in groups for name in (*group, scale_name(group))]
    before = {name: getattr(module, name).data for name in names}
    probe = torch.empty(0, dtype=module._frozen_dtype, device=before[names[-1]].device)
    module._frozen_dtype = convert(probe).dtype
    yield
    for name, old in before.items():
        if (new := getattr(module, name)).dtype != old.dtype:
            new.data = old.to(new.device)


def prepare_load(module: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Rewrites this module's entries, in FP8 or not, into the form that the module holds."""
    for names in module._weight_names():
        keys, scale_key = [prefix + name for name in names], prefix + scale_name(names)
        parts = [state_dict[key] for key in keys if isinstance(state_dict.get(key), Tensor)]
        is_bytes = any(part.dtype in BYTE_DTYPES for part in parts)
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
            values = ops.dequantize_stored(stacked(parts), scale_inv)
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
