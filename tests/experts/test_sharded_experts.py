"""Experts under FSDP, DDP and transformers' expert parallelism."""

import copy
import tempfile

import mixtures
import models
import torch
import transformers
from mixtures import experts_of
from oracle import relative_error
from ranks import run_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import transformer_fp8 as te

EXACT = te.Float8CurrentScaling(override_linear_precision=(True, True, True))


def whole(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def steered(model, rank):
    """The rank's tokens all go to one expert of its own. The last two get none on any rank."""
    experts_of(model).register_forward_pre_hook(
        lambda _, x: (x[0], torch.full_like(x[1], rank), x[2])
    )
    return model


def _different_experts(rank):
    def build(**options):
        return te.convert(mixtures.tiny(), models.DELAYED, **options)

    expected = build()
    for other in range(2):
        twin = steered(build(), other)
        models.loss_of(twin, other).backward()
        for own, trained in zip(expected.parameters(), twin.parameters(), strict=True):
            own.data -= 0.05 * trained.grad
    before, errors = build().state_dict(), []
    for how in ("ddp", "fsdp1", "fsdp2"):
        model = models.spread(steered(build(fp8_all_gather=how == "fsdp2"), rank), how)
        models.train(model, torch.optim.SGD(model.parameters(), lr=0.1), range(1))
        state = whole(model)
        for key, value in expected.state_dict().items():
            if "experts" in key:
                assert torch.equal(state[key][2:], before[key][2:])
                errors.append(relative_error(state[key] - before[key], value - before[key]))
    return errors


def test_ranks_that_use_different_experts_train_as_one_process():
    errors = run_ranks(2, _different_experts)[0]
    # The last two share the dense weights' scales among the ranks, and so round in another way.
    assert max(errors[:4]) < 1e-3
    assert max(errors) < 0.15


def _frozen(rank, folder):
    for name, recipe in (("mixtral", te.Float8BlockScaling()), ("gpt_oss", None)):
        frozen = te.freeze(mixtures.tiny(name, **mixtures.EVEN, num_local_experts=3), recipe)
        model = models.spread(copy.deepcopy(frozen), "fsdp2")
        assert experts_of(model).down_proj.to_local().codes.dtype == torch.int8
        losses = [models.loss_of(each) for each in (model, frozen)]
        assert torch.equal(*losses)
        losses[0].backward()
        assert all(map(torch.equal, whole(model).values(), frozen.state_dict().values()))
        if name == "mixtral":
            te.export(model, folder)
            opened = experts_of(te.from_pretrained(folder))
            assert torch.equal(opened.down_proj, experts_of(frozen).down_proj)


def test_frozen_experts_are_sharded_and_gathered_as_bytes(tmp_path):
    run_ranks(2, _frozen, tmp_path)


def _expert_parallel(rank):
    def loaded():
        with tempfile.TemporaryDirectory() as folder:
            stock.config.save_pretrained(folder)
            torch.save(stock.state_dict(), f"{folder}/pytorch_model.bin")
            fields = transformers.DistributedConfig.__dataclass_fields__
            option = {"ep_size": 2} if "ep_size" in fields else {"enable_expert_parallel": True}
            plan = transformers.DistributedConfig(tp_size=2, **option)
            return type(stock).from_pretrained(folder, distributed_config=plan).train()

    def results(model):
        loss = models.loss_of(model)
        loss.backward()
        with torch.no_grad():  # which takes another way, with ids of the other rank
            logits = model(models.tokens()).logits
        return loss.detach(), logits, experts_of(model).down_proj.grad.to_local()

    stock = mixtures.tiny("qwen3_moe")
    expected = results(loaded())
    only_experts = {"skip": "self_attn"}
    return [
        list(map(relative_error, results(te.convert(loaded(), recipe, **only_experts)), expected))
        for recipe in (EXACT, models.DELAYED)
    ]


def test_expert_parallelism_matches_stock():
    for exact, rounded in run_ranks(2, _expert_parallel):
        assert max(exact) < 1e-5
        assert 0.01 < rounded[2] < 0.1
