import oracle
import pytest
import reference
import seeds
import torch
from reference import assert_matches_stock, randomise

import transformer_fp8 as te

HEADS, WIDTH = 6, 8


def padding(lengths, total, left):
    steps = torch.arange(total).flip(0) if left else torch.arange(total)
    return steps >= torch.tensor(lengths)[:, None]


def cumulative(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def test_a_fully_masked_row_gives_zeros_and_finite_gradients(backend):
    layer = te.DotProductAttention(HEADS, WIDTH, attn_mask_type="arbitrary", qkv_format="bshd")
    mask = torch.zeros(5, 5, dtype=torch.bool)
    mask[2] = True
    (output,), grads = reference.results_of(
        lambda *x: layer(*x, mask), torch.randn(3, 2, 5, HEADS, WIDTH), []
    )
    assert output.abs().sum(-1).bool().tolist() == [[True, True, False, True, True]] * 2
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mask_type", ["causal", "padding", "padding_causal", "arbitrary"])
def test_masks_hold_in_16_bits_where_a_card_has_other_kernels(each_device, dtype, mask_type):
    layer = te.DotProductAttention(4, 64, 2, attn_mask_type=mask_type, qkv_format="bshd")
    inputs = [torch.randn(3, 37, heads, 64).to(dtype) for heads in (4, 2, 2)]
    mask = None if mask_type == "causal" else padding([37, 20, 0], 37, left=True)[:, None, None]
    if mask_type == "arbitrary":
        mask = mask | (torch.rand(3, 1, 37, 37) < 0.4)
    ours, wide = (
        sum(reference.results_of(lambda *x: layer(*x, mask), tensors, []), ())
        for tensors in (inputs, [tensor.float() for tensor in inputs])
    )
    # At most four roundings, each by half a step: of the output, the weights, their gradient and
    # the result.
    for actual, expected in zip(ours, wide, strict=True):
        assert oracle.relative_error(actual, expected) < 2 * torch.finfo(dtype).eps


def test_dropout_is_unbiased_off_in_eval_and_repeated_by_recomputation(each_device):
    layer = te.DotProductAttention(HEADS, WIDTH, attention_dropout=0.5, attn_mask_type="no_mask")
    query, ones = torch.randn(64, 4, HEADS, WIDTH), torch.ones(64, 4, HEADS, WIDTH)
    output = layer(query, query, ones)
    assert (output.mean().item(), output.std() > 0.1) == (pytest.approx(1, abs=0.05), True)
    grads = []
    for recompute in (False, True):
        seeds.restart()
        grads.append(
            reference.results_of(
                lambda q, r=recompute: layer(q, q, q, recompute_core_attention=r), [query], []
            )[1][0]
        )
    assert torch.equal(*grads)
    torch.testing.assert_close(layer.eval()(query, query, ones), ones.flatten(2))


def test_a_padding_mask_is_always_applied_and_any_other_is_ignored_with_one_warning(each_device):
    layer, query = (
        te.DotProductAttention(HEADS, WIDTH, qkv_format="bshd"),
        torch.randn(2, 5, HEADS, WIDTH),
    )
    mask = padding([5, 3], 5, left=True)[:, None, None]
    assert torch.equal(
        layer(query, query, query, mask),
        layer(query, query, query, mask, attn_mask_type="padding_causal"),
    )
    with pytest.warns(RuntimeWarning, match="ignored") as caught:
        outputs = [layer(query, query, query, mask.expand(2, 1, 5, 5)) for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(outputs[0], layer(query, query, query))


# A head norm needs wide heads here: the errors of two 16-element gradients differ by chance.
MULTIHEAD = [
    {},
    {"bias": False, "input_layernorm": True, "normalization": "RMSNorm", "num_gqa_groups": 2},
    {
        "fuse_qkv_params": True,
        "num_gqa_groups": 2,
        "kv_channels": 16,
        "rotary_pos_interleaved": True,
    },
    {
        "fuse_qkv_params": True,
        "qkv_weight_interleaved": False,
        "num_gqa_groups": 3,
        "qk_norm_type": "RMSNorm",
        "kv_channels": 64,
    },
    {
        "qk_norm_type": "LayerNorm",
        "kv_channels": 64,
        "qk_norm_before_rope": True,
        "input_layernorm": True,
    },
    {"qk_norm_type": "L2Normalization"},
]


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("options", MULTIHEAD, ids=str)
@pytest.mark.parametrize("cross", [False, True])
def test_multihead_matches_stock(backend, dtype, options, cross):
    options = {"num_attention_heads": HEADS, **options}
    kind = {"attention_type": "cross", "attn_mask_type": "no_mask"} if cross else {}
    layer = randomise(
        te.MultiheadAttention(96, attention_dropout=0, params_dtype=dtype, **options, **kind)
    )
    angles = te.RotaryPositionEmbedding(16, 0.5, interleaved=layer.rotary_pos_interleaved)(30)

    def ours(x, source=None):
        source = source if source is None else source.transpose(0, 1)
        return layer(x.transpose(0, 1), encoder_output=source, rotary_pos_emb=angles).transpose(
            0, 1
        )

    def stock(p, x, source=None):
        return reference.multihead(x, p, options, source, angles, window=(-1, -1 if cross else 0))[
            0
        ]

    inputs = [torch.randn(8, length, 96).to(dtype) for length in (17, 23)[: 1 + cross]]
    assert_matches_stock(layer, stock, inputs, ours)


def test_rotary_angles():
    table = te.RotaryPositionEmbedding(4, rotary_base=100).bfloat16()
    assert table(3, offset=1000)[2, 0, 0].tolist() == pytest.approx([1002, 100.2] * 2, rel=1e-6)
    stretched = te.RotaryPositionEmbedding(4, 1.0, 2, 8, 100, interleaved=True)
    assert stretched(8)[6, 0, 0].tolist() == pytest.approx([3, 3, 0.3, 0.3])
    assert stretched(24)[6, 0, 0].tolist() == pytest.approx([2, 2, 0.2, 0.2])
    with torch.device("meta"):
        late = te.RotaryPositionEmbedding(4, rotary_base=100)
    assert torch.equal(late.to_empty(device="cpu")(3), table(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask_type": "padding"}, "needs an attention_mask"),
        (
            {"attn_mask_type": "padding", "attention_mask": torch.ones(2, 5).long()},
            r"int64 \(2, 5\)",
        ),
        ({"attention_mask": torch.ones(2, 1, 1, 6).bool()}, r"\(2, 1, 1, 6\)"),
        ({"attn_mask_type": "arbitrary", "attention_mask": torch.ones(4, 5).bool()}, r"\[4, 5\]"),
        ({"attn_mask_type": "casual"}, "'casual'"),
        ({"window_size": (3, 2)}, r"\(3, 2\)"),
        ({"bottom_right_diagonal": True}, "contradicts"),
        ({"core_attention_bias": torch.ones(5, 5)}, "'no_bias'"),
        ({"qkv_format": "thd"}, r"\(5, 2, 6, 8\)"),
        ({"kv_layer": torch.ones(5, 2, 2, HEADS, WIDTH)}, "value_layer, kv_layer"),
        ({"qkv_interleave_dim": 2}, "qkv_interleave_dim"),
        ({"num_splits": 2}, "num_splits=2"),
        ({"mask": None}, "mask=None"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        te.DotProductAttention(HEADS, WIDTH)(*torch.randn(3, 5, 2, HEADS, WIDTH), **options)


@pytest.mark.parametrize(("lengths", "longest"), [([2, 4], 4), ([2, 3], 2), ([6, -1], 6)])
def test_lengths_that_do_not_fit_are_named(lengths, longest):
    layer = te.DotProductAttention(HEADS, WIDTH, qkv_format="thd")
    with pytest.raises(ValueError, match=rf"cu_seqlens \[0, {lengths[0]}, "):
        layer(
            *torch.randn(3, 5, HEADS, WIDTH), cu_seqlens_q=cumulative(lengths), max_seqlen_q=longest
        )


def test_the_queries_lengths_do_not_cut_cross_attentions_keys(each_device):
    layer = te.DotProductAttention(
        HEADS, WIDTH, attention_type="cross", attn_mask_type="padding", qkv_format="bshd"
    )
    q, k, v = torch.randn(3, 1, 9, HEADS, WIDTH)
    torch.testing.assert_close(
        layer(q, k, v, cu_seqlens_q=cumulative([3]))[:, :3], reference.attend(q[:, :3], k, v)
    )


def test_a_padding_mask_hides_nan_under_the_arbitrary_type_too(each_device):
    layer = te.DotProductAttention(HEADS, WIDTH, attn_mask_type="arbitrary", qkv_format="bshd")
    q, k, v = torch.randn(3, 1, 5, HEADS, WIDTH)
    k[:, 3:] = v[:, 3:] = torch.nan
    torch.testing.assert_close(
        layer(q, k, v, padding([3], 5, False)[:, None, None]),
        reference.attend(q, k[:, :3], v[:, :3]),
    )


@pytest.mark.parametrize("axis", [-3, -2])
def test_stacked_operands_give_what_separate_ones_do(each_device, axis):
    layer, operands = te.DotProductAttention(HEADS, WIDTH), torch.randn(3, 5, 2, HEADS, WIDTH)

    def all_three(*qkv):
        return layer(qkv_layer=torch.stack(qkv, axis), qkv_interleave_dim=axis)

    def last_two(query, *kv):
        return layer(query, kv_layer=torch.stack(kv, axis), qkv_interleave_dim=axis)

    for call in (all_three, last_two):
        torch.testing.assert_close(*(reference.results_of(f, operands, []) for f in (call, layer)))
    with pytest.raises(ValueError, match=rf"3 entries at qkv_interleave_dim={axis}"):
        layer(qkv_layer=torch.stack(list(operands[:2]), axis), qkv_interleave_dim=axis)


def test_only_learnable_sinks_are_state_and_each_attention_has_its_own():
    def offsets(softmax_type):
        layer = te.TransformerLayer(
            *(16, 16, 2),
            layer_type="decoder",
            softmax_type=softmax_type,
            params_dtype=torch.float16,
        )
        return {name: value for name, value in layer.state_dict().items() if "softmax" in name}

    assert offsets("vanilla") == offsets("off-by-one") == {}
    names = [f"{kind}_attention.core_attention.softmax_offset" for kind in ("self", "inter")]
    torch.testing.assert_close(offsets("learnable"), dict.fromkeys(names, torch.zeros(2).half()))
    with pytest.raises(ValueError, match="'sink'"):
        offsets("sink")


def test_torch_func_passes_through_a_window_with_a_warning():
    layer = te.DotProductAttention(HEADS, WIDTH, qkv_format="bshd", window_size=(2, 0))
    query = torch.randn(2, 5, HEADS, WIDTH)
    with pytest.warns(RuntimeWarning, match="square"):
        grad = torch.func.grad(lambda q: layer(q, q, q).sum())(query)
    expected = torch.func.grad(lambda q: reference.attend(q, q, q, (2, 0)).sum())(query)
    torch.testing.assert_close(grad, expected)


def test_rotary_positions_need_no_max_seqlen_where_the_host_cannot_read_the_lengths():
    layer, tokens = te.MultiheadAttention(16, 2, qkv_format="thd").eval(), torch.randn(9, 16)
    options = {"rotary_pos_emb": te.RotaryPositionEmbedding(8)(5)}
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    fitting = options | {"cu_seqlens_q": cumulative([4, 5])}
    assert torch.equal(compiled(tokens, **fitting), layer(tokens, **fitting))
    with pytest.raises(RuntimeError, match="too few positions"):
        compiled(tokens, cu_seqlens_q=cumulative([3, 6]), **options)
