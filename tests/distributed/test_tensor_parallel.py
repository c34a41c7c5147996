import copy

import families
import models
import pytest
import torch
import transformers
from models import CURRENT, DELAYED
from oracle import relative_error
from ranks import run_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import transformer_fp8 as te

EXACT = te.Float8CurrentScaling(override_linear_precision=(True, True, True))
recipes = pytest.mark.parametrize(
    "recipe", [EXACT, CURRENT, DELAYED], ids=["exact", "current", "delayed"]
)


def full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_error_fits(recipe, errors):
    """With no cast the wiring alone is judged."""
    assert max(errors) < 1e-5 if recipe is EXACT else 0.01 < max(errors) < 0.15


def _mlp(rank, recipe, sequence, convert_first, dp):
    mesh = init_device_mesh("cpu", (dp, 2), mesh_dim_names=("dp", "tp"))
    stock = nn.Sequential(
        nn.Linear(24, 24), nn.LayerNorm(24), nn.Linear(24, 50), nn.GELU(), nn.Linear(50, 24)
    )
    model = te.convert(copy.deepcopy(stock), recipe) if convert_first else copy.deepcopy(stock)
    plan = {"2": ColwiseParallel(), "4": RowwiseParallel()}
    if sequence:
        plan = {
            "0": SequenceParallel(),
            "1": SequenceParallel(),
            "2": ColwiseParallel(input_layouts=Shard(1)),
            "4": RowwiseParallel(output_layouts=Shard(1)),
        }
    parallelize_module(model, mesh["tp"], plan)
    if dp > 1:
        fsdp.fully_shard(model, mesh=mesh["dp"])
    if not convert_first:
        te.convert(model, recipe)

    def mine(tensor):
        return tensor.chunk(2, 1)[mesh["tp"].get_local_rank()] if sequence else tensor

    input, grad = torch.randn(2, 3, 8, 24)
    local = mine(input).clone().requires_grad_()
    output, expected = model(local), stock(input.requires_grad_())
    output.backward(mine(grad))
    expected.backward(grad)
    torch.optim.SGD(model.parameters(), lr=0, foreach=False).step()
    pairs = [(output, mine(expected)), (local.grad, mine(input.grad))]
    pairs += [
        (full(a.grad), b.grad) for a, b in zip(model.parameters(), stock.parameters(), strict=True)
    ]
    return [relative_error(*pair) for pair in pairs]


@recipes
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(("convert_first", "dp"), [(True, 1), (False, 1), (True, 2)])
def test_stock_plans_work_alone_and_with_fsdp2(recipe, sequence, convert_first, dp):
    for errors in run_ranks(2 * dp, _mlp, recipe, sequence, convert_first, dp):
        assert_error_fits(recipe, errors)


def _llama(rank, recipe, all_gather):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    stock, model = (
        models.tiny(),
        te.convert(models.tiny(), recipe, fuse=True, fp8_all_gather=all_gather),
    )
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for block in model.model.layers:
        parallelize_module(block, mesh["tp"], plan)
    models.spread(model, "fsdp2", mesh=mesh["dp"])
    assert "Not fused" in te.summary(model)
    for each in (model, stock):
        models.loss_of(each).backward()
    return [
        relative_error(full(a.grad), b.grad)
        for a, b in zip(model.parameters(), stock.parameters(), strict=True)
    ]


def test_a_llama_with_tensor_parallelism_fsdp2_and_fp8_all_gather():
    assert_error_fits(EXACT, run_ranks(4, _llama, EXACT, False)[0])
    plain, gathered = (run_ranks(4, _llama, CURRENT, all_gather)[0] for all_gather in (False, True))
    assert_error_fits(CURRENT, plain)
    assert gathered == plain


def _loaded_with_a_plan(rank, folder):
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = models.loss_of(stock)
    expected.backward()
    plan = transformers.DistributedConfig(tp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)
    results = []
    for recipe in (EXACT, CURRENT):
        te.convert(model, recipe).zero_grad()
        calls = families.operators(lambda: models.loss_of(model).backward())
        pairs = zip(model.parameters(), stock.parameters(), strict=True)
        # FP8's error in the eight values of a head's norm is mostly chance.
        judged = [pair for pair in pairs if recipe is EXACT or pair[0].numel() > 8]
        errors = [relative_error(full(ours.grad), theirs.grad) for ours, theirs in judged]
        with torch.no_grad():
            errors.append(relative_error(models.loss_of(model), expected))
        results.append((calls["linear"], errors))
    reverted = families.operators(lambda: models.loss_of(te.revert(model)))
    return results, sum(reverted.values())


def test_convert_works_after_transformers_own_tensor_parallel_loading(tmp_path):
    models.tiny("qwen3").save_pretrained(tmp_path)
    for results, calls_after_revert in run_ranks(2, _loaded_with_a_plan, tmp_path):
        for recipe, (calls, errors) in zip((EXACT, CURRENT), results, strict=True):
            assert calls == 14
            assert_error_fits(recipe, errors)
        assert calls_after_revert == 0
