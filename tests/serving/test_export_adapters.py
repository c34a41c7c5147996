"""A model with adapters goes out merged. The expected values are those of its own forward."""

import copy

import models
import peft
import published
import pytest
import safetensors.torch
import torch
import transformers
from exports import COMPRESSED, EVEN, UP, as_bytes, config_of, logits, read, reopened
from oracle import relative_error
from ranks import run_ranks
from torch import nn
from torch.distributed import fsdp

import transformer_fp8 as te

ROWS, BLOCKS, MX = models.FINE
pytestmark = pytest.mark.filterwarnings("ignore:.*(Wrote|reached only)")


def trained(model, size=0.05):
    """Moves everything that would train."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)


def tuned(config, name="llama", **options):
    return trained(peft.get_peft_model(models.tiny(name, **options), config))


def several(*configs):
    model = peft.get_peft_model(models.tiny(), configs[0], "0")
    for number, config in enumerate(configs[1:], 1):
        model.add_adapter(str(number), config)
    model.base_model.set_adapter([str(number) for number in range(len(configs))])
    trained(model).base_model.set_adapter(["0", "1"])
    return model


def added_by_transformers():
    model = models.tiny()
    model.add_adapter(lora(target_modules=["q_proj"]))
    return trained(model)


def then(model, method):
    getattr(model.base_model, method)()
    return model


TIED = {"tie_word_embeddings": True}
CASES = {
    "lora": lambda: tuned(lora(use_rslora=True)),
    "dora": lambda: tuned(lora(use_dora=True)),
    "bias": lambda: tuned(lora(target_modules=["q_proj"], lora_bias=True), "qwen2"),
    "conv1d": lambda: tuned(lora(fan_in_fan_out=True, use_dora=True), "gpt2"),
    "saved head": lambda: tuned(lora(modules_to_save=["lm_head", "norm"]), **TIED),
    "embedding": lambda: tuned(lora(target_modules=["embed_tokens"]), **TIED),
    "tokens": lambda: tuned(lora(trainable_token_indices=[4, 9]), **TIED),
    "experts": lambda: tuned(
        lora(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
        "mixtral",
    ),
    "ia3": lambda: tuned(peft.IA3Config(), "qwen2"),
    "two of three": lambda: several(lora(), lora(target_modules=["v_proj"]), lora()),
    "two doras": lambda: several(lora(use_dora=True), lora(use_dora=True)),
    "add_adapter": added_by_transformers,
    "merged": lambda: then(tuned(lora()), "merge_adapter"),
    "disabled": lambda: then(tuned(lora()), "disable_adapter_layers"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_computes_what_the_tuned_one_does(tmp_path, case):
    model = CASES[case]()
    expected, state = logits(model), as_bytes(model.state_dict())
    # With nothing in FP8, no rounding hides a fault of the merge.
    wide = te.Float8CurrentScaling(override_linear_precision=(True, True, True))
    assert te.export(te.convert(model, wide, fuse=False), tmp_path).fp8 == []
    assert relative_error(logits(reopened(tmp_path)), expected) < 1e-5
    assert as_bytes(model.state_dict()) == state
    assert torch.equal(logits(te.revert(model)), expected)
    if case in ("saved head", "embedding"):
        assert not config_of(tmp_path)["tie_word_embeddings"]
        assert model.config.tie_word_embeddings


@pytest.mark.parametrize("format", ["fp8", COMPRESSED])
def test_a_wide_base_is_merged_first_and_rounded_once(tmp_path, format):
    model = tuned(lora(target_modules=["q_proj", "up_proj"]))
    te.export(copy.deepcopy(model).merge_and_unload(), tmp_path / "theirs", format=format)
    result = te.export(te.convert(model), tmp_path / "ours", format=format)
    assert as_bytes(read(tmp_path / "ours")) == as_bytes(read(tmp_path / "theirs"))
    assert result.rounded_again == ()


@pytest.mark.parametrize(
    ("scales", "format", "recipe"),
    [
        ("tile", "fp8", None),
        ("tensor", "fp8", models.CURRENT),
        ("row", COMPRESSED, None),
        ("mx", COMPRESSED, None),
        ("row", "fp8", None),
    ],
)
def test_a_small_update_survives_merging_into_bytes(tmp_path, scales, format, recipe):
    stock = models.tiny(**EVEN | {"intermediate_size": 2048})
    state = published.state_of(stock, scales, weights="_proj.weight")
    base = published.publish(stock.get_submodule(UP).weight, scales)[2]
    model = te.freeze(copy.deepcopy(stock))
    model.load_state_dict(state)
    model = trained(peft.get_peft_model(model, lora(target_modules=["up_proj"])), 1e-3)
    delta = model.base_model.model.get_submodule(UP).get_delta_weight("default").double()
    assert delta.norm() < 0.02 * base.norm()  # where a step of FP8 is 6% to 12%

    result = te.export(model, tmp_path / "first", recipe, format=format)
    assert UP in result.rounded_again
    assert ("at random" in result) == ((scales, format) != ("row", "fp8"))
    loaded = reopened(tmp_path / "first")
    logits(loaded)
    noise = loaded.get_submodule(UP).weight.double() - base - delta
    # The mean of 262,144 independent errors. Rounding to nearest would give about -0.8.
    assert abs((noise * delta).sum() / delta.square().sum()) < 0.03
    assert noise.norm() < 2**-4 * base.norm()

    torch.manual_seed(5)
    te.export(model, tmp_path / "second", recipe, format=format)
    written = as_bytes(read(tmp_path / "first"))
    assert as_bytes(read(tmp_path / "second")) == written
    if (scales, format) != ("row", "fp8"):
        untouched = "model.layers.0.mlp.down_proj.weight"
        assert written[untouched] == as_bytes(state)[untouched]


@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8", torch.bfloat16), (COMPRESSED, torch.float32)]
)
def test_a_small_update_survives_on_a_base_that_was_widened_from_fp8(tmp_path, format, dtype):
    recipe = models.CURRENT if format == "fp8" else ROWS
    stock = models.tiny(**EVEN | {"intermediate_size": 2048})
    model = te.revert(te.freeze(stock, recipe)).to(dtype).float()
    base = model.get_submodule(UP).weight.detach().double()
    model = trained(peft.get_peft_model(model, lora(target_modules=["up_proj"])), 1e-3)
    delta = model.base_model.model.get_submodule(UP).get_delta_weight("default").double()
    assert te.export(model, tmp_path, recipe, format=format).rounded_again == (UP,)
    written = read(tmp_path)
    scale = written.get(f"{UP}.weight_scale", written.get(f"{UP}.weight_scale_inv"))
    noise = written[f"{UP}.weight"].double() * scale - base - delta
    assert abs((noise * delta).sum() / delta.square().sum()) < 0.03


@pytest.mark.parametrize("how", ["load_adapter", "delete_adapter", "key_mapping"])
def test_names_that_only_this_load_used_stay_out_of_the_export(tmp_path, how):
    models.tiny().save_pretrained(tmp_path / "base")
    keys = set(read(tmp_path / "base"))
    if how != "key_mapping":
        tuned(lora()).save_pretrained(tmp_path / "adapter")
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        model.load_adapter(tmp_path / "adapter")
        if how == "delete_adapter":
            model.delete_adapter("default")
    else:
        renamed = {
            k.replace("model.", "net."): v.clone() for k, v in read(tmp_path / "base").items()
        }
        safetensors.torch.save_file(renamed, tmp_path / "base/model.safetensors")
        model = te.from_pretrained(tmp_path / "base", key_mapping={"^net": "model"})
    te.export(model, tmp_path / "out")
    assert {key for key in read(tmp_path / "out") if "scale" not in key} == keys
    assert relative_error(logits(reopened(tmp_path / "out")), logits(model)) < 0.1


def test_a_folder_with_the_adapter_is_refused_since_it_would_count_twice(tmp_path):
    model = tuned(lora())
    model.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        te.export(model, tmp_path)


def test_an_update_beyond_the_scales_is_not_clipped_and_none_changes_no_byte(tmp_path):
    frozen = te.freeze(models.tiny(**EVEN), BLOCKS)
    te.export(frozen, tmp_path / "base")
    model = peft.get_peft_model(frozen, lora())
    assert te.export(model, tmp_path / "untrained").rounded_again == ()
    assert as_bytes(read(tmp_path / "untrained")) == as_bytes(read(tmp_path / "base"))

    layer = trained(model, 1.0).base_model.model.get_submodule(UP)
    te.export(model, tmp_path / "large")
    expected = layer.base_layer.weight + layer.get_delta_weight("default")
    found = reopened(tmp_path / "large").get_submodule(UP).weight
    assert relative_error(found, expected) < 2**-4


def export_sharded(rank, folder):
    model = trained(peft.get_peft_model(te.freeze(models.tiny()), lora(use_dora=True)))
    te.export(model, folder / f"alone-{rank}")
    for unit in (*model.base_model.model.model.layers, model):
        fsdp.fully_shard(unit)
    te.export(model, folder / "fsdp2")
    # PEFT's policy for FSDP1 makes each of the adapter's matrices a unit.
    model = tuned(lora())
    te.export(model, folder / f"wide-{rank}")
    policy = peft.utils.other.fsdp_auto_wrap_policy(model)
    device = torch.get_default_device()
    sharded = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device)
    te.export(sharded, folder / "fsdp1")


def test_ranks_merge_as_one_process_would(tmp_path):
    run_ranks(2, export_sharded, tmp_path)
    assert as_bytes(read(tmp_path / "fsdp2")) == as_bytes(read(tmp_path / "alone-0"))
    assert as_bytes(read(tmp_path / "fsdp1")) == as_bytes(read(tmp_path / "wide-0"))


def test_what_cannot_be_merged_is_named(tmp_path):
    causal = {"task_type": "CAUSAL_LM"}
    for config, message in [
        (peft.PromptTuningConfig(num_virtual_tokens=2, **causal), "'default' is PROMPT_TUNING"),
        (peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, **causal), "ADAPTION_PROMPT"),
        (lora(alora_invocation_tokens=[5], **causal), r"q_proj.*cannot be merged.*aLoRA"),
    ]:
        with pytest.raises(ValueError, match=message):
            te.export(tuned(config), tmp_path)
    attention = nn.Sequential(nn.MultiheadAttention(8, 2))
    with pytest.raises(ValueError, match="0 is PEFT's MultiheadAttention"):
        te.export(peft.get_peft_model(attention, lora(target_modules=["0"])), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_base_is_read_again_where_the_model_was_opened_from_wide_weights(tmp_path):
    models.tiny(**EVEN).save_pretrained(tmp_path / "source")
    wide, opened = (
        trained(peft.get_peft_model(model, lora(init_lora_weights=False)), 0.01)
        for model in (models.tiny(**EVEN), te.from_pretrained(tmp_path / "source"))
    )
    peft.set_peft_model_state_dict(opened, peft.get_peft_model_state_dict(wide))
    te.export(wide.merge_and_unload(), tmp_path / "theirs")
    assert te.export(opened, tmp_path / "ours").rounded_again == ()
    assert as_bytes(read(tmp_path / "ours")) == as_bytes(read(tmp_path / "theirs"))
