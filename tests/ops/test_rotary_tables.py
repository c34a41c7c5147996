"""Rotary embedding by a model's own tables, on every path, against float64."""

import oracle
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from transformer_fp8._core.extension import ops


def as_transformers_does(x, cos, sin, interleaved):
    """Llama's formula, or GLM's if interleaved."""
    dim = cos.shape[-1]
    part, rest = x[..., :dim], x[..., dim:]
    if interleaved:
        cos, sin = (table[..., : dim // 2].repeat_interleave(2, -1) for table in (cos, sin))
        quarter_turn = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        quarter_turn = torch.cat([-part[..., dim // 2 :], part[..., : dim // 2]], -1)
    return torch.cat([part * cos[:, :, None] + quarter_turn * sin[:, :, None], rest], -1)


@pytest.mark.parametrize("interleaved", [False, True])
@given(
    shape=st.tuples(*[st.integers(1, 4)] * 3),
    widths=st.tuples(st.integers(1, 40), st.integers(0, 20)),
    dtypes=st.tuples(*[st.sampled_from([*oracle.DTYPES, torch.float64])] * 3),
    layouts=st.tuples(*[st.sampled_from(oracle.LAYOUTS)] * 3),
    shared=st.booleans(),
)
@example((2, 3, 2), (300, 1), (torch.float32,) * 3, ("sliced",) * 3, False)
@example((2, 50, 4), (64, 0), (torch.bfloat16,) * 3, ("sliced", "contiguous", "expanded"), True)
def test_any_tables_give_the_formula_and_its_gradient(
    every_backend, interleaved, shape, widths, dtypes, layouts, shared
):
    pairs, spare = widths
    table = (1 if shared else shape[0], shape[1], 2 * pairs)
    values = torch.randn(*shape, 2 * pairs + spare), *(2 * torch.rand(2, *table) - 1)
    input, cos, sin = map(oracle.laid_out, map(torch.Tensor.to, values, dtypes), layouts)
    wide = input.double().detach().requires_grad_()
    expected = as_transformers_does(wide, cos.double(), sin.double(), interleaved)
    output = ops.rotary_by_tables(input.requires_grad_(), cos, sin, interleaved)
    assert output.is_contiguous()
    assert output.dtype == input.dtype

    # Attention hands back its gradient with the heads before the sequence.
    grad = torch.randn_like(output).transpose(1, 2).contiguous().transpose(1, 2)
    output.backward(grad)
    expected.backward(grad.double())
    # One rounding to the dtype, after three in FP32 on terms below 8.
    rtol = torch.finfo(input.dtype).eps / 2
    for actual, exact in ((output, expected), (input.grad, wide.grad)):
        torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=2**-19)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_nothing_is_copied_on_the_way_to_the_kernel(backend, dtype, interleaved):
    if backend == "portable":
        pytest.skip("it is made of ATen's operators")
    query = torch.randn(2, 5, 6, 16, dtype=torch.bfloat16)[:, :, 1:4].requires_grad_()
    cos, sin = torch.randn(2, 2, 9, 16, dtype=dtype)[:, :, :5]
    grad = torch.randn(2, 3, 5, 16, dtype=torch.bfloat16).transpose(1, 2)
    with torch.autograd.profiler.profile() as profile:
        torch.autograd.grad(ops.rotary_by_tables(query, cos, sin, interleaved), query, grad)
    called = {event.name for event in profile.function_events if event.name.startswith("aten::")}
    assert called == {"aten::empty"}


@pytest.mark.parametrize("shape", [(1, 5, 7), (1, 5, 10), (3, 5, 8), (5, 8)])
def test_tables_that_do_not_fit_are_named(shape):
    with pytest.raises(ValueError, match=", ".join(map(str, shape))):
        ops.rotary_by_tables(torch.zeros(2, 5, 3, 8), torch.ones(shape), torch.ones(shape), False)
