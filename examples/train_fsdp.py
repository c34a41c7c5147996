"""Trains a Hugging Face causal model with FSDP, in FP8 and unconverted, from the same seed.

    torchrun --nproc-per-node 2 examples/train_fsdp.py

With no arguments nothing is downloaded: a small Llama learns the help text that ships with Python.
`--model HuggingFaceTB/SmolLM2-135M` fine-tunes that model instead, and `--experts 8` trains a small
mixture of experts. Blocks are fused where they can be. `--six-bytes --fused-loss`, and perhaps
`--step-in-backward`, take the least memory. The run fails if a weight that trains in the
unconverted model does not move in FP8.
"""

from __future__ import annotations

import argparse
import math
import os
import shutil
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from tqdm import tqdm

import transformer_fp8 as te
from transformer_fp8.utils import baseline_dtype, read_text

VALIDATION_BATCHES = 16
PIECE = 2**20  # characters to tokenize at once: a tokenizer needs many times the memory of its text
CHECKPOINT = "step-" + 9 * "[0-9]"
# A file in each folder that we write. It holds the folder's name, so that a user's copy of the
# folder is never taken for ours and deleted.
MARK = "written-by-train_fsdp"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", help="hub name or folder (default: a small new Llama that reads bytes)")
    add("--experts", type=positive, help="make the small model a Mixtral with so many experts")
    add("--text", type=Path, help="UTF-8 or UTF-16, up to 256 MiB (default: Python's help topics)")
    add("--fsdp", type=int, choices=(1, 2), default=2, help="1: FULL_SHARD, 2: fully_shard")
    add("--fp8-all-gather", action="store_true", help="FSDP2 sends the weights as FP8")
    add("--no-fuse", dest="fuse", action="store_false", help="swap only the linear layers")
    add("--six-bytes", action="store_true", help="BF16 weights and te.optim.AdamW's 8-bit state")
    add("--step-in-backward", action="store_true", help="free each gradient at once; no clipping")
    add("--fused-loss", action="store_true", help="never hold all the logits")
    add("--steps", type=positive, help="default: 200, or 20 with --model")
    add(
        "--batch-size",
        type=positive,
        help="sequences for each rank (default: 8, or 2 with --model)",
    )
    add("--sequence-length", type=positive, default=128)
    add("--learning-rate", type=float, help="default: 2e-3, or 1e-4 with --model")
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path("runs"), help="folder for the plot and checkpoints")
    add("--save-every", type=positive, metavar="STEPS", help="write checkpoints")
    add("--resume", action="store_true", help="continue from your own last checkpoint")
    add("--timeout", type=positive, default=600, help="seconds to wait for a silent rank")
    options = parser.parse_args()
    options.steps = options.steps or (20 if options.model else 200)
    options.batch_size = options.batch_size or (2 if options.model else 8)
    if options.learning_rate is None:
        options.learning_rate = 1e-4 if options.model else 2e-3
    if options.sequence_length < 2 or not options.learning_rate >= 0:
        parser.error("--sequence-length must be at least 2 and --learning-rate at least 0")
    if options.experts and options.model:
        parser.error("--experts is for the small new model, and contradicts --model")
    if options.fp8_all_gather and options.fsdp == 1:
        parser.error("--fp8-all-gather needs --fsdp 2")
    if options.step_in_backward and (options.fsdp == 1 or not options.six_bytes):
        parser.error("--step-in-backward needs --six-bytes and --fsdp 2")
    return options


def start_distributed(timeout: int) -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        timeout=timedelta(seconds=timeout),
        **({} if "RANK" in os.environ else alone),
    )
    return device


def say(message: object) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def fail(problem: object) -> NoReturn:
    """For a problem that every rank has met."""
    if dist.get_rank() == 0:
        print(f"error: {str(problem).splitlines()[0]}", file=sys.stderr, flush=True)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(1)


def load_tokens(options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The first nine tenths for training, and the rest for validation."""
    text = read_text(options.text)
    if options.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        pieces = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
        tokens = torch.cat([torch.tensor(tokenizer(p, verbose=False).input_ids) for p in pieces])
    else:
        tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    if len(tokens) < (needed := 10 * options.sequence_length):
        name = repr(str(options.text)) if options.text else "the text"
        raise ValueError(f"{name} is too short: {len(tokens)} tokens, and {needed} are needed")
    return tokens[: -(len(tokens) // 10)], tokens[-(len(tokens) // 10) :]


def build_model(options: argparse.Namespace) -> Any:
    torch.manual_seed(options.seed)
    if options.model:
        return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    sizes: dict[str, Any] = {
        "vocab_size": 256,
        "hidden_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    }
    if not options.experts:
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, intermediate_size=384)
        )
    config = transformers.MixtralConfig(
        **sizes,
        intermediate_size=192,
        num_local_experts=options.experts,
        num_experts_per_tok=min(2, options.experts),
        output_router_logits=True,  # adds the loss that balances the experts
    )
    return transformers.MixtralForCausalLM(config)


def shard(model: Any, version: int, device: torch.device, dtype: torch.dtype) -> Any:
    """One FSDP unit for each block. The shards keep the model's dtype."""
    blocks = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
    if version == 1:
        return fsdp.FullyShardedDataParallel(
            model,
            sharding_strategy=fsdp.ShardingStrategy.FULL_SHARD,
            auto_wrap_policy=ModuleWrapPolicy({type(block) for block in blocks}),
            mixed_precision=fsdp.MixedPrecision(param_dtype=dtype, reduce_dtype=torch.float32),
            device_id=device,
            use_orig_params=True,
        )
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for unit in (*blocks, model):
        fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def build_optimizer(model: Any, options: argparse.Namespace, ours: bool) -> torch.optim.Optimizer:
    # Decay would move even a weight whose gradient is zero.
    settings: dict[str, Any] = {"betas": (0.9, 0.95), "weight_decay": 0}
    if ours:
        early = options.step_in_backward
        return te.optim.AdamW(model.parameters(), step_in_backward=early, **settings)
    return torch.optim.AdamW(model.parameters(), **settings)


def trainable_shards(model: Any) -> dict[str, Tensor]:
    """This rank's part of each weight that should train."""
    return {
        name.replace("_fsdp_wrapped_module.", ""): (
            weight.to_local() if isinstance(weight, DTensor) else weight
        ).detach()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def mark_as_ours(folder: Path) -> None:
    (folder / MARK).write_text(folder.name)


def is_ours(folder: Path) -> bool:
    mark = folder / MARK
    return not folder.is_symlink() and mark.is_file() and mark.read_text() == folder.name


def check_output(options: argparse.Namespace) -> None:
    options.output.mkdir(parents=True, exist_ok=True)
    if not options.save_every:
        return
    if not options.resume and any(options.output.glob(f"checkpoints-*/{CHECKPOINT}")):
        raise ValueError(
            f"{str(options.output)!r} holds checkpoints: pass --resume, or another --output"
        )
    for partial in options.output.glob("checkpoints-*/partial"):
        if not is_ours(partial):
            raise ValueError(f"{str(partial)!r} is in the way, and is not ours to delete: move it")


class Run:
    """One model's training. A step depends only on its number, so resuming repeats it exactly."""

    def __init__(
        self, name: str, model: Any, options: argparse.Namespace, device: torch.device
    ) -> None:
        self.name, self.model, self.options, self.device = name, model, options, device
        self.optimizer = build_optimizer(model, options, name == "FP8" and options.six_bytes)
        self.initial = {k: v.to("cpu", copy=True) for k, v in trainable_shards(model).items()}
        self.losses: list[float] = []
        self.folder: Path = options.output / f"checkpoints-{name.lower()}"

    def loss(self, tokens: Tensor, starts: Tensor) -> Tensor:
        places = starts[:, None] + torch.arange(self.options.sequence_length)
        batch = tokens[places].to(self.device, torch.int64)
        loss: Tensor = self.model(batch, labels=batch, use_cache=False).loss
        return loss

    def mean_over_ranks(self, value: Tensor) -> float:
        value = value.detach().clone()
        dist.all_reduce(value)
        return value.item() / dist.get_world_size()

    def train(self, tokens: Tensor) -> None:
        options, first = self.options, len(self.losses)
        self.model.train()
        steps = range(first, options.steps)
        bar = tqdm(steps, self.name, options.steps, initial=first, disable=dist.get_rank() != 0)
        for step in bar:
            torch.manual_seed(hash((options.seed, step, dist.get_rank())))
            warm_up = min(1, (step + 1) / (0.1 * options.steps))
            for group in self.optimizer.param_groups:
                group["lr"] = options.learning_rate * warm_up * (1 - step / options.steps)
            starts = torch.randint(len(tokens) - options.sequence_length, (options.batch_size,))
            loss = self.loss(tokens, starts)
            loss.backward()
            if options.fsdp == 1:
                self.model.clip_grad_norm_(1.0)
            elif not options.step_in_backward:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()  # also reduces amax over the ranks and updates the scales
            self.optimizer.zero_grad()
            self.losses.append(self.mean_over_ranks(loss))
            bar.set_postfix(loss=f"{self.losses[-1]:.3f}", refresh=False)
            if options.save_every and (step + 1) % options.save_every == 0:
                self.save()

    def moved(self) -> dict[str, bool]:
        """Whether each trainable weight has changed on any rank. A fair loss does not prove it."""
        shards = trainable_shards(self.model)
        here = [not torch.equal(shards[name].cpu(), old) for name, old in self.initial.items()]
        ranks = torch.tensor(here, dtype=torch.int32, device=self.device)
        dist.all_reduce(ranks)
        return dict(zip(self.initial, ranks.bool().tolist(), strict=True))

    @torch.no_grad()
    def validate(self, tokens: Tensor) -> float:
        self.model.eval()
        shape = (dist.get_world_size(), VALIDATION_BATCHES, self.options.batch_size)
        last = len(tokens) - self.options.sequence_length
        starts = torch.linspace(0, last, torch.Size(shape).numel(), dtype=torch.float64).long()
        losses = [self.loss(tokens, batch) for batch in starts.view(shape)[dist.get_rank()]]
        return self.mean_over_ranks(torch.stack(losses).mean())

    def state(self, steps: int) -> dict[str, Any]:
        weights, moments = get_state_dict(self.model, self.optimizer)
        losses = torch.tensor(self.losses or [0.0] * steps, dtype=torch.float64)
        scaling = te.ScalingState(self.model)
        return {"model": weights, "optimizer": moments, "fp8": scaling, "losses": losses}

    def checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob(CHECKPOINT))

    def save(self) -> None:
        """The old checkpoint goes only once the new one is whole and renamed."""
        partial = self.folder / "partial"
        if dist.get_rank() == 0:
            if is_ours(partial):
                shutil.rmtree(partial)
            partial.mkdir(parents=True)
            mark_as_ours(partial)
        dist.barrier()
        dcp.save(self.state(len(self.losses)), checkpoint_id=partial)
        if dist.get_rank() == 0:
            mark_as_ours(partial.rename(self.folder / f"step-{len(self.losses):09d}"))
            for old in filter(is_ours, self.checkpoints()[:-1]):
                shutil.rmtree(old)
        dist.barrier()

    def resume(self) -> None:
        if not (found := self.checkpoints()):
            return say(f"{self.name}: no checkpoint in {self.folder}, so starting afresh")
        state = self.state(int(found[-1].name.removeprefix("step-")))
        dcp.load(state, checkpoint_id=found[-1])
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.losses = state["losses"].tolist()
        return say(f"{self.name}: resumed after step {len(self.losses)}")


def plot(curves: dict[str, list[float]], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return say("no plot: matplotlib is not installed")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, label=label, linewidth=1)
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    figure.savefig(path, dpi=120)
    return say(f"plot: {path}")


def report_moved(runs: dict[str, dict[str, bool]]) -> None:
    for run, moved in runs.items():
        say(f"{run}: {sum(moved.values())} of {len(moved)} trainable weights moved")
    # A weight that the text never reaches, such as an idle expert's, moves in neither run.
    due = [name for name, moved in runs["baseline"].items() if moved]
    if stuck := [name for name in due if not runs["FP8"].get(name)]:
        fail(f"FP8 left {len(stuck)} of the weights untrained, starting with {stuck[0]}")


def main() -> None:
    options = parse_arguments()
    device = start_distributed(options.timeout)
    transformers.logging.disable_progress_bar()
    try:
        training, validation = load_tokens(options)
        check_output(options)
    except (OSError, ValueError) as error:
        fail(error)

    # Ranks time the two dtypes separately, and must all use the same one.
    use_bf16 = torch.tensor(int(baseline_dtype(device) == torch.bfloat16), device=device)
    dist.broadcast(use_bf16, 0)
    dtype, baseline = (torch.bfloat16, "BF16") if use_bf16 else (torch.float32, "FP32")
    sharding = f"FSDP{options.fsdp}" + (" with FP8 all-gather" if options.fp8_all_gather else "")
    say(f"{dist.get_world_size()} ranks on {device.type}, {sharding}, baseline {baseline}")

    curves, results, moved = {}, {}, {}
    for name in ("FP8", "baseline"):
        model = build_model(options)
        most = getattr(model.config, "max_position_embeddings", math.inf)
        if options.sequence_length > most:
            fail(f"--sequence-length is {options.sequence_length}, but the model takes {most}")
        narrow = name == "FP8" and options.six_bytes
        if narrow:
            for weight in model.parameters():  # model.bfloat16() would round the rotary angles too
                weight.data = weight.data.bfloat16()
        if name == "FP8":
            te.convert(
                model,
                te.DelayedScaling(),
                fp8_group=dist.group.WORLD,
                fuse=options.fuse,
                fp8_all_gather=options.fp8_all_gather,
                fused_loss=options.fused_loss,
            )
            say(te.summary(model))  # also says which blocks are fused
        model = shard(model, options.fsdp, device, torch.bfloat16 if narrow else dtype)
        run = Run(name, model, options, device)
        if options.resume:
            run.resume()
        run.train(training)
        moved[name] = run.moved()
        results[name] = run.validate(validation)
        curves[f"{name} (validation {results[name]:.4f})"] = run.losses
        del model, run

    fp8, stock = results.values()
    say(f"validation loss: FP8 {fp8:.6f}, {baseline} {stock:.6f} ({fp8 / stock - 1:+.2%})")
    if dist.get_rank() == 0:
        plot(curves, options.output / "loss.png")
    report_moved(moved)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
