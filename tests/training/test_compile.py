import contextlib
import copy

import models
import pytest
import seeds
import torch
from models import CURRENT, DELAYED
from oracle import relative_error
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import transformer_fp8 as te

pytestmark = pytest.mark.usefixtures("each_device")
recipes = pytest.mark.parametrize("recipe", [CURRENT, DELAYED], ids=repr)
BLOCKS = {
    "linear": lambda: nn.Sequential(te.Linear(16, 24), nn.ReLU(), te.Linear(24, 16)),
    "transformer": lambda: te.TransformerLayer(16, 32, 2, hidden_dropout=0, attention_dropout=0),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def ten_steps(model, run, context=contextlib.nullcontext, lengths=(5,)):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    seeds.restart(1)
    for step in range(10):
        input = torch.randn(lengths[step % len(lengths)], 2, 16) * (1 + step % 3)
        with context():
            loss = run(input.requires_grad_()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [*losses, *model.parameters(), *te.ScalingState(model).state_dict().values()]


@recipes
@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("source", ["own", "context"])
def test_blocks_share_one_compilation_and_equal_eager(recipe, kind, source):
    model = nn.Sequential(BLOCKS[kind](), BLOCKS[kind]())
    context = (
        contextlib.nullcontext if source == "own" else lambda: te.fp8_autocast(fp8_recipe=recipe)
    )
    if source == "own":
        te.convert(model, recipe)
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    call = torch.compile(lambda block, x: block(x), backend=counter, fullgraph=True)
    compiled = ten_steps(model, lambda x: call(model[1], call(model[0], x)), context)
    assert counter.frame_count == 1
    assert all(map(torch.equal, compiled, ten_steps(twin, twin, context)))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its dynamo cannot pass a recipe on")
@recipes
def test_the_context_may_be_inside_the_compiled_function(recipe):
    model, counter = BLOCKS["linear"](), CompileCounterWithBackend("aot_eager")
    twin = copy.deepcopy(model)

    def run(input, model=model):
        with te.fp8_autocast(fp8_recipe=recipe):
            return model(input)

    compiled = ten_steps(model, torch.compile(run, backend=counter, fullgraph=True))
    assert counter.frame_count == 1
    assert all(map(torch.equal, compiled, ten_steps(twin, lambda x: run(x, twin))))


@pytest.mark.parametrize("recipe", [CURRENT, DELAYED, models.FINE[1]], ids=repr)
def test_inductor_with_a_changing_token_count_equals_eager(recipe):
    model, counter = te.convert(BLOCKS["linear"](), recipe), CompileCounterWithBackend("inductor")
    twin, lengths = copy.deepcopy(model), (5, 8, 9, 33)
    compiled = ten_steps(
        model, torch.compile(model, backend=counter, fullgraph=True, dynamic=True), lengths=lengths
    )
    assert counter.frame_count == 1
    assert all(map(torch.equal, compiled, ten_steps(twin, twin, lengths=lengths)))


def test_two_forwards_before_one_backward_under_inductor():
    model = te.convert(BLOCKS["linear"](), DELAYED)
    twin, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True)
    results = [
        ten_steps(m, lambda x, f=f: f(x) + f(2 * x)) for m, f in ((model, compiled), (twin, twin))
    ]
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("format", ["bshd", "thd"])
def test_masks_rotary_and_packing_trace_whole(format):
    layer = te.TransformerLayer(16, 32, 2, attn_input_format=format, recipe=DELAYED).eval()
    input, pad = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    tokens, packing = te.pack(input, pad)
    arguments = {"hidden_states": input, "attention_mask": pad[:, None, None]}
    if format == "thd":
        arguments = {"hidden_states": tokens, **packing.kwargs}
    arguments["rotary_pos_emb"] = te.RotaryPositionEmbedding(8)(5)
    assert torch.equal(
        torch.compile(layer, backend="aot_eager", fullgraph=True)(**arguments), layer(**arguments)
    )


@pytest.mark.parametrize(
    ("name", "fuse", "recipe", "depth"),
    [
        ("llama", False, DELAYED, {"num_hidden_layers": 1}),
        ("llama", True, DELAYED, {"num_hidden_layers": 2}),
        ("llama", True, CURRENT, {"num_hidden_layers": 1}),
        ("gpt2", False, DELAYED, {"n_layer": 1}),
    ],
    ids=str,
)
def test_a_converted_model_compiles_whole(name, fuse, recipe, depth):
    model, twin = (te.convert(models.tiny(name, **depth), recipe, fuse=fuse) for _ in range(2))
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which cannot be traced
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    losses = [
        models.train(m, torch.optim.SGD(m.parameters(), lr=0.1), range(10))
        for m in (compiled, twin)
    ]
    assert counter.frame_count == 1
    # Tracing reorders the sums of Hugging Face's own gradients, which moves their last bits.
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    if recipe is DELAYED:
        assert relative_error(models.scaling_of(compiled), models.scaling_of(twin)) < 1e-5
