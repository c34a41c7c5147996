"""A layer's weights as FP8 bytes and inverse scales. docs/frozen-weights.md gives the format.

The bytes sit in an int8 parameter, since FSDP2's mixed precision would widen a float8 one.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8 import _plan
from transformer_fp8._extension import ops
from transformer_fp8._warnings import warn_once
from transformer_fp8.recipe import Recipe


class _Building(threading.local):
    """What the innermost `fp8_model_init` asks of new layers."""

    enabled = False
    recipe: Recipe | None = None


building = _Building()
_DATA: Any = torch._C.TensorBase.data


class FrozenWeight(nn.Parameter):
    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise RuntimeError(
                f"this {tuple(self.shape)} weight is frozen in FP8 and has no gradient. Train an "
                "adapter beside it, or call transformer_fp8.revert(model) first."
            )
        return self

    def _read(self) -> Any:
        if _called_from("peft.", "merge"):
            raise RuntimeError(
                f"this {tuple(self.shape)} weight is frozen in FP8, whose steps would erase most "
                "of an update. Merge the adapter into the original weights."
            )
        return _DATA.__get__(self)

    data = property(_read, _DATA.__set__)  # type: ignore[assignment]
    requires_grad = property(lambda _: False, requires_grad_)  # type: ignore[assignment, arg-type]


def restore_class(module: Any) -> None:
    """Pickling and `assign=True` leave a plain Parameter."""
    for names in module._weight_names():
        for name in names:
            if type(weight := module._parameters[name]) is nn.Parameter:
                weight.__class__ = FrozenWeight


def _called_from(package: str, function: str) -> bool:
    """For the two libraries that would misread the bytes without a word, and offer no hook."""
    return any(
        frame.f_code.co_name == function and frame.f_globals.get("__name__", "").startswith(package)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def warn_if_saving_pretrained() -> None:
    if _called_from("transformers.", "save_pretrained"):
        warn_once(
            "from_pretrained would misread these frozen weights: only load_state_dict can load "
            "them. Use transformer_fp8.export for a checkpoint that transformers reads."
        )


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
    module._was_trainable = {
        n for n, p in module.named_parameters(recurse=False) if p.requires_grad
    }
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
            setattr(
                module,
                name,
                nn.Parameter(
                    values.clone() if names[1:] else values, name in module._was_trainable
                ),
            )
        delattr(module, scale_name(names))
    del module._frozen_dtype, module._was_trainable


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
    restore_class(module)
