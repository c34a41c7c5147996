"""FP8 checkpoints as others publish them, written with none of our code."""

import json
import re
from typing import NamedTuple

import models
import published
import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
# Ragged against every block: neither size is a multiple of 128.
RAGGED = {"hidden_size": 160, "intermediate_size": 288, "head_dim": 40, "num_hidden_layers": 1}


class Form(NamedTuple):
    config: dict
    scales: str  # one of published.FORMS
    name: str = "weight_scale_inv"
    shape: tuple | None = None  # of a lone scale
    extra: str | None = None  # a static scale for the input


def fine_grained(block, **fields):
    return {"quant_method": "fp8", "weight_block_size": block, **fields}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


_TILES, _STATIC = fine_grained([128, 128]), fine_grained(None, activation_scheme="static")
_MX = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
FORMS = {
    "tiles": Form(_TILES, "tile"),
    "tiles-bf16": Form(_TILES, "tile-bf16"),
    "tiles-e8m0": Form(_TILES, "tile-e8m0", "scale"),
    "tiles-uint8": Form(_TILES, "tile-uint8"),
    "tensor": Form(_STATIC, "tensor", extra="activation_scale"),
    "tensor-vllm": Form(_STATIC, "tensor", "weight_scale", (1,), "input_scale"),
    "mx": Form(_MX, "mx"),
    "rows": Form(compressed(strategy="channel"), "row", "weight_scale"),
    "groups": Form(compressed(strategy="group", group_size=128), "block", "weight_scale"),
}


def rounded(weight, form):
    """Bytes, scales, and the values that they stand for."""
    if weight.dim() == 3:
        return [torch.stack(each) for each in zip(*(rounded(w, form) for w in weight), strict=True)]
    data, scale, values = published.publish(weight, form.scales)
    return data, scale.view(form.shape or scale.shape), values.float()


def publish(model, folder, form="tiles", keys=r"proj\.weight$", **saving):
    """Writes `folder` in FP8, and returns the same checkpoint widened, as transformers loads it."""
    form = FORMS[form]
    model.save_pretrained(folder, **saving)
    tensors = load_file(folder / "model.safetensors")
    wide = dict(tensors)
    for key in filter(re.compile(keys).search, wide):
        prefix = key.removesuffix("weight")
        scale_key = prefix + form.name if prefix != key else f"{key}_scale_inv"
        tensors[key], tensors[scale_key], wide[key] = rounded(wide[key], form)
        if form.extra:
            tensors[prefix + form.extra] = torch.tensor(0.02)
    write(folder, wide)
    reference = type(model).from_pretrained(folder, disable_mmap=True)
    write(folder, tensors)
    configure(folder, quantization_config=form.config)
    return reference


def logits(model):
    with torch.no_grad():
        return model(models.tokens()).logits


def read(folder):
    return {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}


def write(folder, tensors):
    (folder / "model.safetensors").unlink()  # and not overwritten, since it may be mapped
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def configure(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def shard(folder):
    """Into two files, so that no weight is in the same one as its scale."""
    tensors = read(folder)
    (folder / "model.safetensors").unlink()
    files = {key: f"model-0000{1 + ('scale' in key)}-of-00002.safetensors" for key in tensors}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
