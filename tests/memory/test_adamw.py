"""`optim.AdamW` and `FusedAdam` as optimizers: their options, their state and its formats."""

import copy
import gc
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import transformer_fp8 as te
from transformer_fp8.optim import AdamW
from transformer_fp8.pytorch.optimizers import FusedAdam

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = [(), (7,), (4, 70), (2, 3, 32), (40, 5), (0, 64)]
FIXTURE = Path(__file__).parents[1] / "data" / "adamw-v1.safetensors"


def pattern(shape, phase):
    """Exact in every dtype, and the same under every release of torch."""
    index = torch.arange(torch.Size(shape).numel())
    return (((index * 37 + phase * 11) % 101 - 50) / 64).view(shape)


def parameters(dtype=FP32, shapes=SHAPES):
    return [nn.Parameter(pattern(shape, i).to(dtype)) for i, shape in enumerate(shapes)]


def held(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def train(optimizer, steps, first=0, schedule=None):
    for step in range(first, first + steps):
        for i, parameter in enumerate(held(optimizer)):
            parameter.grad = pattern(parameter.shape, 7 * step + i + 3).to(parameter.dtype)
        optimizer.step()
        optimizer.zero_grad()
        if schedule is not None:
            schedule.step()
    return optimizer


def tensors(optimizer):
    found = {f"{i}.weight": p.detach() for i, p in enumerate(held(optimizer))}
    for i, state in optimizer.state_dict()["state"].items():
        found |= {f"{i}.{key}": value for key, value in state.items()}
    return found


def assert_same(ours, theirs, **tolerance):
    torch.testing.assert_close(
        tensors(ours), tensors(theirs), **tolerance or {"rtol": 0, "atol": 0}
    )


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(optimizer, make):
    new = make([nn.Parameter(p.detach().clone()) for p in held(optimizer)])
    new.load_state_dict(saved(optimizer))
    return new


# Twenty steps, each of which rounds values below 1 a few times.
TO_ROUNDING = {"rtol": 0, "atol": 20 * 2**-23}


@pytest.mark.parametrize("options", [{}, {"maximize": True, "eps": 1e-2, "betas": (0.0, 0.5)}])
def test_fp32_state_follows_torch_through_groups_and_a_schedule(options, backend):
    def run(kind, **own):
        weights = parameters()
        groups = [{"params": weights[:3], "weight_decay": 0.3}, {"params": weights[3:]}]
        optimizer = kind(
            groups, torch.tensor(1e-2, device="cpu", dtype=torch.double), **options, **own
        )
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 30)  # it changes beta1 too
        return train(optimizer, 20, schedule=cycle)

    assert_same(run(AdamW, state="fp32"), run(torch.optim.AdamW), **TO_ROUNDING)


def test_fused_adam_has_transformer_engines_defaults_and_modes():
    plain = train(torch.optim.AdamW(parameters(), weight_decay=0), 20)
    assert_same(train(FusedAdam(parameters()), 20), plain, **TO_ROUNDING)
    # No gradient cancels this penalty, which would leave only rounding to divide by.
    ours = FusedAdam(parameters(), weight_decay=0.123, adam_w_mode=False)
    assert_same(
        train(ours, 20),
        train(torch.optim.Adam(parameters(), weight_decay=0.123), 20),
        **TO_ROUNDING,
    )

    (weight,) = parameters(BF16, [(2, 32)])
    options = {
        "exp_avg_dtype": torch.uint8,
        "exp_avg_sq_dtype": torch.uint8,
        "master_weights": True,
    }
    ours = FusedAdam([weight], 0.1, bias_correction=False, use_decoupled_grad=True, **options)
    weight.decoupled_grad = torch.ones(2, 32)
    ours.step()
    ours.zero_grad()
    expected = pattern((2, 32), 0) - 0.1 * 0.1 / 0.001**0.5
    torch.testing.assert_close(weight.detach(), expected.to(BF16), rtol=0, atol=0)
    assert {"exp_avg_codes", "remainder"} < ours.state[weight].keys()
    assert weight.decoupled_grad is None
    assert pickle.loads(pickle.dumps(ours)).use_decoupled_grad


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, {}), (BF16, {"state": "bf16", "remainders": True}), (FP16, {"seed": 5}), (FP32, {})],
)
def test_resuming_and_copying_are_exact(dtype, options, each_device):
    straight = train(AdamW(parameters(dtype), **options), 6)
    half = train(AdamW(parameters(dtype), **options), 3)
    job = {key: value for key, value in options.items() if key != "seed"}
    assert_same(train(resumed(half, lambda weights: AdamW(weights, **job)), 3, 3), straight)
    assert b"_optim.adamw" not in pickle.dumps(half)
    assert_same(train(copy.deepcopy(half), 3, 3), straight)


def test_the_seed_and_the_parameter_choose_the_random_bits():
    def twins(seed):
        weights = [nn.Parameter(torch.ones(8, 64, dtype=BF16)) for _ in range(2)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        AdamW(weights, 2e-3, seed=seed).step()
        return weights

    (first, second), (again, _), (other, _) = twins(0), twins(0), twins(1)
    assert torch.equal(first, again)
    assert not torch.equal(first, second)
    assert not torch.equal(first, other)


def test_state_of_version_1_opens_and_goes_on():
    def fresh():
        return AdamW(parameters(BF16, [(3,), (2, 45)]), remainders=True)

    stored, optimizer = safetensors.torch.load_file(FIXTURE), fresh()
    state = {0: {}, 1: {}}
    for name, value in stored.items():
        index, key = name.split(".")
        state[int(index)][key] = value
    for index, weight in enumerate(held(optimizer)):
        weight.data = state[index].pop("weight")
    groups = [{"params": [0, 1], "state_version": 1}]
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    assert_same(train(optimizer, 2, 2), train(fresh(), 4))


def test_it_takes_over_from_torch_and_converts_between_its_forms():
    stock = train(torch.optim.AdamW(parameters(), 3e-3, fused=True), 10)
    exact, coded = (resumed(stock, lambda w, s=s: AdamW(w, state=s)) for s in ("fp32", "fp8"))
    assert coded.param_groups[0]["lr"] == 3e-3
    assert tensors(coded)["2.exp_avg_codes"].dtype == torch.uint8
    widened = resumed(coded, lambda weights: AdamW(weights, state="fp32"))
    assert_same(widened, stock, rtol=2**-4, atol=1e-6)
    coded.param_groups[0]["state"] = "fp32"
    assert_same(train(coded, 1, 10), train(widened, 1, 10))
    assert_same(train(exact, 10, 10), train(stock, 10, 10), **TO_ROUNDING)


@pytest.mark.parametrize("as_remainder", [False, True])
def test_it_loads_transformer_engines_state(as_remainder):
    master = torch.randn(2, 32)
    weight = nn.Parameter(master.to(BF16))
    low = (master.view(torch.int32) - weight.detach().float().view(torch.int32)).short()
    state = {
        "exp_avg": master,
        "exp_avg_sq": master**2,
        "master_param": low if as_remainder else master,
    }
    optimizer = FusedAdam([weight], master_weights=True)
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [{"params": [0], "step": 9}]})
    assert optimizer.state[weight]["step"] == 9
    assert torch.equal(optimizer.state[weight]["remainder"], low)


def test_a_state_that_does_not_fit_changes_nothing():
    optimizer = train(AdamW(parameters(BF16)), 2)
    before = copy.deepcopy(optimizer)
    for change, message in (
        (lambda s: s["param_groups"][0].update(state_version=2), "version 2"),
        (lambda s: s["param_groups"][0].update(amsgrad=True), "amsgrad=True"),
        (lambda s: s["param_groups"][0]["params"].pop(), r"groups of \[5\]"),
        (lambda s: s["state"][3].pop("exp_avg_sq_scales"), "no tensor 'exp_avg_sq_scales'"),
        (lambda s: s["state"][4].update(exp_avg=torch.ones(5, 40)), r"shape \(5, 40\)"),
    ):
        change(state := saved(train(AdamW(parameters(BF16), 0.5), 1)))
        with pytest.raises((ValueError, NotImplementedError), match=message):
            optimizer.load_state_dict(state)
    assert_same(train(optimizer, 1), train(before, 1))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (AdamW, {"state": "int8"}, "'int8'"),
        (AdamW, {"lr": float("nan")}, "lr .* nan"),
        (AdamW, {"betas": (0.9, 1.0)}, r"\(0.9, 1.0\)"),
        (AdamW, {"seed": -1}, "seed .* -1"),
        (AdamW, {"amsgrad": True}, "amsgrad=True"),
        (AdamW, {"capturable": True}, "capturable=True"),
        (FusedAdam, {"exp_avg_dtype": FP16}, "float16"),
        (FusedAdam, {"exp_avg_dtype": BF16}, "same dtype"),
        (FusedAdam, {"store_param_remainders": True}, "master_weights"),
    ],
)
def test_a_bad_option_is_named(kind, options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        kind(parameters(), **options)


def test_a_parameter_that_cannot_step_stops_all():
    good, wide = parameters(shapes=[(2,)]) + parameters(torch.float64, [(2,)])
    with pytest.raises(TypeError, match="float64"):
        train(AdamW([{"params": [good]}, {"params": [wide]}]), 1)
    assert torch.equal(good, pattern((2,), 0))
    good.grad = torch.ones(2).to_sparse()
    with pytest.raises(NotImplementedError, match="sparse"):
        AdamW([good]).step()


def test_grad_scaler_unscales_and_skips():
    def run(kind, **options):
        optimizer, scaler = kind(parameters(), **options), torch.amp.GradScaler("cpu")
        for factor in (1.0, torch.inf, 2.0):
            scaler.scale(sum((p**2).sum() for p in held(optimizer)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return optimizer

    assert_same(run(AdamW, state="fp32"), run(torch.optim.AdamW), **TO_ROUNDING)


def small_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).to(BF16)
    return te.convert(model, te.DelayedScaling())


def backward(model, step=0):
    model(pattern((4, 32), step).to(BF16)).float().square().sum().backward()


def test_stepping_inside_backward_gives_the_same_bits_and_scales():
    def run(early):
        model = small_model()
        model[0].bias.requires_grad_(False)
        optimizer = AdamW(model.parameters(), step_in_backward=early)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            before = model[0].weight.clone()
            backward(model, step)
            assert torch.equal(before, model[0].weight) != early
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            schedule.step()
            model[0].bias.requires_grad_(True)
        assert all((p.grad is None) == early for p in model[2].parameters())
        return optimizer, te.ScalingState(model).state_dict()

    (early, early_scales), (late, late_scales) = run(True), run(False)
    assert_same(early, late)
    torch.testing.assert_close(early_scales, late_scales, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1e9), "clipping"),
        (lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1), "clamp"),
        (lambda model, _: backward(model), "accumulating"),
        (lambda model, _: model[0].weight.grad.tolist(), "reading"),
        (
            lambda _, optimizer: (
                (s := torch.amp.GradScaler("cpu")).scale(torch.ones(1)) and s.step(optimizer)
            ),
            "GradScaler",
        ),
    ],
)
def test_what_stepping_inside_backward_excludes_raises(misuse, message):
    model = small_model()
    optimizer = AdamW(model.parameters(), step_in_backward=True)
    backward(model)
    assert nn.utils.clip_grad_norm_(model.parameters(), torch.inf) > 1e15
    with pytest.raises(RuntimeError, match=f"step_in_backward=True .*{message}"):
        misuse(model, optimizer)


def test_only_the_latest_living_optimizer_steps_inside_backward():
    model = small_model()
    old, new = (AdamW(model.parameters(), step_in_backward=True) for _ in range(2))
    backward(model)
    new.step()
    assert (len(old.state), len(new.state)) == (0, 4)
    del old, new
    gc.collect()
    backward(model)
    assert type(model[0].weight.grad) is torch.Tensor


def test_an_ordinary_optimizer_takes_over_and_never_drops_a_step_silently():
    model = small_model()
    _early, late = AdamW(model.parameters(), step_in_backward=True), AdamW(model.parameters())
    backward(model)
    assert type(model[0].weight.grad) is torch.Tensor
    _later = AdamW(model.parameters(), step_in_backward=True)
    backward(model)
    with pytest.raises(RuntimeError, match="another optimizer"):
        late.step()


def test_clipping_to_infinity_leaves_the_other_groups_gradients_alone():
    model = small_model()
    _optimizer = AdamW(model[0].parameters(), step_in_backward=True)
    backward(model)
    before = model[2].weight.grad.clone()
    nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
    assert torch.equal(model[2].weight.grad, before)


def test_loading_adams_state_leaves_the_weight_decay_decoupled():
    optimizer = resumed(train(torch.optim.Adam(parameters()), 1), AdamW)
    assert optimizer.param_groups[0]["decoupled_weight_decay"]
