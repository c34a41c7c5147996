"""`alias_transformer_engine`: our modules and a distribution's metadata, under the other name."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.metadata
import importlib.resources
import importlib.util
import pkgutil
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from transformer_fp8._integrations.transformer_engine import conversion, layers

_THEIRS, _OURS = "transformer_engine", "transformer_fp8"
_SUBPACKAGES = ("common", "pytorch")
# The release whose interface we follow. Programs choose their keywords by it.
_VERSION = "2.20.0+transformer.fp8"


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_THEIRS}\nVersion: {_VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": _THEIRS}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return importlib.resources.files(_OURS) / str(path)


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        name = getattr(context, "name", None) or _THEIRS
        # A search of particular folders is for what is installed there.
        searches_everywhere = getattr(context, "path", sys.path) == sys.path
        if searches_everywhere and re.sub(r"[-_.]+", "_", name).lower() == _THEIRS:
            yield _Distribution()


def alias_transformer_engine() -> None:
    """Makes `import transformer_engine` find this library, for the rest of this process.

    Call it before anything imports or looks for Transformer Engine. Accelerate's
    `mixed_precision="fp8"` and Lightning's `precision="transformer-engine"` then run on our layers.
    Calling it again does nothing.

    Raises:
        RuntimeError: If Transformer Engine is installed.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if (place := _real_one()) is not None:
        raise RuntimeError(
            f"Transformer Engine is installed ({place}), and an alias would mix the two libraries. "
            "Uninstall it, or import transformer_fp8 by its own name."
        )
    root = _new_module(_THEIRS, is_package=True)
    vars(root).update({name: _mirror(f"{_OURS}.{name}") for name in _SUBPACKAGES})
    vars(root)["__version__"] = _VERSION
    conversion.watch()
    sys.meta_path.append(_Finder())


def _real_one() -> str | None:
    if _THEIRS in sys.modules:
        return repr(sys.modules[_THEIRS])
    # A mere folder of that name has no origin.
    if (spec := importlib.util.find_spec(_THEIRS)) and spec.origin:
        return spec.origin
    installed = importlib.metadata.distributions(name=_THEIRS)
    return next((f"version {distribution.version}" for distribution in installed), None)


def _new_module(name: str, is_package: bool) -> types.ModuleType:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=is_package)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return sys.modules[name]


def _mirror(name: str) -> types.ModuleType:
    """A copy of our public module and those inside it, with the alias's classes for layers."""
    ours = importlib.import_module(name)
    folders = vars(ours).get("__path__", [])
    mirror = _new_module(_THEIRS + name.removeprefix(_OURS), is_package=bool(folders))
    names = vars(mirror)
    names |= {public: layers.aliased(getattr(ours, public)) for public in ours.__all__}
    names |= {
        key: vars(ours)[key] for key in ("__all__", "__doc__", "__getattr__") if key in vars(ours)
    }
    names |= {each.name: _mirror(f"{name}.{each.name}") for each in pkgutil.iter_modules(folders)}
    return mirror
