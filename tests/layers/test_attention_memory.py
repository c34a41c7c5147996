"""Attention's memory grows with the tokens, and its work with the pairs that are seen."""

import itertools

import pytest
import torch
from torch.autograd.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import transformer_fp8 as te


def documents(tokens):
    """One long document and many short ones: padded to the longest, these would be square."""
    lengths = [tokens // 4] + [64] * (3 * tokens // 256)
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def first_tokens(tokens):
    return (torch.arange(tokens) < 3 * tokens // 4)[None, None, None]


# The layer's options, and the call's for a number of tokens.
CASES = {
    "window": ({"window_size": (512, 0)}, lambda n: {}),
    "left padding": ({}, lambda n: {"attention_mask": first_tokens(n)}),
    "right padding": ({}, lambda n: {"attention_mask": first_tokens(n).flip(3)}),
    "packed": ({"qkv_format": "thd"}, lambda n: {"cu_seqlens_q": documents(n)}),
    "sinks": ({"softmax_type": "learnable", "window_size": (64, 0)}, lambda n: {}),
    "alibi": ({}, lambda n: {"core_attention_bias_type": "alibi"}),
    "dropout": ({"attention_dropout": 0.1}, lambda n: {}),
    "bias of the keys": (
        {},
        lambda n: {
            "core_attention_bias_type": "post_scale_bias",
            "core_attention_bias": torch.zeros(n),
        },
    ),
}


def step(case, tokens, dtype=torch.float32):
    """Returns the bytes saved for backward."""
    options, call = CASES[case]
    layer = te.DotProductAttention(1, 8, **options)
    axes = (tokens,) if layer.qkv_format == "thd" else (tokens, 1)
    qkv, saved = torch.randn(*axes, 3, 1, 8, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes) or t, lambda t: t
    ):
        output = layer(qkv_layer=qkv, **call(tokens))
    output.sum().backward()
    return sum(saved)


def events_of(*arguments):
    """The profiler sees inside our operators, which a dispatch mode does not."""
    with profile(profile_memory=True, record_shapes=True, use_kineto=True) as run:
        saved = step(*arguments)
    return sorted(run.kineto_results.events(), key=lambda event: event.start_ns()), saved


def peak_and_saved(case, tokens):
    events, saved = events_of(case, tokens)
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes)), saved


@pytest.mark.parametrize("case", CASES)
def test_four_times_the_tokens_take_at_most_five_times_the_memory(case):
    tokens = 1024 if case in ("dropout", "bias of the keys") else 4096
    for short, long in zip(*(peak_and_saved(case, n) for n in (tokens, 4 * tokens)), strict=True):
        assert short < long <= 5 * short


class Allocated(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.total += sum(t.nbytes for t in tree_leaves(result) if torch.is_tensor(t))
        return result


@pytest.mark.parametrize("case", ["window", "left padding", "right padding", "packed", "sinks"])
def test_the_way_to_flash_attention_is_linear_and_reads_no_tensor(case):
    totals = []
    for tokens in (4096, 16384):
        with torch.device("meta"), Allocated() as allocated:
            step(case, tokens, torch.bfloat16)
        totals.append(allocated.total)
    assert totals[1] <= 5 * totals[0]


@pytest.mark.parametrize(
    ("case", "seen", "slack"),
    [
        ("window", 4096 * 513, 1.4),
        ("packed", 1024**2 + 48 * 64**2, 1),
        ("left padding", 1024**2, 1),
    ],
)
def test_the_kernel_is_not_given_the_pairs_that_are_hidden(case, seen, slack):
    shapes = [
        event.shapes()
        for event in events_of(case, 4096)[0]
        if event.name() == "aten::_scaled_dot_product_flash_attention_for_cpu"
    ]
    assert 0.9 * seen < sum(query[2] * key[2] for query, key, *_ in shapes) <= slack * seen
