"""The forms of checkpoint: their scales, their configs and their readers."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from transformer_fp8._core.specs import BLOCK_SIDE, MICRO_WIDTH, Grain

FP8, COMPRESSED_TENSORS = "fp8", "compressed-tensors"
TRANSFORMERS, VLLM, SGLANG = "transformers", "vLLM", "SGLang"


class _Scales(NamedTuple):
    name: str
    words: str
    # compressed-tensors' arguments for the weights, and for the inputs as they are served.
    weights: dict[str, Any]
    inputs: dict[str, Any]


_TOKEN = {"strategy": "token"}
_GROUP = {"strategy": "group", "group_size": BLOCK_SIDE}
_MX = {
    "strategy": "group",
    "group_size": MICRO_WIDTH,
    "scale_dtype": "torch.uint8",
    "zp_dtype": "torch.uint8",
}
_BLOCK = {"strategy": "block", "block_structure": [BLOCK_SIDE, BLOCK_SIDE]}
_SCALES = {
    Grain.TENSOR: _Scales("per-tensor", "per-tensor", {"strategy": "tensor"}, _TOKEN),
    Grain.ROW: _Scales("per-row", "per-row", {"strategy": "channel"}, _TOKEN),
    Grain.TILE: _Scales("block", f"{BLOCK_SIDE} x {BLOCK_SIDE} block", _BLOCK, _GROUP),
    Grain.BLOCK: _Scales("per-group", f"1 x {BLOCK_SIDE} group", _GROUP, _GROUP),
    Grain.MICRO: _Scales("mx", "MX", _MX, _MX),
}

# Every form that there is. docs/export.md says how each reader was checked.
_READERS = {
    (FP8, Grain.TILE): (TRANSFORMERS, VLLM, SGLANG),
    (FP8, Grain.TENSOR): (TRANSFORMERS,),
    (COMPRESSED_TENSORS, Grain.TENSOR): (TRANSFORMERS, VLLM, SGLANG),
    (COMPRESSED_TENSORS, Grain.ROW): (TRANSFORMERS, VLLM, SGLANG),
    (COMPRESSED_TENSORS, Grain.TILE): (TRANSFORMERS, VLLM, SGLANG),
    (COMPRESSED_TENSORS, Grain.MICRO): (TRANSFORMERS, VLLM, SGLANG),
    (COMPRESSED_TENSORS, Grain.BLOCK): (TRANSFORMERS,),
}


def scale_name(format: str) -> str:
    return "weight_scale_inv" if format == FP8 else "weight_scale"


class Form(NamedTuple):
    format: str
    grain: Grain
    exponents: bool = False  # block scales are written as E8M0
    ragged_inputs: bool = False  # some layer's inputs do not fill whole blocks

    @property
    def exists(self) -> bool:
        return (self.format, self.grain) in _READERS

    @property
    def name(self) -> str:
        return _SCALES[self.grain].name

    @property
    def words(self) -> str:
        return _SCALES[self.grain].words

    @property
    def readers(self) -> tuple[str, ...]:
        return _READERS[self.format, self.grain]

    def holds(self, stored: Grain) -> bool:
        """Whether bytes with such scales go out as they are. One scale can be repeated."""
        return stored is self.grain or (stored is Grain.TENSOR and self.grain is not Grain.MICRO)

    def misfit(self, shape: torch.Size) -> str | None:
        """Why its readers cannot take a weight of this shape."""
        rows, cols = shape
        if (self.format, self.grain) == (FP8, Grain.TILE):
            # On a CPU transformers infers the block's size from the grid's, and misreads others.
            ragged = rows % BLOCK_SIDE or cols % BLOCK_SIDE
            return f"its sizes are not multiples of {BLOCK_SIDE}" if ragged else None
        width = _SCALES[self.grain].weights.get("group_size", 1)
        return f"its input width is not a multiple of {width}" if cols % width else None

    def scale_shape(self, shape: torch.Size, of_expert: bool = False) -> tuple[int, ...]:
        if of_expert and (self.format, self.grain) == (FP8, Grain.TENSOR):
            return 1, 1  # transformers stacks and joins them as it does the matrices
        rows, cols = shape
        across = len(range(0, cols, BLOCK_SIDE))
        return {
            Grain.TENSOR: () if self.format == FP8 else (1,),
            Grain.ROW: (rows, 1),
            Grain.TILE: (len(range(0, rows, BLOCK_SIDE)), across),
            Grain.BLOCK: (rows, across),
            Grain.MICRO: (rows, cols // MICRO_WIDTH),
        }[self.grain]

    def config(self, skip_lists: dict[str, list[str]]) -> dict[str, Any]:
        """The checkpoint's `quantization_config`."""
        if self.format == FP8:
            return {
                "quant_method": FP8,
                "activation_scheme": "dynamic",
                "weight_block_size": [BLOCK_SIDE] * 2 if self.grain is Grain.TILE else None,
                **({"scale_fmt": "ue8m0"} if self.exponents else {}),
                **skip_lists,
            }
        scales, e4m3 = _SCALES[self.grain], {"num_bits": 8, "type": "float", "symmetric": True}
        packing = "mxfp8-quantized" if self.grain is Grain.MICRO else "float-quantized"
        # compressed-tensors pads a weight's blocks, but fails on inputs that need the same.
        inputs = _TOKEN if self.ragged_inputs else scales.inputs
        group = {
            "targets": ["Linear"],
            "format": packing,
            "weights": e4m3 | scales.weights | {"dynamic": False},
            "input_activations": e4m3 | inputs | {"dynamic": True},
        }
        return {
            "quant_method": COMPRESSED_TENSORS,
            "format": packing,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            **skip_lists,
        }


def scale_key(weight_key: str, format: str) -> str:
    return weight_key.removesuffix("weight") + scale_name(format)
