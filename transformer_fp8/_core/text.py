"""Text to train or evaluate on: a user's file, or English that ships with Python."""

from __future__ import annotations

import os
from pathlib import Path
from pydoc_data.topics import topics

# The text is held whole, by every rank.
_MOST_BYTES = 256 * 2**20
# Single-byte code pages are too alike to tell apart: French in cp1252 would be read as Baltic.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be"]
# Twice the library's default, which takes some source code in UTF-16 for noise.
_MOST_NOISE = 0.4


def read_text(path: str | os.PathLike[str] | None = None) -> str:
    """Reads a text to train or evaluate on.

    Args:
        path: A file of up to 256 MiB in UTF-8 or UTF-16, with or without a byte-order mark. None
            gives Python's help topics, which are English and need no download.

    Raises:
        ValueError: If the file is unreadable, too large, empty or not such a text. The message is
            one line.
    """
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    # Only a user's file needs it, so a bare checkout runs without it.
    import charset_normalizer

    name = repr(os.fspath(path))
    match = charset_normalizer.from_bytes(
        _read_bytes(Path(path), name), cp_isolation=_ENCODINGS, threshold=_MOST_NOISE
    ).best()
    if match is None:
        raise ValueError(f"{name} does not read as UTF-8 or UTF-16 text: save it as UTF-8")
    text = str(match).removeprefix("\ufeff")
    if "\0" in text:
        raise ValueError(f"{name} holds NUL characters: if it is text, save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, name: str) -> bytes:
    limit = f"the limit of {_MOST_BYTES // 2**20} MiB for a text: pass a part of it"
    try:
        if (size := path.stat().st_size) > _MOST_BYTES:
            raise ValueError(f"{name} has {size:,} bytes, over {limit}")
        # A pipe or a device states no size, and may never end.
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{name} goes on past {limit}")
    return data
