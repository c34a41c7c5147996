import copy
from unittest import mock

import models
import pytest
import torch
import torch.distributed as dist
from models import CURRENT, DELAYED
from ranks import run_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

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
            gathered = (
                model[0]._get_fsdp_state()._fsdp_param_group.fsdp_params[0].all_gather_outputs
            )
            assert gathered[0].untyped_storage().nbytes() == 0, (
                "what backward saved defeats resharding"
            )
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
