"""Runs vLLM's own loader on exports, on a CPU, and compares what it holds with the original.

    VLLM_TARGET_DEVICE=cpu python tools/vllm_loader.py ORIGINAL EXPORT [ORIGINAL EXPORT ...]

ORIGINAL is the same model from `save_pretrained`. It needs vLLM's Python files and none of its
kernels: the config, the layers' parameters and the loading are vLLM's, and nothing is multiplied.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

# E4M3 keeps 3 bits of the mantissa, so no normal value moves by more than this.
FP8_ERROR = 2**-4
_LAYERS = "vllm.model_executor.layers.quantization"
_KERNEL_CHOICES = (
    f"{_LAYERS}.fp8.init_fp8_linear_kernel",
    f"{_LAYERS}.compressed_tensors.schemes.compressed_tensors_w8a8_fp8.init_fp8_linear_kernel",
    f"{_LAYERS}.compressed_tensors.schemes.compressed_tensors_w8a8_mxfp8.init_mxfp8_linear_kernel",
)

_ACTIVATIONS = ("gelu_fast", "gelu_new", "gelu_quick", "silu_and_mul")


@functools.lru_cache(maxsize=2)
def load(folder: str, rendezvous: str) -> torch.nn.Module:
    arguments = EngineArgs(
        folder, skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True, max_model_len=16
    )
    with (
        mock.patch("vllm.triton_utils.HAS_TRITON", True),  # which only its kernels need
        # It would start a process to look at each class, to keep CUDA out of this one.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda look: look()),
    ):
        config = arguments.create_engine_config()
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(torch.bfloat16))
        for choice in _KERNEL_CHOICES:
            stack.enter_context(mock.patch(choice))
        for name in _ACTIVATIONS:
            stack.enter_context(mock.patch.object(torch.ops._C, name, create=True))
        init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        stack.callback(destroy_model_parallel)  # its groups depend on the model
        loader = get_model_loader(config.load_config)
        model: torch.nn.Module = loader.create_model(config, config.model_config)
        for parameter in model.parameters():  # so that one which the files do not fill stands out
            if parameter.is_floating_point():
                parameter.data.copy_(torch.full(parameter.shape, 64.0))
        loader.load_weights(model, config.model_config)
    return model


def values(layer: Any) -> torch.Tensor:
    weight = layer.weight.float()
    scale = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    if scale.dim() == 1:  # one for each stacked part
        return weight * scale.repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
    blocks = getattr(layer, "weight_block_size", None)
    height, width = blocks or (1, weight.shape[1] // scale.shape[1])
    grid = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
    return weight * grid[: weight.shape[0], : weight.shape[1]]


def values_of_experts(layer: Any, name: str) -> torch.Tensor:
    """`name` is `w13_weight`, which holds gate and up, or `w2_weight`."""
    weight = getattr(layer, name).float()
    scale = getattr(layer, f"{name}_scale", None)
    scale = getattr(layer, f"{name}_scale_inv") if scale is None else scale
    for axis in (1, 2):
        scale = scale.repeat_interleave(weight.shape[axis] // scale.shape[axis], axis)
    return weight * scale.float()


def compare(original: torch.nn.Module, exported: torch.nn.Module) -> tuple[int, float]:
    """The number of FP8 weights, and the largest relative error of any parameter."""
    count, worst = 0, 0.0
    for key, expected in original.named_parameters():
        found = exported.get_parameter(key).detach()
        if found.dtype == torch.float8_e4m3fn:
            path, _, name = key.rpartition(".")
            layer, count = exported.get_submodule(path), count + 1
            found = values(layer) if name == "weight" else values_of_experts(layer, name)
        error = (found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
        worst = max(worst, error.nan_to_num(torch.inf).item())
    return count, worst


@torch.no_grad()
def main(folders: list[str]) -> int:
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for original, export in zip(folders[::2], folders[1::2], strict=True):
            stage = "the original"
            try:
                expected = load(original, f"{scratch}/store")
                stage = "the export"
                count, worst = compare(expected, load(export, f"{scratch}/store"))
            except Exception as error:
                failures += 1
                print(f"{export}: vLLM refuses {stage}: {str(error)!r:.300}", flush=True)
                continue
            failures += worst > FP8_ERROR
            verdict = "WRONG" if worst > FP8_ERROR else "right"
            print(f"{export}: {verdict}, {count} FP8 weights, worst error {worst:.1%}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
