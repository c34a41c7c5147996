"""`convert(fused_loss=True)`, against the same converted model with transformers' loss."""

import copy
import pickle

import models
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_fp8 as te

WORDS = 88  # like no other size of these models
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "Gemma2": {"final_logit_softcapping": 0.3},
    "Granite": {"logits_scaling": 0.25},
    "Cohere": {"logit_scale": 3.0},
    "Phi": {},  # its head has a bias
    "Mixtral": {"output_router_logits": True, "num_local_experts": 2},
}
# An FP8 backward pass would amplify the last place of the head's gradient.
RECIPE = te.Float8CurrentScaling(override_linear_precision=(False, True, True))
pytestmark = pytest.mark.filterwarnings("ignore:transformer_fp8. an expert gets fewer")


def pair(family="Llama", adapt=lambda model: model):
    def build(fused):
        kind = getattr(transformers, f"{family}ForCausalLM")
        torch.manual_seed(0)
        model = adapt(kind(kind.config_class(**SIZES, **FAMILIES[family])))
        return te.convert(model, RECIPE, fused_loss=fused)

    return build(True), build(False)


def batch():
    tokens = models.tokens()
    labels = tokens.clone()
    labels[0, :5] = -100
    return {"input_ids": tokens, "labels": labels, "use_cache": False}


class WholeLogits(TorchDispatchMode):
    """Notices the shape that only the stock head gives."""

    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen |= getattr(result, "shape", None) == (2, 12, WORDS)
        return result


def assert_same_step(fused, plain, skips=True, loss_of=lambda output: output.loss, **options):
    with WholeLogits() as watcher:
        ours = loss_of(fused(**batch(), **options))
        ours.backward()
    theirs = loss_of(plain(**batch(), **options))
    theirs.backward()
    assert watcher.seen != skips
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
    for (name, mine), other in zip(fused.named_parameters(), plain.parameters(), strict=True):
        assert (mine.grad is None) == (other.grad is None), name
        if other.grad is not None:
            assert (mine.grad - other.grad).norm() <= 1e-5 * other.grad.norm() + 1e-9, name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_the_stock_loss_and_gradients(family):
    fused, plain = pair(family)
    assert "Fused: the loss." in te.summary(fused)
    assert_same_step(fused, plain)


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"num_items_in_batch": 50, "shift_labels": models.tokens(1)},
        {"return_dict": False},
    ],
)
def test_the_loss_takes_transformers_keywords(options):
    assert_same_step(*pair(), loss_of=lambda output: output[0], **options)


def test_skipped_logits_can_be_read_and_trained_on_until_backward():
    def with_a_penalty(output):
        with torch.no_grad():
            assert output.logits.argmax(-1).shape == (2, 12)
        return (
            output.loss + F.log_softmax(output.logits, -1)[:, 1:].mean() + (1 - output.logits).sum()
        )

    fused, plain = pair("Gemma2")
    assert_same_step(fused, plain, skips=False, loss_of=with_a_penalty)
    output = fused(**batch())
    output.loss.backward()
    assert output.logits.shape == (2, 12, WORDS)
    with pytest.raises(RuntimeError, match=r"fused_loss=True.* after backward"):
        output.logits.sum()


def test_skipped_logits_take_writes_and_are_never_stale():
    fused, plain = pair()
    ours, stale, theirs = fused(**batch()), fused(**batch()), plain(**batch())
    for logits in (ours.logits, theirs.logits):
        logits /= 2
        logits += 1
    torch.testing.assert_close(ours.logits[...], theirs.logits)
    torch.nn.init.zeros_(fused.lm_head.weight)
    assert stale.logits.dim() == 3
    with pytest.raises(RuntimeError, match="weight has changed"):
        stale.logits.sum()


def test_evaluation_generation_and_fp8_off_are_unchanged():
    fused, plain = pair()
    with te.fp8_autocast(enabled=False):
        assert torch.equal(fused(**batch()).loss, plain(**batch()).loss)
    assert torch.equal(fused(models.tokens()).logits, plain(models.tokens()).logits)
    assert str(te.compare(plain, fused, **batch())) == str(te.compare(plain, plain, **batch()))
    ours, theirs = fused.eval()(**batch()), plain.eval()(**batch())
    assert type(ours.logits) is torch.Tensor
    assert torch.equal(ours.loss, theirs.loss)
    generated = (model.generate(models.tokens(), max_new_tokens=3) for model in (fused, plain))
    assert torch.equal(*generated)


def with_lora(**options):
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    return lambda model: peft.get_peft_model(model, config)


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_with_lora_and_recomputation(saved):
    both = pair("Phi", with_lora(target_modules=["q_proj", "fc1"], modules_to_save=saved))
    for model in both:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(*both)


def hooked(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
    return model


def own_loss(model):
    model.loss_function = lambda logits, *_, **__: logits.square().mean()
    return model


def negated(model):
    model.logit_scale = -1.0
    return model


@pytest.mark.parametrize(
    ("adapt", "reason"),
    [
        (hooked, "hooks"),
        (own_loss, "loss_function of its own"),
        (negated, "does more with the logits"),
        (with_lora(target_modules=["lm_head"]), "peft.tuners"),
    ],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings", "ignore:Model with `tie_word")
def test_what_cannot_be_fused_warns_and_stays_right(adapt, reason):
    fused, plain = pair("Cohere", adapt)
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same_step(fused, plain, skips=False)
    assert type(fused(**batch()).logits) is torch.Tensor


def test_copies_freezing_and_reverting():
    fused, plain = pair()
    assert_same_step(pickle.loads(pickle.dumps(fused)), copy.deepcopy(plain))
    frozen = pickle.loads(pickle.dumps(te.freeze(fused)))
    assert_same_step(frozen, te.freeze(plain))
    assert type(te.convert(frozen, RECIPE)) is type(plain)
    assert type(te.revert(fused)) is transformers.LlamaForCausalLM
    assert not [name for name in vars(fused) if name.startswith("_fp8")]


def test_compiles_as_one_graph():
    fused, plain = pair("Gemma2")
    output = torch.compile(fused, fullgraph=True, backend="aot_eager")(**batch())
    with pytest.raises(RuntimeError, match=r"under torch\.compile"):
        output.logits.sum()
    output.loss.backward()
    plain(**batch()).loss.backward()
    torch.testing.assert_close(fused.lm_head.weight.grad, plain.lm_head.weight.grad)


def test_a_model_without_such_a_loss_is_refused_untouched():
    model = models.tiny("bert")
    with pytest.raises(ValueError, match="BertForSequenceClassification holds none"):
        te.convert(model, fused_loss=True)
    assert te.summary(model).fp8_share == 0
    assert "a loss of its own" in te.summary(te.convert(models.tiny("t5"), fused_loss=True))


def test_a_compiled_fallback_warns_too():
    model = own_loss(te.convert(models.tiny(num_hidden_layers=1), fused_loss=True))
    with pytest.warns(RuntimeWarning, match="loss_function of its own"):
        torch.compile(model, fullgraph=True, backend="eager")(**batch())
