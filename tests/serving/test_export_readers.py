"""What other libraries make of our exports. tools/vllm_loader.py does the same for vLLM."""

import copy
import re

import models
import peft
import published
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization
from exports import (
    ATTENTION,
    COMPRESSED,
    EVEN,
    MLP,
    RAGGED,
    UP,
    as_bytes,
    config_of,
    logits,
    read,
    reopened,
)
from oracle import BLOCK, E4M3, MICRO, ROW, TILE, amax, scale_for, through_blocks, through_fp8
from torch import nn
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import transformer_fp8 as te

ROWS, BLOCKS, MX = models.FINE
GROUPS = te.Float8BlockScaling(w_block_scaling_dim=1)
FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("ignore:.*(Wrote|reached only)")


def family(name):
    """Each differs from a Llama in something that `save_pretrained` or a reader does."""
    torch.manual_seed(0)
    text = models.tiny(**EVEN).config
    sizes = {**EVEN, "vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    if name == "llava":  # renamed
        vision = transformers.CLIPVisionConfig(
            **EVEN, num_attention_heads=2, image_size=8, patch_size=4
        )
        config = transformers.LlavaConfig(vision_config=vision, text_config=text)
        return transformers.LlavaForConditionalGeneration(config)
    if name == "laguna":  # `mlp.shared_experts` is renamed, and the experts are split
        experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
        config = transformers.LagunaConfig(
            **sizes | {"num_hidden_layers": 2}, shared_expert_intermediate_size=128, **experts
        )
        return transformers.LagunaForCausalLM(config)
    if name == "nomic_bert":  # q, k and v are one tensor on disk
        config = transformers.NomicBertConfig(**sizes)
        return transformers.NomicBertForMaskedLM(config)
    if name == "t5":  # three tied embeddings, and `wo` is kept in FP32
        return models.tiny("t5", d_model=128, d_ff=128, d_kv=32, num_layers=1)
    if name == "mixtral":
        return models.tiny(name, **EVEN, num_experts_per_tok=4)
    return models.tiny(name, **({} if name == "gpt2" else RAGGED))


@pytest.mark.parametrize(
    "name", ["llama", "llava", "laguna", "mixtral", "nomic_bert", "t5", "gpt2"]
)
@pytest.mark.parametrize("format", ["fp8", COMPRESSED])
def test_the_files_are_save_pretraineds_and_reopen(tmp_path, name, format):
    model, wide, ours = family(name), tmp_path / "wide", tmp_path / "fp8"
    result = te.export(model, ours, format=format, shard_bytes=40_000)
    model.save_pretrained(wide, max_shard_size=40_000)
    expected, found = read(wide), read(ours)
    in_fp8 = [key for key, tensor in found.items() if tensor.dtype == FP8]
    assert len({re.sub(r"(?<=\.experts)\..*", "", key) for key in in_fp8}) == len(result.fp8)
    assert bool(in_fp8) == (name != "gpt2")
    suffix = "_scale_inv" if format == "fp8" else "_scale"
    assert found.keys() == expected.keys() | {key + suffix for key in in_fp8}
    assert all(torch.equal(found[key], expected[key]) for key in expected.keys() - set(in_fp8))

    config = config_of(ours)
    del config["quantization_config"]
    assert config == config_of(wide)
    if model.can_generate():
        assert config_of(ours, "generation_config.json") == config_of(
            wide, "generation_config.json"
        )
    index, theirs = (config_of(folder, "model.safetensors.index.json") for folder in (ours, wide))
    assert index["weight_map"].keys() == found.keys()
    size = sum(tensor.nbytes for tensor in found.values())
    assert index["metadata"] == theirs["metadata"] | {"total_size": size}

    te.testing.assert_close(logits(reopened(ours)), logits(model), ROWS, 256, depth=10)


@pytest.mark.parametrize("name", ["llama", "llava", "laguna", "mixtral", "nomic_bert", "t5"])
def test_the_gpu_reader_has_a_place_for_every_scale_and_no_other(tmp_path, monkeypatch, name):
    model = family(name)
    result = te.export(model, tmp_path)
    quantizer = AutoHfQuantizer.from_config(config_of(tmp_path)["quantization_config"])
    with torch.device("meta"):
        swapped = type(model)(copy.deepcopy(model.config))
    quantizer._process_model_before_weight_loading(swapped)
    places = {key for key in swapped.state_dict() if key.endswith("scale_inv")}
    assert places == {
        f"{layer}.{weight}_scale_inv"
        for layer in result.fp8
        for weight in (("gate_up_proj", "down_proj") if layer.endswith(".experts") else ("weight",))
    }

    # Without this check of the machine it loads as on a GPU, and widens nothing.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    loaded = reopened(tmp_path)
    for place in places:
        key, scale = place.removesuffix("_scale_inv"), loaded.get_parameter(place)
        assert scale.shape == swapped.get_parameter(place).shape
        if scale.dim():
            scale = scale.repeat_interleave(128, -2).repeat_interleave(128, -1)
        found, expected = loaded.get_parameter(key).float() * scale, model.get_parameter(key)
        assert (found - expected).norm() < 2**-4 * expected.norm()


@pytest.mark.parametrize(
    ("format", "recipe", "sizes", "form", "grain", "count"),
    [
        ("fp8", None, EVEN, "block", TILE, 7),
        ("fp8", None, RAGGED, "per-tensor", None, 7),
        ("fp8", None, EVEN | {"intermediate_size": 64}, "block", TILE, 4),
        ("fp8", BLOCKS, RAGGED, "block", TILE, 4),
        (COMPRESSED, None, EVEN | {"intermediate_size": 200}, "per-row", ROW, 7),
        (COMPRESSED, BLOCKS, RAGGED, "block", TILE, 7),
        (COMPRESSED, MX, EVEN | {"intermediate_size": 200}, "mx", MICRO, 6),
        (COMPRESSED, GROUPS, RAGGED, "per-group", BLOCK, 6),
        (COMPRESSED, models.CURRENT, RAGGED, "per-tensor", None, 7),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_readers_get_the_rounded_weights(
    tmp_path, format, recipe, sizes, form, grain, count, dtype
):
    model = models.tiny("qwen2", **sizes).to(dtype)
    result = te.export(model, tmp_path, recipe, format=format)
    assert (result.form, len(result.fp8)) == (form, count)
    loaded = reopened(tmp_path)
    found = logits(loaded)  # compressed-tensors widens its weights at the first call
    state = loaded.state_dict()
    for key, expected in model.state_dict().items():
        layer = key.removesuffix(".weight")
        if layer in result.fp8 and grain is not None:
            expected = through_blocks(expected, E4M3, grain).to(dtype)
        elif layer in result.fp8:
            stack = re.sub("[qkv]_proj", "[qkv]_proj", re.sub("gate_|up_", "(gate|up)_", layer))
            parts = [model.get_submodule(n).weight for n in result.fp8 if re.fullmatch(stack, n)]
            scale = scale_for(amax(torch.cat(parts)), E4M3)
            scale = scale if format == "fp8" else 2.0 ** (torch.tensor(scale).log2().floor().item())
            expected = through_fp8(expected, E4M3, scale).to(dtype)
        torch.testing.assert_close(state[key], expected)
    if dtype == torch.float32:
        ours = logits(te.freeze(model, recipe))
        te.testing.assert_close(found, ours, models.CURRENT, 256, depth=5)


def frozen_around(form, sizes):
    """A frozen model that holds a vendor's bytes, and those bytes."""
    state = published.state_of(models.tiny(**sizes), form, weights="_proj.weight")
    model = te.freeze(models.tiny(seed=1, **sizes))
    model.load_state_dict(state)
    return model, state


@pytest.mark.parametrize(
    ("scales", "format", "sizes", "form"),
    [
        ("tile", "fp8", EVEN, "block"),
        ("tile-bf16", "fp8", EVEN, "block"),
        ("tile-e8m0", "fp8", EVEN, "block"),
        ("tile-uint8", "fp8", EVEN, "block"),
        ("tensor", "fp8", RAGGED, "per-tensor"),
        ("tile-bf16", COMPRESSED, RAGGED, "block"),
        ("row", COMPRESSED, RAGGED, "per-row"),
        ("mx", COMPRESSED, RAGGED, "mx"),
    ],
)
def test_published_bytes_and_scales_go_out_unchanged(tmp_path, scales, format, sizes, form):
    model, state = frozen_around(scales, sizes)
    result = te.export(model, tmp_path, format=format)
    assert (result.form, result.rounded_again) == (form, ())
    found = {re.sub("scale$", "scale_inv", key): value for key, value in read(tmp_path).items()}
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    assert as_bytes(found) == as_bytes(state)
    te.testing.assert_close(logits(reopened(tmp_path)), logits(model), ROWS, 256, depth=5)


@pytest.mark.parametrize(("format", "form"), [("fp8", "block"), (COMPRESSED, "per-row")])
def test_one_scale_is_repeated_so_that_servers_need_not_requantise_a_stack(tmp_path, format, form):
    model, state = frozen_around("tensor", EVEN)
    assert te.export(model, tmp_path, format=format).form == form
    for key, value in read(tmp_path).items():
        expected = state[re.sub("scale$", "scale_inv", key)]
        assert as_bytes({key: value}) == as_bytes({key: expected.expand_as(value).contiguous()})


def test_a_second_rounding_is_avoided_or_told(tmp_path):
    model, _ = frozen_around("row", EVEN)
    with pytest.warns(RuntimeWarning, match="(?s)Rounded a second time.*compressed-tensors"):
        result = te.export(model, tmp_path / "rows")
    assert list(result.rounded_again) == result.fp8

    # Ragged tiles with free scales keep their values in high precision.
    model, _ = frozen_around("tile", RAGGED)
    with pytest.warns(RuntimeWarning, match="multiples of 128"):
        result = te.export(model, tmp_path / "tiles")
    assert (result.form, result.rounded_again) == ("block", ())
    assert torch.equal(read(tmp_path / "tiles")[f"{UP}.weight"], model.get_submodule(UP).weight)

    result = te.export(frozen_around("tensor", RAGGED)[0], tmp_path / "stack")
    assert "a server that stacks them rounds again" in result


def test_the_account_names_only_readers_that_take_the_form(tmp_path):
    def readers(name, model, *recipe, **options):
        return te.export(model, tmp_path / name, *recipe, **options).readers

    everyone = ("transformers", "vLLM", "SGLang")
    assert readers("a", models.tiny("qwen3", **EVEN)) == everyone
    assert readers("llama", models.tiny(**EVEN)) == ("transformers", "vLLM")
    assert readers("b", models.tiny(**RAGGED)) == ("transformers",)
    assert readers("c", models.tiny(**RAGGED), format=COMPRESSED) == everyone
    assert readers("d", models.tiny(**RAGGED), BLOCKS, format=COMPRESSED) == ("transformers",)
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8}
    whisper = transformers.WhisperModel(transformers.WhisperConfig(**sizes, decoder_ffn_dim=8))
    assert "vLLM" in readers("whisper", whisper, format=COMPRESSED)
    assert "vLLM" not in readers("skipped", te.convert(whisper, skip="fc1"), format=COMPRESSED)
    assert readers("e", nn.Sequential(nn.Linear(8, 8))) == ("load_state_dict",)


@pytest.mark.parametrize(
    ("kind", "settings", "width"),
    [
        ("mamba2", {"num_heads": 4, "head_dim": 64, "n_groups": 1}, "state_size"),
        (
            "qwen3_5_text",
            {"linear_num_key_heads": 1, "linear_num_value_heads": 128, "linear_value_head_dim": 1},
            "linear_key_head_dim",
        ),
    ],
)
def test_vllm_needs_whole_blocks_in_each_part_of_a_weight(tmp_path, kind, settings, width):
    def readers(size):
        sizes = {**EVEN, "vocab_size": 64, **settings, width: size}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **sizes)
        )
        return te.export(model, tmp_path / str(size), BLOCKS, format=COMPRESSED).readers

    assert "vLLM" in readers(128)
    assert "vLLM" not in readers(64)


@pytest.mark.parametrize("skip", [["k_proj", "v_proj"], ["v_proj"], ["up_proj"]], ids=str)
def test_a_stack_has_one_precision(tmp_path, skip):
    result = te.export(te.convert(models.tiny(**EVEN), skip=skip), tmp_path)
    stack = [UP, f"{MLP}.gate_proj"]
    if skip != ["up_proj"]:
        stack = [f"{ATTENTION}.{part}_proj" for part in "qkv"]
    assert set(result.left_out) == {*stack, "lm_head"}
    assert {read(tmp_path)[f"{name}.weight"].dtype for name in stack} == {torch.float32}
    config = config_of(tmp_path)["quantization_config"]
    assert (
        set(config["ignored_layers"]) == set(config["modules_to_not_convert"]) == {*result.left_out}
    )


def test_servers_find_wide_modules_under_their_names_on_disk(tmp_path):
    te.export(te.convert(family("mixtral"), skip="experts"), tmp_path)
    moe = "model.layers.0.block_sparse_moe"
    ignored = config_of(tmp_path)["quantization_config"]["ignored_layers"]
    assert set(ignored) == {"lm_head", f"{moe}.gate", f"{moe}.experts"}


def test_an_entry_of_the_skip_list_catches_no_other_layer(tmp_path):
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("gate", "gate_proj", "up_gate")})
    te.export(te.convert(model, skip=lambda name, _: name == "gate"), tmp_path)
    config = config_of(tmp_path)["quantization_config"]
    (entry,) = config["modules_to_not_convert"]
    # The rule of transformers 5.17, which catches more than later ones.
    assert [name for name in model if re.match(entry, name) or name.endswith(entry)] == ["gate"]
    assert config["ignored_layers"] == ["gate"]


def test_a_layer_that_is_named_like_a_tensor_reopens_with_its_values(tmp_path):
    class Mixing(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.mix_weight = nn.Linear(32, 32)

    model = Mixing(models.tiny().config)
    te.export(model, tmp_path)
    found, expected = Mixing.from_pretrained(tmp_path).mix_weight.weight, model.mix_weight.weight
    assert (found - expected).norm() < 2**-4 * expected.norm()


def test_what_a_reader_keeps_wide_stays_wide_though_it_was_converted(tmp_path):
    model = family("t5")
    wo = model.encoder.block[0].layer[1].DenseReluDense
    wo.wo = te.Linear(128, 128, bias=False)
    model.decoder.block[0].layer[2].DenseReluDense.wi = te.Linear(128, 128, bias=False)
    result = te.export(model, tmp_path)
    assert result.fp8 == ["decoder.block.0.layer.2.DenseReluDense.wi"]
    assert "FP32" in result.left_out["encoder.block.0.layer.1.DenseReluDense.wo"]


@pytest.mark.parametrize("name", ["llava", "mixtral"])
@pytest.mark.parametrize("format", ["fp8", COMPRESSED])
def test_an_export_that_was_reopened_exports_under_the_same_keys(tmp_path, name, format):
    model = family(name)
    te.export(model, tmp_path / "first", format=format)
    if (name, format) == ("mixtral", COMPRESSED):
        with pytest.warns(RuntimeWarning, match="widened this model's experts"):
            te.freeze(reopened(tmp_path / "first"))
        frozen = te.from_pretrained(tmp_path / "first")
    else:
        frozen = te.freeze(reopened(tmp_path / "first"))
    te.export(frozen, tmp_path / "second", format=format)
    assert read(tmp_path / "second").keys() == read(tmp_path / "first").keys()


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_wrote_goes_out_unchanged_and_tunes(tmp_path, scheme):
    model, source = models.tiny(**EVEN), tmp_path / "source"
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        form = "row" if scheme == "FP8_DYNAMIC" else "tile"
        layer.weight_scale.data.copy_(published.publish(layer.weight, form)[1])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(source)
    compressor.update_config(source)

    opened = te.from_pretrained(source)
    te.export(opened, tmp_path / "untouched", format=COMPRESSED)
    assert as_bytes(read(tmp_path / "untouched")) == as_bytes(read(source))

    tuned = peft.get_peft_model(opened, peft.LoraConfig(target_modules="all-linear")).train()
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], 2e-3)
    before = models.loss_of(tuned).item()
    models.train(tuned, optimizer, [0] * 5)
    gain = before - models.loss_of(tuned).item()
    te.export(tuned, tmp_path / "tuned", format=COMPRESSED)
    served = [models.loss_of(reopened(folder)).item() for folder in (source, tmp_path / "tuned")]
    assert gain > 0.1
    assert served[0] - served[1] == pytest.approx(gain, rel=0.1)


def test_what_transformers_would_misread_is_refused(tmp_path):
    sizes = {**EVEN, "vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Llama4TextConfig(**sizes, intermediate_size_mlp=128, num_local_experts=2)
    with pytest.raises(ValueError, match=r"replaces .*experts \(Llama4TextExperts\).*'fp8'"):
        te.export(
            te.convert(transformers.Llama4ForCausalLM(config), skip="experts"),
            tmp_path,
            format=COMPRESSED,
        )

    # `.scale` is DeepSeek's name for a weight's scale, and this key needs renaming too.
    model = family("llava")
    model.model.language_model.norm.register_buffer("scale", torch.ones(1))
    with pytest.raises(ValueError, match=r"take .*norm\.scale for a weight's scale"):
        te.export(model, tmp_path)
    assert not list(tmp_path.iterdir())
