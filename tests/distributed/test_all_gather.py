import copy
import os
from unittest import mock

import models
import pytest
import torch
import torch.distributed as dist
import transformers
from models import CURRENT, DELAYED
from oracle import relative_error
from ranks import run_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from trainers import trainer_fsdp
from transformers.distributed import DistributedConfig

import transformer_fp8 as te


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.gathered = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "allgather" in function.name():
            self.gathered += args[0].nbytes
        return function(*args, **kwargs or {})


def shard(model, dtype=None):
    mesh, policy = init_device_mesh("cpu", (2,)), fsdp.MixedPrecisionPolicy(param_dtype=dtype)
    blocks = [
        module for module in model.modules() if type(module).__name__ in model._no_split_modules
    ]
    for unit in (*blocks, model):
        fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def _train(rank, name, options, recipe, dtype, optimizer_options):
    results = []
    for all_gather in (False, True):
        model = shard(
            te.convert(models.tiny(name, **options), recipe, fp8_all_gather=all_gather), dtype
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **optimizer_options)
        losses = models.train(model, optimizer, range(2))
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            losses += models.train(model, optimizer, range(2, 4))
        assert all_reduce.call_count == 2 * all_gather

        # Loading changes the weights between steps, and checkpoints hold plain tensors.
        state = model.state_dict()
        assert all(type(value.to_local()) is torch.Tensor for value in state.values())
        model.load_state_dict({key: value * 1.5 for key, value in state.items()})
        losses += models.train(model, optimizer, range(4, 6))
        for value in model.state_dict().values():
            value.mul_(2)
        results.append(losses + models.train(model, optimizer, range(6, 7)))
    return results


@pytest.mark.parametrize(
    ("name", "options", "dtype", "optimizer"),
    [
        ("llama", {}, None, {}),
        ("llama", {"tie_word_embeddings": True}, torch.bfloat16, {"foreach": True}),
        ("llama", {"intermediate_size": 37}, torch.bfloat16, {"fused": True}),
        ("gpt2", {}, None, {}),
    ],
    ids=str,
)
def test_under_current_scaling_the_losses_are_bit_identical(name, options, dtype, optimizer):
    for without, with_fp8 in run_ranks(2, _train, name, options, CURRENT, dtype, optimizer):
        assert with_fp8 == without


def test_under_delayed_scaling_the_losses_track():
    for without, with_fp8 in run_ranks(2, _train, "llama", {}, DELAYED, None, {}):
        # The last step's weights are three times too large, which magnifies any rounding.
        assert with_fp8[:-1] == pytest.approx(without[:-1], rel=0.01)


def _bytes_moved(rank):
    moved = []
    for all_gather in (False, True):
        model = te.convert(
            nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), fp8_all_gather=all_gather
        )
        policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        for unit in (*model, model):
            fsdp.fully_shard(unit, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
        with Traffic() as traffic:
            loss = model(torch.randn(4, 64)).sum()
            loss.backward()
        moved.append(traffic.gathered)
    with pytest.raises(RuntimeError, match="cannot be undone"):
        te.revert(model)
    with pytest.raises(RuntimeError, match="high precision"), te.fp8_autocast(enabled=False):
        model(torch.randn(4, 64))
    return moved


def test_it_moves_half_the_bytes_and_cannot_serve_high_precision():
    for bf16, fp8 in run_ranks(2, _bytes_moved):
        assert bf16 == 2 * 3 * (64 * 64 + 64) * 2
        assert fp8 <= 0.55 * bf16


def _largest_saved_storage(rank):
    model = te.convert(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), fp8_all_gather=True)
    for unit in (*model, model):
        fsdp.fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = model(torch.randn(4, 64, requires_grad=True)).sum()
    # A gathered weight has no memory but that of its bytes.
    largest = max(getattr(t, "codes", t).untyped_storage().nbytes() for t in saved)
    loss.backward()
    return largest


def test_backward_saves_no_copy_of_a_weight_that_would_outlive_resharding():
    assert all(0 < size < 64 * 64 for size in run_ranks(2, _largest_saved_storage))


def _from_meta(rank, compiled):
    source = shard(te.convert(models.tiny("gpt2")))
    with torch.device("meta"):
        model = te.convert(models.tiny("gpt2"), fp8_all_gather=True)
    for block in model.transformer.h if compiled else ():
        block.compile(backend="aot_eager", fullgraph=False)
    shard(model).to_empty(device="cpu").load_state_dict(source.state_dict())
    return [
        models.train(m, torch.optim.SGD(m.parameters(), lr=0.1), range(3)) for m in (source, model)
    ]


@pytest.mark.parametrize("compiled", [False, True])
def test_it_starts_from_the_meta_device_and_compiles(compiled):
    assert all(ours == expected for expected, ours in run_ranks(2, _from_meta, compiled))


WRITES = {
    "column": lambda layer, held: layer.weight[:, 3].mul_(30),
    "held state dict": lambda layer, held: held["weight"].mul_(4),
    "collective": lambda layer, held: dist.all_reduce(layer.weight.to_local()),
    "numpy": lambda layer, held: layer.weight.to_local().detach().numpy().__imul__(4),
    "one rank": lambda layer, held: layer.weight.to_local().mul_(1 + 9 * dist.get_rank()),
}


class Branches(nn.Sequential):
    def forward(self, input, which):
        return self[which](input)


def _writes(rank):
    model = te.convert(Branches(nn.Linear(32, 32), nn.Linear(32, 32)), fp8_all_gather=True)
    for unit in (*model, model):
        fsdp.fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    input, held, twin = torch.randn(8, 32), model[1].state_dict(), te.convert(nn.Linear(32, 32))
    with torch.no_grad():
        for name, write in WRITES.items():
            # A pass that measures the second branch, whether or not it uses it.
            for which in (0, 1):
                model(input, which)
                write(model[1], held)
                twin.load_state_dict({key: value.full_tensor() for key, value in held.items()})
                assert torch.equal(model(input, 1), twin(input)), name
        model[1].unshard()
        assert 0.01 < relative_error(model[1].weight * 1, twin.weight) < 0.04
        with pytest.raises(RuntimeError, match="reshard"):
            model[1].weight.zero_()


def test_every_write_to_a_shard_is_seen_and_a_gathered_weight_reads_as_its_values():
    run_ranks(2, _writes)


def _late(rank, how, folder):
    expected = shard(te.convert(models.tiny()))
    if how == "assign":
        model = shard(te.convert(models.tiny(seed=1), fp8_all_gather=True))
        model.load_state_dict(copy.deepcopy(expected.state_dict()), assign=True)
    elif how == "sharded first":
        model = te.convert(shard(models.tiny()), fp8_all_gather=True)
    else:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        config = DistributedConfig(fsdp_size=2)
        model = type(models.tiny()).from_pretrained(folder, distributed_config=config).train()
        te.convert(model, fp8_all_gather=True)
    losses, moved = [], []
    for each in (expected, model):
        with Traffic() as traffic:
            losses.append(models.train(each, torch.optim.SGD(each.parameters(), lr=0.1), range(3)))
        moved.append(traffic.gathered)
    assert losses[0] == losses[1]
    assert moved[1] < 0.5 * moved[0]
    with pytest.raises(ValueError, match="before the first forward"):
        te.convert(expected, fp8_all_gather=True)


@pytest.mark.parametrize("how", ["assign", "sharded first", "distributed_config"])
def test_weights_that_arrive_already_sharded_are_gathered_in_fp8(how, tmp_path):
    models.tiny().save_pretrained(tmp_path)
    run_ranks(2, _late, how, tmp_path)


def _trainer(rank, folder):
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in models.tokens(shape=(8, 12))]
    trained = []
    with trainer_fsdp(rank) as sharding:
        for all_gather in (False, True):
            model = te.convert(models.tiny(), fp8_all_gather=all_gather)
            arguments = transformers.TrainingArguments(str(folder), **options, **sharding)
            transformers.Trainer(model, arguments, train_dataset=data).train()
            trained.append({key: value.full_tensor() for key, value in model.state_dict().items()})
    return trained


def test_trainer_moves_every_weight_exactly_as_without_it(tmp_path):
    without, with_fp8 = run_ranks(2, _trainer, tmp_path)[0]
    assert not any(map(torch.equal, with_fp8.values(), models.tiny().state_dict().values()))
    torch.testing.assert_close(with_fp8, without, rtol=0, atol=0)


def test_an_unsharded_weight_has_its_own_address_and_takes_new_data():
    model = te.convert(nn.Sequential(nn.Linear(8, 8)), fp8_all_gather=True)
    model[0].weight.data = new = torch.randn(8, 8).bfloat16()
    assert (model[0].weight.data_ptr(), model[0].weight.dtype) == (new.data_ptr(), torch.bfloat16)
    assert torch.equal(model.state_dict()["0.weight"], new)


def test_parameters_and_ties_are_kept_and_an_unsharded_model_warns():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = weight = model[0].weight
    twin, input = te.convert(copy.deepcopy(model)), torch.randn(2, 8)
    te.convert(model, fp8_all_gather=True)
    assert model[0].weight is model[1].weight is weight
    with pytest.warns(RuntimeWarning, match="fully_shard"):
        assert torch.equal(model(input), twin(input))
    assert type(te.revert(model)[1].weight) is nn.Parameter
    assert model[1].weight is weight


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp8_eval": False}, "fp8_eval=False"),
        (
            {"recipe": te.DelayedScaling(override_linear_precision=(False, True, False))},
            "False, True, False",
        ),
    ],
)
def test_a_setting_that_needs_the_high_precision_weight_raises(options, message):
    model = models.tiny()
    with pytest.raises(ValueError, match=message):
        te.convert(model, fp8_all_gather=True, **options)
    assert te.summary(model).fp8_share == 0
