import shutil
import threading

import backends
import models
import pytest
import safetensors.torch
import torch
import transformers
from exports import COMPRESSED, EVEN, RAGGED, UP, as_bytes, config_of, logits, read, reopened
from oracle import relative_error
from ranks import run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import transformer_fp8 as te

BLOCKS = te.Float8BlockScaling()


def small():
    return nn.Sequential(nn.Linear(32, 32))


def while_writing(monkeypatch, action):
    """Runs it once, just after an export has written its first shard."""
    save = safetensors.torch.save_file

    def save_and_act(*arguments):
        monkeypatch.undo()
        save(*arguments)
        action(arguments[1])

    monkeypatch.setattr(safetensors.torch, "save_file", save_and_act)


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
    stock = reopened(tmp_path / "first")
    assert torch.equal(model.get_submodule(UP).weight, stock.get_submodule(UP).weight)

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
    index = config_of(folder, "model.safetensors.index.json")
    assert set(index["weight_map"]) == set(read(folder))
    assert all(path.exists() for path in before)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_racing_exports_one_is_whole_and_the_other_raises(tmp_path, monkeypatch, exists):
    folder, winner = tmp_path if exists else tmp_path / "out", small()
    while_writing(monkeypatch, lambda _: te.export(winner, folder))
    with pytest.raises(FileExistsError, match="already holds a model"):
        te.export(small(), folder, shard_bytes=100)
    assert {file.name for file in folder.iterdir()} == {"config.json", "model.safetensors"}
    assert torch.equal(read(folder)["0.bias"], winner[0].bias)
    assert not list(tmp_path.rglob(".*"))


def test_exports_that_finish_together_do_not_mix_their_files(tmp_path, monkeypatch):
    together, save, written = threading.Barrier(4, timeout=60), safetensors.torch.save_file, []

    def export(model):
        try:
            te.export(model, tmp_path)
        except FileExistsError:
            return
        written.append(model)

    monkeypatch.setattr(safetensors.torch, "save_file", lambda *a: (save(*a), together.wait()))
    threads = [threading.Thread(target=export, args=[small()]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (winner,) = written
    assert torch.equal(read(tmp_path)["0.bias"], winner[0].bias)


def test_staging_is_cleared_if_its_export_died_and_not_if_it_lives(tmp_path, monkeypatch):
    def copy_and_export(_):
        # What a killed export leaves: the same files, with nobody to hold the lock.
        shutil.copytree(tmp_path / "live", tmp_path / "dead")
        te.export(small(), tmp_path / "live/second")

    while_writing(monkeypatch, copy_and_export)
    te.export(small(), tmp_path / "live/first")
    assert read(tmp_path / "live/first").keys() == read(tmp_path / "live/second").keys()
    assert list((tmp_path / "dead").glob(".partial*/*"))
    te.export(small(), tmp_path / "dead/again")
    assert [path.name for path in (tmp_path / "dead").iterdir()] == ["again"]


@pytest.mark.parametrize("fault", ["0.weight_scale_inv", "0.weight"])
def test_files_that_differ_from_the_account_are_not_published(tmp_path, monkeypatch, fault):
    def spoil(file):
        state = safetensors.torch.load(file.read_bytes())
        if fault == "0.weight":
            state[fault] = state[fault].float()
        else:
            del state[fault]
        safetensors.torch.save_file(state, file)

    while_writing(monkeypatch, spoil)
    with pytest.raises(RuntimeError, match=f"{fault} "):
        te.export(small(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_only_wrappers_are_dropped_from_keys(tmp_path):
    model = nn.ModuleDict({"module": nn.ModuleDict({"module": nn.Linear(8, 8)})})
    model.module.bias = nn.Parameter(torch.ones(8))
    keys = {*model.state_dict(), "module.module.weight_scale_inv"}
    model["module"] = checkpoint_wrapper(model["module"])
    assert te.export(nn.DataParallel(model), tmp_path).fp8 == ["module.module"]
    assert read(tmp_path).keys() == keys


def test_the_tokenizer_is_saved_and_no_file_is_replaced_unsaid(tmp_path):
    source = models.save_with_tokenizer(tmp_path / "source")
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(source), tmp_path / "out"
    folder.mkdir()
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(FileExistsError, match=r"a different tokenizer\.json"):
        te.export(models.tiny(), folder, tokenizer=tokenizer)
    (folder / "tokenizer.json").rename(folder / "generation_config.json")
    result = te.export(models.tiny(), folder, tokenizer=tokenizer)
    assert "The folder's own generation_config.json stays" in result
    assert config_of(folder, "generation_config.json") == {}
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("ABC") == [1, 2, 3]


@pytest.mark.parametrize("format", ["fp8", COMPRESSED])
def test_version_2_is_still_what_we_write(tmp_path, format):
    """The weights are E4M3 values times 4, so the expected ones can be written down."""
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1, bias=False))
    weight = torch.tensor([[1792.0, -4, 0.5], [6, 0, -1792]])
    state = {"0.weight": weight, "0.bias": torch.tensor([1.0, 2]), "1.weight": torch.ones(1, 2)}
    model.load_state_dict(state)
    te.export(te.convert(model, skip="1"), tmp_path, format=format)
    fixture = backends.ROOT / "tests/data/export-v2" / format
    assert config_of(tmp_path) == config_of(fixture)
    assert as_bytes(read(tmp_path)) == as_bytes(read(fixture))
    nn.init.zeros_(model[0].weight)
    te.freeze(model).load_state_dict(read(fixture))
    assert torch.equal(model[0].weight, weight)


def test_a_model_that_its_config_does_not_describe_is_refused(tmp_path):
    model = models.tiny()
    model.lm_head = nn.Linear(32, 7, bias=False)
    with pytest.raises(ValueError, match=r"lm_head\.weight has shape \(7, 32\).*\(64, 32\)"):
        te.export(model, tmp_path)
    model.lm_head = nn.Sequential(nn.Linear(32, 64, bias=False))
    with pytest.raises(ValueError, match=r"has lm_head\.0\.weight and lacks lm_head\.weight"):
        te.export(model, tmp_path)
    model = transformers.BertModel(models.tiny("bert").config, add_pooling_layer=False)
    with pytest.warns(RuntimeWarning, match=r"lacks 'pooler\.dense\.weight'"):
        te.export(model, tmp_path)
    assert "pooler.dense" in config_of(tmp_path)["quantization_config"]["modules_to_not_convert"]


def test_more_than_the_config_describes_is_refused_inside_the_model_and_named_beside_it(tmp_path):
    model = models.tiny()
    model.value_head = nn.Linear(32, 1)
    with pytest.warns(RuntimeWarning, match=r"drops 'value_head\.weight' and 1 more"):
        te.export(model, tmp_path / "beside")
    model.model.layers[0].mlp.down_proj.bias = nn.Parameter(torch.ones(32))
    with pytest.raises(ValueError, match=r"down_proj\.bias, which LlamaForCausalLM does not build"):
        te.export(model, tmp_path / "inside")


def test_a_subclass_that_needs_more_than_a_config_goes_out_as_its_parent(tmp_path):
    class Rated(transformers.LlamaForCausalLM):
        def __init__(self, config, ratings):
            super().__init__(config)
            self.rate = nn.Linear(config.hidden_size, ratings)

    model = Rated(models.tiny().config, 5)
    with pytest.warns(RuntimeWarning, match=r"drops 'rate\.weight'"):
        assert len(te.export(model, tmp_path).fp8) == 14
    assert torch.equal(read(tmp_path)["rate.weight"], model.rate.weight)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    te.testing.assert_close(logits(loaded), logits(model), models.CURRENT, 64, depth=10)


def test_other_libraries_models_and_quantised_layers_are_refused(tmp_path):
    te.export(models.tiny(), tmp_path / "source", format=COMPRESSED)
    model = reopened(tmp_path / "source")
    for _ in range(2):  # compressed-tensors widens its weights at the first call
        with pytest.raises(ValueError, match=r"q_proj\.weight.*transformer_fp8\.freeze"):
            te.export(model, tmp_path / "out")
        logits(model)

    # These libraries are known by what they leave in a model, so the tests need not install them.
    packed = small()
    packed[0].weight = nn.Parameter(torch.zeros(512, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(ValueError, match=r"0\.weight is quantised already.*uint8"):
        te.export(packed, tmp_path / "out")
    packed = small()
    packed[0].register_buffer("qweight", torch.zeros(4, 32, dtype=torch.int32))
    with pytest.raises(ValueError, match=r"0\.qweight is quantised already"):
        te.export(packed, tmp_path / "out")
    kind = type("UNet", (nn.Sequential,), {"__module__": "diffusers.models.unets"})
    with pytest.raises(ValueError, match="UNet is a diffusers model"):
        te.export(kind(nn.Linear(8, 8)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_bad_input_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"MXFP8BlockScaling.*format='compressed-tensors'"):
        te.export(models.tiny(), tmp_path, te.MXFP8BlockScaling())
    with pytest.raises(ValueError, match="not 'gguf'"):
        te.export(models.tiny(), tmp_path, format="gguf")
    with pytest.raises(TypeError, match="not 'gpt2'"):
        te.export(models.tiny(), tmp_path, tokenizer="gpt2")
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is on the meta"):
        te.export(models.tiny().to("meta"), tmp_path)
    broken = models.tiny()
    broken.get_submodule(UP).weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"up_proj\.weight holds NaN or inf"):
        te.export(broken, tmp_path)
    assert not list(tmp_path.iterdir())
