"""The norms' statistics and backward pass against float64, at every kind of width."""

import oracle
import pytest
import torch
from backends import host_card

from transformer_fp8._core.extension import ops

EPS, ROUNDING = 1e-5, 2**-24
# Narrow rows share a warp, 768 takes a warp and a half, and 8192 is the most that registers hold.
SHAPES = [
    *[(600, 8), (1100, 64), (530, 72), (300, 128), (140, 256), (45, 264), (90, 768)],
    *[(19, 4096), (9, 5120), (6, 8192), (3, 8200), (35, 77), (1, 1), (1, 768)],
]
shapes = pytest.mark.parametrize(("rows", "cols"), SHAPES)
kinds = pytest.mark.parametrize("centered", [False, True], ids=["RMSNorm", "LayerNorm"])


def exact_stats(input, centered):
    x = input.double()
    mean = x.mean(1, True) if centered else x.new_zeros(len(x), 1)
    return mean, ((x - mean).square().mean(1, True) + EPS).rsqrt()


def assert_within(actual, expected, allowed):
    error = (actual.double() - expected).abs()
    assert actual.shape == expected.shape
    assert bool((error <= allowed).all()), f"{(error / allowed).max():.3g} times the allowed error"


def summing(count):
    """The error of an FP32 sum, as a share of its terms' magnitudes: roundings add at random."""
    return (8 + count**0.5) * ROUNDING


def assert_stats(input, centered):
    stats, (mean, rstd) = ops.norm_stats(input, centered, EPS), exact_stats(input, centered)
    share = summing(input.shape[1])
    assert_within(stats[:, :1], mean, share * input.double().abs().mean(1, True))
    # The variance is taken about the rounded mean, which adds the square of that error and no more.
    shifted = ((stats[:, :1] - mean) * rstd).square()
    assert_within(stats[:, 1:], rstd, (share + shifted) * rstd)


@shapes
@kinds
def test_statistics(every_backend, rows, cols, centered):
    for dtype in oracle.DTYPES:
        input = torch.randn(rows, cols) * 2 ** torch.randn(rows, 1) + torch.randn(rows, 1)
        assert_stats(input.to(dtype), centered)


@pytest.mark.parametrize("cols", [64, 77, 768, 8192])
def test_a_large_mean_or_a_leading_outlier_does_not_cancel_the_variance(every_backend, cols):
    input = torch.randn(6, cols) + torch.tensor([[1e3], [-1e4], [1e5], [0], [1e3], [0]])
    input[3:5, 0] = 1e4
    input[5, :16] = 1e4
    assert_stats(input, True)


@pytest.mark.parametrize("cols", [3, 77, 768])
def test_a_constant_row_has_no_negative_variance(every_backend, cols):
    input = (torch.randn(40, 1) * 1e6).expand(40, cols)
    rstd = ops.norm_stats(input, True, EPS)[:, 1]
    assert bool(((rstd > 0) & (rstd <= 1.0001 * EPS**-0.5)).all())


def backward_arguments(rows, cols, dtype, centered=True):
    grad, input, skip = torch.randn(3, rows, cols).to(dtype).unbind()
    input = input + 1
    stats = torch.cat(exact_stats(input, centered), 1).float()
    return grad.clone(), input, stats, torch.randn(cols).to(dtype), skip.clone()


def assert_backward(grad, input, stats, gain, centered, zero_centered, skip):
    grad_input, sums = ops.norm_backward(grad, input, stats, gain, centered, zero_centered, skip)
    x, g = input.double().requires_grad_(), grad.double()
    mean, rstd = exact_stats(x, centered)
    unit, scaled = (x - mean) * rstd, g * (gain.double() + zero_centered)
    passed = torch.zeros_like(g) if skip is None else skip.double()
    expected = torch.autograd.grad(unit, x, scaled)[0] + passed

    # Each term's magnitude, with the rounding of the stored mean.
    reach, size = ((x.abs() + mean.abs()) * rstd).detach(), scaled.abs()
    terms = (size + size.mean(1, True) + reach * (size * reach).mean(1, True)) * rstd.detach()
    allowed = summing(x.shape[1]) * (terms + passed.abs())
    # One rounding: the skip gradient is added in FP32.
    limits = torch.finfo(input.dtype)
    allowed += limits.eps / 2 * (expected.abs() + allowed + limits.smallest_normal)
    assert grad_input.dtype == input.dtype
    assert_within(grad_input, expected, allowed)
    assert_within(sums[0], (g * unit.detach()).sum(0), summing(len(x)) * (g.abs() * reach).sum(0))
    assert_within(sums[1], g.sum(0), summing(len(x)) * g.abs().sum(0))


@shapes
@kinds
def test_backward_with_and_without_a_skip_gradient(every_backend, rows, cols, centered):
    for dtype in oracle.DTYPES:
        *tensors, skip = backward_arguments(rows, cols, dtype, centered)
        assert_backward(*tensors, centered, False, skip)
        assert_backward(*tensors, centered, True, None)


@pytest.mark.parametrize("layout", oracle.LAYOUTS)
@pytest.mark.parametrize("cols", [64, 77])
def test_any_layout_is_read(every_backend, layout, cols):
    grad, input, _, gain, skip = backward_arguments(9, cols, torch.bfloat16)
    grad, input, gain, skip = (oracle.laid_out(t, layout) for t in (grad, input, gain, skip))
    assert_stats(input, True)
    assert_backward(grad, input, ops.norm_stats(input, True, EPS), gain, True, False, skip)


@pytest.mark.parametrize("cols", [64, 77])
def test_no_rows_give_zero_parameter_gradients(every_backend, cols):
    *tensors, skip = backward_arguments(0, cols, torch.bfloat16)
    grad_input, sums = ops.norm_backward(*tensors, True, False, skip)
    assert grad_input.shape == (0, cols)
    assert torch.equal(sums, torch.zeros(2, cols))


@pytest.mark.parametrize("cols", [64, 77, 768])
def test_a_nan_stays_in_its_row_and_column(every_backend, cols):
    grad, input, stats, gain, skip = backward_arguments(50, cols, torch.bfloat16)
    clean, clean_sums = ops.norm_backward(grad, input, stats, gain, True, False, skip)
    grad[11, 5] = skip[20, 7] = torch.nan
    grad_input, sums = ops.norm_backward(grad, input, stats, gain, True, False, skip)
    clean[11] = clean[20, 7] = clean_sums[:, 5] = torch.nan
    torch.testing.assert_close(
        (grad_input, sums), (clean, clean_sums), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("skip", "message"),
    [(torch.zeros(6, 20), r"skip.*\[6, 20\]"), (torch.zeros(5, 20).half(), "skip.*float16")],
)
def test_a_bad_skip_gradient_is_named(skip, message):
    *tensors, _ = backward_arguments(5, 20, torch.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.norm_backward(*tensors, True, False, skip)


@pytest.mark.parametrize(("rows", "cols"), [(1100, 64), (140, 256), (90, 768), (6, 8192)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_on_cuda_each_pass_is_one_launch_that_reads_each_tensor_once(rows, cols, dtype):
    grad, input, stats, gain, skip = backward_arguments(rows, cols, dtype)
    with host_card(multiprocessors=2) as (card, counts):
        for tensor, reads in ((input, 2), (grad, 1), (skip, 1)):
            card.watch_begin, card.watch_end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
            counts.kernels = counts.watched_bytes = 0
            ops.norm_stats(input, True, EPS)
            ops.norm_backward(grad, input, stats, gain, True, False, skip)
            assert (counts.kernels, counts.watched_bytes) == (2, reads * tensor.nbytes)


@pytest.mark.parametrize(("rows", "cols"), [(1100, 64), (90, 768), (35, 77)])
def test_on_cuda_the_order_of_threads_and_blocks_changes_no_bit(rows, cols):
    *tensors, skip = backward_arguments(rows, cols, torch.float32)
    results = []
    for backwards in (0, 1):
        with host_card(multiprocessors=3, reversed=backwards):
            stats = ops.norm_stats(tensors[1], True, EPS)
            results.append((stats, *ops.norm_backward(*tensors, True, False, skip)))
    assert all(map(torch.equal, *results))
