"""Tensor-parallel plans for small Hugging Face models, and what a run under one does."""

import tempfile
from collections import Counter
from typing import NamedTuple

import families
import models
import reference
import torch
import transformers
from oracle import relative_error
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import transformer_fp8 as te

COLUMNS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
)
ROWS = ("self_attn.o_proj", "mlp.down_proj")
NORMS = ("input_layernorm", "post_attention_layernorm")


class Calls(NamedTuple):
    operators: tuple[int, int, int]
    collectives: int


def llama(**options):
    """With biases and gains that matter."""
    options = {"attention_bias": True, "mlp_bias": True} | options
    return reference.randomise(models.tiny(**options))


def _apply(model, mesh, block, outer):
    for layer in model.model.layers:
        parallelize_module(layer, mesh, block)
    return parallelize_module(model, mesh, outer) if outer else model


def tensor(model, mesh, embedding=True):
    block = {name: ColwiseParallel() for name in COLUMNS}
    block |= {name: RowwiseParallel() for name in ROWS}
    # The first block then gets a tensor whose all-reduce is still under way.
    outer = {"model.embed_tokens": RowwiseParallel(input_layouts=Replicate())}
    return _apply(model, mesh, block, outer if embedding else {})


def sequence(model, mesh, prepared=True):
    """The tokens are gathered ahead of each branch, or else by each of its projections."""
    gathered = {"input_layouts": Replicate() if prepared else Shard(1)}
    block = {name: ColwiseParallel(**gathered) for name in COLUMNS}
    block |= {name: RowwiseParallel(output_layouts=Shard(1)) for name in ROWS}
    block |= {name: SequenceParallel() for name in NORMS}
    if prepared:
        block["mlp"] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        block["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        )
    outer = {
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    # Masks and positions are made from the whole sequence, so it is split only after that.
    split = PrepareModuleInput(
        input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
    )
    return _apply(model, mesh, block, outer | {"model.layers.0": split})


def loaded(model, mesh=None, **options):
    """As transformers shards it while loading. It makes its own mesh."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
        plan = transformers.DistributedConfig(tp_size=2, **options)
        return type(model).from_pretrained(folder, distributed_config=plan).train(model.training)


def distributed(model, mesh=None):
    """transformers' plan, applied to a model that is already built."""
    plan, _, meshes = model.prepare_distribute_model(transformers.DistributedConfig(tp_size=2))
    return model.maybe_distribute_model(model, plan, meshes)


def full(tensor):
    if not hasattr(tensor, "placements"):
        return tensor
    if len(tensor.placements) > 1 or not hasattr(tensor.placements[0], "split_factor"):
        return tensor.full_tensor()
    # Packed columns, which torch 2.11 cannot gather: each rank has its gates and then its values.
    halves = tensor.to_local().unflatten(0, (2, -1))
    return DTensor.from_local(halves, tensor.device_mesh, [Shard(1)]).full_tensor().flatten(0, 1)


def trained(model, steps=3):
    """The first step's logits and gradients, and how far all the steps moved each weight."""
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    before = {name: full(p.detach()).clone() for name, p in weights.items()}
    optimizer, found = torch.optim.SGD(weights.values(), lr=0.02, foreach=False), {}
    for step in range(steps):
        batch = models.tokens(step)
        output = model(batch, labels=batch, use_cache=False)
        output.loss.backward()
        if step == 0:
            found["logits"] = output.logits.detach().clone()
            found |= {f"{name}.grad": full(p.grad).clone() for name, p in weights.items()}
        optimizer.step()
        optimizer.zero_grad()
    return found | {f"{name}.move": full(p.detach()) - before[name] for name, p in weights.items()}


def errors(found, expected):
    assert found.keys() == expected.keys()
    return {
        key: relative_error(found[key], expected[key]) for key in families.significant(expected)
    }


def assert_same(found, expected):
    """To FP32's rounding. A move is a difference of weights that are far larger than it."""
    for key, error in errors(found, expected).items():
        assert error < (1e-3 if key.endswith(".move") else 1e-4), (key, error)


def assert_errs_like(found, on_one_rank, exact):
    """Each rank scales its own shard, so its FP8 error is another of the same size."""
    ours, usual = (list(errors(run, exact).values()) for run in (found, on_one_rank))
    assert 0.5 < sum(ours) / sum(usual) < 1.5
    assert max(ours) < 2 * max(usual)


def calls(model):
    """In a forward and backward pass: fused layers, lone linear layers, lone norms, collectives."""
    with models.profile() as profile:
        models.loss_of(model).backward()
    model.zero_grad()
    names = [event.name.partition("::") for event in profile.events()]
    ours = Counter(name for space, _, name in names if space == "transformer_fp8")
    collectives = sum(space == "c10d" for space, _, _ in names)
    return Calls((ours["layer"], ours["linear"], ours["norm"]), collectives)


def unfused(model):
    """What `summary` says is not fused."""
    return {line for line in te.summary(model).splitlines() if line.startswith("Not fused")}
