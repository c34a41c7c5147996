"""A deep model repeats its blocks, so two shallow copies of it tell what the whole costs."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from torch import nn

# The first block differs from the others: its input may need no gradient, and no gradient has to
# be added to the first that reaches a tensor which all blocks share.
_LEAST_DEPTH = 2


class Depths(NamedTuple):
    """The whole is the shallow copy, plus `repeats` times what the deep one adds to it."""

    shallow: int
    deep: int
    repeats: int


def stack_of(model: nn.Module) -> nn.ModuleList:
    """The list of blocks that holds the most weights. It is empty if there is none."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=weight_bytes, default=nn.ModuleList())


def weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def cut_to(model: nn.Module, depth: int | None) -> nn.Module:
    """A copy with only the first blocks of the stack, or with all."""
    memo: dict[int, Any] = {}
    if depth is not None:
        stack = stack_of(model)
        memo[id(stack)] = nn.ModuleList(copy.deepcopy(block, memo) for block in stack[:depth])
    return copy.deepcopy(model, memo)


def depths_for(model: nn.Module) -> Depths | None:
    """The cheapest pair of copies, or None if tracing the whole model is no dearer."""
    kinds = _kinds_of_blocks(model)
    count = len(kinds)
    choices = []
    for period in range(1, count // 2):
        # A few odd blocks may come first, such as the dense ones of a mixture of experts.
        odd = [i for i in range(count - period) if kinds[i] != kinds[i + period]]
        # The shallow copy has each kind of block, so that its peak memory is where the whole's is.
        least = max(_LEAST_DEPTH, max(odd, default=-1) + 1 + period)
        repeats = (count - least) // period
        shallow = count - repeats * period
        if 2 * shallow + period < count:
            choices.append(Depths(shallow, shallow + period, repeats))
    return min(choices, key=lambda depths: depths.shallow + depths.deep, default=None)


def _kinds_of_blocks(model: Any) -> list[object]:
    stack = stack_of(model)
    settings = vars(model.config.get_text_config()) if hasattr(model, "config") else {}
    # Such as `layer_types`, by which the model hands each block its mask.
    lists = [v for v in settings.values() if isinstance(v, list | tuple) and len(v) == len(stack)]
    return [
        ([values[index] for values in lists], [_kind(module) for module in block.modules()])
        for index, block in enumerate(stack)
    ]


def _kind(module: nn.Module) -> object:
    options = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, int | str | None) and name not in _POSITION_NAMES
    }
    return type(module), options, [p.shape for p in module.parameters(recurse=False)]


_POSITION_NAMES = ("layer_idx", "layer_id", "layer_index", "layer_number")
