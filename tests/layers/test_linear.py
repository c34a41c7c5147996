import copy
import itertools

import oracle
import pytest
import seeds
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import E4M3, E5M2, relative_error, through_fp8
from torch import nn

import transformer_fp8 as te

CURRENT, DELAYED = te.Float8CurrentScaling(), te.DelayedScaling()
recipes = pytest.mark.parametrize("recipe", [CURRENT, DELAYED], ids=repr)


def run(layer, input, grad, **options):
    layer.zero_grad()
    input = input.detach().requires_grad_()
    output = layer(input, **options)
    output.backward(grad)
    return output.detach(), input.grad, *(parameter.grad for parameter in layer.parameters())


def stock_twin(layer):
    twin = nn.Linear(
        layer.in_features, layer.out_features, layer.bias is not None, dtype=layer.weight.dtype
    )
    twin.load_state_dict(layer.state_dict())
    return twin


def assert_only_rounding_differs(layer, input, grad, limit):
    ours, stock = run(layer, input, grad), run(stock_twin(layer), input, grad)
    # A bound from outside the package, since `assert_close` is code under test too.
    assert max(map(relative_error, ours, stock)) < limit
    weight = layer.weight
    products = {
        "forward": (input, weight.T),
        "input_grad": (grad, weight),
        "weight_grad": (grad.T, input),
    }
    for index, (product, operands) in enumerate(products.items()):
        te.testing.assert_close(
            ours[index], stock[index], layer.recipe, product=product, operands=operands
        )
    te.testing.assert_close(ours[3], stock[3], reduction_length=len(input))


@pytest.mark.parametrize(
    ("bias", "train_weight", "train_input"),
    list(itertools.product(["none", "frozen", "trained"], *[[False, True]] * 2)),
)
def test_results_are_the_exact_products_of_the_cast_operands(
    backend, bias, train_weight, train_input
):
    @given(
        leading=st.lists(st.integers(0, 12), max_size=2),
        widths=st.tuples(st.integers(1, 140), st.integers(1, 70)),
        dtype=st.sampled_from(oracle.DTYPES),
        layouts=st.tuples(
            *[st.sampled_from(oracle.LAYOUTS)] * 2, st.sampled_from(oracle.LAYOUTS[:-1])
        ),
        recipe=st.sampled_from(
            [CURRENT, DELAYED, te.Float8CurrentScaling(fp8_format=te.Format.E4M3)]
        ),
    )
    def check(leading, widths, dtype, layouts, recipe):
        seeds.restart(sum(widths))
        layer = te.Linear(*widths, bias != "none", dtype=dtype, recipe=recipe)
        layer.weight = nn.Parameter(oracle.laid_out(layer.weight.data, layouts[2]), train_weight)
        if bias != "none":
            layer.bias.requires_grad_(bias == "trained")
        input = oracle.laid_out(torch.randn(*leading, widths[0]).to(dtype), layouts[0])
        grad = oracle.laid_out(torch.randn(*leading, widths[1]).to(dtype), layouts[1])
        output = layer(input.requires_grad_(train_input))

        x, w = through_fp8(input, E4M3), through_fp8(layer.weight, E4M3)
        g = through_fp8(grad, E5M2 if recipe.fp8_format is te.Format.HYBRID else E4M3)
        assert output.dtype == dtype
        oracle.assert_product(output, x, w.t(), layer.bias)
        assert output.requires_grad == (train_weight or train_input or bias == "trained")
        if output.requires_grad:
            output.backward(grad)
        if train_input:
            oracle.assert_product(input.grad, g, w)
        if train_weight:
            oracle.assert_product(
                layer.weight.grad, g.reshape(-1, widths[1]).t(), x.reshape(-1, widths[0])
            )
        if bias == "trained":
            rows = grad.reshape(-1, widths[1]).double()
            oracle.assert_product(layer.bias.grad, rows.new_ones(len(rows)), rows)

    check()


@recipes
def test_gaussian_data_costs_what_fp8_should_from_the_first_call(backend, recipe):
    layer = te.Linear(256, 256, bias=False, recipe=recipe, init_method=nn.init.normal_)
    input, grad = torch.randn(2, 256, 256) * torch.tensor([1, 1e-8]).view(2, 1, 1)
    expected = run(stock_twin(layer).double(), input.double(), grad.double())
    for _ in range(2):
        errors = [
            relative_error(*pair) for pair in zip(run(layer, input, grad), expected, strict=True)
        ]
        assert errors == pytest.approx([0.0375, 0.059, 0.059], rel=0.03)
        te.update_scales()


@pytest.mark.parametrize("high", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("kind", [te.Float8CurrentScaling, te.DelayedScaling])
def test_override_linear_precision_keeps_just_those_products_exact(backend, kind, high):
    layer = te.Linear(40, 24, recipe=kind(override_linear_precision=high))
    input, grad = torch.randn(9, 40), torch.randn(9, 24)
    output, grad_input, grad_weight, grad_bias = run(layer, input, grad)

    def seen(tensor, format, product):
        return tensor.detach().double() if high[product] else through_fp8(tensor, format)

    oracle.assert_product(output, seen(input, E4M3, 0), seen(layer.weight, E4M3, 0).t(), layer.bias)
    oracle.assert_product(grad_input, seen(grad, E5M2, 1), seen(layer.weight, E4M3, 1))
    oracle.assert_product(grad_weight, seen(grad, E5M2, 2).t(), seen(input, E4M3, 2))
    oracle.assert_product(grad_bias, torch.ones(9).double(), grad.double())


@pytest.mark.parametrize("dtype", [*oracle.DTYPES, torch.float64])
@pytest.mark.parametrize("how", ["no recipe", "disabled", "calibrating"])
def test_with_fp8_off_it_gives_the_bits_of_nn_linear(backend, dtype, how):
    if how == "calibrating" and dtype == torch.float64:
        pytest.skip("there is nothing to calibrate in float64")
    stock = nn.Linear(33, 17, dtype=dtype)
    layer = te.Linear(33, 17, dtype=dtype, recipe=None if how == "no recipe" else DELAYED)
    layer.load_state_dict({**stock.state_dict(), "_extra_state": None})
    input, grad = torch.randn(2, 5, 33).to(dtype), torch.randn(2, 5, 17).to(dtype)
    if how == "no recipe":
        actual = run(layer, input, grad)
    else:
        with te.fp8_autocast(enabled=False, calibrating=how == "calibrating"):
            actual = run(layer, input, grad)
    assert all(map(torch.equal, actual, run(stock, input, grad)))


def test_it_is_initialised_from_the_same_random_draws():
    stock, after_stock = nn.Linear(7, 9), torch.rand(1)
    seeds.restart()
    layer, after_layer = te.Linear(7, 9, recipe=DELAYED), torch.rand(1)
    assert isinstance(layer, nn.Linear)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert all(
        map(torch.equal, (*layer.parameters(), after_layer), (*stock.parameters(), after_stock))
    )


@recipes
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["input", "weight", "grad"])
def test_non_finite_values_reach_the_same_outputs_as_in_nn_linear(backend, recipe, poison, where):
    layer = te.Linear(21, 19, recipe=recipe)
    tensors = {"input": torch.randn(7, 21), "weight": layer.weight.data, "grad": torch.randn(7, 19)}
    tensors[where][2, 3] = poison
    expected = run(stock_twin(layer), tensors["input"], tensors["grad"])
    for _ in range(2):
        for ours, stock in zip(
            run(layer, tensors["input"], tensors["grad"]), expected, strict=True
        ):
            assert torch.equal(ours.isfinite(), stock.isfinite())
            assert relative_error(ours[ours.isfinite()], stock[stock.isfinite()]) < 0.1
        te.update_scales()


@recipes
@pytest.mark.parametrize("first", ["zeros", "tiny", "empty", "huge"])
def test_a_degenerate_step_is_finite_and_harms_no_later_one(backend, recipe, first):
    layer = te.Linear(32, 32, recipe=recipe)
    input, grad = torch.randn(2, 64, 32)
    factor = {"zeros": 0, "tiny": 1e-38, "empty": 1, "huge": 1e15}[first]
    rows = 0 if first == "empty" else 64
    results = run(layer, input[:rows] * factor, grad[:rows] * factor)
    assert all(result.isfinite().all() for result in results)
    if first in ("zeros", "empty"):
        assert not layer.weight.grad.any()
    te.update_scales()
    assert_only_rounding_differs(layer, input, grad, 0.07)


@recipes
def test_the_token_count_may_change_every_step(backend, recipe):
    layer = te.Linear(100, 37, recipe=recipe)
    for tokens in range(1, 201, 1 if backend == "cpu" else 13):
        assert_only_rounding_differs(layer, torch.randn(tokens, 100), torch.randn(tokens, 37), 0.09)
        te.update_scales()


@recipes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("input_dtype", [torch.float32, None])
def test_torch_autocast_gives_the_dtypes_of_nn_linear(backend, recipe, dtype, input_dtype):
    layer = te.Linear(24, 40)
    input, grad = torch.randn(8, 24).to(input_dtype or dtype), torch.randn(8, 40).to(dtype)
    mixed, fp8 = torch.autocast(input.device.type, dtype), te.fp8_autocast(fp8_recipe=recipe)
    with mixed:
        expected = run(stock_twin(layer), input, grad)
    for outer, inner in ((mixed, fp8), (fp8, mixed)):
        with outer, inner:
            actual = run(layer, input, grad)
        assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in expected]
        assert 0.01 < max(map(relative_error, actual, expected)) < 0.08


@recipes
def test_it_saves_the_fp8_input_and_the_parameter_itself(recipe):
    layer = te.Linear(64, 48, dtype=torch.bfloat16, recipe=recipe)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(torch.randn(32, 64).bfloat16().requires_grad_())
        others = [tensor for tensor in saved if tensor.data_ptr() != layer.weight.data_ptr()]
        assert sum(tensor.nbytes for tensor in others) == 32 * 64 + 2 * 16
        saved.clear()
        layer.requires_grad_(False)(torch.randn(32, 64).bfloat16().requires_grad_())
        assert sum(tensor.nbytes for tensor in saved) == layer.weight.nbytes + 16


@recipes
def test_inference_mode_first_does_not_spoil_training(backend, recipe):
    layer, input = te.Linear(16, 16), torch.randn(4, 16)
    with te.fp8_autocast(fp8_recipe=recipe):
        with torch.inference_mode():
            inferred = layer(input)
        assert torch.equal(run(layer, input, input)[0], inferred)
    te.update_scales()


@recipes
def test_the_output_may_be_changed_in_place(recipe):
    layer, input = te.Linear(16, 16, recipe=recipe), torch.randn(2, 4, 16)
    twin = copy.deepcopy(layer)
    layer(input).relu_().sum().backward()
    twin(input).relu().sum().backward()
    assert torch.equal(layer.weight.grad, twin.weight.grad)


@recipes
def test_meta_tensors_give_shapes(recipe):
    layer = te.Linear(5, 7, device="meta", recipe=recipe)
    assert run(layer, torch.empty(3, 5, device="meta"), torch.empty(3, 7, device="meta"))[
        2
    ].shape == (7, 5)


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (torch.zeros(4, 17), "17 features.*takes 16"),
        (torch.zeros(4, 16, dtype=torch.long), "int64"),
        (torch.zeros(4, 16, dtype=torch.bfloat16), "bfloat16.*float32"),
        (torch.zeros(4, 16, device="meta"), "cpu.*meta"),
        (torch.zeros(()), r"shape \[\]"),
    ],
)
@recipes
def test_bad_input_is_named(recipe, input, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        te.Linear(16, 8, recipe=recipe)(input)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bais": False}, TypeError, "bais=False"),
        ({"ub_overlap_ag": True}, NotImplementedError, "ub_overlap_ag=True.*PyTorch's"),
        ({"recipe": "fp8"}, TypeError, "'fp8'"),
        ({"dtype": torch.half, "params_dtype": torch.float32}, ValueError, "float16"),
        ({"parameters_split": ("a", "b", "c")}, ValueError, "8 rows"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        te.Linear(16, 8, **options)


def test_a_second_derivative_raises():
    input = torch.randn(4, 16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(te.Linear(16, 8, recipe=CURRENT)(input).sum(), input, create_graph=True)


@recipes
def test_split_parameters_act_as_one_weight(backend, recipe):
    split = te.Linear(
        20, 24, parameters_split={"query_": 16, "key": 8}, return_bias=True, recipe=recipe
    )
    assert list(split.state_dict()) == ["query_weight", "key_weight", "query_bias", "key_bias"]
    input, grad = torch.randn(5, 20), torch.randn(5, 24)
    output, bias = split(input)
    output.backward(grad)
    x = through_fp8(input, E4M3)
    oracle.assert_product(
        output, x, through_fp8(torch.cat([split.query_weight, split.key_weight]), E4M3).t()
    )
    oracle.assert_product(split.key_weight.grad, through_fp8(grad, E5M2)[:, 16:].t(), x)
    assert torch.equal(bias, torch.cat([split.query_bias, split.key_bias]))


@pytest.mark.parametrize("recipe", [None, CURRENT, DELAYED], ids=repr)
def test_fused_accumulation_overwrites_main_grad_on_the_first_microbatch(backend, recipe):
    layer = te.Linear(20, 24, fuse_wgrad_accumulation=True, recipe=recipe)
    layer.weight.main_grad = torch.full((24, 20), torch.nan)
    inputs, grads = torch.randn(3, 5, 20), torch.randn(3, 5, 24)
    for index in range(3):
        run(layer, inputs[index], grads[index], is_first_microbatch=index == 0)
    if recipe is not None:
        inputs = torch.stack([through_fp8(input, E4M3) for input in inputs])
        grads = torch.stack([through_fp8(grad, E5M2) for grad in grads])
    assert layer.weight.grad is None
    oracle.assert_product(
        layer.weight.main_grad, grads.flatten(0, 1).double().t(), inputs.flatten(0, 1).double()
    )


@recipes
def test_cached_weights_give_the_same_bits_and_never_go_stale(backend, recipe):
    layer = te.Linear(20, 24, recipe=recipe)
    twin = copy.deepcopy(layer)
    optimizer = torch.optim.SGD([*layer.parameters(), *twin.parameters()], lr=0.1, fused=True)
    # The last step forgets to say that it is the first.
    for flags in ([True] + [False] * 4, [True] + [False] * 4, [False]):
        for first in flags:
            input, grad = torch.randn(5, 20), torch.randn(5, 24)
            cached = run(layer, input, grad, is_first_microbatch=first)
            assert all(map(torch.equal, cached, run(twin, input, grad)))
        optimizer.step()


def test_a_gradient_that_nobody_asked_for_is_not_computed():
    layer = te.Linear(16, 16, fuse_wgrad_accumulation=True, recipe=CURRENT)
    layer.weight.main_grad, input = torch.zeros(16, 16), torch.randn(4, 16, requires_grad=True)
    assert torch.autograd.grad(layer(input).sum(), input)[0].any()
    assert not layer.weight.main_grad.any()
