"""`linear_cross_entropy`, against stock PyTorch in float64."""

import contextlib

import backends
import host_mixed
import pytest
import torch
import torch.nn.functional as F

import transformer_fp8 as te
from transformer_fp8._bench.harness import Machine

WIDTH, WORDS = 24, 75


def problem(shape=(3, 7), dtype=torch.float32, words=WORDS):
    sizes = ((*shape, WIDTH), (words, WIDTH), (words,))
    leaves = [(torch.randn(size) / 2).to(dtype).requires_grad_() for size in sizes]
    target = torch.randint(words, shape)
    target.view(-1)[1::5] = -100
    return leaves, target


def ours(leaves, target, **options):
    input, weight, bias = leaves
    return te.linear_cross_entropy(input, weight, target, linear_bias=bias, **options)


def stock(leaves, target, logit_scale=1.0, softcap=None, weight=None, **options):
    logits = F.linear(*(leaf.double() for leaf in leaves)) * logit_scale
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    weight = None if weight is None else weight.double()
    loss = F.cross_entropy(logits.view(-1, logits.shape[-1]), target.flatten(), weight, **options)
    return loss.view(target.shape) if loss.dim() else loss


def results(loss, leaves):
    upstream = 0.37 + torch.arange(loss.numel()).view(loss.shape) % 3
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, wanted, upstream.to(loss.dtype))]


def errors(found, expected):
    return [float((a.double() - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]


@pytest.mark.parametrize(
    ("dtype", "reduction", "options"),
    [
        (torch.float32, "mean", {}),
        (torch.float32, "none", {"label_smoothing": 0.1, "softcap": 2.0, "weighted": True}),
        (torch.float32, "mean", {"label_smoothing": 0.2, "logit_scale": 0.5, "weighted": True}),
        (torch.bfloat16, "sum", {"softcap": 30, "logit_scale": 2}),
        (torch.float16, "mean", {}),
    ],
)
def test_loss_and_gradients_match_to_rounding(dtype, reduction, options, backend):
    leaves, target = problem(dtype=dtype)
    options = dict(options, reduction=reduction)
    if options.pop("weighted", False):
        options["weight"] = torch.rand(WORDS)
    expected = results(stock(leaves, target, **options), leaves)
    for chunk_size in (None, 8):
        found = results(ours(leaves, target, chunk_size=chunk_size, **options), leaves)
        assert [each.dtype for each in found] == [torch.float32, *[dtype] * 3]
        # Half an eps for the logits, their gradient, the sum, its scaling and the expected value.
        assert max(errors(found, expected)) < 2.5 * torch.finfo(dtype).eps + 2**-21


@pytest.mark.parametrize("fault", [None, *host_mixed.Fault])
def test_a_wrong_mixed_product_falls_back_loudly(fault):
    leaves, target = problem(dtype=torch.bfloat16)
    warns = (
        pytest.warns(RuntimeWarning, match="OUT_DTYPE FAILED")
        if fault
        else contextlib.nullcontext()
    )
    with backends.host_card(probe=True, mixed_fault=fault), warns:
        found = results(ours(leaves, target, chunk_size=8), leaves)
    assert max(errors(found, results(stock(leaves, target), leaves))) < 2.5 * 2**-7


def test_a_weight_that_is_widened_in_slices():
    leaves, target = problem((3,), torch.float16, 90_000)
    found, expected = (results(f(leaves, target, reduction="sum"), leaves) for f in (ours, stock))
    assert max(errors(found, expected)) < 2.5 * 2**-10


def test_float64_passes_gradcheck_and_backward_can_run_twice():
    leaves, target = problem((5,), torch.float64, 6)
    assert torch.autograd.gradcheck(lambda *x: ours(x, target, softcap=2.0, chunk_size=2), leaves)


def test_autocast_frozen_parts_and_no_gradient(each_device):
    leaves, target = problem()
    leaves[1].requires_grad_(False)
    with torch.autocast(each_device, torch.bfloat16):
        found = results(ours(leaves, target), leaves)
        with torch.no_grad():
            assert torch.equal(ours(leaves, target), found[0])
    assert all(each.dtype == torch.float32 for each in found)
    assert 1e-5 < max(errors(found, results(stock(leaves, target), leaves))) < 2.5 * 2**-7


def test_grad_scalers_factor_reaches_fp16_gradients_before_they_underflow():
    leaves, target = problem((4096,), torch.float16, 2048)
    found, expected = (
        torch.autograd.grad(f(leaves, target) * 2**15, leaves) for f in (ours, stock)
    )
    assert max(errors(found, expected)) < 2.5 * 2**-10


@pytest.mark.parametrize("shape", [(0,), (4,), ()])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_token_or_no_label(shape, reduction):
    leaves, target = problem(shape)
    target.fill_(-100)
    found, expected = (
        results(f(leaves, target, reduction=reduction), leaves) for f in (ours, stock)
    )
    torch.testing.assert_close(found, expected, check_dtype=False, equal_nan=True)


@pytest.mark.parametrize(
    "recipe",
    [
        te.Float8CurrentScaling(),
        te.Float8RowwiseScaling(),
        te.Float8BlockScaling(),
        te.MXFP8BlockScaling(),
    ],
)
@pytest.mark.filterwarnings("ignore:transformer_fp8.* has no MX scales")
def test_an_fp8_head_multiplies_as_linear_does_with_an_e5m2_gradient(recipe, backend):
    leaves, target = problem((40,))
    layer = te.Linear(WIDTH, WORDS, recipe=type(recipe)(fp8_format=te.Format.HYBRID))
    layer.weight, layer.bias = (torch.nn.Parameter(leaf) for leaf in leaves[1:])
    loss = F.cross_entropy(layer(leaves[0]), target, reduction="sum")
    expected = [loss.detach(), *torch.autograd.grad(loss, [leaves[0], *layer.parameters()])]
    loss = ours(leaves, target, recipe=recipe, reduction="sum")
    # A code may flip where the two softmaxes differ in their last place.
    assert max(errors([loss.detach(), *torch.autograd.grad(loss, leaves)], expected)) < 2e-3

    exact = results(stock(leaves, target), leaves)
    chunked = errors(results(ours(leaves, target, recipe=recipe, chunk_size=16), leaves), exact)
    assert 0.01 < max(chunked) < 2**-3
    with te.fp8_autocast(enabled=False):
        assert torch.equal(ours(leaves, target, recipe=recipe), ours(leaves, target))


def test_the_peak_does_not_grow_with_tokens_times_words():
    def peak(tokens):
        leaves, target = problem((tokens,), words=8192)
        machine = Machine(torch.device("cpu"), torch.float32, 1)
        return machine.peak_bytes(lambda: ours(leaves, target, chunk_size=64).backward())

    # Twice the input's gradient and a few numbers, where the logits would be 32,768 bytes a token.
    assert 0 < peak(1280) - peak(256) <= 1024 * (2 * 4 * WIDTH + 32)


def test_nothing_is_read_on_the_host():
    with torch.device("meta"):
        leaves, target = problem((5000,), torch.bfloat16, 128_000)
        found = results(ours(leaves, target, weight=torch.ones(128_000)), leaves)
    assert [each.shape for each in found[1:]] == [leaf.shape for leaf in leaves]


def test_compiles_once_for_any_number_of_tokens():
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((11, "default"), (37, "fail_on_recompile")):
        leaves, target = problem((tokens,))
        options = {"chunk_size": 8, "softcap": 3.0, "recipe": te.Float8CurrentScaling()}
        with torch.compiler.set_stance(stance):
            found = results(compiled(leaves, target, **options), leaves)
        assert all(map(torch.equal, found, results(ours(leaves, target, **options), leaves)))


def test_takes_torchs_options():
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        pytest.skip("this torch has no linear_cross_entropy")
    leaves, target = problem()
    with backends.host_card() as (_, counts):
        ours(leaves, target, options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=5))
        assert counts.kernels == 5
    with pytest.raises(ValueError, match="'compact'"):
        ours(leaves, target, options=torch.nn.LinearCrossEntropyOptions(acc_policy="compact"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "max"}, "'max'"),
        ({"label_smoothing": 1.5}, "1.5"),
        ({"softcap": 0}, "softcap .* 0"),
        ({"chunk_size": 0}, "chunk_size .* 0"),
        ({"recipe": te.DelayedScaling()}, "history of DelayedScaling"),
        ({"weight": torch.ones(3)}, r"weight must have shape \[75\]"),
        ({"target": torch.zeros(3, 7)}, "target must be int64"),
        ({"target": torch.zeros(21).long()}, r"shape \[3, 7\]"),
        ({"target": torch.full((3, 7), 75)}, "target 75 "),
        ({"ignore_index": 3}, "target -100 "),
    ],
)
def test_bad_input_is_named(change, message):
    leaves, target = problem()
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        ours(leaves, **{"target": target} | change)
