"""`skip` in `freeze` and `export`."""

import mixtures
import models
import peft
import pytest
import torch
from exports import ATTENTION, COMPRESSED, EVEN, MLP, UP, logits, read, reopened
from oracle import relative_error

import transformer_fp8 as te

STATES = {"stock": lambda model: model, "converted": te.convert, "frozen": te.freeze}


@pytest.mark.parametrize("state", STATES)
def test_freeze_leaves_the_named_layers_as_stock_ones(state):
    model = STATES[state](models.tiny())
    values = model.get_submodule(UP).weight.detach().clone()
    te.freeze(model, skip=(name for name in [MLP]))
    for layer in te.summary(model).layers[:-1]:
        assert (layer.note == "in skip") == layer.name.startswith(MLP) != ("frozen" in layer.note)
    layer = model.get_submodule(UP)
    assert (type(layer), layer.weight.requires_grad) == (torch.nn.Linear, state != "frozen")
    assert torch.equal(layer.weight, values)
    if state != "frozen":
        assert torch.equal(logits(model), logits(te.convert(models.tiny(), skip=MLP)))


@pytest.mark.parametrize(
    ("state", "format"), [("stock", "fp8"), ("converted", COMPRESSED), ("frozen", COMPRESSED)]
)
def test_export_writes_the_named_layers_and_their_stacks_wide(state, format, tmp_path):
    model = STATES[state](models.tiny(**EVEN))
    before = te.summary(model)
    account = te.export(model, tmp_path, format=format, skip=["down_proj", "k_proj"])
    assert sorted(account.fp8) == [f"{MLP}.gate_proj", UP, f"{ATTENTION}.o_proj"]
    assert account.left_out[f"{MLP}.down_proj"] == "in skip"
    saved = read(tmp_path)
    for name in (f"{MLP}.down_proj", f"{ATTENTION}.q_proj"):
        assert [key for key in saved if key.startswith(name)] == [f"{name}.weight"]
        assert torch.equal(saved[f"{name}.weight"], model.get_submodule(name).weight.clone())
    assert te.summary(model) == before
    assert relative_error(logits(reopened(tmp_path)), logits(models.tiny(**EVEN))) < 0.1


def test_a_skipped_layer_is_merged_with_its_adapter(tmp_path):
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(te.convert(models.tiny(**EVEN)), config)
    te.export(model, tmp_path, skip=f"{MLP}.down_proj")
    expected = model.merge_and_unload().get_submodule(f"{MLP}.down_proj").weight
    torch.testing.assert_close(read(tmp_path)[f"{MLP}.down_proj.weight"], expected)


def test_frozen_experts_can_be_skipped(tmp_path):
    model = te.freeze(mixtures.tiny())
    account = te.export(model, tmp_path, format=COMPRESSED, skip="experts")
    assert account.fp8
    assert not any("experts" in name for name in account.fp8)
    opened = mixtures.experts_of(reopened(tmp_path))
    assert torch.equal(opened.down_proj, mixtures.experts_of(model).down_proj.clone())


def test_a_bad_skip_is_named_before_anything_changes(tmp_path):
    model = models.tiny()
    for call in (te.freeze, te.convert, lambda m, skip: te.export(m, tmp_path / "out", skip=skip)):
        with pytest.raises(TypeError, match=r"not 0\.1"):
            call(model, skip=0.1)
        with pytest.raises(RuntimeWarning, match="'mpl' matches no linear layer"):
            call(model, skip="mpl")
    assert (te.summary(model).fp8_share, list(tmp_path.iterdir())) == (0, [])


def test_skipping_a_layer_that_has_its_own_recipe_warns():
    for call in (te.convert, te.freeze):
        model = torch.nn.Sequential(te.Linear(8, 8, recipe=models.CURRENT), te.Linear(8, 8))
        with pytest.warns(RuntimeWarning, match="0 is in skip, but was built with"):
            call(model, skip="0")
