"""Checkpoints of compressed-tensors' own making, and FP8 layers that transformers has loaded."""

import copy
import json
import pickle

import checkpoints
import models
import peft
import pytest
import torch
import transformers
from checkpoints import FP8, RAGGED, logits, publish
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.quantizers import AutoHfQuantizer

import transformer_fp8 as te

DOWN = "model.layers.0.mlp.down_proj"
PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"]
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with torch.device("cpu"):
        yield


def calibrated(preset, ignore=("lm_head", "re:.*o_proj"), **fields):
    """What llm-compressor's observers do: a scale from each block's range."""
    # The library widens MX weights to BF16, whatever the model's dtype.
    model = models.tiny(**SIZES).to(torch.bfloat16 if preset == "MXFP8" else torch.float32)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=list(ignore), **fields
    )
    quantization.apply_quantization_config(model, config)
    weights = scheme.weights
    for module in model.modules():
        for name, scale in module.named_parameters(recurse=False):
            if name == "weight_scale":
                grid = scale.shape if scale.dim() == 2 else (1, 1)
                largest = torch.nn.functional.adaptive_max_pool2d(module.weight.abs()[None], grid)
                scale.data = calculate_qparams(-largest[0], largest[0], weights)[0].view_as(scale)
            elif name.endswith("_scale"):
                scale.data.fill_(8 / 448)
        if hasattr(module, "quantization_status"):
            module.quantization_status = quantization.QuantizationStatus.FROZEN
    return model


def save_compressed(model, folder):
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with torch.device("cpu"):
        return {
            preset: save_compressed(calibrated(preset), tmp_path_factory.mktemp(preset))
            for preset in PRESETS
        }


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_like_opened(model, folder):
    """So that nothing of the other library is left, and nothing is applied twice."""
    opened = te.from_pretrained(folder, dtype=model.dtype)
    torch.testing.assert_close(model.state_dict(), opened.state_dict(), rtol=0, atol=0)
    assert te.summary(model) == te.summary(opened)
    assert torch.equal(logits(model), logits(opened))
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(opened))
    assert not hasattr(model.config, "quantization_config")
    assert not hasattr(model, "hf_quantizer")


@pytest.mark.parametrize("preset", PRESETS)
def test_its_checkpoints_open_and_agree_with_it(preset, folders):
    model, theirs = te.from_pretrained(folders[preset]), load(folders[preset])
    state = model.state_dict()
    in_fp8 = {key: t for key, t in checkpoints.read(folders[preset]).items() if t.dtype == FP8}
    assert len(in_fp8) == 6
    assert all(torch.equal(state[key], t.view(torch.int8)) for key, t in in_fp8.items())
    # Both round the inputs of three products in a row, each by about 2.7%, and not alike.
    assert (logits(model) - logits(theirs)).norm() < 0.066 * logits(theirs).norm()
    for name, weight in model.named_parameters():
        assert torch.equal(weight, theirs.get_parameter(name))


def test_its_checkpoints_train_an_adapter(folders):
    base = te.from_pretrained(folders["FP8_DYNAMIC"])
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], 1e-2)
    losses = models.train(tuned, optimizer, [0] * 4)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("state", ["loaded", "called", "cast"])
def test_its_layers_are_adopted(preset, state, folders):
    model = load(folders[preset])
    if state == "called":
        logits(model)
    if state == "cast":
        torch.nn.Module.float(model)
    assert_like_opened(te.freeze(model), folders[preset])


def test_calibrated_layers_get_the_bytes_that_it_would_give_them(folders):
    assert_like_opened(te.freeze(calibrated("FP8_BLOCK")), folders["FP8_BLOCK"])


def test_its_rounding_of_the_cache_is_taken_away(tmp_path):
    cache = quantization.QuantizationArgs(num_bits=8, type="float", strategy="tensor")
    folder = save_compressed(calibrated("FP8", kv_cache_scheme=cache), tmp_path)
    assert "model.layers.0.self_attn.k_scale" in checkpoints.read(folder)
    assert_like_opened(te.convert(load(folder)), folder)


def test_a_widened_weight_that_has_changed_is_refused(folders):
    model = load(folders["FP8_DYNAMIC"])
    logits(model)
    model.get_submodule(DOWN).weight.data.mul_(1.01)
    before = logits(model)
    with pytest.raises(ValueError, match=f"{DOWN} cannot be adopted: its weight has changed"):
        te.freeze(model)
    assert torch.equal(logits(model), before)


def test_layers_with_no_scales_yet_or_with_integers_are_refused():
    model = calibrated("FP8")
    layer = model.get_submodule(DOWN)
    layer.quantization_status = quantization.QuantizationStatus.INITIALIZED
    with pytest.raises(ValueError, match=f"{DOWN} cannot be adopted: .*'initialized'"):
        te.convert(model)
    layer.quantization_scheme = quantization.preset_name_to_scheme("W8A8", ["Linear"])
    with pytest.raises(ValueError, match=f"{DOWN} cannot be adopted: .*type' is 'int'"):
        te.convert(model)


def as_on_a_gpu(monkeypatch, folder, **options):
    """transformers keeps FP8 layers only where it sees a card that can multiply them."""
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    kind = type(AutoHfQuantizer.from_config(scheme))

    def validate_environment(self, *_, **__):
        self.use_fp8_kernel = True

    monkeypatch.setattr(kind, "validate_environment", validate_environment)
    return load(folder, **options)


@pytest.mark.parametrize("form", ["tiles", "tensor"])
@pytest.mark.parametrize("call", [te.freeze, te.convert])
def test_transformers_own_layers_are_adopted(form, call, tmp_path, monkeypatch):
    publish(models.tiny(**RAGGED, attention_bias=True), tmp_path, form, keys=r"[^o]_proj\.weight$")
    scheme = checkpoints.FORMS[form].config | {"modules_to_not_convert": ["lm_head", "o_proj"]}
    checkpoints.configure(tmp_path, quantization_config=scheme)
    model = as_on_a_gpu(monkeypatch, tmp_path)
    layer = model.get_submodule(DOWN)
    assert type(layer).__name__ == "FP8Linear"
    address = layer.weight.data_ptr()
    assert_like_opened(call(call(model)), tmp_path)
    # Bytes at an odd place in their file are moved, once.
    assert (layer.state_dict()["weight"].data_ptr() == address) == (address % 16 == 0)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(te.revert(model)))


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC"])
def test_transformers_layers_for_compressed_tensors_are_adopted(preset, folders, monkeypatch):
    model = as_on_a_gpu(monkeypatch, folders[preset])
    assert type(model.get_submodule(DOWN)).__name__ == "CompressedTensorsFP8Linear"
    ours, opened = te.freeze(model), te.from_pretrained(folders[preset])
    for mine, other in zip(ours.parameters(), opened.parameters(), strict=True):
        assert torch.equal(mine, other)


def test_options_of_convert_meet_adopted_layers(tmp_path, monkeypatch):
    reference = publish(models.tiny(), tmp_path)
    model = as_on_a_gpu(monkeypatch, tmp_path, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"q_proj\.weight' was published with scales of shape"):
        te.convert(model, te.MXFP8BlockScaling())
    with pytest.raises(ValueError, match="fp8_all_gather"):
        te.convert(model, fp8_all_gather=True)
    with pytest.raises(ValueError, match="LlamaModel is part of a model"):
        te.freeze(model.model)
    assert type(model.get_submodule(DOWN)).__name__ == "FP8Linear"
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"]))
    assert torch.equal(logits(te.freeze(tuned)), logits(te.from_pretrained(tmp_path)))

    te.convert(model, skip="down_proj")
    assert type(model.get_submodule(DOWN)) is torch.nn.Linear
    assert torch.equal(model.get_submodule(DOWN).weight, reference.get_submodule(DOWN).weight)
