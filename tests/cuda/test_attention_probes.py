"""The first-use probes of PyTorch's flash and memory-efficient attention operators."""

import contextlib
import math

import host_efficient
import host_flash
import pytest
import torch
from backends import host_card
from host_flash import Fault
from torch.utils.flop_counter import FlopCounterMode

import transformer_fp8 as te
from transformer_fp8._attention import choice
from transformer_fp8._core.extension import native

FINDINGS = {
    Fault.MISSING: "this build of PyTorch left it out",
    Fault.TOP_LEFT: "a causal mask, its output",
    Fault.WINDOW_OFF_BY_ONE: "a causal window, its output",
    Fault.BACKWARD_IGNORES_WINDOW: "a causal window, its gradient",
    Fault.HEADS_INTERLEAVED: "packed sequences, its output",
    Fault.LOGSUMEXP_IN_BITS: "packed sequences, its log-sum-exp",
    Fault.KEYLESS_ROWS_UNWRITTEN: "packed sequences, its output",
    Fault.IGNORES_SEQUSED: "a cache, its output",
}


def windowed_step(dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    heads = torch.randn(30, 2, 2, 16, generator=generator).to(dtype).requires_grad_()
    output = te.DotProductAttention(2, 16, window_size=(5, 0))(heads, heads, heads)
    return output, *torch.autograd.grad(output.sum(), heads)


@pytest.mark.parametrize("fault", Fault)
def test_a_failed_probe_says_why_once_and_the_other_route_takes_over(fault):
    expected = windowed_step()
    with host_card(probe=True, flash_fault=fault):
        with pytest.warns(RuntimeWarning, match=f"SELF-TEST on cpu: .*{FINDINGS[fault]}") as caught:
            windowed_step()
        host_flash.calls().clear()
        torch.testing.assert_close(windowed_step(), expected, rtol=0, atol=0)
        assert (len(caught), host_flash.calls()) == (1, [])
        assert native.backend_name("cpu") == "host-cuda-sm_90"


def test_a_healthy_card_is_probed_once():
    with host_card(probe=True):
        windowed_step()
        assert len(host_flash.calls()) > 2
        host_flash.calls().clear()
        windowed_step()
        assert [call.backward for call in host_flash.calls()] == [False, True]


@pytest.mark.parametrize("around", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_probe_is_unseen_by_whatever_surrounds_the_first_call(around):
    before = torch.get_rng_state()
    with contextlib.ExitStack() as stack:
        stack.enter_context(host_card(probe=True))
        stack.enter_context(around())
        counter = stack.enter_context(FlopCounterMode(display=False))
        assert native.flash_attention_works("cpu")
        assert host_flash.calls()
    assert counter.get_total_flops() == 0
    assert torch.equal(torch.get_rng_state(), before)


def in_bits(forward):
    def faulty(*args, **kwargs):
        out, lse, *rest = forward(*args, **kwargs)
        return out, lse / math.log(2), *rest

    return faulty


def without_bias(backward):
    return lambda *args, **kwargs: backward(*args[:4], None, *args[5:], **kwargs)


@pytest.mark.parametrize(
    ("operator", "fault", "finding"),
    [
        ("_forward", in_bits, "a causal mask, its log-sum-exp"),
        ("_backward", without_bias, "a bias in BF16, its gradient"),
    ],
)
def test_a_faulty_memory_efficient_kernel_is_found(monkeypatch, operator, fault, finding):
    expected = windowed_step(torch.float32)
    monkeypatch.setattr(choice, "_is_card", lambda _: True)
    with host_card(probe=True), host_efficient.active():
        assert native.efficient_attention_works("cpu")
    monkeypatch.setattr(host_efficient, operator, fault(getattr(host_efficient, operator)))
    with host_card(probe=True), host_efficient.active():
        with pytest.warns(RuntimeWarning, match=f"MEMORY-EFFICIENT.*{finding}"):
            torch.testing.assert_close(windowed_step(torch.float32), expected)
        assert native.flash_attention_works("cpu")
