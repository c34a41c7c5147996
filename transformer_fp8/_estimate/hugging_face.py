"""A Hugging Face model as a subject. Only its config is read, and none of its own code is run."""

from __future__ import annotations

import inspect
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import transformer_fp8 as te
from transformer_fp8._convert import selection
from transformer_fp8._estimate.costs import CannotEstimate, tensors_in
from transformer_fp8._estimate.subjects import Job, Subject

# Known by name, since the hub gives this config only to those who have signed its licence.
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_USUAL_TOKENS = 8192
_USUAL_IMAGES = 64
_MOST_LAYERS = 1024
_MOST_CONFIG_BYTES = 2**24
# Tasks whose labels are tokens. A config that names no class gets the first that it has.
_PREDICTING = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")


def pretrained(name: str, job: Job) -> Subject:
    import transformers

    config = _config(name)
    kind = _class_of(config)
    model = _build(kind, config)
    if job.checkpointing and not model.supports_gradient_checkpointing:
        raise CannotEstimate(f"--checkpointing: {kind.__name__} does not support it")

    notes = []
    if getattr(config, "quantization_config", None):
        notes.append("The config's quantization is left out: the weights are taken as BF16.")
    if model.config._attn_implementation == "eager":
        notes.append(f"transformers {transformers.__version__} has no fused attention for it.")
    if job.lora_rank is not None and any(map(selection.expert_stacks, model.modules())):
        notes.append("Experts have no adapters here: PEFT's cannot be traced on meta tensors.")
    if kind.main_input_name == "pixel_values":
        tokens, batch, inputs = _images(config, job)
    else:
        tokens, batch, inputs = _text(kind, config, job, notes)

    def step(module: nn.Module) -> None:
        output = module(**inputs())
        loss = output.get("loss")
        if loss is None:
            loss = tensors_in(*output.values())[0].sum()
        del output  # a training loop does not keep the logits through backward
        loss.backward()

    in_fp8 = partial(te.convert, fuse=job.fuse, fused_loss=job.fused_loss)
    adapted = partial(_adapted, job=job)
    return Subject(kind.__name__, model, tokens, batch, in_fp8, step, adapted, notes=notes)


def with_lora(model: nn.Module, rank: int, targets: tuple[str, ...] = ()) -> Any:
    """With PEFT's defaults, so the adapters are in FP32."""
    import peft

    # PEFT would take Llama 4's router for a linear layer, and then fail on the tuple that it gives.
    routers = selection.router_parts(model)
    unfit = [
        name
        for name, layer, _ in selection.linear_layers(model)
        if id(layer) in routers and type(layer) is not nn.Linear
    ]
    config = peft.LoraConfig(
        r=rank, target_modules=list(targets) or "all-linear", exclude_modules=unfit or None
    )
    return peft.get_peft_model(model, config)


def _config(name: str) -> Any:
    import transformers

    path = Path(name)
    if name.lower() == "llama-3-8b" and not path.exists():
        return transformers.LlamaConfig(**LLAMA_3_8B)
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file() and (path.exists() or name.startswith(("/", ".")) or ".json" in name):
        raise CannotEstimate(f"there is no config file at {str(file)!r}")
    if file.is_file() and file.stat().st_size > _MOST_CONFIG_BYTES:
        raise CannotEstimate(f"{str(file)!r} is too large to be a config: pass config.json")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    layers = getattr(config.get_text_config(), "num_hidden_layers", 1)
    if not 1 <= layers <= _MOST_LAYERS:
        raise CannotEstimate(f"num_hidden_layers must be from 1 to {_MOST_LAYERS}, not {layers}")
    return config


def _predicting_classes(config: Any) -> list[str]:
    from transformers.models.auto import modeling_auto

    tables = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _PREDICTING)
    return [table[config.model_type] for table in tables if config.model_type in table]


def _class_of(config: Any) -> Any:
    import transformers

    names = config.architectures or _predicting_classes(config)
    kind: Any = getattr(transformers, names[0], None) if names else None
    if not names:
        kind = transformers.MODEL_MAPPING[type(config)]
    elif transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise CannotEstimate(f"transformers has no model class {names[0]!r}")
    if kind.main_input_name not in ("input_ids", "pixel_values"):
        raise CannotEstimate(
            f"{kind.__name__} reads {kind.main_input_name}, and only text and images can be traced"
        )
    return kind


def _build(kind: Any, config: Any) -> Any:
    # Both are always given, since a config could name a kernel to fetch from the hub. Experts then
    # default to the grouped product, whose shapes do not depend on the routing.
    build = partial(kind._from_config, config, dtype=torch.bfloat16, experts_implementation=None)
    with torch.device("meta"):
        try:
            return build(attn_implementation="sdpa").train()
        except ValueError:
            return build(attn_implementation="eager").train()


def _text(kind: Any, config: Any, job: Job, notes: list[str]) -> tuple[int, int, Any]:
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or math.inf
    tokens, batch = job.tokens or int(min(_USUAL_TOKENS, positions)), job.batch or 1
    if tokens > positions:
        notes.append(f"{tokens:,} tokens are more than the config's {positions:,} positions.")
    if hasattr(config, "vision_config") or hasattr(config, "audio_config"):
        notes.append("The batch is all text: other towers hold their weights, but do not run.")
    names = ["input_ids"]
    if kind.__name__ in _predicting_classes(config):
        names.append("labels")
    else:
        notes.append("The loss is the sum of the model's first output.")
    if config.is_encoder_decoder:
        names.append("decoder_input_ids")
    accepted = inspect.signature(kind.forward).parameters
    options = {"use_cache": False} if "use_cache" in accepted or hasattr(text, "use_cache") else {}
    special = {getattr(text, f"{role}_token_id", None) for role in ("pad", "bos")}
    word = min({0, 1, 2} - special)

    def inputs() -> dict[str, Any]:
        ids = torch.full((batch, tokens), word, device="meta")
        return {**dict.fromkeys(names, ids), "return_dict": True, **options}

    return tokens, batch, inputs


def _images(config: Any, job: Job) -> tuple[int, int, Any]:
    side, patch = getattr(config, "image_size", None), getattr(config, "patch_size", None)
    if not (isinstance(side, int) and isinstance(patch, int)):
        raise CannotEstimate(f"a {config.model_type!r} config has no image_size and patch_size")
    if job.tokens is not None:
        raise CannotEstimate(f"--tokens {job.tokens}: an image's are fixed, so give --batch")
    batch = job.batch or _USUAL_IMAGES

    def inputs() -> dict[str, Any]:
        shape = batch, getattr(config, "num_channels", 3), side, side
        pixels = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        return {"pixel_values": pixels, "return_dict": True}

    return (side // patch) ** 2, batch, inputs


def _adapted(model: Any, job: Job) -> Any:
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.lora_rank is None:
        return model
    # PEFT minds only if none of the targets matches.
    paths = [f".{path}" for path, _ in model.named_modules()]
    for target in job.lora_targets:
        if not any(path.endswith(f".{target}") for path in paths):
            raise CannotEstimate(f"--lora-targets: no layer is called {target!r}")
    with torch.device("meta"):
        tuned = with_lora(model, job.lora_rank, job.lora_targets)
    for parent in list(tuned.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "ParamWrapper":
                setattr(parent, name, child.get_base_layer())
    return tuned
