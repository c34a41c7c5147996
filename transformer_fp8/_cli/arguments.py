"""What several commands' options share."""

from __future__ import annotations

import argparse
from pathlib import Path

from transformer_fp8._estimate.cards import CARDS, Card


class BadInput(Exception):
    """Ends the command with one line, and the exit status 2."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def card(text: str) -> Card:
    if text.upper() not in CARDS:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(CARDS)}, not {text!r}")
    return CARDS[text.upper()]


def output_file(text: str) -> Path:
    """Checked up front, so that a long run's results are not lost at its end."""
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return Path(text)
