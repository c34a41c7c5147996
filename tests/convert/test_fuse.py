"""Fused blocks beside the other features, and beside other people's hooks and patches."""

import contextlib
import copy
import functools
import gc
import inspect
import weakref

import families
import models
import pytest
import reference
import torch
import transformers
from oracle import relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama as llama

import transformer_fp8 as te

pytestmark = [
    pytest.mark.usefixtures("each_device"),
    pytest.mark.filterwarnings("ignore:.*scales on sm_.*multiplied as BF16"),
]
CHANGED = ".*is not what this release knows"


def calls(model):
    found = families.operators(lambda: models.loss_of(model))
    return found["layer"], found["linear"], found["norm"]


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


def _scaled(function):
    @functools.wraps(function, updated=())
    def patched(*args, **kwargs):
        output = function(*args, **kwargs)
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    return patched


@pytest.mark.filterwarnings(f"ignore:{CHANGED}")
@pytest.mark.parametrize("before_convert", [True, False])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (llama.LlamaMLP, "forward"),
        (llama.LlamaRMSNorm, "forward"),
        (llama.LlamaAttention, "forward"),
        (llama.LlamaDecoderLayer, "forward"),
        (type(transformers.activations.ACT2FN["silu"]), "forward"),
        (llama, "apply_rotary_pos_emb"),
        (llama, "rotate_half"),
    ],
)
def test_patched_code_is_honoured(owner, name, before_convert, monkeypatch):
    stock = families.build("llama")
    model = copy.deepcopy(stock)
    if not before_convert:
        te.convert(model, families.EXACT)
    monkeypatch.setattr(owner, name, _scaled(getattr(owner, name)))
    if before_convert:
        te.convert(model, families.EXACT)
    families.assert_same(model, stock)
    assert "Not fused" in te.summary(model)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *(("llama", path) for path in ("mlp", "self_attn", "input_layernorm", "mlp.up_proj")),
        *(("gpt2", path) for path in ("ln_1", "attn.c_attn")),
    ],
)
def test_a_patch_of_the_class_that_a_converted_module_has_is_called(name, path, monkeypatch):
    model, seen = te.convert(models.tiny(name)), []
    block = model.transformer.h[0] if name == "gpt2" else model.model.layers[0]
    module = block.get_submodule(path)
    forward = type(module).forward

    @functools.wraps(forward)
    def patched(self, *args, **kwargs):
        seen.append(self)
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(type(module), "forward", patched)
    models.loss_of(model)
    assert module in seen
    assert "Not fused" in te.summary(model)


def test_an_attention_function_of_the_users_can_tell_which_module_it_has(monkeypatch):
    model, seen = te.convert(models.tiny(attn_implementation="eager")), []
    places = {block.self_attn: place for place, block in enumerate(model.model.layers)}
    attend = llama.eager_attention_forward

    def noting(module, *args, **kwargs):
        module.note = "set"
        seen.append((isinstance(module, llama.LlamaAttention), places[module]))
        return attend(module, *args, **kwargs)

    monkeypatch.setattr(llama, "eager_attention_forward", noting)
    assert calls(model) == (4, 2, 1)
    assert seen == [(True, 0), (True, 1)]
    assert [attention.note for attention in places] == ["set", "set"]


class _ReadsItsNorm(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        normed = self.input_layernorm(hidden_states)
        hidden_states = hidden_states + self.self_attn(normed, **kwargs)[0] * torch.tanh(normed)
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class _SharesItsNorm(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        normed = self.input_layernorm(hidden_states)
        attended, _ = self.self_attn(normed, **kwargs)
        return (
            attended
            + self.mlp(normed)
            + hidden_states
            + self.post_attention_layernorm(attended) * 2
        )


class _Parallel(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        normed = self.input_layernorm(hidden_states)
        attended, _ = self.self_attn(normed, **kwargs)
        return self.mlp(normed) + 0.5 * hidden_states + attended + hidden_states


class _AddsItsNorm(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        normed = self.input_layernorm(hidden_states)
        attended, _ = self.self_attn(normed, **kwargs)
        return (normed + hidden_states) + (attended + normed) + self.mlp(normed)


@pytest.mark.parametrize(
    ("kind", "norms"), [(_ReadsItsNorm, 5), (_SharesItsNorm, 5), (_Parallel, 1), (_AddsItsNorm, 3)]
)
def test_a_changed_block_is_fused_only_as_far_as_its_code_allows(kind, norms):
    stock = families.build("llama")
    for block in stock.model.layers:
        block.__class__ = kind
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    families.assert_same(model, stock)
    assert calls(model) == (4, 2, norms)
    assert (f"the code of {kind.__name__} is not" in te.summary(model)) == (norms == 5)


def test_a_block_that_a_release_of_transformers_has_changed_warns(monkeypatch):
    monkeypatch.setattr(llama.LlamaDecoderLayer, "forward", _ReadsItsNorm.forward)
    with pytest.warns(RuntimeWarning, match="LlamaDecoderLayer is not what this release knows"):
        te.convert(models.tiny())


class _Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(32)), 1e-5, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


class _MLP(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(32, 32) for _ in range(3))
        self.act_fn = activation

    def forward(self, hidden):
        return self.down_proj(self.up_proj(hidden) * self.act_fn(self.gate_proj(hidden)))


def _rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


@pytest.mark.parametrize(
    ("formula", "is_standard"),
    [
        (lambda x, gain, eps: _rms(x, eps) * gain, True),
        (lambda x, gain, eps: _rms(x - x.mean(-1, keepdim=True), eps) * (1 + gain), True),
        (lambda x, gain, eps: x / (x.square().mean(-1, keepdim=True).sqrt() + eps) * gain, False),
        (lambda x, gain, eps: _rms(x.clamp(-200, 200), eps) * gain, False),
        (lambda x, gain, eps: _rms(x, 1e-5) * gain, False),
        (lambda x, gain, eps: x * (_rms(x, eps) / x).detach() * gain, False),
        (lambda x, gain, eps: _rms(x, eps) * gain.detach(), False),
        (lambda x, gain, eps: _rms(x.unflatten(-1, (2, 16)), eps).flatten(-2) * gain, False),
    ],
)
def test_a_norm_in_any_model_is_known_by_what_it_does(formula, is_standard):
    stock = reference.randomise(nn.Sequential(_Norm(formula), nn.Linear(32, 32)))
    model, input = te.convert(copy.deepcopy(stock), families.EXACT), torch.randn(5, 32)
    assert families.operators(lambda: model(input))["norm"] == is_standard
    assert relative_error(model(input), stock(input)) < 1e-5


@pytest.mark.parametrize(
    ("activation", "is_standard"),
    [
        *((kind(), True) for kind in (nn.GELU, nn.SiLU, nn.ReLU, nn.Sigmoid)),
        (nn.GELU("tanh"), True),
        (torch.nn.functional.silu, True),
        *((kind(), False) for kind in (nn.ReLU6, nn.Mish, nn.LeakyReLU, nn.PReLU)),
        (nn.Sequential(nn.GELU(), nn.Dropout()).eval(), False),
        (nn.RReLU(0.0, 1e-3).eval(), False),
    ],
)
def test_an_mlp_in_any_model_is_known_by_what_it_does(activation, is_standard):
    stock = reference.randomise(_MLP(activation)).to(torch.get_default_device())
    model, input = te.convert(copy.deepcopy(stock), families.EXACT), torch.randn(5, 32)
    assert families.operators(lambda: model(input))["layer"] == is_standard
    assert relative_error(model(hidden=input), stock(input)) < 1e-5
    assert relative_error(model(input), stock(input)) < 1e-5
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)


class _NotesItsOutput(_MLP):
    def forward(self, x):
        self.output = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return self.output


class _MayMask(_MLP):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(hidden * getattr(self, "mask", 1))


class _Registered(_MLP):
    def __init_subclass__(cls):
        raise ValueError("this name is taken")


def _broadcast_gate(activation):
    mlp = _MLP(activation)
    mlp.gate_proj = nn.Linear(32, 1)
    return mlp


@pytest.mark.parametrize("build", [_NotesItsOutput, _MayMask, _Registered, _broadcast_gate])
def test_an_mlp_that_may_do_more_than_a_probe_sees_runs_its_own_code(build):
    model = te.convert(build(nn.SiLU()))
    found = families.operators(lambda: model(torch.randn(5, 32)))
    assert (found["layer"], found["linear"]) == (0, 3)


class _ScaledNorm(_Norm):
    def __init__(self):
        super().__init__(None)
        self.scale = 1.0

    def forward(self, x):
        return self.scale * self.weight * _rms(x, self.eps)


def test_settings_that_change_after_convert_are_honoured():
    stock, input = (
        reference.randomise(nn.Sequential(_ScaledNorm(), _MLP(nn.GELU()))),
        torch.randn(5, 32),
    )
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    assert "Not fused" not in te.summary(model)
    for norm, mlp in (model, stock):
        norm.scale, mlp.act_fn.approximate = 3.0, "tanh"
    assert relative_error(model(input), stock(input)) < 1e-6
    assert te.summary(model).count("changed since convert") == 2


@pytest.mark.parametrize("gain", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, gain, eps: gain * _rms(x.float(), eps).to(x.dtype),
        lambda x, gain, eps: (gain * _rms(x.float(), eps)).to(x.dtype),
        lambda x, gain, eps: gain * _rms(x.float(), eps).to(gain.dtype),
        lambda x, gain, eps: gain * _rms(x.float(), eps),
    ],
)
def test_a_fused_norm_gives_the_dtype_that_its_own_code_does(formula, dtype, gain, each_device):
    stock, input = _Norm(formula).to(gain), torch.randn(5, 32, dtype=dtype)
    norm, _ = te.convert(nn.Sequential(copy.deepcopy(stock), nn.Linear(32, 32)))
    with torch.autocast(each_device, torch.bfloat16):
        assert norm(input).dtype == stock(input).dtype


def test_a_model_that_the_table_does_not_name_is_fused_where_it_is_standard():
    config = transformers.CohereConfig(**families.CAUSAL["llama"][1])
    stock = reference.randomise(transformers.CohereForCausalLM(config)).eval()
    model = te.convert(copy.deepcopy(stock), families.EXACT)
    families.assert_same(model, stock)
    assert calls(model) == (4, 2, 3)
    with pytest.warns(RuntimeWarning, match="reached only"):
        assert calls(te.convert(models.tiny("mixtral"))) == (2, 2, 3)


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
    stock = families.build(name)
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
