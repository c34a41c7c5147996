"""Giving a model's modules their fused paths, taking them away, and saying which it has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from transformer_fp8._convert import classes, record
from transformer_fp8._core.models import plain_name
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._integrations.fp32_modules import kept_in_fp32
from transformer_fp8._integrations.fusion import families
from transformer_fp8._integrations.fusion.attention import FusedAttention
from transformer_fp8._integrations.fusion.base import Fused, Status, child
from transformer_fp8._integrations.fusion.block import FusedBranches
from transformer_fp8._integrations.fusion.choice import FusedChoice
from transformer_fp8._integrations.fusion.families import Family
from transformer_fp8._integrations.fusion.mlp import FusedFeedForward, FusedMLP
from transformer_fp8._integrations.fusion.norm import FusedNorm
from transformer_fp8._modules.base import Fp8Module

_MIXINS = (FusedBranches, FusedAttention, FusedMLP, FusedFeedForward, FusedNorm, FusedChoice)
_ANY_FAMILY = "any"


class _Candidate(NamedTuple):
    module: nn.Module
    mixin: Any
    family: str
    part: str  # for `summary`
    is_expected: bool = True  # so that it is worth saying if it is not fused after all


def _fits(block: nn.Module, family: Family) -> bool:
    norms = [name for name in (family.attention_norm, family.mlp_norm) if name is not None]
    if not all(isinstance(child(block, name), nn.Module) for name in norms):
        return False
    attention = child(block, family.attention)
    if attention is None:  # Qwen 3.5 has blocks with linear attention
        return bool(norms) and isinstance(child(block, family.mlp), nn.Module)
    return isinstance(child(attention, family.projections.inputs[0]), nn.Module)


def _candidates(model: nn.Module) -> Iterator[_Candidate]:
    """The modules that look as if they could be fused, and that have FP8 layers beside them."""
    wide = kept_in_fp32(model)
    for path, module in model.named_modules():
        if not any(isinstance(member, Fp8Module) for member in module.modules()):
            continue
        for part in module.children():
            if id(part) not in wide and (isinstance(part, FusedNorm) or FusedNorm._could_be(part)):
                yield _Candidate(part, FusedNorm, _ANY_FAMILY, "norm", is_expected=False)
        if _is_wrapper(module):
            continue
        if FusedChoice._could_be(module):
            yield _Candidate(module, FusedChoice, _ANY_FAMILY, "choice of experts")
        for mixin in (FusedMLP, FusedFeedForward):
            if mixin._layout_of(module) is not None:
                is_expected = mixin is FusedFeedForward or plain_name(path).endswith("mlp")
                yield _Candidate(module, mixin, _ANY_FAMILY, "MLP", is_expected)
        family = next((row for row in families.FAMILIES if _fits(module, row)), None)
        if family is None:
            continue
        attention = child(module, family.attention)
        if attention is not None and not _is_wrapper(attention):
            yield _Candidate(attention, FusedAttention, family.name, "attention")
        if family.attention_norm is not None:
            yield _Candidate(module, FusedBranches, family.name, "block")


def groups(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The layers of each MLP, and each attention's input projections, converted or not."""
    attention_inputs = dict.fromkeys(family.projections.inputs for family in families.FAMILIES)
    for module in model.modules():
        mlps = (mixin._layout_of(module) for mixin in (FusedMLP, FusedFeedForward))
        for paths in (*[(*mlp.inputs, mlp.output) for mlp in mlps if mlp], *attention_inputs):
            members = [child(module, path) for path in paths]
            if all(isinstance(member, nn.Module) for member in members):
                yield members


def _is_wrapper(module: nn.Module) -> bool:
    """Those of FSDP1, checkpointing and PEFT pass on the attributes of the module inside."""
    return type(module).__getattr__ is not nn.Module.__getattr__


def _counts_its_subclasses(stock: type) -> bool:
    """A registry of classes by name would take ours for the stock one, or refuse it."""
    return any(
        "__init_subclass__" in vars(base)
        and base.__module__.partition(".")[0] not in ("builtins", "typing", "torch", "transformers")
        for base in stock.__mro__
    )


def _stock_class(module: Any) -> Any:
    return module._fp8_stock if isinstance(module, Fused) else type(module)


def _install(module: Any, mixin: Any, family: str | None, fusion: Any, fp8_eval: bool) -> None:
    stock = _stock_class(module)
    if not isinstance(module, Fused):
        classes.set_class(module, classes.combined(stock, mixin))
    record.update(module, family=family, unfused=stock, fp8_eval=fp8_eval)
    module._fp8_start(fusion)


def fuse(model: nn.Module, fp8_eval: bool) -> None:
    fused: set[int] = set()
    mixins: dict[type, Any] = {}
    for module, mixin, family, part, is_expected in list(_candidates(model)):
        if id(module) in fused or classes.has_foreign_forward(module):
            continue
        stock = _stock_class(module)
        if _counts_its_subclasses(stock):
            continue
        if (fusion := mixin._recognise(module, stock, family)) is not None:
            _install(module, mixin, family, fusion, fp8_eval)
            fused.add(id(module))
            mixins[stock] = mixin
        elif is_expected and _is_listed(stock):
            warn_once(
                f"the code of {stock.__name__} is not what this release knows, so the {part} is "
                "not fused. It still runs in FP8, more slowly."
            )
    # FSDP's wrapping policies take the class of the first block, and look for its instances.
    for module in model.modules():
        if id(module) not in fused and (isinstance(module, Fused) or type(module) in mixins):
            _install(module, mixins.get(type(module)), None, None, fp8_eval)


def _is_listed(stock: type) -> bool:
    """Only decides whether to warn: users expect these models to be fused."""
    listed = (model for family in families.FAMILIES for model in family.models.split())
    return stock.__module__.startswith(tuple(f"transformers.models.{name}." for name in listed))


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Fused):
            stock, mixin = module._fp8_stock, next(m for m in _MIXINS if isinstance(module, m))
            module._fp8_stop()
            record.update(module, family=None, unfused=None, fp8_eval=True)
            current = type(module)
            classes.set_class(
                module, classes.without(current, classes.combined(stock, mixin), stock)
            )


def _statuses(model: nn.Module) -> Iterator[Status]:
    seen: set[int] = set()
    for module, _, _, part, is_expected in _candidates(model):
        if id(module) in seen:
            continue
        seen.add(id(module))
        if classes.has_foreign_forward(module):
            yield part, "its forward was replaced on the instance"
        elif isinstance(module, Fused) and module._fp8_fusion is not None:
            yield from module._fp8_status()
        elif is_expected:
            yield part, f"the code of {type(module).__name__} is not of a kind that we know"


def describe(model: nn.Module) -> list[str]:
    has_fused = any(isinstance(module, Fused) for module in model.modules())
    if not (has_fused or record.fusion_was_asked(model)):
        return []
    counts = Counter(_statuses(model))
    totals: Counter[str] = Counter()
    for (part, _), count in counts.items():
        totals[part] += count
    lines = []
    for (part, reason), count in sorted(counts.items(), key=lambda item: item[0][0].lower()):
        where = f"{part} in {count} of {totals[part]} {'places' if part == 'norm' else 'blocks'}"
        lines.append(f"Not fused: {where}, because {reason}." if reason else f"Fused: {where}.")
    return lines
