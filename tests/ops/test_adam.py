"""The optimizer's kernels, against NumPy and `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest
import torch

from transformer_fp8._core.extension import native, ops

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMS = {
    "FP32": (FP32, None),
    "BF16": (BF16, None),
    "remainder": (BF16, torch.int16),
    "FP16": (FP16, FP32),
}
RULE = {"lr": 1e-2, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1}


class Tensors:
    """One parameter and its state."""

    def __init__(self, weight, moments=torch.uint8, extra=None):
        self.weight = weight.clone()
        self.moments = [torch.zeros_like(weight, dtype=moments) for _ in range(2)]
        blocks = (*weight.shape[:-1], -(-weight.shape[-1] // 32))
        self.scales = [
            torch.zeros(blocks, dtype=moments) for _ in range(2 * (moments == torch.uint8))
        ]
        self.extra = [] if extra is None else [torch.zeros_like(weight, dtype=extra)]

    def all(self):
        return [self.weight, *self.moments, *self.scales, *self.extra]

    def values(self, which):
        """A moment, read as docs/memory.md describes it."""
        if not self.scales:
            return self.moments[which].double().cpu()
        codes = self.moments[which].cpu().numpy()
        narrow = (codes.astype(np.uint16) << 7).view(np.float16)
        narrow = narrow if which else codes.view(ml_dtypes.float8_e4m3fn)
        powers = 2.0 ** (self.scales[which].cpu().numpy().astype(np.float64) - 127)
        spread = powers.repeat(32, -1)[..., : codes.shape[-1]]
        return torch.from_numpy(narrow.astype(np.float64) * spread)


def step(group, grads, number=1, seed=0, origin=0, row_stride=None, **rule):
    ops.adam_step(
        [each.weight for each in group],
        grads,
        *([each.moments[i] for each in group] for i in range(2)),
        *([each.scales[i] for each in group if each.scales] for i in range(2)),
        [extra for each in group for extra in each.extra],
        list(range(len(group))),
        [origin] * len(group),
        [row_stride or each.weight.shape[-1] for each in group],
        number,
        seed,
        **RULE | rule,
    )


def bits(tensor):
    """A NaN's payload is the processor's."""
    if tensor.is_floating_point():
        tensor = torch.where(tensor.isnan(), torch.nan, tensor)
    return tensor.contiguous().view(torch.uint8)


def wild(*shape):
    return torch.randn(shape) * (6 * torch.randn(shape)).exp()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("moments", [torch.uint8, BF16, FP32])
def test_every_backend_gives_the_portable_bits(form, moments, every_backend):
    dtype, extra = FORMS[form]
    starts = [torch.randn(shape).to(dtype) for shape in ((3, 1088), (5, 77), (2, 3, 32), (1,))]
    grads = [[wild(*start.shape) for start in starts] for _ in range(3)]
    grads[1][0][0, :6] = torch.tensor([torch.inf, torch.nan, 1e30, 1e-30, -0.0, 1e-44])
    grads[0][0][1, :64] = 0

    def run():
        group = [Tensors(start, moments, extra) for start in starts]
        step(group, [grad.to(dtype) for grad in grads[0]], 1)
        step(group, grads[1], 2, origin=2**32 - 50, row_stride=5000, decoupled=False)
        step(group, [grad.to(dtype) for grad in grads[2]], 3, seed=7, maximize=True)
        return [bits(tensor) for each in group for tensor in each.all()]

    ours = run()
    native.use_mode(native.Mode.PORTABLE)
    assert all(map(torch.equal, ours, run()))


def test_many_tensors_strided_and_misaligned_ones_step_as_they_do_alone(backend):
    starts = [torch.randn(1 + i % 3, 32 + i).to(BF16) for i in range(40)]
    grads = [torch.randn_like(start) for start in starts]
    plain, awkward = ([Tensors(start) for start in starts] for _ in range(2))
    awkward[1].weight = starts[1].t().contiguous().t()
    awkward[32].weight = torch.cat([starts[32].flatten()[:1], starts[32].flatten()])[1:].view(3, 64)
    step(plain, grads)
    step(awkward, [grad.t().contiguous().t() if i == 2 else grad for i, grad in enumerate(grads)])
    for one, other, start in zip(plain, awkward, starts, strict=True):
        assert all(map(torch.equal, one.all(), other.all()))
        assert (one.weight != start).float().mean() > 0.5


def test_a_part_gets_the_bits_of_the_whole(backend):
    start, grad = torch.randn(2, 6, 128).to(BF16)
    whole, part = Tensors(start), Tensors(start[2:5, 64:])
    step([whole], [grad])
    step([part], [grad[2:5, 64:]], origin=2 * 128 + 64, row_stride=128)
    for all_of_it, own in zip(whole.all(), part.all(), strict=True):
        assert torch.equal(all_of_it[2:5, all_of_it.shape[1] // 2 :], own)


@pytest.mark.parametrize("moments", [torch.uint8, BF16])
@pytest.mark.parametrize("varied", ["elements", "steps"])
def test_rounding_is_unbiased_and_goes_to_a_neighbour(moments, varied):
    # One block, from its largest value down into both formats' subnormals.
    grad = 1.37 * (-0.71) ** torch.arange(32.0)
    start, draws = torch.linspace(-2, 2, 32).to(BF16), 20_000 if varied == "elements" else 3000
    rule = {"lr": 1e-4, "weight_decay": 0, "eps": 0, "bias_correction": False}
    if varied == "elements":
        runs = [Tensors(start.repeat(draws, 1), moments)]
        step(runs, [grad.repeat(draws, 1)], **rule)
    else:
        runs = [Tensors(start[None], moments) for _ in range(draws)]
        for number, run in enumerate(runs, 1):
            step([run], [grad[None]], number, **rule)
    g = grad.double()
    exact = [start - 1e-4 * 0.1 / 0.001**0.5 * g.sign(), 0.1 * g, 0.001 * g**2]
    found = [[run.weight.double(), run.values(0), run.values(1)] for run in runs]
    # Each format's bits of mantissa. For 8 bits, its largest value and its least step too.
    formats = [(7,), (3, 448, 2**-9), (3, 61440, 2**-17)] if moments == torch.uint8 else [(7,)] * 3
    for expected, parts, (mantissa, *ends) in zip(
        exact, zip(*found, strict=True), formats, strict=True
    ):
        gap = (expected.abs().log2().floor() - mantissa).exp2()
        if ends:
            largest, least = ends
            gap = gap.clamp(min=least * (expected.abs().max() / largest).log2().ceil().exp2())
        samples, low = torch.cat(parts), (expected / gap).floor() * gap
        assert ((samples == low) | (samples == low + gap)).all()
        # Bernstein's bound for a coin that falls as the fraction says, at about five sigma.
        fraction = (expected - low) / gap
        bound = 5 * (fraction * (1 - fraction) / draws).sqrt() + 8 / draws
        assert ((samples.mean(0) - expected).abs() <= bound * gap).all()


def test_the_second_moment_follows_a_fall_at_the_default_beta():
    # Rounded to nearest it would stay where it was: a step changes it by a hundredth of a code.
    state, exact = Tensors(torch.zeros(64, 64)), 0.0
    for number in range(1, 3001):
        size = 1.0 if number <= 1000 else 0.1
        step([state], [torch.full((64, 64), size)], number)
        exact = 0.999 * exact + 0.001 * size**2
    values = state.values(1)
    assert abs(values.mean() - exact) < 5 * values.std() / 64
    assert values.min() > exact / 30


def test_a_positive_second_moment_never_becomes_zero(backend):
    state, grad = Tensors(torch.zeros(1, 32)), torch.full((1, 32), 1e-12)
    grad[0, :2] = torch.tensor([1e6, 0])
    step([state], [grad])
    assert (state.values(1) > 0).tolist() == (grad != 0).tolist()


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_gradient_stays_in_its_element(value, backend):
    start, grad = torch.randn(2, 2, 64).to(BF16)
    grad[0, 5] = 0
    clean, hit = Tensors(start), Tensors(start)
    for number in (1, 2):
        step([clean], [grad], number)
        bad = grad.clone()
        bad[0, 5] = value if number == 1 else 0
        step([hit], [bad], number)
    assert hit.weight[0, 5].isnan()
    assert not any(hit.values(which)[0, 5].isfinite() for which in (0, 1))
    for ours, theirs in zip(hit.all()[:3], clean.all()[:3], strict=True):
        ours[0, 5] = theirs[0, 5]
    assert all(map(torch.equal, hit.all(), clean.all()))


@pytest.mark.parametrize("form", ["remainder", "FP16"])
def test_low_bits_make_an_exact_fp32_weight_and_yield_to_a_write(form, backend):
    dtype, extra = FORMS[form]
    start = torch.randn(4, 40).to(dtype)
    narrow, wide = Tensors(start, FP32, extra), Tensors(start.float(), FP32)
    for number in range(1, 6):
        grad = torch.randn(4, 40)
        step([narrow], [grad], number, lr=1e-4)
        step([wide], [grad], number, lr=1e-4)
    joined = narrow.extra[0]
    if form == "remainder":
        joined = (narrow.weight.float().view(torch.int32) + joined).view(FP32)
    assert torch.equal(joined, wide.weight)
    assert ((narrow.weight - joined).abs() <= (joined.to(dtype) - joined).abs()).all()

    narrow.weight.zero_()
    step([narrow], [grad], 6, lr=0)
    assert (narrow.weight == 0).all()


@pytest.mark.parametrize("second", [False, True])
def test_converting_a_moment_rounds_to_nearest_and_then_loses_nothing(second, each_device):
    values = torch.randn(3, 5, 70) * 1e-9
    values = values.square() if second else values
    state = Tensors(values)
    state.moments[second], state.scales[second] = coded = ops.encode_moment(values, second)
    decoded = ops.decode_moment(*coded, second)
    assert torch.equal(decoded.double().cpu(), state.values(second))
    # Half a step: of three mantissa bits, or of the subnormals under a block's largest value.
    floor = values.abs().max() * (2**-18 / 30720 if second else 2**-10 / 224)
    assert ((decoded - values).abs() <= (values.abs() / 16).clamp(min=2 * floor)).all()
    assert torch.equal(ops.decode_moment(*ops.encode_moment(decoded, second), second), decoded)
