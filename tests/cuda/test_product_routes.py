"""Row and block scales on cards whose cuBLASLt does not take them, and the probe of each route."""

import oracle
import pytest
import torch
from backends import host_card, host_products
from oracle import BLOCK, E4M3, E5M2, MICRO, ROW, TILE

from transformer_fp8._core.extension import native, ops

TENSOR = 0
ADA, HOPPER, OLD_HOPPER = {"arch": 89}, {"arch": 90}, {"arch": 90, "cublas_version": 120804}
OLD_BLACKWELL = {"arch": 100, "cublas_version": 120803}
OLD_GEFORCE = {"arch": 120, "cublas_version": 120803}
BLACKWELLS = [{"arch": 100}, {"arch": 120}, OLD_BLACKWELL]
SCALED_AFTER = [ADA, OLD_HOPPER, OLD_GEFORCE]
BLOCKS = [(BLOCK, BLOCK), (BLOCK, TILE), (TILE, BLOCK)]
RESTATED = [
    *[(card, (ROW, ROW)) for card in SCALED_AFTER],
    *[(card, grains) for card in BLACKWELLS for grains in [(ROW, ROW), *BLOCKS]],
]
DIRECT = [
    *[(card, (TENSOR, TENSOR)) for card in [ADA, HOPPER, *BLACKWELLS]],
    *[(HOPPER, grains) for grains in [(ROW, ROW), *BLOCKS]],
    *[(card, (MICRO, MICRO)) for card in BLACKWELLS],
]
# Numbers are the enums of cublasLt.h.
BF16, VEC32_UE8M0, OUTER_VEC, VEC128, BLK128X128 = 14, 2, 3, 4, 5


class Problem:
    """Operands cast on the CPU, and the values that they stand for."""

    def __init__(self, grains, left, right):
        self.grains, self.shape = grains, (len(left), len(right))
        self.operands, self.values = [], []
        for values, format, grain in zip((left, right), (E5M2, E4M3), grains, strict=True):
            if grain == TENSOR:
                data, _, scales, _ = ops.cast([values], [format, 0, 0, 0])
                self.values.append(oracle.through_fp8(values, format))
            else:
                data, _, scales, *_ = ops.cast_blocks([values], format, grain)
                self.values.append(oracle.through_blocks(values, format, grain))
            self.operands += [data, scales, format]

    @classmethod
    def uneven(cls, grains, rows=48, cols=144, depth=256):
        """Magnitudes differ between rows, blocks and tiles, so that a misplaced scale shows."""

        def values(count):
            tiles = torch.arange(count)[:, None] // 128 - torch.arange(depth) // 128 % 3
            return torch.randn(count, depth) * 2 ** (torch.randn(count, 1) + 2 * tiles)

        return cls(grains, values(rows), values(cols))

    def product(self, dtype=torch.bfloat16, bias=None):
        return ops.product(*self.operands, *self.shape, bias, dtype, False, *self.grains)

    def assert_product(self, dtype=torch.bfloat16, biased=False):
        bias = 9 * torch.randn(self.shape[1]).to(dtype) if biased else None
        oracle.assert_product(self.product(dtype, bias), self.values[0], self.values[1].t(), bias)

    def assert_accumulates(self, dtype=torch.bfloat16):
        before = 9 * torch.randn(self.shape).to(dtype)
        total = before.clone()
        ops.product_into(total, *self.operands, True, False, *self.grains)
        oracle.assert_product(total, self.values[0], self.values[1].t(), before)


@pytest.mark.parametrize(("card", "grains"), RESTATED, ids=str)
@pytest.mark.parametrize(
    "sizes", [(131, 144, 640), (1, 528, 48), (37, 45, 130), (160, 16, 9)], ids=str
)
def test_a_restated_product_is_in_fp8_and_rounds_once(card, grains, sizes):
    problem = Problem.uneven(grains, *sizes)
    with host_card(**card) as (_, counts):
        for dtype in oracle.DTYPES:
            problem.assert_product(dtype)
            problem.assert_product(dtype, biased=True)
            problem.assert_accumulates(dtype)
        assert counts.products == 9


@pytest.mark.parametrize(("card", "grains"), DIRECT + RESTATED, ids=str)
@pytest.mark.parametrize("rows", [48, 37])
def test_accumulating_into_bf16_stays_an_fp8_product(card, grains, rows):
    problem = Problem.uneven(grains, rows, 160)
    with host_products(**card) as products:
        problem.assert_accumulates()
    (product,) = products
    scaled_after = card in SCALED_AFTER and grains == (ROW, ROW)
    padded_rows = card == HOPPER and grains in BLOCKS and rows == 37
    in_the_library = product["beta"] == 1 and product["d"][0] == BF16
    assert in_the_library == (not scaled_after and not padded_rows)


@pytest.mark.parametrize(
    ("card", "grains", "depth", "kernels"),
    [
        (ADA, (ROW, ROW), 256, 1),
        (HOPPER, (ROW, ROW), 256, 0),
        ({"arch": 100}, (ROW, ROW), 256, 1),
        ({"arch": 100}, (BLOCK, TILE), 160, 1),
        # Half a block more needs a wider copy of both operands.
        ({"arch": 100}, (BLOCK, TILE), 176, 2),
    ],
    ids=str,
)
def test_what_a_route_launches_beside_the_product(card, grains, depth, kernels):
    problem = Problem.uneven(grains, 37, 144, depth)
    with host_card(**card) as (_, counts), torch.profiler.profile() as profile:
        problem.product()
    assert (counts.kernels, counts.products) == (kernels, 1)
    assert {e.name for e in profile.events() if e.name.startswith("aten::")} == {"aten::empty"}


@pytest.mark.parametrize("card", [ADA, {"arch": 100}], ids=str)
def test_non_finite_values_reach_only_their_own_row_and_column(card):
    left, right = torch.randn(40, 48), torch.randn(32, 48)
    left[3, 47], right[5, 0] = torch.inf, torch.nan
    problem = Problem((ROW, ROW), left, right)
    with host_card(**card):
        spoiled = problem.product().isnan()
    assert torch.equal(spoiled, (torch.arange(40)[:, None] == 3) | (torch.arange(32) == 5))


@pytest.mark.parametrize("sizes", [(1e36, 1e-30), (1e-30, 1e36)])
def test_row_scales_far_apart_do_not_overflow_a_result_that_fits(sizes):
    problem = Problem((ROW, ROW), *(size * torch.rand(16, 64) for size in sizes))
    with host_card(**ADA):
        problem.assert_product()


def test_mx_does_not_cut_a_scale_that_is_no_power_of_two():
    problem = Problem.uneven((ROW, ROW))
    problem.operands[1][7] *= 1.5
    with host_card(arch=100):
        assert problem.product().isnan().all(1).nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize("card", [ADA, {"arch": 100}], ids=str)
def test_a_restated_product_with_no_algorithm_leaves_its_output_to_the_fallback(card):
    problem = Problem.uneven((ROW, ROW))
    with host_card(no_algorithm=1, **card), pytest.warns(RuntimeWarning, match="no FP8 algorithm"):
        problem.assert_accumulates()


@pytest.mark.parametrize(
    ("card", "barred", "spared"),
    [
        ({"arch": 100, "misread_mode": VEC32_UE8M0}, (ROW, ROW), (TENSOR, TENSOR)),
        ({"arch": 120, "misread_mode": VEC32_UE8M0}, (BLOCK, TILE), (TENSOR, TENSOR)),
        ({"arch": 120, "refused_mode": VEC32_UE8M0}, (MICRO, MICRO), (TENSOR, TENSOR)),
        ({"arch": 90, "misread_mode": OUTER_VEC}, (ROW, ROW), (BLOCK, TILE)),
        ({"arch": 90, "misread_mode": VEC128}, (BLOCK, BLOCK), (ROW, ROW)),
        ({"arch": 90, "misread_mode": BLK128X128}, (TILE, BLOCK), (ROW, ROW)),
    ],
    ids=str,
)
def test_scales_that_fail_the_probe_fall_back_loudly_and_alone(card, barred, spared):
    wrong, right = Problem.uneven(barred), Problem.uneven(spared)
    with host_card(probe=True, **card) as (_, counts):
        assert native.backend_name("cpu").startswith("host-cuda")
        right.assert_product()
        with pytest.warns(RuntimeWarning, match="PRODUCT FAILED ITS SELF-TEST.* scales") as caught:
            [wrong.assert_product(biased=biased) for biased in (False, True)]
        assert (len(caught), counts.products) == (1, 1)


@pytest.mark.parametrize("card", [HOPPER, *SCALED_AFTER, *BLACKWELLS], ids=str)
def test_the_probe_bars_nothing_on_a_healthy_card_with_a_coarse_accumulator(card):
    problems = [Problem.uneven(grains) for known, grains in DIRECT + RESTATED if known == card]
    with host_card(probe=True, accumulator_bits=13, **card) as (_, counts):
        for problem in problems:
            problem.product()
        assert counts.products == len(problems)
