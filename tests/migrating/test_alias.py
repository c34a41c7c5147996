"""`alias_transformer_engine`, through Accelerate's and Lightning's own switches.

An alias lasts as long as its process, so each test runs in new ones.
"""

import copy
import importlib.metadata
import importlib.util
import io
import os
import sys
from pathlib import Path

import models
import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from torch import nn

import transformer_fp8 as ours

FIXTURE = Path(__file__).resolve().parents[1] / "data/aliased-layer-v1.pt"
STEPS, RATE = 2, 0.05


def alias():
    ours.alias_transformer_engine()
    import transformer_engine.pytorch as te

    return te


def look_around(rank, folder):
    assert importlib.util.find_spec("transformer_engine") is None
    (folder / "transformer_engine.py").write_text("")
    sys.path.append(str(folder))
    with pytest.raises(RuntimeError, match=r"is installed.*transformer_engine\.py"):
        ours.alias_transformer_engine()
    sys.path.pop()

    te = alias()
    assert alias() is te
    from transformer_engine.common.recipe import DelayedScaling
    from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding

    assert (DelayedScaling, RotaryPositionEmbedding) == (
        ours.DelayedScaling,
        te.RotaryPositionEmbedding,
    )
    assert importlib.metadata.version("transformer-engine").startswith("2.")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("transformer_engine.jax")

    layer = te.TransformerLayer(16, 32, 2, layer_type="decoder", output_layernorm=True)
    file = io.BytesIO()
    torch.save(layer, file)
    assert b"transformer_engine" not in file.getvalue()
    for each in (layer, copy.deepcopy(layer)):
        assert {part.__module__ for part in each.modules()} == {"transformer_engine.pytorch"}
    assert ours.Linear.__module__ == "transformer_fp8.pytorch"

    class Model(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.layer = layer
            self.post_init()

    Model()
    split = layer.inter_attention.key_value
    assert torch.equal(split.weight, torch.cat([split.key_weight, split.value_weight]))
    with torch.no_grad(), pytest.raises(RuntimeError, match="nference tensor"):
        split.weight.data.zero_()
    with pytest.raises(AttributeError):
        split.weight.data = torch.zeros(32, 16)

    # What a user assigns is not taken for a framework's copy.
    model, loaded = nn.Sequential(ours.LayerNorm(16)), te.LayerNorm(16)
    loaded.load_state_dict(model[0].state_dict())
    for mine in (te.LayerNorm(16), loaded, te.LayerNorm(16, eps=0.1).bfloat16().float()):
        model[0] = mine
        assert model[0] is mine

    in_fp8, input = te.Linear(16, 16, recipe=ours.Float8CurrentScaling()), torch.randn(2, 16)
    assert torch.equal(torch.compile(in_fp8, backend="eager", fullgraph=True)(input), in_fp8(input))
    return True


def test_it_answers_imports_and_metadata_only_when_asked(tmp_path):
    assert run_ranks(1, look_around, tmp_path) == [True]


def test_a_pickle_of_its_layers_loads_with_no_alias():
    layer = torch.load(FIXTURE, weights_only=False)
    assert "transformer_engine" not in sys.modules
    assert isinstance(layer, ours.Linear)
    assert layer(torch.ones(1, 2)).tolist() == [[2.5]]


class Blocks(nn.Module):
    """Layers that a pass would rebuild without their options."""

    def __init__(self, te):
        super().__init__()
        self.embedding = nn.Embedding(models.VOCABULARY, 32)
        self.norm = te.LayerNorm(32, zero_centered_gamma=True)
        self.block = te.TransformerLayer(
            32, 64, 2, None, 1e-5, 0, 0, output_layernorm=True, zero_centered_gamma=True
        )
        self.plain_norm = nn.LayerNorm(32, bias=False)
        self.frozen = nn.Linear(32, 32).requires_grad_(False)
        self.head = nn.Linear(32, models.VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.2)

    def forward(self, input_ids, labels):
        hidden = self.block(self.norm(self.embedding(input_ids.t())))
        logits = self.head(self.frozen(self.plain_norm(hidden)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


def subjects(te):
    """Each model, and a twin to train without FP8."""
    for build in (models.tiny, lambda: Blocks(ours), lambda: Blocks(te)):
        torch.manual_seed(0)
        model = build()
        yield model, copy.deepcopy(model)


def batch(step, rank):
    ids = models.tokens(10 * step + rank, (4, 16))
    return {"input_ids": ids, "labels": ids}


def assert_moved_like(model, twin):
    """Every weight moves as it does without FP8, to within the gradients' rounding."""
    start = copy.deepcopy(twin.state_dict())
    optimizer, size = torch.optim.SGD(twin.parameters(), RATE), dist.get_world_size()
    for step in range(STEPS):
        (sum(twin(**batch(step, rank))["loss"] for rank in range(size)) / size).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.state_dict().keys() == start.keys()
    for name, expected in twin.state_dict().items():
        moved, wanted = model.state_dict()[name] - start[name], expected - start[name]
        # Attention's output does not depend on the keys' bias, whose gradient is all noise.
        if "key_bias" not in name:
            assert (moved - wanted).norm() <= 0.25 * wanted.norm(), name
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    assert layers
    return {
        (each.fp8_meta["recipe"].amax_history_len, each.fp8_meta["recipe"].margin)
        for each in layers
    }


def as_launched(rank):
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    return alias()


def with_accelerate(rank, folder):
    te = as_launched(rank)
    from accelerate import Accelerator
    from accelerate.utils import TERecipeKwargs

    handler = TERecipeKwargs(amax_history_len=3, margin=1, fp8_format="E4M3")
    accelerator = Accelerator(mixed_precision="fp8", cpu=True, kwargs_handlers=[handler])
    settings = set()
    for model, twin in subjects(te):
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE))
        for step in range(STEPS):
            accelerator.backward(prepared(**batch(step, rank))["loss"])
            optimizer.step()
            optimizer.zero_grad()
        settings |= assert_moved_like(model, twin)

    accelerator.free_memory()
    model = models.tiny()
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE))
    accelerator.register_for_checkpointing(ours.ScalingState(model))

    def train():
        for step in range(STEPS):
            accelerator.backward(loss := prepared(**batch(step, rank))["loss"])
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    train()
    accelerator.save_state(folder)
    expected = train()
    accelerator.load_state(folder)
    assert train() == expected
    return sorted(settings)


def with_lightning(rank, folder):
    te = as_launched(rank)
    import lightning
    from lightning.pytorch.plugins import TransformerEnginePrecision

    class Lit(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, given):
            return self.model(**given)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    loader = torch.utils.data.DataLoader([batch(step, rank) for step in range(STEPS)], None)

    def fit(model, checkpoint=None, epochs=1, **precision):
        size = dist.get_world_size()
        quiet = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_checkpointing": False,
            "use_distributed_sampler": False,
        }
        place = {"accelerator": "cpu", "devices": size, "strategy": "ddp" if size > 1 else "auto"}
        trainer = lightning.Trainer(
            max_epochs=epochs, default_root_dir=folder, **quiet, **place, **precision
        )
        trainer.fit(Lit(model), loader, ckpt_path=checkpoint)
        return trainer

    settings = set()
    for model, twin in subjects(te):
        recipe = {"amax_history_len": 3, "margin": 1, "fp8_format": "E4M3"}
        # It leaves alone a model that already has Transformer Engine's layers.
        if isinstance(model, Blocks):
            model.frozen, model.head = (
                ours.convert(nn.Sequential(m))[0] for m in (model.frozen, model.head)
            )
        fit(model, plugins=TransformerEnginePrecision(weights_dtype=torch.float32, recipe=recipe))
        settings |= assert_moved_like(model, twin)

    model = models.tiny()
    fit(model, precision="transformer-engine")
    assert model.model.layers[0].mlp.up_proj.fp8_meta["scaling_fwd"].amax_history.any()

    switch = {"precision": "transformer-engine"}
    whole, first, resumed = (ours.convert(models.tiny()) for _ in range(3))
    fit(whole, epochs=2, **switch)
    fit(first, **switch).save_checkpoint(folder / "half.ckpt")
    fit(resumed, folder / "half.ckpt", epochs=2, **switch)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    plugin = TransformerEnginePrecision(weights_dtype=torch.bfloat16, replace_layers=True)
    with plugin.module_init_context():
        built = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    assert [type(layer) for layer in built] == [te.Linear, te.LayerNorm]
    return sorted(settings)


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate_trains_with_its_own_recipe(ranks, tmp_path):
    assert run_ranks(ranks, with_accelerate, tmp_path) == [[(3, 1)]] * ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning_trains_with_its_own_recipe(ranks, tmp_path):
    assert run_ranks(ranks, with_lightning, tmp_path) == [[(3, 1)]] * ranks


def convert_and_merge(rank):
    as_launched(rank)
    import peft
    from accelerate import Accelerator
    from accelerate.utils import convert_model
    from lightning.fabric.plugins import TransformerEnginePrecision

    Accelerator(cpu=True)  # its pass reads this state
    passes = [convert_model, TransformerEnginePrecision(weights_dtype=torch.float32).convert_module]
    for run_pass in map(torch.no_grad(), passes):
        unloaded = ours.LayerNorm(16, zero_centered_gamma=True)
        nn.init.constant_(unloaded.weight, torch.nan)
        hooked = nn.Linear(16, 16)
        hooked.register_forward_hook(lambda *_: None)
        model = nn.Sequential(
            ours.freeze(nn.Sequential(nn.Linear(16, 16))),
            ours.convert(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), skip=["1"]),
            nn.MultiheadAttention(16, 2),  # it never calls its out_proj
            unloaded,
            hooked,
        )
        before = list(model.modules())
        run_pass(model)
        assert list(model.modules()) == before
        assert isinstance(hooked, ours.Linear)
        with torch.device("meta"):
            model = nn.Sequential(ours.Linear(16, 16, return_bias=True))
            run_pass(model)
        assert model[0].return_bias

        for prepare in (lambda model: model, ours.convert):
            config = peft.LoraConfig(r=16, target_modules=["q_proj"], init_lora_weights=False)
            model = peft.get_peft_model(prepare(models.tiny()), config)
            run_pass(model)
            layer = model.base_model.model.model.layers[0].self_attn.q_proj
            assert isinstance(layer.base_layer, ours.Linear)
            assert not layer.base_layer.weight.requires_grad
            expected = layer.base_layer.weight + layer.get_delta_weight("default")
            merged = model.merge_and_unload().model.layers[0].self_attn.q_proj
            assert torch.equal(merged.weight, expected)

    return True


def test_the_passes_keep_frozen_layers_and_adapters_that_merge():
    assert run_ranks(1, convert_and_merge) == [True]
