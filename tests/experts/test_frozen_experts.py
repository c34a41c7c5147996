"""Experts frozen, opened and exported."""

import copy
from pathlib import Path

import checkpoints
import exports
import mixtures
import peft
import pytest
import safetensors.torch
import torch
import transformers
from exports import COMPRESSED, as_bytes, reopened
from mixtures import EVEN, experts_of
from oracle import E4M3, ROW, TILE, relative_error, through_blocks

import transformer_fp8 as te

DATA = Path(__file__).resolve().parents[1] / "data"
BLOCKS, STACKS = te.Float8BlockScaling(), ("gate_up_proj", "down_proj")
ALL_MATRICES = r"(w\d|proj)\.weight$"


def values(model):
    return {name: getattr(experts_of(model), name).detach() + 0 for name in STACKS}


def assert_same_values(model, reference, limit=0.0):
    pairs = zip(values(model).values(), values(reference).values(), strict=True)
    assert max(relative_error(*pair) for pair in pairs) <= limit


def is_frozen(model):
    return experts_of(model).state_dict()["down_proj"].dtype == torch.int8


@pytest.mark.parametrize(
    ("name", "recipe", "grain"),
    [
        ("mixtral", None, ROW),
        ("gpt_oss", BLOCKS, TILE),
        ("llama4_text", te.MXFP8BlockScaling(), ROW),
    ],
)
def test_freezing_rounds_each_expert_and_keeps_half_the_bytes(name, recipe, grain, tmp_path):
    stock = mixtures.tiny(name, hidden_size=192, intermediate_size=144).bfloat16()
    frozen = te.freeze(copy.deepcopy(stock), recipe)
    for attribute, stack in values(stock).items():
        turned = (lambda x: x) if name == "mixtral" else torch.t
        expected = [turned(through_blocks(turned(matrix), E4M3, grain)) for matrix in stack]
        assert torch.equal(values(frozen)[attribute].double(), torch.stack(expected))
    sizes = [sum(t.nbytes for t in experts_of(m).state_dict().values()) for m in (frozen, stock)]
    assert sizes[0] < 0.52 * sizes[1]

    # Into frozen layers, into unfrozen ones, as a copy, and by way of a plain checkpoint.
    stock.save_pretrained(tmp_path)
    others = [te.freeze(copy.deepcopy(stock)), te.convert(copy.deepcopy(stock))]
    for other in others:
        other.load_state_dict(frozen.state_dict())
    others += [
        copy.deepcopy(frozen).float().bfloat16(),
        te.from_pretrained(tmp_path, recipe=recipe),
    ]
    for other in (*others, te.revert(copy.deepcopy(frozen))):
        assert_same_values(other, frozen)
    batch = mixtures.batch_for(experts_of(frozen))
    assert torch.equal(experts_of(others[-1])(*batch), experts_of(frozen)(*batch))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("tiles", {}),
        ("tiles-e8m0", {}),
        ("rows", {}),
        ("tensor-vllm", {}),
        ("tiles", {"keys": r"_proj(\.weight)?$", "save_original_format": False}),
    ],
)
def test_published_experts_open_frozen_and_leave_unchanged(form, options, tmp_path):
    stock = mixtures.tiny(hidden_size=256, intermediate_size=128)
    reference = checkpoints.publish(
        stock, tmp_path / "in", form, **{"keys": ALL_MATRICES} | options
    )
    model = te.from_pretrained(tmp_path / "in")
    assert is_frozen(model)
    assert_same_values(model, reference, 1e-7)
    batch = mixtures.batch_for(experts_of(model))
    assert relative_error(experts_of(model)(*batch), experts_of(reference)(*batch)) < 0.06

    account = te.export(model, tmp_path / "out", format=COMPRESSED if form == "rows" else "fp8")
    assert not account.rounded_again
    assert_same_values(te.from_pretrained(tmp_path / "out"), reference, 1e-7)
    if not options:
        before, after = (as_bytes(exports.read(tmp_path / name)) for name in ("in", "out"))
        assert all(after[key] == data for key, data in before.items() if key.endswith("weight"))


@pytest.mark.parametrize(("form", "width"), [("mx", 128), ("tiles", 192)])
def test_scales_that_experts_cannot_hold_are_widened_with_a_warning(form, width, tmp_path):
    stock = mixtures.tiny(hidden_size=256, intermediate_size=width)
    reference = checkpoints.publish(stock, tmp_path, form, keys=ALL_MATRICES)
    with pytest.warns(RuntimeWarning, match="experts.* widened"):
        model = te.from_pretrained(tmp_path)
    assert not is_frozen(model)
    assert_same_values(model, reference, 1e-7)


@pytest.mark.parametrize(
    ("name", "format", "recipe", "key"),
    [
        ("mixtral", "fp8", None, "block_sparse_moe.experts.3.w3.weight_scale_inv"),
        ("olmoe", "fp8", te.Float8CurrentScaling(), "mlp.experts.3.up_proj.weight_scale_inv"),
        ("olmoe", COMPRESSED, None, "mlp.experts.3.up_proj.weight_scale"),
        ("llama4_text", COMPRESSED, None, "feed_forward.experts.3.up_proj.weight_scale"),
    ],
)
def test_an_export_has_the_published_names_and_is_read_back(name, format, recipe, key, tmp_path):
    stock = mixtures.tiny(name, **EVEN, num_experts_per_tok=4)
    account = te.export(stock, tmp_path, recipe, format=format)
    assert any(layer.endswith(".experts") for layer in account.fp8)
    assert f"model.layers.0.{key}" in exports.read(tmp_path)
    for model in (reopened(tmp_path), ours := te.from_pretrained(tmp_path)):
        assert 0.01 < relative_error(exports.logits(model), exports.logits(stock)) < 0.15
    assert is_frozen(ours)
    assert_same_values(ours, stock, 0.03)


@pytest.mark.parametrize(
    ("name", "recipe", "reason"),
    [("gpt_oss", None, "experts are one tensor"), ("mixtral", BLOCKS, "only with row scales")],
)
def test_experts_that_readers_would_not_take_in_fp8_go_out_wide(name, recipe, reason, tmp_path):
    frozen = te.freeze(mixtures.tiny(name, **EVEN, head_dim=32), recipe)
    with pytest.warns(RuntimeWarning, match=reason):
        te.export(frozen, tmp_path, format=COMPRESSED)
    assert_same_values(reopened(tmp_path), frozen)


def test_experts_that_transformers_cannot_build_in_fp8_go_out_wide(tmp_path):
    sizes = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_dense_layers": 0}
    sizes |= {"num_experts": 4, "moe_intermediate_size": 128, "vocab_size": 64, **EVEN}
    config = transformers.Lfm2MoeConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    account = te.export(transformers.Lfm2MoeForCausalLM(config), tmp_path)
    assert "cannot build its experts" in account.left_out["model.layers.0.feed_forward.experts"]


def test_an_adapter_on_frozen_experts_survives_the_export(tmp_path):
    frozen = te.freeze(mixtures.tiny(**EVEN), BLOCKS)
    base, targets = values(frozen), [f"experts.{name}" for name in STACKS]
    config = peft.LoraConfig(
        target_modules=[], target_parameters=targets, init_lora_weights=False, lora_alpha=0.5
    )
    wide = peft.get_peft_model(te.revert(copy.deepcopy(frozen)), config)
    tuned = peft.get_peft_model(frozen, config)
    tuned.load_state_dict({k: v for k, v in wide.state_dict().items() if "lora" in k}, strict=False)
    te.export(tuned, tmp_path)
    merged, read = values(wide.merge_and_unload()), values(reopened(tmp_path))
    for name, before in base.items():
        update = merged[name] - before
        assert update.norm() < 0.02 * before.norm()
        assert float(
            ((read[name] - before) * update).sum() / update.square().sum()
        ) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("form", ["tiles", "tensor"])
def test_transformers_own_fp8_experts_are_adopted(form, tmp_path, monkeypatch):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    stock = mixtures.tiny(hidden_size=256, intermediate_size=128)
    recipe = BLOCKS if form == "tiles" else te.Float8CurrentScaling()
    te.export(stock, tmp_path, recipe)
    reference = te.from_pretrained(tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = te.freeze(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert is_frozen(model)
    assert torch.equal(checkpoints.logits(model), checkpoints.logits(reference))
    assert type(experts_of(te.revert(model))) is type(experts_of(stock))


@pytest.mark.parametrize("file", ["frozen-experts-v3.safetensors", "frozen-experts-v3.pt"])
def test_the_stored_forms_of_version_3_open(file):
    saved = safetensors.torch.load_file(DATA / "frozen-experts-v3.safetensors")
    if file.endswith(".pt"):  # written by us, and so safe to unpickle
        experts = torch.load(DATA / file, weights_only=False)
    else:
        experts = te.freeze(experts_of(mixtures.tiny(hidden_size=8, intermediate_size=4)))
        experts.load_state_dict(saved)
    for name in STACKS:
        expected = saved[name].view(torch.float8_e4m3fn).float() * saved[f"{name}_scale_inv"]
        assert torch.equal(getattr(experts, name), expected)
    assert experts(*mixtures.batch_for(experts)).shape == (24, 8)


@pytest.mark.parametrize("format", ["fp8", COMPRESSED])
def test_version_3_of_exports_opens_and_is_still_what_we_write(format, tmp_path):
    fixture = DATA / "export-v3" / format
    saved, model = exports.read(fixture), te.from_pretrained(fixture)
    key = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    scale = saved[key + ("_scale_inv" if format == "fp8" else "_scale")]
    assert torch.equal(experts_of(model).gate_up_proj[1, 4:], saved[key].float() * scale)
    te.export(model, tmp_path, format=format)
    assert as_bytes(exports.read(tmp_path)) == as_bytes(saved)
