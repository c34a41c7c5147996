"""The names that Transformer Engine's programs import."""

import math
import pickle

import pytest
import reference
import torch
from ranks import run_ranks

import transformer_fp8
from transformer_fp8.common import recipe as recipes
from transformer_fp8.pytorch.attention import inference, rope

te = transformer_fp8.pytorch
ANGLES = te.RotaryPositionEmbedding(8)(40)


def turned(heads, positions, interleaved=False):
    """One sequence, `[tokens, heads, width]`."""
    return reference.rotate(heads[None].double(), ANGLES[positions].double(), interleaved)[
        0
    ].float()


@pytest.mark.parametrize("format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize(("cp_size", "cp_rank"), [(1, 0), (3, 1)])
@pytest.mark.parametrize("starts", [None, [5, 0, 9]])
def test_rotation_follows_each_tokens_position(backend, format, cp_size, cp_rank, starts):
    lengths = [4, 2, 6] if format == "thd" else [4, 4, 4]
    sequences = [torch.randn(length, 2, 12, requires_grad=True) for length in lengths]
    expected = []
    for heads, start in zip(sequences, starts or [0, 0, 0], strict=True):
        chunks = (start + torch.arange(len(heads) * cp_size)).chunk(2 * cp_size)
        expected.append(turned(heads, torch.cat([chunks[cp_rank], chunks[-1 - cp_rank]])))

    def lay_out(parts):
        return torch.cat(parts) if format == "thd" else torch.stack(parts, format.index("b"))

    bounds = torch.tensor([0, *lengths]).cumsum(0) * cp_size if format == "thd" else None
    output = rope.apply_rotary_pos_emb(
        lay_out(sequences),
        ANGLES.to(sequences[0].device),
        format,
        starts and torch.tensor(starts),
        cu_seqlens=bounds,
        cp_size=cp_size,
        cp_rank=cp_rank,
    )
    torch.testing.assert_close(output, lay_out(expected))
    grad = torch.randn_like(output)
    gradients = [torch.autograd.grad(y, sequences, grad) for y in (output, lay_out(expected))]
    torch.testing.assert_close(*gradients)


def test_each_channel_may_have_an_angle_of_its_own():
    heads, angles = torch.randn(2, 5, 3, 8), torch.randn(5, 1, 1, 6)
    output = rope.apply_rotary_pos_emb(heads, angles, "bshd")
    torch.testing.assert_close(output, reference.rotate(heads, angles, False))


def test_a_groups_queries_and_key_are_turned_and_its_value_is_not():
    angles = te.RotaryPositionEmbedding(8, interleaved=True)(5)
    qkv = torch.randn(1, 5, 3, 32)
    query, key, value = rope.apply_fused_qkv_rotary_pos_emb(
        qkv, angles, 2 * angles, [16, 8, 8], "bshd", interleaved=True
    )
    torch.testing.assert_close(
        query, reference.rotate(qkv[..., :16].reshape(1, 5, 6, 8), angles, True)
    )
    torch.testing.assert_close(key, reference.rotate(qkv[..., 16:24], 2 * angles, True))
    assert torch.equal(value, qkv[..., 24:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_format": "thd"}, "not in thd format"),
        ({"cu_seqlens": torch.tensor([0, 4])}, "takes no cu_seqlens"),
        ({"cp_size": 11}, "40 positions, but 44"),
        ({"cp_rank": 1}, "cp_rank"),
        ({"interleaved": True}, "needs freqs from"),
        ({"start_positions": torch.tensor([0])}, "does not cover 2 sequences"),
        ({"start_positions": torch.tensor([0, 37])}, "too few positions"),
    ],
)
def test_rotation_refuses_what_does_not_fit(options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        rope.apply_rotary_pos_emb(torch.randn(4, 2, 1, 8), ANGLES, **options)


def test_the_cache_describes_its_sequences():
    cache = te.InferenceParams(3, 16, 2, 8, torch.float32)
    assert (cache.sequences, cache.batch_size, cache.is_paged) == ({}, 0, False)
    cache.pre_step({7: 5, 9: 3})
    cache.pre_step({9: 1, 7: 2})
    assert list(cache.sequences.items()) == [(9, 4), (7, 7)]
    assert cache.get_seqlens_pre_step().tolist() == [3, 5, 0]
    assert cache.cu_seqlens_q.tolist() == [0, 1, 3, 3]
    assert cache.cu_seqlens_kv.tolist() == [0, 4, 11, 11]
    with pytest.raises(ValueError, match="num_heads_kv"):
        te.InferenceParams(3, 16).allocate_memory(1)


@torch.no_grad()
def test_beam_search_can_reorder_the_cache():
    layer = te.TransformerLayer(16, 32, 2, attn_input_format="bshd", layer_number=1).eval()
    cache, tokens = te.InferenceParams(2, 8, 2, 8, torch.float32), torch.randn(2, 4, 16)
    cache.allocate_memory(1)
    cache.pre_step({0: 3, 1: 3})
    layer(tokens[:, :3], inference_params=cache)
    beams, stored = torch.tensor([1, 1]), cache.cache_manager.cache
    stored[1] = tuple(tensor.index_select(0, beams) for tensor in stored[1])
    cache.pre_step({0: 1, 1: 1})
    expected = layer(torch.cat([tokens[beams, :3], tokens[:, 3:]], 1))[:, 3:]
    torch.testing.assert_close(layer(tokens[:, 3:], inference_params=cache), expected)


def describe_contexts(rank):
    manager, recipe = te.fp8.FP8GlobalStateManager, te.MXFP8BlockScaling()
    world = torch.distributed.group.WORLD
    assert not manager.is_fp8_enabled()
    assert manager.get_fp8_recipe() == te.get_default_recipe() == te.DelayedScaling()
    with te.autocast(recipe=recipe, amax_reduction_group=world), te.fp8_model_init(True, recipe):
        assert (manager.get_fp8_recipe(), manager.get_fp8_group()) == (recipe, world)
        assert manager.is_fp8_enabled()
        assert manager.with_fp8_parameters()
        layer = te.Linear(32, 32, bias=False)
        with torch.no_grad():
            layer(torch.ones(1, 32))
        with te.autocast(enabled=False):
            assert not manager.is_fp8_enabled()
    return layer.primary_weights_in_fp8, layer.use_bias


def test_a_program_can_ask_about_its_contexts():
    assert run_ranks(1, describe_contexts) == [(True, False)]


def test_only_fp4_is_unavailable():
    assert te.is_mxfp8_available(return_reason=True) == te.fp8.check_fp8_support() == (True, "")
    assert te.is_fp8_block_scaling_available()
    assert not te.is_nvfp4_available()
    assert "FP4" in te.quantization.check_nvfp4_support()[1]


def test_which_recipes_have_one_scale_for_a_tensor():
    kinds = (te.DelayedScaling, te.Float8CurrentScaling, te.Float8RowwiseScaling)
    assert [kind().float8_per_tensor_scaling() for kind in kinds] == [True, True, False]


def test_the_base_class_finds_the_layers_that_hold_a_product():
    base = te.module.base.TransformerEngineBaseModule
    found = [
        name for name, m in te.TransformerLayer(16, 32, 2).named_modules() if isinstance(m, base)
    ]
    assert found == ["self_attention.layernorm_qkv", "self_attention.proj", "layernorm_mlp"]


def test_a_layer_with_a_helpers_initialisation_can_be_pickled():
    layer = te.Linear(128, 128, init_method=te.utils.scaled_init_method_normal(0.5, 4))
    copied = pickle.loads(pickle.dumps(layer))
    copied.reset_parameters()
    assert copied.weight.std().item() == pytest.approx(0.5 / math.sqrt(8), rel=0.03)


@pytest.mark.parametrize(
    "kind",
    [recipes.NVFP4BlockScaling, te.ops.Sequential, te.Float8Tensor, inference.PagedKVCacheManager],
)
def test_what_we_do_not_offer_raises_only_when_used(kind):
    class Mine(kind):
        def __init__(self, size):
            pass

    assert not isinstance(torch.ones(1), kind)
    for constructor in (kind, Mine):
        with pytest.raises(NotImplementedError, match=f"{kind.__name__} is not implemented"):
            constructor(4)
