"""The CUDA backend on each kind of card, and what it costs in launches and reads."""

import concurrent.futures
import contextlib

import backends
import oracle
import pytest
import torch
from backends import host_card
from oracle import E4M3, E5M2, through_fp8

import transformer_fp8 as te
from transformer_fp8._core.extension import native, ops


def step(layer, input, grad):
    input = input.detach().requires_grad_()
    output = layer(input)
    return output, *torch.autograd.grad(output, (input, *layer.parameters()), grad)


def assert_linear_is_right(dtype=torch.bfloat16, tokens=33):
    layer = te.Linear(100, 37, dtype=dtype, recipe=te.DelayedScaling())
    input, grad = torch.randn(tokens, 100).to(dtype), torch.randn(tokens, 37).to(dtype)
    output, grad_input, grad_weight, _ = step(layer, input, grad)
    x, w, g = through_fp8(input, E4M3), through_fp8(layer.weight, E4M3), through_fp8(grad, E5M2)
    oracle.assert_product(output, x, w.t(), layer.bias)
    oracle.assert_product(grad_input, g, w)
    oracle.assert_product(grad_weight, g.t(), x)


@pytest.mark.parametrize("arch", [89, 90, 100, 120])
@pytest.mark.parametrize("version", [120803, 120901, 130100, 130403])
def test_every_card_and_library_takes_our_products(arch, version):
    with host_card(probe=True, arch=arch, cublas_version=version) as (_, counts):
        assert native.backend_name("cpu") == f"host-cuda-sm_{arch}"
        for dtype in oracle.DTYPES:
            assert_linear_is_right(dtype)
            assert_linear_is_right(dtype, tokens=1)
        assert counts.products == 18


@pytest.mark.parametrize(
    ("card", "message"),
    [({"arch": 80}, "sm_80.*no FP8 units"), ({"no_algorithm": 1}, "no FP8 algorithm")],
)
def test_without_an_fp8_product_the_casts_still_run_and_it_says_so_once(card, message):
    with host_card(probe=True, **card) as (_, counts):
        with pytest.warns(RuntimeWarning, match=message) as caught:
            [assert_linear_is_right(dtype) for dtype in oracle.DTYPES]
        assert (len(caught), counts.products, counts.kernels) == (1, 0, 21)


@pytest.mark.parametrize(
    ("card", "message"),
    [
        (
            {"no_kernel_image": 1, "arch": 75},
            "no code for compute capability 7.5.*TORCH_CUDA_ARCH_LIST=7.5",
        ),
        ({"wrong_products": 1}, "SELF-TEST.*product was wrong"),
        ({"ignores_beta": 1}, "SELF-TEST.*accumulating product was wrong"),
    ],
)
def test_a_failed_probe_warns_and_the_portable_backend_takes_over(card, message):
    with contextlib.ExitStack() as stack:
        with pytest.warns(RuntimeWarning, match=message):
            stack.enter_context(host_card(probe=True, **card))
        assert native.backend_name("cpu") == "portable"
        assert_linear_is_right()


def test_the_probe_passes_a_coarse_accumulator_and_draws_no_random_number():
    before = torch.get_rng_state()
    with host_card(probe=True, accumulator_bits=13):
        assert native.backend_name("cpu") == "host-cuda-sm_90"
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_casts_are_byte_identical_to_the_cpu_backends(dtype):
    values = (torch.randn(300, 333) * 10 ** torch.randn(300, 1)).to(dtype)
    results = []
    for name in ("cpu", "host-cuda", "host-cuda-reversed"):
        with backends.use(name):
            results.append(ops.cast([values], [E4M3, 0, 0, 0], transposed=True))
    assert all(map(torch.equal, results[0] * 2, results[1] + results[2]))


@pytest.mark.parametrize(
    ("recipe", "reads"), [(te.DelayedScaling(), 1), (te.Float8CurrentScaling(), 2)]
)
def test_a_step_reads_input_and_gradient_once_and_launches_ten_kernels(recipe, reads):
    layer = te.Linear(256, 144, dtype=torch.bfloat16, recipe=recipe)
    input, grad = torch.randn(200, 256).bfloat16(), torch.randn(200, 144).bfloat16()
    with host_card() as (card, counts):
        step(layer, input, grad)
        te.update_scales()
        for tensor, expected in ((input, reads), (grad, reads), (layer.weight, reads + 1)):
            card.watch_begin, card.watch_end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
            counts.kernels = counts.products = counts.watched_bytes = 0
            with torch.profiler.profile() as profile:
                step(layer, input, grad)
            assert counts.watched_bytes == expected * tensor.nbytes
            # Two launches for each of three casts, one for the weight's repeat, and three products.
            assert (counts.kernels, counts.products) == (7, 3)
            stock = {event.name for event in profile.events() if event.name.startswith("aten::")}
            assert stock <= {"aten::empty", "aten::detach"}


def test_delayed_scaling_that_is_never_updated_costs_what_current_scaling_does():
    """Transformer Engine's published benchmark is such a loop: it has no optimizer."""
    input, grad = torch.randn(128, 256).bfloat16(), torch.randn(128, 128).bfloat16()
    costs = []
    for recipe in (te.Float8CurrentScaling(), te.DelayedScaling()):
        layer = te.Linear(256, 128, dtype=torch.bfloat16, recipe=recipe)
        with host_card(watch_end=2**62) as (_, counts):
            for _ in range(3):
                step(layer, input, grad)
            costs.append((counts.kernels, counts.watched_bytes))
            # The weight is cast for two products.
            assert counts.encoded == 3 * (input.numel() + grad.numel() + 2 * layer.weight.numel())
    assert costs[0] == costs[1]


def test_plans_are_cached_and_the_cache_is_bounded():
    data, _, record, _ = ops.cast([torch.randn(2112, 16)], [E4M3, 0, 0, 0])
    out = torch.empty(2112, 16)

    def multiply(rows):
        left = data[: rows + -rows % 16]
        ops.product_into(out[:rows], left, record, E4M3, data[:16], record, E4M3, False)

    with host_card() as (_, counts):
        # A new thread starts with an empty cache.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            list(thread.map(multiply, [1, 2, 1, 2, 1]))
            assert counts.heuristics == 2
            list(thread.map(multiply, [*range(3, 2100), 1]))
        assert counts.heuristics == 2100


def test_threads_may_run_layers_at_once():
    layer = te.Linear(64, 48, recipe=te.Float8CurrentScaling())
    batches = [(torch.randn(20, 64), torch.randn(20, 48)) for _ in range(16)]
    with host_card(), concurrent.futures.ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda batch: step(layer, *batch), batches))
        for batch, results in zip(batches, together, strict=True):
            assert all(map(torch.equal, results, step(layer, *batch)))
