"""Say whether a Hugging Face model's FP8 error is what each recipe should give."""

from __future__ import annotations

import argparse
import json
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

from transformer_fp8._bench.recipes import RECIPES
from transformer_fp8._cli.arguments import BadInput, output_file, positive
from transformer_fp8._cli.device import add_device_option
from transformer_fp8._convert.convert import convert
from transformer_fp8._core.table import printable, table
from transformer_fp8._core.text import read_text
from transformer_fp8._diagnose import page
from transformer_fp8._diagnose.compare import compare_with_progress
from transformer_fp8._diagnose.plots import Row
from transformer_fp8._diagnose.ranking import SHARES, Sensitivity
from transformer_fp8._diagnose.report import Report, html_page
from transformer_fp8._diagnose.sensitivity import sensitivity
from transformer_fp8.utils import baseline_dtype

# No token is anywhere near this long, so a huge file need not all be tokenized.
_CHARACTERS_FOR_A_TOKEN = 64
_COLUMNS = ("recipe", "output error", "loss", "worst layer", "worst input grad", "cause")
_SUGGESTED_SHARE = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="hub name or folder of a text model, in safetensors")
    add("--text", type=Path, metavar="FILE", help="up to 256 MiB (default: Python's help topics)")
    add("--tokens", type=positive, default=128, help="the most to take from it (default: 128)")
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="default: all")
    add("--layers", action="store_true", help="print every layer's errors")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--html", type=output_file, metavar="FILE", help="also write a page with plots")
    add_device_option(parser)


def run(options: argparse.Namespace) -> int:
    try:
        from tqdm import tqdm

        model, batch = _load(options)
    except ImportError as error:
        raise BadInput(f"compare needs a package: {str(error).strip().splitlines()[0]}") from None
    reports = {}
    for name in dict.fromkeys(options.recipes):
        convert(model, RECIPES[name])
        bar = partial(tqdm, desc=name, unit="layer")
        reports[name] = compare_with_progress(model, model, (), batch, bar)
    first = next(iter(reports))
    ranking, remark = _rank(convert(model, RECIPES[first]), batch, first)
    setting = f"{batch['input_ids'].numel()} tokens, against {model.dtype}"
    overview = [_overview(name, report) for name, report in reports.items()]

    if options.html:
        opening = page.paragraph(f"{options.model}, on {setting}.")
        opening += page.table(_COLUMNS, overview)
        if ranking is None:
            opening += page.paragraph(remark)
        else:
            opening += page.skipping(ranking, remark, _SUGGESTED_SHARE)
        options.html.write_text(html_page(reports, opening), encoding="utf-8")
    if options.json:
        found = {name: json.loads(report.to_json()) for name, report in reports.items()}
        found[first]["sensitivity"] = None if ranking is None else _as_json(ranking)
        print(json.dumps(found))
    else:
        parts = [setting, table(_COLUMNS, (row.cells for row in overview))]
        parts.append(textwrap.fill(printable(remark), 100))
        parts += [] if ranking is None else [str(ranking)]
        for name, report in reports.items():
            parts.append(f"{name}:\n{report if options.layers else report._summary()}")
        print("\n\n".join(parts))
    return 0 if all(report.ok for report in reports.values()) else 1


def _load(options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    # Before the slow imports, so that a bad file is refused at once.
    try:
        text = read_text(options.text)
    except ValueError as error:
        raise BadInput(error) from None

    import transformers
    from transformers.models.auto import modeling_auto

    transformers.logging.disable_progress_bar()
    safely = {"trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(options.model, **safely)
        name = (config.architectures or [""])[0]
        kind: Any = getattr(transformers, name, None)
        if not hasattr(kind, "main_input_name"):
            kind = transformers.AutoModel
        if getattr(kind, "main_input_name", "input_ids") != "input_ids":
            raise ValueError(f"{name} does not read text. Call transformer_fp8.compare on a batch.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, **safely)
        dtype = baseline_dtype(options.device)
        model = kind.from_pretrained(options.model, dtype=dtype, use_safetensors=True, **safely)
    except ImportError:
        raise
    except Exception as error:  # each library behind these calls has its own
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"cannot load {options.model!r}: {reason}") from None

    most = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 1e9)
    count = int(min(options.tokens, most))
    text = text[: count * _CHARACTERS_FOR_A_TOKEN]
    tokens = tokenizer(text, truncation=True, max_length=count, return_tensors="pt").input_ids
    if tokens.numel() < 2:
        raise BadInput(f"the text gives {tokens.numel()} tokens, and at least 2 are needed")
    predicts = (
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values(),
    )
    batch = {"input_ids": tokens}
    if name in predicts:
        batch["labels"] = tokens
    elif config.is_encoder_decoder:
        batch["decoder_input_ids"] = tokens
    return model.to(options.device), batch


def _overview(name: str, report: Report) -> Row:
    def worst(field: str) -> str:
        return f"{max((getattr(layer, field) or 0 for layer in report.layers), default=0):.1%}"

    before, after = report.reference_loss, report.candidate_loss
    cells = (
        name,
        f"{report.output_error or 0:.1%}",
        f"{after / before - 1:+.2%}" if before and after else "-",
        worst("forward_error"),
        worst("input_grad_error"),
        "rounding" if report.ok else report.findings[0].cause,
    )
    return Row(name, cells, blamed=not report.ok)


def _rank(model: Any, batch: dict[str, Any], recipe: str) -> tuple[Sensitivity | None, str]:
    """The layers' ranking, and a sentence about it."""
    try:
        ranking = sensitivity(model, **batch)
    except ValueError as error:  # a broken model, of which the reports say more
        return None, f"The layers could not be ranked: {error}"
    return ranking, (
        f"Under the {recipe} recipe, keeping {_SUGGESTED_SHARE:.0%} of the work in high precision "
        f"removes an estimated {ranking.removed(_SUGGESTED_SHARE):.0%} of what rounding costs the "
        f"{'loss' if ranking.of_loss else 'output'}. sensitivity(model, **batch)"
        f".skip({_SUGGESTED_SHARE}) names those layers."
    )


def _as_json(ranking: Sensitivity) -> dict[str, Any]:
    return {
        "of_loss": ranking.of_loss,
        "groups": [group._asdict() for group in ranking.groups],
        "curve": [
            {"share": share, "removed": ranking.removed(share), "skip": ranking.skip(share)}
            for share in SHARES
        ],
    }
