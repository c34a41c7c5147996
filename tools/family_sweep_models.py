"""A small model of any type that transformers knows, and a batch for it."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

# Attention fills whole 128 x 128 tiles, and the MLP ends in a ragged one.
HIDDEN, RAGGED, HEADS, HEAD = 256, 200, 4, 64
# No other width equals these, so they tell a head or a router from any other layer.
VOCABULARY, EXPERTS = 304, 3
LAYERS, MOST_LAYERS, MOST_PARAMETERS = 2, 4, 30_000_000
SEQUENCES, TOKENS, IMAGE, FRAMES, MELS = 2, 12, 32, 24, 16

_NAMES_BY_SIZE = {
    HIDDEN: "hidden_size d_model n_embd emb_dim embedding_dim embed_dim word_embed_proj_dim "
    "lru_width out_hidden_size hidden_size_global",
    RAGGED: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff dff d_inner dim_ff "
    "ffn_hidden_size feed_forward_size intermediate_size_mlp dense_intermediate_size mlp_dim "
    "first_dense_intermediate_size mlp_only_intermediate_size",
    128: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
    "shared_experts_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank "
    "moe_shared_expert_intermediate_size o_lora_rank",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "swa_num_attention_heads linear_num_heads linear_num_value_heads index_n_heads indexer_n_heads",
    # Layers, and heads of keys.
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_blocks num_encoder_layers num_decoder_layers num_global_layers conf_num_hidden_layers "
    "num_layers_per_stack num_key_value_heads num_kv_heads swa_num_key_value_heads "
    "linear_num_key_heads",
    HEAD: "head_dim d_head d_kv dim_head global_head_dim swa_head_dim v_head_dim qk_head_dim "
    "kv_channels index_head_dim indexer_head_dim",
    HEAD // 2: "qk_nope_head_dim qk_rope_head_dim rotary_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input",
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size "
    "shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base",
    # Every token goes to every expert, since rounding would flip a close choice between two.
    EXPERTS: "num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok "
    "num_experts_per_token moe_k moe_topk moe_top_k top_k_experts",
    16: "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size",
    1: "n_group topk_group num_expert_group n_groups mamba_n_groups first_k_dense_replace",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_LONGEST = 512
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len")
# Fused and stock code draw their random numbers differently.
_RANDOM = re.compile("drop|jitter")
_TOKEN_ID = re.compile("token_(id|index)$")

_PICTURE = {"image_size": IMAGE, "patch_size": 16}
_SOUND = {
    "conv_dim": (128, 128),
    "conv_kernel": (10, 3),
    "conv_stride": (10, 2),
    "apply_spec_augment": False,
}
_HEAD = {"head_dim": HEAD}
_MAMBA = {"mamba_n_heads": 2 * HIDDEN // HEAD}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_ROUTED = {"n_routed_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "n_shared_experts": 1}
_DOTS_3: dict[str, Any] = {"per_layer_config": {}}
_SHARED_BLOCK = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"]}
# What the rules above get wrong, by the `model_type` of a config or of a part of one.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "clip_vision_model": _PICTURE,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "convnext": {"num_stages": 2, "hidden_sizes": [96, 128], "depths": [1, 1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": HIDDEN, "moe_num_experts": EXPERTS, "moe_top_k": EXPERTS},
    },
    "deepseek_v2": _ROUTED,
    "dinov2": _PICTURE,
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": None,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": _ROUTED,
    "dots3_note": _DOTS_3,
    "dots3_note_text": _DOTS_3,
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": RAGGED},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": EXPERTS,
        "moe_intermediate_size": 128,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": HEAD // 2, "zero_expert_num": 1, "moe_topk": EXPERTS + 1},
    "mamba2": {"num_heads": 2 * HIDDEN // HEAD},
    "ministral": _HEAD,
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "musicgen_decoder": {"num_codebooks": SEQUENCES},
    "musicgen_melody_decoder": {"num_codebooks": SEQUENCES},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_shape": (3, 4), "attn_layers": ["local", "lsh"], "hash_seed": 0},
    "siglip_vision_model": _PICTURE,
    "swin": {
        "image_size": IMAGE,
        "embed_dim": 64,
        "depths": [1, 1],
        "num_heads": [2, 4],
        "window_size": 4,
    },
    "vit": _PICTURE,
    "wav2vec2": _SOUND,
    "wavlm": _SOUND,
    "whisper": {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCK,
    "zamba2": _SHARED_BLOCK,
    "zaya": {"num_experts_per_tok": 1},
}

CAUSAL: dict[str, str] = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
OTHERS = {
    "vision:vit": "ViTForImageClassification",
    "vision:dinov2": "Dinov2ForImageClassification",
    "vision:swin": "SwinForImageClassification",
    "vision:convnext": "ConvNextForImageClassification",
    "vision:clip": "CLIPModel",
    "vision:siglip": "SiglipModel",
    "vision:llava": "LlavaForConditionalGeneration",
    "speech:whisper": "WhisperForConditionalGeneration",
    "speech:wav2vec2": "Wav2Vec2ForCTC",
    "speech:wavlm": "WavLMForCTC",
    "seq2seq:t5": "T5ForConditionalGeneration",
    "seq2seq:bart": "BartForConditionalGeneration",
    "seq2seq:t5gemma": "T5GemmaForConditionalGeneration",
    "seq2seq:switch_transformers": "SwitchTransformersForConditionalGeneration",
}
TYPES = CAUSAL | OTHERS


def build(name: str, sizes: dict[str, int] = SIZES) -> Any:
    kind = getattr(transformers, TYPES[name])
    settings = _shrunk(kind.config_class(), sizes)
    if name in CAUSAL and "is_decoder" in _fields(kind.config_class):
        settings["is_decoder"] = True
    with torch.device("meta"):
        size = kind(kind.config_class(**copy.deepcopy(settings))).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).float()
    with torch.no_grad():
        # A bias of zero or a gain of one could be dropped unseen. A gate of zero hides a branch.
        for parameter in model.parameters():
            if parameter.numel() and parameter.min() == parameter.max():
                parameter += torch.randn_like(parameter) * (0.02 if parameter.dim() > 1 else 0.1)
    return model


def _fields(kind: Any) -> set[str]:
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    return set(inspect.signature(kind).parameters)


def _shrunk(config: Any, sizes: dict[str, int]) -> dict[str, Any]:
    """Arguments for the config's class. It works out again whatever they leave unsaid."""
    fields = _fields(type(config))
    aliases = config.attribute_map
    values = {name: vars(config).get(aliases.get(name, name)) for name in sorted(fields)}
    settings: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, sizes) | {"model_type": value.model_type}
        elif type(value) is int and name in sizes and value > 0:
            settings[name] = sizes[name]
        elif type(value) is int and name in _LENGTHS and "rope_parameters" not in values:
            settings[name] = min(value, _LONGEST)
        elif type(value) is float and _RANDOM.search(name):
            settings[name] = 0.0
        elif type(value) is int and _TOKEN_ID.search(name) and value >= VOCABULARY:
            settings[name] = VOCABULARY - 1 - value % 32
    if "kv_lora_rank" in settings and "num_key_value_heads" in values:
        settings["num_key_value_heads"] = HEADS
    settings |= _fewer_layers(values)
    return settings | copy.deepcopy(_EXCEPTIONS.get(config.model_type, {}))


def _fewer_layers(values: dict[str, Any]) -> dict[str, Any]:
    """Where lists describe each layer, keeps the first layer of each kind."""
    depth = values.get("num_hidden_layers")
    lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    if not lists:
        return {}
    kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:MOST_LAYERS]
    kept += kept[-1:] * (LAYERS - len(kept))
    shorter = {name: [entries[index] for index in kept] for name, entries in lists.items()}
    return {"num_hidden_layers": len(kept), **shorter}


def batch(name: str, model: Any) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(1)
    # Special tokens lie at both ends of the vocabulary.
    tokens = torch.randint(8, VOCABULARY - 32, (SEQUENCES, TOKENS), generator=generator)
    if name in CAUSAL:
        return {"input_ids": tokens, "use_cache": False}
    inputs = {
        "input_ids": tokens,
        "decoder_input_ids": tokens.flip(1),
        "pixel_values": torch.randn(SEQUENCES, 3, IMAGE, IMAGE, generator=generator),
        "input_features": torch.randn(SEQUENCES, MELS, FRAMES, generator=generator),
        "input_values": torch.randn(SEQUENCES, 20 * FRAMES, generator=generator),
    }
    if (image := getattr(model.config, "image_token_id", None)) is not None:
        tokens[:, 1:5] = image
    taken = inspect.signature(model.forward).parameters
    return {key: value for key, value in inputs.items() if key in taken}
