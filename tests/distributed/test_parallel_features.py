"""Layers with a `tp_group` or a `cp_group`, and the features around them."""

import contextlib
import copy
import io
import os
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from models import CURRENT, DELAYED
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor.experimental import context_parallel
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_fp8 as te

NO_DROPOUT = {"hidden_dropout": 0, "attention_dropout": 0}


def split(sequence=True):
    return {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": sequence}


def own(tensor, axis=0):
    return tensor.chunk(2, axis)[dist.get_rank()]


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor.detach().contiguous())
    return parts


def results(module, input, grad):
    input = input.clone().requires_grad_()
    module.zero_grad()
    output = module(input)
    output.backward(grad)
    return [output, input.grad, *(parameter.grad for parameter in module.parameters())]


class Traffic(TorchDispatchMode):
    """The bytes that this rank hands to each kind of collective."""

    def __init__(self):
        super().__init__()
        self.sent = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if "c10d" in func.namespace and name != "wait_tensor":
            self.sent[name] = self.sent.get(name, 0) + args[0].nbytes
        return func(*args, **(kwargs or {}))


def _the_gather_sends_half_the_bytes_of_bf16():
    tokens, width, sent = 50, 64, {}
    for recipe in (None, CURRENT, DELAYED):
        mlp = te.LayerNormMLP(width, 96, params_dtype=torch.bfloat16, recipe=recipe, **split())
        input = torch.randn(tokens, width, dtype=torch.bfloat16)
        with Traffic() as traffic:
            results(mlp, input, input)
        sent[recipe] = traffic.sent
    # The input twice, and the output's gradient.
    plain = sent[None]["all_gather_into_tensor"]
    assert plain == 3 * tokens * width * 2
    for recipe in (CURRENT, DELAYED):
        scales_and_sums = sent[recipe]["all_reduce"] - sent[None]["all_reduce"]
        assert sent[recipe]["all_gather_into_tensor"] + scales_and_sums <= 0.55 * plain


def _gathered_bytes_are_those_of_one_cast():
    """Even though one rank's values are far larger, and the tokens need padding."""
    for recipe in (CURRENT, DELAYED):
        input, grad = torch.randn(2, 14, 40) * torch.logspace(-2, 2, 14)[:, None]
        for mode in ("column", "row"):
            options = {"tp_group": dist.group.WORLD, "parallel_mode": mode, "recipe": recipe}
            layer = te.Linear(40, 40, sequence_parallel=True, **options)
            whole = te.Linear(40, 40, **options)
            whole.load_state_dict(layer.state_dict())
            for _ in range(2):
                if mode == "column":
                    actual = results(layer, own(input), own(grad, 1))
                    expected = results(whole, input, own(grad, 1))
                    expected[1] = own(expected[1])
                else:
                    actual = results(layer, own(input, 1), own(grad))
                    expected = results(whole, own(input, 1), grad)
                    expected[0] = own(expected[0])
                assert all(map(torch.equal, actual[:3], expected[:3]))
                torch.testing.assert_close(actual[3], expected[3], rtol=1e-5, atol=1e-4)
                te.update_scales()


def _only_own_tokens_are_saved_for_backward():
    layer = te.Linear(
        64,
        32,
        tp_group=dist.group.WORLD,
        parallel_mode="column",
        sequence_parallel=True,
        recipe=CURRENT,
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(torch.randn(256, 64, requires_grad=True))
    assert 1 <= sum(t.nbytes for t in saved if t is not layer.weight) / (256 * 64) < 1.01


def _one_seed_gives_one_model_on_any_number_of_ranks():
    group = {"tp_group": dist.group.WORLD}
    stacked = {"num_gqa_groups": 2, "fuse_qkv_params": True, "qkv_weight_interleaved": False}
    for kind, sizes, options, parallel in [
        (te.Linear, (8, 6), {}, group | {"parallel_mode": "row"}),
        (te.Linear, (8, 6), {}, {"tp_size": 2, "parallel_mode": "column"}),
        (te.TransformerLayer, (16, 24, 4), stacked | {"activation": "swiglu"}, split()),
    ]:
        torch.manual_seed(1)
        expected = kind(*sizes, **options).state_dict()
        torch.manual_seed(1)
        layer = kind(*sizes, **options, **parallel)
        layer.set_tensor_parallel_group(dist.group.WORLD)
        for name, value in layer.state_dict().items():
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            assert torch.equal(whole, expected[name]), name


def _a_returned_bias_and_an_unsplit_layer_get_whole_gradients():
    group = {"tp_group": dist.group.WORLD, "sequence_parallel": True}
    torch.manual_seed(2)
    stock = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 6), nn.Linear(6, 8))
    ours = nn.Sequential(
        te.LayerNorm(8, **group),
        te.Linear(8, 8, **group),
        te.Linear(8, 6, parallel_mode="column", **group),
        te.Linear(6, 8, parallel_mode="row", return_bias=True, **group),
    )
    ours.load_state_dict(stock.state_dict())
    input = torch.randn(4, 3, 8)
    stock(input).square().sum().backward()
    sum(ours(own(input))).square().sum().backward()
    for name in ("0.weight", "0.bias", "1.weight", "1.bias", "3.bias"):
        torch.testing.assert_close(ours.get_parameter(name).grad, stock.get_parameter(name).grad)

    expected = nn.utils.clip_grad_norm_(stock.parameters(), 0.1)
    torch.testing.assert_close(te.distributed.clip_grad_norm_(ours, 0.1), expected)
    torch.testing.assert_close(ours[2].weight.grad, own(stock[2].weight.grad))


def _microbatches_accumulate_into_main_grad_under_autocast():
    plain = te.LayerNormMLP(16, 32, recipe=CURRENT, **split())
    fused = te.LayerNormMLP(16, 32, recipe=CURRENT, fuse_wgrad_accumulation=True, **split())
    fused.load_state_dict(plain.state_dict())
    for weight in (fused.fc1_weight, fused.fc2_weight):
        weight.main_grad = torch.full_like(weight, torch.nan)
    for index, input in enumerate(own(torch.randn(2, 10, 16), 1)):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = plain(input), fused(input, is_first_microbatch=index == 0)
        (outputs[0] + outputs[1]).float().square().sum().backward()
    torch.testing.assert_close(fused.fc1_weight.main_grad, plain.fc1_weight.grad)
    norms = [te.distributed.clip_grad_norm_(model, 0.01) for model in (fused, plain)]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(fused.fc2_weight.main_grad, plain.fc2_weight.grad)


def _compiled_layers_give_the_same_results():
    context = {"cp_group": dist.group.WORLD, "cp_comm_type": "a2a"}
    for options in (split(), split(False), context):
        layer = te.TransformerLayer(16, 32, 2, recipe=CURRENT, **NO_DROPOUT, **options)
        input, grad = torch.randn(2, 6, 2, 16)
        expected = results(layer, input, grad)
        layer.compile(fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(results(layer, input, grad), expected)


def _dropout_differs_between_ranks_only_where_their_data_does():
    context = {"cp_group": dist.group.WORLD, "cp_comm_type": "a2a"}
    input, heads = torch.randn(8, 8, 16), torch.ones(8, 1, 2, 8).cumsum(0)
    for options, same_tokens in ((split(False), True), (split(), False), (context, False)):
        layer = te.TransformerLayer(
            16, 32, 2, hidden_dropout=0.5, attention_dropout=0.5, drop_path_rate=0.5, **options
        )
        dropped = layer(input) == input
        assert torch.equal(*gathered(dropped)) == same_tokens
        assert torch.equal(*gathered(dropped.all(0).all(-1))), "a sample is dropped on all ranks"
        assert 0.3 < dropped.float().mean() < 0.85  # each of two branches is dropped 3 times in 4
        assert not torch.equal(dropped, layer(input) == input)
        assert torch.equal(*gathered(torch.get_rng_state()))

        given = heads if options is context else heads[:, :, :1]
        output = layer.self_attention.core_attention(given, given, given)
        assert not torch.equal(*(output.chunk(2, -1) if options is context else gathered(output)))


class CardsOnlyTracker:
    """As Megatron's is on a CPU."""

    fork = contextlib.nullcontext


def _a_tracker_parts_the_ranks_and_survives_recomputation():
    tracker = te.distributed.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 100 + dist.get_rank())
    for each in (CardsOnlyTracker(), tracker):
        options = {"get_rng_state_tracker": lambda each=each: each}
        layer = te.TransformerLayer(16, 32, 2, attention_dropout=0.5, **split(False), **options)
        assert not torch.equal(*gathered(layer.layernorm_mlp.fc1_weight))

    def noisy(input):
        with tracker.fork():
            input = input * torch.rand_like(input)
        return layer(input)

    input, grad = torch.randn(2, 6, 2, 16)
    for function, checkpoint in [
        (layer, partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)),
        (noisy, partial(te.checkpoint, tp_group=dist.group.WORLD, **options)),
    ]:
        runs, streams = [], tracker.get_states()
        for call in (function, partial(checkpoint, function)):
            torch.manual_seed(3)
            tracker.set_states(streams)
            leaf = input.clone().requires_grad_()
            call(leaf).backward(grad)
            runs.append((leaf.grad, tracker.get_states()))
        torch.testing.assert_close(*runs)


def _a_sharded_scaler_skips_on_all_ranks():
    layer = te.LayerNormMLP(8, 8, recipe=DELAYED, **split(False))
    scaler, optimizer = ShardedGradScaler("cpu", 4.0), torch.optim.SGD(layer.parameters(), lr=1)
    scaler.scale(layer(torch.randn(4, 8)).sum()).backward()
    layer.fc1_weight.grad[0, 0] = [0, torch.inf][dist.get_rank()]
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert not layer.layer_norm_bias.any()


def _a_tracked_optimizer_has_whole_state_before_its_first_step():
    with torch.device("meta"):
        layer = te.Linear(4, 6, bias=False, tp_group=dist.group.WORLD, parallel_mode="column")
    assert layer.to_empty(device="cpu").weight.tensor_model_parallel
    optimizer = torch.optim.Adagrad(layer.parameters(), initial_accumulator_value=dist.get_rank())
    te.distributed.track_optimizer(optimizer)
    sums = optimizer.state_dict()["state"][0]["sum"].full_tensor()
    assert sums[:, 0].tolist() == [0, 0, 0, 1, 1, 1]


def _copies_and_pickles_stay_parallel():
    layer = te.TransformerLayer(16, 32, 2, **NO_DROPOUT, **split())
    input = own(torch.randn(6, 2, 16))
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(input), layer(input))
        assert other.layernorm_mlp.fc2_weight.partition_dim == 1

    state, file = layer.state_dict(), io.BytesIO()
    with pytest.warns(RuntimeWarning, match="only this rank's part"):
        torch.save({name: value.double().clone() for name, value in state.items()}, file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    assert type(saved["layernorm_mlp.fc2_weight"]) is torch.Tensor
    other = te.TransformerLayer(16, 32, 2, **NO_DROPOUT, **split())
    other.load_state_dict(saved)
    assert torch.equal(other(input), layer(input))
    files = [file.getvalue()]
    dist.broadcast_object_list(files)
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="part of rank 0 of 2, but this layer is rank 1"):
            other.load_state_dict(torch.load(io.BytesIO(files[0]), weights_only=True))
    with pytest.raises(NotImplementedError, match=r"sum.*to_local\(\)"):
        state["layernorm_mlp.fc2_weight"].sum()


def _context_indices_follow_transformer_engines_order():
    indices = te.distributed.context_indices
    expected = [[0, 1, 6, 7], [2, 3, 4, 5]][dist.get_rank()]
    assert indices(8, dist.group.WORLD).tolist() == expected
    expected = [[0, 3, 4, 5, 10, 11, 12, 15], [1, 2, 6, 7, 8, 9, 13, 14]][dist.get_rank()]
    assert indices(16, dist.group.WORLD, torch.tensor([0, 4, 4, 12])).tolist() == expected


def _what_cannot_work_is_refused():
    import peft

    world = dist.group.WORLD
    row = te.Linear(8, 8, tp_group=world, parallel_mode="row", sequence_parallel=True)
    shared = te.MultiheadAttention(16, 2, cp_group=world, cp_comm_type="a2a")
    packed = te.MultiheadAttention(16, 2, qkv_format="thd", cp_group=world, cp_comm_type="a2a")
    ungrouped = te.Linear(8, 8, tp_size=2, parallel_mode="column")
    sharded = fully_shard(copy.deepcopy(row), mesh=init_device_mesh("cpu", (2,)))
    cache = te.InferenceParams(2, 8)
    lora = peft.LoraConfig(target_modules=["0"])
    for call, message in [
        (lambda: ungrouped(torch.ones(2, 8)), "tp_size=2 needs its group"),
        (lambda: te.Linear(8, 8, tp_group=world, tp_size=4), "tp_size=4, but tp_group has 2"),
        (lambda: te.Linear(8, 8).set_tensor_parallel_group(world), "built with tp_size=1"),
        (lambda: te.Linear(8, 7, tp_size=2, parallel_mode="column"), r"out_features \(7\)"),
        (lambda: te.LayerNormMLP(8, 8, tp_group=world), "needs set_parallel_mode=True"),
        (lambda: te.MultiheadAttention(8, 2, num_gqa_groups=1, **split()), r"groups \(1\)"),
        (lambda: row(torch.ones(3, 2, 4)), r"first axis of shape \[3, 2, 4\]"),
        (lambda: te.freeze(row), "tp_size=2, and cannot be frozen"),
        (lambda: te.export(row, os.devnull), "over 2 ranks, and export needs whole layers"),
        (lambda: te.compare(row, row, torch.ones(2, 4)), "compare needs whole layers"),
        (lambda: nn.parallel.DistributedDataParallel(row), r"\[0, 1\] share .* DDP's group"),
        (lambda: torch.optim.SGD(sharded.parameters()).step(), "tp_group and FSDP's mesh"),
        (
            lambda: FullyShardedDataParallel(copy.deepcopy(row), device_id=torch.device("cpu")),
            "FSDP1",
        ),
        (
            lambda: te.DotProductAttention(
                4, 8, tp_group=world, cp_group=world, cp_comm_type="a2a"
            ),
            "tp_group and cp_group",
        ),
        (lambda: peft.get_peft_model(nn.Sequential(row), lora), "PEFT's adapters"),
        (lambda: te.TransformerLayer(16, 8, 2, cp_group=world), "'p2p' is not implemented"),
        (lambda: te.DotProductAttention(3, 8, cp_group=world, cp_comm_type="a2a"), r"\(3\)"),
        (lambda: shared(torch.ones(3, 1, 16)), "multiple of 4 tokens, not 6"),
        (lambda: shared(torch.ones(2, 1, 16), inference_params=cache), "inference_params"),
        (lambda: packed(torch.ones(4, 16), cu_seqlens_q=torch.tensor([0, 2, 8])), "multiples of 4"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()

    layer, input = te.TransformerLayer(16, 32, 2), torch.randn(4, 1, 16)
    with (
        context_parallel(init_device_mesh("cpu", (2,)), buffers=[input], buffer_seq_dims=[0]),
        pytest.raises(NotImplementedError, match="torch's context_parallel"),
    ):
        layer(input)
    assert torch.compile(layer, fullgraph=True, backend="eager")(input).isfinite().all()


CHECKS = [
    _the_gather_sends_half_the_bytes_of_bf16,
    _gathered_bytes_are_those_of_one_cast,
    _only_own_tokens_are_saved_for_backward,
    _one_seed_gives_one_model_on_any_number_of_ranks,
    _a_returned_bias_and_an_unsplit_layer_get_whole_gradients,
    _microbatches_accumulate_into_main_grad_under_autocast,
    _compiled_layers_give_the_same_results,
    _dropout_differs_between_ranks_only_where_their_data_does,
    _a_tracker_parts_the_ranks_and_survives_recomputation,
    _a_sharded_scaler_skips_on_all_ranks,
    _a_tracked_optimizer_has_whole_state_before_its_first_step,
    _copies_and_pickles_stay_parallel,
    _context_indices_follow_transformer_engines_order,
    _what_cannot_work_is_refused,
]


def _all_checks(rank):
    for check in CHECKS:
        check()
    return len(CHECKS)


def test_features_on_two_ranks():
    """One launch, since starting ranks costs more than the checks. A failure's trace names it."""
    assert run_ranks(2, _all_checks) == [len(CHECKS)] * 2


def test_on_one_rank_the_options_change_nothing():
    options = {"set_parallel_mode": True, "sequence_parallel": True, "tp_size": 1, "tp_group": None}
    input, grad = torch.randn(2, 5, 2, 16)
    runs = []
    for given in ({}, options):
        torch.manual_seed(0)
        layer = te.TransformerLayer(16, 32, 2, output_layernorm=True, recipe=CURRENT, **given)
        layer.set_tensor_parallel_group(None)
        layer.set_context_parallel_group(None, None, None)
        runs.append([*results(layer, input, grad), *layer.state_dict().values()])
    assert all(map(torch.equal, *runs))
    assert {type(value) for value in layer.state_dict().values()} == {torch.Tensor}
