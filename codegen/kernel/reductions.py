"""The Triton spelling of each reduction: its running state, and how states take in values and combine."""

from __future__ import annotations

import math
from dataclasses import replace

from topsc.codegen.kernel.arithmetic import converted, extreme, number, strong, type_name
from topsc.codegen.kernel.sheet import Axis, Code, Sheet, call, infix, shape_of, widened
from topsc.dsl.ir.dtypes import DType

FIELDS = {"var": ("count", "mean", "spread"), "sumexp": ("peak", "total")}
"""The reductions whose state is more than one value, with the names of its parts."""

State = list[Code]


class Reducer:
    """Writes one reduction. Bools and small integers are reduced as i32, which is what Triton would do to them."""

    def __init__(self, sheet: Sheet, op: str, dtype: DType, name: str) -> None:
        self.sheet, self.op, self.dtype, self.name = sheet, op, dtype, name
        self.carried = dtype if dtype.itemsize >= 4 else DType.i32
        self.names = [f"{name}_{part}" for part in FIELDS.get(op, ("so_far",))]

    def _identities(self) -> list[float]:
        if self.op in FIELDS:
            return [0, 0, 0] if self.op == "var" else [-math.inf, 0]
        if self.op in ("sum", "prod") or self.dtype is DType.bool:
            return [int(self.op in ("prod", "min"))]
        most = math.inf if self.dtype.is_float else 2 ** (8 * self.carried.itemsize - 1) - 1
        return [most if self.op == "min" else -most - 1]

    def masked(self, value: Code, live: Code | None) -> Code:
        """A value in which the lanes past the end change nothing."""
        value = converted(self.sheet, value, self.dtype, self.carried)
        if live is None or self.op == "var":
            return value
        return call("tl.where", live, value, number(self._identities()[0], self.carried))

    def start(self, axes: tuple[Axis, ...], depth: int) -> State:
        def filled(value: float) -> Code:
            text = number(value, self.carried).text
            if not text[-1].isdigit() and not text.startswith("float"):
                text = repr(value) if math.isfinite(value) else f'float("{value}")'
            return Code(f"tl.full({shape_of(axes)}, {text}, {type_name(self.carried)})", axes, depth)

        return [self.sheet.variable(name, filled(v)) for name, v in zip(self.names, self._identities(), strict=True)]

    def combined(self, a: Code, b: Code) -> Code:
        if self.op in ("sum", "prod"):
            return infix(a, "+" if self.op == "sum" else "*", b)
        return extreme(f"{self.op}imum", a, b, self.carried)

    def update(self, state: State, value: Code, live: Code | None) -> None:
        """Takes a masked value into a state that `start` made."""
        if self.op == "var":
            step = self.sheet.helper("moments_add", *state, value, live or strong(number(1, DType.bool), DType.bool))
        elif self.op == "sumexp":
            step = self.sheet.helper("sumexp_merge", *state, value, "1")
        elif self.op == "sum":
            return self.sheet.write(f"{state[0].text} += {value.over(state[0].axes).text}")
        else:
            step = self.combined(state[0], value)
        return self.sheet.write(f"{', '.join(part.text for part in state)} = {step.text}")

    def update_in_runs(self, state: State, value: Code, live: Code | None, run: int) -> None:
        """As `update`, for a state with one element for each `run` neighbours, which a thread folds by itself."""
        inner = Axis(value.axes[-1].position + 1, str(run))
        axes = (*state[0].axes, inner)

        def cut(code: Code) -> Code:
            return Code(f"tl.reshape({widened(code, value.axes).text}, {shape_of(axes)})", axes, self.sheet.depth)

        zero, one = (number(n, self.carried) for n in (0, 1))
        if self.op == "var":
            runs = self.sheet.define("runs", cut(call("tl.where", live, value, zero) if live else value))
            # A count that is made from the data stays in the data's layout, where one from the mask alone would not.
            exists = infix(infix(runs, "!=", zero), "|", cut(live) if live else infix(runs, "==", zero))
            lifted = [self.sheet.define("count", converted(self.sheet, exists, DType.bool, self.carried)), runs, zero]
        else:
            lifted = [self.sheet.define("runs", cut(value)), *[one] * (self.op == "sumexp")]
        folded = self.fold(lifted, (inner,), "run")
        if self.op not in FIELDS:
            return self.update(state, folded[0], None)
        return self.sheet.write(f"{', '.join(part.text for part in state)} = {self._merged(state, folded).text}")

    def fold(self, state: State, axes: tuple[Axis, ...], stem: str = "") -> State:
        """Reduces a state along axes of its tile."""
        names = [f"{stem or self.name}_{part}" for part in FIELDS.get(self.op, ())]
        for axis in reversed(axes):
            at = str(state[0].axes.index(axis))
            left = tuple(other for other in state[0].axes if other != axis)
            if self.op in FIELDS:
                folded = self.sheet.helper("moments_fold" if self.op == "var" else "sumexp_fold", *state, at)
                state = self.sheet.unpack(names, replace(folded, axes=left))
                continue
            if self.op == "prod":
                self.sheet.helpers.add("multiply")
                folded = call("tl.reduce", state[0], at, "multiply")
            elif self.op != "sum" and self.dtype.is_float:
                folded = self.sheet.helper(f"{self.op}_or_nan", state[0], at)
            else:
                folded = call(f"tl.{self.op}", state[0], at)
            state = [replace(folded, axes=left)]
        return state

    def merge(self, a: State, b: State) -> State:
        if self.op not in FIELDS:
            return [self.combined(a[0], b[0])]
        return self.sheet.unpack(self.names, self._merged(a, b))

    def _merged(self, a: State, b: State) -> Code:
        return self.sheet.helper("moments_merge" if self.op == "var" else "sumexp_merge", *a, *b)

    def stored(self, state: State) -> State:
        """A state as it is written among partial results."""
        return [converted(self.sheet, part, self.carried, self.dtype) for part in state]

    def result(self, state: State) -> Code:
        return infix(state[2], "/", state[0]) if self.op == "var" else self.stored(state)[-1]
