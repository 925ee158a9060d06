"""The formal parameters of a body, named after what they are in the spec."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from topsc.codegen.kernel.builder import Names
from topsc.codegen.kernel.ir import Expr
from topsc.codegen.kernel.tiles import literal, name
from topsc.codegen.lower.indices import Var
from topsc.codegen.schedule.bodies import Dim
from topsc.codegen.schedule.ir import Arguments, Group
from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula, Number
from topsc.dsl.symbolic.sizes import Size, atom, product, size

FormalKind = Literal["pointer", "integer", "float", "block"]


@dataclass
class Formal:
    """`values` has one entry for each use of a body. A pointer's `multiple` is 16 if it is aligned."""

    kind: FormalKind
    name: str
    values: tuple[Any, ...]
    wide: bool = False
    multiple: int = 1
    parameter: Size | None = None

    @property
    def is_shared(self) -> bool:
        return len(set(self.values)) == 1


def loop_name(use: Arguments, var: Var, default: str) -> str:
    """`s` for a loop over `S`, and `hw` for one over `H` and `W` together."""
    names = []
    for loop in use.loops[var]:
        named = sorted(symbol.name for symbol in loop.extent.symbols() if symbol.kind == "named")
        if len(named) != 1 or len(named[0]) > 3 or not named[0][0].isupper():
            return default
        names.append(named[0].lower())
    return "".join(names) if len(names) <= 2 else default


def _number_name(number: Number) -> str:
    match number:
        case FloatSymbol():
            return number.name
        case Size():
            return "_".join(sorted(symbol.name for symbol in number.symbols())[:2]) or "count"
        case Formula("/", (int() | float(), divisor)):
            return f"inverse_{_number_name(divisor)}"
        case Formula(_, args):
            inner = next((_number_name(a) for a in args if not isinstance(a, int | float)), "constants")
            return "from_" + inner.removeprefix("from_")
    return "constant"


def _size_name(value: Size) -> str | None:
    """`half_D` or `Hq_D`, for a size that is so plain."""
    for word, unit in (("half", 2 * value), ("twice", value.divided(size(2)))):
        if unit is not None and (symbol := unit.as_symbol) and symbol.kind == "named":
            return f"{word}_{symbol.name}"
    named = sorted((symbol for symbol in value.symbols() if symbol.kind == "named"), key=lambda symbol: symbol.name)
    is_product = 1 < len(named) <= 3 and value == product(map(atom, named))
    return "_".join(symbol.name for symbol in named) if is_product else None


class Formals:
    """Makes a formal for each thing that a body asks for. Size parameters that are equal in every use share one."""

    def __init__(self, group: Group, names: Names, wide: bool) -> None:
        self.group, self.buffers, self.names, self.wide = group, group.buffers, names, wide
        self.labels: dict[Var | Dim, str] = {}
        self._made: dict[Any, Formal] = {}
        self._multiples: dict[tuple[Size, ...], int] = {}
        for parameter, multiple in group.alignment.multiples.items():
            values = group.values(parameter)
            self._multiples[values] = max(multiple, self._multiples.get(values, 1))

    @property
    def made(self) -> list[Formal]:
        order = ["pointer", "integer", "float", "block"]
        return sorted(self._made.values(), key=lambda formal: order.index(formal.kind))

    def _get(self, kind: FormalKind, values: tuple[Any, ...], hint: str, wide: bool = False, key: Any = None) -> Formal:
        if (key := (kind, values, wide, key)) not in self._made:
            self._made[key] = Formal(kind, self.names.take(hint), values, wide)
        return self._made[key]

    def pointer(self, slot: int) -> Expr:
        buffers = tuple(self.buffers[slot])
        formal = self._get("pointer", buffers, f"{buffers[0].name}_ptr")
        formal.multiple = max(formal.multiple, 16 if slot in self.group.alignment.slots else 1)
        return name(formal.name)

    def hint(self, parameter: Size, number: int) -> str:
        """What to call a parameter in one use."""
        use = self.group.uses[number]
        value, meaning = use.value(parameter), use.roles[parameter]
        if (symbol := value.as_symbol) is not None and symbol.name.isidentifier():
            return symbol.name
        loop = self.labels.get(meaning.var, "") if meaning.var else ""
        if meaning.slot is not None:
            return "_".join(filter(None, (self.buffers[meaning.slot][number].name, loop, meaning.role)))
        return f"{loop}_count" if loop else meaning.role

    def constant(self, parameter: Size) -> int | None:
        values = set(self.group.values(parameter))
        return values.pop().constant if len(values) == 1 else None

    def size(self, parameter: Size, wide: bool = False) -> Expr:
        if (constant := self.constant(parameter)) is not None:
            return literal(constant)
        values = self.group.values(parameter)
        meaning = self.group.uses[0].roles[parameter]
        hint = self.hint(parameter, 0)
        if len(set(values)) > 1 and values[0].as_symbol:
            hint = f"{self.labels[meaning.var]}_count" if meaning.role == "extent" and meaning.var else meaning.role
        elif meaning.slot is not None and not values[0].as_symbol and self._is_common(values):
            loop = self.labels.get(meaning.var, "") if meaning.var else ""
            hint = (len(set(values)) == 1 and _size_name(values[0])) or "_".join(filter(None, (loop, meaning.role)))
        formal = self._get("integer", values, hint, wide or self.wide)
        formal.multiple, formal.parameter = self._multiples.get(values, 1), parameter
        return name(formal.name)

    def _is_common(self, values: tuple[Size, ...]) -> bool:
        """Whether a stride or an offset serves several tensors, and so must not be named after one."""
        return len(self._slots[values]) > 1

    @cached_property
    def _slots(self) -> dict[tuple[Size, ...], set[int | None]]:
        found: dict[tuple[Size, ...], set[int | None]] = {}
        for parameter, meaning in self.group.uses[0].roles.items():
            found.setdefault(self.group.values(parameter), set()).add(meaning.slot)
        return found

    def real(self, number: Number, wide: bool) -> Expr:
        hint = _number_name(number) + "_float" * isinstance(number, Size)
        return replace(name(self._get("float", (number,), hint, wide).name), weak=True)

    def block(self, dim: Dim, length: int) -> Expr:
        return name(self._get("block", (length,), f"BLOCK_{self.labels[dim].upper()}", key=dim).name)
