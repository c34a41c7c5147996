"""Reading exports, with no code of ours."""

import json

import safetensors.torch
import torch
import transformers

COMPRESSED = "compressed-tensors"
EVEN = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
RAGGED = EVEN | {"intermediate_size": 192, "tie_word_embeddings": True}
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
UP = f"{MLP}.up_proj"


def read(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def as_bytes(state):
    return {
        key: value.flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        .cpu()
        .numpy()
        .tobytes()
        for key, value in state.items()
    }


def reopened(folder, **options):
    """By transformers, which must find a place for every tensor and a tensor for every place."""
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    is_mx = config_of(folder)["quantization_config"].get("format") == "mxfp8-quantized"
    if is_mx:  # which compressed-tensors widens to BF16 in any model
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return torch.nn.Module.to(model, model.config.dtype) if is_mx else model


def logits(model):
    tokens = torch.arange(3, 27).view(2, 12)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=tokens, **more).logits
