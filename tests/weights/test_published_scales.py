"""Weights that somebody else cast, with scales that need not be powers of two."""

import copy
import io
import warnings

import backends
import models
import peft
import pytest
import safetensors.torch
import torch
from oracle import E4M3, E5M2, assert_product, relative_error, through_blocks, through_fp8
from published import FORMS, publish, state_of
from torch import nn

import transformer_fp8 as te

FINE = ["row", "tile", "block", "mx"]


def loaded(form, shape, dtype=torch.float32):
    """A frozen layer with a published weight, and that weight's values."""
    uneven = 2 ** torch.randn(shape[0], 1) * 2 ** torch.linspace(-2, 2, shape[1])
    data, scale, values = publish(torch.randn(shape) * uneven / 16, form)
    # A small weight's scales fit several kinds, and then the layer keeps its own.
    recipe = te.Float8BlockScaling(w_block_scaling_dim=1 if form == "block" else 2)
    layer = te.freeze(te.Linear(shape[1], shape[0], dtype=dtype, recipe=recipe))
    layer.load_state_dict({"weight": data, "weight_scale": scale}, strict=False)
    return layer, values, scale


def check_products(form, shape, tokens, dtype=torch.float32):
    layer, weight, scale = loaded(form, shape, dtype)
    input = torch.randn(tokens, shape[1], dtype=dtype, requires_grad=True)
    grad = torch.randn(tokens, shape[0], dtype=dtype)
    output = layer(input)
    output.backward(grad)

    grain = FORMS[form].grain
    x = through_fp8(input, E4M3) if grain is None else through_blocks(input, E4M3, grain)
    assert_product(output, x, weight.t(), layer.bias)
    assert_product(layer.bias.grad, grad.new_ones(tokens).double(), grad.double())
    if form == "row":
        assert_product(input.grad, through_blocks(grad * scale.t(), E4M3, grain), weight / scale)
    elif form in ("block", "mx"):
        assert_product(input.grad, grad.double(), weight)
    else:
        g = through_fp8(grad, E5M2) if grain is None else through_blocks(grad, E4M3, grain)
        assert_product(input.grad, g, weight)


@pytest.mark.filterwarnings("ignore:.*cuBLASLt")
@pytest.mark.parametrize("form", FINE)
def test_the_bytes_are_multiplied_as_stored(every_backend, form):
    for tokens, shape in [(1, (150, 261)), (7, (144, 256)), (37, (133, 300)), (20, (3, 5))]:
        check_products(form, shape, tokens)


@pytest.mark.parametrize("form", ["tensor", "row", "tile-bf16", "tile-e8m0", "tile-uint8"])
def test_scales_of_any_type_serve_a_bf16_layer(backend, form):
    check_products(form, (144, 272), 19, torch.bfloat16)


@pytest.mark.parametrize(
    ("arch", "form", "products", "warning"),
    [
        (89, "row", 2, None),
        (90, "row", 2, None),
        (90, "tile", 2, None),
        (100, "row", 2, None),
        (100, "tile-e8m0", 2, None),
        (100, "tile", 0, "cannot apply free block scales on sm_100"),
        (100, "mx", 1, None),
    ],
)
def test_each_card_takes_the_bytes_to_its_tensor_cores_or_says_so(arch, form, products, warning):
    with backends.host_card(arch=arch) as (_, counts), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        check_products(form, (144, 272), 32, torch.bfloat16)
        assert counts.products == products
    assert [warning in str(each.message) for each in said] == ([True] if warning else [])


@pytest.mark.parametrize("form", FORMS)
def test_copies_keep_the_bytes_and_other_layers_get_the_values(form):
    layer, values, _ = loaded(form, (133, 150))
    input, file = torch.randn(20, 150), io.BytesIO()
    torch.save(layer, file)
    other = te.freeze(te.Linear(150, 133), te.MXFP8BlockScaling())
    other.load_state_dict(layer.state_dict())
    other.load_state_dict(dict(layer.named_parameters()) | dict(layer.named_buffers()))
    for twin in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), other):
        assert torch.equal(twin(input), layer(input))
        torch.testing.assert_close(
            twin.half().state_dict(), copy.deepcopy(layer).half().state_dict(), rtol=0, atol=0
        )
    plain = te.Linear(150, 133)
    plain.load_state_dict(layer.state_dict())
    for weight in (plain.weight, layer.weight.clone(), te.revert(layer).weight):
        assert torch.equal(weight, values.float())


@pytest.mark.parametrize("form", ["row", "tile-bf16", "mx"])
def test_fused_adapters_train_on_published_weights_as_on_their_values(form):
    stock = models.tiny()
    state = state_of(stock, form, "_scale", "proj.weight")
    state["model.layers.0.mlp.up_proj.input_scale"] = torch.ones(1)
    # A power of two beside free scales, in one fused group.
    state["model.layers.0.self_attn.k_proj.weight_scale"].fill_(116 if form == "mx" else 2**-11)
    frozen, widened = (
        te.freeze(models.tiny(seed=1), te.Float8BlockScaling()),
        te.convert(models.tiny(seed=1)),
    )
    gradients = []
    for model in (frozen, widened):
        model.load_state_dict(state)
        model = model if model is frozen else te.revert(model)
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        tuned = peft.get_peft_model(model, config)
        tuned.gradient_checkpointing_enable({"use_reentrant": False})
        models.loss_of(tuned.train()).backward()
        gradients.append([p.grad for p in tuned.parameters() if p.requires_grad])
    # A dozen roundings of 2.7% lie on the longest path. A lost scale errs by thousands of times.
    assert max(map(relative_error, *gradients)) < 0.15


@pytest.mark.parametrize("form", ["row", "tile"])
def test_a_saved_program_does_not_round_them_again(form):
    layer, input, file = loaded(form, (133, 150))[0], torch.randn(20, 150), io.BytesIO()
    torch.export.save(torch.export.export(layer, (input,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert torch.equal(program(input), layer(input))


def test_bytes_at_an_odd_address_are_moved_once_and_others_never():
    layer, room = te.freeze(te.Linear(16, 16, bias=False)), torch.zeros(272, dtype=torch.int8)
    for offset in (0, 8):
        codes = room[offset : offset + 256].view(16, 16)
        layer.load_state_dict({"weight": codes, "weight_scale_inv": torch.ones(())}, assign=True)
        held = layer.state_dict()["weight"].data_ptr()
        assert (held % 16, held == codes.data_ptr()) == (0, offset == 0)


def test_the_second_format_loads():
    state = safetensors.torch.load_file(backends.ROOT / "tests/data/frozen-v2.safetensors")
    model = te.freeze(nn.Sequential(*(nn.Linear(130, 2, False) for _ in range(4))))
    model.load_state_dict(state)
    assert [layer.weight[:, 127:129].tolist() for layer in model] == [
        [[0.75, 0.75], [-6, -6]],  # rows
        [[0.75, 3], [-1.5, -6]],  # free tiles
        [[0.75, 3], [-10, -14]],  # 1 x 128
        [[0.5, 4], [-4, -0.5]],  # MX
    ]
    pickled = torch.load(backends.ROOT / "tests/data/frozen-layer-v2.pt", weights_only=False)
    assert pickled.recipe == te.Float8RowwiseScaling()
    assert pickled.to(torch.get_default_device())(torch.ones(130)).tolist() == [97.5, -780]


@pytest.mark.parametrize(
    ("dtype", "entries", "message"),
    [
        (torch.int8, {}, "'weight' cannot be loaded without 'weight_scale_inv'"),
        (torch.int8, {"weight_scale": torch.ones(8, 1)}, "without 'weight_scale_inv'"),
        (torch.int8, {"weight_scale_inv": torch.ones(3, 3)}, r"scale_inv' has shape \(3, 3\)"),
        (torch.int8, {"weight_scale_inv": torch.tensor(torch.nan)}, "scale_inv' is damaged.*nan"),
        (torch.int8, {"weight_scale_inv": torch.full((8, 7), 3.0)}, "3.0.*powers of two"),
        (torch.int8, {"weight_scale_inv": torch.full((8, 7), 255).byte()}, "damaged"),
        (torch.float8_e5m2, {"weight_scale": torch.ones(1)}, "'weight' is torch.float8_e5m2"),
        (torch.float8_e4m3fnuz, {"weight_scale": torch.ones(1)}, "'weight' is .*e4m3fnuz"),
    ],
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_unsound_bytes_or_scales_raise_and_change_nothing(dtype, entries, message, is_frozen):
    layer = te.Linear(200, 8, bias=False)
    before = copy.deepcopy((te.freeze(layer) if is_frozen else layer).state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({"weight": torch.ones(8, 200).to(dtype), **entries}, strict=False)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
