"""Finds valid arguments for an op, given some of its sizes.

It starts from typical values. When a call with them breaks a condition, it changes one free number so as to keep
that condition and the ones broken before; when that does not help, it starts again with other ranks and lengths.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from topsc.dsl.check.binding import TensorType
from topsc.dsl.check.instance import Instance
from topsc.dsl.check.signature import Parameter, Signature
from topsc.dsl.check.static import Findings
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics import hints
from topsc.dsl.semantics.promotion import DTYPE_NAMES
from topsc.dsl.semantics.values import RealRelation
from topsc.dsl.symbolic.facts import Relation, at_most
from topsc.dsl.symbolic.sizes import Size, Symbol, symbol
from topsc.grammar.errors import ShapeError

DTYPES = "the dtypes"
"""Among the given values: the dtypes of some tensors, by their names."""

_ATTEMPTS = 60
_REPAIRS = 40
_SMALL = (6, 4, 8, 10, 12, 14)
_LARGE = {1: (1 << 20,), 2: (8192, 1024), 3: (8, 2048, 1024), 4: (8, 32, 128, 128), 5: (8, 16, 16, 64, 64)}
_CUSTOMARY = {"S": 2048, "T": 2048, "H": 32, "C": 256}
"""By its first letter, a size that is not innermost: tokens, heads or channels."""
_PIXELS, _WORDS, _HEAD = 64, 32768, 128
_MOST_ELEMENTS, _UNROLLED = 1 << 27, 8


class _Draft:
    """One choice of ranks, lengths and dtypes, with numbers that can still change. The first is typical."""

    def __init__(
        self, signature: Signature, given: Mapping[str, Any], dtype: DType, large: bool, report: Findings, attempt: int
    ) -> None:
        self.signature, self.given, self.dtype, self.large, self.attempt = signature, given, dtype, large, attempt
        self.wanted = report.wanted_dtypes
        self.numbers = {name: value for name, value in given.items() if type(value) in (int, float)}
        self.fixed = set(self.numbers)
        self.places: dict[str, int] = {}
        self.limits: list[Relation] = []
        self._outer: set[str] = set()
        self._is_light = False
        self._choices: dict[str, Any] = {}
        self._random = random.Random(attempt)
        self._ellipsis: list[str] | None = None
        self._ellipsis_rank = self._choose("...", 1 if large and report.rank == 2 else report.rank, (0, 1, 2, 3, 4))

    def _choose(self, what: str, typical: Any, others: tuple[Any, ...]) -> Any:
        if what not in self._choices:
            keep = not self.attempt or self._random.random() < 0.4
            self._choices[what] = typical if keep else self._random.choice(others)
        return self._choices[what]

    def arguments(self) -> dict[str, Any]:
        parameters = self.signature.parameters
        found = {p.name: self._scalar(p) for p in parameters if p.kind not in ("tensor", "list")}
        tensors = [p for p in parameters if p.kind in ("tensor", "list")]
        shapes = {p.name: self._shapes(p) for p in tensors if self._is_made_up(p)}
        every = sorted((shape for item in shapes.values() for shape in item), key=len, reverse=True)
        self._fill(every)
        self.limits = [at_most(0, extent) for shape in every for extent in shape]
        for p in tensors:
            types = [
                TensorType(tuple(max(n.evaluate(self.numbers), 0) for n in shape), self._dtype(p))
                for shape in shapes.get(p.name, ())
            ]
            found[p.name] = self.given.get(p.name) if p.name not in shapes else types if p.kind == "list" else types[0]
        return {p.name: found[p.name] for p in parameters}

    def _is_made_up(self, parameter: Parameter) -> bool:
        """A list may be given as its length, and a tensor without a declared shape as its shape."""
        value = self.given.get(parameter.name, 0)
        items = value if isinstance(value, list | tuple) else [value]
        return value is not None and not any(isinstance(item, TensorType) for item in items)

    def _fill(self, shapes: list[list[Size]]) -> None:
        """Each size that has no number gets one from its place in the shape of highest rank, which comes first."""
        for shape in shapes:
            for axis, extent in enumerate(shape):
                for name in sorted(name for name in extent.symbols() if name.name not in self.numbers):
                    small = 4 if name.kind == "flexible" else _SMALL[len(self.numbers) % len(_SMALL)]
                    self.numbers[name.name] = _as_in_a_model(name, axis, shape, len(shapes[0])) if self.large else small
                    self._outer |= {name.name} if axis < len(shape) - 1 else set()

    def lighten(self, instance: Instance) -> bool:
        """Shrinks, once, what makes large sizes absurd: a size that is unrolled, or a huge input or result."""
        if not self.large or self._is_light:
            return False
        before, self._is_light = dict(self.numbers), True
        for guard in (guard for guard in instance.guards if isinstance(guard, Relation)):
            name = guard.left.as_symbol if guard.op == "==" and guard.right.constant is not None else None
            if name and name.name in self.numbers.keys() - self.fixed:
                self.numbers[name.name] = min(self.numbers[name.name], _UNROLLED)
        for shape in (node.shape for node in (*instance.graph.inputs, *(out.node for out in instance.graph.outputs))):
            names = sorted({name.name for extent in shape for name in extent.symbols()})
            free = [name for name in names if name in self._outer] if self.numbers.keys() >= set(names) else []
            while free and math.prod(extent.evaluate(self.numbers) for extent in shape) > _MOST_ELEMENTS:
                longest = max(free, key=self.numbers.__getitem__)
                if self.numbers[longest] <= _PIXELS:
                    break
                self.numbers[longest] //= 2
        return self.numbers != before

    def _scalar(self, parameter: Parameter) -> Any:
        name, kind = parameter.name, parameter.kind
        if name in self.given:
            value = self.given[name]
            if kind == "dtype" and isinstance(value, str):
                return DTYPE_NAMES.get(value, value)
            if kind == "ints" and type(value) is int and not parameter.takes_one_int:
                value = [value]
            if kind == "ints" and isinstance(value, list | tuple):
                entries = {self.signature.item_name(name, i): item for i, item in enumerate(value)}
                self.numbers |= entries
                self.fixed |= set(entries)
            return value
        if parameter.has_default and not (parameter.optional and name in self.signature.sizes):
            if parameter.default is not None and kind in ("int", "float"):
                self.numbers[name] = parameter.default
                self.fixed.add(name)
            return parameter.default
        if kind == "ints":
            length = self._choose(name, 4, (1, 2, 3, 4, 6, 12))
            unit = self._choose(f"{name} unit", 256 if self.large else 2, (0, 1, 2))
            names = [self.signature.item_name(name, i) for i in range(length)]
            self.places |= {item: i for i, item in enumerate(names)}
            return [self.numbers.setdefault(item, unit * (i + 1) if unit else i) for i, item in enumerate(names)]
        if kind == "int":
            return self.numbers.setdefault(name, self._choose(name, 8 if self.large else 2, (0, 1, 2, -1, 3)))
        if kind == "float":
            return self.numbers.setdefault(name, self._choose(name, 0.25, (0.5, 1.0, 2.0, -1.0, 10.0)))
        if kind == "bool":
            return self._choose(name, False, (False, True))
        return self._choose(name, "NCHW", ("NHWC", "none", "tanh")) if kind == "str" else self.dtype

    def _dtype(self, parameter: Parameter) -> DType:
        if isinstance(parameter.dtype, DType):
            return parameter.dtype
        if parameter.dtype and parameter.dtype in self.given:
            return DTYPE_NAMES.get(str(self.given[parameter.dtype]), self.dtype)
        if parameter.name in self.given.get(DTYPES, ()):
            return self.given[DTYPES][parameter.name]
        typical = self.wanted.get(parameter.name, self.dtype)
        if self.attempt < _ATTEMPTS // 3 or parameter.dtype:
            return typical
        return self._choose(f"{parameter.name} dtype", typical, (typical, DType.i64, DType.bool))

    def _shapes(self, parameter: Parameter) -> list[list[Size]]:
        if parameter.kind == "tensor":
            return [self._shape(parameter, None)]
        length = self.given.get(parameter.name, self._choose(parameter.name, 3, (1, 2, 4)))
        if type(length) is not int or not 0 <= length <= 1 << 16:
            raise ShapeError(f"{parameter.name} is a list, so give its length, as in {parameter.name}=4")
        return [self._shape(parameter, index) for index in range(length)]

    def _shape(self, parameter: Parameter, index: int | None) -> list[Size]:
        pattern, given = parameter.pattern, self.given.get(parameter.name) if index is None else None
        if given is not None:
            return [Size({(): extent}) for extent in ([given] if isinstance(given, int) else given)]
        middle = self.given.get("...")
        middle = [middle] if isinstance(middle, int) else middle
        if pattern is None:
            shared = self._choose("rank", 2, (1, 2, 3, 4))
            rank = self._choose(f"{parameter.name} rank", shared, (shared, shared, 1, 2, 3))
        else:
            leading = self._ellipsis_rank if middle is None else len(middle)
            rank = len(pattern.axes) + (pattern.ellipsis is not None) * leading
        names = [self.signature.axis_name(parameter.name, index, axis) for axis in range(rank)]
        if pattern is None:
            return [symbol(name, "flexible") for name in names]
        if pattern.ellipsis is not None and self._ellipsis is None:
            self._ellipsis = names[pattern.ellipsis :][: rank - len(pattern.axes)]
            self.numbers |= dict(zip(self._ellipsis, middle or (), strict=False))
            self.fixed |= set(self._ellipsis if middle else ())
        shared_names = iter(self._ellipsis or ())
        return [
            symbol(next(shared_names)) if axis is None else symbol(name, "flexible") if axis.size is None else axis.size
            for axis, name in zip(pattern.spread(rank), names, strict=True)
        ]

    def repair(self, broken: list[Relation]) -> bool:
        """Changes one number so that the last relation holds, and as many as can of the others."""
        relation = broken[-1]
        symbols = relation.left.symbols() | relation.right.symbols()
        known = [r for r in (*broken, *self.limits) if _names(r) <= self.numbers.keys()]
        if not _names(relation) <= self.numbers.keys():
            return False
        best: tuple[tuple[int, bool], str, int] | None = None
        for name in sorted(symbols, key=lambda s: (s.kind != "named", s.name), reverse=bool(self.attempt % 2)):
            if name.name in self.fixed:
                continue
            touched = [r for r in known if name.name in _names(r)]
            for candidate in self._candidates(name, relation):
                trial = {**self.numbers, name.name: candidate}
                if relation.evaluate(trial):
                    cost = (
                        sum(not r.evaluate(trial) for r in touched),
                        candidate == 0 and name.name not in self.places,
                    )
                    if best is None or cost < best[0]:
                        best = cost, name.name, candidate
                    if cost == (0, False):
                        break
        if best:
            self.numbers[best[1]] = best[2]
        return best is not None

    def _candidates(self, name: Symbol, relation: Relation) -> Iterator[int]:
        current, gap = self.numbers[name.name], relation.right - relation.left
        if name.name in self.places and relation.op == "<=":
            yield self.places[name.name]
        here, slope = gap.evaluate(self.numbers), gap.evaluate({**self.numbers, name.name: current + 1})
        root = current - here // (slope - here) if slope != here else current
        nearby = (root, root + 1, root - 1, *range(current + 1, current + 130), *range(min(current, 130), -1, -1))
        multiples = [current * n for n in sorted({n for n in self.numbers.values() if type(n) is int and n > 1})[:20]]
        yield from (candidate for candidate in (*nearby, *multiples) if candidate >= 0)


def _as_in_a_model(name: Symbol, axis: int, shape: list[Size], highest_rank: int) -> int:
    """Large and aligned. The customs of naming are only a guess at what is typical: any value is valid."""
    letter = name.name[0] if name.kind == "named" else ""
    beside = {other.name for extent in shape for other in extent.symbols()}
    if name.name in ("H", "W") and {"H", "W"} <= beside:
        return _PIXELS
    if any(len(monomial) > 1 for monomial, _ in shape[axis].terms):
        return _CUSTOMARY["H"] if letter == "H" else _HEAD
    has_heads = any(other.name[0] == "H" for extent in shape[:-1] for other in extent.symbols())
    if axis == len(shape) - 1:
        return _WORDS if letter == "V" else _HEAD if has_heads or highest_rank > 3 else _LARGE[min(highest_rank, 2)][-1]
    table = _LARGE[2 if has_heads and len(shape) == 3 else min(len(shape), 5)]
    return _CUSTOMARY.get(letter) or table[max(axis - len(shape), -len(table))]


def _names(relation: Relation) -> set[str]:
    return {name.name for name in relation.left.symbols() | relation.right.symbols()}


def search(
    op: str,
    signature: Signature,
    bind: Callable[[Mapping[str, Any]], Any],
    given: Mapping[str, Any],
    dtype: DType,
    large: bool,
    report: Findings,
) -> dict[str, Any]:
    for name, value in given.items():
        if name not in signature.names and name not in ("...", DTYPES) and "_size" not in name:
            known = sorted(signature.names)
            hint = hints.closest(name, known) or f"it has {', '.join(known) or 'none'}"
            raise ShapeError(f"{op}: there is no size or parameter {name}\nhint: {hint}")
        if name in signature.sizes and (type(value) is not int or value < 0):
            raise ShapeError(f"{op}: the size {name} must be an int that is not negative, but is {value!r}")
    first: ShapeError | None = None
    valid: dict[str, Any] | None = None
    for attempt in range(_ATTEMPTS):
        draft, broken = _Draft(signature, given, dtype, large, report, attempt), []
        for _ in range(_REPAIRS):
            arguments = draft.arguments()
            failed: Relation | RealRelation | None = next(
                (r for r in draft.limits if not r.evaluate(draft.numbers)), None
            )
            try:
                if failed is None:
                    instance, valid = bind(arguments).instance, arguments
                    if draft.lighten(instance):
                        continue
                    break
            except ShapeError as error:
                failed = getattr(error, "failed", None)
                first = error if not attempt else first
            if not isinstance(failed, Relation):
                break
            broken.append(failed)
            if not draft.repair(broken):
                break
        if valid is not None:
            return valid
    raise first or ShapeError(f"{op}: found no valid arguments with these sizes")
