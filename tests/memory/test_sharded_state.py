"""The optimizer and the fused loss under DDP, FSDP, tensor parallelism and DCP."""

import math
import warnings

import models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import transformer_fp8 as te
from transformer_fp8.optim import AdamW

BF16 = torch.bfloat16


def whole(value):
    """Of FSDP1's ShardedTensor, this rank's part."""
    if hasattr(value, "local_shards"):
        return torch.cat([shard.tensor for shard in value.local_shards()])
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def everything(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    found = {name: whole(value).clone() for name, value in weights.items()}
    for name, state in moments["state"].items():
        found |= {f"{name}/{key}": whole(value).clone() for key, value in state.items()}
    return found


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def checkpoint(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "fp8": te.ScalingState(model)}


def restore(model, optimizer, folder):
    dcp.load(state := checkpoint(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def job(how, name="llama", gather=False, **options):
    # Neither two nor four ranks divide the vocabulary, and the MLP's rows end inside a block.
    model = models.tiny(name, vocab_size=67, intermediate_size=48, tie_word_embeddings=True).to(
        BF16
    )
    te.convert(model, models.DELAYED, fused_loss=True, fp8_all_gather=gather)
    model = models.spread(model, how)
    return model, AdamW(model.parameters(), 1e-2, **options)


def restarted(rank, folder, how, name, gather, options):
    straight = job(how, name, gather, **options)
    start = {key: whole(value).clone() for key, value in get_model_state_dict(straight[0]).items()}
    models.train(*straight, range(10))
    dcp.save(checkpoint(*straight), checkpoint_id=folder)
    at_ten = everything(*straight)
    assert not [key for key, value in start.items() if torch.equal(value, at_ten[key])]
    losses = models.train(*straight, range(10, 20))
    again = job(how, name, gather, **options)
    restore(*again, folder)
    assert models.train(*again, range(10, 20)) == losses
    assert_same(everything(*again), everything(*straight))
    return at_ten


def reopened(rank, folder, name):
    restore(*(opened := job("fsdp2", name)), folder)
    found = everything(*opened)
    assert all(loss < 5 for loss in models.train(*opened, [10]))
    return found


def quietly(rank, function, *arguments):
    warnings.filterwarnings("ignore", "transformer_fp8: an expert gets fewer")
    return function(rank, *arguments)


def test_fsdp2_restarts_exactly_and_loads_on_one_and_on_four_ranks(tmp_path):
    saved, _ = run_ranks(2, quietly, restarted, tmp_path, "fsdp2", "mixtral", False, {})
    assert saved["model.layers.0.mlp.experts.down_proj/exp_avg_scales"].shape == (4, 32, 2)
    for size in (1, 4):
        assert_same(run_ranks(size, quietly, reopened, tmp_path, "mixtral")[-1], saved)


@pytest.mark.parametrize(("how", "options"), [("fsdp1", {"remainders": True}), ("fsdp1-flat", {})])
def test_fsdp1_restarts_exactly(how, options, tmp_path):
    saved, _ = run_ranks(2, restarted, tmp_path, how, "llama", False, options)
    assert saved["model.layers.0.mlp.up_proj.weight/exp_avg"].shape == (24, 32)


def through_a_full_state_dict(rank):
    def build(kind, **options):
        model = models.spread(te.convert(models.tiny(num_hidden_layers=1).to(BF16)), "fsdp2")
        return model, kind(model.parameters(), **options)

    def transfer(old, new):
        options = StateDictOptions(full_state_dict=True)
        set_optimizer_state_dict(
            *new, get_optimizer_state_dict(*old, options=options), options=options
        )

    stock, ours = build(torch.optim.AdamW), build(AdamW, remainders=True)
    models.train(*stock, range(2))
    with pytest.raises(ValueError, match="another form"):
        transfer(stock, ours)
    ours[1].load_state_dict(stock[1].state_dict())
    models.train(*ours, [2])
    transfer(ours, again := build(AdamW, remainders=True))
    assert_same(*({k: v for k, v in everything(*x).items() if "/" in k} for x in (ours, again)))
    assert everything(*again)["lm_head.weight/step"] == 3


def test_a_full_state_dict_loads_in_its_own_form_and_no_other():
    run_ranks(2, through_a_full_state_dict)


def inside_backward(rank):
    early, late = (job("fsdp2", gather=True, step_in_backward=flag) for flag in (True, False))
    assert models.train(*early, range(3)) == models.train(*late, range(3))
    assert_same(everything(*early), everything(*late))
    models.loss_of(early[0]).backward()
    with pytest.raises(RuntimeError, match="clipping"):
        nn.utils.clip_grad_norm_(early[0].parameters(), 1.0)
    with pytest.raises(NotImplementedError, match="FSDP1"):
        job("fsdp1", step_in_backward=True)

    models.train(*(replicated := job("ddp")), range(3))
    model, _optimizer = job("ddp", step_in_backward=True)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        models.loss_of(model).backward()
    return everything(*replicated)


def test_stepping_inside_backward_under_fsdp2_and_equal_replicas_under_ddp():
    assert_same(*run_ranks(2, inside_backward))


def placed(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = {
        "rows": ((7, 40), [Replicate(), Shard(0)]),
        "both": ((6, 128), [Shard(0), Shard(1)]),
        "experts": ((3, 4, 64), [Shard(0), Shard(2)]),
        "vector": ((5,), [Shard(0), Shard(0)]),
        "cut blocks": ((4, 80), [Replicate(), Shard(1)]),
    }
    starts = {name: torch.randn(2, *shape).to(BF16) for name, (shape, _) in layouts.items()}

    def build(spread):
        model = nn.ParameterDict(
            {k: nn.Parameter(spread(k, v[0].clone())) for k, v in starts.items()}
        )
        return model, AdamW(model.parameters(), 1e-2)

    def train(model, optimizer, spread):
        for name, weight in model.items():
            weight.grad = spread(name, starts[name][1])
        if hasattr(grad := model["rows"].grad, "placements"):  # as under sequence parallelism
            halves = grad.to_local() / 2
            model["rows"].grad = type(grad).from_local(
                halves, mesh, [Partial(), Shard(0)], shape=grad.shape, stride=grad.stride()
            )
        optimizer.step()
        optimizer.zero_grad()

    def on_mesh(name, value):
        return distribute_tensor(value, mesh, layouts[name][1])

    sharded, alone, again = build(on_mesh), build(lambda _, value: value), build(on_mesh)
    for _ in range(2):
        train(*sharded, on_mesh)
        train(*alone, lambda _, value: value)
    ours, theirs = everything(*sharded), everything(*alone)
    assert ours["cut blocks/exp_avg"].dtype == BF16
    assert_same(*({k: v for k, v in each.items() if "cut" not in k} for each in (ours, theirs)))

    dcp.save(checkpoint(*sharded), checkpoint_id=folder)
    restore(*again, folder)
    for each in (sharded, again):
        train(*each, on_mesh)
    assert_same(everything(*again), everything(*sharded))


def test_any_mesh_gives_the_bits_of_one_process(tmp_path):
    run_ranks(4, placed, tmp_path)


def split_layers(rank, folder):
    def build():
        torch.manual_seed(0)
        options = {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "params_dtype": BF16}
        model = te.LayerNormMLP(32, 96, activation="swiglu", recipe=models.CURRENT, **options)
        return model, AdamW(model.parameters(), 1e-2)

    def train(model, optimizer):
        model(torch.linspace(-1, 1, 128).view(4, 32).to(BF16)).float().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    straight, again = build(), build()
    train(*straight)
    dcp.save(checkpoint(*straight), checkpoint_id=folder)
    restore(*again, folder)
    train(*straight)
    train(*again)
    assert_same(everything(*again), found := everything(*straight))
    assert straight[1].state[straight[0].fc2_weight]["exp_avg_codes"].shape == (32, 48)
    assert found["fc2_weight/exp_avg"].shape == (32, 96)
    return found


def test_tensor_parallel_layers_restart_exactly(tmp_path):
    assert_same(*run_ranks(2, split_layers, tmp_path))


def head_in_its_own_unit(rank):
    def gradients(fused_loss, how):
        recipe = te.Float8CurrentScaling(override_linear_precision=(False, True, True))
        model = te.convert(models.tiny(), recipe, fused_loss=fused_loss)
        if how == "fsdp2":
            fsdp.fully_shard([model.model.norm, model.lm_head], mesh=init_device_mesh("cpu", (2,)))
        else:
            model.lm_head = fsdp.FullyShardedDataParallel(
                model.lm_head, device_id=torch.device("cpu"), use_orig_params=True
            )
        model = (
            models.spread(model, how)
            if how == "fsdp2"
            else fsdp.FullyShardedDataParallel(
                model, device_id=torch.device("cpu"), use_orig_params=True
            )
        )
        output = model(batch := models.tokens(rank), labels=batch, use_cache=False)
        if fused_loss:
            with pytest.raises(RuntimeError, match="FSDP has freed"):
                output.logits.sum()
        output.loss.backward()
        return [whole(p.grad) for p in model.parameters() if p.grad is not None]

    for how in ("fsdp2", "fsdp1"):
        torch.testing.assert_close(gradients(True, how), gradients(False, how))


def test_the_loss_is_taken_while_the_heads_unit_is_gathered():
    run_ranks(2, head_in_its_own_unit)


def rounding_its_output(rank):
    model = te.convert(models.tiny(num_hidden_layers=1), fused_loss=True)
    policy = fsdp.MixedPrecisionPolicy(output_dtype=torch.float16)
    fsdp.fully_shard(model.lm_head, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    batch = models.tokens(0, (1400, 13))
    return models.spread(model, "fsdp2")(
        batch, labels=batch, num_items_in_batch=1400 * 12
    ).loss.item()


def test_a_sum_over_many_tokens_is_divided_before_fsdp_rounds_it():
    assert run_ranks(1, rounding_its_output) == [pytest.approx(math.log(models.VOCABULARY), 0.01)]
