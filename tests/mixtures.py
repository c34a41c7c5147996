"""Tiny mixtures of experts, and their routing held fixed."""

import contextlib

import seeds
import torch
import transformers
from models import VOCABULARY

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DEEPSEEK = {"n_routed_experts": 4, "moe_intermediate_size": 48, "first_k_dense_replace": 0}
_DEEPSEEK |= {"n_group": 1, "topk_group": 1}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 40, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "deepseek_v3": _DEEPSEEK | _LATENT | {"v_head_dim": 16},
    "glm4_moe": _DEEPSEEK | {"head_dim": 16},
    "olmoe": {"num_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48, "head_dim": 16},
}
# Whole tiles.
EVEN = {"hidden_size": 128, "intermediate_size": 128}


def tiny(name="mixtral", **options):
    seeds.restart()
    config = transformers.AutoConfig.for_model(name, **_COMMON | FAMILIES[name] | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Some start at zero, where a wrong bias or a wrong choice of expert would not show.
    for key, parameter in model.named_parameters():
        if "experts." in key or "router" in key or ".gate." in key:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def batch_for(experts, tokens=24, choices=2):
    """An input, ids and routing weights."""
    count, *sizes = experts.down_proj.shape
    hidden = sizes[1 if getattr(experts, "is_transposed", True) else 0]
    weights, ids = torch.randn(tokens, count).softmax(1).topk(choices)
    input = torch.randn(tokens, hidden, dtype=experts.down_proj.dtype)
    return input.requires_grad_(), ids, weights.to(input.dtype).requires_grad_()


@contextlib.contextmanager
def same_routing(*models):
    """Every router sees the value of the first one's input, and passes gradients on as usual."""
    seen = {}

    def hook(name, module, args):
        first = seen.setdefault(name, args[0].detach())
        return first + (args[0] - args[0].detach()), *args[1:]

    with contextlib.ExitStack() as stack:
        for model in models:
            for name, module in model.named_modules():
                if name.endswith((".gate", ".router")):
                    own = name[name.index("layers.") :]
                    hooked = module.register_forward_pre_hook(lambda m, a, n=own: hook(n, m, a))
                    stack.enter_context(hooked)
        yield
