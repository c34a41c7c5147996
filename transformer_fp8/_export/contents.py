"""The tensors of the checkpoint, made a layer or a stack of layers at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from transformer_fp8._convert import selection
from transformer_fp8._core.specs import Grain
from transformer_fp8._export import casting, experts, forms, merging, tensors
from transformer_fp8._export.casting import Stored
from transformer_fp8._export.layout import Layout
from transformer_fp8._export.plan import Plan
from transformer_fp8._export.survey import Survey
from transformer_fp8._export.tensors import Holder, whole
from transformer_fp8._integrations.checkpoints import original_weight
from transformer_fp8._weights import layouts
from transformer_fp8._weights.frozen import FrozenStore
from transformer_fp8._weights.store import store_of

# What can happen to a layer's weight, as the account says it.
MERGED = "Merged with its adapter"
MERGED_INTO_BYTES = (
    "Merged with its adapter into FP8 bytes, and rounded again at random, which keeps the "
    "fine-tune on average"
)
ROUNDED_AGAIN = "Rounded a second time, since this form cannot hold its scales"
SHIFTED = "Given other powers of two as scales, which rounds only its smallest values again"
SERVERS_ROUND_AGAIN = "Frozen with different scales, so a server that stacks them rounds again"

_NAN_CODE = 0x7F


class _Weight(NamedTuple):
    """With both, the values are the frozen ones plus an adapter's."""

    values: Tensor | None
    frozen: Stored | None


class Contents:
    """Yields the tensors that belong in one shard together. Every rank must run through it."""

    def __init__(self, model: nn.Module, found: Survey, layout: Layout, plan: Plan) -> None:
        self._found, self._layout, self._plan = found, layout, plan
        self.events: dict[str, list[str]] = defaultdict(list)
        self._waiting_weights: dict[str, _Weight] = {}
        self._waiting_tensors: dict[str, Tensor] = {}
        self._partners = {name: [name] for name in plan.fp8}
        for stack in plan.stacks if plan.form.grain is Grain.TENSOR else ():
            for name in stack:
                self._partners[name] = [o for o in stack if self._width(o) == self._width(name)]
        self._parts = (part for holder in tensors.holders(model) for part in self._of(holder))

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self._parts

    def _width(self, name: str) -> int:
        return self._found.entries[self._found.holders[name].key("weight")].shape[1]

    def _of(self, holder: Holder) -> Iterator[dict[str, Tensor]]:
        if holder.name in self._plan.experts:
            yield from self._of_experts(holder)
            return
        store, own = store_of(holder.module), holder.tensors()
        in_fp8 = holder.name in self._partners
        changed: dict[str, Tensor] = {}
        grid = None
        if holder.adapter is not None:
            changed, grid = self._merged(holder)
        for attribute, tensor in own.items():
            key = holder.key(attribute)
            if in_fp8 and attribute == "weight":
                weight = self._weight(holder, changed.get(attribute), grid)
                yield from self._in_fp8(holder.name, weight)
            elif attribute in changed:
                yield from self._wide(key, _finite(key, changed[attribute].to(tensor.dtype)))
            elif key in self._layout.renamed or key in self._layout.batches:
                yield from self._wide(key, whole(store.dense(tensor)))

    def _of_experts(self, holder: Holder) -> Iterator[dict[str, Tensor]]:
        store, flipped = store_of(holder.module), selection.is_flipped(holder.module)
        base: dict[str, Tensor] = {}
        frozen: dict[str, Stored] = {}
        for attribute, tensor in holder.tensors().items():
            if isinstance(store, FrozenStore):
                frozen[attribute] = _stored_experts(holder, store, attribute, flipped)
            else:
                values = _finite(holder.key(attribute), whole(tensor.detach()))
                base[attribute] = values.mT if flipped else values
        merged = {}
        if holder.adapter is not None:
            base |= {attribute: stack.values() for attribute, stack in frozen.items()}
            as_held = {name: values.mT if flipped else values for name, values in base.items()}
            for attribute, values in merging.merged(holder, as_held).items():
                merged[attribute] = _finite(holder.key(attribute), values.mT if flipped else values)

        for attribute, pieces in self._plan.experts[holder.name].items():
            stacks = base.get(attribute), frozen.get(attribute), merged.get(attribute)
            for partners in experts.by_expert(pieces):
                weights = {p.key: self._piece(holder.name, p, *stacks) for p in partners}
                for key, stored in self._cast(weights, holder.name).items():
                    yield self._written(key, stored, of_expert=True)

    def _piece(
        self,
        name: str,
        piece: experts.Piece,
        base: Tensor | None,
        frozen: Stored | None,
        merged: Tensor | None,
    ) -> _Weight:
        grid = None if frozen is None else piece.of_stored(frozen)
        if merged is None:
            return _Weight(None, grid) if base is None or grid else _Weight(piece.of(base), None)
        if grid is not None and not self._shares_grid(grid):
            grid = None  # on another grid, rounding to nearest keeps the update
            self._note(ROUNDED_AGAIN, name)
        elif grid is None and base is not None:
            grid = casting.grid_of(piece.of(base), self._plan.spec)
        self._note(MERGED if grid is None else MERGED_INTO_BYTES, name)
        return _Weight(piece.of(merged), grid)

    def _note(self, event: str, name: str) -> None:
        if name not in self.events[event]:
            self.events[event].append(name)

    def _written(self, key: str, stored: Stored, of_expert: bool = False) -> dict[str, Tensor]:
        codes, scale = casting.as_written(stored, self._plan.form, of_expert)
        return {key: codes, forms.scale_key(key, self._plan.form.format): scale}

    def _merged(self, holder: Holder) -> tuple[dict[str, Tensor], Stored | None]:
        """The tensors that the adapter changes, and the weight's base if that is FP8 values."""
        store, base, grid = store_of(holder.module), {}, None
        in_fp8 = holder.name in self._partners
        if isinstance(store, FrozenStore):
            if (original := original_weight(holder.module)) is not None:
                base["weight"] = original
            elif in_fp8:
                grid = _stored(holder, store)
                base["weight"] = grid.values()
        for name, tensor in holder.tensors().items():
            if name not in base:
                base[name] = whole(store.dense(tensor))
        changed = merging.merged(holder, base)
        if "weight" not in changed:
            grid = None
        elif grid is not None and not self._shares_grid(grid):
            grid = None  # on another grid, rounding to nearest keeps the update
            self.events[ROUNDED_AGAIN].append(holder.name)
        elif in_fp8 and grid is None:
            grid = casting.grid_of(base["weight"], self._plan.spec)
        if changed:
            self.events[MERGED if grid is None else MERGED_INTO_BYTES].append(holder.name)
        return changed, grid

    def _shares_grid(self, frozen: Stored) -> bool:
        return self._plan.form.holds(frozen.grain) or casting.are_powers_of_two(frozen.scale_inv)

    def _weight(self, holder: Holder, merged: Tensor | None, grid: Stored | None) -> _Weight:
        key, store = holder.key("weight"), store_of(holder.module)
        if merged is not None:
            return _Weight(_finite(key, merged), grid)
        if not isinstance(store, FrozenStore):
            return _Weight(_finite(key, whole(store.dense(holder.tensors()["weight"]))), None)
        frozen = _stored(holder, store)
        original = None if self._plan.form.holds(frozen.grain) else original_weight(holder.module)
        return _Weight(None, frozen) if original is None else _Weight(original, None)

    def _wide(self, key: str, tensor: Tensor) -> Iterator[dict[str, Tensor]]:
        if key in self._layout.renamed:
            yield {self._layout.renamed[key]: tensor}
        elif batch := self._layout.batches.get(key):
            waiting = self._waiting_tensors
            # A copy, since FSDP1 may take the tensor back before its partners have come.
            waiting[key] = tensor.clone() if len(batch) > 1 else tensor
            if all(part in waiting for part in batch):
                converted = self._layout.converted({part: waiting.pop(part) for part in batch})
                yield from ({disk_key: value} for disk_key, value in converted.items())

    def _in_fp8(self, name: str, weight: _Weight) -> Iterator[dict[str, Tensor]]:
        partners, waiting = self._partners[name], self._waiting_weights
        if len(partners) > 1 and weight.values is not None:
            weight = weight._replace(values=weight.values.clone())
        waiting[name] = weight
        if not all(partner in waiting for partner in partners):
            return
        results = self._cast({partner: waiting.pop(partner) for partner in partners})
        scales = [stored.scale_inv for stored in results.values()]
        if len(partners) > 1 and not casting.requantise_exactly(scales):
            self.events[SERVERS_ROUND_AGAIN] += partners
        for partner in partners:
            key = self._layout.renamed[self._found.holders[partner].key("weight")]
            yield self._written(key, results[partner])

    def _cast(self, weights: dict[str, _Weight], owner: str | None = None) -> dict[str, Stored]:
        """The account names the weights, or else their `owner`."""
        form, spec = self._plan.form, self._plan.spec
        results, fresh = {}, {}
        for name, (values, frozen) in weights.items():
            if frozen is None:
                assert values is not None
                fresh[name] = values
            elif values is None and form.holds(frozen.grain):
                results[name] = casting.repeated(frozen, form)
            elif values is None:
                fresh[name] = frozen.values()
                only_shifts = casting.are_powers_of_two(frozen.scale_inv)
                spec = spec._replace(power_of_two=spec.power_of_two or only_shifts)
                self._note(SHIFTED if only_shifts else ROUNDED_AGAIN, owner or name)
            else:
                if form.holds(frozen.grain):
                    grid = casting.repeated(frozen, form)
                else:
                    (grid,) = casting.cast([values], spec._replace(power_of_two=True))
                merged = casting.cast_near(values, grid.scale_inv, form.grain, seed=name)
                results[name] = merged._replace(scale_dtype=grid.scale_dtype)
        if fresh and results:  # a stack, which takes after the scale that cannot change
            anchor = next(iter(results.values())).scale_inv
            return results | {n: casting.cast_near(w, anchor, form.grain) for n, w in fresh.items()}
        if fresh:
            results = dict(zip(fresh, casting.cast(list(fresh.values()), spec), strict=True))
        return results


def _stored(holder: Holder, store: FrozenStore, attribute: str = "weight") -> Stored:
    codes, scale_inv = store.stored(holder.module, attribute)
    codes = whole(codes)
    if ((codes & _NAN_CODE) == _NAN_CODE).any():
        raise ValueError(f"{holder.key(attribute)} holds NaN or inf")
    return Stored(codes, scale_inv, store.grain, store.scale_dtype)


def _stored_experts(holder: Holder, store: FrozenStore, attribute: str, flipped: bool) -> Stored:
    """As [experts, out, in]."""
    codes, scale_inv, grain, scale_dtype = _stored(holder, store, attribute)
    if flipped:
        codes, scale_inv = codes.mT, scale_inv.mT
    grain = layouts.layout_of(scale_inv, codes.shape, layouts.Layout(grain)).grain
    return Stored(codes, scale_inv, grain, scale_dtype)


def _finite(key: str, tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise ValueError(f"{key} holds NaN or inf")
    return tensor
