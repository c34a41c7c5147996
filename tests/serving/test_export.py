import copy
import json

import models
import peft
import pytest
import safetensors.torch
import torch
from oracle import E4M3, TILE, relative_error, through_blocks, through_fp8
from ranks import python, run_ranks

import transformer_fp8 as te

BLOCKS = te.Float8BlockScaling()
EVEN = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
RAGGED = EVEN | {"intermediate_size": 192, "tie_word_embeddings": True}
UP = "model.layers.0.mlp.up_proj"
STOCK_READER = """
import sys
sys.modules["transformer_fp8"] = None
import torch, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
for folder in sys.argv[1:]:
    model, info = load(folder, output_loading_info=True)
    assert not any(info.values()), info
    result = model(torch.arange(3, 27).view(2, 12)).logits.detach(), model.state_dict()
    torch.save(result, folder + ".pt")
"""


def read(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}


def as_bytes(state):
    return {key: value.flatten().view(torch.uint8).tolist() for key, value in state.items()}


def export_sharded(rank, how, folder, gather=False):
    model = models.spread(te.convert(models.tiny(**RAGGED), fp8_all_gather=gather), how)
    models.loss_of(model).backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        te.export(model, folder)
    assert (folder / "config.json").exists()
    with pytest.raises(RuntimeError if rank else FileExistsError, match=r"rank 0|already holds"):
        te.export(model, folder)
    gathers = [event for event in profile.events() if event.name.startswith("gloo:all_gather")]
    return max((torch.Size(event.input_shapes[0]).numel() for event in gathers), default=0)


@pytest.mark.filterwarnings("ignore:.*Wrote")
def test_stock_transformers_loads_every_form(tmp_path):
    cases = {
        "block": (models.tiny(**EVEN), None, "block", 7),
        "ragged": (models.tiny(**RAGGED), None, "per-tensor", 7),
        "partly": (models.tiny(**RAGGED), BLOCKS, "block", 4),
        "bf16": (models.tiny("qwen2").bfloat16(), None, "per-tensor", 14),
        "experts": (models.tiny("mixtral"), None, "per-tensor", 8),
        "conv1d": (models.tiny("gpt2"), models.CURRENT, "per-tensor", 0),
    }
    for name, (model, recipe, form, count) in cases.items():
        result = te.export(model, tmp_path / name, recipe, shard_bytes=100_000)
        assert (result.form, len(result.fp8)) == (form, count)
    run_ranks(2, export_sharded, "fsdp2", tmp_path / "sharded")
    cases["sharded"] = cases["ragged"]
    process = python("-c", STOCK_READER, *(tmp_path / name for name in cases))
    assert process.returncode == 0, process.stderr

    for name, (model, _, form, count) in cases.items():
        logits, state = torch.load(tmp_path / f"{name}.pt", weights_only=True)
        config = json.loads((tmp_path / name / "config.json").read_text())["quantization_config"]
        assert config["weight_block_size"] == ([128, 128] if form == "block" else None)
        kept = config["modules_to_not_convert"]
        assert "lm_head" in kept
        for key, expected in model.state_dict().items():
            if key.endswith("_proj.weight") and key.removesuffix(".weight") not in kept:
                fp8 = (
                    through_blocks(expected, E4M3, TILE)
                    if form == "block"
                    else through_fp8(expected, E4M3)
                )
                expected = fp8.to(expected.dtype)
            torch.testing.assert_close(state[key], expected)
        if count and name != "experts":
            ours = te.convert(copy.deepcopy(model))(torch.arange(3, 27).view(2, 12)).logits
            te.testing.assert_close(ours, logits, models.CURRENT, 256, depth=5)
            assert relative_error(ours, logits) > 0


@pytest.mark.parametrize(
    ("how", "gather"),
    [("fsdp2", False), ("fsdp2", True), ("fsdp1", False), ("fsdp1-flat", False), ("ddp", False)],
)
def test_ranks_write_what_one_process_would_and_never_gather_the_whole(tmp_path, how, gather):
    model = te.convert(models.tiny(**RAGGED))
    te.export(model, tmp_path / "alone")
    largest = max(run_ranks(2, export_sharded, how, tmp_path / "ranks", gather))
    assert as_bytes(read(tmp_path / "ranks")) == as_bytes(read(tmp_path / "alone"))
    assert len({(tmp_path / name / "config.json").read_text() for name in ("ranks", "alone")}) == 1
    units = model.model.layers[0].parameters()
    most = sum(p.numel() for p in units) if "fsdp1" in how else 256 * 128
    assert (how == "ddp") == (largest == 0)
    assert 2 * largest <= most


@pytest.mark.parametrize("written", [models.CURRENT, BLOCKS], ids=repr)
@pytest.mark.parametrize("frozen_with", [models.CURRENT, BLOCKS], ids=repr)
def test_either_form_loads_into_frozen_layers_with_its_bytes(tmp_path, written, frozen_with):
    source = models.tiny(**EVEN)
    te.export(source, tmp_path / "first", written)
    state, model = read(tmp_path / "first"), te.freeze(models.tiny(seed=1, **EVEN), frozen_with)
    model.load_state_dict(state)
    assert as_bytes(model.state_dict()) == as_bytes(state)
    assert torch.equal(models.loss_of(model), models.loss_of(te.freeze(source, written)))

    # Exporting again keeps the bytes, even where one scale is spread over blocks.
    te.export(model, tmp_path / "second")
    model.load_state_dict(read(tmp_path / "second"))
    assert as_bytes(model.state_dict()) == as_bytes(state)


def test_frozen_weights_that_cannot_go_out_as_they_are_keep_their_values(tmp_path):
    model = te.freeze(models.tiny(**RAGGED), BLOCKS)
    te.export(model, tmp_path / "one")
    with pytest.warns(RuntimeWarning, match="(?s)Wrote 4 weights.*and 2 more.*multiples of 128"):
        te.export(model, tmp_path / "blocks", BLOCKS)
    expected, state = te.revert(model).state_dict()[f"{UP}.weight"], read(tmp_path / "one")
    restored = state[f"{UP}.weight"].float() * state[f"{UP}.weight_scale_inv"]
    assert relative_error(restored, expected) < 1e-4
    assert torch.equal(read(tmp_path / "blocks")[f"{UP}.weight"], expected)


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_export_leaves_nothing_and_others_files_stay(tmp_path, monkeypatch, exists):
    folder, save, calls = tmp_path / "out", safetensors.torch.save_file, []
    if exists:
        folder.mkdir()
        (folder / "tokenizer_config.json").write_text("{}")
    before = sorted(tmp_path.rglob("*"))

    def fail_later(*arguments):
        calls.append(save(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.torch, "save_file", fail_later)
    with pytest.raises(KeyboardInterrupt):
        te.export(models.tiny(), folder, shard_bytes=9000)
    assert sorted(tmp_path.rglob("*")) == before
    te.export(models.tiny(), folder, shard_bytes=9000)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"]) == set(read(folder))
    assert all(path.exists() for path in before)
    assert not list(tmp_path.rglob(".*"))


def test_bad_input_is_named(tmp_path):
    with pytest.raises(ValueError, match="MXFP8BlockScaling"):
        te.export(models.tiny(), tmp_path, te.MXFP8BlockScaling())
    with pytest.raises(ValueError, match=r"PeftModel.*merge"):
        te.export(peft.get_peft_model(models.tiny(), peft.IA3Config()), tmp_path)
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is on the meta"):
        te.export(models.tiny().to("meta"), tmp_path)
    broken = models.tiny()
    broken.get_submodule(UP).weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"up_proj\.weight holds NaN or inf"):
        te.export(broken, tmp_path)
    assert not list(tmp_path.iterdir())
