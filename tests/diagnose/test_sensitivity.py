"""`sensitivity`, and the layers that it chooses."""

import copy
import itertools
import pickle

import hypothesis
import hypothesis.strategies as st
import mixtures
import models
import oracle
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_fp8 as te
from transformer_fp8._diagnose.ranking import LayerGroup


def ranked(model, seed=0):
    batch = models.tokens(seed, (4, 16))
    return te.sensitivity(model, input_ids=batch, labels=batch)


def by_name(ranking):
    return {group.names: group for group in ranking.groups}


class Classifier(nn.Module):
    """`shared` runs twice, and its output is then changed in place."""

    def __init__(self):
        super().__init__()
        self.first, self.shared, self.unused = nn.Linear(24, 16), nn.Linear(16, 16), nn.Linear(4, 4)

    def forward(self, input, labels):
        hidden = self.shared(self.first(input).tanh()).relu_()
        return F.cross_entropy(self.shared(hidden), labels)


def test_costs_are_the_squared_moves_of_each_tokens_loss(each_device):
    model, input, labels = Classifier(), torch.randn(40, 24), torch.arange(40) % 16
    found = by_name(te.sensitivity(model, input, labels))

    calls = []

    def call(layer, x):
        calls.append((layer, x, output := layer(x)))
        return output

    hidden = call(model.shared, call(model.first, input).tanh()).relu()
    loss = F.cross_entropy(call(model.shared, hidden), labels)
    costs = []
    for layer, x, output in calls:
        (grad,) = torch.autograd.grad(loss, output, retain_graph=True)
        rounded = (
            oracle.through_fp8(x, oracle.E4M3) @ oracle.through_fp8(layer.weight, oracle.E4M3).T
        )
        error = torch.as_tensor(rounded).cpu() - (x @ layer.weight.T).detach().cpu()
        costs.append(float((grad.cpu() * error).sum(1).square().sum()))
    assert set(found) == {("first",), ("shared",)}
    # Errors wait for their gradients in BF16.
    assert found["first",].cost == pytest.approx(costs[0] / sum(costs), rel=2**-8)
    assert found["first",].work == pytest.approx(24 / (24 + 2 * 16))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_layer_that_loses_most_comes_first_and_the_rest_stays_fused(family):
    model = models.tiny(family)
    blocks = "model.layers" if family == "llama" else "transformer.h"
    # A norm's gain that the next weights undo: exact arithmetic cannot tell, but small values
    # underflow beside large ones.
    block, gain = model.get_submodule(f"{blocks}.1"), torch.ones(32)
    gain[:2] = 2.0**20
    with torch.no_grad():
        if family == "llama":
            block.post_attention_layernorm.weight *= gain
            block.mlp.gate_proj.weight /= gain
            block.mlp.up_proj.weight /= gain
        else:
            block.ln_2.weight *= gain
            block.mlp.c_fc.weight /= gain[:, None]
    ranking = ranked(model)
    mlp = [
        f"{blocks}.1.mlp.{name}" for name, m in block.mlp.named_children() if hasattr(m, "weight")
    ]
    assert sorted(ranking.skip(1 / 3)) == sorted(mlp)
    assert ranking.removed(1 / 3) > 0.9
    assert f"{blocks}.1.mlp.{{" in str(ranking).splitlines()[2]
    for share in (0.1, 0.2, 0.45, 0.7):
        summary = te.summary(te.convert(model, skip=ranking.skip(share)))
        assert 1 - share <= summary.fp8_share < 1
        wide = [layer.name for layer in summary.layers if layer.note == "in skip"]
        for parent in {name.rpartition(".")[0] for name in wide if ".mlp." in name}:
            assert sum(name.startswith(parent) for name in wide) == len(mlp)
        counts = {sum(name.endswith(f".{x}_proj") for name in wide) for x in "qkv"}
        assert len(counts) == 1


@hypothesis.given(
    st.lists(st.tuples(st.floats(0.01, 1), st.integers(1, 9)), min_size=1, max_size=7),
    st.floats(0, 1),
)
def test_no_choice_within_the_share_removes_more(sizes, share):
    total = sum(work for _, work in sizes)
    groups = [LayerGroup((str(i),), cost, work / total) for i, (cost, work) in enumerate(sizes)]
    chosen = [sizes[int(name)] for name in te.Sensitivity(groups, True).skip(share)]
    subsets = (s for n in range(len(sizes) + 1) for s in itertools.combinations(sizes, n))
    best = max(sum(c for c, _ in s) for s in subsets if sum(w for _, w in s) <= share * total)
    assert sum(work for _, work in chosen) <= share * total * (1 + 1e-9)
    assert sum(cost for cost, _ in chosen) >= best - 1e-9


def test_it_ranks_alike_and_changes_nothing_whatever_was_done_to_the_model():
    expected = by_name(ranked(models.tiny()))
    model = te.convert(models.tiny(), models.DELAYED, skip="layers.0.mlp", fused_loss=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    untouched = copy.deepcopy(model)
    before = torch.get_rng_state()
    with torch.inference_mode():
        found = by_name(ranked(model))
    assert torch.equal(before, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())
    for names, group in expected.items():
        assert found[names][1:] == pytest.approx(group[1:], rel=1e-3)
    first, second = (
        models.train(m, torch.optim.SGD(m.parameters(), 1), range(2)) for m in (model, untouched)
    )
    assert first == second


def test_names_fit_the_model_before_and_after_peft():
    names = ranked(models.tiny()).skip(0.5)
    adapted = peft.get_peft_model(models.tiny(), peft.LoraConfig(target_modules="all-linear"))
    assert ranked(adapted).skip(0.5) == names
    layers = te.summary(te.convert(adapted, skip=names)).layers
    wide = {x.name for x in layers if not x.fp8 and x.name.endswith("base_layer")}
    assert wide == {f"base_model.model.{name}.base_layer" for name in names}


def test_a_routers_loss_is_not_taken_for_the_models():
    model, tokens = mixtures.tiny(output_router_logits=True), models.tokens()
    assert not te.sensitivity(model, tokens).of_loss
    assert te.sensitivity(model, {"input_ids": tokens, "labels": tokens}).of_loss


def test_layers_whose_gradient_is_hidden_are_not_passed_off_as_harmless():
    model = models.tiny()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.model.layers[0].gradient_checkpointing = False
    with pytest.raises(ValueError, match="reentrant"):
        ranked(model)
    tower = nn.Sequential(nn.Linear(8, 8))
    tower.forward = torch.no_grad()(tower.forward)
    with pytest.warns(RuntimeWarning, match=r"1 layers, from 0\.0 on, ran without gradients"):
        te.sensitivity(nn.Sequential(tower, nn.Linear(8, 8)), torch.randn(4, 8))


def test_a_name_covers_only_its_own_layer():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    model.add_module("[*]", nn.Linear(8, 8))
    ranking = te.sensitivity(model, torch.randn(16, 8))
    assert (len(ranking.groups), ranking.of_loss, "no loss" in str(ranking)) == (4, False, True)
    assert [te.summary(te.convert(model, skip=g.names)).fp8_share for g in ranking.groups] == [
        0.75
    ] * 4
    assert pickle.loads(pickle.dumps(ranking)) == ranking


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_experts_count_the_work_of_the_tokens_that_reach_them(family):
    model = mixtures.tiny(family)
    found, experts = by_name(ranked(model)), mixtures.experts_of(model)
    stack = next(name for name, module in model.named_modules() if module is experts)
    output = f"{stack.split('.mlp')[0].split('.feed')[0]}.self_attn.o_proj"
    share = model.config.num_experts_per_tok / model.config.num_local_experts
    weights = share * sum(parameter.numel() for parameter in experts.parameters())
    ratio = weights / model.get_submodule(output).weight.numel()
    assert found[stack,].work / found[output,].work == pytest.approx(ratio)
    assert found[stack,].cost > 0


def test_each_layer_is_judged_under_its_own_recipe_or_the_contexts():
    model = nn.Sequential(te.LayerNormMLP(32, 64), te.Linear(32, 32, bias=False), nn.Linear(32, 32))
    exact = te.Float8CurrentScaling(override_linear_precision=(True, False, False))
    input = torch.randn(5, 7, 32)
    te.convert(model, {".1": exact, "*": te.MXFP8BlockScaling()})
    assert by_name(te.sensitivity(model, input))["1",].cost < 1e-6
    with te.fp8_autocast(fp8_recipe=te.Float8CurrentScaling()):
        assert by_name(te.sensitivity(model, input))["1",].cost > 0.05


def test_what_cannot_be_ranked_is_named():
    with pytest.raises(TypeError, match="'gpt2'"):
        te.sensitivity("gpt2")
    with pytest.raises(ValueError, match="ReLU has no layer"):
        te.sensitivity(nn.ReLU(), torch.ones(1))
    with pytest.raises(ValueError, match="NaN or inf"):
        te.sensitivity(nn.Linear(2, 2), torch.full((1, 2), torch.nan))
    model = models.tiny()
    with pytest.raises(ValueError, match="the loss is nan"):
        te.sensitivity(model, models.tokens(), labels=torch.full((2, 12), -100))
    ranking = ranked(model)
    assert (ranking.skip(0), len(ranking.skip(1))) == ([], 14)
    for share, error in ((10, ValueError), (float("nan"), ValueError), ("10%", TypeError)):
        with pytest.raises(error, match=f"not {share!r}"):
            ranking.skip(share)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="reentrant"):
        ranked(model)
