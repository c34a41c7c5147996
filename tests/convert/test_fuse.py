"""Fused blocks beside the other features, and beside other people's hooks."""

import contextlib
import copy
import gc
import weakref

import families
import models
import pytest
import torch
from families import calls
from oracle import relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama as llama

import transformer_fp8 as te

pytestmark = [
    pytest.mark.usefixtures("each_device"),
    pytest.mark.filterwarnings("ignore:.*scales on sm_.*multiplied as BF16"),
]


def test_fusion_is_the_default_and_can_be_taken_off_again():
    model = te.convert(models.tiny())
    assert calls(model) == (4, 2, 1)
    for part in ("attention", "MLP", "norm into attention", "norm into MLP", "rotary embedding"):
        assert f"Fused: {part} in 2 of 2 blocks." in te.summary(model)
    assert calls(te.convert(model, fuse=False)) == (0, 14, 0)
    assert "used" not in te.summary(model)
    assert type(model.model.layers[0]) is llama.LlamaDecoderLayer


@pytest.mark.parametrize("recipe", [models.CURRENT, models.DELAYED, *models.FINE], ids=repr)
def test_every_recipe_gives_each_layer_the_figures_that_it_has_unfused(recipe):
    stock, figures, metas = families.build("qwen2").train(), [], []
    for fuse in (True, False):
        model = te.convert(copy.deepcopy(stock), recipe, fuse=fuse)
        with te.Monitor(model) as monitor:
            optimizer = torch.optim.SGD(model.parameters(), 0.0)
            models.train(model, optimizer, [0])
            figures.append({k: v for k, v in monitor.step().items() if k.endswith("/amax")})
        metas.append([m.fp8_meta for m in model.modules() if isinstance(m, te.Linear)])
        assert "not called" not in te.summary(model)
    assert len(figures[0]) == 14 * 3 + 1
    assert figures[0] == pytest.approx(figures[1], rel=0.3)
    for fused, plain in zip(*metas, strict=True) if recipe.delayed() else ():
        for side in ("scaling_fwd", "scaling_bwd"):
            torch.testing.assert_close(fused[side].scale, plain[side].scale, rtol=0.3, atol=0)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("self_attn.k_proj", (3, 5, 2)),
        ("input_layernorm", (4, 2, 2)),
        ("self_attn", (4, 2, 2)),
        ("mlp", (4, 2, 2)),
        ("mlp.act_fn", (3, 5, 2)),
        ("mlp.down_proj", (3, 5, 2)),
    ],
)
def test_a_hook_added_later_is_never_skipped(path, expected):
    model, seen = te.convert(models.tiny()), []
    watched = model.model.layers[0].get_submodule(path)
    handle = watched.register_forward_hook(
        lambda _, args, kwargs, output: seen.extend([*args, *kwargs.values()][:1]), with_kwargs=True
    )
    assert calls(model) == expected
    assert [type(input) for input in seen] == [torch.Tensor]
    assert f"because {path.split('.')[-1]} has hooks" in te.summary(model)
    handle.remove()
    assert calls(model) == (4, 2, 1)


@pytest.mark.parametrize("kind", ["forward_pre", "full_backward", "full_backward_pre"])
def test_every_other_kind_of_hook_is_called_too(kind):
    model, seen = te.convert(models.tiny()), []
    register = getattr(model.model.layers[0].mlp.up_proj, f"register_{kind}_hook")
    register(lambda *_: seen.append(kind))
    models.loss_of(model).backward()
    assert seen == [kind]


def test_a_skipped_layer_or_a_global_hook_prevents_fusion():
    model = te.convert(models.tiny(), skip="v_proj")
    assert calls(model) == (2, 6, 3)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert calls(model) == (0, 12, 5)


def test_hugging_faces_output_capturing_works_and_leaves_fusion_on():
    stock, model = (models.tiny(attn_implementation="eager") for _ in range(2))
    te.convert(model, families.EXACT)
    ours, expected = (
        m(models.tokens(), output_attentions=True, output_hidden_states=True)
        for m in (model, stock)
    )
    for key in ("attentions", "hidden_states"):
        assert relative_error(torch.stack(ours[key]), torch.stack(expected[key])) < 1e-5
    assert calls(model) == (4, 2, 1)


def test_convert_draws_no_random_numbers_and_works_in_any_mode():
    model = models.tiny()
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        te.convert(model)
    assert torch.equal(torch.get_rng_state(), before)
    assert calls(model) == (4, 2, 1)


def test_a_fused_model_is_freed_without_the_garbage_collector():
    model = te.convert(models.tiny())
    models.loss_of(model).backward()
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "gpt2"])
def test_under_autocast_the_output_has_stock_dtypes(name, each_device):
    stock = families.build(name)
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    with torch.autocast(each_device, torch.bfloat16):
        found, expected = (
            m(**families.batch(m), output_hidden_states=True) for m in (model, stock)
        )
    assert [x.dtype for x in found.hidden_states] == [x.dtype for x in expected.hidden_states]
    assert relative_error(found.logits, expected.logits) < 4 * torch.finfo(torch.bfloat16).eps


def test_fp8_eval_false_evaluates_with_stock_bits():
    stock = families.build("qwen3").bfloat16()
    model = te.convert(copy.deepcopy(stock), fp8_eval=False)
    assert models.loss_of(copy.deepcopy(model)) == models.loss_of(stock)
    assert calls(model.train())[0] == 4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "bert"])
def test_recomputation_repeats_the_path_of_the_forward_pass(name, reentrant):
    options = (
        {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0} if name == "bert" else {}
    )
    grads = []
    for recomputed in (False, True):
        model = te.convert(families.build(name, **options).train())
        if recomputed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with te.fp8_autocast(enabled=False):
            loss = models.loss_of(model, 1)
        loss = loss + models.loss_of(model, 2)
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            loss.backward()
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert relative_error(*grads) < 1e-6


@pytest.mark.parametrize("hooked_first", [True, False])
def test_two_passes_that_differ_in_their_hooks_are_each_recomputed_as_they_ran(hooked_first):
    grads = []
    for recomputed in (False, True):
        model, loss = te.convert(models.tiny()), 0
        if recomputed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for hooked in (hooked_first, not hooked_first):
            with contextlib.ExitStack() as stack:
                for module in model.model.layers[0].modules() if hooked else ():
                    stack.enter_context(module.register_forward_hook(lambda *_: None))
                loss = loss + models.loss_of(model, hooked)
        loss.backward()
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert relative_error(*grads) < 1e-6


def test_checkpointing_does_not_repeat_a_blocks_last_product():
    model = te.convert(models.tiny(num_hidden_layers=1))
    block, hidden = model.model.layers[0], torch.randn(2, 12, 32, requires_grad=True)
    tables = model.model.rotary_emb(hidden, torch.arange(12)[None])

    def products(run):
        loss = run(lambda x: block(x, position_embeddings=tables), hidden).sum()
        found = families.operators(loss.backward)
        return sum(count for name, count in found.items() if "product" in name)

    plain = products(lambda function, x: function(x))
    assert plain == 14
    assert products(lambda *args: checkpoint(*args, use_reentrant=False)) == plain + 6


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_a_fused_model_compiles_whole(name):
    stock = families.build(name, num_hidden_layers=1)
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    families.assert_same(model, stock, {"input_ids": models.tokens(), "use_cache": False})


def test_frozen_weights_stay_fused():
    stock = families.build("llama")
    fused = te.freeze(te.convert(copy.deepcopy(stock)))
    plain = te.freeze(te.convert(copy.deepcopy(stock), fuse=False))
    assert (calls(fused), calls(plain)) == ((4, 2, 1), (0, 14, 0))
    families.assert_same(fused, plain, tolerance=0.02)


def test_a_weight_that_is_not_trained_is_measured_once_and_a_change_is_still_seen():
    layer, input = te.convert(nn.Linear(32, 32)).requires_grad_(False), torch.randn(8, 32)
    trained = copy.deepcopy(layer).requires_grad_(True)
    assert [families.operators(lambda: layer(input))["cast"] for _ in range(2)] == [3, 2]
    for factor in (1, 100, 1e-4):
        for module in (layer, trained):
            module.weight.data.mul_(factor)  # which leaves its version as it was
        assert torch.equal(layer(input), trained(input))


def test_modules_that_the_model_keeps_in_fp32_are_left_alone():
    model = te.convert(models.tiny("t5"))
    notes = {layer.name.rpartition(".")[2]: layer.note for layer in te.summary(model).layers}
    assert notes["wo"] == "the model keeps it in FP32"
    assert notes["wi"] == repr(models.CURRENT)


def test_compare_judges_the_fused_path(monkeypatch):
    stock, model = families.build("llama"), te.convert(families.build("llama"))
    report = te.compare(stock, model, models.tokens())
    assert (report.ok, report.fused_modules, len(report.layers)) == (True, 3, 14)

    mlp = model.model.layers[1].mlp
    mlp._fp8_fusion = mlp._fp8_fusion._replace(activation="relu")  # as a wrong kernel would
    report = te.compare(stock, model, models.tokens())
    assert [(x.cause, x.layer) for x in report.findings] == [("fused path", "model.layers.1")]
    assert te.compare(stock, te.convert(model, **report.remedy), models.tokens()).ok
