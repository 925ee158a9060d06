"""Each reduction's running state, and how states take in values and combine."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

from topsc.codegen.kernel.arithmetic import converted, number, strong
from topsc.codegen.kernel.builder import FunctionBuilder
from topsc.codegen.kernel.ir import Assignment, Expr, TileAxis
from topsc.codegen.kernel.tiles import (
    TileAxes,
    filled,
    helper,
    infix,
    intrinsic,
    literal,
    over,
    permuted,
    reshaped,
    widened,
)
from topsc.codegen.lower.orders import LEAST_KEY
from topsc.codegen.naming.words import phrase
from topsc.codegen.schedule.extents import power_of_two
from topsc.codegen.schedule.ir import STATES
from topsc.dsl.ir.dtypes import DType

State = list[Expr]
_LAST = 1 << 20  # the position of an axis that is no dim's


class Reducer:
    """Writes one reduction. Bools and small integers are reduced as i32, which is what Triton would do to them."""

    def __init__(self, builder: FunctionBuilder, op: str, dtype: DType, name: str) -> None:
        self.builder, self.op, self.dtype, self.name = builder, op, dtype, name
        self.carried = dtype if dtype.itemsize >= 4 else DType.i32
        self.names = [phrase(name, part, "acc") for part in STATES.get(op, ("",))]

    def _identities(self) -> list[float]:
        if self.op in STATES:
            return [0, 0, 0] if self.op == "var" else [-math.inf, 0]
        if self.op in ("sum", "prod") or self.dtype is DType.bool:
            return [int(self.op in ("prod", "min"))]
        most = math.inf if self.dtype.is_float else 2 ** (8 * self.carried.itemsize - 1) - 1
        return [most if self.op == "min" else -most - 1]

    def masked(self, value: Expr, live: Expr | None) -> Expr:
        """A value in which the lanes past the end change nothing."""
        value = converted(value, self.dtype, self.carried)
        if live is None or self.op == "var":
            return value
        return intrinsic("where", live, value, number(self._identities()[0], self.carried))

    def start(self, axes: TileAxes, depth: int) -> State:
        values = (literal(float(value) if self.carried is DType.f32 else value) for value in self._identities())
        tiles = (replace(filled(axes, value, self.carried), depth=depth) for value in values)
        return [self.builder.unpack([name], tile)[0] for name, tile in zip(self.names, tiles, strict=True)]

    def combined(self, a: Expr, b: Expr) -> Expr:
        if self.op in ("sum", "prod"):
            return infix(a, "+" if self.op == "sum" else "*", b)
        if self.carried.is_float:
            return helper("greater" if self.op == "max" else "lesser", a, b)
        return intrinsic(f"{self.op}imum", a, b)

    def merged(self, values: list[Expr]) -> Expr:
        """Several terms at one place as one, in their own dtype."""
        return reduce(lambda a, b: self.stored([self.combined(self.masked(a, None), self.masked(b, None))])[0], values)

    def _assign(self, state: State, value: Expr, operator: str = "") -> None:
        self.builder.write(Assignment(tuple(part.attribute for part in state), value, operator))

    def update(self, state: State, value: Expr, live: Expr | None) -> None:
        """Takes a masked value into a state that `start` made."""
        if self.op == "var":
            self._assign(state, helper("moments_add", *state, value, live or number(1, DType.bool)))
        elif self.op == "sumexp":
            self._assign(state, helper("sumexp_merge", *state, value, literal(1)))
        elif self.op == "sum":
            self._assign(state, over(value, state[0].axes), "+")
        else:
            self._assign(state, self.combined(state[0], value))

    def update_in_runs(self, state: State, value: Expr, live: Expr | None, run: int) -> None:
        """As `update`, for a state with one element for each `run` neighbours, which a thread folds by itself."""
        inner = TileAxis(value.axes[-1].position + 1, literal(run))
        define = self.builder.define

        def cut(tile: Expr) -> Expr:
            return replace(reshaped(widened(tile, value.axes), (*state[0].axes, inner)), depth=self.builder.depth)

        zero, one = (number(n, self.carried) for n in (0, 1))
        if self.op == "var":
            runs = define("runs", cut(intrinsic("where", live, value, zero) if live else value))
            # A count that is made from the data stays in the data's layout, where one from the mask alone would not.
            exists = infix(infix(runs, "!=", zero), "|", cut(live) if live else infix(runs, "==", zero))
            lifted = [define("count", converted(exists, DType.bool, self.carried)), runs, zero]
        else:
            lifted = [define("runs", cut(value)), *[one] * (self.op == "sumexp")]
        folded = self.fold(lifted, (inner,), "run")
        if self.op in STATES:
            self._assign(state, self._merged_states(state, folded))
        else:
            self.update(state, folded[0], None)

    def fold(self, state: State, axes: TileAxes, stem: str = "") -> State:
        """Reduces a state along axes of its tile."""
        names = [f"{stem or self.name}_{part}" for part in STATES.get(self.op, ())]
        for axis in reversed(axes):
            at = literal(state[0].axes.index(axis))
            left = tuple(other for other in state[0].axes if other != axis)
            if self.op in STATES:
                folded = helper("moments_fold" if self.op == "var" else "sumexp_fold", *state, at)
                state = self.builder.unpack(names, replace(folded, axes=left))
                continue
            if self.op == "prod":
                folded = intrinsic("reduce", state[0], at, Expr("function", (), "multiply"))
            elif self.op != "sum" and self.dtype.is_float:
                folded = helper(f"{self.op}_or_nan", state[0], at)
            else:
                folded = intrinsic(self.op, state[0], at)
            state = [replace(folded, axes=left)]
        return state

    def merge(self, a: State, b: State) -> State:
        if self.op not in STATES:
            return [self.combined(a[0], b[0])]
        return self.builder.unpack(self.names, self._merged_states(a, b))

    def _merged_states(self, a: State, b: State) -> Expr:
        return helper("moments_merge" if self.op == "var" else "sumexp_merge", *a, *b)

    def stored(self, state: State) -> State:
        """A state as it is written among partial results."""
        return [converted(part, self.carried, self.dtype) for part in state]

    def result(self, state: State) -> Expr:
        return infix(state[2], "/", state[0]) if self.op == "var" else self.stored(state)[-1]


class Ranker:
    """Writes a `top`: the largest keys of each of a tile's `rows`, along a last axis of their own."""

    def __init__(self, builder: FunctionBuilder, count: int, rows: TileAxes, name: str) -> None:
        self.builder, self.count, self.rows, self.name = builder, count, rows, name
        self.axis = TileAxis(_LAST, literal(power_of_two(count)))
        self.slots = replace(intrinsic("arange", literal(0), self.axis.length), axes=(self.axis,))
        self.best: Expr | None = None

    def lined_up(self, keys: Expr, reduced: TileAxes, live: Expr | None) -> Expr:
        """The keys with all reduced axes as one, the last."""
        keys = intrinsic("where", live, keys, number(LEAST_KEY, DType.i64)) if live else strong(keys, DType.i64)
        reduced = reduced or (TileAxis(_LAST, literal(1)),)
        keys = permuted(widened(keys, tuple(sorted((*self.rows, *reduced)))), (*self.rows, *reduced))
        length = reduce(lambda a, b: infix(a, "*", b), (axis.length for axis in reduced))
        return reshaped(keys, (*self.rows, TileAxis(_LAST, length))) if reduced[1:] else keys

    def _call(self, function: str, *operands: Expr) -> Expr:
        operands = (Expr("function", (), function), *operands)
        return Expr("call", operands, None, (*self.rows, self.axis), max(x.depth for x in operands))

    def admit(self, keys: Expr, depth: int) -> None:
        """Takes in one of several tiles. Those that are best so far are kept at `depth`, and start out distinct."""
        if self.best is None:
            start = infix(filled((*self.rows, self.axis), literal(LEAST_KEY), DType.i64), "+", self.slots)
            (self.best,) = self.builder.unpack([f"{self.name}_best"], replace(start, depth=depth))
        self.builder.write(Assignment((self.best.attribute,), self._call("admit", self.best, keys)))

    def result(self) -> Expr:
        assert self.best
        return self._call("largest", self.best, self.slots, literal(self.count))
