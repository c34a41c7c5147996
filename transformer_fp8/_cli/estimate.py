"""Estimate a training step's time and memory on a card, in BF16 and FP8, with no card at hand."""

from __future__ import annotations

import argparse
import json
import warnings

from transformer_fp8._bench.recipes import RECIPES
from transformer_fp8._cli.arguments import BadInput, card, positive
from transformer_fp8._estimate.cards import CARDS
from transformer_fp8._estimate.costs import CannotEstimate, first_line
from transformer_fp8._estimate.hugging_face import pretrained
from transformer_fp8._estimate.lone_layers import NAMED_SHAPES, Shape, transformer_layer
from transformer_fp8._estimate.report import estimate
from transformer_fp8._estimate.subjects import Job, Subject
from transformer_fp8._estimate.text import text
from transformer_fp8._optim.state import MOMENT_DTYPES

_LAYER = "layer:"
_MOST_DOCUMENTS = 65535  # in one call of flash attention


def _documents(text: str) -> tuple[int, ...]:
    lengths: list[int] = []
    for part in text.split(","):
        count, times, length = part.rpartition("x")
        repeats = positive(count) if times else 1
        if len(lengths) + repeats > _MOST_DOCUMENTS:
            raise argparse.ArgumentTypeError(f"{text!r} is over {_MOST_DOCUMENTS:,} documents")
        lengths += [positive(length)] * repeats
    return tuple(lengths)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a hub name, a folder, a config file, llama-3-8b, or one TransformerLayer as "
        "layer:HIDDENxMLPxHEADS or layer:llama-3-8b",
    )
    add("--card", type=card, default="H100", help=f"{', '.join(CARDS)} (default: H100)")
    add("--tokens", type=positive, help="in a sequence (default: up to 8192; a layer: 2048)")
    add(
        "--batch", type=positive, help="sequences on each rank (default: 1; a layer: 8; images: 64)"
    )
    add("--window", type=positive, metavar="KEYS", help="a layer's sliding window")
    add(
        "--documents",
        type=_documents,
        default=(),
        metavar="LENGTHS",
        help="a layer's packed input, such as 8192,4x1024 for five documents",
    )
    add("--pack", action="store_true", help="the documents come from te.pack")
    add("--ranks", type=positive, default=1, help="that share the weights and state (default: 1)")
    add("--lora", type=positive, metavar="RANK", help="train only PEFT's adapters")
    add("--lora-targets", nargs="+", default=[], metavar="NAME", help="default: all linear layers")
    add("--checkpointing", action="store_true", help="recompute each block in backward")
    add("--no-fuse", action="store_true", help="as convert(model, fuse=False)")
    add("--optimizer", choices=MOMENT_DTYPES, help="optim.AdamW with this state, for the recipes")
    add("--remainders", action="store_true", help="that optimizer's remainders=True")
    add("--step-in-backward", action="store_true", help="that optimizer's step_in_backward=True")
    add("--fused-loss", action="store_true", help="as convert(model, fused_loss=True)")
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="default: all")
    add("--operators", action="store_true", help="print each operator's share, as JSON always does")
    add("--json", action="store_true", help="print JSON instead of tables")


def run(options: argparse.Namespace) -> int:
    if options.lora_targets and options.lora is None:
        raise BadInput(f"--lora-targets {options.lora_targets[0]} needs --lora RANK")
    for flag in ("remainders", "step_in_backward"):
        if getattr(options, flag) and options.optimizer is None:
            raise BadInput(f"--{flag.replace('_', '-')} needs --optimizer")
    job = Job(
        tokens=options.tokens,
        batch=options.batch,
        ranks=options.ranks,
        lora_rank=options.lora,
        lora_targets=tuple(options.lora_targets),
        checkpointing=options.checkpointing,
        fuse=not options.no_fuse,
        window=options.window,
        documents=options.documents,
        pack=options.pack,
        optimizer=options.optimizer,
        remainders=options.remainders,
        step_in_backward=options.step_in_backward,
        fused_loss=options.fused_loss,
    )
    recipes = {name: RECIPES[name] for name in options.recipes}
    try:
        # The estimate converts several shortened copies of the model, and each would warn.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = estimate(_subject(options.model, job), job, recipes, options.card)
    except CannotEstimate as error:
        raise BadInput(f"cannot estimate {options.model!r}: {error}") from None
    except ImportError as error:
        raise BadInput(f"estimate needs a package: {first_line(error)}") from None
    except Exception as error:  # a model's code may raise anything
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise BadInput(f"cannot estimate {options.model!r}: {reason}") from None
    print(json.dumps(report) if options.json else text(report, options.operators))
    return 0


def _subject(model: str, job: Job) -> Subject:
    if job.pack and not job.documents:
        raise CannotEstimate("--pack needs --documents")
    if not model.startswith(_LAYER):
        if job.window or job.documents:
            option = "--window" if job.window else "--documents"
            raise CannotEstimate(f"{option} needs a lone layer, such as layer:llama-3-8b")
        return pretrained(model, job)
    name = model.removeprefix(_LAYER)
    if name in NAMED_SHAPES:
        return transformer_layer(NAMED_SHAPES[name], job)
    sizes = name.split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise CannotEstimate("a layer must look like layer:4096x16384x32 or layer:llama-3-8b")
    return transformer_layer(Shape(*map(int, sizes)), job)
