"""Every public option has a line in its docstring, and every public name is in the reference."""

import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import backends
import pytest

import transformer_fp8 as te
from transformer_fp8._attention.tokens import take_lengths

try:
    import docstring_parser
except ImportError:  # the checks on a GPU collect this file too
    backends.missing("docstring-parser")

REFERENCE = Path(__file__).parents[1] / "docs/api.md"
# PyTorch's docstrings for these say nothing about ours.
ALWAYS_OUR_OWN = ("forward", "reset_parameters")


def public_modules():
    names = [module.name for module in pkgutil.iter_modules(te.__path__)]
    modules = [te]
    for name in (name for name in names if not name.startswith("_")):
        module = importlib.import_module(f"transformer_fp8.{name}")
        inside = pkgutil.walk_packages(vars(module).get("__path__", []), f"{module.__name__}.")
        modules += [module, *(importlib.import_module(each.name) for each in inside)]
    return modules


def is_ours(item):
    return item.__module__.startswith("transformer_fp8")


def is_placeholder(item):
    """One of Transformer Engine's classes that can be imported, and raises when it is used."""
    return inspect.isclass(item) and item.__new__.__module__ == (
        "transformer_fp8._integrations.transformer_engine.unoffered"
    )


def public_names():
    """Each function and class, with the first name under which it is found."""
    found = {}
    for module in public_modules():
        for name in module.__all__:
            item = getattr(module, name)
            if callable(item) and not is_placeholder(item):
                found.setdefault(item, f"{module.__name__}.{name}")
    del found[te.pytorch.module.base.TransformerEngineBaseModule]  # only for isinstance
    return found


def public_methods(kind):
    """Those that we wrote, less the overrides that leave the explaining to another library."""
    foreign = [base for base in kind.__mro__ if not is_ours(base)]
    for name, method in inspect.getmembers(kind, inspect.isroutine):
        if name.startswith("_") or not inspect.isfunction(method) or not is_ours(method):
            continue
        overrides = any(hasattr(base, name) for base in foreign)
        if method.__doc__ or name in ALWAYS_OUR_OWN or not overrides:
            yield name, method


def public_callables():
    found = dict(NAMES)
    for kind in filter(inspect.isclass, NAMES):
        for name, method in public_methods(kind):
            found.setdefault(method, f"{NAMES[kind]}.{name}")
    return found


def parameters(item):
    if isinstance(item, enum.EnumMeta):
        return list(item.__members__)
    names = inspect.signature(item).parameters
    return [name for name in names if name != "self" and not name.startswith("_")]


SECTIONS = {"Args": "param", "Attributes": "param", "Keyword Args": "keyword"}
PARSER = docstring_parser.google.GoogleParser(
    [
        docstring_parser.google.Section(title, key, docstring_parser.google.SectionType.MULTIPLE)
        for title, key in SECTIONS.items()
    ]
)


def explained(item, kind="param"):
    """The names that have a line, under "Args" or "Attributes", or else under "Keyword Args"."""
    lines = [line for line in PARSER.parse(item.__doc__).meta if line.args[0] == kind]
    return [line.args[1].lstrip("*") for line in lines if line.description]


NAMES = public_names()
CALLABLES = public_callables()


@pytest.mark.parametrize("item", CALLABLES, ids=CALLABLES.values())
def test_each_parameter_has_a_line_and_each_line_a_parameter(item):
    assert item.__doc__, "it has no docstring"
    assert sorted(explained(item)) == sorted(parameters(item))
    if explained(item, "keyword"):
        kinds = [parameter.kind for parameter in inspect.signature(item).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD in kinds


def test_attention_explains_exactly_the_length_keywords_that_it_takes():
    class Recorder(dict):
        def pop(self, name, default):
            self[name] = default

    taken = Recorder()
    take_lengths(taken)
    assert set(explained(te.DotProductAttention.forward, "keyword")) == set(taken)


@pytest.mark.parametrize("layer", [te.MultiheadAttention, te.TransformerLayer])
def test_layers_explain_the_keywords_that_they_pass_on_to_attention(layer):
    core = te.DotProductAttention.forward
    # The layer supplies the operands, and has its own names for their layout and the mask type.
    supplied = {"query_layer", "key_layer", "value_layer", "qkv_layer", "kv_layer"}
    supplied |= {"qkv_interleave_dim", "qkv_format", "attn_mask_type", "other"}
    passed_on = {*explained(core), *explained(core, "keyword")} - supplied
    assert set(explained(layer.forward, "keyword")) == passed_on - set(parameters(layer.forward))


def test_the_reference_lists_every_public_name():
    paths = re.findall(r"^\.\. auto\w+:: (\S+)", REFERENCE.read_text(), re.MULTILINE)
    listed = {pkgutil.resolve_name(path.replace("::", ".")) for path in paths}
    assert [name for item, name in NAMES.items() if item not in listed] == []
