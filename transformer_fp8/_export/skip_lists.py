"""The config's lists of layers that are not in FP8. Each reader matches them in its own way."""

from __future__ import annotations

import re

from torch import nn

from transformer_fp8._export import servers
from transformer_fp8._export.forms import FP8
from transformer_fp8._export.layout import Layout
from transformer_fp8._export.plan import Plan
from transformer_fp8._export.survey import Survey

_EXPERTS = ".experts"


def skip_lists(found: Survey, layout: Layout, plan: Plan) -> dict[str, list[str]]:
    wide = [*plan.left_out, *layout.lacking_layers()]
    served = _served_names(found, layout, plan, wide) if layout.is_pretrained else list(wide)
    if plan.form.format != FP8:
        # transformers matches its modules' names here, and servers the names on disk.
        experts = [f"re:{re.escape(name)}\\..*" for name in served if name.endswith(_EXPERTS)]
        return {"ignore": list(dict.fromkeys([*wide, *served, *experts]))}
    # transformers replaces any module with this name, even a list of linear layers.
    modules = [name for name in found.holders if name not in plan.fp8]
    wide += [name for name in modules if layout.is_pretrained and name.endswith(_EXPERTS)]
    entries = (_for_transformers(name, layout, plan.fp8) for name in dict.fromkeys(wide))
    return {"modules_to_not_convert": list(dict.fromkeys(entries)), "ignored_layers": served}


def _served_names(found: Survey, layout: Layout, plan: Plan, wide: list[str]) -> list[str]:
    """vLLM and SGLang compare whole names, as they are on disk. Some modules, such as routers, are
    linear layers only there."""
    in_fp8 = set(plan.fp8)
    matrices = [
        name
        for name, holder in found.holders.items()
        if (entry := found.entries.get(holder.key("weight")))
        and len(entry.shape) == 2
        and not (name in in_fp8 or isinstance(holder.module, nn.Embedding))
    ]
    names = []
    for name in dict.fromkeys(wide + matrices):
        for disk_name in layout.disk_names(name):
            owner, is_expert, _ = disk_name.partition(f"{_EXPERTS}.")
            if is_expert:  # all are one module there
                names.append(owner + _EXPERTS)
                continue
            names += [disk_name, *servers.other_names(disk_name)]
            if name.endswith(_EXPERTS):  # a server uses this name, whatever the disk's is
                names.append(name)
    return list(dict.fromkeys(names))


def _for_transformers(name: str, layout: Layout, fp8: list[str]) -> str:
    """It renames an entry as it would a key, and then takes it as a pattern for the start of a
    name or as a name's end. So `mlp.gate` may catch `mlp.gate_proj`, and need anchors."""
    anchored = f"^{re.escape(name)}$"
    # As `^[m][l][p]$`, it holds no word that a renaming could find and replace.
    spelt_out = "^" + "".join(f"[{re.escape(letter)}]" for letter in name) + "$"
    for entry in (layout.disk_names(name)[0], name, anchored, spelt_out):
        if all(_skips_only(pattern, name, fp8) for pattern in layout.read_as(entry)):
            return entry
    raise ValueError(f"no entry of transformers' skip list would match {name} and no FP8 layer")


def _skips_only(pattern: str, name: str, fp8: list[str]) -> bool:
    try:
        compiled = re.compile(pattern)
    except re.error:
        return False
    caught = any(compiled.match(other) or other.endswith(pattern) for other in fp8)
    return bool(compiled.fullmatch(name)) and not caught
