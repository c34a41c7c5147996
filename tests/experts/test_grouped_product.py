"""One stack of experts against float64 products of the cast operands."""

import oracle
import pytest
import torch
from backends import host_card
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import BLOCK, E4M3, ROW, TILE, through_blocks

import transformer_fp8 as te
from transformer_fp8._core import codec, routing
from transformer_fp8._core.extension import native, ops
from transformer_fp8._core.specs import CastWeight, Operand, Recording
from transformer_fp8._weights import encoding

RECIPE = te.Float8RowwiseScaling()


def rows_of(input, ids, weight, bias=None, plan=RECIPE._row_experts_plan, cast=None):
    """Each slot's row, as [tokens, choices, out]."""
    routed = routing.route(ids, len(weight), may_stay_on_device=cast is None)
    extras = {"records": [], "tallies": [], "hint": None, "main_grad": None}
    product = codec.product_arguments(
        *(plan, Recording.OFF),
        weights=[weight],
        biases=[] if bias is None else [bias],
        cast=cast,
        overwrite_main_grad=False,
        **extras,
    )
    steps = codec.Steps()
    steps.gather()
    steps.projections([(product, ())])
    rows = steps.run_experts(input, routed)
    return ops.combine_rows(rows, routed[0].reshape(-1, 1)).view(*ids.shape, rows.shape[1])


def assert_product(actual, left, right, addend=None):
    """PyTorch's grouped product rounds its sums to BF16, before any bias."""
    if not native.grouped_product_works(str(actual.device), 1):
        return oracle.assert_product(actual, left, right, addend)
    sums, exact = left @ right, left @ right + (0 if addend is None else addend.detach().double())
    allowed = 2**-8 * sums.abs() + torch.finfo(actual.dtype).eps * exact.abs()
    allowed += left.shape[1] ** 0.5 * 2**-13 * (left.abs() @ right.abs()) * actual.is_cuda
    allowed += torch.finfo(actual.dtype).smallest_normal
    assert bool(((actual.double() - exact).abs() <= allowed).all())


def cast(matrix, grain=ROW):
    return through_blocks(matrix, E4M3, grain)


def check_against_float64(tokens, experts, inputs, outputs, ids, flipped, dtype):
    """With one choice, so that no sum over a token's rows hides an error."""
    input = torch.randn(tokens, inputs, dtype=dtype, requires_grad=True)
    shape = (inputs, outputs) if flipped else (outputs, inputs)
    stored = torch.randn(experts, *shape, dtype=dtype, requires_grad=True)
    bias = torch.randn(experts, outputs, dtype=dtype, requires_grad=True)
    grad = torch.randn(tokens, outputs, dtype=dtype)
    output = rows_of(input, ids[:, None], stored.mT if flipped else stored, bias)[:, 0]
    output.backward(grad)

    # A line that runs through all the experts has one scale.
    joined = stored.flatten(0, 1)
    along, across = cast(joined).view_as(stored), cast(joined.t()).t().reshape_as(stored)
    forward, backward = (across, along.mT) if flipped else (along.mT, across)
    own = (ids >= 0) & (ids < experts)
    columns = [cast((matrix * own[:, None]).t()) for matrix in (grad, input)]
    for expert in range(experts):
        chosen = ids == expert
        assert_product(output[chosen], cast(input)[chosen], forward[expert], bias[expert])
        assert_product(input.grad[chosen], cast(grad)[chosen], backward[expert])
        weight_grad = stored.grad[expert].t() if flipped else stored.grad[expert]
        assert_product(weight_grad, columns[0][:, chosen], columns[1][:, chosen].t())
        ones = torch.ones(1, int(chosen.sum()), dtype=torch.float64)
        assert_product(bias.grad[expert, None], ones, grad[chosen].double())
        if not chosen.any():
            assert not stored.grad[expert].any()
            assert not bias.grad[expert].any()
    assert not output[~own].any()
    assert not input.grad[~own].any()


@settings(max_examples=12)
@given(st.data())
def test_random_routings_match_float64(every_backend, data):
    draw = data.draw
    experts, tokens = draw(st.integers(1, 5)), draw(st.sampled_from([0, 1, 7, 40, 150]))
    # A short list leaves experts empty, or gives one all. -1 and `experts` are another rank's.
    used = torch.tensor(draw(st.lists(st.integers(-1, experts), min_size=1, max_size=6)))
    check_against_float64(
        *(
            tokens,
            experts,
            draw(st.sampled_from([1, 24, 144])),
            draw(st.sampled_from([1, 32, 133])),
        ),
        ids=used[torch.randint(len(used), (tokens,))],
        flipped=draw(st.booleans()),
        dtype=draw(st.sampled_from(oracle.DTYPES)),
    )


@pytest.mark.parametrize("arch", [80, 89, 100])
@pytest.mark.filterwarnings("ignore:transformer_fp8. this card")
def test_other_cards_loop_over_the_experts(arch):
    with host_card(arch=arch) as (_, counts):
        for flipped in (False, True):
            ids = torch.tensor([0, 2, 2, 3])[torch.randint(4, (70,))]
            check_against_float64(70, 3, 48, 40, ids, flipped, torch.bfloat16)
        # Two experts have rows, for three products in each layout.
        assert counts.products == (0 if arch < 89 else 12)


@pytest.mark.parametrize("grain", [ROW, TILE])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (90, torch.bfloat16)])
def test_frozen_experts_are_multiplied_as_stored(backend, grain, tokens, dtype):
    recipe = te.Float8BlockScaling() if grain == TILE else RECIPE
    plan = recipe._tile_experts_plan if grain == TILE else recipe._row_experts_plan
    weight = torch.randn(3, 140, 200) * torch.tensor([1.0, 300, 0.01]).view(3, 1, 1)
    codes, scales = encoding.encode([weight], plan.weight)
    input, ids = (
        torch.randn(tokens, 200, dtype=dtype, requires_grad=True),
        torch.randint(3, (tokens, 1)),
    )
    held = CastWeight(Operand(codes, scales, plan.weight))
    output = rows_of(input, ids, codes, plan=plan, cast=held)[:, 0]
    grad = torch.randn_like(output)
    output.backward(grad)
    for expert, chosen in enumerate(ids.t() == torch.arange(3)[:, None]):
        values, lines = cast(weight[expert], grain), BLOCK if grain == TILE else ROW
        assert_product(output[chosen], cast(input, lines)[chosen], values.t())
        # A row's scale joins the gradient before that is cast.
        folded = scales[expert].t() if grain == ROW else torch.ones(1, 140)
        assert_product(input.grad[chosen], cast(grad * folded, lines)[chosen], values / folded.t())


def test_a_nan_stays_with_its_token_and_its_experts(backend):
    input, weight = torch.randn(20, 32), torch.randn(3, 16, 32, requires_grad=True)
    ids = torch.arange(20)[:, None] % 4
    input[[0, 3], 5] = torch.nan  # the second is another rank's
    output = rows_of(input, ids, weight)
    output.backward(torch.ones_like(output))
    assert output.isnan().any(2).flatten().nonzero().tolist() == [[0]]
    assert weight.grad.isnan().flatten(1).any(1).tolist() == [True, False, False]


def test_each_thread_count_gives_the_same_bits():
    input, weight = torch.randn(300, 256), torch.randn(6, 272, 256)
    ids, before = torch.randint(12, (300, 2)).clamp_max(5), torch.get_num_threads()
    try:
        results = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(rows_of(input, ids, weight))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
