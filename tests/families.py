"""A small model of each family that is fused, and a batch for it."""

import copy
from collections import Counter

import models
import reference
import seeds
import torch
import transformers
from oracle import relative_error

import transformer_fp8 as te

# The fused paths with every product in high precision, which then must match stock closely.
EXACT = te.Float8CurrentScaling(override_linear_precision=(True, True, True))
IMAGE_TOKEN, IMAGE_START = 3, 4

_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TOKENS = {"vocab_size": models.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**_SIZES, **_TOKENS, "num_key_value_heads": 2, "head_dim": 32}
_WINDOWED = {**_TEXT, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_3_5 = {
    **_TEXT,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_IMAGE = {**_SIZES, "image_size": 8, "patch_size": 4}
_TOWER = {"depth": 2, "num_heads": 4, "hidden_size": 128, "patch_size": 2}
_WIDE_TOWER = {**_TOWER, "intermediate_size": 128, "out_hidden_size": 128}


def _qwen_vl(text, vision, sections=(4, 6, 6)):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {
        "text_config": {**text, "rope_parameters": rope},
        "vision_config": vision,
        "image_token_id": IMAGE_TOKEN,
        "vision_start_token_id": IMAGE_START,
    }


CAUSAL = {
    "llama": ("LlamaForCausalLM", _TEXT),
    "mistral": ("MistralForCausalLM", {**_TEXT, "sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", _TEXT),
    "qwen3": ("Qwen3ForCausalLM", _TEXT),
    "qwen3_5": ("Qwen3_5ForCausalLM", _QWEN_3_5),
    "gemma2": ("Gemma2ForCausalLM", {**_WINDOWED, "query_pre_attn_scalar": 32}),
    "gemma3": ("Gemma3ForCausalLM", {**_WINDOWED, "query_pre_attn_scalar": 32}),
    "gemma4": (
        "Gemma4ForCausalLM",
        {
            **_WINDOWED,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "full_attention"],
            "num_kv_shared_layers": 1,
            "global_head_dim": 32,
            "vocab_size_per_layer_input": models.VOCABULARY,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "phi3": ("Phi3ForCausalLM", {**_TEXT, "partial_rotary_factor": 0.5}),
    "olmo2": ("Olmo2ForCausalLM", _TEXT),
    "granite": ("GraniteForCausalLM", {**_TEXT, "residual_multiplier": 0.5}),
    "glm": ("GlmForCausalLM", _TEXT),
    "glm4": ("Glm4ForCausalLM", _TEXT),
    "smollm3": ("SmolLM3ForCausalLM", {**_TEXT, "no_rope_layer_interval": 2}),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, "n_embd": 128, "n_layer": 2, "n_head": 4}),
}
VISION_LANGUAGE = {
    "qwen2_vl": (
        "Qwen2VLForConditionalGeneration",
        _qwen_vl(_TEXT, {**_TOWER, "embed_dim": 128, "mlp_ratio": 1}),
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        _qwen_vl(_TEXT, {**_WIDE_TOWER, "window_size": 8, "fullatt_block_indexes": [1]}),
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        _qwen_vl(
            _TEXT, {**_WIDE_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        ),
    ),
    "qwen3_5_vl": (
        "Qwen3_5ForConditionalGeneration",
        _qwen_vl(_QWEN_3_5, {**_WIDE_TOWER, "num_position_embeddings": 16}, (2, 1, 1)),
    ),
}
ENCODERS = {
    "bert": ("BertForMaskedLM", {**_SIZES, "vocab_size": models.VOCABULARY}),
    "vit": ("ViTModel", _IMAGE),
    "siglip": ("SiglipVisionModel", {**_IMAGE, "vision_use_head": False}),
    "clip": ("CLIPVisionModel", _IMAGE),
}
ALL = CAUSAL | VISION_LANGUAGE | ENCODERS


def build(name, **options):
    """In eval mode, since two paths draw their dropout differently."""
    kind = getattr(transformers, ALL[name][0])
    seeds.restart()
    model = kind(kind.config_class(**copy.deepcopy(ALL[name][1]) | options))
    return reference.randomise(model).eval()


def batch(model, sequences=4, length=8, seed=0):
    generator = seeds.cpu_generator(seed)

    def pixels(*shape):
        drawn = torch.randn(shape, generator=generator, device="cpu")
        return drawn.to(model.device, model.dtype)

    if model.main_input_name == "pixel_values":
        return {"pixel_values": pixels(sequences, 3, 8, 8)}
    tokens = models.tokens(seed, shape=(sequences, length)).clamp(min=IMAGE_START + 1)
    mask = torch.ones_like(tokens)
    mask[1:2, :2] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if hasattr(model.config, "vision_config"):
        tokens[:, 2], tokens[:, 3:7] = IMAGE_START, IMAGE_TOKEN
        inputs["pixel_values"] = pixels(sequences * 16, 3 * 2 * 2 * 2)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * sequences)
        inputs["mm_token_type_ids"] = (tokens == IMAGE_TOKEN).int()
    return inputs


def results(model, inputs=None):
    """The first output without its padding, and the gradient of each parameter that it reaches."""
    inputs = inputs or batch(model)
    output = model(**inputs)[0]
    if "attention_mask" in inputs:
        output = output[inputs["attention_mask"].bool()]
    weights = torch.randn(output.shape, generator=seeds.cpu_generator(1), device="cpu")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(
        output, list(trained.values()), weights.to(output), allow_unused=True
    )
    found = {name: grad for name, grad in zip(trained, grads, strict=True) if grad is not None}
    return {"output": output.detach(), **found}


def significant(results):
    """Less the gradients that are zero but for rounding, as that of a key's bias is."""
    sizes = {name: float(tensor.float().square().mean().sqrt()) for name, tensor in results.items()}
    usual = sorted(sizes.values())[len(sizes) // 2]
    return [name for name, size in sizes.items() if size > 1e-3 * usual]


def assert_same(model, stock, inputs=None, tolerance=1e-4):
    """In the output and every gradient. The default allows for FP32's rounding alone."""
    found, expected = results(model, inputs), results(stock, inputs)
    assert found.keys() == expected.keys()
    for key in significant(expected):
        assert relative_error(found[key], expected[key]) < tolerance, key


def operators(function):
    """How often it calls each of our operators."""
    with models.profile() as profile:
        function()
    names = (event.name.partition("::") for event in profile.events())
    return Counter(name for space, _, name in names if space == "transformer_fp8")


def calls(model):
    """In a forward pass: of fused layers, of lone linear layers, and of lone norms."""
    found = operators(lambda: models.loss_of(model))
    return found["layer"], found["linear"], found["norm"]
