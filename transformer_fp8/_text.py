"""Text to train or evaluate on: a user's file, or English that ships with Python."""

from __future__ import annotations

import codecs
from pathlib import Path
from pydoc_data.topics import topics


def read_text(path: Path | None = None) -> str:
    """Reads UTF-8 or UTF-16, with or without a BOM. Raises a one-line ValueError."""
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {str(path)!r}: {error.strerror}") from None
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{str(path)!r} is not UTF-8 or UTF-16 text (see byte {error.start})"
        ) from None
    if "\0" in text:
        raise ValueError(f"{str(path)!r} is not UTF-8 or UTF-16 text: it holds NUL characters")
    if not text.strip():
        raise ValueError(f"{str(path)!r} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" not in data:
        return "utf-8-sig"
    # UTF-8 text has no zero bytes. In UTF-16 the high bytes are the less varied ones, and are zero
    # in every space and line end.
    low, high = data[0::2], data[1::2]
    little = (len(set(high)), -high.count(0)) <= (len(set(low)), -low.count(0))
    return "utf-16-le" if little else "utf-16-be"
