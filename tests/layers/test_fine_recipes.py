"""Layers under row, block and MX scales."""

import copy

import backends
import models
import oracle
import pytest
import torch
from oracle import BLOCK, E4M3, E5M2, MICRO, ROW, TILE, through_blocks
from torch import nn

import transformer_fp8 as te

pytestmark = pytest.mark.filterwarnings("ignore:.*multiplied as BF16")
GRAINS = {
    te.Float8RowwiseScaling(): (ROW, ROW, ROW),
    te.Float8RowwiseScaling(fp8_format=te.Format.HYBRID): (ROW, ROW, ROW),
    te.Float8BlockScaling(): (BLOCK, TILE, BLOCK),
    te.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1): (TILE, BLOCK, BLOCK),
    te.Float8BlockScaling(w_block_scaling_dim=1, grad_block_scaling_dim=2): (BLOCK, BLOCK, TILE),
    te.MXFP8BlockScaling(): (MICRO, MICRO, MICRO),
}
fine = pytest.mark.parametrize("recipe", models.FINE, ids=repr)


def assert_linear_is_right(recipe, tokens=137, dtype=torch.float32, flipped=False, **options):
    layer = te.Linear(150, 133, dtype=dtype, recipe=recipe)
    weight = layer.weight.data * 2 ** torch.randn(133, 1).to(dtype)
    layer.weight = nn.Parameter(oracle.laid_out(weight, "transposed" if flipped else ""))
    input, grad = (
        (torch.randn(tokens, width) * 4 ** torch.randn(tokens, 1)).to(dtype) for width in (150, 133)
    )
    output = layer(input.requires_grad_(), **options)
    output.backward(grad)

    of_x, of_w, of_g = GRAINS[recipe]
    backward = E5M2 if recipe.fp8_format is te.Format.HYBRID else E4M3
    x, w = through_blocks(input, E4M3, of_x), through_blocks(weight, E4M3, of_w)
    oracle.assert_product(output, x, w.t(), layer.bias)
    g, w = through_blocks(grad, backward, of_g), through_blocks(weight.t(), E4M3, of_w)
    oracle.assert_product(input.grad, g, w.t())
    g, x = through_blocks(grad.t(), backward, of_g), through_blocks(input.t(), E4M3, of_x)
    oracle.assert_product(layer.weight.grad, g, x.t())
    oracle.assert_product(layer.bias.grad, grad.new_ones(tokens).double(), grad.double())


@pytest.mark.parametrize("recipe", GRAINS, ids=repr)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokens": 0},
        {"tokens": 1, "dtype": torch.bfloat16},
        {"flipped": True},
        {"is_first_microbatch": True},
    ],
    ids=str,
)
def test_each_product_is_scaled_along_its_own_contracted_axis(backend, recipe, options):
    assert_linear_is_right(recipe, **options)


@fine
@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
@pytest.mark.parametrize("version", [120803, 120901])
def test_cards_multiply_in_fp8_or_say_that_they_fall_back(recipe, arch, version, recwarn):
    native = arch == 100 or (arch == 120 and version > 120803)
    if recipe.float8_block_scaling():
        native |= arch == 90 and version > 120900
    elif not recipe.mxfp8():
        native = arch >= 89
    with backends.host_card(probe=True, arch=arch, cublas_version=version) as (_, counts):
        assert_linear_is_right(recipe, 37, torch.bfloat16)
        assert counts.products == 3 * native
    assert sum("multiplied as BF16" in str(w.message) for w in recwarn) == (not native)


@fine
@pytest.mark.parametrize("tokens", [5, 70])
def test_other_rows_change_no_bit_of_a_row(every_backend, recipe, tokens):
    layer, input = te.Linear(300, 70, recipe=recipe), torch.randn(tokens, 300)
    others = torch.randn(tokens, 300) * 1e4
    others[0, 0], others[3] = torch.nan, input[3]
    assert torch.equal(layer(input)[3], layer(others)[3])


@fine
def test_a_faint_token_keeps_its_precision(backend, recipe):
    stock, input = nn.Linear(256, 256, bias=False), torch.randn(2, 256) * torch.tensor([[1e6], [1]])
    ours, shared = (te.convert(copy.deepcopy(stock), r) for r in (recipe, models.CURRENT))
    assert oracle.relative_error(ours(input)[1], stock(input)[1]) < 0.045
    assert oracle.relative_error(shared(input)[1], stock(input)[1]) > 0.5


@pytest.mark.parametrize("recipe", GRAINS, ids=repr)
@pytest.mark.parametrize("shape", [(), (0, 5), (5, 0), (2, 70, 150)])
def test_quantize_shows_the_cast(backend, recipe, shape):
    values = torch.randn(shape) * 10 ** torch.randn(shape)
    result = te.quantize(values, recipe)
    assert result.data.shape == result.dequantize().shape == shape
    if values.numel():
        matrix = values.reshape(-1, shape[-1] if shape else 1)
        expected = through_blocks(matrix, E4M3, GRAINS[recipe][0])
        assert torch.equal(result.dequantize().double(), expected.view(shape))


def test_convert_gives_each_layer_the_first_recipe_that_covers_it():
    row, block, _ = models.FINE
    model = te.convert(models.tiny(), {".model.layers.0.mlp.up_proj": row, "mlp": block})
    first, second = model.model.layers
    layers = first.mlp.up_proj, first.mlp.down_proj, second.mlp.up_proj, first.self_attn.q_proj
    assert [layer.recipe for layer in layers] == [row, block, block, models.CURRENT]
    with pytest.warns(RuntimeWarning, match=r"recipe='\.mlp' matches no"):
        te.convert(model, {".mlp": row})
    with pytest.raises(TypeError, match=r"recipe\['mlp'\].*'rowwise'"):
        te.convert(model, {"mlp": "rowwise"})


@fine
def test_fp8_all_gather_refuses_them(recipe):
    with pytest.raises(ValueError, match=f"{type(recipe).__name__}.*fp8_all_gather"):
        te.convert(models.tiny(), recipe, fp8_all_gather=True)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (te.Float8BlockScaling, {"x_block_scaling_dim": 2}, "x_block_scaling_dim and w_block"),
        (te.Float8BlockScaling, {"grad_block_scaling_dim": 3}, "not 3"),
        (te.Float8BlockScaling, {"fp8_gemm_fprop": te.MMParams(False)}, "fp8_gemm_fprop"),
        (te.Float8BlockScaling, {"use_f32_scales": True}, "use_f32_scales=True"),
        (te.MXFP8BlockScaling, {"margin": 2}, "margin=2"),
        (te.Float8RowwiseScaling, {"fp8_format": te.Format.E5M2}, "E5M2"),
    ],
)
def test_a_bad_option_is_named(kind, options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        kind(**options)


@fine
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("isa", ["cpu-avx2", "cpu-avx512"])
def test_a_step_on_the_cpu_asks_aten_only_for_memory(isa, recipe, dtype):
    """In a small layer, a sum or a copy by ATen costs more than the casts' own work."""
    layer = te.Linear(16, 48, dtype=dtype, recipe=recipe)
    input, grad = torch.randn(7, 16, dtype=dtype).requires_grad_(), torch.randn(7, 48, dtype=dtype)
    with backends.use(isa), torch.autograd.profiler.profile() as profile:
        torch.autograd.grad(layer(input), (input, *layer.parameters()), grad)
    called = {event.name for event in profile.function_events if event.name.startswith("aten::")}
    assert called <= {"aten::empty", "aten::detach"}
