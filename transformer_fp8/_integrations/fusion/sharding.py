"""Whether projections under a tensor-parallel plan can still be one operator.

`columns` share an input. `rows` follow them in the same operator, or stand alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from transformer_fp8._core.styles import Style
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._integrations.fusion import plans
from transformer_fp8._integrations.fusion.projections import Projection

Projections = Sequence[Projection]


def _splits_features(layout: Any) -> bool:
    is_split: bool = layout.is_shard(-1)
    return is_split


def _adapters_fit(projection: Projection, style: Style) -> bool:
    """As PEFT shards them: the matrix on the split side like the layer, and the other not."""
    outer, inner = style.input_layout, style.output_layout
    expected: tuple[Style | None, Style | None] = (None, style)
    if not style.is_columnwise:
        outer, inner, expected = inner, outer, (style, None)
    for branch in projection.branches:
        is_usual = outer.is_replicate() and _splits_features(inner) and style.returns_local
        if not is_usual or (plans.style_of(branch.down), plans.style_of(branch.up)) != expected:
            return False
    return True


def misfit(columns: Projections, rows: Projections) -> str | None:
    """What the styles alone rule out."""
    layers = [*columns, *rows]
    found: list[Style] = [projection.style for projection in layers if projection.style is not None]
    if not found:
        return None
    is_packed = len(columns) == len(rows) == 1 and columns[0].width() != rows[0].layer.in_features
    for place, projection in enumerate(layers):
        name, style, is_column = projection.name, projection.style, place < len(columns)
        if style is None or style.is_columnwise != is_column or style.mesh != found[0].mesh:
            return f"the plan does not shard {name} by {'columns' if is_column else 'rows'}"
        if is_column and style.input_layout != found[0].input_layout:
            return "the plan gives its projections inputs of different layouts"
        if rows and not _splits_features(style.output_layout if is_column else style.input_layout):
            return f"the plan redistributes the {'output' if is_column else 'input'} of {name}"
        # Chunks of a DTensor are those of the whole, and not of this rank's part.
        if is_column and is_packed and not style.returns_local:
            return f"the plan splits the gate of {name} from its values"
        if not _adapters_fit(projection, style):
            return f"the adapters of {name} are not sharded along with it"
    return None


def _is_as_styled(layer: Any, style: Style | None) -> bool:
    weight, bias = layer.weight, layer.bias
    if style is None:
        return not is_dtensor(weight)
    if not is_dtensor(weight) or weight.device_mesh != style.mesh:
        return False
    # Not `is_shard`: packed columns have a placement of their own kind.
    if getattr(weight.placements[0], "dim", None) != (0 if style.is_columnwise else 1):
        return False
    if bias is None:
        return True
    return is_dtensor(bias) and bias.placements[0].is_replicate() != style.is_columnwise


def unknown(layers: Projections) -> str | None:
    """What the weights rule out. FSDP2 must have gathered them."""
    for projection in layers:
        if not _is_as_styled(projection.layer, projection.style):
            return f"{projection.name} is sharded in a way that we do not know"
    return None


@torch.compiler.assume_constant_result
def warn_of_plan(part: str, reason: str) -> bool:
    warn_once(f"the {part} is not fused, because {reason}. It still runs in FP8, more slowly.")
    return True


@torch.compiler.assume_constant_result
def warn_of_hooks(part: str, reason: str) -> bool:
    warn_once(
        f"the {part} is not fused, because {reason}. That changes its collectives, so every "
        "tensor-parallel rank needs the same hooks. For hooks on one rank, convert with fuse=False."
    )
    return True
