"""Sizes under `torch.compile(dynamic=True)` and `torch.export`, where a shape's entries are symbolic.

The call is bound with the numbers that it has now. Its symbols are then solved again from the symbolic shapes, and
all that binding relied on is asked of those, which makes it a guard of the traced graph.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from topsc.dsl.check.spec import Call, Spec
from topsc.dsl.symbolic.sizes import ONE, ZERO, Size, Values
from topsc.grammar.errors import ShapeError
from topsc.runtime.host import private


def values(spec: Spec, call: Call, given: Mapping[str, Any]) -> Values:
    """The call's values, each as an expression in the symbolic sizes of its arguments."""
    instance, signature = call.instance, spec.definition.signature
    solved: dict[str, Any] = {}
    for parameter in spec.parameters:
        value = given[parameter.name]
        if parameter.kind == "ints" and isinstance(value, list):
            for index, entry in enumerate(value):
                bool(entry < 0)  # the graph depends on which entries are negative
                solved[signature.item_name(parameter.name, index)] = entry
        elif parameter.kind in ("int", "ints") and value is not None:
            solved[parameter.name] = value

    patterns = {parameter.name: parameter.pattern for parameter in spec.parameters}
    equations: list[tuple[Size, Any]] = []
    for node, source in zip(instance.graph.inputs, instance.sources, strict=True):
        if source.parameter is None:
            continue
        shape = (given[source.parameter] if source.index is None else given[source.parameter][source.index]).shape
        equations += zip(node.shape, shape, strict=True)
        # The graph has one name for sizes that must be equal, but the conditions that say so have both.
        declared = pattern.spread(len(shape)) if (pattern := patterns[source.parameter]) else [None] * len(shape)
        for place, (axis, extent) in enumerate(zip(declared, shape, strict=True)):
            if (name := signature.axis_name(source.parameter, source.index, place)) in call.values:
                solved[name] = extent
            elif axis and axis.size is not None and axis.size.evaluate(call.values) == private.hint(extent):
                equations.append((axis.size, extent))

    _solve(equations, solved, call.values)
    found = {**call.values, **solved}
    relations = [*instance.guards, *(condition.relation for condition in instance.conditions)]
    if not (all(size.evaluate(found) == n for size, n in equations) and all(r.evaluate(found) for r in relations)):
        raise ShapeError(f"{spec.name}: its sizes cannot be worked out from symbolic shapes; trace it with static ones")
    return found


def is_symbolic(given: Mapping[str, Any]) -> bool:
    items = [item for value in given.values() for item in (value if isinstance(value, list) else [value])]
    numbers = (n for item in items for n in (item.shape if isinstance(item, torch.Tensor) else [item]))
    return torch.SymInt in map(type, numbers)


def _solve(equations: list[tuple[Size, Any]], solved: dict[str, Any], now: Values) -> None:
    """Takes each equation once it has one unknown, in which it is linear. What is left keeps its present value."""
    waiting = defaultdict(list)
    for equation in equations:
        for symbol in equation[0].symbols():
            waiting[symbol.name].append(equation)
    pending = sorted(equations, key=lambda equation: equation[0].as_symbol is not None)
    while pending:
        size, actual = pending.pop()
        unknown = [symbol for symbol in size.symbols() if symbol.name not in solved]
        if len(unknown) != 1:
            continue
        (symbol,) = unknown
        start = size.substitute({symbol: ZERO})
        slope = size.substitute({symbol: ONE}) - start
        step = slope.evaluate(now)
        if step and start.evaluate(now) + step * now[symbol.name] == size.evaluate(now):
            rest = actual - start.evaluate(solved)
            solved[symbol.name] = rest if slope == 1 else rest // slope.evaluate(solved)
            pending = waiting[symbol.name] + pending
