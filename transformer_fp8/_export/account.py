"""What `export` says that it did, and the check of that against the files."""

from __future__ import annotations

from collections import defaultdict

import torch

from transformer_fp8._export import contents, forms
from transformer_fp8._export.layout import Layout
from transformer_fp8._export.plan import NOT_PLAIN, Plan
from transformer_fp8._export.readers import Readers
from transformer_fp8._export.shards import Header
from transformer_fp8._export.survey import Survey

_ROUNDINGS = (contents.ROUNDED_AGAIN, contents.SHIFTED, contents.MERGED_INTO_BYTES)
_WAY_OUT = f"Pass format={forms.COMPRESSED_TENSORS!r}"


class Exported(str):
    """What was written, as text. Layers have the names that they have in the model."""

    form: str  # "block", "per-tensor", "per-row", "per-group" or "mx"
    fp8: list[str]
    left_out: dict[str, str]  # a module's name, and why it stayed in high precision
    rounded_again: tuple[str, ...] = ()  # frozen layers whose new bytes come from their old ones
    readers: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return str(self)


def check_headers(headers: dict[str, Header], found: Survey, layout: Layout, plan: Plan) -> None:
    """The files must hold what the account will claim, and nothing else."""
    expected = {key: tuple(shape) for key, shape in layout.shapes.items()}
    keys = {}  # whether each is an expert's
    for name in plan.fp8:
        holder = found.holders[name]
        if name not in plan.experts:
            keys[layout.renamed[holder.key("weight")]] = False
        for attribute, pieces in plan.experts.get(name, {}).items():
            expected.pop(layout.renamed.get(holder.key(attribute), ""), None)
            expected |= {piece.key: tuple(piece.shape) for piece in pieces}
            keys |= {piece.key: True for piece in pieces}
    for key, of_expert in keys.items():
        scale_key = forms.scale_key(key, plan.form.format)
        expected[scale_key] = plan.form.scale_shape(torch.Size(expected[key]), of_expert)
        if key in headers and headers[key].dtype != "F8_E4M3":
            raise RuntimeError(f"{key} was written as {headers[key].dtype}, and not in FP8")
    for key in sorted(expected.keys() | headers.keys()):
        written = headers[key].shape if key in headers else None
        if written != expected.get(key):
            raise RuntimeError(
                f"the export is not what was planned: {key} has shape {written} on disk, and "
                f"should have {expected.get(key)}"
            )


def needs_warning(layout: Layout, plan: Plan, events: dict[str, list[str]]) -> bool:
    """Whether the user gets less than they asked for."""
    lost = plan.misfits or layout.lacking or layout.extra or contents.ROUNDED_AGAIN in events
    return bool(lost or plan.thawed) or not plan.fp8 or NOT_PLAIN in plan.left_out.values()


def account(
    directory: object,
    layout: Layout,
    plan: Plan,
    readers: Readers,
    events: dict[str, list[str]],
    kept_files: list[str],
) -> Exported:
    form = plan.form
    lines = [
        f"Wrote {len(plan.fp8)} weights in FP8, with {form.words} scales, to {str(directory)!r}."
    ]
    by_reason = defaultdict(list)
    for name, reason in plan.left_out.items():
        by_reason[reason].append(name)
    lines += [
        f"Left in high precision: {_some(names)} ({why})." for why, names in by_reason.items()
    ]
    lines += [f"{event}: {_some(names)}." for event, names in events.items()]
    if form.format == forms.FP8 and (plan.misfits or contents.ROUNDED_AGAIN in events):
        lines.append(f"{_WAY_OUT}, which holds every kind of scale at any size.")
    if layout.lacking:
        lines.append(f"The model lacks {_some(layout.lacking)}, which a reader will initialise.")
    if layout.extra:
        lines.append(f"A reader that builds the model from its config drops {_some(layout.extra)}.")
    lines += [f"The folder's own {name} stays, in place of the model's." for name in kept_files]
    lines.append(f"Readers of this {form.format} form: {', '.join(readers.names)}.")
    lines += readers.caveats

    result = Exported("\n".join(lines))
    result.form, result.readers = form.name, readers.names
    result.fp8, result.left_out = plan.fp8, plan.left_out
    result.rounded_again = tuple(name for event in _ROUNDINGS for name in events.get(event, ()))
    return result


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
