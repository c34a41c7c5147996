"""`break_ties`: a small update must not round as a large one."""

import copy

import mixtures
import models
import oracle
import pytest
import torch
from torch import nn

import transformer_fp8 as te

ROW = te.Float8RowwiseScaling()


def from_bf16(model):
    return model.bfloat16().float()


def test_an_update_moves_the_rounded_weights_as_far_as_the_weights_on_average(each_device):
    layer = te.convert(from_bf16(nn.Linear(1024, 1024, bias=False)), ROW)
    update = 1e-6 * torch.randn(1024, 1024).sign()

    def gain():
        before, after = (
            oracle.through_fp8(weight, oracle.E4M3, 2.0**13)
            for weight in (layer.weight, layer.weight + update)
        )
        return float(((after - before) * update).sum() / update.square().sum())

    assert gain() > 20
    te.break_ties(layer)
    # Some 1,500 weights cross a midpoint, so the count varies by a few percent.
    assert gain() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: models.tiny("gpt2"), {"recipe": models.FINE[1]}),
        (models.tiny, {"recipe": models.FINE[2]}),
        (models.tiny, {"recipe": te.Float8CurrentScaling(use_power_2_scales=True)}),
        (mixtures.tiny, {}),
    ],
)
def test_no_value_changes_in_fp8_or_in_bf16_and_every_rank_draws_alike(build, options):
    before = te.convert(from_bf16(build()), **options)
    random_state = torch.get_rng_state()
    model, twin = (te.break_ties(copy.deepcopy(before)) for _ in range(2))
    assert torch.equal(random_state, torch.get_rng_state())
    assert torch.equal(model(models.tokens()).logits, before(models.tokens()).logits)
    moved = set()
    for name, old in before.named_parameters():
        new = model.get_parameter(name)
        assert torch.equal(new.bfloat16(), old.bfloat16())
        assert torch.equal(new, twin.get_parameter(name))
        moved |= set() if torch.equal(new, old) else {name.rpartition(".")[0]}
    in_fp8 = {layer.name for layer in te.summary(model).layers if layer.fp8}
    assert moved == {name for name in in_fp8 if options or name.endswith("experts")}


def test_weights_that_do_not_train_in_fp32_are_left_alone():
    for change in (te.freeze, nn.Module.bfloat16, lambda model: model.requires_grad_(False)):
        model = change(te.convert(from_bf16(models.tiny()), ROW))
        before = [weight.clone() for weight in model.parameters()]
        assert all(map(torch.equal, before, (w.clone() for w in te.break_ties(model).parameters())))
    normed = nn.utils.parametrizations.weight_norm(te.Linear(8, 8, recipe=ROW))
    with pytest.warns(RuntimeWarning, match="parametrized"):
        te.break_ties(normed)
    with pytest.raises(ValueError, match="convert it first"):
        te.break_ties(models.tiny())
