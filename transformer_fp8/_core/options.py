"""Transformer Engine's options, and those that we accept only at their defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

_NOT_HERE = "docs/distributed.md says which classes take it"
_NO_OVERLAP = "Collectives are PyTorch's, and overlap the products of backward as they are"

# For each option: the values that are accepted, and the advice in the error for any other.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "tp_group": ((None,), _NOT_HERE),
    "tp_size": ((1,), _NOT_HERE),
    "sequence_parallel": ((None, False), _NOT_HERE),
    "parallel_mode": ((None,), _NOT_HERE),
    "set_parallel_mode": ((False,), _NOT_HERE),
    "return_layernorm_output_gathered": ((False,), "The norm's output holds this rank's tokens"),
    "get_rng_state_tracker": ((None,), _NOT_HERE),
    "rng_tracker_name": ((None,), _NOT_HERE),
    "symmetric_ar_type": ((None,), _NO_OVERLAP),
    "ub_name": ((None,), _NO_OVERLAP),
    "ub_tp_comm_overlap": ((False,), _NO_OVERLAP),
    "ub_overlap_ag": ((False,), _NO_OVERLAP),
    "ub_overlap_rs": ((False,), _NO_OVERLAP),
    "ub_overlap_rs_dgrad": ((False,), _NO_OVERLAP),
    "ub_bulk_dgrad": ((False,), _NO_OVERLAP),
    "ub_bulk_wgrad": ((False,), _NO_OVERLAP),
    "cp_group": ((None,), _NOT_HERE),
    "cp_global_ranks": ((None,), _NOT_HERE),
    "cp_stream": ((None,), _NOT_HERE),
    "cp_comm_type": (("p2p",), _NOT_HERE),
    "delay_wgrad_compute": ((False,), "Weight gradients are computed during backward"),
    "save_original_input": ((False,), "The FP8 input is saved; checkpoint the layer to save less"),
    "single_grouped_weight": ((False,), "Each expert has a parameter of its own"),
    "single_grouped_bias": ((False,), "Each expert has a parameter of its own"),
    "use_grouped_tensor": ((None, False), "The card decides where the counts are read"),
    "out": ((None,), "The result is a new tensor"),
    "dgrad_out": ((None,), "The input's gradient is a new tensor"),
    "fp8_output": ((None, False), "Outputs are in high precision"),
    "fp8_grad": ((None, False), "Input gradients are in high precision"),
    "sm_margin": ((0,), "Kernels use every multiprocessor"),
    "activation_params": ((None,), "No supported activation has parameters"),
    "return_max_logit": ((False,), "PyTorch's fused attention does not report it"),
    "bf16_backward": ((False,), "Attention always runs in high precision"),
    "num_splits": ((1,), "PyTorch's fused attention chooses its own"),
    "score_mod": ((None,), "Pass core_attention_bias instead"),
    "score_mod_bprop": ((None,), "Pass core_attention_bias instead"),
    "score_mod_tensors": ((None,), "Pass core_attention_bias instead"),
    "score_mod_bprop_tensors": ((None,), "Pass core_attention_bias instead"),
    "is_paged": ((False,), "The cache is contiguous"),
    "total_num_pages": ((None,), "The cache is contiguous"),
    "page_size": ((None,), "The cache is contiguous"),
    "custom_cache_manager": ((None,), "The cache is contiguous"),
}


def reject_unsupported(owner: str, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"{owner} got an unknown option {name}={value!r}")
        harmless, way_out = _UNSUPPORTED[name]
        if isinstance(value, torch.Tensor) or value not in harmless:
            raise NotImplementedError(f"{owner}: {name}={value!r} is not implemented. {way_out}.")


def one_dtype(dtype: torch.dtype | None, params_dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and params_dtype is not None and dtype != params_dtype:
        raise ValueError(f"dtype={dtype} contradicts params_dtype={params_dtype}")
    chosen = dtype or params_dtype
    if chosen is not None and not (chosen.is_floating_point or chosen.is_complex):
        raise TypeError(f"parameters must have a floating-point dtype, not {chosen}")
    return chosen


def split_sizes(parameters_split: Any, rows: int) -> dict[str, int]:
    """Name prefixes and their rows: "" for one whole weight."""
    if parameters_split is None:
        return {"": rows}
    if isinstance(parameters_split, str) or not parameters_split:
        raise ValueError(f"parameters_split must hold names, not {parameters_split!r}")
    if not isinstance(parameters_split, Mapping):
        parameters_split = dict.fromkeys(parameters_split, rows // len(parameters_split))
    sizes = {f"{name.rstrip('_')}_": size for name, size in parameters_split.items()}
    if sum(sizes.values()) != rows or min(sizes.values()) < 1:
        raise ValueError(f"parameters_split {dict(parameters_split)} does not divide {rows} rows")
    return sizes
