import copy
import html.parser
import json

import backends
import models
import oracle
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import transformer_fp8 as te

RECIPES = [models.CURRENT, models.DELAYED, *models.FINE]


class Net(nn.Module):
    """`gain` scales the middle layer's input, and `weights` each token's part in the loss."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(64, 64) for _ in range(3))
        self.act, self.drop = nn.Tanh(), nn.Dropout(0)
        self.gain = self.weights = 1

    def forward(self, input):
        hidden = self.middle(self.act(self.first(input)) * self.gain) * self.weights
        return (self.last(self.drop(hidden / self.weights)).sin() * self.weights).sum()


def pair(recipe=None, **attributes):
    reference = Net()
    vars(reference).update(attributes)
    return reference, te.convert(copy.deepcopy(reference), recipe), torch.randn(48, 64)


def causes(report):
    assert report.ok == (not report.findings)
    return [(finding.cause, finding.layer) for finding in report.findings]


def assert_cured(reference, candidate, input, report):
    assert "convert(model, recipe=" in str(report)
    assert te.compare(reference, te.convert(candidate, **report.remedy), input).ok


def test_an_uncopied_bias():
    reference, candidate, input = pair()
    nn.init.uniform_(candidate.middle.bias, -0.125, 0.125)
    report = te.compare(reference, candidate, input)
    assert causes(report) == [("parameters", "middle")]
    assert "middle: its bias differs" in report.verdict
    assert report.layers[1].forward_error > 5 * report.layers[1].forward_expected
    assert report.remedy == {}


def test_a_transposed_square_weight():
    reference, candidate, input = pair()
    candidate.last.weight.data = candidate.last.weight.data.t().contiguous()
    report = te.compare(reference, candidate, input)
    assert causes(report) == [("parameters", "last")]
    assert "weight is the reference's, transposed" in report.verdict


def test_missing_and_misshapen_parameters():
    reference, candidate, input = pair()
    candidate.first.bias, candidate.last = None, te.Linear(60, 64)
    report = te.compare(reference, candidate, input)
    assert "the candidate has no bias" in report.findings[0].message
    assert "(64, 60)" in report.findings[1].message


@pytest.mark.parametrize(("factor", "symptom"), [(1e-3, "clips"), (1e6, "too small")])
def test_a_stale_scale_with_the_guard_off(factor, symptom):
    reference, candidate, input = pair(te.DelayedScaling(guard=False))
    candidate(input).backward()
    te.update_scales()
    candidate.middle._delayed.rows[0, :2] *= torch.tensor([factor, 1 / factor])
    report = te.compare(reference, candidate, input)
    assert causes(report) == [("stale scale", "middle")]
    assert symptom in report.verdict
    assert_cured(reference, candidate, input, report)


@pytest.mark.parametrize("size", [1e5, 1e7])
def test_an_outlier_channel(size):
    gain = torch.ones(64).index_fill(0, torch.tensor(7), size)
    reference, candidate, input = pair(gain=gain)
    for model in (reference, candidate):
        model.middle.weight.data /= gain
    report = te.compare(reference, candidate, input)
    assert causes(report) == [("outlier channel", "middle")]
    assert "channel 7 of its input" in report.verdict
    assert report.layers[1].outlier_ratio > size
    assert_cured(reference, candidate, input, report)
    assert isinstance(candidate.first, te.Linear)


def test_underflowing_gradients():
    weights = torch.full((48, 1), 1e-11).index_fill(0, torch.tensor(0), 1)
    reference, candidate, input = pair(weights=weights)
    report = te.compare(reference, candidate, input)
    assert causes(report) == [("gradient underflow", name) for name in ("first", "middle", "last")]
    assert report.layers[2].underflowed > 0.9
    assert report.remedy == {"recipe": te.Float8RowwiseScaling()}
    assert_cured(reference, candidate, input, report)


def test_a_remedy_keeps_the_other_settings():
    reference = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    candidate = te.convert(copy.deepcopy(reference), models.DELAYED, skip="2", fp8_eval=False)
    input = torch.randn(16, 64)
    input[0] *= 1e7
    te.convert(candidate, **te.compare(reference, candidate, input).remedy)
    assert type(candidate[2]) is nn.Linear
    assert candidate[0].recipe == te.Float8RowwiseScaling()
    assert torch.equal(candidate.eval()(input), reference(input))


class Logarithm(nn.Module):
    def forward(self, input):
        return input.log()


@pytest.mark.parametrize("where", ["candidate", "reference", "batch", "weight", "gradient"])
def test_a_source_of_nan(where):
    reference, candidate, input = pair()
    layer = {"batch": None, "weight": "middle", "gradient": "first"}.get(where, "act")
    for model in [candidate] if where == "candidate" else [reference, candidate]:
        if where == "weight":
            model.middle.weight.data[3, 4] = torch.inf
        elif where == "gradient":
            model.act.register_forward_hook(lambda _, __, y: y + (y * 0).sqrt())
        elif where != "batch":
            model.act = Logarithm()
    if where == "batch":
        input[2, 2] = torch.nan
    report = te.compare(reference, candidate, input)
    assert causes(report) == [("non-finite", layer)]
    assert where in report.verdict
    json.loads(report.to_json(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (lambda y: y + (y * 0).sqrt(), ("non-finite", "first")),
        (torch.Tensor.detach, ("model", "first")),
    ],
)
def test_a_fault_in_the_candidates_backward_pass_alone(hook, expected):
    reference, candidate, input = pair()
    candidate.act.register_forward_hook(lambda _, __, output: hook(output))
    assert causes(te.compare(reference, candidate, input)) == [expected]


def test_another_loss_a_frozen_model_with_other_settings_and_fp16_underflow():
    reference, tokens = models.tiny().eval(), models.tokens()
    other = te.freeze(models.tiny(rms_norm_eps=1e-2).eval())
    found = causes(te.compare(reference, other, tokens))
    assert found == [("model", "model.layers.0.input_layernorm")]

    candidate = te.convert(copy.deepcopy(reference))
    candidate.loss_function = lambda logits, **_: logits.square().mean() * 1e-6
    assert "losses differ" in te.compare(reference, candidate, tokens, labels=tokens).verdict
    report = te.compare(candidate.half(), candidate, tokens, labels=tokens)
    assert (report.findings[0].cause, "GradScaler" in report.verdict) == (
        "gradient underflow",
        True,
    )


def test_a_layer_is_judged_on_its_largest_call_and_not_on_an_invented_gradients_size():
    class Twice(nn.Sequential):
        def forward(self, input, factor):
            return self[0](input) + self[0](factor * input)

    model, input = (
        Twice(te.Linear(32, 32, recipe=te.DelayedScaling(guard=False))),
        torch.randn(9, 32),
    )
    model(input, 1).mean().backward()
    te.update_scales()
    assert causes(te.compare(model, model, input, 1)) == []
    assert causes(te.compare(model, model, input, 100)) == [("stale scale", "0")]


def test_a_broken_product_is_not_taken_for_rounding():
    reference, candidate, input = pair()
    forward = candidate.middle.forward
    candidate.middle.forward = lambda x: forward(x) * (1 + 0.1 * bool(candidate.middle.recipe))
    assert ("unexplained error", "middle") in causes(te.compare(reference, candidate, input))
    with backends.host_card(wrong_products=1):
        found = causes(te.compare(*pair()))
    assert found[:2] == [("non-finite", "first"), ("unexplained error", "first")]


def test_dtypes_tf32_modes_dropout_and_structure():
    reference, candidate, input = pair()
    assert causes(te.compare(reference, candidate.bfloat16(), input)) == [("dtype", "first")]

    reference, candidate, input = pair()
    torch.set_float32_matmul_precision("high")
    try:
        assert causes(te.compare(reference, candidate, input)) == [("TF32", None)]
    finally:
        torch.set_float32_matmul_precision("highest")

    reference.drop.p = candidate.drop.p = 0.5
    assert causes(te.compare(reference, candidate, input)) == [("dropout", "drop")]
    assert causes(te.compare(reference.eval(), candidate, input))[0] == ("train mode", "")
    candidate.eval().act = nn.ReLU()
    assert causes(te.compare(reference, candidate, input)) == [("model", "act")]


@pytest.mark.parametrize("seed", range(20))
def test_no_false_alarm(seed):
    name = ["llama", "gpt2", "bert", "t5", "mixtral", "qwen3"][seed % 6]
    reference = models.tiny(name, seed).eval().to([torch.float32, torch.bfloat16][seed // 2 % 2])
    candidate, tokens = copy.deepcopy(reference), models.tokens(seed, (1 + seed % 2, 2 + seed))
    te.convert(candidate, RECIPES[seed % 5], fuse=seed % 4 == 1)
    labels = tokens[:, 0] % 2 if name == "bert" else tokens
    if seed % 3:
        candidate(tokens.flip(1), labels=labels).loss.backward()
        te.update_scales()
    report = te.compare(reference, candidate, tokens, labels=labels)
    assert causes(report) == []
    assert len(report.layers) == sum(layer.fp8 for layer in te.summary(candidate).layers)
    assert "rounding, not a bug" in report.verdict


DATA = {
    "gaussian": torch.randn,
    "heavy-tailed": lambda *shape: torch.distributions.StudentT(3.0).sample(shape),
    "offset": lambda *shape: torch.randn(shape) + 10,
    "positive": torch.rand,
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_the_predicted_error_is_within_a_fifth_of_the_measured_one(data, recipe):
    reference, input = nn.Linear(256, 256, bias=False), DATA[data](128, 256)
    if data in ("heavy-tailed", "positive"):
        reference.weight.data = DATA[data](256, 256)
    if data == "offset":
        reference.weight.data -= reference.weight.data.mean(1, keepdim=True)
    candidate = te.convert(copy.deepcopy(reference), recipe)
    # A stored scale that is not the fresh one which the prediction uses.
    candidate(input * 1.3).sum().backward()
    te.update_scales()
    (layer,) = te.compare(reference, candidate, input).layers
    measured = oracle.relative_error(
        candidate(input), input.double() @ reference.weight.double().t()
    )
    assert layer.forward_error == pytest.approx(measured, rel=1e-3)
    assert layer.forward_expected == pytest.approx(measured, rel=0.2)
    assert layer.input_grad_expected == pytest.approx(layer.input_grad_error, rel=0.2)
    assert layer.weight_grad_expected == pytest.approx(layer.weight_grad_error, rel=0.2)


@pytest.mark.parametrize("recipe", [models.DELAYED, models.FINE[1]], ids=repr)
def test_our_own_layers_are_judged_inside_the_context(backend, recipe):
    options = {"activation": "swiglu", "self_attn_mask_type": "padding"}
    layer, input = te.TransformerLayer(32, 48, 4, **options).eval(), torch.randn(9, 2, 32)
    mask = (torch.arange(9) >= torch.tensor([[9], [5]]))[:, None, None]
    assert "No layer ran in FP8" in te.compare(layer, layer, input, mask).verdict
    with te.fp8_autocast(fp8_recipe=recipe):
        report = te.compare(layer, layer, input, mask)
    assert (causes(report), len(report.layers)) == ([], 3)
    for judged in report.layers:
        assert 0.02 < judged.forward_error == pytest.approx(judged.forward_expected, rel=0.2)
        assert judged.weight_grad_error == pytest.approx(judged.weight_grad_expected, rel=0.2)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("recipe", [models.CURRENT, models.FINE[1]], ids=repr)
def test_a_frozen_model_is_healthy(name, recipe):
    reference = models.tiny(name).eval()
    report = te.compare(reference, te.freeze(copy.deepcopy(reference), recipe), models.tokens())
    assert causes(report) == []
    assert {layer.weight_grad_error for layer in report.layers} == {None}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_models_are_left_unchanged(reentrant, mode):
    model = te.convert(models.tiny(attention_dropout=0.1), models.DELAYED)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.norm = nn.Sequential(nn.BatchNorm1d(12))
    models.loss_of(model).backward()

    def state():
        grads = [p.grad for p in model.parameters()]
        tensors = [*model.state_dict().values(), *grads, models.scaling_of(model)]
        hooks = sum(len(module._forward_hooks) for module in model.modules())
        return [t.clone() for t in tensors] + [torch.get_rng_state(), torch.tensor(hooks)]

    before = state()
    with mode():
        tokens = models.tokens(5)
        assert len(te.compare(model, model, tokens, labels=tokens, use_cache=False).layers) == 14
    assert all(map(torch.equal, before, state()))


def test_json_and_a_self_contained_page_with_names_as_text(tmp_path):
    name = '<img src=x onerror="alert(1)">\x1b[2J'
    reference = nn.Sequential()
    reference.add_module(name, nn.Linear(16, 16))
    candidate = te.convert(copy.deepcopy(reference))
    candidate[0].bias.data += 1
    report = te.compare(reference, candidate, torch.randn(8, 16))
    report.save(tmp_path / "report.json")
    report.save(tmp_path / "report.html")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["ok"], saved["findings"][0]["layer"]) == (False, name)
    assert saved["layers"][0]["forward_error"] == report.layers[0].forward_error

    tags, parser = {}, html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.setdefault(tag, {}).update(attributes)
    parser.feed((tmp_path / "report.html").read_text())
    assert {"svg", "circle", "table"} <= set(tags)
    assert not {"img", "script", "link"} & set(tags)
    assert not any({"src", "href", "onerror"} & set(attributes) for attributes in tags.values())
    assert "\x1b" not in str(report)
    with pytest.raises(ValueError, match=r"report\.txt"):
        report.save(tmp_path / "report.txt")


def test_bad_models_are_named():
    with pytest.raises(TypeError, match="'gpt2'"):
        te.compare("gpt2", nn.Linear(2, 2))
    with pytest.raises(ValueError, match="candidate's weight"):
        te.compare(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))


def test_it_takes_selective_checkpointing():
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    class Block(nn.Sequential):
        def forward(self, input):
            return checkpoint(super().forward, input, use_reentrant=False, context_fn=contexts)

    model = te.convert(Block(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()))
    report = te.compare(model, model, torch.randn(32, 64))
    assert (report.ok, len(report.layers), report.notes) == (True, 2, [])
