import contextlib
import io

import models
import pytest
import seeds
import torch
import torch.distributed.checkpoint as dcp
from models import CURRENT, DELAYED
from oracle import relative_error
from ranks import run_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from transformers.modeling_outputs import CausalLMOutput

import transformer_fp8 as te

recipes = pytest.mark.parametrize("recipe", [CURRENT, DELAYED], ids=repr)
WRAPPERS = ["ddp", "fsdp1", "fsdp1-flat", "fsdp2"]


class Stack(nn.Module):
    """Our own layers, in the shape that the helpers expect of a causal model."""

    def __init__(self, recipe):
        super().__init__()
        layers = (
            te.TransformerLayer(
                32, 64, 4, None, 1e-5, 0, 0, attn_input_format="bshd", recipe=recipe
            )
            for _ in range(2)
        )
        self.model = nn.ModuleDict(
            {"embed": nn.Embedding(models.VOCABULARY, 32), "layers": nn.Sequential(*layers)}
        )

    def forward(self, input, **_):
        loss = self.model.layers(self.model.embed(input)).float().square().mean()
        return CausalLMOutput(loss)


def build(kind, recipe):
    seeds.restart()
    return (
        Stack(recipe)
        if kind == "layers"
        else te.convert(models.tiny(), recipe, fuse=kind == "fused")
    )


def whole(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def _against_one_process(rank, recipe, kind):
    """Both ranks' batches as microbatches of an unwrapped model see the same amax as a
    reduction."""
    expected = build(kind, recipe)
    optimizer = sgd(expected)
    for step in range(3):
        for other in range(2):
            models.loss_of(expected, 100 * step + other).backward()
        for parameter in expected.parameters():
            parameter.grad /= 2
        optimizer.step()
        optimizer.zero_grad()
    errors = []
    for how in WRAPPERS:
        model = models.spread(build(kind, recipe), how)
        if how == "fsdp1":
            apply_activation_checkpointing(
                model, check_fn=lambda m: type(m).__name__.endswith("Layer")
            )
        models.train(model, sgd(model), range(3))
        state = whole(model)
        errors.append(
            max(float((state[k] - v).abs().max()) for k, v in expected.state_dict().items())
        )
    return errors


@recipes
@pytest.mark.parametrize("kind", ["converted", "fused", "layers"])
def test_every_wrapper_gives_the_weights_of_one_process(recipe, kind):
    assert run_ranks(2, _against_one_process, recipe, kind) == [[0] * len(WRAPPERS)] * 2


def _hybrid(rank, recipe):
    results = []
    for how in ("ddp", "fsdp1", "fsdp2"):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        model = models.spread(build("fused", recipe), how, mesh=mesh)
        losses = models.train(model, sgd(model), range(3))
        results.append(
            (torch.tensor(losses), models.scaling_of(model) if recipe.delayed() else torch.ones(1))
        )
    return results


@recipes
def test_hybrid_sharding_on_a_two_by_two_mesh(recipe):
    ranks = run_ranks(4, _hybrid, recipe)
    for results in ranks:
        for (losses, scaling), (_, first_ranks) in zip(results, ranks[0], strict=True):
            assert relative_error(losses, results[0][0]) < 1e-3
            assert torch.equal(scaling, first_ranks)


def _mixed_precision_with_accumulation(rank, recipe, how):
    results = []
    for converted in (True, False):
        model = models.spread(
            build("fused", recipe) if converted else models.tiny(), how, torch.bfloat16
        )
        optimizer, before = sgd(model), {k: v.clone() for k, v in whole(model).items()}
        for step in range(2):
            for microbatch in range(3):
                last = microbatch == 2
                if how == "fsdp2":
                    model.set_requires_gradient_sync(last)
                with contextlib.nullcontext() if last or how == "fsdp2" else model.no_sync():
                    models.loss_of(model, 10 * step + 3 * rank + microbatch).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(
            torch.cat([(value - before[name]).flatten() for name, value in whole(model).items()])
        )
        if converted and recipe.delayed():
            assert models.scaling_of(model)[:, 3].max() == 2
    return relative_error(*results)


@recipes
@pytest.mark.parametrize("how", ["ddp", "fsdp1", "fsdp2"])
def test_bf16_policies_and_no_sync_accumulation(recipe, how):
    assert all(
        0 < error < 0.1 for error in run_ranks(2, _mixed_precision_with_accumulation, recipe, how)
    )


def _late_and_meta(rank, recipe):
    def losses(model):
        return models.train(model, sgd(model), range(3))

    expected = losses(models.spread(build("fused", recipe), "fsdp2"))
    late = models.tiny()
    fsdp.fully_shard(late.model.layers[0].self_attn.o_proj, mesh=init_device_mesh("cpu", (2,)))
    te.convert(models.spread(late, "fsdp2"), recipe, fuse=True)
    assert losses(late) == expected
    assert isinstance(te.revert(late).model.layers[0], fsdp.FSDPModule)
    assert not any(isinstance(module, te.Linear) for module in late.modules())
    assert models.loss_of(late).isfinite()

    source = models.spread(build("layers", recipe), "fsdp2")
    with torch.device("meta"):
        empty = build("layers", recipe)
    models.spread(empty, "fsdp2").to_empty(device="cpu").load_state_dict(dict(source.state_dict()))
    assert losses(empty) == losses(source)
    with torch.device("meta"):
        empty = build("layers", recipe)
    return all(torch.tensor(losses(models.spread(empty, "fsdp1"))).isfinite().tolist())


@recipes
def test_converting_after_sharding_and_starting_on_the_meta_device(recipe):
    assert run_ranks(2, _late_and_meta, recipe) == [True, True]


def _segment(rank, how, folder, first, last, save):
    model = models.spread(te.convert(models.tiny(seed=first), DELAYED), how)
    optimizer = torch.optim.AdamW(model.parameters())

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "fp8": te.ScalingState(model)}

    if first > 0:
        dcp.load(loaded := state(), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    losses = models.train(model, optimizer, range(first, last))
    if save:
        dcp.save(state(), checkpoint_id=folder)
    return losses, [*whole(model).values(), models.scaling_of(model)]


@pytest.mark.parametrize("how", ["fsdp1", "fsdp2"])
def test_ten_steps_a_restart_and_ten_more_equal_twenty(tmp_path, how):
    straight = run_ranks(2, _segment, how, tmp_path, 0, 20, False)
    first = run_ranks(2, _segment, how, tmp_path, 0, 10, True)
    second = run_ranks(2, _segment, how, tmp_path, 10, 20, False)
    for rank in range(2):
        assert first[rank][0] + second[rank][0] == straight[rank][0]
        assert all(map(torch.equal, second[rank][1], straight[rank][1]))
    ((_, resharded),) = run_ranks(1, _segment, how, tmp_path, 10, 10, False)
    assert all(map(torch.equal, resharded, first[0][1]))


def _into_a_plain_model(rank, how):
    model, plain = models.spread(build("converted", DELAYED), how), build("converted", DELAYED)
    models.train(model, sgd(model), range(2))
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    plain.load_state_dict(state)
    return torch.equal(models.scaling_of(plain), models.scaling_of(model))


@pytest.mark.parametrize("how", ["ddp", "fsdp1"])
def test_a_wrapped_models_scales_reach_a_plain_one(how):
    assert run_ranks(2, _into_a_plain_model, how) == [True, True]


def _accelerates_loader(rank):
    import accelerate
    from accelerate.utils.fsdp_utils import fsdp2_load_full_state_dict

    stock, model = models.tiny(seed=5), models.spread(build("converted", DELAYED), "fsdp2")
    fsdp2_load_full_state_dict(accelerate.Accelerator(cpu=True), model, stock.state_dict())
    return models.loss_of(model).item(), models.loss_of(te.convert(stock, DELAYED)).item()


def test_accelerates_fsdp2_loader_takes_a_stock_checkpoint():
    assert all(ours == expected for ours, expected in run_ranks(2, _accelerates_loader))


def _grad_scaler(rank, recipe, fused, poison):
    model = nn.parallel.DistributedDataParallel(
        te.convert(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), recipe)
    )
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters(), fused=fused),
        torch.amp.GradScaler("cpu", 16),
    )
    moved = []
    for step in range(3):
        before = model.module[0].weight.clone()
        with torch.autocast("cpu", torch.float16):
            output = model(torch.randn(8, 16))
        if (rank, step) == (1, 1):
            output.register_hook(
                lambda grad: grad.index_put((torch.tensor(0),) * 2, grad.new_tensor(poison))
            )
        scaler.scale(output.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(not torch.equal(model.module[0].weight, before))
    assert all(
        t.isfinite().all()
        for t in (*model.parameters(), *te.ScalingState(model).state_dict().values())
    )
    return moved


@recipes
@pytest.mark.parametrize(
    ("fused", "poison"),
    [(False, torch.nan), (True, torch.inf)],
)
def test_one_ranks_bad_gradient_makes_every_rank_skip_the_step(recipe, fused, poison):
    assert run_ranks(2, _grad_scaler, recipe, fused, poison) == [[True, False, True]] * 2
