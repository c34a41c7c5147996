"""What servers do with a model's layers. tools/vllm_sweep.py tries these rules on vLLM."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from typing import Any

from transformer_fp8._export.forms import COMPRESSED_TENSORS, FP8, SGLANG, VLLM

# They are built with no quantisation, in some models or in all, and have no place for a scale.
_ALWAYS_WIDE = re.compile(
    r"\.gate\.|\.head$|(^|\.)multi_modal_projector\.|^(text|visual)_projection$"
)
# A part of a name on disk, and what it is called where a server looks in the skip list.
_OTHER_NAMES = {".mamba.": ".mixer."}
# The model types whose block scales a server misreads, in vLLM 0.36 and SGLang 1.0. It reshapes
# them as it does the weight, or gives them the name of per-tensor scales.
_MISREAD_IN_BLOCKS = {
    (VLLM, FP8): ("bloom", "gpt_bigcode", "mistral3"),
    (VLLM, COMPRESSED_TENSORS): ("bloom", "gpt_bigcode"),
    (SGLANG, FP8): ("internlm3", "llama", "ministral3", "mistral", "phi3"),
}
# vLLM looks up some of their layers under other names, and so reads wide weights as FP8.
SKIP_LIST_OVERLOOKED = {"falcon_h1", "gemma3n_text", "minicpm3", "whisper", "zaya"}
_MAMBA_2_SIZES = ("intermediate_size", "n_groups", "ssm_state_size")

# Siblings that are loaded into one weight, by their names on disk (`packed_modules_mapping`).
_STACKED = (
    ("q_proj", "k_proj"),
    ("k_proj", "v_proj"),
    ("q_proj", "k_proj", "v_proj", "output_gate_proj"),
    ("q_proj", "k_proj", "v_proj", "b_proj"),
    ("b_proj", "f_a_proj"),
    ("b_proj", "f_a_proj", "g_a_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("key_proj", "value_proj"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("wkv", "wgate"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("gate_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("input_mix_weight_down", "block_inject_weight"),
)


def keep_wide(name: str) -> bool:
    return _ALWAYS_WIDE.search(name) is not None


def other_names(disk_name: str) -> list[str]:
    return [disk_name.replace(old, new) for old, new in _OTHER_NAMES.items() if old in disk_name]


def misreads_blocks(server: str, format: str, model_types: set[str]) -> bool:
    return not model_types.isdisjoint(_MISREAD_IN_BLOCKS.get((server, format), ()))


def part_rows(owner: Any, leaf: str) -> list[int]:
    """The heights of the parts into which a server cuts the weight of `owner`'s layer `leaf`.

    The last part is left out, since it may end inside a block.
    """
    if leaf == "in_proj_qkv" and hasattr(owner, "key_dim"):  # as in Qwen3.5
        return [owner.key_dim]
    if leaf == "in_proj" and all(hasattr(owner, size) for size in _MAMBA_2_SIZES):
        return [owner.intermediate_size, owner.n_groups * owner.ssm_state_size]
    return []


def caught_by_sglang(ignored: list[str], fp8: list[str]) -> str | None:
    """An FP8 layer that it would skip: an entry may match any run of a name's parts."""
    entries = {entry.removeprefix("model.") for entry in ignored}
    for name in fp8:
        parts = name.split(".")
        ends = itertools.combinations(range(len(parts) + 1), 2)
        if any(".".join(parts[start:stop]) in entries for start, stop in ends):
            return name
    return None


def stacks(disk_names: dict[str, str]) -> list[list[str]]:
    """Takes each linear layer's name on disk. No layer is in two of the stacks."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name, disk_name in disk_names.items():
        parent, _, leaf = disk_name.rpartition(".")
        families[parent][leaf] = name
    found = []
    for siblings in families.values():
        joined: list[set[str]] = []
        for row in (set(row) for row in _STACKED if siblings.keys() >= set(row)):
            apart = [other for other in joined if not other & row]
            joined = [*apart, row.union(*(other for other in joined if other & row))]
        found += [[name for leaf, name in siblings.items() if leaf in row] for row in joined]
    return found


def expert_groups(names: list[str]) -> list[list[str]]:
    """Experts that are linear layers here are one module in a server."""
    groups = defaultdict(list)
    for name in names:
        owner, found, _ = name.partition(".experts.")
        if found:
            groups[owner].append(name)
    return list(groups.values())
