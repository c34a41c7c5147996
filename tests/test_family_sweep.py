"""A sample of tools/family_sweep.py, and faults that it must find."""

import json

import family_sweep
import pytest
from family_sweep import Outcome, sweep
from safetensors.torch import load_file, save_file

import transformer_fp8 as te

UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("laguna", family_sweep.STAGES),  # its keys on disk are not those in memory
        ("seq2seq:t5", ["freeze", "fp8-tensor"]),  # ties, and layers that a GPU reader keeps wide
        ("moshi", ["fusion"]),  # its projections take a second argument
        ("rwkv", ["freeze"]),  # it rescales its own weights
        ("hunyuan_v1_moe", ["convert"]),  # its router lies inside a gate
    ],
)
def test_a_sample_is_right(name, stages):
    outcome, detail = sweep(name, stages)
    assert outcome is Outcome.RIGHT, detail
    assert "/0" not in detail
    assert "hold 0" not in detail


def _after(monkeypatch, name, spoil):
    """`spoil` gets the arguments of a public function, once that has run."""
    function = getattr(te, name)

    def spoilt(*args, **kwargs):
        result = function(*args, **kwargs)
        spoil(*args)
        return result

    monkeypatch.setattr(te, name, spoilt)


def _overshoot(model, *_):
    model.get_submodule(UP).weight.register_hook(lambda grad: 1.3 * grad)


def _stop_training(model, *_):
    model.get_submodule(UP).weight.requires_grad_(False)


def _spoil_a_scale(_, folder, *__):
    tensors = load_file(folder / "model.safetensors")
    tensors[f"{UP}.weight_scale_inv"] *= 1.1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _hide_from_a_gpu(_, folder, *__):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["modules_to_not_convert"].append(UP)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("function", "spoil", "stage"),
    [
        ("convert", _overshoot, "training"),
        ("convert", _stop_training, "training"),
        ("export", _spoil_a_scale, "fp8-tensor"),
        ("export", _hide_from_a_gpu, "fp8-tensor"),
    ],
)
def test_a_planted_fault_is_found_and_named(function, spoil, stage, monkeypatch, capsys):
    _after(monkeypatch, function, spoil)
    assert family_sweep.main(["llama", "--stages", stage]) == 1
    line, counts = capsys.readouterr().out.splitlines()
    assert f"{stage}] " in line
    assert UP in line.rpartition(f"{stage}] ")[2]
    assert counts.endswith("0 right, 0 refused, 0 does not build small in stock, 1 wrong")


def test_only_our_own_error_that_names_a_layer_is_a_refusal(monkeypatch):
    export = te.export

    def with_a_nan(model, *args, **kwargs):
        model.get_submodule(UP).weight.data[0, 0] = float("nan")
        export(model, *args, **kwargs)

    def elsewhere(*_, **__):
        raise ValueError(f"{UP} is at fault")

    for function, expected in [
        (with_a_nan, Outcome.REFUSED),
        (elsewhere, Outcome.WRONG),
        (lambda model, folder, *_, **__: export(model, folder, format="gguf"), Outcome.WRONG),
    ]:
        monkeypatch.setattr(te, "export", function)
        assert sweep("llama", ["compressed-row"]).outcome is expected
