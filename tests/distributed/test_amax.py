import copy
import dataclasses
import pickle
import warnings

import models
import oracle
import pytest
import torch
import torch.distributed as dist
from models import DELAYED
from ranks import run_ranks
from torch import nn

import transformer_fp8 as te
from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import ROLES
from transformer_fp8._delayed import reduction


def _one_step(rank, how, reduce):
    model = te.convert(models.tiny(), dataclasses.replace(DELAYED, reduce_amax=reduce))
    layers = [module for module in model.modules() if isinstance(module, te.Linear)]
    seen = torch.zeros(len(layers), 3)

    def watch(layer, inputs, output):
        row = seen[layers.index(layer)]
        row[0], row[1] = float(oracle.amax(inputs[0])), float(oracle.amax(layer.weight))
        output.register_hook(lambda grad: row.__setitem__(2, grad.abs().max()))

    for layer in layers:
        layer.register_forward_hook(watch)
    model = models.spread(model, how)
    models.train(model, torch.optim.SGD(model.parameters(), lr=0.1), [0])
    state = models.scaling_of(model)
    return seen.flatten(), state[:, 4], state[:, 1]


@pytest.mark.parametrize(
    ("how", "reduce"),
    [("ddp", True), ("fsdp1", True), ("fsdp1-flat", True), ("fsdp2", True), ("fsdp2", False)],
)
def test_histories_hold_the_maximum_over_ranks_unless_told_not_to(how, reduce):
    results = run_ranks(2, _one_step, how, reduce)
    assert not torch.equal(results[0][0], results[1][0])
    for seen, history, scales in results:
        expected = torch.maximum(results[0][0], results[1][0]) if reduce else seen
        assert torch.equal(history, expected)
        formats = [oracle.E4M3, oracle.E4M3, oracle.E5M2] * (len(seen) // 3)
        assert scales.tolist() == list(map(oracle.scale_for, expected.tolist(), formats))


def experts(count=3, recipe=DELAYED, group=None):
    layers = nn.ModuleList(te.Linear(4, 4) for _ in range(count))
    return layers if recipe is None else te.convert(layers, recipe, fp8_group=group)


def feed(layer, size):
    layer(torch.full((1, 4), float(size))).sum().backward()


def step(layers):
    torch.optim.SGD(layers.parameters(), lr=0).step()
    return [layer.fp8_meta["scaling_fwd"].amax_history[-1, 0].item() for layer in layers]


def _different_experts(rank, from_context):
    layers = experts(recipe=None if from_context else DELAYED)
    with te.fp8_autocast(fp8_recipe=DELAYED if from_context else None):
        feed(layers[2 * rank], 5 + rank)
    return step(layers)


@pytest.mark.parametrize("from_context", [False, True])
def test_ranks_may_use_different_experts(from_context):
    assert run_ranks(2, _different_experts, from_context) == [[5, 0, 6]] * 2


def _more_layers_than_the_buffer_holds(rank):
    reduction.CAPACITY = 2 * ROLES
    layers = experts(3)
    for layer in layers:
        feed(layer, 5 + rank)
    with pytest.warns(RuntimeWarning, match="only the first 2 layers"):
        return step(layers)


def test_layers_beyond_the_buffers_capacity_keep_their_own_amax():
    assert run_ranks(2, _more_layers_than_the_buffer_holds) == [[6, 6, 5], [6, 6, 6]]


def _idle_rank(rank):
    layers = experts(1)
    if rank == 0:
        feed(layers[0], 5)
        with torch.no_grad(), te.fp8_autocast():
            layers[0](torch.full((1, 4), 99.0))
    return step(layers)


def test_one_rank_may_evaluate_alone_and_another_run_nothing():
    assert run_ranks(2, _idle_rank) == [[5]] * 2


def _two_groups(rank, from_context):
    group, _ = dist.new_subgroups(2)
    layers = experts(1, None) if from_context else experts(1, group=group)
    if rank >= 2:
        return None
    with te.fp8_autocast(fp8_group=group if from_context else None):
        feed(layers[0], 5 + rank)
    return step(layers)


@pytest.mark.parametrize("from_context", [False, True])
def test_one_group_of_two_may_work_alone(from_context):
    assert run_ranks(4, _two_groups, from_context) == [[6], [6], None, None]


def _transformer_engine_program(rank):
    group = dist.new_group()
    layer = te.Linear(16, 16, params_dtype=torch.bfloat16)
    recipe = te.DelayedScaling(
        fp8_format=te.Format.HYBRID, amax_history_len=32, amax_compute_algo="max"
    )
    inputs = torch.randn(34, 8, 16).bfloat16() * (1 + rank)
    for input in inputs:
        with te.fp8_autocast(enabled=True, fp8_recipe=recipe, fp8_group=group):
            output = layer(input)
        exact = nn.functional.linear(input, layer.weight, layer.bias)
        assert 0.01 < oracle.relative_error(output, exact) < 0.06
    te.update_scales()
    history = layer.fp8_meta["scaling_fwd"].amax_history
    return inputs.abs().max().item(), history[:, 0].max().item()


def test_a_transformer_engine_program_reduces_over_its_group():
    (small, first), (large, second) = run_ranks(2, _transformer_engine_program)
    assert small < large == first == second


def _extra_model(rank):
    extra = experts(1) if rank == 0 else None
    layers = experts(1)
    feed(layers[0], 5 + rank)
    amaxes = step(layers)
    assert extra is None or not extra[0].fp8_meta["scaling_fwd"].amax_history.any()
    return amaxes


def test_an_extra_model_on_one_rank_changes_nothing():
    assert run_ranks(2, _extra_model) == [[6], [6]]


def _stages(rank):
    layers = experts(1 + rank)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            feed(layers[0], 5 + rank)
            amaxes = step(layers)
    assert ["different layers" in str(warning.message) for warning in caught] == [True]
    return amaxes


def test_ranks_that_train_different_layers_keep_their_own_scales():
    assert run_ranks(2, _stages) == [[5], [6, 0]]


def _two_optimizers(rank):
    first, second = experts(1), experts(1)
    feed(first[0], 5 + rank)
    feed(second[0], 2 - rank)
    amaxes = step(first) + step(second)
    return amaxes, first[0].fp8_meta["scaling_fwd"].amax_history[:, 0].tolist()


def test_two_optimizers_advance_the_history_once():
    assert run_ranks(2, _two_optimizers) == [([6, 2], [0, 0, 0, 6])] * 2


def _copies(rank):
    layers = experts(1, group=dist.new_group([0, 1]))
    feed(layers[0], 1)
    step(layers)
    copies = [copy.deepcopy(layers), pickle.loads(pickle.dumps(layers))]
    for size, duplicate in enumerate(copies, 2):
        feed(duplicate[0], 10 * size + rank)
    return step(nn.ModuleList([layers[0], copies[0][0], copies[1][0]]))


def test_copies_made_after_a_distributed_step_are_independent_and_still_reduce():
    assert run_ranks(2, _copies) == [[1, 21, 31]] * 2


def _collectives(rank, count, microbatches):
    layers = experts(count)
    with torch.profiler.profile() as profile:
        for _ in range(3):
            for layer in list(layers) * microbatches:
                feed(layer, 1)
            step(layers)
    # The raw events, since `profile.events()` would take seconds to build its tree.
    names = (event.name() for event in profile.profiler.kineto_results.events())
    return [name for name in names if name.startswith("c10d::")]


@pytest.mark.parametrize(("layers", "microbatches"), [(1, 1), (40, 2)])
def test_there_is_one_collective_for_each_step(layers, microbatches):
    assert run_ranks(2, _collectives, layers, microbatches) == [["c10d::allreduce_"] * 3] * 2


def _opcheck(rank):
    arguments = (
        [torch.rand(3, 8)],
        [torch.tensor([1, -1, 0])],
        torch.ones(2),
        4,
        dist.group.WORLD.group_name,
    )
    with pytest.raises(RuntimeError, match="nowhere"):
        ops.reduce_amax(*arguments[:-1], "nowhere")
    return set(torch.library.opcheck(ops.reduce_amax.default, arguments).values()) == {"SUCCESS"}


def test_opcheck():
    assert run_ranks(1, _opcheck) == [True]
