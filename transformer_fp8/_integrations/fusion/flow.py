"""Where a value goes in a forward method, read from its source.

A fused path hands the stock code placeholders for tensors that it has not computed. That is safe
only if the code does nothing with them but the few things that they can do.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

# The packages whose decorators are known to pass the hidden states on untouched.
_TRUSTED_WRAPPERS = ("transformers.", "kernels.")
_SHAPE_QUERIES = ("shape", "size", "ndim", "dim", "device")


class Value(Enum):
    STREAM = auto()  # a block's residual stream: it can be added to, scaled, and asked anything
    NORMED = auto()  # a norm's output: it can go to a child, or be added to
    UNREAD = auto()  # an attention's input: it can go to a child, or give its shape


class Flow(NamedTuple):
    argument: str  # the name of the hidden states
    receivers: frozenset[str]  # the children that are given a placeholder


class _CannotFollowError(Exception):
    pass


Values = frozenset[Value]
_NONE: Values = frozenset()


class _Reader:
    def __init__(self, owner: str, norms: frozenset[str]) -> None:
        self.owner, self.norms = owner, norms
        self.receivers: set[str] = set()

    def child_name(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            return node.attr if node.value.id == self.owner else None
        return None

    def block(self, statements: list[ast.stmt], names: dict[str, Values]) -> None:
        """Updates `names`, which says what each local variable may hold."""
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    names[name] = self.expression(value, names)
                case ast.Assign(targets=[ast.Tuple(elts=targets)], value=value):
                    self.plain([value], names)
                    names.update({x.id: _NONE for x in targets if isinstance(x, ast.Name)})
                case ast.AugAssign(target=ast.Name(id=name), op=ast.Mult(), value=value):
                    self.allow(names.get(name, _NONE), Value.STREAM)
                    self.plain([value], names)
                    names[name] = _NONE
                case ast.If(test=test, body=body, orelse=orelse):
                    self.plain([test], names)
                    other = dict(names)
                    self.block(body, names)
                    self.block(orelse, other)
                    names.update({k: names.get(k, _NONE) | found for k, found in other.items()})
                case ast.Return(value=ast.expr() as value):
                    for item in value.elts if isinstance(value, ast.Tuple) else [value]:
                        self.allow(self.expression(item, names), Value.STREAM)
                case _:
                    self.plain([statement], names)

    def expression(self, node: ast.AST, names: dict[str, Values]) -> Values:
        match node:
            case ast.Name(id=name):
                return names.get(name, _NONE)
            case ast.Call(func=func) if (callee := self.child_name(func)) is not None:
                for argument in node.args + [keyword.value for keyword in node.keywords]:
                    if self.expression(argument, names):
                        self.receivers.add(callee)
                return frozenset([Value.NORMED]) if callee in self.norms else _NONE
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                found = self.expression(left, names) | self.expression(right, names)
                self.allow(found, Value.STREAM, Value.NORMED)
                return found - {Value.NORMED}
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                for operand in (left, right):
                    self.allow(self.expression(operand, names), Value.STREAM)
                return _NONE
            case ast.Attribute(value=value, attr=attribute):
                asks_shape = [Value.UNREAD] if attribute in _SHAPE_QUERIES else []
                self.allow(self.expression(value, names), Value.STREAM, *asks_shape)
                return _NONE
        self.plain(ast.iter_child_nodes(node), names)
        return _NONE

    def plain(self, nodes: Iterable[ast.AST], names: dict[str, Values]) -> None:
        for node in nodes:
            self.allow(self.expression(node, names))

    def allow(self, found: Values, *allowed: Value) -> None:
        if not found.issubset(allowed):
            raise _CannotFollowError

    def only_calls(self, function: ast.FunctionDef, replaced: set[str]) -> bool:
        """Whether it does no more with the replaced children than call them, or test for None."""
        harmless: set[ast.AST] = set()
        for node in ast.walk(function):
            match node:
                case ast.Call(func=ast.Name(id="super" | "locals")):
                    return False
                case ast.Call(func=used) | ast.Compare(left=used, ops=[ast.Is() | ast.IsNot()]):
                    harmless.add(used)
        return all(n in harmless for n in ast.walk(function) if self.child_name(n) in replaced)


def unwrapped(function: Any) -> Any:
    """The function inside its decorators, or None if one of them might do anything."""
    while hasattr(function, "__wrapped__"):
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if not home.startswith(_TRUSTED_WRAPPERS):
            return None
        function = function.__wrapped__
    return function if inspect.isfunction(function) else None


def _definition(forward: Any) -> ast.FunctionDef | None:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(unwrapped(forward)))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return None
    return definition if isinstance(definition, ast.FunctionDef) else None


@functools.lru_cache(maxsize=64)
def follow(
    forward: Any, start: Value, norms: frozenset[str], also_replaced: frozenset[str]
) -> Flow | None:
    """Follows the first argument, and what the children `norms` return. None if it cannot."""
    definition = _definition(forward)
    if definition is None or len(definition.args.args) < 2 or definition.args.posonlyargs:
        return None
    owner, argument = (parameter.arg for parameter in definition.args.args[:2])
    reader = _Reader(owner, norms)
    try:
        reader.block(definition.body, {argument: frozenset([start])})
    except _CannotFollowError:
        return None
    if not reader.only_calls(definition, reader.receivers | norms | also_replaced):
        return None
    return Flow(argument, frozenset(reader.receivers))
