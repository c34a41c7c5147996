import copy
import io
import weakref

import backends
import models
import oracle
import peft
import pytest
import safetensors.torch
import seeds
import torch
import torch.distributed as dist
from oracle import BLOCK, E4M3, E5M2, MICRO, ROW, TILE, through_blocks, through_fp8
from ranks import run_ranks
from torch import nn
from transformers.pytorch_utils import Conv1D

import transformer_fp8 as te

BLOCKS = te.Float8BlockScaling()
ROWS, _, MX = models.FINE
recipes = pytest.mark.parametrize("recipe", [models.CURRENT, models.DELAYED, BLOCKS], ids=repr)
every_kind = pytest.mark.parametrize("recipe", [models.DELAYED, *models.FINE], ids=repr)


def stored(model):
    state = model.state_dict()
    return {k: v.clone() for k, v in state.items() if v.dtype == torch.int8 or "scale_inv" in k}


def assert_same(actual, expected):
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@recipes
@pytest.mark.parametrize("tokens", [1, 9, 40])
@pytest.mark.parametrize("shape", [(256, 128), (150, 133)])
def test_output_and_gradients_use_the_stored_bytes(backend, recipe, tokens, shape):
    layer = te.Linear(*shape, recipe=recipe)
    weight = layer.weight.data * 2 ** torch.randn(shape[1], 1)
    layer.weight.data = weight.clone()
    input, grad = torch.randn(tokens, shape[0], requires_grad=True), torch.randn(tokens, shape[1])
    output = te.freeze(layer)(input)
    output.backward(grad)

    x, w, g = through_fp8(input, E4M3), through_fp8(weight, E4M3), through_fp8(grad, E5M2)
    if recipe is BLOCKS:
        x, g = (through_blocks(values, E4M3, BLOCK) for values in (input, grad))
        w = through_blocks(weight, E4M3, TILE)
    oracle.assert_product(output, x, w.t(), layer.bias)
    oracle.assert_product(input.grad, g, w)
    oracle.assert_product(layer.bias.grad, grad.new_ones(tokens).double(), grad.double())
    with te.fp8_autocast(enabled=False):
        oracle.assert_product(layer(input), input.double(), w.t(), layer.bias)
    torch.testing.assert_close(te.revert(layer).weight.data, w.float(), rtol=2**-23, atol=0)
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize(
    ("recipe", "grain"),
    [(ROWS, ROW), (te.Float8BlockScaling(w_block_scaling_dim=1), BLOCK), (MX, MICRO)],
    ids=repr,
)
@pytest.mark.parametrize("flipped", [False, True])
def test_scales_along_a_row_follow_the_outputs(recipe, grain, flipped):
    layer = Conv1D(133, 150) if flipped else nn.Linear(150, 133)
    as_rows = (lambda w: w.t()) if flipped else (lambda w: w)
    first, second = (torch.randn(133, 150) * 4 ** torch.randn(133, 1) for _ in range(2))
    first[5] = 0
    as_rows(layer.weight.data).copy_(first)
    te.freeze(layer, recipe)
    for weight in (first, second):
        if weight is second:
            layer.weight.data = as_rows(second)
        expected = through_blocks(weight, E4M3, grain)
        input = torch.randn(9, 150, requires_grad=True)
        output = layer(input)
        oracle.assert_product(output, through_blocks(input, E4M3, grain), expected.t(), layer.bias)
        output.sum().backward()
        assert oracle.relative_error(input.grad, expected.sum(0).expand(9, -1)) < 1e-6
        layer.load_state_dict({k: v.clone() for k, v in layer.state_dict(keep_vars=True).items()})
        assert torch.equal(as_rows(layer.weight), expected.float())


@recipes
def test_on_cuda_a_call_casts_only_its_input(recipe):
    layer = te.freeze(te.Linear(512, 128, dtype=torch.bfloat16), recipe)
    with backends.host_card() as (_, counts), torch.no_grad():
        layer(torch.randn(16, 512).bfloat16())
        assert (counts.kernels, counts.products) == (1 if recipe is BLOCKS else 2, 1)


@every_kind
def test_weights_take_half_of_bf16_and_go_one_at_a_time(recipe):
    model = te.convert(nn.Sequential(*(nn.Linear(256, 384, False) for _ in range(3))).bfloat16())
    before, gone = sum(p.nbytes for p in model.parameters()), []
    for layer in model:
        weakref.finalize(layer.weight, lambda: gone.append(len(stored(model))))
    te.freeze(model, recipe)
    assert sum(t.untyped_storage().nbytes() for t in model.state_dict().values()) <= 0.52 * before
    assert gone == [2, 4, 6]


@every_kind
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_a_frozen_model_equals_the_converted_one_and_generates(name, recipe):
    converted = te.convert(models.tiny(name), recipe).eval()
    frozen, tokens = te.freeze(copy.deepcopy(converted)), models.tokens()
    assert torch.equal(*(model(tokens, labels=tokens).logits for model in (frozen, converted)))
    assert torch.equal(*(model.generate(tokens, max_new_tokens=3) for model in (frozen, converted)))
    assert "frozen" in te.summary(frozen)
    assert list(te.revert(frozen).state_dict()) == list(converted.state_dict())


@every_kind
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_round_trips_keep_the_bytes(name, recipe):
    model = te.freeze(models.tiny(name), recipe)
    expected, file = stored(model), io.BytesIO()
    for move in (nn.Module.half, nn.Module.bfloat16, lambda m: m.to("cpu", torch.float32)):
        assert_same(stored(move(model)), expected)
    assert_same(stored(copy.deepcopy(model).type(torch.float64)), expected)

    torch.save(model.state_dict(), file)
    for fresh in (models.CURRENT, BLOCKS):
        other = te.freeze(models.tiny(name, seed=1), fresh).to("meta").to_empty(device="cpu")
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_same(stored(other), expected)
    assert {p.dtype for p in te.revert(model.bfloat16()).parameters()} == {torch.bfloat16}


def test_plain_and_frozen_checkpoints_load_into_either_kind():
    stock = models.tiny()
    frozen, other = te.freeze(copy.deepcopy(stock)), te.freeze(models.tiny(seed=1))
    other.load_state_dict(stock.state_dict())
    assert_same(stored(other), stored(frozen))
    trainable = te.convert(models.tiny(seed=1))
    trainable.load_state_dict(frozen.state_dict())
    assert_same(trainable.state_dict(), te.revert(frozen).state_dict())


def test_the_first_format_still_loads():
    state = safetensors.torch.load_file(backends.ROOT / "tests/data/frozen-v1.safetensors")
    model = te.freeze(nn.Sequential(nn.Linear(130, 2, False), nn.Linear(2, 1, False)))
    model.load_state_dict(state)
    assert te.revert(model)[0].weight[:, 127:].tolist() == [[0.5, 4, 4], [-1, -8, -8]]
    assert model[1].weight.tolist() == [[3, -6]]


def test_an_adapter_is_saved_but_not_merged(tmp_path):
    model = te.freeze(models.tiny().requires_grad_(False))
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig())
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            nn.init.constant_(parameter, 1e-4)
    tuned.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="Merge the adapter into the original"):
        tuned.merge_and_unload(safe_merge=True)
    assert not any(p.requires_grad for p in te.revert(model).parameters())


def test_asking_for_a_gradient_raises():
    layer = te.freeze(te.Linear(8, 4))
    with pytest.raises(RuntimeError, match=r"\(4, 8\) weight is frozen.*revert"):
        layer.requires_grad_()
    with pytest.raises(RuntimeError, match="frozen"):
        copy.deepcopy(layer).weight.requires_grad = True


@recipes
@pytest.mark.filterwarnings("ignore:.*built under fp8_model_init")
def test_fp8_model_init_gives_the_storage_of_freeze(backend, recipe):
    def build():
        seeds.restart()
        return te.TransformerLayer(32, 48, 4, layer_type="decoder").eval()

    with te.fp8_model_init(recipe=recipe):
        layer = build()
        with te.fp8_model_init(enabled=False):
            plain = build()
    assert_same(stored(layer), stored(te.freeze(build(), recipe)))
    assert not stored(plain)
    input = torch.randn(5, 2, 32, requires_grad=True)
    with te.fp8_autocast(fp8_recipe=recipe):
        outputs = [model(input, encoder_output=input) for model in (layer, plain)]
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(output.sum(), input)[0] for output in outputs))
    before = stored(layer.layernorm_mlp)
    layer.layernorm_mlp.reset_parameters()
    assert not torch.equal(stored(layer.layernorm_mlp)["fc1_weight"], before["fc1_weight"])


@every_kind
def test_it_compiles_whole(recipe):
    model, input = te.freeze(models.tiny(), recipe).model.layers[0].mlp, torch.randn(5, 32)
    torch.compiler.reset()
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        output = function(input.requires_grad_())
        results.append([output, *torch.autograd.grad(output.sum(), input)])
    assert_same(*results)


def test_what_cannot_be_frozen_says_why():
    layer = te.freeze(te.Linear(8, 8))
    with pytest.raises(ValueError, match="per-tensor"), te.fp8_autocast(fp8_recipe=BLOCKS):
        layer(torch.ones(8))
    with pytest.raises(ValueError, match="already frozen"):
        te.freeze(layer, BLOCKS)
    tied = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    tied[1].weight = tied[0].weight
    with pytest.warns(RuntimeWarning, match="0, 1 share weights"):
        assert te.freeze(tied)[0].weight is tied[1].weight
    with pytest.raises(NotImplementedError, match="preserve_high_precision_init_val"):
        te.fp8_model_init(preserve_high_precision_init_val=True).__enter__()


def train_lora(rank, recipe, sharded, dtype=None):
    base = te.freeze(models.tiny(), recipe)
    expected = stored(base)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    if sharded:
        models.spread(base, "fsdp2", dtype)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(8):
        losses.append(models.loss_of(model))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    weight = base.model.layers[0].mlp.up_proj.base_layer.state_dict()["weight"]
    if sharded:
        assert len(weight.to_local()) == len(weight) // dist.get_world_size()
        weight = weight.full_tensor()
    assert torch.equal(weight, expected["model.layers.0.mlp.up_proj.weight"])
    return torch.stack(losses).detach()


@pytest.mark.parametrize("recipe", [models.CURRENT, BLOCKS], ids=repr)
def test_lora_trains_on_a_frozen_base_alone_and_under_fsdp2(recipe):
    alone = train_lora(0, recipe, False)
    assert alone[-1] < alone[0] - 0.1
    assert torch.equal(run_ranks(2, train_lora, recipe, True)[0], alone)
    mixed = run_ranks(2, train_lora, recipe, True, torch.bfloat16)[0]
    assert mixed[-1] < mixed[0] - 0.1
