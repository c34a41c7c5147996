"""Takes a small model of each type in transformers through convert, training, freeze and export.

python tools/family_sweep.py [TYPE...] [--stages STAGE...] [--workers N]

Prints a line for each type, and the counts. The exit status is 1 if any type is wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import enum
import io
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import family_sweep_models as models
import transformers
from family_sweep_checks import STAGES
from family_sweep_subject import Subject, Wrong

import transformer_fp8 as te


class Outcome(enum.Enum):
    RIGHT = "right"
    REFUSED = "refused"
    NOT_BUILT = "does not build small in stock"
    WRONG = "wrong"


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str


def is_refusal(error: Exception, subject: Subject) -> bool:
    """An error that our package raised on purpose, and that names the model or a part of it."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    if not (
        isinstance(error, ValueError | NotImplementedError)
        and Path(last.filename).is_relative_to(Path(te.__file__).parent)
        and (last.line or "").startswith("raise ")
    ):
        return False
    model = subject.stock
    names = {type(model).__name__, model.config.model_type, *model.state_dict(), *subject.keys}
    names |= {name for name, _ in model.named_modules() if "." in name}
    return not names.isdisjoint(re.findall(r"\w+(?:[.-]\w+)*", str(error)))


def in_a_line(error: Exception) -> str:
    text = " ".join(str(error).split())[:300]
    if isinstance(error, Wrong):
        return text
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {text} ({Path(last.filename).name}:{last.lineno})"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hundreds of loads would bury the results in progress bars and advice."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def sweep(name: str, stages: Collection[str] = STAGES) -> Verdict:
    faults: dict[Outcome, dict[str, list[str]]] = {Outcome.WRONG: {}, Outcome.REFUSED: {}}
    with quietly(), tempfile.TemporaryDirectory() as folder:
        try:
            subject = Subject(name, Path(folder))
        except Exception as error:
            return Verdict(Outcome.NOT_BUILT, in_a_line(error))
        for stage, check in STAGES.items():
            # The other stages need to know which layers convert takes.
            if stage in stages or stage == "convert":
                try:
                    check(subject)
                except Exception as error:
                    outcome = Outcome.REFUSED if is_refusal(error, subject) else Outcome.WRONG
                    faults[outcome].setdefault(in_a_line(error), []).append(stage)
        if not subject.layers and not faults[Outcome.WRONG]:
            first = te.summary(subject.stock).layers[0]
            return Verdict(Outcome.REFUSED, f"convert takes no layer. {first.name}: {first.note}")
    for outcome, found in faults.items():
        if found:
            lines = (f"[{', '.join(stages)}] {fault}" for fault, stages in found.items())
            return Verdict(outcome, " ".join(lines))
    facts = [f"{len(subject.layers)} FP8 layers"]
    facts += [f"{stage} error {size:.1%}" for stage, size in subject.errors.items()]
    if subject.exported:
        facts.append(f"exports hold {'/'.join(map(str, subject.exported))}")
    return Verdict(Outcome.RIGHT, ", ".join(facts))


def verdicts(names: list[str], stages: list[str], workers: int) -> Iterator[Verdict]:
    task = partial(sweep, stages=stages)
    if workers == 1:
        yield from map(task, names)
    else:
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            yield from pool.map(task, names)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", help="such as llama or speech:whisper; all by default")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--workers", type=int, default=1, help="processes")
    options = parser.parse_args(arguments)
    if unknown := set(options.types) - models.TYPES.keys():
        parser.error(f"no such type: {', '.join(sorted(unknown))}")
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, not {options.workers}")

    names = options.types or list(models.TYPES)
    counts: Counter[Outcome] = Counter()
    for name, verdict in zip(names, verdicts(names, options.stages, options.workers), strict=True):
        counts[verdict.outcome] += 1
        print(f"{name:28} {verdict.outcome.value}: {verdict.detail}", flush=True)
    totals = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome)
    print(f"transformers {transformers.__version__}, {len(names)} types: {totals}")
    return int(counts[Outcome.WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
