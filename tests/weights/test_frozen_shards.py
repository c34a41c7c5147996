"""Frozen weights over several ranks."""

import copy
import warnings

import models
import pytest
import torch
import transformers
from oracle import relative_error
from ranks import run_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import transformer_fp8 as te

BLOCKS = te.Float8BlockScaling()
ROWS, _, MX = models.FINE
recipes = pytest.mark.parametrize("recipe", [models.CURRENT, BLOCKS], ids=repr)


def mlp(recipe, hidden, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, hidden), nn.Linear(hidden, 32), nn.Linear(32, 1))
    # Each tile gets a scale of its own.
    model[0].weight.data *= 2 ** torch.linspace(-3, 3, hidden)[:, None] * (1 + seed)
    model[1].weight.data *= 2 ** torch.linspace(3, -3, hidden)
    return te.freeze(model, recipe)


def whole(tensors):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in tensors.items()}


def assert_same_weights(model, expected):
    for read in (nn.Module.state_dict, lambda m: dict(m.named_parameters())):
        ours, theirs = (
            {k: v.clone() for k, v in whole(read(m)).items()} for m in (model, expected)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def results(model):
    input = torch.linspace(-1, 2, 5 * 32).view(5, 32).sin().requires_grad_()
    output = model(input)
    output.sum().backward()
    return output.detach(), input.grad


def _fsdp2(rank, recipe):
    expected, other = mlp(recipe, 301), mlp(recipe, 301, seed=1)
    mesh = init_device_mesh("cpu", (2,))
    model = fully_shard(copy.deepcopy(expected), mesh=mesh, reshard_after_forward=True)
    assert all(map(torch.equal, results(model), results(expected)))
    assert_same_weights(model, expected)
    with pytest.raises(RuntimeError, match="frozen"):
        model[0].weight.to_local().zero_()

    source = fully_shard(copy.deepcopy(other), mesh=mesh)
    empty = fully_shard(copy.deepcopy(expected).to("meta"), mesh=mesh).to_empty(device="cpu")
    assigned = fully_shard(copy.deepcopy(expected).to("meta"), mesh=mesh)
    for target in (model, empty, assigned):
        target.load_state_dict(source.state_dict(), assign=target is assigned)
        assert_same_weights(target, other)
        assert all(map(torch.equal, results(target), results(other)))

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else expected.state_dict(), options=options)
    assert_same_weights(model, expected)


@pytest.mark.parametrize("recipe", [models.CURRENT, *models.FINE], ids=repr)
def test_fsdp2_keeps_the_bytes_of_uneven_and_empty_shards(recipe):
    run_ranks(2, _fsdp2, recipe)


def _tensor_parallel(rank, recipe, hidden, dp):
    mesh = init_device_mesh("cpu", (dp, 2), mesh_dim_names=("dp", "tp"))
    # As in stock PyTorch, the first rank's weights win.
    expected, model = mlp(recipe, hidden), mlp(recipe, hidden, seed=mesh["tp"].get_local_rank())
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    model[2].load_state_dict(expected[2].state_dict())
    if dp > 1:
        fully_shard(model, mesh=mesh["dp"], reshard_after_forward=True)
    model.load_state_dict(model.state_dict())
    assert_same_weights(model, expected)
    with warnings.catch_warnings(record=True) as caught, te.fp8_autocast(enabled=False):
        warnings.simplefilter("always")
        exact = list(map(relative_error, results(model), results(expected)))
    with torch.no_grad():
        input = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
        model.unshard() if dp > 1 else None
        error = relative_error(model[1](model[0](input)), expected[:2](input))
    return max(exact), error, any("middle of its" in str(w.message) for w in caught)


@pytest.mark.parametrize(
    ("recipe", "hidden", "dp", "cut"),
    [
        (models.CURRENT, 50, 1, False),
        (BLOCKS, 64, 1, False),
        (BLOCKS, 512, 2, False),
        (BLOCKS, 192, 1, True),
        (ROWS, 50, 1, False),
        (MX, 128, 1, False),
    ],
    ids=str,
)
def test_tensor_parallel_plans_shard_the_bytes(recipe, hidden, dp, cut):
    ranks = run_ranks(2 * dp, _tensor_parallel, recipe, hidden, dp)
    for exact, in_fp8, _ in ranks:
        assert exact < 1e-5
        # Each rank scales its own part of the hidden state: two roundings of 2.7%.
        assert in_fp8 < 0.05
    assert any(warned for _, _, warned in ranks) == cut


def _partial_reshard(rank):
    expected, mesh = mlp(BLOCKS, 256)[:2], init_device_mesh("cpu", (4,))
    model = te.freeze(copy.deepcopy(expected))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=2)
    with pytest.warns(RuntimeWarning, match="integer reshard_after_forward"):
        first = results(model)
    # Tile scales are powers of two, so casting the values again changes none of them.
    assert all(map(torch.equal, first + results(model), 2 * results(expected)))
    with pytest.raises(RuntimeError, match=r"frozen in FP8.*FSDP1"):
        FullyShardedDataParallel(expected.requires_grad_(False), device_id=torch.device("cpu"))


def test_a_partial_reshard_gathers_the_values_and_fsdp1_is_refused():
    run_ranks(4, _partial_reshard)


def _ddp(rank, recipe):
    expected = mlp(recipe, 140)
    model = nn.parallel.DistributedDataParallel(mlp(recipe, 140, seed=rank))
    for _ in range(2):
        assert max(map(relative_error, results(model), results(expected))) < 1e-5


@recipes
def test_ddp_gives_every_rank_the_first_ones_weights(recipe):
    run_ranks(2, _ddp, recipe)


def _save(rank, folder):
    model = models.spread(te.freeze(models.tiny(), BLOCKS), "fsdp2")
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if rank == 0:
        model.save_pretrained(folder, state_dict=state)


def test_a_sharded_models_save_pretrained_writes_values(tmp_path):
    run_ranks(2, _save, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = te.revert(te.freeze(models.tiny(), BLOCKS))
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
