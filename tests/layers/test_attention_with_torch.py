"""Attention by blocks, where it meets PyTorch's other features."""

import pytest
import reference
import torch
from oracle import relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel

import transformer_fp8 as te
from transformer_fp8._attention.packing import Segments, cumulative

WINDOW = (2, 0)


def windowed(**options):
    return te.DotProductAttention(2, 8, qkv_format="bshd", window_size=WINDOW, **options)


def heads(tokens=6):
    return torch.randn(2, tokens, 2, 8, dtype=torch.float64, requires_grad=True)


def gradient(output, input, **options):
    return torch.autograd.grad(output.square().sum(), input, **options)[0]


def test_the_output_may_be_written_to():
    x = heads()
    expected = gradient(reference.attend(x, x, x, WINDOW) + 1, x)
    torch.testing.assert_close(gradient(windowed()(x, x, x).add_(1), x), expected)


def test_the_math_kernel_gives_a_second_derivative():
    x = heads()
    with sdpa_kernel(SDPBackend.MATH):
        outputs = windowed()(x, x, x), reference.attend(x, x, x, WINDOW)
    torch.testing.assert_close(*(gradient(gradient(y, x, create_graph=True), x) for y in outputs))


def test_an_exported_window_takes_fewer_tokens_than_it_spans():
    layer = te.DotProductAttention(2, 8, qkv_format="bshd", window_size=(8, 0))
    axes = {1: torch.export.Dim("tokens", min=2, max=100)}
    long, short = (tuple(heads(n).detach() for _ in range(3)) for n in (20, 4))
    program = torch.export.export(layer, long, dynamic_shapes=[axes] * 3).module()
    torch.testing.assert_close(program(*short), reference.attend(*short, (8, 0)))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_cache_keeps_its_dtype_under_autocast_and_backward_may_wait(recompute):
    x = heads(7).detach().float().requires_grad_()
    layer, cache, outputs = windowed(), te.InferenceParams(2, 9, 2, 8, torch.float32), []
    for part in x.split(6, 1):
        cache.pre_step(dict.fromkeys((0, 1), part.shape[1]))
        with torch.autocast("cpu", torch.float16):
            options = {"inference_params": cache, "checkpoint_core_attention": recompute}
            outputs.append(layer(part, part, part, **options))
    expected = reference.attend(x.double(), *[x.detach().double()] * 2, WINDOW)
    assert relative_error(gradient(torch.cat(outputs, 1), x), gradient(expected, x)) < 2**-8


def test_offsets_that_are_set_by_hand_choose_the_caches_rows():
    layer, cache, x = windowed(), te.InferenceParams(2, 9), heads().detach()
    outputs = [[], []]
    for start, stop in ((0, 4), (4, 6)):
        for row in (0, 1):
            cache.batch_size_offset, cache.sequence_len_offset = row, start
            part = x[row : row + 1, start:stop]
            outputs[row].append(layer(part, part, part, inference_params=cache))
    found = torch.cat([torch.cat(parts, 1) for parts in outputs])
    torch.testing.assert_close(found, reference.attend(x, x, x, WINDOW))


def test_a_step_may_add_no_more_tokens_than_max_ctx_len():
    cache = te.InferenceParams(2, 9, max_ctx_len=4)
    for _ in range(2):
        cache.pre_step({0: 4})
    with pytest.raises(ValueError, match="max_ctx_len=5, but it is 4"):
        cache.pre_step({1: 5})


def test_a_huge_bias_from_inference_mode_may_hide_a_whole_row():
    with torch.inference_mode():
        bias = torch.zeros(2, 1, 1, 6, dtype=torch.float64)
        bias[1, ..., :3] = -1e30
    x, layer = heads(), te.DotProductAttention(2, 8, None, 1e-12, qkv_format="bshd")
    ours = layer(x, x, x, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    expected = reference.attend(x, x, x, (-1, 0), bias=bias.clone())
    torch.testing.assert_close(gradient(ours, x), gradient(expected, x))


@pytest.mark.parametrize("inference", [False, True])
def test_refilled_cu_seqlens_forget_their_lengths(inference):
    """On meta as on a card, the host knows only what `pack` left on the tensor."""
    with torch.inference_mode(inference):
        cu_seqlens = cumulative([6, 2], torch.device("meta"))
        assert Segments(cu_seqlens, None, None, 8).longest == 6
        cu_seqlens.copy_(torch.tensor([0, 1, 8]))
        assert Segments(cu_seqlens, None, None, 8).longest is None
