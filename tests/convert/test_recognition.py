"""A module is fused for what its code does, and runs its own code once that changes."""

import copy
import functools
import inspect

import families
import models
import pytest
import reference
import torch
import transformers
from families import calls
from oracle import relative_error
from torch import nn
from transformers.models.llama import modeling_llama as llama

import transformer_fp8 as te

pytestmark = pytest.mark.usefixtures("each_device")
CHANGED = ".*is not what this release knows"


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
    assert calls(te.convert(models.tiny("mixtral"))) == (2, 2, 3)
