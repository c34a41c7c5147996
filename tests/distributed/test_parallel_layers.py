"""Tensor, sequence and context parallelism give one rank's results over three steps."""

import functools
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from models import CURRENT, DELAYED
from oracle import relative_error
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import transformer_fp8 as te
from transformer_fp8._parallel.shards import Shard

HIDDEN, LENGTH, BATCH = 48, 24, 2
BOUNDS = torch.tensor([0, 8, 40, 48], dtype=torch.int32)
LLAMA = {"num_gqa_groups": 4, "activation": "swiglu", "normalization": "RMSNorm", "bias": False}
STACKED = {"num_gqa_groups": 4, "fuse_qkv_params": True, "qkv_weight_interleaved": False}
BERT = {"output_layernorm": True, "apply_residual_connection_post_layernorm": True}
PACKED = {"attn_input_format": "thd", "self_attn_mask_type": "padding_causal"}
PADDED = {"self_attn_mask_type": "padding_causal"}
BSHD = {"attn_input_format": "bshd"}


def high(*products):
    return te.Float8CurrentScaling(override_linear_precision=products)


class Case(NamedTuple):
    kinds: str  # of tensor, sequence, context and fsdp
    options: dict
    recipe: object = None
    extras: str = ""


TWO = {
    "tensor": Case("tensor", {"qk_norm_type": "LayerNorm"}, extras="rotary"),
    "tensor alibi": Case("tensor", STACKED | BSHD | PADDED, extras="alibi"),
    "tensor decoder": Case("tensor", {"layer_type": "decoder", "fuse_qkv_params": True}),
    "tensor sinks": Case("tensor", LLAMA | {"softmax_type": "learnable"}),
    "tensor fp8": Case("tensor", LLAMA, CURRENT, "checkpoint"),
    "sequence": Case("sequence", PADDED | BERT | {"activation": "geglu"}),
    "sequence packed": Case("sequence", PACKED | STACKED, extras="rotary checkpoint drop_path"),
    "sequence decoder": Case("sequence", {"layer_type": "decoder"}),
    "sequence side by side": Case("sequence", {"parallel_attention_mlp": True}),
    "sequence current": Case("sequence", PADDED, CURRENT),
    "sequence delayed": Case("sequence", LLAMA, DELAYED, "rotary checkpoint"),
    "sequence blocks": Case("sequence", {}, te.Float8BlockScaling()),
    "sequence rows": Case("sequence", STACKED, te.Float8RowwiseScaling()),
    "sequence high fprop": Case("sequence", {}, high(True, False, False)),
    "sequence high wgrad": Case("sequence", {}, high(False, False, True)),
    "context": Case("context", LLAMA | {"qk_norm_type": "RMSNorm"}, extras="rotary"),
    "context padded": Case("context", PADDED | BSHD | BERT, extras="rotary alibi"),
    "context packed": Case("context", PACKED | {"window_size": (5, 0)}, extras="rotary drop_path"),
    "context decoder": Case("context", {"layer_type": "decoder"}, extras="checkpoint"),
    "context sinks": Case("context", PACKED | {"softmax_type": "learnable"}),
    "context bias": Case("context", {}, extras="bias"),
    "context fp8": Case("context", PACKED, DELAYED, "rotary"),
}
FOUR = {
    "tensor": Case("tensor fsdp", STACKED),
    "tensor fp8": Case("tensor fsdp", LLAMA, DELAYED, "rotary"),
    "sequence": Case("sequence fsdp", PADDED | BERT, extras="checkpoint"),
    "sequence fp8": Case("sequence fsdp", LLAMA, CURRENT),
    "context": Case("context fsdp", PACKED, extras="rotary"),
    "context fp8": Case("context fsdp", LLAMA, CURRENT, "rotary"),
    "all": Case("sequence context fsdp", PADDED | LLAMA, extras="rotary alibi"),
    "all fp8": Case("sequence context fsdp", PACKED | LLAMA, DELAYED, "rotary checkpoint"),
}


@functools.cache
def mesh_of(tensor, context):
    shape = (dist.get_world_size() // (tensor * context), context, tensor)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "context", "tensor"))
    flat = init_device_mesh("cpu", (shape[0] * context, tensor), mesh_dim_names=("fsdp", "tensor"))
    return mesh, flat["fsdp"]


def te_order(lengths, size, rank):
    """Transformer Engine's documented order, sequence by sequence."""
    sequences = torch.arange(sum(lengths)).split(lengths)
    chunks = [sequence.chunk(2 * size) for sequence in sequences]
    return torch.cat([part for own in chunks for part in (own[rank], own[2 * size - 1 - rank])])


def arguments_for(case):
    arguments = {}
    if case.options.get("attn_input_format") == "thd":
        arguments = {"cu_seqlens_q": BOUNDS, "cu_seqlens_kv": BOUNDS}
    elif "self_attn_mask_type" in case.options:
        places = torch.arange(LENGTH)
        arguments = {"attention_mask": torch.stack([places < 5, places > 14])[:, None, None]}
    if "rotary" in case.extras:
        arguments["rotary_pos_emb"] = te.RotaryPositionEmbedding(HIDDEN // 8)(2 * LENGTH)
    if "alibi" in case.extras:
        arguments["core_attention_bias_type"] = "alibi"
    if "bias" in case.extras:
        arguments["core_attention_bias_type"] = "post_scale_bias"
        arguments["core_attention_bias"] = torch.randn(1, 8, LENGTH, LENGTH)
    return arguments


def whole_of(layer, name, tensor):
    """A gradient, gathered as its parameter would be."""
    path, _, own = name.rpartition(".")
    cut = layer.get_submodule(path)._cuts().get(own)
    tensor = tensor if cut is None else Shard(tensor, cut)
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def errors_of(case):
    tensor = 2 if "tensor" in case.kinds or "sequence" in case.kinds else 1
    context = 2 if "context" in case.kinds else 1
    mesh, fsdp_mesh = mesh_of(tensor, context)
    drop_path = 0.4 if "drop_path" in case.extras else 0
    options = {"hidden_dropout": 0, "attention_dropout": 0, "drop_path_rate": drop_path}
    options |= case.options | {"init_method": lambda weight: weight.normal_(0, 0.15)}
    torch.manual_seed(0)
    one = te.TransformerLayer(HIDDEN, 80, 8, **options)
    for parameter in one.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    layer = te.TransformerLayer(
        *(HIDDEN, 80, 8),
        **options,
        tp_group=mesh["tensor"].get_group(),
        set_parallel_mode=True,
        sequence_parallel="sequence" in case.kinds,
        recipe=case.recipe,
    )
    layer.load_state_dict(one.state_dict())
    layer.set_context_parallel_group(mesh["context"].get_group(), None, None, "a2a")
    if "fsdp" in case.kinds:
        fully_shard(layer, mesh=fsdp_mesh)

    format = case.options.get("attn_input_format", "sbhd")
    shape = {"sbhd": (LENGTH, BATCH), "bshd": (BATCH, LENGTH), "thd": (LENGTH * BATCH,)}[format]
    lengths = BOUNDS.diff().tolist() if format == "thd" else [LENGTH]

    def own(tokens):
        if context > 1:
            places = te_order(lengths, context, mesh["context"].get_local_rank())
            tokens = tokens.index_select(1 if format == "bshd" else 0, places)
        return tokens.chunk(2)[dist.get_rank() % 2] if "sequence" in case.kinds else tokens

    def run(module, inputs, grad, seed):
        inputs = [input.clone().requires_grad_() for input in inputs]
        source = {"encoder_output": inputs[1]} if inputs[1:] else {}
        if module is layer and "checkpoint" in case.extras:
            module = functools.partial(
                torch.utils.checkpoint.checkpoint, layer, use_reentrant=False
            )
        with torch.random.fork_rng():
            # At seed 0, drop path takes every sequence from a branch, whose error is then 0 / 0.
            torch.manual_seed(seed + 2)
            output = module(inputs[0], **source, **arguments)
            output.backward(grad)
        return [output.detach(), *(input.grad for input in inputs)]

    arguments, errors = arguments_for(case), {}
    start = {name: value.clone() for name, value in one.state_dict().items()}
    optimizers = [torch.optim.SGD(module.parameters(), lr=1e-3) for module in (one, layer)]
    replicas, replica = mesh["data"].size(), mesh["data"].get_local_rank()
    for step in range(3):
        count = 3 if case.options.get("layer_type") == "decoder" else 2
        batches = torch.randn(replicas, count, *shape, HIDDEN)
        expected = [run(one, inputs, grad, step) for grad, *inputs in batches][replica]
        grad, *inputs = map(own, batches[replica])
        for index, pair in enumerate(zip(run(layer, inputs, grad, step), expected, strict=True)):
            errors[f"step {step}, result {index}"] = relative_error(pair[0], own(pair[1]))
        for name, parameter in layer.named_parameters():
            if "fsdp" in case.kinds:
                parameter.grad *= fsdp_mesh.size()  # it averages
            else:
                dist.all_reduce(parameter.grad, group=mesh["context"].get_group())
            # Softmax ignores a shift of all keys, so these gradients are rounding alone.
            if not name.endswith(("key_bias", "k_norm.bias")):
                errors[f"step {step}, {name}"] = relative_error(
                    whole_of(layer, name, parameter.grad), one.get_parameter(name).grad
                )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, value in layer.state_dict().items():
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        if not name.endswith(("key_bias", "k_norm.bias")):
            moved = one.state_dict()[name] - start[name]
            errors[f"move of {name}"] = relative_error(value - start[name], moved)
    return errors


def _all_errors(rank, cases):
    return {name: errors_of(case) for name, case in cases.items()}


@pytest.mark.parametrize(("size", "cases"), [(2, TWO), (4, FOUR)], ids=["two", "four with fsdp2"])
def test_outputs_gradients_and_weights_are_one_ranks(size, cases):
    for results in run_ranks(size, _all_errors, cases):
        for name, errors in results.items():
            # A gradient that lacked one rank's share would be off by 0.7.
            lowest, limit = (0, 2e-5) if cases[name].recipe is None else (0.01, 0.25)
            assert not {what: error for what, error in errors.items() if not error < limit}, name
            assert max(errors.values()) >= lowest, name
