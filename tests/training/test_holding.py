"""`hold_casts`: generating from weights that still train."""

import gc
import weakref

import mixtures
import models
import peft
import pytest
import torch

import transformer_fp8 as te
from transformer_fp8._core import codec


@pytest.fixture
def casts(monkeypatch):
    """The weight casts that were made to be kept, as weak references to their bytes."""
    made, cast_weight = [], codec.cast_weight

    def counted(*args, **kwargs):
        cast = cast_weight(*args, **kwargs)
        made.append((weakref.ref(cast.forward.data), weakref.ref(cast.transposed.data)))
        return cast

    monkeypatch.setattr(codec, "cast_weight", counted)
    return made


def logits(model, tokens=4):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    sizes = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    return torch.stack(model.generate(input_ids=models.tokens(), **options, **sizes).logits)


def casts_run(model, tokens):
    with models.profile() as profile:
        logits(model, tokens)
    return sum(event.name.startswith("transformer_fp8::cast") for event in profile.events())


@pytest.mark.filterwarnings("ignore:.*multiplied as BF16")
@pytest.mark.parametrize(
    ("family", "recipe", "weights"),
    [
        ("llama", models.CURRENT, 14),
        ("llama", models.DELAYED, 14),
        ("lora", models.FINE[0], 14),
        ("gpt2", models.FINE[1], 8),
        ("qwen3", models.FINE[2], 14),
    ],
    ids=str,
)
def test_held_casts_change_no_bit_and_are_made_once(family, recipe, weights, casts, backend):
    model = te.convert(models.tiny("llama" if family == "lora" else family).eval(), recipe)
    if family == "lora":
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    expected, without = logits(model), casts_run(model, 1)
    with te.hold_casts(model):
        assert torch.equal(logits(model), expected)
        assert len(casts) == weights
        assert casts_run(model, 1) <= without - weights
        assert all(forward() is not None and transposed() is None for forward, transposed in casts)
    gc.collect()
    assert all(forward() is None for forward, _ in casts)


def test_held_casts_follow_the_weights_and_leave_training_alone():
    model, plain = (te.convert(models.tiny()) for _ in range(2))
    with te.hold_casts(model):
        with te.hold_casts(model), torch.inference_mode():
            before = logits(model)
        for each in (model, plain):
            models.train(each, torch.optim.AdamW(each.parameters(), 0.01, fused=True), [0])
        assert torch.equal(logits(model), logits(plain))
        assert not torch.equal(logits(model), before)
        for each in (model, plain):
            each.load_state_dict(models.tiny(seed=1).state_dict())
        assert torch.equal(logits(model), logits(plain))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("sizes", [{}, {"hidden_size": 40, "intermediate_size": 20}], ids=str)
def test_experts_are_held_in_either_layout_and_at_any_width(family, sizes, casts):
    model = te.convert(mixtures.tiny(family, **sizes).eval(), skip="self_attn")
    expected = logits(model)
    with te.hold_casts(model):
        assert torch.equal(logits(model), expected)
    assert len(casts) == (5 if family == "llama4_text" else 2)  # with its shared expert


@torch.no_grad()
def test_a_grouped_linear_of_any_width_is_held(casts):
    layer, input = te.GroupedLinear(3, 20, 10, recipe=models.CURRENT), torch.randn(9, 20)
    expected = layer(input, [2, 3, 4])
    with te.hold_casts(layer):
        assert torch.equal(layer(input, [2, 3, 4]), expected)
    assert len(casts) == 1


@torch.no_grad()
def test_a_new_weight_at_an_old_address_is_cast_anew():
    layer, input = te.Linear(32, 32, bias=False, recipe=models.CURRENT), torch.randn(4, 32)
    memory, first = layer.weight.detach().numpy(), layer(input)
    with te.hold_casts(layer):
        for factor in (1, 2, 4):
            layer.weight = torch.nn.Parameter(torch.from_numpy(memory))
            assert torch.equal(layer(input), first * factor)
            other = {"weight": torch.from_numpy(memory)}
            memory *= 2
            assert torch.equal(torch.func.functional_call(layer, other, input), first * factor * 2)


def test_only_a_converted_module_can_be_held():
    with pytest.raises(TypeError, match="not 'model'"), te.hold_casts("model"):
        pass
    with pytest.raises(ValueError, match="convert it first"), te.hold_casts(models.tiny()):
        pass
