"""`transformer-fp8 estimate`, against arithmetic on a config and against steps that really run."""

import json
import re
import sys

import huggingface_hub
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from transformer_fp8._cli import main
from transformer_fp8._estimate import depth

HIDDEN, FFN, KEYS, WORDS, TOKENS = 64, 128, 32, 96, 32
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": WORDS,
    "max_position_embeddings": TOKENS,
}
# The inputs and outputs of a Llama block's linear layers.
PROJECTIONS = [(HIDDEN, n) for n in (HIDDEN, KEYS, KEYS, HIDDEN, FFN, FFN)] + [(FFN, HIDDEN)]
BLOCK = sum(inputs * outputs for inputs, outputs in PROJECTIONS)
WEIGHTS = 2 * (BLOCK + 2 * HIDDEN) + 2 * WORDS * HIDDEN + HIDDEN


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)


def saved(kind="llama", folder="model", **options):
    options = SIZES | {"num_hidden_layers": 2} | options
    transformers.AutoConfig.for_model(kind, **options).save_pretrained(folder)
    return folder


@pytest.fixture
def estimate(capsys):
    def run(*arguments, recipe="delayed"):
        assert main(["estimate", *arguments, "--json", f"--recipes={recipe}"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_products_are_those_of_a_real_step_and_the_blocks_run_in_fp8(estimate):
    report = estimate(saved(), "--batch=3")
    config = transformers.AutoConfig.from_pretrained("model")
    model, ids = transformers.LlamaForCausalLM(config), torch.zeros(3, TOKENS, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    counts = counter.get_flop_counts()["Global"]
    stock, ours = report["results"]
    assert report["parameters"] == WEIGHTS
    assert stock["product_flops"] == counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.bmm, 0)
    assert (stock["fp8_flops"], ours["fp8_flops"]) == (0, 6 * 3 * TOKENS * 2 * BLOCK)
    assert ours["estimated_speed"] == pytest.approx(stock["estimated_ms"] / ours["estimated_ms"])


def test_experts_are_priced_in_fp8_with_their_padding(estimate):
    _, ours = estimate(saved("mixtral", num_local_experts=4, num_experts_per_tok=2))["results"]
    expert, rows = 3 * HIDDEN * FFN, 2 * TOKENS + 4 * 16
    assert ours["fp8_flops"] == 6 * 2 * (TOKENS * (BLOCK - expert) + rows * expert)


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_lora_on_a_mixture_is_estimated(estimate, kind):
    folder = saved(kind, num_local_experts=4, intermediate_size_mlp=FFN)
    full, tuned = (estimate(folder, *extra)["results"][1] for extra in ((), ("--lora=4",)))
    assert 0.5 * full["fp8_flops"] < tuned["fp8_flops"] < 0.7 * full["fp8_flops"]


def test_the_state_is_18_bytes_a_weight_and_ranks_share_it(estimate):
    one, four = (estimate(saved(), f"--ranks={n}")["results"][0]["memory"] for n in (1, 4))
    assert one.pop("activations") == four.pop("activations")
    assert one == {"weights": 6 * WEIGHTS, "gradients": 4 * WEIGHTS, "optimizer": 8 * WEIGHTS}
    # Two blocks are gathered, which here is all of them.
    assert four == {"weights": 3 * WEIGHTS, "gradients": WEIGHTS, "optimizer": 2 * WEIGHTS}


def test_our_optimizer_takes_6_bytes_a_weight_or_4_and_leaves_stock_alone(estimate):
    stock, ours = estimate(saved(), "--optimizer=fp8")["results"]
    norms = 5 * HIDDEN
    state = 8 * norms + (WEIGHTS - norms) * 66 // 32
    expected = {"weights": 2 * WEIGHTS, "gradients": 2 * WEIGHTS, "optimizer": state}
    assert expected.items() <= ours["memory"].items()
    assert stock["memory"]["optimizer"] == 8 * WEIGHTS
    options = "--optimizer=fp8", "--remainders", "--step-in-backward", "--ranks=2"
    memory = estimate("model", *options)["results"][1]["memory"]
    assert (memory["gradients"], memory["optimizer"]) == (0, (state + 2 * WEIGHTS) // 2)


def test_the_fused_loss_has_the_same_products_and_not_the_logits(estimate):
    saved(vocab_size=128_000)
    plain, fused = (
        estimate("model", "--batch=512", *x)["results"][1] for x in ([], ["--fused-loss"])
    )
    logits = 512 * TOKENS * 128_000
    assert fused["product_flops"] == plain["product_flops"]
    assert fused["memory"]["activations"] < logits / 2 < 8 * logits < plain["memory"]["activations"]


@pytest.mark.parametrize(
    ("targets", "layers"), [([], PROJECTIONS), (["--lora-targets", "k_proj"], [(HIDDEN, KEYS)])]
)
def test_lora_trains_only_its_adapters(estimate, targets, layers):
    adapters = 2 * 4 * sum(map(sum, layers))
    for result in estimate(saved(), "--lora=4", *targets)["results"]:
        assert result["memory"]["gradients"] == 4 * adapters
        assert result["memory"]["weights"] == 2 * WEIGHTS + 4 * adapters


def test_checkpointing_trades_memory_for_a_forward_pass_less_its_last_product(estimate):
    plain, again = (estimate(saved(), *more)["results"][0] for more in ([], ["--checkpointing"]))
    assert again["product_flops"] - plain["product_flops"] == 4 * TOKENS * (BLOCK - FFN * HIDDEN)
    assert again["memory"]["activations"] < plain["memory"]["activations"]


def test_two_shallow_copies_give_what_the_whole_model_does(estimate, monkeypatch):
    kinds = ["sliding_attention", "full_attention"] * 4
    folder = saved(
        "qwen3", num_hidden_layers=8, layer_types=kinds, use_sliding_window=True, sliding_window=8
    )
    depths, cut_to = [], depth.cut_to
    monkeypatch.setattr(depth, "cut_to", lambda model, n: depths.append(n) or cut_to(model, n))
    extrapolated = estimate(folder)["results"]
    assert depths[:2] == [2, 4]
    monkeypatch.setattr(depth, "depths_for", lambda model: None)
    for short, full in zip(extrapolated, estimate(folder)["results"], strict=True):
        for figure in ("launches", "bytes", "product_flops", "estimated_ms", "peak_bytes"):
            assert short[figure] == pytest.approx(full[figure]), figure


def test_it_names_the_layers_that_are_too_small(estimate):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    folder = saved(**sizes, head_dim=128, num_key_value_heads=1, num_hidden_layers=1)
    layers = estimate(folder, "--tokens=8192")["layers"]
    small = {name for layer in layers if layer["too_small"] for name in layer["names"]}
    assert small == {f"model.layers.*.self_attn.{name}_proj" for name in "kv"}


def test_the_stock_layer_is_within_a_tenth_of_its_published_time(estimate):
    stock, ours = estimate("layer:4096x16384x32")["results"]
    # Transformer Engine's getting-started guide, on an H100.
    assert stock["estimated_ms"] == pytest.approx(35.71, rel=0.1)
    assert ours["fp8_flops"] == stock["product_flops"] == 6 * 8 * 2048 * 12 * 4096**2


DOCUMENTS = "--documents=8192,4096,4x2048,8x1024,4x512,6x256,4x128"


@pytest.mark.parametrize(
    ("arguments", "pairs", "most_ms"),
    [
        (["--tokens=32768", "--batch=1", "--window=4096"], 32768 * 4096 - 4096 * 4095 // 2, 57),
        ([DOCUMENTS], 55_296_000, 48),
        ([DOCUMENTS, "--pack"], 55_296_000, 48),
    ],
)
def test_a_window_or_packing_costs_no_more_than_transformer_engine_would(
    estimate, arguments, pairs, most_ms
):
    """Its times are estimates too, from the same rates and just the pairs that are needed."""
    for result in (results := estimate("layer:llama-3-8b", *arguments)["results"]):
        # Seven products, at no more than 540 TFLOP/s.
        assert result["groups"]["attention"]["estimated_ms"] > 7 * 2 * 4096 * pairs / 540e9
    assert round(results[1]["estimated_ms"]) <= most_ms


def test_the_tables_say_that_they_are_estimates_and_from_which_rates(capsys):
    arguments = [f"{saved()}/config.json", "--recipes", "mx", "--operators"]
    assert main(["estimate", *arguments]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for words in ("ESTIMATE for one H100", "1300 TFLOP/s", "3.00 TB/s", "no FP8 product for mx"):
        assert words in printed
    assert not re.search(r"(?<!est\. )\bms\b", printed)


def test_a_hub_name_needs_only_its_config(estimate, tmp_path):
    repository, commit = tmp_path / "hub/models--someone--tiny", "0" * 40
    saved(folder=repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert estimate("someone/tiny")["parameters"] == WEIGHTS


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["estimate", *arguments])
    printed, error = capsys.readouterr()
    assert printed == ""
    return error.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./absent"], "no config file at 'absent'"),
        (["."], "no config file at 'config.json'"),
        ([""], "''"),
        (["someone/absent"], "'someone/absent'"),
        (["layer:64x128"], "'layer:64x128': a layer must look like"),
        (["layer:64x128x5"], "hidden size (64) is not a multiple of the heads (5)"),
        (["layer:64x128x4", "--lora=4"], "--lora needs a whole model"),
        (["layer:64x128x4", "--documents=8,0x4"], "not '0'"),
        (["layer:64x128x4", "--documents=70000x1"], "'70000x1' is over 65,535 documents"),
        (["layer:64x128x4", "--documents=8", "--batch=2"], "no room for --batch"),
        (["layer:64x128x4", "--pack"], "--pack needs --documents"),
        (["model", "--remainders"], "--remainders needs --optimizer"),
        (["layer:64x128x4", "--fused-loss"], "--fused-loss needs a whole model"),
        (["model", "--window=8"], "--window needs a lone layer"),
        (["model", "--card=A100"], "not 'A100'"),
        (["model", "--tokens=0"], "not '0'"),
        (["model", "--ranks=-2"], "not '-2'"),
        (["model", "--tokens=9999999"], "9999999 tokens is over the limit"),
        (["model", "--recipes", "fp4"], "'fp4'"),
        (["model", "--lora-targets", "q_proj"], "q_proj needs --lora"),
        (["model", "--lora=4", "--lora-targets", "q_proj", "qproj"], "no layer is called 'qproj'"),
    ],
)
def test_bad_input_ends_in_one_line_that_names_it(capsys, arguments, message):
    saved()
    assert message in refusal(capsys, *arguments)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "not a valid JSON"),
        ('{"model_type": "lama"}', "`lama`"),
        ('{"model_type": "llama", "num_hidden_layers": 100000}', "not 100000"),
        ('{"model_type": "llama", "architectures": ["pipeline"]}', "no model class 'pipeline'"),
        ('{"model_type": "llama", "num_attention_heads": 5}', "(5)"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "custom code"),
    ],
)
def test_a_bad_config_ends_in_one_line_that_says_why(tmp_path, capsys, config, message):
    (tmp_path / "config.json").write_text(config)
    assert message in refusal(capsys, "config.json")


def test_a_missing_package_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert re.search("needs a package.*peft", refusal(capsys, saved(), "--lora=4"))
