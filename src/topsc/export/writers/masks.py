"""Finds the scalar conditions that a kernel spreads over a tile.

Triton's interpreter spreads a comparison of scalars in its operands' dtype, and then refuses it as a mask. A
`tl.where(condition, True, False)` around it gives it the right dtype there, and compiles to nothing.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

_MASK_PLACES = {"tl.load": 1, "tl.store": 2, "tl.atomic_add": 2}
_REDUCTIONS = ("sum", "max", "min", "reduce", "_or_nan", "_fold")
_LOGICAL = (ast.BitAnd, ast.BitOr, ast.BitXor)


def spread_conditions(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """What might be a scalar counts as one, since the cure is harmless on a tile."""
    kinds = _Kinds(function)
    for node in ast.walk(function):
        pairs: list[tuple[ast.expr, ast.expr]] = []
        if isinstance(node, ast.BinOp) and isinstance(node.op, _LOGICAL):
            pairs = [(node.left, node.right), (node.right, node.left)]
        elif isinstance(node, ast.Call) and (place := _MASK_PLACES.get(ast.unparse(node.func))):
            masks = [*node.args[place : place + 1], *(each.value for each in node.keywords if each.arg == "mask")]
            pairs = [(mask, node.args[0]) for mask in masks]
        for condition, other in pairs:
            if kinds.is_condition(condition) and not kinds.is_tile(condition) and kinds.is_tile(other):
                yield condition


class _Kinds:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.tiles: set[str] = set()
        self.conditions: set[str] = set()
        others: set[str] = set()
        assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
        for node in sorted(assignments, key=lambda node: node.lineno):
            names = {name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name)}
            if self.is_tile(node.value):
                self.tiles |= names
            (self.conditions if self.is_condition(node.value) else others).update(names)
        self.conditions -= others

    def is_tile(self, node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return name in self.tiles
            case ast.Subscript() | ast.List([_, *_]) | ast.Attribute(ast.Name("tl"), "arange"):
                return True
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name.endswith(_REDUCTIONS):
                return False
        return any(map(self.is_tile, ast.iter_child_nodes(node)))

    def is_condition(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name):
                return name in self.conditions
            case ast.UnaryOp(ast.Invert(), operand):
                return self.is_condition(operand)
            case ast.BinOp(left, op, right) if isinstance(op, _LOGICAL):
                return self.is_condition(left) and self.is_condition(right)
        return isinstance(node, ast.Compare)
