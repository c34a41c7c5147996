"""Recipes and optimizers against a baseline, on paired seeds. See docs/convergence.md.

    torchrun --nproc-per-node 2 benchmarks/convergence.py

Finished runs are kept in the output folder, and a second call continues from them.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import statistics
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import mpmath
import study_models
import study_optimizers
import torch
import torch.distributed as dist
import transformers
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import transformer_fp8 as te
from transformer_fp8.utils import baseline_dtype, read_text

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
Variants = dict[str, te.Recipe | None]
FINE: Variants = {
    "row": te.Float8RowwiseScaling(),
    "block": te.Float8BlockScaling(),
    "MX": te.MXFP8BlockScaling(),
}
COMMON: Variants = {"baseline": None, "current": te.Float8CurrentScaling()}
# Which pass a gap comes from.
HALVES: Variants = {
    f"current, {name} only": te.Float8CurrentScaling(override_linear_precision=high)
    for name, high in (("forward", (False, True, True)), ("backward", (True, False, False)))
}
LOCAL: Variants = {"delayed": te.DelayedScaling(reduce_amax=False)}
SKIPPING = "current, 10% skipped"
EVERY = COMMON | {"delayed": te.DelayedScaling()} | FINE


@dataclass(frozen=True)
class Study:
    variants: Variants
    seeds: int
    steps: int
    batch: tuple[int, int]  # for each rank
    rate: float
    validation_batches: int
    pretrained: bool = False
    beta2: float = 0.95
    of_optimizers: bool = False  # the variants are optimizers, for the same converted model


def forgetful(guard: bool) -> te.Recipe:
    """A history shorter than the time between spikes."""
    return te.DelayedScaling(amax_history_len=16, guard=guard, reduce_amax=False)


STUDIES = {
    # Sharded over the ranks. In the others, each rank takes whole runs.
    "scratch": Study(
        EVERY | {"TransformerLayer, delayed": te.DelayedScaling()}, 5, 300, (8, 64), 1e-3, 32
    ),
    "stress": Study(
        COMMON | {"delayed": forgetful(True), "delayed, no guard": forgetful(False)} | FINE,
        *(3, 200, (8, 64), 1e-3, 64),
    ),
    "experts": Study(COMMON | LOCAL, 3, 300, (16, 64), 1e-3, 32),
    "fine-tuning": Study(
        COMMON | {SKIPPING: te.Float8CurrentScaling()}, 8, 100, (2, 128), 1e-4, 44, True
    ),
    "short-tuning": Study(COMMON | LOCAL | FINE | HALVES, 3, 20, (2, 128), 1e-4, 12, True),
}
OPTIMIZERS: Variants = dict.fromkeys(study_optimizers.ROWS, te.Float8CurrentScaling())
for beta2 in (0.95, 0.999):
    STUDIES[f"optimizer-{beta2}"] = Study(
        OPTIMIZERS, 5, 300, (16, 64), 1e-3, 32, False, beta2, True
    )
    STUDIES[f"optimizer-tuning-{beta2}"] = replace(
        STUDIES["short-tuning"], variants=OPTIMIZERS, seeds=6, beta2=beta2, of_optimizers=True
    )


def tokens_for(part: str, model: str) -> tuple[Tensor, Tensor]:
    text = read_text()
    if STUDIES[part].pretrained:
        tokens = transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    else:
        tokens = list(text.encode())
    split = len(tokens) * 9 // 10
    return torch.tensor(tokens[:split]), torch.tensor(tokens[split:])


def sensitive_layers(model: Any, tokens: Tensor, seed: int) -> list[str]:
    """Chosen on 512 tokens of the training text."""
    order = torch.Generator().manual_seed(seed)
    batch = tokens[torch.randint(len(tokens) - 128, (4, 1), generator=order) + torch.arange(128)]
    return te.sensitivity(model, batch, labels=batch, use_cache=False).skip(0.1)


def build(part: str, variant: str, seed: int, tokens: Tensor, options: argparse.Namespace) -> Any:
    study = STUDIES[part]
    if study.pretrained:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
    elif part == "experts":
        model = study_models.small_mixture(seed)
    else:
        model = study_models.small_llama(seed)
    if part == "stress":
        study_models.add_stress(model)
    if variant.startswith("TransformerLayer"):
        study_models.use_transformer_layers(model)
    if study.of_optimizers:
        study_optimizers.prepare_weights(model, variant)
    if (recipe := study.variants[variant]) is not None:
        skip = sensitive_layers(model, tokens, seed) if variant == SKIPPING else []
        te.convert(model, recipe, skip=skip, fp8_eval=False, fused_loss=study.of_optimizers)
        if study.pretrained:
            te.break_ties(model)
    if part != "scratch":
        return model.to(options.device)
    return fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy.FULL_SHARD,
        auto_wrap_policy=ModuleWrapPolicy({type(model.model.layers[0])}),
        device_id=options.device,
        use_orig_params=True,
    )


def run(
    part: str, variant: str, seed: int, data: tuple[Tensor, Tensor], options: argparse.Namespace
) -> dict[str, Any]:
    study, device = STUDIES[part], options.device
    model = build(part, variant, seed, data[0], options)
    steps, (count, length) = options.steps or study.steps, study.batch
    sharded = part == "scratch"
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if sharded else (1, 0)

    def loss_at(tokens: Tensor, starts: Tensor) -> Any:
        batch = tokens[starts[:, None] + torch.arange(length)].to(device)
        with torch.autocast(device.type, torch.bfloat16, options.dtype == torch.bfloat16):
            return model(batch, labels=batch, use_cache=False).loss

    def means(losses: list[Tensor]) -> list[float]:
        stacked = torch.stack(losses)
        if sharded:
            dist.all_reduce(stacked)
        return (stacked / ranks).tolist()

    @torch.no_grad()
    def validate() -> float:
        shape = (ranks, min(study.validation_batches, steps), count)
        starts = torch.linspace(0, len(data[1]) - length, torch.Size(shape).numel()).long()
        return statistics.mean(means([loss_at(data[1], at) for at in starts.view(shape)[rank]]))

    optimizer = study_optimizers.optimizer_for(model, variant, study.rate, study.beta2, seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (0.1 * steps)) * (1 - step / steps)
    )
    order = torch.Generator().manual_seed(seed)
    model.train()
    curve = []
    for starts in torch.randint(len(data[0]) - length, (steps, ranks, count), generator=order):
        loss = loss_at(data[0], starts[rank])
        loss.backward()
        if sharded:
            model.clip_grad_norm_(1.0)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        curve.append(loss.detach())

    model.eval()
    if study.of_optimizers:
        study_optimizers.widen(model, optimizer)
    high = in_fp8 = validate()
    if study.variants[variant] is not None:
        with te.fp8_autocast():
            in_fp8 = validate()
    return {"curve": means(curve), "high": high, "fp8": in_fp8}


def interval(values: list[float]) -> str:
    """The 95% confidence interval of their mean, by Student's t."""
    if (freedom := len(values) - 1) == 0:
        return "one seed"

    def tails(t: float) -> Any:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)

    t = float(mpmath.findroot(lambda t: tails(t) - 0.05, (1.9, 13), solver="bisect"))
    mean, reach = statistics.mean(values), t * statistics.stdev(values) / len(values) ** 0.5
    return f"{mean - reach:+.2%} to {mean + reach:+.2%}"


def table(results: dict[str, list[dict[str, Any]]]) -> str:
    def gaps(runs: list[dict[str, Any]], key: str) -> list[float]:
        pairs = zip(runs, results["baseline"], strict=True)
        return [ours[key] / stock["high"] - 1 for ours, stock in pairs]

    def with_range(values: list[float], form: str) -> str:
        return f"{statistics.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    header = ("Variant", "Validation loss", "Gap", "Its 95% interval", "Gap, evaluated in FP8")
    rows: list[tuple[str, ...]] = [header, ("---",) * len(header)]
    for variant, runs in results.items():
        losses, high, fp8 = [one["high"] for one in runs], gaps(runs, "high"), gaps(runs, "fp8")
        if variant == "baseline":
            rows.append((variant, with_range(losses, ".4f"), "", "", ""))
        else:
            cells = with_range(high, "+.2%"), interval(high), with_range(fp8, "+.2%")
            rows.append((variant, f"{statistics.mean(losses):.4f}", *cells))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(parts: dict[str, dict[str, list[dict[str, Any]]]], path: Path) -> None:
    figure = Figure(figsize=(4 * len(parts), 6), layout="constrained")
    grid = figure.subplots(2, len(parts), squeeze=False, sharex="col")
    names = dict.fromkeys(name for results in parts.values() for name in results)
    colours = dict(zip(names, ["black", *(f"C{i}" for i in range(len(names) - 1))], strict=True))
    for (part, results), (top, bottom) in zip(parts.items(), grid.T, strict=True):
        curves = {
            n: torch.tensor([r["curve"] for r in runs]).mean(0) for n, runs in results.items()
        }
        window = max(1, len(curves["baseline"]) // 30)
        smooth = {name: curve.unfold(0, window, 1).mean(1) for name, curve in curves.items()}
        for name, curve in smooth.items():
            style = {"color": colours[name], "linewidth": 1}
            steps = torch.arange(len(curve)) + window
            top.plot(steps, curve, label=name, **style)
            bottom.plot(steps, 100 * (curve / smooth["baseline"] - 1), **style)
        top.set(title=part, ylabel="training loss, mean over seeds")
        bottom.set(xlabel="step", ylabel="gap to the baseline, %")
        top.legend(fontsize=7)
    figure.savefig(path, dpi=90)


def start(options: argparse.Namespace) -> None:
    options.device = torch.device("cpu")
    if torch.cuda.is_available():
        options.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(options.device)
    backend = "nccl" if options.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=1))
    use_bf16 = torch.tensor(int(baseline_dtype(options.device) == torch.bfloat16)).to(
        options.device
    )
    dist.broadcast(use_bf16, 0)
    options.dtype = torch.bfloat16 if use_bf16 else torch.float32
    transformers.logging.disable_progress_bar()


def run_part(part: str, options: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    study, data, rank = STUDIES[part], tokens_for(part, options.model), dist.get_rank()
    seeds = range(options.seeds or study.seeds)
    # Named by all that a result depends on, so that no other setting's is taken for it.
    setting = (
        f"{options.steps or study.steps} steps, {dist.get_world_size()} ranks, {options.dtype}"
    )
    folder = options.output / f"{part}, {Path(options.model).name}, {setting}"
    folder.mkdir(parents=True, exist_ok=True)
    chosen = [v for v in study.variants if v in ("baseline", *(options.recipes or study.variants))]
    files = {(v, seed): folder / f"{v}, seed {seed}.json" for seed in seeds for v in chosen}
    pending = [job for job, file in files.items() if not file.exists()]
    dist.barrier()
    for job in pending if part == "scratch" else pending[rank :: dist.get_world_size()]:
        result = run(part, *job, data, options)
        gc.collect()
        if rank == 0 or part != "scratch":
            files[job].with_suffix(".partial").write_text(json.dumps(result))
            files[job].with_suffix(".partial").rename(files[job])
            print(f"{part}, {files[job].stem}: {result['high']:.4f}", flush=True)
    dist.barrier()
    return {v: [json.loads(files[v, seed].read_text()) for seed in seeds] for v in chosen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parts", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--recipes", nargs="+", help="rows beside the baseline; default: all")
    parser.add_argument("--model", default=PRETRAINED, help="to fine-tune")
    parser.add_argument("--seeds", type=int, help="default: each part's own")
    parser.add_argument("--steps", type=int, help="default: each part's own")
    parser.add_argument("--output", type=Path, default=Path("runs/convergence"))
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    for name in ("seeds", "steps"):
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name} must be at least 1, not {value}")
    known = sorted({variant for part in options.parts for variant in STUDIES[part].variants})
    if unknown := set(options.recipes or ()) - set(known):
        parser.error(f"--recipes takes some of {known}, not {min(unknown)!r}")
    start(options)
    # Sharded runs come last: after them, every optimizer step is a collective.
    order = sorted(set(options.parts), key=lambda part: (part == "scratch", part))
    results = {part: run_part(part, options) for part in order}
    if dist.get_rank() == 0:
        parts = {part: results[part] for part in STUDIES if part in results}
        for part, variants in parts.items():
            print(f"\n{part}, baseline {options.dtype}\n\n{table(variants)}")
        plot(parts, options.output / "convergence.png")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
