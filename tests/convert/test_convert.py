import copy
import pickle

import accelerate
import models
import oracle
import pytest
import torch
from oracle import E4M3, E5M2, relative_error, through_fp8
from torch import nn
from transformers.pytorch_utils import Conv1D

import transformer_fp8 as te


def notes(model):
    return {layer.name: layer.note for layer in te.summary(model).layers if not layer.fp8}


def inputs_for(name):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    return {
        "input_ids": models.tokens(),
        "labels": torch.tensor([0, 1]) if name == "bert" else models.tokens(),
    }


@pytest.mark.filterwarnings("ignore:transformer_fp8. convert reached only")
@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "qwen3", "gemma", "mixtral", "gpt2", "bert", "t5", "vit"]
)
@pytest.mark.parametrize("recipe", [models.CURRENT, models.DELAYED], ids=repr)
def test_hugging_face_models_convert_and_revert(name, recipe):
    stock, inputs = models.tiny(name).eval(), inputs_for(name)
    model = copy.deepcopy(stock)
    parameters = list(model.parameters())
    assert te.convert(model, recipe) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())

    with torch.profiler.profile() as profile:
        output = model(**inputs)
    expected = stock(**inputs)
    calls = sum(event.name == "transformer_fp8::product" for event in profile.events())
    calls += sum(event.name == "transformer_fp8::expert_layer" for event in profile.events())
    assert calls == sum(layer.fp8 for layer in te.summary(model).layers) > 0
    assert 0 < relative_error(output.logits, expected.logits) < 0.15
    gradients = [
        torch.cat([g.flatten() for g in torch.autograd.grad(result.loss, list(m.parameters()))])
        for m, result in ((model, output), (stock, expected))
    ]
    assert relative_error(*gradients) < 0.25
    head = "classifier" if name in ("bert", "vit") else "lm_head"
    assert notes(model)[head] == "output or classifier head"

    te.revert(model)
    assert [type(module) for module in model.modules()] == [
        type(module) for module in stock.modules()
    ]
    assert [set(vars(module)) for module in model.modules()] == [
        set(vars(module)) for module in stock.modules()
    ]
    assert torch.equal(model(**inputs).logits, expected.logits)


def test_a_conversion_that_reaches_few_weights_warns():
    with pytest.warns(RuntimeWarning, match=r"only \d+% of the weights"):
        model = te.convert(nn.Sequential(nn.Conv1d(8, 8, 3), nn.Linear(8, 8)))
    assert "not a linear layer" in notes(model)["0"]


def test_conv1d_stays_a_conv1d_and_multiplies_exactly(backend):
    layer = te.convert(Conv1D(37, 100))
    layer.bias.data.normal_()
    input, grad = torch.randn(9, 100, requires_grad=True), torch.randn(9, 37)
    output = layer(input)
    output.backward(grad)
    x, w, g = through_fp8(input, E4M3), through_fp8(layer.weight, E4M3), through_fp8(grad, E5M2)
    assert isinstance(layer, Conv1D)
    assert not isinstance(layer, nn.Linear)
    oracle.assert_product(output, x, w, layer.bias)
    oracle.assert_product(input.grad, g, w.t())
    oracle.assert_product(layer.weight.grad, x.t(), g)


def test_an_earlier_optimizer_hooks_and_tied_weights_keep_working():
    model, calls = models.tiny(tie_word_embeddings=True), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    losses = models.train(te.convert(model), optimizer, [0] * 5)
    assert losses == sorted(losses, reverse=True)
    assert len(calls) == 5
    assert model.lm_head.weight is model.model.embed_tokens.weight


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Tagged(nn.Linear):
    def tag(self):
        return "tag"


def test_each_skipped_layer_is_listed_with_its_reason():
    patched = nn.Linear(4, 4)
    patched.forward = lambda input: input
    model = nn.ModuleDict(
        {
            "big": nn.Linear(64, 64),
            "own": Doubling(4, 4),
            "patched": patched,
            "attention": nn.MultiheadAttention(4, 2),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "lazy": nn.LazyLinear(4),
            "wide": nn.Linear(4, 4).double(),
            "moe": nn.ModuleDict({"gate": nn.Linear(4, 2), "experts": nn.Linear(4, 4)}),
            "deep": nn.ModuleDict({"gate": nn.Sequential(nn.Linear(4, 2)), "experts": nn.ReLU()}),
            "mamba": nn.ModuleDict({"x_proj": nn.Linear(4, 4), "dt_proj": nn.Linear(4, 4)}),
            "doge": nn.ModuleDict({"dt_proj": nn.Linear(4, 4)}),
            "lora_A": nn.Linear(4, 2),
            "chosen": nn.Linear(4, 4),
            "norm": nn.LayerNorm(4, elementwise_affine=False),
        }
    )
    reasons = notes(te.convert(model, skip="chosen"))
    expected = {
        "own": "own forward",
        "patched": "replaced",
        "attention.out_proj": "without calling",
        "normed": "parametrized",
        "lazy": "not known",
        "wide": "float64",
        "moe.gate": "router",
        "deep.gate.0": "router",
        "mamba.x_proj": "Mamba",
        "lora_A": "LoRA",
        "chosen": "skip",
    }
    assert all(reason in reasons[name] for name, reason in expected.items())
    assert [name for name, m in model.named_modules() if isinstance(m, te.Linear)] == [
        "big",
        "moe.experts",
        "doge.dt_proj",
    ]


def test_a_plain_subclass_keeps_its_methods_and_can_be_pickled():
    layer, input = te.convert(Tagged(16, 16)), torch.randn(4, 16)
    twin = pickle.loads(pickle.dumps(layer))
    assert (twin.tag(), isinstance(twin, te.Linear)) == ("tag", True)
    assert torch.equal(twin(input), layer(input))
    assert type(te.revert(twin)) is Tagged


@pytest.mark.parametrize(
    "skip", ["*.mlp.*", ["gate_proj", "up_proj", "down_proj"], "mlp", lambda name, _: "mlp" in name]
)
def test_skip_takes_globs_or_a_predicate(skip):
    skipped = notes(te.convert(models.tiny(), skip=skip))
    assert len(skipped) == 7
    assert all("mlp" in name or name == "lm_head" for name in skipped)


def test_a_glob_that_matches_nothing_warns():
    with pytest.warns(RuntimeWarning, match="'q_porj'"):
        te.convert(models.tiny(), skip=["q_porj"])


def test_converting_again_changes_the_recipe_and_what_is_skipped():
    model = te.convert(te.convert(models.tiny(), skip="mlp"), models.DELAYED, skip="self_attn")
    layer = model.model.layers[0]
    assert (layer.mlp.up_proj.recipe, type(layer.self_attn.q_proj)) == (models.DELAYED, nn.Linear)


def test_fp8_eval_false_evaluates_in_high_precision():
    stock, model = models.tiny(), te.convert(models.tiny(), fp8_eval=False)
    assert models.loss_of(model) != models.loss_of(stock)
    assert models.loss_of(model.eval()) == models.loss_of(stock)


def test_the_fast_path_of_nn_transformer_encoder_does_not_bypass_fp8():
    layer = nn.TransformerEncoderLayer(16, 2, 256, 0, batch_first=True)
    model, input = te.convert(nn.TransformerEncoder(layer, 2)).eval(), torch.randn(2, 5, 16)
    mask = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(input, src_key_padding_mask=mask)
    with torch.no_grad():
        assert relative_error(model(input, src_key_padding_mask=mask), expected) < 1e-3
    assert te.revert(model).layers[0].activation_relu_or_gelu == 1


@pytest.mark.parametrize("recipe", [models.CURRENT, models.DELAYED], ids=repr)
def test_fp8_really_runs_under_offload_hooks_and_init_weights_keeps_weights(tmp_path, recipe):
    models.tiny().save_pretrained(tmp_path)
    expected = models.loss_of(te.convert(models.tiny(), recipe))
    loaded = te.convert(type(models.tiny()).from_pretrained(tmp_path), recipe)
    loaded.init_weights()
    assert models.loss_of(loaded) == expected

    placement = {
        "model.embed_tokens": "cpu",
        "model.layers": "disk",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "cpu",
    }
    offloaded = accelerate.dispatch_model(models.tiny(), placement, offload_dir=tmp_path / "disk")
    assert models.loss_of(te.convert(offloaded, recipe)) == expected
    assert models.loss_of(te.revert(offloaded)) == models.loss_of(models.tiny())


def test_summary_is_a_table_with_the_share_of_weights():
    model = te.convert(models.tiny(), skip="layers.1.mlp.down_proj")
    summary = te.summary(model)
    assert summary.fp8_share == 1 - 32 * 64 / (2 * (3 * 32 * 64 + 2 * 32 * 32 + 2 * 32 * 16))
    assert "model.layers.*.self_attn.q_proj" in summary
    assert "model.layers.1.mlp.down_proj" in summary
    assert "88.9%" in summary


@pytest.mark.parametrize(
    ("arguments", "message"), [(("model",), "'model'"), ((nn.Linear(2, 2), "delayed"), "'delayed'")]
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(TypeError, match=message):
        te.convert(*arguments)
