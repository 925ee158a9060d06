"""The formal parameters of a body, named after what they are in the spec."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from topsc.codegen.kernel.builder import Names
from topsc.codegen.kernel.ir import Expr
from topsc.codegen.kernel.tiles import literal, name
from topsc.codegen.lower.indices import Term
from topsc.codegen.naming.loops import loop_labels
from topsc.codegen.naming.sizes import Meaning, size_wishes
from topsc.codegen.naming.values import ValueNames
from topsc.codegen.naming.words import number_in_words, place_tags
from topsc.codegen.schedule.bodies import Dim
from topsc.codegen.schedule.ir import Group
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import Size

FormalKind = Literal["pointer", "integer", "float", "block"]


@dataclass
class Formal:
    """`values` has one entry for each use of a body. A pointer's `multiple` is 16 if it is aligned.

    `wish` is its name before any number, and `parameters` has the size parameters that an integer stands for.
    """

    kind: FormalKind
    name: str
    values: tuple[Any, ...]
    wide: bool = False
    multiple: int = 1
    wish: str = ""
    parameters: list[Size] = field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        return len(set(self.values)) == 1


class Formals:
    """Makes a formal for each thing that a body asks for. Size parameters that are equal in every use share one."""

    def __init__(self, group: Group, names: Names, wide: bool) -> None:
        self.group, self.buffers, self.names, self.wide = group, group.buffers, names, wide
        self.labels, self.value_names = loop_labels(group), ValueNames(group)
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
            self._made[key] = Formal(kind, self.names.take(hint), values, wide, wish=hint)
        return self._made[key]

    def pointer(self, slot: int) -> Expr:
        buffers = tuple(self.buffers[slot])
        formal = self._get("pointer", buffers, f"{self.value_names.tensors[slot]}_ptr")
        formal.multiple = max(formal.multiple, 16 if slot in self.group.alignment.slots else 1)
        return name(formal.name)

    def meaning(self, parameter: Size, use: int | None = None) -> Meaning:
        """What a parameter is, in one use or in all."""
        role = self.group.uses[0].roles[parameter]
        if parameter in self._columns:
            return Meaning(self.value_names.of_task(self._columns[parameter], use)[0], "", role.role)
        which = self.labels[role.var] if role.var else self._offset_tags.get(parameter, "")
        return Meaning("" if role.slot is None else self._tensor(role.slot, use), which, role.role)

    def _tensor(self, slot: int, use: int | None) -> str:
        """A use that finishes one tensor reads that tensor's part of the workspace."""
        if use is None:
            return self.value_names.tensors[slot]
        buffer, written = self.buffers[slot][use], {self.buffers[write.slot][use] for write in self.group.body.writes}
        is_partials = self.group.body.finishing and len(written) == 1 and not buffer.given and buffer not in written
        return f"{written.pop().name}_{buffer.name}" if is_partials else buffer.name

    @cached_property
    def _columns(self) -> dict[Size, int]:
        return {each: number for number, own in self.group.slices.items() for each in (own.start, own.pitch, own.width)}

    @cached_property
    def _offset_tags(self) -> dict[Size, str]:
        use = self.group.uses[0]
        offsets: dict[int, list[Size]] = {}
        for parameter, role in use.roles.items():
            if role.role == "offset" and role.slot is not None:
                offsets.setdefault(role.slot, []).append(parameter)
        found: dict[Size, str] = {}
        for parameters in offsets.values():
            tags = place_tags((use.value(parameter),) for parameter in parameters)
            found |= {parameter: tags.get((use.value(parameter),), "") for parameter in parameters}
        return found

    def constant(self, parameter: Size) -> int | None:
        values = set(self.group.values(parameter))
        return values.pop().constant if len(values) == 1 else None

    def size(self, parameter: Size, wide: bool = False) -> Expr:
        if (constant := self.constant(parameter)) is not None:
            return literal(constant)
        values = self.group.values(parameter)
        is_widened = wide and not self.wide
        if (formal := self._made.get(("integer", values, wide or self.wide, None))) is None:
            alike = self._alike[values]
            own = [each for each in alike if self.wide or self._is_number(each) == is_widened] or alike
            wishes = size_wishes(values, map(self.meaning, own))
            wishes = [f"{wish}_i64" for wish in wishes] if is_widened and own != alike else wishes
            formal = self._get("integer", values, self.names.choose(wishes), wide or self.wide)
            formal.multiple, formal.parameters = self._multiples.get(values, 1), own
        return name(formal.name)

    def _is_number(self, parameter: Size) -> bool:
        return self.group.uses[0].roles[parameter].role == "number"

    @cached_property
    def _alike(self) -> dict[tuple[Size, ...], list[Size]]:
        found: dict[tuple[Size, ...], list[Size]] = {}
        for parameter in self.group.uses[0].roles:
            found.setdefault(self.group.values(parameter), []).append(parameter)
        return found

    def is_common(self, slot: int, steps: Mapping[Term, Size]) -> bool:
        """Whether another tensor takes these same steps, so that their sum must not be named after this one."""
        values = self.group.values
        return any(
            self.buffers[access.slot] != self.buffers[slot]
            and all(
                term in access.address.terms and values(access.address.terms[term]) == values(step)
                for term, step in steps.items()
            )
            for access in self.group.body.accesses
        )

    def real(self, number: Number, wide: bool) -> Expr:
        hint = number_in_words(number) + "_float" * isinstance(number, Size)
        return replace(name(self._get("float", (number,), hint, wide).name), weak=True)

    def block(self, dim: Dim, length: int) -> Expr:
        return name(self._get("block", (length,), f"BLOCK_{self.labels[dim].upper()}", key=dim).name)
