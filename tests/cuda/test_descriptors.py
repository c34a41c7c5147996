"""Everything that cuBLASLt is told about each product of a layer.

A wrong attribute can leave every number right on the host, and cost accuracy or speed on a card.
Expected values follow NVIDIA's contract and Transformer Engine's defaults. Numbers are the enums of
cublasLt.h. For row-major `out = P @ Q.T`, A is Q and B is P.
"""

import dataclasses
import itertools

import models
import pytest
import torch
from backends import host_products

import transformer_fp8 as te

F32, F16, BF16, E4M3, E5M2 = 0, 2, 14, 28, 29
TYPES = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}
COMPUTE_32F, POINTERS_ON_HOST, UNSET = 68, 0, -1
OP_N, OP_T = 0, 1
NO_EPILOGUE, BIAS_EPILOGUE = 1, 4
SCALAR, VEC32_UE8M0, OUTER_VEC, VEC128, BLK128X128 = 0, 2, 3, 4, 5

# Different, so that a swap shows, and whole blocks, so that nothing is padded.
TOKENS, INPUTS, OUTPUTS = 128, 256, 384


@dataclasses.dataclass(frozen=True)
class Expected:
    """The three products of `y = x @ w.T` under one recipe, where `g` is the gradient of `y`."""

    g_type: int
    x_mode: int = SCALAR
    w_mode: int = SCALAR
    g_mode: int = SCALAR
    fast_fprop: bool = True
    fast_dgrad: bool = False
    fast_wgrad: bool = False
    arch: int = 90

    def fprop(self, inputs=INPUTS, outputs=OUTPUTS, tokens=TOKENS, **options):
        w, x = (E4M3, self.w_mode, outputs), (E4M3, self.x_mode, tokens)
        return self._product(w, x, inputs, self.fast_fprop, **options)

    def dgrad(self, inputs=INPUTS, outputs=OUTPUTS, tokens=TOKENS, **options):
        w, g = (E4M3, self.w_mode, inputs), (self.g_type, self.g_mode, tokens)
        return self._product(w, g, outputs, self.fast_dgrad, **options)

    def wgrad(self, inputs=INPUTS, outputs=OUTPUTS, tokens=TOKENS, **options):
        x, g = (E4M3, self.x_mode, inputs), (self.g_type, self.g_mode, outputs)
        return self._product(x, g, tokens, self.fast_wgrad, **options)

    def step(self, bias=UNSET, **options):
        return [self.fprop(bias=bias, **options), self.dgrad(**options), self.wgrad(**options)]

    def _product(self, a, b, k, fast, out=BF16, bias=UNSET, beta=0):
        (a_type, a_mode, m), (b_type, b_mode, n) = a, b
        return {
            "a": [a_type, k, m, k],
            "b": [b_type, k, n, k],
            "c": [out, m, n, m],
            "d": [out, m, n, m],
            "transa": OP_T,
            "transb": OP_N,
            "compute_type": COMPUTE_32F,
            "scale_type": F32,
            "fast_accum": fast,
            "a_scale_mode": a_mode,
            "b_scale_mode": b_mode,
            "has_a_scale": True,
            "has_b_scale": True,
            "epilogue": NO_EPILOGUE if bias == UNSET else BIAS_EPILOGUE,
            "has_bias": bias != UNSET,
            "bias_type": bias,
            "pointer_mode": POINTERS_ON_HOST,
            "alpha": 1,
            "beta": beta,
            "sm_count_target": 0,
            "workspace": (4 if self.arch == 89 else 32) * 2**20,
        }


PER_TENSOR = Expected(E5M2)
RECIPES = {
    te.Float8CurrentScaling(): PER_TENSOR,
    te.Float8CurrentScaling(fp8_format=te.Format.E4M3): Expected(E4M3),
    te.DelayedScaling(): PER_TENSOR,
    te.DelayedScaling(fp8_format=te.Format.E4M3): Expected(E4M3),
    te.Float8RowwiseScaling(): Expected(E4M3, OUTER_VEC, OUTER_VEC, OUTER_VEC),
    te.Float8RowwiseScaling(fp8_format=te.Format.HYBRID): Expected(
        E5M2, OUTER_VEC, OUTER_VEC, OUTER_VEC
    ),
    te.Float8BlockScaling(): Expected(E4M3, VEC128, BLK128X128, VEC128, fast_fprop=False),
    te.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1): Expected(
        E4M3, BLK128X128, VEC128, VEC128, fast_fprop=False
    ),
    te.Float8BlockScaling(w_block_scaling_dim=1, grad_block_scaling_dim=2): Expected(
        E4M3, VEC128, VEC128, BLK128X128, fast_fprop=False
    ),
    te.MXFP8BlockScaling(): Expected(E4M3, VEC32_UE8M0, VEC32_UE8M0, VEC32_UE8M0, arch=100),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=repr)


def linear(recipe, dtype=torch.bfloat16, bias=False, **options):
    return te.Linear(INPUTS, OUTPUTS, bias, dtype=dtype, recipe=recipe, **options)


def products_of(module, expected, dtype=torch.bfloat16, tokens=TOKENS, **options):
    input = torch.randn(tokens, INPUTS, dtype=dtype, requires_grad=True)
    with host_products(arch=expected.arch) as products:
        module(input, **options).sum().backward()
    return products


@every_recipe
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_the_three_products_of_a_linear(recipe, dtype, biased):
    expected = RECIPES[recipe]
    # With FP32 output the library takes only a BF16 bias, so ours is added afterwards.
    bias = TYPES[dtype] if biased and dtype != torch.float32 else UNSET
    products = products_of(linear(recipe, dtype, biased), expected, dtype)
    assert products == expected.step(bias, out=TYPES[dtype])


@pytest.mark.parametrize("arch", [89, 100, 120])
def test_other_cards_differ_only_in_their_workspace(arch):
    expected = Expected(E5M2, arch=arch)
    assert products_of(linear(te.DelayedScaling()), expected) == expected.step()


@pytest.mark.parametrize("arch", [100, 120])
@pytest.mark.parametrize("recipe", [te.Float8RowwiseScaling(), te.Float8BlockScaling()], ids=repr)
def test_on_blackwell_rows_and_blocks_run_as_mx(recipe, arch):
    modes = dict.fromkeys(("x_mode", "w_mode", "g_mode"), VEC32_UE8M0)
    expected = dataclasses.replace(RECIPES[recipe], arch=arch, **modes)
    assert products_of(linear(recipe, bias=True), expected) == expected.step(BF16)
    assert products_of(linear(recipe), expected, tokens=33) == [
        expected.fprop(tokens=33),
        expected.dgrad(tokens=33),
        expected.wgrad(tokens=64),
    ]


def test_on_ada_rows_are_multiplied_bare_and_in_fp32_if_a_bias_follows():
    expected, bare = Expected(E4M3, arch=89), {"has_a_scale": False, "has_b_scale": False}
    assert products_of(linear(te.Float8RowwiseScaling(), bias=True), expected) == [
        expected.fprop(out=F32) | bare,
        expected.dgrad() | bare,
        expected.wgrad() | bare,
    ]


def test_tokens_are_padded_only_where_they_are_contracted():
    assert products_of(linear(te.DelayedScaling()), PER_TENSOR, tokens=33) == [
        PER_TENSOR.fprop(tokens=33),
        PER_TENSOR.dgrad(tokens=33),
        PER_TENSOR.wgrad(tokens=48),
    ]


@pytest.mark.parametrize(
    "kind", [te.Float8CurrentScaling, te.DelayedScaling, te.Float8RowwiseScaling]
)
def test_mm_params_choose_each_products_accumulation(kind):
    for fprop, dgrad, wgrad in itertools.product([False, True], repeat=3):
        recipe = kind(
            fp8_gemm_fprop=te.MMParams(use_split_accumulator=not fprop),
            fp8_gemm_dgrad=te.MMParams(use_split_accumulator=not dgrad),
            fp8_gemm_wgrad=te.MMParams(use_split_accumulator=not wgrad),
        )
        expected = dataclasses.replace(
            RECIPES[kind()], fast_fprop=fprop, fast_dgrad=dgrad, fast_wgrad=wgrad
        )
        assert products_of(linear(recipe), expected) == expected.step()


def test_a_cached_plan_is_not_reused_for_the_other_accumulation():
    split = te.Float8CurrentScaling(fp8_gemm_fprop=te.MMParams(use_split_accumulator=True))
    fast_layer, split_layer = linear(te.Float8CurrentScaling()), linear(split)
    input = torch.randn(TOKENS, INPUTS, dtype=torch.bfloat16)
    with host_products() as products:
        for layer in (fast_layer, split_layer) * 2:
            layer(input)
    assert [product["fast_accum"] for product in products] == [True, False] * 2


@pytest.mark.parametrize("high", range(3))
def test_a_product_kept_in_high_precision_leaves_the_others_as_they_were(high):
    recipe = te.DelayedScaling(override_linear_precision=tuple(i == high for i in range(3)))
    expected = PER_TENSOR.step()
    del expected[high]
    assert products_of(linear(recipe), PER_TENSOR) == expected


@every_recipe
def test_main_grad_is_overwritten_then_accumulated_in_fp32_by_the_library(recipe):
    expected, layer = RECIPES[recipe], linear(recipe, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.zeros(OUTPUTS, INPUTS)
    for first, beta in ((True, 0), (False, 1), (None, 1)):
        assert products_of(layer, expected, is_first_microbatch=first) == [
            expected.fprop(),
            expected.dgrad(),
            expected.wgrad(out=F32, beta=beta),
        ]


def test_under_autocast_each_gradient_leaves_in_its_own_tensors_dtype():
    layer = linear(te.DelayedScaling(), torch.float32, bias=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert products_of(layer, PER_TENSOR) == [
            PER_TENSOR.fprop(bias=BF16),
            PER_TENSOR.dgrad(),
            PER_TENSOR.wgrad(out=F32),
        ]


def test_a_weight_stored_transposed_swaps_the_operands_of_its_gradient():
    layer = linear(te.DelayedScaling())
    layer.weight = torch.nn.Parameter(layer.weight.detach().t().contiguous().t())
    swapped = {
        "a": [E5M2, TOKENS, OUTPUTS, TOKENS],
        "b": [E4M3, TOKENS, INPUTS, TOKENS],
        "c": [BF16, OUTPUTS, INPUTS, OUTPUTS],
        "d": [BF16, OUTPUTS, INPUTS, OUTPUTS],
    }
    assert products_of(layer, PER_TENSOR) == [
        PER_TENSOR.fprop(),
        PER_TENSOR.dgrad(),
        PER_TENSOR.wgrad() | swapped,
    ]


@pytest.mark.parametrize(
    "recipe", [te.Float8CurrentScaling(), te.DelayedScaling(), te.Float8BlockScaling()], ids=repr
)
def test_a_frozen_layer_has_no_weight_gradient(recipe):
    expected, layer = RECIPES[recipe], te.freeze(linear(recipe, bias=True))
    assert products_of(layer, expected) == [expected.fprop(bias=BF16), expected.dgrad()]


@every_recipe
def test_a_fused_norm_changes_no_product(recipe):
    expected = RECIPES[recipe]
    layer = te.LayerNormLinear(INPUTS, OUTPUTS, params_dtype=torch.bfloat16, recipe=recipe)
    assert products_of(layer, expected) == expected.step(bias=BF16)


def gated_mlp(expected, bias):
    """Gate and value come from one product."""
    first = expected.step(bias, outputs=2 * OUTPUTS)
    second = expected.step(bias, inputs=OUTPUTS, outputs=INPUTS)
    return [first[0], *second, *first[1:]]


@every_recipe
def test_the_six_products_of_a_fused_mlp(recipe):
    layer = te.LayerNormMLP(
        INPUTS, OUTPUTS, activation="swiglu", params_dtype=torch.bfloat16, recipe=recipe
    )
    assert products_of(layer, RECIPES[recipe]) == gated_mlp(RECIPES[recipe], BF16)


@pytest.mark.parametrize("recipe", [te.Float8CurrentScaling(), te.DelayedScaling()], ids=repr)
def test_the_products_of_a_fused_llama_block(recipe):
    sizes = {"hidden_size": INPUTS, "intermediate_size": OUTPUTS, "num_hidden_layers": 1}
    model = te.convert(models.tiny(**sizes).bfloat16(), recipe, fuse=True)
    batch = models.tokens(shape=(1, TOKENS))
    with host_products() as products:
        model(batch, labels=batch).loss.backward()
    # Four query heads and two each of keys and values, all of width 8.
    sizes = [(INPUTS, 32), (INPUTS, 16), (INPUTS, 16), (32, INPUTS)]
    sizes += [(INPUTS, OUTPUTS), (INPUTS, OUTPUTS), (OUTPUTS, INPUTS)]
    q, k, v, out, gate, up, down = sizes
    expected = [PER_TENSOR.fprop(*size) for size in sizes]
    for sharing_an_input in ([down], [gate, up], [out], [q, k, v]):
        for place, size in enumerate(sharing_an_input):
            # All but the first add their input gradient to it.
            expected += [PER_TENSOR.dgrad(*size, beta=min(place, 1)), PER_TENSOR.wgrad(*size)]
    assert products == expected
