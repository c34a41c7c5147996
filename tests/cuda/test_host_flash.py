"""The model of the flash operators, against stock attention in float64 and the written contract."""

import itertools
import math

import host_flash
import pytest
import torch
import torch.nn.functional as F

forward = torch.ops.aten._flash_attention_forward
backward = torch.ops.aten._flash_attention_backward


@pytest.fixture(autouse=True)
def _model():
    with host_flash.active():
        yield


def offsets(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def tokens(count, heads=2, width=8, dtype=torch.float16):
    return torch.randn(count, heads, width).to(dtype).requires_grad_()


def call(**changes):
    arguments = {
        **{"query": tokens(5, 4), "key": tokens(5), "value": tokens(5)},
        **{"cum_seq_q": offsets(2, 3), "cum_seq_k": offsets(2, 3), "max_q": 3, "max_k": 3},
        **{"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False},
    }
    return forward(**arguments | changes)


def assert_near(actual, expected):
    """Three roundings to FP16, of the largest value."""
    assert (actual.double() - expected).abs().max() <= 3 * 2**-11 * expected.abs().max()


@pytest.mark.parametrize(("left", "right"), [(-1, -1), (-1, 0), (20, 0), (3, 5)])
def test_outputs_and_gradients_are_those_of_attention_aligned_to_the_bottom_right(left, right):
    lengths = [(140, 150), (0, 4), (1, 9), (7, 7)]
    query, key, value = operands = tokens(148, 4), tokens(170), tokens(170)
    cum_q, cum_k = (offsets(*side) for side in zip(*lengths, strict=True))
    out, logsumexp, *_ = forward(
        *(*operands, cum_q, cum_k, 140, 150, 0.0, False, False),
        window_size_left=left,
        window_size_right=right,
    )

    def band(queries, keys):
        seen = torch.ones(queries, keys)
        seen = seen if right < 0 else seen.tril(keys - queries + right)
        return seen if left < 0 else seen.triu(keys - queries - left)

    mask = torch.block_diag(*itertools.starmap(band, lengths)).bool()
    wide = [tensor.detach().double().requires_grad_() for tensor in (query, key, value)]
    q, k, v = (tensor.transpose(0, 1) for tensor in wide)
    expected = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)
    scores = (q @ k.repeat_interleave(2, 0).mT / 8**0.5).masked_fill(~mask, -math.inf)
    assert_near(out, expected)
    torch.testing.assert_close(logsumexp, scores.logsumexp(-1).float())
    grad = torch.randn_like(out)
    grads = torch.autograd.grad(out, operands, grad)
    for actual, wanted in zip(
        grads, torch.autograd.grad(expected, wide, grad.double()), strict=True
    ):
        assert_near(actual, wanted)


def test_a_batch_without_offsets_is_its_rows_packed():
    operands = [tokens(6).unflatten(0, (2, 3)) for _ in range(3)]
    out, logsumexp, *_ = forward(*operands, None, None, 3, 3, 0.0, True, False)
    flat = [tensor.flatten(0, 1) for tensor in operands]
    packed, totals, *_ = forward(*flat, offsets(3, 3), offsets(3, 3), 3, 3, 0.0, True, False)
    assert torch.equal(out.flatten(0, 1), packed)
    assert torch.equal(logsumexp, totals.view(2, 2, 3).transpose(0, 1))
    grads = [torch.autograd.grad(each.square().sum(), operands) for each in (out, packed)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_rows_without_keys_are_zero_and_rows_of_no_sequence_are_nan():
    operands = {"query": tokens(5), "key": tokens(5), "value": tokens(5)}
    out, logsumexp, *_ = call(
        **operands, cum_seq_q=offsets(3, 1, 0), cum_seq_k=offsets(2, 0, 2), is_causal=True
    )
    dq, dk, dv = torch.autograd.grad(out, list(operands.values()), torch.randn_like(out))
    assert not torch.cat([out[[0, 3]], dq[[0, 3]], dk[2:4]]).any()
    assert (logsumexp[:, [0, 3]] == math.inf).all()
    for tensor in (out, logsumexp.T, dq, dk, dv):
        assert tensor[4].isnan().all()
        assert not tensor[:4].isnan().any()


def test_dropout_follows_the_seed_and_backward_drops_the_same_pairs():
    # With unit vectors for values, the output shows the dropped probabilities themselves.
    value = torch.eye(64).half()[:, None].requires_grad_()
    zeros, whole = torch.zeros_like(value), offsets(64)
    arguments = (zeros, zeros, value, whole, whole, 64, 64, 0.25, False, False)
    with torch.random.fork_rng():
        out, other = forward(*arguments)[0], forward(*arguments)[0]
    assert torch.equal(out, forward(*arguments)[0])
    assert not torch.equal(out, other)
    assert (out == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert out.max().item() == pytest.approx(1 / 48, rel=2**-10)
    (grad,) = torch.autograd.grad(out, value, value.detach())
    assert torch.equal(grad[:, 0], out[:, 0].T)


REFUSED = {
    "query is torch.float32": lambda: {"query": tokens(5, 4, dtype=torch.float32)},
    "key is torch.bfloat16": lambda: {"key": tokens(5, dtype=torch.bfloat16)},
    "width is 12": lambda: {name: tokens(5, width=12) for name in ("query", "key", "value")},
    "width is 264": lambda: {name: tokens(5, width=264) for name in ("query", "key", "value")},
    "but value is": lambda: {"value": tokens(5, width=16)},
    "3 key heads": lambda: {"key": tokens(5, 3), "value": tokens(5, 3)},
    "stride 2": lambda: {"key": tokens(5, width=16)[..., ::2]},
    "not aligned": lambda: {"key": tokens(5, width=16)[..., 1:9]},
    "torch.int64": lambda: {"cum_seq_q": offsets(2, 3).long()},
    "no sequence": lambda: {"cum_seq_q": offsets()},
    "decreases": lambda: {"cum_seq_q": offsets(3, -1)},
    "leaves the 5 tokens": lambda: {"cum_seq_k": offsets(3, 3)},
    "only one": lambda: {"cum_seq_k": None},
    "max_q is 2": lambda: {"max_q": 2},
    "max_k is 2": lambda: {"max_k": 2},
    "exactly one query": lambda: {"cum_seq_q": offsets(1, 0), "max_q": 1},
    "dropout_p is 1": lambda: {"dropout_p": 1.0},
    "never gets seqused_k": lambda: {"seqused_k": offsets(1)},
    "or alibi_slopes": lambda: {"alibi_slopes": torch.ones(4)},
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_forward_refuses(complaint):
    with pytest.raises(RuntimeError, match=complaint):
        call(**REFUSED[complaint]())


def test_backward_refuses_what_a_gpu_would_misread():
    operands, cum = [tokens(5).detach() for _ in range(3)], offsets(2, 3)
    shape = (cum, cum, 3, 3, 0.0, False)
    out, logsumexp, state, unused, _ = forward(*operands, *shape, False)
    with pytest.raises(RuntimeError, match="logsumexp must be contiguous"):
        backward(out, *operands, out, logsumexp.T.contiguous().T, *shape, state, unused)
    with pytest.raises(RuntimeError, match="not that of this dropout"):
        backward(out, *operands, out, logsumexp, cum, cum, 3, 3, 0.5, False, state, unused)
    state = forward(*operands, *shape, False, alibi_slopes=torch.ones(2))[2]
    with pytest.raises(RuntimeError, match="never gets"):
        backward(out, *operands, out, logsumexp, *shape, state, unused)
