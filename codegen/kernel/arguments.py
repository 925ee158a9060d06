"""The arguments of a body, named after what they are in the spec."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from topsc.codegen.kernel.sheet import ATOM, PRODUCT, Code, Names
from topsc.codegen.lower.indices import Var
from topsc.codegen.plan import Buffer
from topsc.codegen.schedule.alignment import Alignment
from topsc.codegen.schedule.bodies import Dim
from topsc.codegen.schedule.filling import Filling
from topsc.codegen.schedule.tiling import Group
from topsc.dsl.symbolic.reals import FloatSymbol, Formula, Number
from topsc.dsl.symbolic.sizes import Size

Kind = Literal["pointer", "integer", "float", "block"]


@dataclass
class Argument:
    """`values` has one entry for each program of a group. A pointer's `multiple` is 16 if it is aligned."""

    kind: Kind
    name: str
    values: tuple[Any, ...]
    wide: bool = False
    multiple: int = 1
    hole: Size | None = None

    @property
    def is_shared(self) -> bool:
        return len(set(self.values)) == 1


def loop_name(filling: Filling, var: Var, default: str) -> str:
    """`s` for a loop over `S`, and `hw` for one over `H` and `W` together."""
    names = []
    for loop in filling.loops[var]:
        named = sorted(symbol.name for symbol in loop.extent.symbols() if symbol.kind == "named")
        if len(named) != 1 or len(named[0]) > 3 or not named[0][0].isupper():
            return default
        names.append(named[0].lower())
    return "".join(names) if len(names) <= 2 else default


def _number_name(number: Number) -> str:
    match number:
        case FloatSymbol(name):
            return name
        case Size():
            return "_".join(sorted(symbol.name for symbol in number.symbols())[:2]) or "count"
        case Formula("/", (int() | float(), divisor)):
            return f"inverse_{_number_name(divisor)}"
        case Formula(_, args):
            inner = next((_number_name(a) for a in args if not isinstance(a, int | float)), "constants")
            return "from_" + inner.removeprefix("from_")
    return "constant"


class Arguments:
    """Makes an argument for each thing that a body asks for. Holes that are equal in every program share one."""

    def __init__(
        self, group: Group, buffers: list[list[Buffer]], alignment: Alignment, names: Names, wide: bool
    ) -> None:
        self.group, self.buffers, self.alignment, self.names, self.wide = group, buffers, alignment, names, wide
        self.labels: dict[Var | Dim, str] = {}
        self._made: dict[Any, Argument] = {}
        self._multiples: dict[tuple[Size, ...], int] = {}
        for hole, multiple in alignment.multiples.items():
            values = group.values(hole)
            self._multiples[values] = max(multiple, self._multiples.get(values, 1))

    @property
    def made(self) -> list[Argument]:
        order = ["pointer", "integer", "float", "block"]
        return sorted(self._made.values(), key=lambda argument: order.index(argument.kind))

    def _get(self, kind: Kind, values: tuple[Any, ...], hint: str, wide: bool = False, key: Any = None) -> Argument:
        if (key := (kind, values, wide, key)) not in self._made:
            self._made[key] = Argument(kind, self.names.take(hint), values, wide)
        return self._made[key]

    def pointer(self, slot: int) -> Code:
        buffers = tuple(self.buffers[slot])
        argument = self._get("pointer", buffers, f"{buffers[0].name}_ptr")
        argument.multiple = max(argument.multiple, 16 if slot in self.alignment.slots else 1)
        return Code(argument.name)

    def hint(self, hole: Size, member: int) -> str:
        """What to call a hole of one program."""
        filling = self.group.fillings[member]
        value, meaning = filling.value(hole), filling.holes[hole]
        if (symbol := value.as_symbol) is not None and symbol.name.isidentifier():
            return symbol.name
        loop = self.labels.get(meaning.var, "") if meaning.var else ""
        if meaning.slot is not None:
            return "_".join(filter(None, (self.buffers[meaning.slot][member].name, loop, meaning.role)))
        return f"{loop}_count" if loop else meaning.role

    def constant(self, hole: Size) -> int | None:
        values = set(self.group.values(hole))
        return values.pop().constant if len(values) == 1 else None

    def size(self, hole: Size, wide: bool = False) -> Code:
        if (constant := self.constant(hole)) is not None:
            return Code(str(constant), binding=ATOM if constant >= 0 else PRODUCT, weak=True)
        values = self.group.values(hole)
        meaning = self.group.fillings[0].holes[hole]
        hint = self.hint(hole, 0)
        if len(set(values)) > 1 and values[0].as_symbol:
            hint = f"{self.labels[meaning.var]}_count" if meaning.role == "extent" and meaning.var else meaning.role
        argument = self._get("integer", values, hint, wide or self.wide)
        argument.multiple, argument.hole = self._multiples.get(values, 1), hole
        return Code(argument.name)

    def real(self, number: Number, wide: bool) -> Code:
        hint = _number_name(number) + "_float" * isinstance(number, Size)
        return Code(self._get("float", (number,), hint, wide).name, weak=True)

    def block(self, dim: Dim, length: int) -> str:
        return self._get("block", (length,), f"BLOCK_{self.labels[dim].upper()}", key=dim).name
