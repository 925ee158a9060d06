"""Checks an op for one kind of call, and finishes its graph."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from topsc.dsl.check.binding import Binding, label
from topsc.dsl.check.checker import Checker
from topsc.dsl.check.definition import Definition
from topsc.dsl.check.matching import Scope
from topsc.dsl.check.signature import Parameter
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Custom,
    Graph,
    Input,
    Node,
    Origin,
    Output,
    Permute,
    Reshape,
    Slice,
    topological,
)
from topsc.dsl.ir.rebuilding import rebuilt
from topsc.dsl.semantics import nodes, scalars
from topsc.dsl.semantics.context import Condition, Context
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Ints,
    Mistake,
    Placed,
    Test,
    Unbound,
    UnknownList,
    Value,
    is_integer,
    is_number,
    is_tensor,
    kind_of,
)
from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula, Number
from topsc.dsl.symbolic.sizes import ONE, Size, Values, symbol
from topsc.grammar import syntax


@dataclass(frozen=True)
class InputSource:
    """Where a graph input comes from: a parameter, or item `index` of it. With no parameter it is the 0-d i64 seed."""

    parameter: str | None
    index: int | None = None


@dataclass(frozen=True)
class Result:
    """One returned item. By its kind it is `outputs[0]`, all the `outputs`, all the `numbers`, or `numbers[0]`."""

    kind: Literal["tensor", "list", "ints", "number"]
    outputs: tuple[int, ...] = ()
    numbers: tuple[Number, ...] = ()


@dataclass(frozen=True)
class Results:
    """What an op returns: a tuple of `items` if `is_tuple`, else its one item, or None if it has none."""

    items: tuple[Result, ...]
    is_tuple: bool


@dataclass(frozen=True, eq=False)
class Instance:
    """An op's graph for all calls of one `Binding.key` that keep `guards`. A bad one breaks a condition.

    It serves only calls under the default dtype `default_float`, unless that is None.
    """

    graph: Graph
    sources: tuple[InputSource, ...]
    results: Results
    conditions: tuple[Condition, ...]
    guards: tuple[Test, ...]
    default_float: DType | None = None

    def serves(self, values: Values) -> bool:
        memo: dict[Any, int] = {}
        tests: tuple[Test, ...] = (*self.guards, *(condition.relation for condition in self.conditions))
        return all(test.evaluate(values, memo) for test in tests)


def instantiate(context: Context, definition: Definition, binding: Binding, title: str) -> Instance:
    assert context.facts
    scope, sources = _scope(context, definition, binding)
    context.forms_are_complete = not any(p.kind in ("list", "ints") for p in definition.signature.parameters)
    taken = {*binding.values, *(node.name for node in sources)}
    context.seed = Input(_fresh("seed", taken), (), DType.i64)
    before, checker = dict(scope), Checker(context, definition.visible, scope)
    value = checker.run(definition)
    updates = {
        old: new
        for name, last in checker.stored.items()
        if last is not None
        for old, new in (zip(before[name], last, strict=True) if isinstance(last, list) else [(before[name], last)])
    }
    returned = next((each.value for each in definition.op.body if isinstance(each, syntax.Return)), None)
    if returned:
        check_returnable(value, returned, updates)

    outputs: list[tuple[str, Placed]] = []
    items = []
    for position, item in enumerate(value if isinstance(value, tuple) else [value] * bool(returned)):
        written = _returned_item(returned, position) if isinstance(value, tuple) else returned
        name = _variable(written) or (f"out{position}" if isinstance(value, tuple) else "out")
        parts = list(item) if isinstance(item, list | tuple) else [item]
        if is_number(item) or isinstance(item, Ints) or (parts and not is_tensor(parts[0])):
            numbers = tuple(_resolved(context, scalars.number(context, part)) for part in parts)
            items.append(Result("number" if is_number(item) else "ints", numbers=numbers))
            continue
        indices = tuple(range(len(outputs), len(outputs) + len(parts)))
        items.append(Result("tensor" if is_tensor(item) else "list", indices))
        for index, part in enumerate(parts):
            wish = name if is_tensor(item) else f"{name}{'_' * name[-1].isdigit()}{index}"
            outputs.append((_fresh(wish, taken, "_out"), part if isinstance(part, Placed) else Placed(part)))

    outputs += [
        (_fresh(f"new_{old.name}", taken), Placed(new, like=old.name, alias="into")) for old, new in updates.items()
    ]
    order = topological([*sources, *(placed.node for _, placed in outputs)])
    if context.seed in order:
        sources[context.seed] = InputSource(None)
    final = _with_one_form(context, order)
    origins: dict[Node, Origin] = {}
    for node in order:
        if node in context.origins and (final[node] not in origins or origins[final[node]].name is None):
            origins[final[node]] = context.origins[node]
    inputs: Any = tuple(final[node] for node in sources)
    graph = Graph(
        definition.name,
        inputs,
        tuple(Output(name, final[x.node], x.order, x.like, x.alias, x.exact) for name, x in outputs),
        origins,
        title,
        frozenset(node.name for node in sources if node not in updates),
    )
    results = Results(tuple(items), isinstance(value, tuple))
    guards: tuple[Test, ...] = (*context.facts.guards, *context.real_guards)
    default_float = context.settings.default_float if context.read_default_float else None
    return Instance(graph, tuple(sources.values()), results, tuple(context.conditions.values()), guards, default_float)


def _fresh(wish: str, taken: set[str], suffix: str = "_") -> str:
    name, attempt = wish, 0
    while name in taken:
        name, attempt = f"{wish}{suffix}{attempt or ''}", attempt + 1
    taken.add(name)
    return name


def _returned_item(returned: syntax.Expression | None, position: int) -> syntax.Expression | None:
    return returned.items[position] if isinstance(returned, syntax.Tuple) and position < len(returned.items) else None


def _variable(node: syntax.Expression | None) -> str | None:
    match node:
        case syntax.Name():
            return node.name
        case syntax.Call(function=syntax.Name(name="layout" | "view" | "exact"), arguments=[inner, *_]):
            return _variable(inner)
    return None


def _scope(context: Context, definition: Definition, binding: Binding) -> tuple[Scope, dict[Input, InputSource]]:
    signature = definition.signature
    scope: Scope = {name: symbol(name) if name in binding.values else Unbound() for name in signature.sizes}
    scope |= {name: binding.dtypes.get(name, Unbound()) for name in signature.dtypes}
    scope["..."] = Unbound()
    for parameter in signature.parameters:
        scope.setdefault(parameter.name, _non_tensor(definition, parameter, binding.arguments[parameter.name]))
    sources: dict[Input, InputSource] = {}
    for parameter, index, tensor in binding.tensors():
        pattern, rank = parameter.pattern, len(tensor.shape)
        names = [signature.axis_name(parameter.name, index, i) for i in range(rank)]
        if pattern and pattern.ellipsis is not None and isinstance(scope["..."], Unbound):
            scope["..."] = context.ellipsis = tuple(map(symbol, names[pattern.ellipsis :][: rank - len(pattern.axes)]))
        middle = iter(context.ellipsis)
        full, stored = [], []
        for i, axis in enumerate(pattern.spread(rank) if pattern else [None] * rank):
            if axis and axis.size is not None:
                full.append(axis.size)
            else:
                full.append(next(middle) if pattern and not axis else symbol(names[i], "flexible"))
            repeats = axis and axis.or_one and full[-1].evaluate(binding.values) != tensor.shape[i]
            stored.append(ONE if repeats else full[-1])
        if not pattern:
            context.elastic |= {name for extent in full for name in extent.symbols()}
        node = Input(signature.item_name(parameter.name, index), tuple(stored), tensor.dtype)
        sources[node] = InputSource(parameter.name, index)
        value = nodes.expand(node, tuple(full))
        context.origins[node] = Origin(node.name, parameter.span)
        context.names[value] = label(parameter.name, index)
        if index is None:
            scope[parameter.name] = value
        else:
            scope[parameter.name].append(value)
    return scope, sources


def _non_tensor(definition: Definition, parameter: Parameter, argument: Any) -> Value:
    name = parameter.name
    if argument is None:
        return None
    if parameter.kind == "ints" and isinstance(argument, list):
        names = (definition.signature.item_name(name, i) for i in range(len(argument)))
        return Ints(symbol(n, "signed" if entry < 0 else "entry") for n, entry in zip(names, argument, strict=True))
    if parameter.takes_one_int:
        return symbol(name, "signed")
    return FloatSymbol(name) if parameter.kind == "float" else [] if parameter.kind == "list" else argument


def check_returnable(value: Value, returned: syntax.Expression, changed: Container[Node] = ()) -> None:
    """An op that is called from Python returns tensors, lists of tensors, lists of ints and numbers."""
    items = value if isinstance(value, tuple) else [value]
    parts = [part for item in items for part in (item if isinstance(item, list | tuple) else [item])]
    stored = {
        part.node if isinstance(part, Placed) else part for part in parts if is_tensor(part) and not _is_view(part)
    }
    for position, item in enumerate(items):
        span = ((isinstance(value, tuple) and _returned_item(returned, position)) or returned).span
        inner = item if isinstance(item, list | tuple) else [item]
        if item is UNKNOWN or isinstance(item, UnknownList) or is_number(item) or any(p is UNKNOWN for p in inner):
            continue
        if not (all(map(is_tensor, inner)) or all(map(is_integer, inner))):
            what = kind_of(item) + (f" of {_kinds(inner)}" if inner is item else "")
            raise Mistake(f"an op cannot return {what}", "it returns tensors, lists of tensors and ints", span=span)
        if any(_is_view(part) and not _may_be_view(part.node, stored) for part in inner):
            hint = (
                "only slices, reshapes, permutations and broadcasts can be views; drop view(), or return the whole too"
            )
            raise Mistake("this is not a view of an input or of another result", hint, span=span)
        viewed = topological((part.node for part in inner if _is_view(part)), stored.__contains__)
        if any(node in changed and node not in stored for node in viewed):
            raise Mistake(
                "a mut parameter's first value is overwritten, so it cannot be viewed", "drop view()", span=span
            )


def _kinds(items: Iterable[Value]) -> str:
    return " and ".join(sorted({kind_of(item).split()[-1] + "s" for item in items}))


def _is_view(value: Value) -> bool:
    return isinstance(value, Placed) and value.alias == "must"


def _may_be_view(node: Node, stored: set[Node]) -> bool:
    """False where no strides could do. The code generator has the last word, since it sees the call's strides."""
    bases = {base.x if isinstance(base, Reshape | Permute) else base for base in stored} | stored
    while node not in bases and isinstance(node, Reshape | Permute | Slice | Broadcast):
        node = node.x
    return node in bases or isinstance(node, Input | Concat)


def _resolved(context: Context, field: Any) -> Any:
    if isinstance(field, Size):
        return context.resolve(field)
    if isinstance(field, Formula):
        return Formula(field.op, _resolved(context, field.args))
    return tuple(_resolved(context, item) for item in field) if isinstance(field, tuple) else field


def _with_one_form(context: Context, order: list[Node]) -> dict[Node, Node]:
    """Each node again, with one form for the sizes that the conditions make equal."""
    if not (context.equal_to or context.exact):
        return {node: node for node in order}
    final: dict[Node, Node] = {}

    @functools.cache  # the results of one function are known by their rule
    def resolved_rule(rule: Graph) -> Graph:
        new: Any = _with_one_form(context, topological([*rule.inputs, *(output.node for output in rule.outputs)]))
        return replace(rebuilt(rule, new), inputs=tuple(new[node] for node in rule.inputs))

    for node in order:
        made = type(node)(*(_resolved(context, field) for field in node.with_operands(final.__getitem__).fields))
        if isinstance(made, Reshape):
            made = nodes.reshape(made.x, made.shape)
        elif isinstance(made, Broadcast):
            made = nodes.expand(made.x, made.shape)
        elif isinstance(made, Slice):
            made = nodes.cut(made.x, made.axis, made.start, made.extent, made.step)
        elif isinstance(made, Custom):
            made = Custom(made.x, made.args, resolved_rule(made.rule), made.number)
        final[node] = made
    return final
