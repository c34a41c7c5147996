"""Who can read one export: its form's readers, less those that this model would trip."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from transformer_fp8._core.specs import BLOCK_SIDE, Grain
from transformer_fp8._export import servers
from transformer_fp8._export.forms import COMPRESSED_TENSORS, FP8, SGLANG, TRANSFORMERS, VLLM
from transformer_fp8._export.layout import Layout
from transformer_fp8._export.plan import Plan
from transformer_fp8._export.survey import Survey

_USE_ROWS = f"For servers, pass Float8RowwiseScaling() and format={COMPRESSED_TENSORS!r}."


class Readers(NamedTuple):
    names: tuple[str, ...]
    caveats: list[str]


def readers_of(found: Survey, layout: Layout, plan: Plan, quantization: dict[str, Any]) -> Readers:
    form = plan.form
    if not layout.is_pretrained:
        caveat = "transformers cannot build this model from a config, and so nor can a server."
        return Readers(("load_state_dict",), [caveat])
    if form.readers == (TRANSFORMERS,):
        way_out = (
            f"For them, pass format={COMPRESSED_TENSORS!r}." if form.format == FP8 else _USE_ROWS
        )
        return Readers(form.readers, [f"{VLLM} and {SGLANG} cannot read it. {way_out}"])

    faults = {}
    for server in (VLLM, SGLANG) if form.grain is Grain.TILE else ():
        if _has_ragged_blocks(found, plan):
            faults[server] = "needs whole blocks in these layers"
        elif servers.misreads_blocks(server, form.format, layout.model_types):
            faults[server] = "misreads this type of model in blocks"
    if plan.skipped and layout.model_types & servers.SKIP_LIST_OVERLOOKED:
        faults[VLLM] = f"may not see that {plan.skipped[0]} is wide in this type of model"
    on_disk = [layout.disk_names(name)[0] for name in plan.fp8]
    if caught := servers.caught_by_sglang(quantization.get("ignored_layers", []), on_disk):
        faults[SGLANG] = f"would find {caught} in the skip list"
    caveats = [f"{server} {fault}." for server, fault in faults.items()]
    if faults and form.grain is Grain.TILE:
        caveats.append(_USE_ROWS)
    if form.grain is Grain.MICRO and found.dtype() != torch.bfloat16:
        caveats.append("Give transformers dtype=torch.bfloat16, to which it widens MX.")
    return Readers(tuple(name for name in form.readers if name not in faults), caveats)


def _has_ragged_blocks(found: Survey, plan: Plan) -> bool:
    """Only the last layer of a stack, or the last part of a weight, may end inside a block."""
    stacked = (name for stack in plan.stacks for name in stack[:-1])
    rows = [found.entries[f"{name}.weight"].shape[0] for name in stacked]
    for name in plan.fp8:
        owner, _, leaf = name.rpartition(".")
        rows += servers.part_rows(found.holders[owner].module, leaf)
    return plan.form.ragged_inputs or any(count % BLOCK_SIDE for count in rows)
