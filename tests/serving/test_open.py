"""`from_pretrained`, against checkpoints that tests/checkpoints.py writes by hand."""

import copy
import json
import pickle
import re
import sys
import weakref

import accelerate
import checkpoints
import models
import peft
import pytest
import torch
import transformers
from checkpoints import FP8, RAGGED, logits, publish

import transformer_fp8 as te
from transformer_fp8._integrations.checkpoints import original_weight

DOWN = "model.layers.0.mlp.down_proj"
RECIPES = {
    "tiles": te.Float8BlockScaling(),
    "tensor": te.Float8CurrentScaling(),
    "mx": te.MXFP8BlockScaling(),
    "rows": te.Float8RowwiseScaling(),
    "groups": te.Float8BlockScaling(w_block_scaling_dim=1),
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with torch.device("cpu"):
        yield


def frozen_names(model):
    return {key.removesuffix(".weight_scale_inv") for key in model.state_dict() if "_inv" in key}


def assert_same_values(model, reference):
    """Exactly, since widening a byte is one FP32 product."""
    ours, theirs = dict(model.named_parameters()), dict(reference.named_parameters())
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def assert_same_state(model, reference):
    ours, theirs = model.state_dict(), reference.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("form", checkpoints.FORMS)
def test_published_bytes_are_kept_and_multiplied(form, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("compressed_tensors.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)  # as if it were not installed
    reference = publish(models.tiny(**RAGGED), tmp_path, form)
    model = te.from_pretrained(tmp_path)
    assert_same_values(model, reference)
    state = model.state_dict()
    in_fp8 = {key: t for key, t in checkpoints.read(tmp_path).items() if t.dtype == FP8}
    assert len(in_fp8) == 7
    assert all(torch.equal(state[key], t.view(torch.int8)) for key, t in in_fp8.items())
    assert model.get_submodule(DOWN).recipe == RECIPES[form.partition("-")[0]]
    assert not model.use_kernels
    assert "Fused: MLP in 1 of 1" in te.summary(model)
    # Each of four products in a row rounds its input, by about 2.7%.
    error = (logits(model) - logits(reference)).norm() / logits(reference).norm()
    assert 0 < error < 0.06


@pytest.mark.parametrize(
    ("family", "recipe", "dtype"),
    [
        ("llama", None, torch.bfloat16),
        ("llama", RECIPES["tiles"], "auto"),
        ("gpt2", RECIPES["rows"], "auto"),
        ("gpt2", RECIPES["mx"], "auto"),
        ("t5", models.DELAYED, torch.float16),
    ],
)
def test_a_plain_checkpoint_gives_what_freeze_gives(family, recipe, dtype, tmp_path):
    kind = type(stock := models.tiny(family))
    stock.save_pretrained(tmp_path, max_shard_size="20KB")
    reference = te.freeze(kind.from_pretrained(tmp_path, dtype=dtype, use_kernels=False), recipe)
    model = te.from_pretrained(tmp_path, kind, recipe=recipe, dtype=dtype)
    assert_same_state(model, reference)
    assert_same_values(model, reference)
    assert te.summary(model) == te.summary(reference)
    assert model.config.to_dict() == reference.config.to_dict()
    assert vars(model).keys() == vars(reference).keys()


def test_a_pickled_checkpoint_opens_unless_it_is_in_fp8(tmp_path):
    stock = models.tiny()
    stock.config.save_pretrained(tmp_path)
    state = stock.state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_same_state(te.from_pretrained(tmp_path), te.freeze(stock))
    state[f"{DOWN}.weight"] = state[f"{DOWN}.weight"].to(FP8)
    (tmp_path / "pytorch_model.bin").unlink()
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=f"{DOWN}.weight' is in FP8"):
        te.from_pretrained(tmp_path)


@pytest.mark.parametrize("form", [None, "tiles"])
def test_one_weight_at_a_time_is_in_high_precision(form, tmp_path):
    """From BF16 to FP32, so that a wide weight is memory and no mere view of its file."""
    stock = models.tiny(num_hidden_layers=4)
    publish(stock, tmp_path, form) if form else stock.bfloat16().save_pretrained(tmp_path)
    wide, most = [], 0

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            nonlocal most
            result = function(*args, **(kwargs or {}))
            is_wide = type(result) is torch.Tensor and result.dtype == torch.float32
            if is_wide and result.shape == (32, 64) and not result.is_meta:
                wide.append(weakref.ref(result.untyped_storage()))
                most = max(most, len({id(s) for ref in wide if (s := ref()) is not None}))
            return result

    with Watch():
        te.from_pretrained(tmp_path, dtype=torch.float32)
    assert most == (0 if form else 1)


def test_layers_that_were_published_wide_stay_wide(tmp_path):
    reference = publish(models.tiny(), tmp_path, "rows", keys=r"layers\.1.*proj\.weight$")
    model = te.from_pretrained(tmp_path)
    for again in (lambda same: same, te.freeze, te.convert):
        assert_same_values(again(model), reference)
        assert type(model.get_submodule(DOWN)) is torch.nn.Linear
        assert len(frozen_names(model)) == 7
    assert "the checkpoint keeps it wide" in te.summary(model)
    assert len(frozen_names(te.freeze(te.revert(model)))) == 14


def test_shards_ties_and_keys_that_the_model_has_no_place_for(tmp_path):
    reference = publish(models.tiny(tie_word_embeddings=True), tmp_path, "tensor-vllm")
    extra = {
        "model.layers.0.self_attn.k_scale": torch.tensor(2.0),
        f"{DOWN}.weight_zero_point": torch.zeros(1).to(FP8),
        "model.layers.2.eh_proj.weight": torch.ones(4, 4).to(FP8),  # for multi-token prediction
        "model.layers.2.eh_proj.weight_scale": torch.ones(1),
    }
    checkpoints.write(tmp_path, checkpoints.read(tmp_path) | extra)
    checkpoints.shard(tmp_path)
    model, report = te.from_pretrained(tmp_path, output_loading_info=True)
    assert_same_values(model, reference)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert set(report["unexpected_keys"]) == {"model.layers.2.eh_proj.weight"}


def test_another_class_drops_the_prefix_or_adds_a_head(tmp_path):
    reference = publish(models.tiny(), tmp_path)
    assert_same_values(te.from_pretrained(tmp_path, transformers.AutoModel), reference.model)
    kind = transformers.AutoModelForSequenceClassification
    model = te.from_pretrained(tmp_path, kind, num_labels=3, attn_implementation="eager")
    assert_same_values(model.model, reference.model)
    assert model.score.weight.shape == (3, 32)
    assert model.config._attn_implementation == "eager"


def test_keys_that_transformers_renames(tmp_path):
    config = transformers.LlavaConfig(
        text_config=models.tiny().config,
        vision_config=transformers.CLIPVisionConfig(
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            image_size=8,
            patch_size=4,
        ),
    )
    stock = transformers.LlavaForConditionalGeneration(config)
    reference = publish(stock, tmp_path, "rows", keys=r"^language_model.*proj\.weight$")
    model = te.from_pretrained(tmp_path, transformers.AutoModelForImageTextToText)
    assert_same_values(model, reference)
    assert len(frozen_names(model)) == 14


@pytest.mark.parametrize(
    ("form", "width", "scales"),
    [
        ("tiles", 256, (2, 2)),
        ("tiles", 160, (160, 2)),  # the cuts go through tiles
        ("rows", 160, (160, 1)),
        ("mx", 160, (160, 5)),
        ("tensor", 160, ()),
    ],
)
def test_weights_that_transformers_splits_keep_their_bytes(form, width, scales, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.NomicBertConfig(hidden_size=width, vocab_size=64, **sizes)
    stock = transformers.NomicBertModel(config)
    reference = publish(stock, tmp_path, form, keys=r"Wqkv\.weight$")
    model = te.from_pretrained(tmp_path, transformers.AutoModel)
    assert_same_values(model, reference)
    (stacked,) = (t for t in checkpoints.read(tmp_path).values() if t.dtype == FP8)
    state, names = model.state_dict(), [f"layers.0.self_attn.{part}_proj" for part in "qkv"]
    parts = [state[f"{name}.weight"] for name in names]
    assert torch.equal(torch.cat(parts), stacked.view(torch.int8))
    assert state[f"{names[1]}.weight_scale_inv"].shape == scales


@pytest.mark.parametrize("form", ["tiles", "tensor", "rows"])
def test_weights_that_transformers_joins_keep_their_bytes(form, tmp_path, monkeypatch):
    from transformers import conversion_mapping, core_model_loading

    sizes = {**RAGGED, "intermediate_size": 256, "vocab_size": 64, "num_attention_heads": 4}
    stock = transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes, pad_token_id=0))
    join = core_model_loading.WeightConverter(
        ["gate.weight", "value.weight"], "gate_up_proj.weight", [core_model_loading.Concatenate(0)]
    )
    conversion_mapping.get_checkpoint_conversion_mapping("phi3")  # which fills the table
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "phi3", [join])
    reference = publish(stock, tmp_path, form, keys=r"(gate|value)\.weight$")
    model, written = te.from_pretrained(tmp_path), checkpoints.read(tmp_path)
    assert_same_values(model, reference)
    halves = [written[f"model.layers.0.mlp.{half}.weight"] for half in ("gate", "value")]
    joined = model.state_dict()["model.layers.0.mlp.gate_up_proj.weight"]
    assert torch.equal(joined, torch.cat(halves).view(torch.int8))


def test_what_cannot_be_frozen_is_widened_with_a_warning(tmp_path):
    keys = r"(lm_head|embed_tokens|[qkvo]_proj)\.weight$"
    reference = publish(models.tiny(**RAGGED), tmp_path, keys=keys)
    with pytest.warns(RuntimeWarning, match="lm_head.* and 1 more .* widened"):
        model = te.from_pretrained(tmp_path)
    assert_same_values(model, reference)
    assert len(frozen_names(model)) == 4


def test_a_missing_expert_is_named(tmp_path):
    publish(models.tiny("mixtral"), tmp_path, keys=r"w\d\.weight$")
    whole = checkpoints.read(tmp_path)
    for gone, named in (("3.w2", "down_proj"), ("3.w1", "gate_up_proj")):
        checkpoints.write(tmp_path, {key: t for key, t in whole.items() if gone not in key})
        with pytest.raises(ValueError, match=rf"'model\.layers\.0\.mlp\.experts\.{named}'"):
            te.from_pretrained(tmp_path)


WEIGHT, SCALE = f"{DOWN}.weight", f"{DOWN}.weight_scale_inv"
DAMAGE = {
    "no scale": ({SCALE: None}, f"'{WEIGHT}' is in FP8, but has no '{SCALE}'"),
    "no weight": ({WEIGHT: None}, f"lacks '{WEIGHT}'"),
    "no norm": ({"model.norm.weight": None}, "lacks 'model.norm.weight'"),
    "no head": ({"lm_head.weight": None}, "lacks 'lm_head.weight'"),
    "e5m2": ({WEIGHT: torch.ones(32, 64).to(torch.float8_e5m2)}, f"'{WEIGHT}' is F8_E5M2"),
    "integers": ({WEIGHT: torch.ones(32, 64, dtype=torch.int8)}, f"'{WEIGHT}' is I8"),
    "wide": ({WEIGHT: torch.ones(32, 64)}, f"'{SCALE}' needs FP8 bytes"),
    "shape": ({WEIGHT: torch.ones(32, 48).to(FP8)}, f"'{WEIGHT}' has shape (32, 48)"),
    "wide shape": ({"model.norm.weight": torch.ones(1)}, "'model.norm.weight' has shape (1,)"),
    "nan scale": ({SCALE: torch.full((1, 1), torch.nan)}, f"'{SCALE}' is damaged"),
    "scale shape": ({SCALE: torch.ones(2, 2)}, f"'{SCALE}' has shape (2, 2)"),
    "two scales": ({f"{WEIGHT}_scale": torch.ones(1)}, f"'{WEIGHT}' has two scales"),
    "offset": ({f"{WEIGHT}_zero_point": torch.ones(1)}, f"'{WEIGHT}_zero_point' belongs"),
    "smoothing": ({f"{DOWN}.pre_quant_scale": torch.ones(64)}, "pre_quant_scale' belongs"),
}


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    with torch.device("cpu"):
        return folder, publish(models.tiny(), folder)


@pytest.fixture
def folder(tiles, tmp_path):
    for file in tiles[0].iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return tmp_path


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_tensor_is_named(damage, folder):
    changes, message = DAMAGE[damage]
    tensors = checkpoints.read(folder) | changes
    checkpoints.write(folder, {key: t for key, t in tensors.items() if t is not None})
    with pytest.raises(ValueError, match=re.escape(message)):
        te.from_pretrained(folder)


def test_a_damaged_or_missing_shard_is_named(folder):
    checkpoints.configure(
        folder, dtype=None
    )  # so that transformers would look for one in the files
    checkpoints.shard(folder)
    for file in sorted(folder.glob("*.safetensors")):
        whole = file.read_bytes()
        file.write_bytes(whole[:-5])
        with pytest.raises(ValueError, match=f"{file.name}' is damaged"):
            te.from_pretrained(folder)
        file.unlink()
        with pytest.raises(OSError, match=file.name):
            te.from_pretrained(folder)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method' is 'gptq'"),
        (checkpoints.fine_grained([64, 64]), "weight_block_size' is [64, 64]"),
        (checkpoints.fine_grained([128, 128], fmt="e5m2"), "fmt' is 'e5m2'"),
        (checkpoints.compressed(type="int"), "group_0.weights.type' is 'int'"),
        (checkpoints.compressed(num_bits=4), "num_bits' is 4"),
        (checkpoints.compressed(strategy="group", group_size=16), "group_size' is 16"),
        (checkpoints.FORMS["rows"].config | {"transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_is_named(scheme, message, folder):
    checkpoints.configure(folder, quantization_config=scheme)
    with pytest.raises(ValueError, match=re.escape(message)):
        te.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"recipe": RECIPES["rows"]}, ValueError, "down_proj.weight' was published with scales"),
        ({"recipe": "block"}, TypeError, "recipe"),
        ({"dtype": torch.float64}, ValueError, "float64"),
        ({"model_class": "llama"}, TypeError, "model_class"),
        ({"tp_plan": "auto"}, NotImplementedError, "tp_plan"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, NotImplementedError, "'lm_head'"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, NotImplementedError, "'lm_head'"),
        ({"devise_map": "auto"}, TypeError, "devise_map"),
    ],
)
def test_a_bad_option_is_named(options, error, message, tiles):
    with pytest.raises(error, match=message):
        te.from_pretrained(tiles[0], **options)


@pytest.mark.parametrize("form", [None, "tiles"])
def test_an_automatic_device_map_counts_a_byte_for_each_weight(form, tmp_path):
    stock = models.tiny(**RAGGED | {"num_hidden_layers": 4})
    publish(stock, tmp_path, form) if form else stock.save_pretrained(tmp_path)
    count = stock.num_parameters()
    model = te.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": 2 * count})
    assert len(frozen_names(model)) == 28
    with pytest.raises(NotImplementedError, match="offloads"):
        te.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": count // 2})


def test_it_runs_under_accelerates_hooks(tiles, tmp_path):
    expected = logits(te.from_pretrained(tiles[0]))
    # Two names for one device, which transformers takes for two.
    places = {"model": torch.device("cpu"), "lm_head": "cpu"}
    spread = te.from_pretrained(tiles[0], device_map=places)
    assert hasattr(spread.get_submodule(DOWN), "_hf_hook")
    torch.testing.assert_close(logits(spread), expected)
    places = {"model": "disk", "lm_head": "cpu"}
    offloaded = accelerate.dispatch_model(
        te.from_pretrained(tiles[0]), places, offload_dir=tmp_path
    )
    torch.testing.assert_close(logits(offloaded), expected)


def test_the_bytes_do_not_change_with_their_file(folder):
    model = te.from_pretrained(folder)
    before = model.get_submodule(DOWN).weight.clone()
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert torch.equal(model.get_submodule(DOWN).weight, before)


def test_it_is_copied_saved_and_reverted_as_any_frozen_model(tiles, tmp_path):
    model = te.from_pretrained(tiles[0])
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model))
    assert model.generate(models.tokens(), max_new_tokens=2, min_new_tokens=2).shape == (2, 14)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tiles[1])
    assert torch.equal(logits(te.revert(model)), logits(tiles[1]))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_trainer_tunes_an_adapter_on_it(tiles, tmp_path):
    base = te.from_pretrained(tiles[0], recipe=RECIPES["tiles"])
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    before = models.loss_of(tuned).item()
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        learning_rate=0.01,
        gradient_checkpointing=True,
        use_cpu=True,
        report_to=[],
    )
    dataset = [{"input_ids": row, "labels": row} for row in models.tokens()]
    transformers.Trainer(tuned, arguments, train_dataset=dataset).train()
    assert models.loss_of(tuned).item() < before - 0.05
    with pytest.raises(ValueError, match="checkpoint-3' holds an adapter"):
        te.from_pretrained(tmp_path / "checkpoint-3")


@pytest.mark.parametrize(
    ("family", "name"), [("llama", DOWN), ("gpt2", "transformer.h.0.mlp.c_fc")]
)
def test_an_original_weight_is_read_again_while_it_rounds_to_the_layer(family, name, tmp_path):
    stock = models.tiny(family)
    stock.save_pretrained(tmp_path)
    layer = te.from_pretrained(tmp_path, recipe=RECIPES["rows"]).get_submodule(name)
    assert torch.equal(original_weight(layer), stock.get_submodule(name).weight)
    assert original_weight(te.freeze(stock).get_submodule(name)) is None
    # Twice the weight has the same bytes.
    checkpoints.write(tmp_path, {key: 2 * t for key, t in checkpoints.read(tmp_path).items()})
    assert original_weight(layer) is None
    (tmp_path / "model.safetensors").unlink()
    assert original_weight(layer) is None
