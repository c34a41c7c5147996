"""Attention's CUDA route, on the strict model of the flash operators and on a card.

tests/layers/test_attention_kernels.py compares it with float64 over random options.
"""

import contextlib
import itertools
import math

import backends
import host_flash
import pytest
import reference
import torch
import torch.nn.functional as F
from oracle import relative_error

import transformer_fp8 as te
from transformer_fp8._core.torch_internals import intercepting

HEADS = 4


@pytest.fixture
def card(each_device):
    with contextlib.nullcontext() if each_device == "cuda" else backends.host_card():
        yield


def offsets(lengths, start=0):
    return torch.tensor([*itertools.accumulate(lengths, initial=start)], dtype=torch.int32)


@pytest.mark.parametrize("softmax", ["vanilla", "learnable"])
@pytest.mark.parametrize(("start", "tail", "longest"), [(12, 30, 7), (0, 3, 512), (600, 1100, 512)])
def test_rows_outside_every_sequence_are_zeros_and_nan_there_goes_nowhere(
    card, softmax, start, tail, longest
):
    """The operators leave such rows unwritten. There may be more of them than `max_seqlen`."""
    layer = te.DotProductAttention(HEADS, 8, 2, qkv_format="thd", softmax_type=softmax)
    real = [torch.randn(12, *shape).half() for shape in ((HEADS, 8), (2, 8), (2, 8), (HEADS * 8,))]

    def surrounded(tensor, start, tail, value):
        return F.pad(tensor.flatten(1), (0, 0, start, tail), value=value).unflatten(
            1, tensor.shape[1:]
        )

    def results(start, tail):
        *operands, grad = (surrounded(t, start, tail, math.nan).requires_grad_() for t in real)
        output = layer(*operands, cu_seqlens_q=offsets([5, 0, 7], start), max_seqlen_q=longest)
        assert layer.last_kernel.name == "flash"
        return output, *torch.autograd.grad(output, [*operands, *layer.parameters()], grad)

    exact = [tensor.double().requires_grad_() for tensor in real[:3]]
    sinks = [parameter.double() for parameter in layer.parameters()]
    sequences = zip(*(tensor[None].split([5, 7], 1) for tensor in exact), strict=True)
    options = {"sinks": sinks[0]} if sinks else {}
    output = torch.cat([reference.attend(*each, (-1, 0), **options)[0] for each in sequences])
    expected = output, *torch.autograd.grad(output, [*exact, *sinks], real[3].double())
    actual = results(start, tail)
    for ours, truth in zip(actual[:4], expected, strict=False):
        assert not torch.cat([ours[:start], ours[start + 12 :]]).any()
        assert relative_error(ours[start : start + 12], truth) < 2 * 2**-10  # four roundings
    for ours, truth in zip(actual[4:], expected[4:], strict=True):
        # A sum over the tokens, which may cancel.
        assert (ours - truth).abs().max() < 12 * 2**-10


@pytest.mark.parametrize(
    ("dtype", "width", "options"),
    [
        (torch.bfloat16, 8, {"core_attention_bias_type": "alibi"}),
        (torch.float32, 8, {}),
        (torch.bfloat16, 264, {}),
        (torch.bfloat16, 200, {}),
    ],
)
def test_what_the_operators_refuse_or_get_wrong_never_reaches_them(dtype, width, options):
    heads = torch.randn(9, 1, 2, width).to(dtype).requires_grad_()
    with backends.host_card(arch=89):
        module = te.DotProductAttention(2, width, window_size=(3, 0))
        module(heads, heads, heads, **options).sum().backward()
        assert host_flash.calls() == []


def layer_step(kind):
    """A function that trains a layer for one step. Its lengths and masks are on the device."""
    format = "thd" if kind.startswith("packed") else "bshd"
    layer = te.TransformerLayer(
        *(32, 64, HEADS),
        num_gqa_groups=2,
        attn_input_format=format,
        self_attn_mask_type="causal" if kind == "window" else "padding_causal",
        params_dtype=torch.bfloat16,
        recipe=te.Float8CurrentScaling(),
    )
    options = {
        "window": {"window_size": (3, 0)},
        "padding": {"attention_mask": torch.arange(16).view(2, 1, 1, 8) < 3},
        "packed": {"cu_seqlens_q": offsets([2, 9, 3]), "max_seqlen_q": 9},
        "packed, with no max_seqlen": {"cu_seqlens_q": offsets([2, 9, 3])},
    }[kind] | {"rotary_pos_emb": torch.zeros(16, 1, 1, 8)}
    input = torch.randn(*((16,) if format == "thd" else (2, 8)), 32).bfloat16().requires_grad_()
    return lambda: layer(input, **options).sum().backward()


kinds = pytest.mark.parametrize(
    "kind", ["window", "padding", "packed", "packed, with no max_seqlen"]
)


@kinds
def test_a_step_reads_no_value_and_copies_nothing_from_the_host(kind):
    # Meta tensors have no values, so whatever would wait for a card raises here.
    with torch.device("meta"):
        step = layer_step(kind)
    called, from_host = set(), []

    def note(operator, args, kwargs):
        called.add(operator.name())
        if any(isinstance(t, torch.Tensor) and t.is_cpu and t.dim() for t in args):
            from_host.append(operator.name())
        return operator(*args, **kwargs)

    with intercepting(note):
        step()
    assert {"aten::_flash_attention_forward", "aten::_flash_attention_backward"} <= called
    assert from_host == []


@kinds
def test_a_step_never_waits_for_the_card(gpu, kind):
    step = layer_step(kind)
    step()  # the probes do wait
    with contextlib.ExitStack() as stack:
        torch.cuda.set_sync_debug_mode("error")
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        step()
