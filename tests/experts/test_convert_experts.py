"""transformers' experts, converted."""

import copy
import io

import family_sweep_emulation
import mixtures
import models
import peft
import pytest
import torch
import transformers
from mixtures import experts_of, same_routing
from oracle import relative_error
from torch import nn
from transformers.integrations import moe

import transformer_fp8 as te

pytestmark = pytest.mark.filterwarnings("ignore:transformer_fp8. an expert gets fewer")
EXACT = te.Float8CurrentScaling(override_linear_precision=(True, True, True))
FP32_ERROR = 1e-4
# A gradient has passed three products, each with two errors of 2.7%, and an activation's slope.
FP8_ERROR = 0.1


def step(model):
    model.zero_grad()
    output = model(models.tokens(), labels=models.tokens(), use_cache=False)
    output.loss.backward()
    grads = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits.detach(), **grads}


def errors_of(found, expected):
    assert found.keys() == expected.keys()
    return {key: relative_error(found[key], x) for key, x in expected.items() if x.any()}


def assert_close(found, expected, limit):
    errors = errors_of(found, expected)
    assert max(errors.values()) < limit, errors


@pytest.mark.parametrize("name", mixtures.FAMILIES)
def test_a_family_is_in_fp8_and_trains_as_stock(name):
    stock = mixtures.tiny(name)
    model, expected = te.convert(copy.deepcopy(stock)), step(stock)
    report = te.summary(model)
    assert report.fp8_share > 0.95
    assert "experts with row scales" in report
    assert "MoE router" in report
    assert "Fused: attention" in report or name == "deepseek_v3"
    with te.fp8_autocast(enabled=False):
        assert all(map(torch.equal, step(model).values(), expected.values()))

    # The same casts in plain PyTorch, with three choices of scale, give the error to expect.
    names = [layer.name for layer in report.layers if layer.fp8]
    emulated = [family_sweep_emulation.converted(stock, names, draw) for draw in range(3)]
    with same_routing(stock, model, *emulated):
        _, ours, *theirs = (errors_of(step(each), expected) for each in (stock, model, *emulated))
    for key, error in ours.items():
        assert 0.01 < error < 1.5 * max(errors[key] for errors in theirs), key
    assert_close(step(te.convert(model, EXACT)), expected, FP32_ERROR)

    te.revert(model)
    assert type(experts_of(model)) is type(experts_of(stock))
    assert vars(experts_of(model)).keys() == vars(experts_of(stock)).keys()
    assert all(map(torch.equal, step(model).values(), expected.values()))


def own_experts(flipped, gated, own_gate=None, normed=False):
    """With biases, and sizes that are no multiple of 16."""
    flags = {"has_post_expert_norm": True} if normed else {}

    @moe.use_experts_implementation(is_transposed=flipped, has_gate=gated, has_bias=True, **flags)
    class Own(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, nn.GELU()
            shapes = {"gate_up_proj" if gated else "up_proj": (20 + 20 * gated, 24)}
            for name, shape in (shapes | {"down_proj": (24, 20)}).items():
                weight = torch.randn(3, *(shape[::-1] if flipped else shape)) / 5
                self.register_parameter(name, nn.Parameter(weight))
                self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(3, shape[0])))

        def _apply_post_expert_norm(self, rows, ids):
            return nn.functional.rms_norm(rows, (24,)) * (1 + ids[:, None])

    if own_gate:
        Own._apply_gate = own_gate
    config = transformers.MixtralConfig()
    config._experts_implementation = "batched_mm"
    return Own(config)


def results(experts, batch):
    output, leaves = experts(*batch), [batch[0], batch[2], *experts.parameters()]
    grad = torch.arange(output.numel()).view_as(output).sin().to(output)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return dict(enumerate([output, *torch.autograd.grad(output, wanted, grad)]))


@pytest.mark.parametrize(
    "layout",
    [
        (False, False),
        (True, True),
        (False, True, lambda self, rows: rows[:, ::2].tanh() * rows[:, 1::2]),
        (True, False, None, True),
    ],
    ids=["ungated", "transposed", "interleaved", "normed"],
)
def test_every_layout(backend, layout):
    if layout[3:] and "has_post_expert_norm" not in moe.use_experts_implementation.__doc__:
        pytest.skip("this release of transformers has no norm after the experts")
    stock = own_experts(*layout)
    batch = mixtures.batch_for(stock)
    expected = results(stock, batch)
    assert_close(results(te.convert(copy.deepcopy(stock), EXACT), batch), expected, FP32_ERROR)
    assert_close(results(te.convert(stock), batch), expected, FP8_ERROR)


def test_a_hooked_or_replaced_activation_still_runs():
    stock = experts_of(mixtures.tiny())
    ours, batch = te.convert(copy.deepcopy(stock), EXACT), mixtures.batch_for(stock)
    for change in (
        lambda experts: experts.act_fn.register_forward_hook(lambda *call: 2 * call[2]),
        lambda experts: setattr(experts, "act_fn", nn.Tanh()),
    ):
        change(stock), change(ours)
        assert_close(results(ours, batch), results(stock, batch), FP32_ERROR)


def test_a_model_that_shares_the_config_or_skips_its_experts_is_stock():
    first = mixtures.tiny()
    second, before = type(first)(first.config), first.config._experts_implementation
    batch = mixtures.batch_for(experts_of(second))
    expected = experts_of(second)(*batch)
    te.convert(first)
    assert first.config._experts_implementation == before
    assert torch.equal(experts_of(second)(*batch), expected)

    te.convert(second).set_experts_implementation("eager")
    assert not torch.allclose(experts_of(second)(*batch), expected, atol=1e-4)
    second.set_experts_implementation(before)
    assert torch.equal(experts_of(te.convert(second, skip="experts"))(*batch), expected)


@pytest.mark.parametrize(("name", "reentrant"), [("mixtral", False), ("llama4_text", True)])
def test_recomputation_copies_and_pickles_give_the_same_bits(name, reentrant):
    model = te.convert(mixtures.tiny(name), models.DELAYED)
    torch.save(model, file := io.BytesIO())
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twins[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = step(model)
    for twin in twins:
        assert all(map(torch.equal, step(twin).values(), expected.values()))


def test_experts_add_nothing_to_the_scaling_state():
    states = [
        te.ScalingState(te.convert(mixtures.tiny(), models.DELAYED, skip=skip)).state_dict()
        for skip in ((), "experts")
    ]
    assert str(states[0]) == str(states[1])


def test_it_compiles_whole_for_any_number_of_tokens(each_device):
    experts = te.convert(experts_of(mixtures.tiny()).bfloat16())
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*mixtures.batch_for(experts, 23))
    with torch.compiler.set_stance("fail_on_recompile"):
        batch = mixtures.batch_for(experts, 41)
        assert all(
            map(torch.equal, results(compiled, batch).values(), results(experts, batch).values())
        )


def test_autocast_and_no_tokens(backend):
    experts = te.convert(experts_of(mixtures.tiny()))
    batch = mixtures.batch_for(experts)
    with torch.autocast(batch[0].device.type, torch.bfloat16):
        mixed = results(experts, batch)
    assert {tensor.dtype for tensor in mixed.values()} == {torch.float32}
    assert_close(mixed, results(experts, batch), FP8_ERROR)
    empty = results(experts, mixtures.batch_for(experts, 0))
    assert empty[0].shape == (0, 64)
    assert not any(tensor.any() for tensor in empty.values())


def test_it_saves_less_than_stock():
    from transformer_fp8._bench.saved import saved_bytes

    stock = experts_of(mixtures.tiny(hidden_size=128, intermediate_size=64)).bfloat16()
    ours, batch = te.convert(copy.deepcopy(stock)), mixtures.batch_for(stock, 256, choices=4)
    sizes = [saved_bytes(lambda m=m: m(*batch), m.parameters()) for m in (ours, stock)]
    assert sizes[0] < 0.7 * sizes[1]


def with_lora(model, adapters=1):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=3, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, config)
    if adapters > 1:
        tuned.add_adapter("other", config)
        tuned.base_model.set_adapter(["default", "other"])
    return tuned


@pytest.mark.parametrize(("name", "adapters"), [("mixtral", 2), ("gpt_oss", 1), ("llama4_text", 1)])
def test_lora_on_the_stacks_is_a_branch_in_high_precision(backend, name, adapters):
    frozen = te.freeze(mixtures.tiny(name), EXACT)
    stock = with_lora(te.revert(copy.deepcopy(frozen)), adapters)
    assert_close(step(with_lora(frozen, adapters)), step(stock), FP32_ERROR)

    # Far below one step of FP8, and so lost if it were added to the weight first.
    tuned = with_lora(te.convert(mixtures.tiny(name)), adapters).eval()
    ups, logits = {k: p for k, p in tuned.named_parameters() if "lora_B" in k}, []
    with torch.no_grad():
        for factor in (1e-4, 0):
            for key, matrix in ups.items():  # only the last product's, which no later cast rounds
                matrix *= factor if ".experts.lora_B" in key else 0
            logits.append(tuned(models.tokens()).logits)
    assert 1e-6 < relative_error(*logits) < 1e-3


def test_trainer_moves_every_weight_that_stock_moves(tmp_path):
    def moved(model):
        before = copy.deepcopy(model.state_dict())
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, use_cpu=True, gradient_checkpointing=True, save_strategy="no"
        )
        data = [{"input_ids": row, "labels": row} for row in models.tokens(shape=(16, 12))]
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return [
            (now != before[key]).flatten(1).any(1)
            for key, now in model.state_dict().items()
            if now.dim() > 1
        ]

    ours = moved(te.convert(mixtures.tiny("qwen3_moe"), models.DELAYED))
    assert all(map(torch.equal, ours, moved(mixtures.tiny("qwen3_moe"))))


def test_compare_passes_frozen_experts_and_holds_their_biases_to_the_bit():
    stock = mixtures.tiny("gpt_oss").eval()
    frozen, tokens = te.freeze(copy.deepcopy(stock)), models.tokens()
    assert te.compare(stock, frozen, tokens, labels=tokens).ok
    experts_of(frozen).down_proj_bias.data *= 1.02
    assert "down_proj_bias" in str(te.compare(stock, frozen, tokens, labels=tokens).findings[0])


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
def test_compare_judges_experts_and_monitor_watches_them(name):
    stock = mixtures.tiny(name).eval()
    model, tokens = te.convert(copy.deepcopy(stock)), models.tokens()
    report = te.compare(stock, model, tokens, labels=tokens)
    (row,) = [layer for layer in report.layers if layer.name.endswith(".experts")]
    assert report.ok
    assert 0.02 < row.forward_error < 1.2 * row.forward_expected

    with te.Monitor(model, every=1) as monitor:
        step(model)
        metrics = monitor.step()
    assert metrics[f"fp8/{row.name}/fc2/weight/amax"] == experts_of(model).down_proj.abs().max()

    experts = experts_of(model)
    run = experts._run
    experts._run = lambda *args, **kwargs: 1.3 * run(*args, **kwargs)
    findings = te.compare(stock, model, tokens, labels=tokens).findings
    assert [(finding.cause, finding.layer) for finding in findings] == [
        ("unexplained error", row.name)
    ]
