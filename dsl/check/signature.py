"""An op's header, read: its parameters, their shapes as patterns, and the order in which sizes are solved."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics import hints, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.promotion import DTYPE_NAMES, torch_dtype
from topsc.dsl.semantics.values import Mistake, Undecided, Value, is_integer, kind_of, too_large
from topsc.dsl.symbolic.sizes import ONE, ZERO, Size, Symbol, size, symbol
from topsc.grammar import limits, syntax
from topsc.grammar.source import Span

ParameterKind = Literal["tensor", "list", "int", "ints", "float", "bool", "dtype", "str"]
_KINDS = ("tensor", "list", "int", "ints", "float", "bool", "dtype", "str")
_LIKE_A_DTYPE = re.compile(r"(b?fp?|b?float|u?int|[iu]|complex)\d{1,3}(e\d.*|_.*)?")
_DEFAULTS: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "dtype": (DType,),
    "str": (str,),
    "ints": (int,),
}


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a declared shape. `size` is None for `_`, and `or_one` marks `B|1`."""

    size: Size | None
    span: Span
    or_one: bool = False

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(s.name for s in self.size.symbols()) if self.size is not None else frozenset()

    @cached_property
    def linear(self) -> dict[str, tuple[Size, Size]]:
        """For each name that the axis can be solved for, `a` and `b` such that its size is `a * name + b`."""
        found = {}
        for name in self.names:
            assert self.size is not None
            rest = self.size.substitute({Symbol(name): ZERO})
            slope = self.size.substitute({Symbol(name): ONE}) - rest
            if slope != 0 and slope * symbol(name) + rest == self.size:
                found[name] = slope, rest
        return found

    @property
    def text(self) -> str:
        return " ".join(self.span.text.split())


@dataclass(frozen=True, eq=False)
class Pattern:
    """A declared shape. `ellipsis` is the place of its `...` among the other axes."""

    axes: tuple[Axis, ...]
    ellipsis: int | None

    def fits(self, rank: int) -> bool:
        return rank == len(self.axes) or (self.ellipsis is not None and rank > len(self.axes))

    def spread(self, rank: int) -> Sequence[Axis | None]:
        """What is declared of each axis of a tensor of that rank; None for those of `...`."""
        if self.ellipsis is None:
            return self.axes
        return [*self.axes[: self.ellipsis], *[None] * (rank - len(self.axes)), *self.axes[self.ellipsis :]]

    @property
    def texts(self) -> tuple[str, ...]:
        rank = len(self.axes) + (self.ellipsis is not None)
        return tuple(axis.text if axis else "..." for axis in self.spread(rank))

    def __str__(self) -> str:
        return f"[{', '.join(self.texts)}]"


@dataclass(frozen=True)
class Parameter:
    """A parameter, or a declared result. `default` is plain data. `dtype` is a DType, or a name such as "T"."""

    name: str
    kind: ParameterKind
    has_default: bool = False
    default: Any = None
    pattern: Pattern | None = field(default=None, repr=False)
    dtype: DType | str | None = None
    span: Span | None = field(default=None, repr=False)
    mutable: bool = field(default=False, repr=False)

    @property
    def shape(self) -> tuple[str, ...] | None:
        """The declared axes, as text."""
        return self.pattern.texts if self.pattern else None

    @property
    def optional(self) -> bool:
        return self.has_default and self.default is None

    @property
    def takes_one_int(self) -> bool:
        """An `ints` whose default is one int takes one too, as an `axis` does."""
        return self.kind == "int" or (self.kind == "ints" and type(self.default) is int)

    @property
    def type_text(self) -> str:
        return f"{'list' if self.kind == 'list' else self.dtype or ''}{self.pattern}" if self.pattern else self.kind

    def __str__(self) -> str:
        default = self.default
        text = (
            str(default).lower()
            if isinstance(default, bool)
            else f'"{default}"'
            if isinstance(default, str)
            else default
        )
        return f"{'mut ' * self.mutable}{self.name}: {self.type_text}" + (f" = {text}" if self.has_default else "")


@dataclass(frozen=True, eq=False)
class Signature:
    """`sizes` and `dtypes` are the names in the parameters' types. `results` is None if they are not declared."""

    parameters: tuple[Parameter, ...]
    results: tuple[Parameter, ...] | None
    returns_tuple: bool
    sizes: tuple[str, ...]
    dtypes: tuple[str, ...]

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset([*self.sizes, *self.dtypes, *(parameter.name for parameter in self.parameters)])

    @cached_property
    def has_ellipsis(self) -> bool:
        return any(p.pattern and p.pattern.ellipsis is not None for p in self.parameters)

    @cached_property
    def mutable(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters if parameter.mutable)

    @cached_property
    def _stems(self) -> dict[str, str]:
        """For each parameter, a start for the names of its items and axes that makes them differ from all others."""
        stems: dict[str, str] = {}
        taken = {match[1] for name in self.names if (match := re.fullmatch(r"(.+)_size\d+", name))}
        numbered = {match[1] for name in self.names if (match := re.fullmatch(r"(.+?)\d+(_size\d+)?", name))}
        for parameter in self.parameters:
            has_items = parameter.kind in ("list", "ints")
            stem = parameter.name + "_" * (has_items and parameter.name[-1].isdigit())
            while stem in taken or (has_items and stem in numbered) or (stem != parameter.name and stem in self.names):
                stem += "_"
            stems[parameter.name] = stem
            taken.add(stem)
        return stems

    def item_name(self, parameter: str, index: int | None) -> str:
        return parameter if index is None else f"{self._stems[parameter]}{index}"

    def axis_name(self, parameter: str, index: int | None, axis: int) -> str:
        return f"{self._stems[parameter]}{'' if index is None else index}_size{axis}"


def solving_order(axes: Sequence[Axis], known: Iterable[str]) -> list[tuple[int, str]]:
    """Which axis gives which size. Bare names go first, and a factor that may be 0, or a `B|1`, last."""
    solved, order = set(known), []
    for position, axis in enumerate(axes):
        if not axis.or_one and axis.size is not None and (bare := axis.size.as_symbol) and bare.name not in solved:
            solved.add(bare.name)
            order.append((position, bare.name))
    waiting = {axis: position for position, axis in reversed(list(enumerate(axes))) if axis.names - solved}
    while ready := [
        (axis.or_one, axis.linear[name][0].constant is None, position, name)
        for axis, position in waiting.items()
        for name in axis.linear
        if axis.names - solved == {name}
    ]:
        safe = [entry for entry in ready if not any(entry[:2])]
        for _, _, position, name in sorted(safe) or [min(ready)]:
            if name not in solved:
                solved.add(name)
                order.append((position, name))
    return order


def read(op: syntax.Op, constant: Callable[[syntax.Expression], Value], mistakes: list[Mistake]) -> Signature:
    """`constant` works out a default. The signature is of no use if anything was added to `mistakes`."""
    parameters: dict[str, Parameter] = {}
    for written in op.parameters:
        try:
            if written.name in parameters:
                raise Mistake(f"there are two parameters called {written.name}", span=written.span)
            parameters[written.name] = _parameter(written, constant)
        except Mistake as mistake:
            mistakes.append(mistake)
    several = isinstance(op.result, syntax.Tuple)
    types = op.result.items if isinstance(op.result, syntax.Tuple) else [op.result] if op.result else []
    results = []
    for i, node in enumerate(types):
        try:
            kind, pattern, dtype = _type(node)
            results.append(
                Parameter(f"result {i}" if several else "the result", kind, False, None, pattern, dtype, node.span)
            )
        except Mistake as mistake:
            mistakes.append(mistake)
    axes = [axis for p in parameters.values() if p.pattern for axis in p.pattern.axes]
    signature = Signature(
        tuple(parameters.values()),
        tuple(results) if op.result else None,
        several,
        tuple(dict.fromkeys(name for axis in axes for name in sorted(axis.names))),
        tuple(dict.fromkeys(p.dtype for p in parameters.values() if isinstance(p.dtype, str))),
    )
    if not mistakes:
        mistakes.extend(_check_names(signature, axes))
    return signature


def _parameter(written: syntax.Parameter, constant: Callable[[syntax.Expression], Value]) -> Parameter:
    kind, pattern, dtype = _type(written.type)
    if written.mutable and kind not in ("tensor", "list"):
        raise Mistake(f"only a tensor or a list of them can be mut, but {written.name} is {kind}", span=written.span)
    if written.mutable and pattern and any(axis.or_one for axis in pattern.axes):
        raise Mistake(f"{written.name} is mut, so it cannot broadcast", "drop the |1", span=written.span)
    default = None
    if written.default:
        try:
            default = constant(written.default)
        except Mistake as mistake:
            mistake.hint = mistake.hint or "a default is a constant; for one that depends on sizes, use None"
            raise
        if kind == "ints" and isinstance(default, list | tuple) and all(type(n) is int for n in default):
            default = list(default)
        elif default is not None and type(default) not in _DEFAULTS.get(kind, ()):
            message = f"{written.name} is declared {kind}, but its default is {kind_of(default)}"
            hint = "the only default for tensors is None" if kind in ("tensor", "list") else None
            raise Mistake(message, hint, span=written.default.span)
        elif kind == "float" and default is not None:
            default = float(default)
    return Parameter(
        written.name, kind, written.default is not None, default, pattern, dtype, written.span, written.mutable
    )


def _type(node: syntax.Expression) -> tuple[ParameterKind, Pattern | None, DType | str | None]:
    hint: str | None
    match node:
        case syntax.Parentheses():
            return _type(node.inner)
        case syntax.Name(name=name) if name in _KINDS:
            return name, None, None  # type: ignore[return-value]
        case syntax.List():
            return "tensor", _pattern(node.items), None
        case syntax.Index(value=syntax.Name(name="list")):
            if [item.span.text for item in node.items] in (["int"], ["tensor"], ["Tensor"]):
                hint = "write ints" if node.items[0].span.text == "int" else "write list"
                raise Mistake("list[...] holds the shape of the items, not their type", hint, span=node.span)
            return "list", _pattern(node.items), None
        case syntax.Index(value=syntax.Name(name=name)):
            if name in ("tensor", "Tensor"):
                raise Mistake(f"{name} takes no shape", "write the shape alone, as in [N, D]", span=node.span)
            if name not in DTYPE_NAMES and (_LIKE_A_DTYPE.fullmatch(name) or name in _KINDS):
                hint = hints.for_name(name, DTYPE_NAMES) or f"the dtypes are {' '.join(map(str, DType))}"
                raise Mistake(f"unknown dtype {name}", hint, span=node.span)
            return "tensor", _pattern(node.items), DTYPE_NAMES.get(name, name)
        case syntax.Index() if dtype := torch_dtype(node.value):
            return "tensor", _pattern(node.items), dtype
        case syntax.Attribute() | syntax.Index(value=syntax.Attribute()):
            raise Mistake("a type has no prefix", "write tensor, [N, D] or bf16[N, D]", span=node.span)
        case syntax.Name(name=name):
            hint = f"add a shape, as in {name}[N]" if name in DTYPE_NAMES else hints.closest(name, _KINDS)
            raise Mistake(
                f"unknown type {name}", hint or f"write a shape, or one of {' '.join(_KINDS)}", span=node.span
            )
    raise Mistake("expected a type", "write a shape in square brackets, as in [N, D]", span=node.span)


def _pattern(items: Sequence[syntax.Expression]) -> Pattern:
    if len(items) > limits.RANK:
        raise too_large(f"a rank of {len(items)}", limits.RANK, items[limits.RANK].span)
    axes: list[Axis] = []
    ellipsis = None
    for item in items:
        match item:
            case syntax.Literal(value=value) if value is ...:
                if ellipsis is not None:
                    raise Mistake("a shape can have only one ...", span=item.span)
                ellipsis = len(axes)
            case syntax.Name(name="_"):
                axes.append(Axis(None, item.span))
            case syntax.Arithmetic(
                operators=[syntax.Operator(text="|")],
                operands=[whole, syntax.Literal(value=1)] | [syntax.Literal(value=1), whole],
            ):
                axes.append(Axis(_size(whole), item.span, or_one=True))
            case _:
                axes.append(Axis(_size(item), item.span))
    return Pattern(tuple(axes), ellipsis)


def _size(node: syntax.Expression) -> Size:
    context = Context()

    def apply(op: str, a: Value, b: Value, span: Span) -> Value:
        try:
            result = scalars.binary(context, op, a, b) if op not in ("|", "&", "^", "/") else None
        except Mistake as mistake:
            mistake.span = span
            raise
        except Undecided:
            result = None
        if not is_integer(result):
            hint = {"/": "write // to divide sizes, or name the quotient: 2*H", "|": "only B|1 is allowed"}.get(op)
            raise Mistake(f"this {op} does not give a size", hint, span=span)
        return result

    def visit(node: syntax.Expression) -> Value:
        match node:
            case syntax.Name(name=name) if name != "_":
                return symbol(name)
            case syntax.Literal(value=value) if type(value) is int:
                return value
            case syntax.Parentheses():
                return visit(node.inner)
            case syntax.Unary(operator="-"):
                return apply("-", 0, visit(node.operand), node.span)
            case syntax.Call(function=syntax.Name(name="min" | "max" | "minimum" | "maximum" as f), arguments=[a, b]):
                return apply(f[:3] + "imum", visit(a), visit(b), node.span)
            case syntax.Arithmetic():
                result = visit(node.operands[0])
                for operator, operand in zip(node.operators, node.operands[1:], strict=True):
                    result = apply(operator.text, result, visit(operand), operator.span)
                return result
        raise Mistake("expected a size", "a size is made of names and integers; _ alone is any size", span=node.span)

    result = size(visit(node))
    if result.is_negative:
        raise Mistake("a size cannot be negative", "write _ for any size", span=node.span)
    return result


def _check_names(signature: Signature, axes: list[Axis]) -> list[Mistake]:
    kinds = {parameter.name: parameter.kind for parameter in signature.parameters}
    known = {name for name, kind in kinds.items() if kind == "int"}
    known |= {name for _, name in solving_order(axes, known)}
    mistakes: list[Mistake] = []
    reported: set[str] = set()
    for declared in (*signature.parameters, *(signature.results or ())):
        is_result = declared.name not in kinds
        if isinstance(name := declared.dtype, str):
            if name in signature.sizes or kinds.get(name, "dtype") != "dtype":
                mistakes.append(Mistake(f"{name} is used as a dtype, but is not one", span=declared.span))
            elif is_result and name not in signature.names:
                mistakes.append(Mistake(f"no argument determines the dtype {name}", span=declared.span))
        if is_result and declared.pattern and declared.pattern.ellipsis is not None and not signature.has_ellipsis:
            mistakes.append(Mistake("the result has a ..., but no parameter has one", span=declared.span))
        for axis in declared.pattern.axes if declared.pattern else ():
            missing = sorted(axis.names - reported - known | {n for n in axis.names if kinds.get(n, "int") != "int"})
            reported |= set(missing)
            if wrong := [name for name in missing if name in kinds]:
                message = f"{wrong[0]} is used as a size, but is a parameter of type {kinds[wrong[0]]}"
                mistakes.append(Mistake(message, "only an int parameter can be a size", span=axis.span))
            elif missing:
                hint = hints.closest(missing[0], known) if is_result else None
                hint = hint or f"pass it in, with a parameter `{missing[0]}: int`, or give it an axis of its own"
                what = f"size {missing[0]}" if len(missing) == 1 else f"sizes {' and '.join(missing)}"
                mistakes.append(Mistake(f"cannot solve the {what}: no argument determines it", hint, span=axis.span))
    return mistakes
