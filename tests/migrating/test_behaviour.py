"""What Transformer Engine's programs count on its layers to do."""

import dataclasses

import oracle
import pytest
import reference
import torch
import transformers
from oracle import BLOCK, E4M3, MICRO, ROW, TILE
from torch import nn

import transformer_fp8.pytorch as te
from transformer_fp8.distributed import clip_grad_norm_


def test_a_model_can_keep_hugging_face_from_filling_a_matrix_with_ones():
    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.block = te.TransformerLayer(32, 64, 2, fuse_qkv_params=True)
            self.post_init()

        def _init_weights(self, part):
            if not part.__module__.startswith("transformer_fp8.pytorch"):
                super()._init_weights(part)

    block = Model(transformers.PretrainedConfig()).block
    assert block.self_attention.layernorm_qkv.weight.std().item() == pytest.approx(0.023, rel=0.1)


def test_cross_attention_turns_cached_queries_by_their_true_positions():
    layer = te.TransformerLayer(32, 64, 2, layer_type="decoder").eval()
    reference.randomise(layer)
    target, source = torch.randn(5, 2, 32), torch.randn(7, 2, 32)
    options = {"encoder_output": source, "rotary_pos_emb": te.RotaryPositionEmbedding(16)(8)}
    padding = (torch.arange(5) < torch.tensor([[2], [0]]))[:, None, None]
    cache, steps = te.InferenceParams(2, 8), []
    with torch.no_grad():
        for part in target.split([3, 1, 1]):
            cache.pre_step({0: len(part), 1: len(part)})
            steps.append(layer(part, padding, inference_params=cache, **options))
        for row, start in enumerate((2, 0)):
            alone = layer(
                target[start:, row, None], **options | {"encoder_output": source[:, row, None]}
            )
            torch.testing.assert_close(torch.cat(steps)[start:, row, None], alone)


def test_the_causal_way_to_say_no_window_hides_nothing_by_itself():
    heads = torch.randn(3, 5, 1, 2, 8)
    attention = te.DotProductAttention(2, 8, window_size=(-1, 0))
    with pytest.warns(RuntimeWarning, match="means no window"):
        output = attention(*heads, attn_mask_type="no_mask")
    stock = nn.functional.scaled_dot_product_attention(*heads.permute(0, 2, 3, 1, 4))
    torch.testing.assert_close(output, stock.permute(2, 0, 1, 3).flatten(2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("self_attn_mask_type", "no_mask"),
        ("window_size", (1, 0)),
        ("enc_dec_attn_mask_type", "causal"),
        ("enc_dec_window_size", (1, 1)),
    ],
)
def test_an_assigned_option_takes_effect(name, value):
    layer = te.TransformerLayer(16, 32, 2, layer_type="decoder").eval()
    target, source = torch.randn(2, 4, 1, 16)
    before, expected = (layer(target, encoder_output=source, **o) for o in ({}, {name: value}))
    setattr(layer, name, value)
    assert getattr(layer, name) == value
    assert torch.equal(layer(target, encoder_output=source), expected)
    assert not torch.equal(before, expected)


def test_a_subclass_keeps_its_own_use_of_an_options_name():
    class Windows(te.TransformerLayer):
        def __init__(self):
            self.attn_input_format = "mine"
            super().__init__(16, 32, 2)
            self.window_size = 7

    layer = Windows()
    assert (layer.attn_input_format, layer.window_size) == ("mine", 7)
    assert layer(torch.randn(3, 1, 16)).shape == (3, 1, 16)


def test_dense_input_takes_padded_lengths_only_if_they_add_nothing():
    heads, attention = torch.randn(3, 4, 2, 2, 8), te.DotProductAttention(2, 8)
    real = torch.tensor([0, 3, 5], dtype=torch.int32)
    expected = attention(*heads, cu_seqlens_q=real)
    for padded in (real, real.clone(), torch.tensor([0, 4, 8])):
        assert torch.equal(
            attention(*heads, cu_seqlens_q=real, cu_seqlens_q_padded=padded), expected
        )
    with pytest.raises(ValueError, match=r"need thd input.*\[0, 3, 7\]"):
        attention(*heads, cu_seqlens_q=real, cu_seqlens_q_padded=torch.tensor([0, 3, 7]))


def accumulating(**marks):
    layer = te.Linear(16, 16, bias=False, fuse_wgrad_accumulation=True)
    vars(layer.weight).update(main_grad=torch.full((16, 16), 100.0), **marks)
    return layer


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("overwrite", "expected"), [(False, 101.0), (True, 1.0)])
def test_a_weight_can_have_its_main_grad_replaced(fp8, overwrite, expected):
    layer = accumulating(overwrite_main_grad=overwrite)
    with te.fp8_autocast(fp8, fp8_recipe=te.Float8RowwiseScaling()):
        layer(torch.ones(1, 16)).sum().backward()
    assert torch.equal(layer.weight.main_grad, torch.full((16, 16), expected))
    assert layer.weight.grad is None


@pytest.mark.parametrize("compiled", [False, True])
def test_a_wrapper_that_asks_is_told_of_main_grad_before_its_hook_runs(compiled):
    layer, seen = accumulating(grad_added_to_main_grad=False), []
    layer.weight.register_post_accumulate_grad_hook(
        lambda w: seen.append(
            (w.grad_added_to_main_grad, w.grad.any().item(), w.main_grad.min().item())
        )
    )
    output = torch.compile(layer, backend="aot_eager", disable=not compiled)(torch.ones(1, 16))
    assert not layer.weight.grad_added_to_main_grad
    output.sum().backward()
    assert seen == [(True, False, 101)]
    assert clip_grad_norm_(layer, 1e9) == 16 * 101


BUILDERS = {
    "Linear": lambda **o: te.Linear(16, 32, **o),
    "split": lambda **o: te.Linear(16, 32, parameters_split=("a", "b"), **o),
    "RMSNorm": lambda **o: te.RMSNorm(16, zero_centered_gamma=True, **o),
    "layer": lambda **o: te.TransformerLayer(
        16, 32, 2, softmax_type="learnable", qk_norm_type="LayerNorm", **o
    ),
    "experts": lambda **o: te.GroupedLinear(2, 16, 16, **o),
}


def reset(model):
    torch.manual_seed(1)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model.state_dict()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", BUILDERS)
def test_resetting_brings_a_layer_off_the_meta_device(kind, frozen):
    with te.fp8_model_init(frozen):
        deferred, ordinary = BUILDERS[kind](device="meta"), BUILDERS[kind]()
    with torch.device("meta"):
        assert all(tensor.is_meta for tensor in reset(deferred).values())
    torch.testing.assert_close(reset(deferred), reset(ordinary), rtol=0, atol=0, check_device=False)
    trained = [[p.requires_grad for p in model.parameters()] for model in (deferred, ordinary)]
    assert trained[0] == trained[1]


def test_a_converted_layer_stays_on_meta_as_its_stock_class_does():
    model = te.convert(nn.Sequential(nn.Linear(16, 16, device="meta")))
    assert all(tensor.is_meta for tensor in reset(model).values())


def test_rotary_frequencies_are_real_in_a_model_on_meta():
    with torch.device("meta"):
        rope, layer = te.RotaryPositionEmbedding(8), te.TransformerLayer(16, 32, 2)
    assert torch.equal(rope(4), te.RotaryPositionEmbedding(8)(4))
    assert layer(torch.empty(4, 1, 16, device="meta"), rotary_pos_emb=rope(4)).is_meta


def test_assigned_frequencies_stay_in_checkpoints_but_are_not_required():
    rope = te.RotaryPositionEmbedding(4)
    rope.inv_freq = nn.Buffer(torch.tensor([1.0, 0.5]), persistent=False)
    rope.reset_parameters()
    assert rope.state_dict()["inv_freq"].tolist() == [1.0, 0.5]
    assert rope.load_state_dict({}).missing_keys == []
    rope.inv_freq = nn.Buffer(torch.empty(2, device="meta"), persistent=False)
    assert rope.to_empty(device="cpu").load_state_dict({}, strict=False).missing_keys == [
        "inv_freq"
    ]


def test_the_l2_norms_extra_state_is_accepted():
    attention = te.MultiheadAttention(16, 2, qk_norm_type="L2Normalization")
    state = attention.state_dict() | {"q_norm._extra_state": torch.empty(0, dtype=torch.uint8)}
    assert attention.load_state_dict(state).unexpected_keys == []


def test_linear_takes_one_input_by_either_name():
    layer, input = te.Linear(4, 4), torch.randn(2, 4)
    assert torch.equal(layer(inp=input), layer(input=input))
    for both_or_neither in ({"input": input, "inp": input}, {}):
        with pytest.raises(TypeError, match="either input or inp"):
            layer(**both_or_neither)


def test_assigning_to_a_recipe_names_the_way_out():
    with pytest.raises(dataclasses.FrozenInstanceError, match=r"replace\(recipe, margin=2\)"):
        te.DelayedScaling().margin = 2


GRAINS = {
    te.Float8CurrentScaling: None,
    te.Float8RowwiseScaling: (ROW, ROW),
    te.Float8BlockScaling: (BLOCK, TILE),
    te.MXFP8BlockScaling: (MICRO, MICRO),
}


@pytest.mark.filterwarnings("ignore:.*multiplied as BF16")
@pytest.mark.parametrize("mode", ["high_precision", "dequantized"])
@pytest.mark.parametrize(
    ("kind", "layout"), [*zip(GRAINS, ["transposed", "", "cached", "transposed"], strict=True)]
)
def test_backward_override_multiplies_the_unrounded_gradient(backend, mode, kind, layout):
    layer = te.Linear(150, 33, recipe=kind(backward_override=mode))
    layer.weight = nn.Parameter(oracle.laid_out(layer.weight.data, layout.removeprefix("cached")))
    input, grad = torch.randn(37, 150, requires_grad=True), torch.randn(37, 33)
    output = layer(input, True if layout == "cached" else None)
    output.backward(grad)

    x, w = oracle.through_fp8(input, E4M3), oracle.through_fp8(layer.weight, E4M3)
    if grains := GRAINS[kind]:
        x, w = map(oracle.through_blocks, (input, layer.weight), (E4M3, E4M3), grains)
    oracle.assert_product(output, x, w.t(), layer.bias)
    if mode == "high_precision":
        x, w = input.detach().double(), layer.weight.detach().double()
    oracle.assert_product(input.grad, grad.double(), w)
    oracle.assert_product(layer.weight.grad, grad.t().double(), x)


def test_dequantized_experts_see_their_own_rounded_rows():
    recipe = te.Float8RowwiseScaling(backward_override="dequantized")
    layer = te.GroupedLinear(2, 24, 40, bias=False, recipe=recipe)
    input, grad = torch.randn(9, 24, requires_grad=True), torch.randn(9, 40)
    layer(input, [4, 5]).backward(grad)
    for rows, weight in ((slice(4), layer.weight0), (slice(4, 9), layer.weight1)):
        x, w = (oracle.through_blocks(each, E4M3, ROW) for each in (input[rows], weight))
        oracle.assert_product(input.grad[rows], grad[rows].double(), w)
        oracle.assert_product(weight.grad, grad[rows].t().double(), x)
