import contextlib
import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
import seeds
import torch
from models import CURRENT, DELAYED
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrapper
from torch.utils.checkpoint import checkpoint

import transformer_fp8 as te

pytestmark = pytest.mark.usefixtures("each_device")
recipes = pytest.mark.parametrize("recipe", [CURRENT, DELAYED], ids=repr)


def nested(outer, inner):
    return lambda f, x: checkpoint(
        lambda y: checkpoint(f, y * 1, use_reentrant=inner), x, use_reentrant=outer
    )


class Again(torch.autograd.Function):
    """Reentrant recomputation, as other libraries write it."""

    @staticmethod
    def forward(context, function, input):
        context.function, context.random = function, torch.get_rng_state()
        context.save_for_backward(input)
        return function(input)

    @staticmethod
    def backward(context, grad):
        input = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(context.random)
            context.function(input).backward(grad)
        return None, input.grad


WAYS = {
    "another library's": Again.apply,
    "reentrant in non-reentrant": nested(False, True),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "ours": te.checkpoint,
    "ours, non-reentrant": functools.partial(te.checkpoint, use_reentrant=False),
    "wrapper": lambda block, x: wrapper.checkpoint_wrapper(block)(x),
    "nested in reentrant": nested(True, False),
    "nested reentrant": nested(True, True),
    "nested non-reentrant": nested(False, False),
}


class PartlyOff(nn.Module):
    """Ends in a context of its own, which is where backward first asks for a recomputation."""

    def __init__(self):
        super().__init__()
        self.first, self.last = te.Linear(16, 16), te.Linear(16, 16)

    def forward(self, input):
        hidden = self.first(input)
        with te.fp8_autocast(enabled=False):
            return self.last(hidden)


def outcome(blocks, call, contexts, inside=contextlib.nullcontext):
    """Three steps. Each runs a forward under every context, then an evaluation, then backward."""
    blocks, results = copy.deepcopy(blocks), []
    optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01)
    seeds.restart(1)
    for _ in range(3):
        losses, inputs = [], torch.randn(len(contexts), 5, 2, 16, requires_grad=True)
        for context, hidden in zip(contexts, inputs, strict=True):
            with context():
                for block in blocks:
                    hidden = call(block, hidden * 1)
            losses.append(hidden.square().mean())
        with torch.no_grad():
            blocks[0](hidden)
        for loss in losses:
            optimizer.zero_grad()
            with inside():
                loss.backward(retain_graph=True)
            results += [inputs.grad.clone(), *(p.grad.clone() for p in blocks.parameters())]
        optimizer.step()
        results.append(models.scaling_of(blocks)[:, :8])
    return results


def fp8(recipe):
    return functools.partial(te.fp8_autocast, fp8_recipe=recipe)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "contexts",
    [
        [fp8(CURRENT)],
        [fp8(DELAYED)],
        [fp8(DELAYED), contextlib.nullcontext, fp8(CURRENT), fp8(DELAYED)],
    ],
    ids=["current", "delayed", "mixed"],
)
def test_recomputing_outside_the_context_changes_no_bit(way, contexts):
    blocks = nn.ModuleList([te.Linear(16, 16), te.TransformerLayer(16, 32, 2), PartlyOff()])
    expected = outcome(blocks, lambda block, x: block(x), contexts)
    assert all(map(torch.equal, outcome(blocks, WAYS[way], contexts), expected))


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant"])
def test_a_context_around_backward_does_not_reach_the_recomputation(way):
    blocks = nn.ModuleList([te.LayerNormMLP(16, 32)])
    expected = outcome(blocks, lambda block, x: block(x), [fp8(DELAYED)])
    off = functools.partial(te.fp8_autocast, enabled=False)
    assert all(map(torch.equal, outcome(blocks, WAYS[way], [fp8(DELAYED)], off), expected))


@pytest.mark.parametrize(
    ("recipe", "reentrant", "fuse"),
    [
        (CURRENT, False, False),
        (CURRENT, True, True),
        (DELAYED, False, True),
        (DELAYED, True, False),
    ],
    ids=str,
)
def test_hugging_face_checkpointing_changes_no_bit(recipe, reentrant, fuse):
    results = []
    for checkpointed in (False, True):
        model = te.convert(models.tiny(), recipe, fuse=fuse)
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with models.profile() as profile:
            models.train(model, torch.optim.AdamW(model.parameters()), range(3))
        names = [event.name for event in profile.events()]
        products = sum(name.startswith("transformer_fp8::") and "product" in name for name in names)
        results.append(
            (products, [*model.parameters(), *te.ScalingState(model).state_dict().values()])
        )
    # Three steps of two blocks. Only reentrant checkpointing repeats a block's last product.
    assert [products for products, _ in results] == [6 * 21, 6 * (28 if reentrant else 27)]
    assert all(map(torch.equal, results[0][1], results[1][1]))


@recipes
def test_our_checkpoint_restores_the_context_for_a_compiled_block(recipe):
    torch.compiler.reset()
    layer = te.Linear(16, 16)
    twin, input = copy.deepcopy(layer), torch.randn(4, 16, requires_grad=True)
    with te.fp8_autocast(fp8_recipe=recipe):
        loss = (
            te.checkpoint(torch.compile(layer, backend="aot_eager", fullgraph=True), input).sum()
            + twin(input).sum()
        )
    loss.backward()
    assert torch.equal(layer.weight.grad, twin.weight.grad)


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "nested reentrant"])
def test_backward_may_run_on_a_thread_of_its_own_as_on_a_gpu(way):
    layer, input = te.Linear(16, 16), torch.randn(4, 16, requires_grad=True)

    def steps(backward_thread):
        expected = []
        for step in range(150):
            layer.zero_grad()
            with te.fp8_autocast(step % 2 == 0, fp8_recipe=CURRENT):
                loss = (layer(input) if step < 2 else WAYS[way](layer, input)).sum()
            backward_thread.submit(loss.backward).result()
            expected.append(layer.weight.grad)
            assert torch.equal(layer.weight.grad, expected[step % 2])

    # Both threads are new, so that their sequence numbers overlap.
    with ThreadPoolExecutor(1) as forward_thread, ThreadPoolExecutor(1) as backward_thread:
        forward_thread.submit(steps, backward_thread).result()


def test_stock_checkpointing_of_a_compiled_block_outside_its_context_raises():
    torch.compiler.reset()
    layer = torch.compile(te.Linear(16, 16), backend="aot_eager")
    with te.fp8_autocast(fp8_recipe=CURRENT):
        loss = checkpoint(layer, torch.randn(4, 16, requires_grad=True), use_reentrant=True).sum()
    with pytest.raises(RuntimeError, match="compiled layer outside its fp8_autocast"):
        loss.backward()


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def switch(layer, input, times, way):
    for _ in range(times):
        WAYS[way](layer, input)
        with fp8(CURRENT)():
            WAYS[way](layer, input)


def evaluate_elsewhere(layer, input, *_):
    def evaluate():
        for _ in range(3):
            input * 2  # moves this thread's node numbers past the other's
            with torch.no_grad():
                layer(input)

    on_a_new_thread(evaluate)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = te.Linear(16, 16)

    def forward(self, input):
        with te.fp8_autocast(enabled=False):
            input = self.layer(input)
        input = self.layer(input)
        with te.fp8_autocast(enabled=False):
            return self.layer(input)


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "another library's"])
@pytest.mark.parametrize("meanwhile", [switch, evaluate_elsewhere])
@pytest.mark.parametrize("kind", [lambda: te.Linear(16, 16), Twice], ids=["once", "thrice"])
def test_other_calls_of_the_same_layer_do_not_mislead_it(way, meanwhile, kind):
    layer, input = kind(), torch.randn(4, 16, requires_grad=True)

    def gradient(call):
        layer.zero_grad()
        with fp8(CURRENT)():
            loss = call(layer, input).square().sum()
        meanwhile(layer, input, 50, way)
        loss.backward()
        return next(layer.parameters()).grad

    assert torch.equal(on_a_new_thread(gradient, WAYS[way]), gradient(lambda f, x: f(x)))


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("cause", ["too many times", "several threads"])
def test_a_recomputation_that_cannot_know_its_precision_raises(way, cause):
    layer, input = te.Linear(16, 16), torch.randn(4, 16, requires_grad=True)
    loss = on_a_new_thread(fp8(CURRENT)()(WAYS[way]), layer, input).sum()
    if cause == "several threads":
        on_a_new_thread(WAYS[way], layer, input)
    else:
        layer = te.Linear(16, 16)
        loss = WAYS[way](layer, input).sum()
        switch(layer, input, 520, way)
    with pytest.raises(RuntimeError, match=f"{cause}.*transformer_fp8.checkpoint"):
        loss.backward()


def test_a_function_may_repeat_a_call_that_was_made_before_it():
    layer, input = te.Linear(16, 16), torch.randn(4, 16, requires_grad=True)

    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(context, input, output):
            return output.clone()

        @staticmethod
        def backward(context, grad):
            with torch.enable_grad():
                return torch.autograd.grad(layer(input), input, grad)[0], None

    with fp8(CURRENT)():
        (expected,) = torch.autograd.grad(layer(input).sum(), input)
        loss = Reversible.apply(input, torch.no_grad()(layer)(input)).sum()
    torch.no_grad()(layer)(input)
    loss.backward()
    assert torch.equal(input.grad, expected)
