import copy

import models
import oracle
import pytest
import reference
import torch
import transformers
from oracle import relative_error
from reference import assert_matches_stock, randomise, results_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_fp8 as te

LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "num_gqa_groups": 2}
POST = {"apply_residual_connection_post_layernorm": True}
BERT = {**POST, "output_layernorm": True, "self_attn_mask_type": "no_mask"}
WIRINGS = [
    {},
    {**LLAMA, "window_size": (3, 0)},
    POST,
    {"output_layernorm": True, "zero_centered_gamma": True},
    BERT,
    {"parallel_attention_mlp": True, "fuse_qkv_params": True},
    {"layer_type": "decoder"},
    {**POST, "layer_type": "decoder", "fuse_qkv_params": True, "num_gqa_groups": 2},
]
RECIPES = [None, models.CURRENT, models.DELAYED, models.FINE[1]]
any_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=repr)


def make(format="bshd", hidden=32, ffn=64, **options):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "num_attention_heads": 4, **options}
    return randomise(te.TransformerLayer(hidden, ffn, attn_input_format=format, **options))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("options", WIRINGS, ids=str)
def test_every_wiring_matches_stock(backend, dtype, options):
    layer, angles = (
        make(hidden=96, ffn=128, params_dtype=dtype, **options),
        te.RotaryPositionEmbedding(24)(17),
    )
    inputs = [
        torch.randn(8, length, 96).to(dtype) for length in (17, 9)[: 1 + ("layer_type" in options)]
    ]
    assert_matches_stock(
        layer,
        lambda p, x, source=None: reference.transformer(
            x, p, {"num_attention_heads": 4, **options}, source, angles
        ),
        inputs,
        lambda x, source=None: layer(x, encoder_output=source, rotary_pos_emb=angles),
    )


def test_each_parameter_may_be_frozen_in_turn():
    options = {"layer_type": "decoder", "qk_norm_type": "RMSNorm", "output_layernorm": True}
    layer, inputs = make(**options), [torch.randn(2, 5, 32), torch.randn(2, 3, 32)]
    for parameter in layer.parameters():
        parameter.requires_grad_(False)
        assert_matches_stock(
            layer,
            lambda p, x, source: reference.transformer(
                x, p, {"num_attention_heads": 4, **options}, source
            ),
            inputs,
            lambda x, source: layer(x, encoder_output=source),
        )
        parameter.requires_grad_(True)


def load(layer, modules):
    """`modules` maps our parameter-name prefixes to something with a weight and a bias."""
    state = {
        prefix + name: value
        for prefix, module in modules.items()
        for name, value in (module if isinstance(module, dict) else module.state_dict()).items()
    }
    layer.load_state_dict(state)
    return layer


QKV, MLP = "self_attention.layernorm_qkv.", "layernorm_mlp."


def test_it_reproduces_llamas_layer():
    model = randomise(models.tiny("llama", rms_norm_eps=1e-5)).model
    block, input = model.layers[0], torch.randn(2, 9, 32)
    attention, mlp = block.self_attn, block.mlp
    weights = {
        QKV + "layer_norm_": block.input_layernorm,
        QKV + "query_": attention.q_proj,
        QKV + "key_": attention.k_proj,
        QKV + "value_": attention.v_proj,
        "self_attention.proj.": attention.o_proj,
        MLP + "layer_norm_": block.post_attention_layernorm,
        MLP + "fc1_": {"weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])},
        MLP + "fc2_": mlp.down_proj,
    }
    expected = block(input, position_embeddings=model.rotary_emb(input, torch.arange(9)[None]))
    output = load(make(**LLAMA), weights)(input, rotary_pos_emb=te.RotaryPositionEmbedding(8)(9))
    assert relative_error(output, expected) < 1e-6


def test_it_reproduces_gpt2s_layer():
    block, input = randomise(models.tiny("gpt2")).transformer.h[0], torch.randn(2, 9, 32)
    linears = {
        QKV: block.attn.c_attn,
        "self_attention.proj.": block.attn.c_proj,
        MLP + "fc1_": block.mlp.c_fc,
        MLP + "fc2_": block.mlp.c_proj,
    }
    weights = {
        name: {"weight": conv.weight.t(), "bias": conv.bias} for name, conv in linears.items()
    }
    weights |= {QKV + "layer_norm_": block.ln_1, MLP + "layer_norm_": block.ln_2}
    layer = load(make(ffn=128, fuse_qkv_params=True, qkv_weight_interleaved=False), weights)
    assert relative_error(layer(input), block(input)) < 1e-6


def test_it_reproduces_berts_layer():
    block, input = (
        randomise(models.tiny("bert")).eval().bert.encoder.layer[0],
        torch.randn(2, 9, 32),
    )
    weights = {
        f"self_attention.qkv.{name}_": getattr(block.attention.self, name)
        for name in ("query", "key", "value")
    }
    weights |= {
        "self_attention.proj.": block.attention.output.dense,
        MLP + "layer_norm_": block.attention.output.LayerNorm,
        MLP + "fc1_": block.intermediate.dense,
        MLP + "fc2_": block.output.dense,
        "layernorm.": block.output.LayerNorm,
    }
    layer = load(make(activation="gelu_exact", layernorm_epsilon=1e-12, **BERT), weights)
    assert relative_error(layer(input), block(input)) < 1e-6


@pytest.mark.parametrize("norm_first", [True, False])
def test_it_reproduces_nn_transformer_decoder_layer(norm_first):
    block = randomise(nn.TransformerDecoderLayer(32, 4, 64, 0, norm_first=norm_first))
    own, cross = block.self_attn, block.multihead_attn
    first, norms = (QKV, [QKV + "layer_norm_"]) if norm_first else ("self_attention.qkv.", [])
    norms += ["inter_attention.layernorm_query.layer_norm_", MLP + "layer_norm_", "layernorm."]
    weights = dict(zip(norms, (block.norm1, block.norm2, block.norm3), strict=False)) | {
        first: {"weight": own.in_proj_weight, "bias": own.in_proj_bias},
        "self_attention.proj.": own.out_proj,
        "inter_attention.layernorm_query.": {
            "weight": cross.in_proj_weight[:32],
            "bias": cross.in_proj_bias[:32],
        },
        "inter_attention.key_value.": {
            "weight": cross.in_proj_weight[32:],
            "bias": cross.in_proj_bias[32:],
        },
        "inter_attention.proj.": cross.out_proj,
        MLP + "fc1_": block.linear1,
        MLP + "fc2_": block.linear2,
    }
    wiring = {} if norm_first else {**POST, "output_layernorm": True}
    layer = make(
        "sbhd",
        layer_type="decoder",
        activation="relu",
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        **wiring,
    )
    input, memory, pad = (
        torch.randn(9, 2, 32),
        torch.randn(6, 2, 32),
        torch.arange(6) >= torch.tensor([[6], [4]]),
    )
    expected = block(
        input,
        memory,
        nn.Transformer.generate_square_subsequent_mask(9),
        memory_key_padding_mask=pad,
    )
    output = load(layer, weights)(
        input, encoder_output=memory, enc_dec_attn_mask=pad[:, None, None]
    )
    assert relative_error(output, expected) < 1e-6


@pytest.mark.parametrize("format", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("window", [None, (2, 0)])
@torch.no_grad()
def test_decoding_with_a_cache_equals_the_full_forward(backend, format, window):
    full = nn.ModuleList(make(layer_number=n, window_size=window, **LLAMA) for n in (1, 2))
    cached = nn.ModuleList(
        make(
            format,
            layer_number=n,
            window_size=window,
            self_attn_mask_type="padding_causal",
            **LLAMA,
        )
        for n in (1, 2)
    )
    cached.load_state_dict(full.state_dict())
    angles, inputs = te.RotaryPositionEmbedding(8)(12), torch.randn(3, 8, 32)
    expected = full[1](full[0](inputs, rotary_pos_emb=angles), rotary_pos_emb=angles)

    # Ragged prompts, single tokens, a change of order, and a newcomer in a finished one's place.
    cache, done = te.InferenceParams(2, 12, 2, 8, torch.float32), [0, 0, 0]
    for step in ({0: 3, 1: 5}, {0: 1, 1: 1}, {1: 1, 0: 1}, {2: 4, 1: 1}, {2: 1}):
        cache.pre_step(step)
        pieces = [inputs[id, done[id] : done[id] + count] for id, count in step.items()]
        hidden = (
            torch.cat(pieces)
            if format == "thd"
            else nn.utils.rnn.pad_sequence(pieces, format == "bshd", torch.nan)
        )
        for layer in cached:
            hidden = layer(hidden, rotary_pos_emb=angles, inference_params=cache)
        outputs = (
            hidden.split(list(step.values()))
            if format == "thd"
            else hidden.unbind(int(format == "sbhd"))
        )
        for output, (id, count) in zip(outputs, step.items(), strict=True):
            assert relative_error(output[:count], expected[id, done[id] : done[id] + count]) < 1e-5
            done[id] += count


@torch.no_grad()
def test_decoding_by_offset_with_left_padding():
    layer, inputs, cache = make(), torch.randn(2, 7, 32), te.InferenceParams(2, 7)
    mask = (torch.arange(7) < torch.tensor([[0], [2]]))[:, None, None]
    outputs = []
    for start, end in ((0, 4), (4, 5), (5, 7)):
        cache.sequence_len_offset = start
        outputs.append(layer(inputs[:, start:end], mask[..., :end], inference_params=cache))
    assert relative_error(torch.cat(outputs, 1), layer(inputs, mask)) < 1e-5
    cache.sequence_len_offset = 7
    with pytest.raises(ValueError, match="max_sequence_length=8"):
        layer(inputs[:, :1], inference_params=cache)


@any_recipe
def test_identical_sequences_in_a_batch_give_identical_outputs(backend, recipe):
    input = torch.randn(4, 7, 32)
    input[3] = input[0]
    pad = torch.arange(7) >= torch.tensor([[5], [7], [2], [5]])
    padded, packed = make(recipe=recipe, **BERT), make("thd", recipe=recipe, **BERT)
    tokens, packing = te.pack(input, pad)
    for output in (
        padded(input, pad[:, None, None]),
        te.unpack(packed(tokens, **packing.kwargs), packing),
    ):
        assert torch.equal(output[0], output[3])


@any_recipe
@pytest.mark.parametrize("options", WIRINGS, ids=str)
def test_padding_changes_no_bit_and_packing_agrees(backend, recipe, options):
    # The sides take turns, so that each wiring and each recipe meets both.
    left = (WIRINGS.index(options) + RECIPES.index(recipe)) % 2 == 1
    padded, packed = make("sbhd", recipe=recipe, **options), make("thd", recipe=recipe, **options)
    packed.load_state_dict(padded.state_dict())
    decoder, angles = "layer_type" in options, te.RotaryPositionEmbedding(8)(9)
    steps = torch.arange(9).flip(0) if left else torch.arange(9)
    pads = [
        steps >= torch.tensor(lengths)[:, None] for lengths in ([9, 4, 1], [3, 9, 6])[: 1 + decoder]
    ]
    inputs = list(torch.randn(len(pads), 9, 3, 32))

    def with_padding(filler):
        layer = copy.deepcopy(padded)

        def run(x, source=None):
            cross = (
                {"encoder_output": source, "enc_dec_attn_mask": pads[1][:, None, None]}
                if decoder
                else {}
            )
            output = layer(x, pads[0][:, None, None], rotary_pos_emb=angles, **cross)
            output.register_hook(lambda grad: grad.masked_fill(pads[0].t()[..., None], filler))
            return output

        filled = [
            x.masked_fill(pad.t()[..., None], filler) for x, pad in zip(inputs, pads, strict=True)
        ]
        results = sum(results_of(run, filled, layer.parameters()), ())
        return results, models.scaling_of(layer) if recipe is models.DELAYED else torch.zeros(1)

    def without_padding(x, source=None):
        tokens, packing = te.pack(x, pads[0], "sbhd")
        lengths = packing.kwargs
        if decoder:
            source, other = te.pack(source, pads[1], "sbhd")
            lengths |= {
                "encoder_output": source,
                "cu_seqlens_kv": other.cu_seqlens,
                "max_seqlen_kv": other.max_seqlen,
            }
        return te.unpack(packed(tokens, rotary_pos_emb=angles, **lengths), packing)

    expected, scaling = with_padding(0)
    for filler in (1e4, torch.nan):
        results, other_scaling = with_padding(filler)
        assert all(map(torch.equal, (*results, other_scaling), (*expected, scaling)))
    results = sum(results_of(without_padding, inputs, packed.parameters()), ())
    flat = [torch.cat([tensor.flatten() for tensor in tensors]) for tensors in (results, expected)]
    assert relative_error(*flat) < (0.15 if recipe else 1e-5)
    if recipe is None:
        alone = {"encoder_output": inputs[1][~pads[1][1], 1:2]} if decoder else {}
        output = padded(inputs[0][~pads[0][1], 1:2], rotary_pos_emb=angles, **alone)
        assert relative_error(expected[0][~pads[0][1], 1:2], output) < 1e-5


def test_a_norms_bias_on_a_padded_row_reaches_no_scale(backend):
    layer = make(recipe=models.DELAYED)
    norm = layer.self_attention.layernorm_qkv
    # Real rows normalise to +1, -1, ..., which the bias cancels. A zeroed row would give the bias.
    signs = torch.tensor([1.0, -1.0] * 16)
    norm.layer_norm_weight.data.fill_(100)
    norm.layer_norm_bias.data.copy_(-99 * signs)
    layer(signs.expand(1, 4, 32), (torch.arange(4) >= 2).view(1, 1, 1, 4))
    assert norm.fp8_meta["scaling_fwd"].amax_history[0, 0].item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("format", ["bshd", "sbhd", "thd"])
def test_drop_path_drops_whole_samples_and_dropout_single_values(backend, format):
    def branch(**options):
        layer = make(format, parallel_attention_mlp=True, **options)
        input = torch.randn(200, 3, 32, requires_grad=True)
        tokens, packing = te.pack(input, torch.zeros(200, 3, dtype=torch.bool))

        def run():
            if format == "thd":
                return te.unpack(layer(tokens, **packing.kwargs), packing) - input
            return (
                layer(input) if format == "bshd" else layer(input.transpose(0, 1)).transpose(0, 1)
            ) - input

        dropped = run()
        layer.eval()
        kept, whole = dropped != 0, run()
        torch.testing.assert_close(dropped, whole * kept / 0.75, atol=1e-5, rtol=1e-5)
        grads = [
            torch.autograd.grad(y.sum(), layer.layernorm_mlp.fc1_bias)[0]
            for y in (dropped, whole * kept / 0.75)
        ]
        assert relative_error(*grads) < 1e-5
        return kept.float().mean((1, 2))

    by_path, by_value = branch(drop_path_rate=0.25), branch(hidden_dropout=0.25)
    assert set(by_path.tolist()) == {0, 1}
    assert by_path.mean().item() == pytest.approx(0.75, abs=0.1)
    assert 0.5 < by_value.min() < by_value.max() < 0.95


@any_recipe
def test_torch_autocast_keeps_the_residual_stream_in_fp32(backend, recipe):
    layer, input = make(recipe=recipe), torch.randn(2, 9, 32)
    expected = reference.transformer(
        input, dict(layer.named_parameters()), {"num_attention_heads": 4}
    )
    with torch.autocast(input.device.type, torch.bfloat16):
        (output,), grads = results_of(layer, [input], layer.parameters())
    assert {tensor.dtype for tensor in (output, *grads)} == {torch.float32}
    assert 1e-3 < relative_error(output, expected) < (0.1 if recipe else 0.01)


def saved_bytes(module, *args, **kwargs):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = module(*args, **kwargs)
    for parameter in module.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    assert output.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize(("ffn", "groups"), [(688, 4), (896, 1)])
def test_a_llama_layer_saves_at_most_65_percent_of_hugging_faces_bytes(ffn, groups):
    config = transformers.LlamaConfig(
        hidden_size=256,
        intermediate_size=ffn,
        num_attention_heads=4,
        num_key_value_heads=groups,
        num_hidden_layers=1,
        vocab_size=8,
    )
    model = transformers.LlamaModel(config).bfloat16()
    input = torch.randn(2, 32, 256, dtype=torch.bfloat16, requires_grad=True)
    tables = model.rotary_emb(input, torch.arange(32)[None])
    stock = saved_bytes(model.layers[0], input, position_embeddings=tables)
    layer = make(
        hidden=256,
        ffn=ffn,
        params_dtype=torch.bfloat16,
        recipe=models.DELAYED,
        **LLAMA | {"num_gqa_groups": groups},
    )
    assert (
        saved_bytes(layer, input, rotary_pos_emb=te.RotaryPositionEmbedding(64)(32)) <= 0.65 * stock
    )
    assert (
        saved_bytes(te.convert(model, fuse=True).layers[0], input, position_embeddings=tables)
        <= 0.7 * stock
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gqa_groups": 3}, r"\(4\) must be a multiple of num_gqa_groups \(3\)"),
        ({"num_attention_heads": 5}, r"\(5\)"),
        ({"activation": "swish"}, "'swish'"),
        ({"hidden_dropout": 1.5}, "1.5"),
        ({"layer_type": "decoder", "parallel_attention_mlp": True}, "parallel_attention_mlp"),
        ({"tp_size": 2}, "2 ranks needs set_parallel_mode=True"),
        ({"cp_comm_type": "ring"}, "cp_comm_type.*'ring'"),
        ({"fuse_wgrad_accumulation": True}, "fuse_qkv_params"),
    ],
)
def test_a_bad_option_is_named(options, message):
    make(tp_size=1, tp_group=None, sequence_parallel=False, ub_overlap_ag=True)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        make(**options)


def test_a_calls_option_that_can_have_no_effect_is_named():
    layer, input = te.TransformerLayer(32, 64, 4), torch.randn(3, 3, 32)
    for module in (layer, layer.self_attention):
        module(input, qkv_format="sbhd")
        with pytest.raises(ValueError, match="qkv_format='bshd' cannot be chosen"):
            module(input, qkv_format="bshd")
    with pytest.warns(RuntimeWarning, match="enc_dec_window_size does nothing"):
        layer(input, enc_dec_window_size=(1, 1))


def test_pack_refuses_a_hugging_face_mask():
    with pytest.raises(TypeError, match="attention_mask == 0"):
        te.pack(torch.zeros(2, 3, 4), torch.ones(2, 3).long())


def test_in_fp8_no_gradient_takes_a_pass_of_its_own_to_be_joined_added_or_summed():
    layer = te.TransformerLayer(32, 64, 4, hidden_dropout=0, recipe=te.Float8CurrentScaling())
    input = torch.randn(8, 2, 32, requires_grad=True)

    class Wide(TorchDispatchMode):
        """Notes PyTorch's operators that read at least a hidden state."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            first = args[0][0] if isinstance(args[0], list) else args[0]
            if isinstance(first, torch.Tensor) and first.numel() >= input.numel():
                seen.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    layer.self_attention.core_attention.eval()  # dropout would take attention's unfused path
    output, seen = layer(input), set()
    with Wide():
        torch.autograd.grad(output, [input, *layer.parameters()], torch.ones_like(output))
    assert "norm_backward" in seen
    assert not seen & {"cat", "add", "add_", "sum"}
