"""The optimizer and the fused loss together, through Trainer, Accelerate and Lightning."""

import accelerate
import lightning
import models
import pytest
import torch
import transformers

import transformer_fp8 as te
from transformer_fp8.hf import ScalingCallback
from transformer_fp8.optim import AdamW

BF16 = torch.bfloat16


def converted(seed=0, dtype=BF16, fused_loss=True):
    return te.convert(models.tiny(seed=seed).to(dtype), models.DELAYED, fused_loss=fused_loss)


def trainer(model, folder, optimizer=None, **options):
    rows = [{"input_ids": row, "labels": row} for row in models.tokens(0, (16, 12))]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": 3}
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=6,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        **quiet | options,
    )
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        callbacks=[ScalingCallback()],
        optimizer_cls_and_kwargs=None if optimizer is None else (AdamW, {"lr": 1e-2, **optimizer}),
    )


def test_trainer_moves_every_weight_as_the_stock_run_does(tmp_path):
    start = models.tiny().to(BF16)
    ours, stock = converted(), models.tiny().to(BF16).float()
    losses = []
    for model, optimizer in ((ours, {}), (stock, None)):
        run = trainer(model, tmp_path, optimizer, gradient_accumulation_steps=2, save_strategy="no")
        losses.append((run.train().training_loss, run.evaluate()["eval_loss"]))
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    for (name, old), mine, theirs in zip(
        start.named_parameters(), ours.parameters(), stock.parameters(), strict=True
    ):
        moves = [(new.float() - old.float()).flatten() for new in (mine, theirs)]
        assert torch.cosine_similarity(*moves, dim=0) > 0.8, name
        assert 0.8 < moves[0].norm() / moves[1].norm() < 1.25, name


@pytest.mark.parametrize("early", [False, True])
def test_trainer_resumes_bit_for_bit(tmp_path, early):
    straight, resumed = converted(0), converted(1)
    trainer(straight, tmp_path, {}, max_grad_norm=0).train()
    again = trainer(resumed, tmp_path, {"step_in_backward": early}, max_grad_norm=0)
    again.train(str(tmp_path / "checkpoint-3"))
    assert all(map(torch.equal, straight.parameters(), resumed.parameters()))
    assert torch.equal(models.scaling_of(straight), models.scaling_of(resumed))


def test_trainers_default_clipping_is_refused_inside_backward(tmp_path):
    with pytest.raises(RuntimeError, match="max_grad_norm=0"):
        trainer(converted(), tmp_path, {"step_in_backward": True}).train()


@pytest.mark.parametrize("early", [False, True])
def test_accelerate_and_lightning_match_a_plain_loop(early, tmp_path):
    def start(early):
        model = converted()
        return model, AdamW(model.parameters(), 1e-2, step_in_backward=early)

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = start(early)

        def training_step(self, seed):
            return models.loss_of(self.model, seed)

        def configure_optimizers(self):
            return self.optimizer

    expected, optimizer = start(False)
    models.train(expected, optimizer, range(3))

    accelerator = accelerate.Accelerator(cpu=True)
    accelerated, optimizer = accelerator.prepare(*start(early))
    models.train(accelerated, optimizer, range(2))
    accelerator.save_state(tmp_path)
    optimizer.state.clear()
    accelerator.load_state(tmp_path)
    models.train(accelerated, optimizer, [2])

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(lit := Lit(), [0, 100, 200])
    for model in (accelerated, lit):
        assert all(map(torch.equal, model.parameters(), expected.parameters()))
