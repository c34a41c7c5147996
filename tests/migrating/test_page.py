"""docs/migrating.md names every option and class that we refuse."""

import ast
import importlib
import pkgutil
import re

from backends import ROOT

import transformer_fp8 as te
from transformer_fp8._core import options

PAGE = (ROOT / "docs/migrating.md").read_text()
# They refuse options of transformers' and torch's, which have pages of their own.
OTHER_INTERFACES = {"_integrations", "_export"}


def absent(names):
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", PAGE))))
    return sorted(set(names) - quoted)


def options_in_refusals():
    """The keywords that any `NotImplementedError(...)` in the package quotes or begins with."""
    for file in (ROOT / "transformer_fp8").rglob("*.py"):
        if OTHER_INTERFACES.isdisjoint(file.relative_to(ROOT).parts):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "NotImplementedError":
                    yield from re.findall(r"(\w+)=|['\"](\w+_\w+) ", ast.unparse(node))


def test_it_names_the_options_that_are_taken_only_at_their_defaults():
    assert absent([*options._UNSUPPORTED, "fp8_dpa", "fp8_mha", "capturable", "amsgrad"]) == []


def test_it_names_the_options_that_are_refused_elsewhere():
    names = {keyword or subject for keyword, subject in options_in_refusals()}
    assert {"interval", "inference_params", "distribute_saved_activations"} <= names
    assert absent(names) == []


def test_it_names_every_module_and_placeholder_of_the_surface():
    found = [*pkgutil.walk_packages(te.pytorch.__path__, "transformer_fp8.pytorch.")]
    modules = [te.common.recipe, *(importlib.import_module(each.name) for each in found)]
    assert absent(module.__name__.rpartition(".")[2] for module in modules) == []
    assert absent({name for module in modules for name in module.__all__} - set(te.__all__)) == []
