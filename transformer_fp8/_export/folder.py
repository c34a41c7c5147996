"""A checkpoint folder that appears whole or not at all, whatever other exports are doing."""

from __future__ import annotations

import contextlib
import filecmp
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from transformer_fp8._export.layout import CONFIG, GENERATION_CONFIG

_STAGING = ".partial-export-"


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A folder to write in. It is locked, which tells other exports that we are still alive."""
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{str(target)!r} is a file, not a folder")
    for place in (target, target.parent):
        _clear_abandoned(place)
    _check_no_model(target)
    # Inside a folder that exists, which may be a mount point; otherwise beside it.
    home = target if target.exists() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    folder = home / f"{_STAGING}{uuid.uuid4().hex}"
    with _locked(_lock_of(folder)):
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


@contextlib.contextmanager
def _locked(file: Path, *, wait: bool = True) -> Iterator[None]:
    """The system releases the lock of a process that is killed."""
    lock = FileLock(file)
    lock.acquire(timeout=-1 if wait else 0)
    try:
        yield
    finally:
        lock.release()
        file.unlink(missing_ok=True)


def _clear_abandoned(place: Path) -> None:
    for folder in place.glob(f"{_STAGING}*"):
        if folder.is_dir() and not folder.is_symlink():
            # Its export is alive, or it is another user's.
            with contextlib.suppress(OSError), _locked(_lock_of(folder), wait=False):
                shutil.rmtree(folder)


def _check_no_model(target: Path) -> None:
    if taken := [*target.glob(CONFIG), *target.glob("model*.safetensors*")]:
        raise FileExistsError(
            f"{str(target)!r} already holds a model ({taken[0].name}). Remove it, or export to "
            "another folder."
        )
    if (target / "adapter_config.json").exists():
        raise FileExistsError(
            f"{str(target)!r} holds an adapter, which transformers would load on top of the "
            "exported weights. Export to another folder."
        )


def check_room(folder: Path, target: Path) -> list[Path]:
    """The staged files that the target lacks. Nothing there is ever overwritten."""
    _check_no_model(target)
    new = []
    for file in (file.relative_to(folder) for file in folder.rglob("*") if file.is_file()):
        if not (target / file).exists():
            new.append(file)
        elif file.name != GENERATION_CONFIG and not _same(folder / file, target / file):
            raise FileExistsError(
                f"{str(target)!r} already holds a different {file}. Remove it, or export to "
                "another folder."
            )
    return new


def _same(ours: Path, theirs: Path) -> bool:
    return filecmp.cmp(ours, theirs, shallow=False)


def publish(folder: Path, target: Path) -> list[str]:
    """Returns the files of which the target keeps its own, different version."""
    if not target.exists():
        try:
            folder.rename(target)
            return []
        except OSError:
            if not target.is_dir():  # and otherwise someone has just made it
                raise
    with _locked(target / f"{_STAGING}publishing.lock"), contextlib.ExitStack() as undo:
        # Readers start from the config, so it comes last.
        for file in sorted(check_room(folder, target), key=lambda file: file == Path(CONFIG)):
            (target / file).parent.mkdir(exist_ok=True)
            (folder / file).rename(target / file)
            undo.callback((target / file).unlink)
        undo.pop_all()
    left = (file for file in folder.iterdir() if file.is_file())
    return [file.name for file in left if not _same(file, target / file.name)]
