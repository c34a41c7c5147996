import models
import oracle
import pytest
import torch
import transformers

import transformer_fp8 as te
from transformer_fp8.hf import MonitorCallback


@pytest.mark.parametrize("recipe", [models.CURRENT, models.DELAYED, models.FINE[1]], ids=repr)
@pytest.mark.parametrize("how", ["plain", "fused", "checkpointed", "compiled"])
def test_it_samples_every_nth_step_and_changes_no_bit(recipe, how):
    results, logged = [], {}
    torch.compiler.reset()
    for watched in (False, True):
        model = te.convert(models.tiny(num_hidden_layers=1), recipe, fuse=how == "fused")
        if how == "checkpointed":
            model.gradient_checkpointing_enable()
        if how == "compiled":
            model.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        monitor = watched and te.Monitor(model, 3, lambda m, step: logged.update({step: m}))
        for step in range(5):
            models.train(model, optimizer, [step])
            assert not watched or monitor.step() == logged.get(step, {})
        results.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert torch.equal(*results)
    assert list(logged) == [0, 3]
    assert {type(value) for value in logged[3].values()} == {float}
    for operand in ("input", "weight", "grad_output"):
        assert logged[3][f"fp8/model.layers.0.mlp.down_proj/{operand}/amax"] > 0


def test_other_steps_run_the_same_operators_as_without_it():
    layer, input = te.Linear(16, 16, recipe=models.CURRENT), torch.randn(4, 16)

    def operators():
        with torch.profiler.profile() as profile:
            torch.autograd.grad(layer(input).sum(), layer.weight)
        return [event.name for event in profile.events()]

    plain = operators()
    with te.Monitor(layer, every=2) as monitor:
        assert "transformer_fp8::tally" in operators()
        monitor.step()
        assert operators() == plain
        monitor.step()
    assert operators() == plain


@pytest.mark.parametrize("guard", [False, True])
def test_the_figures_are_those_of_the_cast_that_ran(backend, guard, recwarn):
    layer = te.Linear(64, 16, recipe=te.DelayedScaling(guard=guard))
    layer(torch.ones(1, 64)).sum().backward()
    te.update_scales()
    input = torch.randn(50, 64) * 10 ** torch.linspace(-8, 1, 64)
    monitor = te.Monitor(layer)
    layer(input).sum().backward()
    metrics = monitor.step()

    scale = oracle.scale_for(oracle.amax(input) if guard else 1, oracle.E4M3)
    expected = {
        "amax": oracle.amax(input),
        "scale": scale,
        "clipped": (input.abs() * scale > 476).double().mean().item(),
        "underflowed": (oracle.through_fp8(input, oracle.E4M3, scale) == 0).double().mean().item(),
        "recast": float(guard),
    }
    assert {name: metrics[f"fp8/input/{name}"] for name in expected} == pytest.approx(expected)
    assert metrics["fp8/worst/clipped"] == metrics["fp8/input/clipped"]
    assert (
        any("'input' has" in str(w.message) and "clipped" in str(w.message) for w in recwarn)
        != guard
    )


def test_it_warns_once_when_a_layer_drifts():
    model = torch.nn.Sequential(te.LayerNormMLP(32, 32, recipe=models.CURRENT))
    monitor = te.Monitor(model, every=1)

    def step():
        model(torch.randn(8, 32)).sum().backward()
        return monitor.step()

    for _ in range(4):
        step()
    model[0].fc2_weight.data *= 100
    with pytest.warns(RuntimeWarning, match="step 4, '0/fc2/weight' has drifted"):
        step()
    assert step()


def test_the_trainer_logs_it_beside_the_loss(tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, logging_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    dataset = [{"input_ids": row, "labels": row} for row in models.tokens(0, (8, 12))]
    trainer = transformers.Trainer(te.convert(models.tiny()), arguments, train_dataset=dataset)
    trainer.add_callback(MonitorCallback(trainer, every=2))
    trainer.train()
    history = trainer.state.log_history
    assert [entry["step"] for entry in history if "fp8/worst/amax" in entry] == [1, 3]
    assert [entry["step"] for entry in history if "loss" in entry] == [1, 2, 3, 4]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"every.*not 0"):
        te.Monitor(te.Linear(2, 2), 0)
    with pytest.raises(ValueError, match="Linear has no FP8 layer"):
        te.Monitor(torch.nn.Linear(2, 2))
