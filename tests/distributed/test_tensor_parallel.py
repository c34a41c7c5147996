"""Converted models under DTensor's plans and transformers', against the same on one rank."""

import copy
import functools
import itertools
import os
from unittest import mock

import families
import models
import plans
import pytest
import seeds
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from families import EXACT
from models import CURRENT, DELAYED, FINE
from oracle import relative_error
from plans import full
from ranks import run_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor import Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import transformer_fp8 as te

# Of two blocks: attention and MLP are fused, o_proj is alone, and so is the model's last norm.
FUSED, FUSED_BUT_FOR_NORMS = (4, 2, 1), (4, 2, 5)


def assert_error_fits(recipe, errors):
    """With no cast the wiring alone is judged."""
    assert max(errors) < 1e-5 if recipe is EXACT else 0.01 < max(errors) < 0.15


def errors_of_lone_layers(mesh, recipe, sequence, convert_first):
    seeds.restart()
    stock = nn.Sequential(
        nn.Linear(24, 24), nn.LayerNorm(24), nn.Linear(24, 50), nn.GELU(), nn.Linear(50, 24)
    )
    model = te.convert(copy.deepcopy(stock), recipe) if convert_first else copy.deepcopy(stock)
    plan = {"2": ColwiseParallel(), "4": RowwiseParallel()}
    if sequence:
        plan = {
            "0": SequenceParallel(),
            "1": SequenceParallel(),
            "2": ColwiseParallel(input_layouts=Shard(1)),
            "4": RowwiseParallel(output_layouts=Shard(1)),
        }
    parallelize_module(model, mesh["tp"], plan)
    if mesh["dp"].size() > 1:
        fsdp.fully_shard(model, mesh=mesh["dp"])
    if not convert_first:
        te.convert(model, recipe)

    def mine(tensor):
        return tensor.chunk(2, 1)[mesh["tp"].get_local_rank()] if sequence else tensor

    input, grad = torch.randn(2, 3, 8, 24)
    local = mine(input).clone().requires_grad_()
    output, expected = model(local), stock(input.requires_grad_())
    output.backward(mine(grad))
    expected.backward(grad)
    torch.optim.SGD(model.parameters(), lr=0, foreach=False).step()
    pairs = [(output, mine(expected)), (local.grad, mine(input.grad))]
    pairs += [
        (full(a.grad), b.grad) for a, b in zip(model.parameters(), stock.parameters(), strict=True)
    ]
    return [relative_error(*pair) for pair in pairs]


def lone_layers(mesh):
    for recipe, *options in itertools.product((EXACT, CURRENT, DELAYED), *[(False, True)] * 2):
        assert_error_fits(recipe, errors_of_lone_layers(mesh, recipe, *options))


@functools.cache
def on_one_rank(recipe=None):
    return plans.trained(te.convert(plans.llama(), recipe) if recipe else plans.llama())


def blocks_stay_fused_whether_convert_comes_first_or_last(mesh):
    by_projection = functools.partial(plans.sequence, prepared=False)
    for before, after, operators in [
        (plans.tensor, plans.tensor, FUSED),
        (plans.sequence, by_projection, FUSED_BUT_FOR_NORMS),
        (plans.loaded, plans.distributed, FUSED),
    ]:
        for model in (
            te.convert(before(plans.llama(), mesh["tp"]), EXACT),
            after(te.convert(plans.llama(), EXACT), mesh["tp"]),
        ):
            assert plans.calls(model).operators == operators
            reasons = {line.partition("because ")[2] for line in plans.unfused(model)}
            apart = "sequence parallelism gathers the tokens between them."
            assert reasons == (set() if operators == FUSED else {apart})
            plans.assert_same(plans.trained(model), on_one_rank())


def a_branch_reduces_once_in_each_direction(mesh):
    stock = plans.tensor(plans.llama(), mesh["tp"])
    embedding = 1
    assert plans.calls(stock).collectives == 2 * (2 + 5) + embedding
    assert plans.calls(te.convert(stock)).collectives == 2 * (2 + 2) + embedding


def with_fp8_off_or_reverted_it_is_stock(mesh):
    expected = plans.trained(plans.loaded(plans.llama()))
    plans.assert_same(expected, on_one_rank())
    with te.fp8_autocast(enabled=False):
        off = plans.trained(te.convert(plans.loaded(plans.llama())))
    reverted = plans.trained(te.revert(te.convert(plans.loaded(plans.llama()))))
    for found in (off, reverted):
        assert all(torch.equal(found[key], expected[key]) for key in expected)


def every_recipe_errs_as_on_one_rank(mesh):
    turns = itertools.cycle([plans.loaded, plans.sequence, plans.tensor])
    for recipe, plan in zip((CURRENT, DELAYED, *FINE), turns, strict=False):
        model = te.convert(plan(plans.llama(), mesh["tp"]), recipe)
        plans.assert_errs_like(plans.trained(model), on_one_rank(recipe), on_one_rank())


def other_families_and_plans(mesh):
    packed = {
        "model.layers.*.mlp.gate_up_proj": "packed_colwise",
        "model.layers.*.mlp.down_proj": "rowwise",
    }
    for stock, changes in [
        (families.build("qwen3", intermediate_size=51), {}),  # QK norms, and uneven shards
        (families.build("olmo2"), {}),  # gathers q, k and v
        (families.build("phi3"), packed),
    ]:
        model = te.convert(plans.loaded(stock, tp_plan=stock.tp_plan | changes), EXACT)
        assert plans.calls(model).operators[:2] == FUSED[:2]
        plans.assert_same(plans.trained(model, 1), plans.trained(stock, 1))


def what_cannot_be_fused_says_so(mesh):
    stock = families.build("phi3")
    model, reason = te.convert(plans.loaded(stock), EXACT), "redistributes the output of gate_up"
    assert reason in te.summary(model)
    with pytest.warns(RuntimeWarning, match=reason):
        plans.assert_same(plans.trained(model, 1), plans.trained(stock, 1))

    for name in ("self_attn.k_proj", "post_attention_layernorm"):
        model, seen = te.convert(plans.tensor(plans.llama(), mesh["tp"]), EXACT), []
        watched = model.model.layers[1].get_submodule(name)
        watched.register_forward_hook(lambda *_, seen=seen: seen.append(True))
        reason = f"{name.rpartition('.')[2]} has hooks"
        assert reason in te.summary(model)
        with pytest.warns(RuntimeWarning, match=f"{reason}.*needs the same hooks"):
            plans.assert_same(plans.trained(model), on_one_rank())
        assert len(seen) == 3


def layers_with_a_parallel_mode_keep_their_collectives(mesh):
    stock, mlp = (plans.llama().model.layers[0].mlp for _ in range(2))
    for name, mode in {"gate_proj": "column", "up_proj": "column", "down_proj": "row"}.items():
        whole = getattr(stock, name)
        sizes = whole.in_features, whole.out_features
        layer = te.Linear(*sizes, parallel_mode=mode, tp_group=mesh["tp"].get_group())
        layer.load_state_dict(whole.state_dict())
        setattr(mlp, name, layer)
    input = torch.randn(5, 32)
    assert relative_error(te.convert(mlp, EXACT)(input), stock(input)) < 1e-5
    assert "gate_proj has tp_size=2" in te.summary(mlp)


def adapters_stay_fused(mesh):
    import peft

    def adapted(model):
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, stock = adapted(te.convert(plans.loaded(plans.llama()), EXACT)), adapted(plans.llama())
    stock.load_state_dict({name: full(value) for name, value in model.state_dict().items()})
    assert plans.calls(model).operators == (6, 0, 1)
    plans.assert_same(plans.trained(model), plans.trained(stock))


def frozen_weights_stay_fused(mesh):
    frozen = [te.freeze(plans.llama()) for _ in range(3)]
    model, widened = plans.tensor(frozen[0], mesh["tp"]), te.revert(frozen[1])
    for wide, narrow in zip(widened.parameters(), frozen[2].parameters(), strict=True):
        wide.requires_grad_(narrow.requires_grad)
    assert plans.calls(model).operators == FUSED
    plans.assert_errs_like(*map(plans.trained, (model, frozen[2], widened)))


def recomputation_gives_the_same_bits(mesh):
    for plan, reentrant in [(plans.tensor, True), (plans.sequence, False)]:
        plain, model = (te.convert(plan(plans.llama(), mesh["tp"]), DELAYED) for _ in range(2))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        expected, found = plans.trained(plain, 2), plans.trained(model, 2)
        assert all(torch.equal(found[key], expected[key]) for key in expected)
        assert plans.calls(model).operators[0] == 2 * FUSED[0]


def compiled_blocks_stay_fused_and_share_a_graph(mesh):
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    for plan in (functools.partial(plans.tensor, embedding=False), plans.loaded):
        graphs.clear()
        model = te.convert(plan(plans.llama(), mesh["tp"]), EXACT)
        for block in model.model.layers:
            block.compile(backend=backend, fullgraph=True)
        plans.assert_same(plans.trained(model), on_one_rank())
        assert [graph.count("transformer_fp8.layer.default") for graph in graphs] == [2]


def generation(mesh):
    model = te.convert(plans.loaded(plans.llama()), EXACT)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (
        torch.stack(each.eval().generate(models.tokens(), **options).logits)
        for each in (model, plans.llama())
    )
    assert relative_error(found, expected) < 1e-5


def torchs_context_parallel_reaches_the_attention(mesh):
    """It replaces the function that the model calls, but has no handler for a CPU's kernel."""
    model, tokens = te.convert(plans.llama(), EXACT), models.tokens()
    own = torch.arange(12).chunk(2)[dist.get_rank()]
    with (
        context_parallel(mesh["tp"], buffers=[tokens.clone()], buffer_seq_dims=[1]),
        pytest.raises(NotImplementedError, match="sharding strategy"),
    ):
        model(tokens[:, own], position_ids=own[None], use_cache=False)

    def handler(query, key, value, stock=F.scaled_dot_product_attention, **options):
        whole = [torch.cat(all_gather(part.contiguous()), 2) for part in (query, key, value)]
        return stock(*whole, **options)[:, :, own]

    with mock.patch.object(F, "scaled_dot_product_attention", handler):
        found = model(tokens[:, own], position_ids=own[None], use_cache=False).logits
    assert relative_error(found, plans.llama()(tokens).logits[:, own]) < 1e-5


def trainer(mesh, folder):
    import accelerate

    ranks = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in ranks.items()}, MASTER_ADDR="127.0.0.1")
    dataset = [{"input_ids": row, "labels": row} for row in models.tokens(shape=(6, 12))]
    options = {"per_device_train_batch_size": 2, "max_steps": 3, "learning_rate": 0.02}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    start, moves = plans.llama().state_dict(), []
    for model in (plans.loaded(plans.llama()), te.convert(plans.loaded(plans.llama()), EXACT)):
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, optim="sgd", **options, **quiet
        )
        # Accelerate takes tensor parallelism only on accelerators.
        with mock.patch.object(accelerate.Accelerator, "multi_device", True):
            run = transformers.Trainer(model, arguments, train_dataset=dataset)
            calls = families.operators(run.train)
        moves.append({f"{k}.move": full(v) - start[k] for k, v in model.state_dict().items()})
    assert calls["layer"] == 3 * FUSED[0]
    plans.assert_same(moves[1], moves[0])


def blocks_stay_fused_under_fsdp2(mesh):
    def trained(plan, recipe, **options):
        model = plan(te.convert(plans.llama(), recipe, **options), mesh["tp"])
        models.spread(model, "fsdp2", mesh=mesh["dp"])
        assert bool(plans.unfused(model)) == (plan is plans.sequence)
        assert plans.calls(model).operators[:2] == FUSED[:2]
        return plans.trained(model)

    for plan in (plans.tensor, plans.sequence):
        plans.assert_same(trained(plan, EXACT), on_one_rank())
    plain, gathered = (trained(plans.tensor, CURRENT, fp8_all_gather=x) for x in (False, True))
    plans.assert_errs_like(plain, on_one_rank(CURRENT), on_one_rank())
    assert all(torch.equal(gathered[key], plain[key]) for key in plain)


def _all_checks(rank, checks):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    for check in checks:
        check(mesh)
    return len(checks)


def test_plans_on_two_ranks():
    """Few launches, since starting ranks costs more than the checks. A failure's trace names it."""
    checks = [
        lone_layers,
        blocks_stay_fused_whether_convert_comes_first_or_last,
        a_branch_reduces_once_in_each_direction,
        with_fp8_off_or_reverted_it_is_stock,
        what_cannot_be_fused_says_so,
        layers_with_a_parallel_mode_keep_their_collectives,
    ]
    assert run_ranks(2, _all_checks, checks) == [len(checks)] * 2


def test_plans_with_other_features():
    checks = [
        every_recipe_errs_as_on_one_rank,
        other_families_and_plans,
        frozen_weights_stay_fused,
        recomputation_gives_the_same_bits,
        generation,
        torchs_context_parallel_reaches_the_attention,
    ]
    assert run_ranks(2, _all_checks, checks) == [len(checks)] * 2


def test_plans_with_peft_compile_and_trainer(tmp_path):
    checks = [
        adapters_stay_fused,
        compiled_blocks_stay_fused_and_share_a_graph,
        functools.partial(trainer, folder=tmp_path),
    ]
    assert run_ranks(2, _all_checks, checks) == [len(checks)] * 2


def test_plans_with_fsdp2_on_four_ranks():
    assert run_ranks(4, _all_checks, [lone_layers, blocks_stay_fused_under_fsdp2]) == [2] * 4
