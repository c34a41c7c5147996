"""PEFT's adapters in fused blocks, against PEFT's own code."""

import copy
import functools
import math

import families
import models
import peft
import pytest
import seeds
import torch
from oracle import relative_error
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import transformer_fp8 as te

pytestmark = [
    pytest.mark.usefixtures("each_device"),
    pytest.mark.filterwarnings("ignore:fan_in_fan_out"),
    pytest.mark.filterwarnings("ignore:.*scales on sm_.*multiplied as BF16"),
]


def lora(targets="all-linear", **options):
    return peft.LoraConfig(r=4, target_modules=targets, **{"init_lora_weights": False} | options)


def adapted(name="llama", config=None, dtype=torch.float32, **options):
    model = families.build(name, **options).to(dtype)
    seeds.restart()
    return peft.get_peft_model(model, config or lora()).eval()


def fused_calls(model):
    return families.operators(lambda: model(**families.batch(model)))["layer"]


@pytest.mark.parametrize(
    ("name", "targets", "calls"),
    [
        ("llama", "all-linear", 6),
        ("qwen2", ["q_proj", "v_proj"], 4),
        ("gemma3", ["up_proj", "o_proj"], 6),
        ("phi3", "all-linear", 6),
        ("gpt2", "all-linear", 6),
        ("bert", ["query", "intermediate.dense", "output.dense"], 4),
    ],
)
def test_any_targets_stay_fused(name, targets, calls):
    stock = adapted(name, lora(targets, use_rslora=True))
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    assert fused_calls(model) == calls
    families.assert_same(model, stock)


def test_adapters_added_after_convert_and_several_disabled_or_merged_ones_stay_fused():
    pair = []
    for prepare in (lambda model: te.convert(model, families.EXACT), lambda model: model):
        base = prepare(families.build("llama"))
        seeds.restart()
        model = peft.get_peft_model(base, lora()).eval()
        model.add_adapter("second", lora(["k_proj", "down_proj"], lora_alpha=3))
        model.base_model.set_adapter(["default", "second"])
        pair.append(model)
    model, stock = pair
    assert fused_calls(model) == 6
    families.assert_same(model, stock)
    with model.disable_adapter(), stock.disable_adapter(), torch.no_grad():
        assert fused_calls(model) == 4
        assert relative_error(models.loss_of(model), models.loss_of(stock)) < 1e-5
    model.merge_adapter()
    assert fused_calls(model) == 4
    assert relative_error(models.loss_of(model), models.loss_of(stock)) < 1e-5
    assert fused_calls(model.merge_and_unload()) == 4


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora(use_dora=True), "an adapter of the kind DoraLinearVariant"),
        (peft.IA3Config(init_ia3_weights=False), "an adapter of the kind ia3"),
    ],
)
def test_other_adapters_take_the_unfused_path_and_summary_says_so(config, reason):
    stock = adapted(config=config)
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    assert fused_calls(model) == 0
    assert reason in te.summary(model)
    families.assert_same(model, stock)


def test_dropout_has_pefts_mean_and_spread_and_its_mask_is_used_again_in_backward():
    stock = adapted(config=lora(["down_proj"], lora_dropout=0.25)).train()
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    mlp, stock_mlp = (m.base_model.model.model.layers[0].mlp for m in (model, stock))
    rows = 4096
    input = torch.randn(1, 128).expand(rows, 128)
    found, expected = mlp(input), stock_mlp(input)
    assert (found.mean(0) - expected.mean(0)).norm() < 6 * expected.std(0).norm() / math.sqrt(rows)
    assert relative_error(found.std(0), expected.std(0)) < 6 / math.sqrt(rows)

    # The branch is linear in its first matrix, so that matrix times its gradient gives the branch.
    down, weights = mlp.down_proj.lora_A["default"].weight, torch.randn_like(found)
    (grad,) = torch.autograd.grad(found, down, weights)
    with model.disable_adapter():
        branch = found - mlp(input)
    assert relative_error((grad * down).sum(), (branch * weights).sum()) < 1e-3


@pytest.mark.parametrize(
    ("recipe", "frozen"), [(models.CURRENT, True), (models.DELAYED, False), (models.FINE[1], True)]
)
def test_training_moves_the_adapters_as_pefts_own_run_does(recipe, frozen):
    start, moves = adapted(config=lora(init_lora_weights=True), dtype=torch.bfloat16).train(), []
    for fuse in (None, True, False):
        model = copy.deepcopy(start)
        if fuse is not None:
            te.convert(model, recipe, fuse=fuse)
            model = te.freeze(model) if frozen else model
            assert fused_calls(model) == (6 if fuse else 0)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        models.train(model, torch.optim.SGD(model.parameters(), 0.01), range(8))
        pairs = zip(model.named_parameters(), start.parameters(), strict=True)
        moves.append({name: now - old for (name, now), old in pairs if old.requires_grad})
    expected, fused, plain = moves
    for name, move in expected.items():
        assert move.any(), name
        assert relative_error(fused[name], move) < 0.5, name
    errors = [sum(relative_error(x[name], expected[name]) for name in x) for x in (fused, plain)]
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_selective_checkpointing_may_keep_a_product_that_an_adapter_adds_to(dtype):
    kept = [torch.ops.transformer_fp8.product.default, torch.ops.aten.mm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    model = te.convert(adapted(dtype=dtype)).train()
    inputs = {"input_ids": models.tokens(), "use_cache": False}
    expected = families.results(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    torch.testing.assert_close(families.results(model, inputs), expected, rtol=0, atol=0)


def test_an_adapted_model_compiles_whole():
    stock = adapted(num_hidden_layers=1)
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    families.assert_same(model, stock, {"input_ids": models.tokens(), "use_cache": False})
