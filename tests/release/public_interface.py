"""Lists the public names, signatures and flags, and finds where a later list breaks an earlier."""

import argparse
import enum
import importlib
import inspect
import runpy
import sys
from unittest import mock

MODULES = [
    "transformer_fp8",
    "transformer_fp8.recipe",
    "transformer_fp8.testing",
    "transformer_fp8.hf",
    "transformer_fp8.utils",
    "transformer_fp8.distributed",
    "transformer_fp8.pytorch",
    "transformer_fp8.pytorch.distributed",
    "transformer_fp8.pytorch.attention",
    "transformer_fp8.common.recipe",
]
REQUIRED = "<required>"
_BY_POSITION = ("positional_only", "positional_or_keyword")
_VARIADIC = {"var_positional": "*", "var_keyword": "**"}


def _is_public(name):
    return not name.startswith("_")


def _spelled(default):
    if default is inspect.Parameter.empty:
        return REQUIRED
    if isinstance(default, enum.Enum):
        return f"{type(default).__name__}.{default.name}"
    return repr(default)


def signature(function):
    """[name, kind, default] in order. No caller sees the names of *args and **kwargs."""
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        kind = parameter.kind.name.lower()
        if kind in _VARIADIC:
            parameters.append([_VARIADIC[kind], kind, None])
        elif _is_public(name):
            parameters.append([name, kind, _spelled(parameter.default)])
    return {"parameters": parameters}


def _members(path, kind):
    """Methods and properties of ours. Those inherited from other libraries are theirs to change."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] != "transformer_fp8":
            continue
        for name in filter(_is_public, vars(base)):
            member = getattr(kind, name, None)
            if inspect.isfunction(member) or inspect.ismethod(member):
                found[f"{path}.{name}"] = signature(member)
            elif isinstance(member, property | enum.Enum):
                found[f"{path}.{name}"] = {}
    return found


def names():
    found, first_paths = {}, {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            first = first_paths.setdefault(id(value), path)
            if first != path:
                found[path] = {"same_as": first}
            elif callable(value) and not isinstance(value, enum.EnumMeta):
                found[path] = signature(value)
            else:
                found[path] = {}
            if first == path and isinstance(value, type):
                found |= _members(path, value)
    return found


def attributes(results):
    """What can be asked of the objects that public functions return."""
    found = {}
    for path, result in results.items():
        fields = getattr(result, "_fields", None) or vars(result)
        found |= {f"{path}.{name}": {} for name in filter(_is_public, fields)}
        found |= _members(path, type(result))
    return found


class _ParserBuilt(Exception):
    pass


def _flags_of(command, run):
    def stop(parser, *_):
        raise _ParserBuilt(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        mock.patch.object(sys, "argv", [command]),
    ):
        try:
            run()
        except _ParserBuilt as built:
            return _flags_in(command, built.args[0])
    raise AssertionError(f"{command} parsed no arguments")


def _flags_in(command, parser):
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= _flags_in(f"{command} {name}", subparser)
            continue
        entry = {"nargs": action.nargs, "required": action.required and action.nargs != "*"}
        # The default device is whichever the machine has.
        if action.dest != "device":
            entry["default"] = str(action.default)
        for flag in action.option_strings or [action.dest]:
            found[f"{command} {flag}"] = entry
            found |= {f"{command} {flag} {choice}": {} for choice in action.choices or ()}
    return found


def flags(checkout):
    found = _flags_of(
        "transformer-fp8", lambda: runpy.run_module("transformer_fp8", run_name="__main__")
    )
    for script in sorted((checkout / "examples").glob("*.py")):
        command = f"examples/{script.name}"
        found[command] = {}
        if "argparse" in script.read_text():
            found |= _flags_of(
                command, lambda script=script: runpy.run_path(str(script), run_name="__main__")
            )
    return found


def _still_fits(released, current):
    """New parameters may come anywhere that shifts no positional one, if they have a default."""
    released_names = {name for name, _, _ in released}
    kept = [parameter for parameter in current if parameter[0] in released_names]
    added = [parameter for parameter in current if parameter[0] not in released_names]
    # A required parameter may gain a default.
    defaults = {name: default for name, _, default in kept}
    released = [
        [name, kind, defaults.get(name) if default == REQUIRED else default]
        for name, kind, default in released
    ]
    positional = [parameter for parameter in released if parameter[1] in _BY_POSITION]
    swallows_positions = "*" in released_names
    return (
        kept == released
        and current[: len(positional)] == positional
        and all(default != REQUIRED for _, _, default in added)
        and not (swallows_positions and any(kind in _BY_POSITION for _, kind, _ in added))
    )


def breaks(released, current):
    """A line for each entry of `released` that `current` does not honour."""
    lines = []
    for path, before in released.items():
        now = current.get(path)
        if now is None:
            lines.append(f"{path} is gone")
            continue
        if "parameters" in before and "parameters" in now:
            honoured = _still_fits(before["parameters"], now["parameters"])
        else:
            honoured = before == now
        if not honoured:
            lines.append(f"{path} was {before}, and is {now}")
    return lines
