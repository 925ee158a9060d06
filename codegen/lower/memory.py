"""Where each tensor of a plan lies, and when two accesses to it are the same."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import islice

from topsc.codegen.lower.buffers import Buffer, View
from topsc.codegen.lower.indices import Index, Place, Var, flatten
from topsc.codegen.lower.lowering import held_as
from topsc.codegen.lower.ranges import row_major
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ZERO, Size, atom, size

INTERLEAVES = (2, 4)  # the interleavings that a wide access and `tl.split` or `tl.join` can serve
PACKINGS = (8, 16)  # those that count only if the spec writes them out, as for the 4-bit numbers in a word


@dataclass(frozen=True)
class Footprint:
    """The elements that an access visits. Accesses with equal keys agree once their `vars` are paired in order."""

    key: Hashable
    vars: tuple[Var, ...]


def whole(buffer: Buffer) -> View:
    return View(buffer, buffer.shape, buffer.strides, ZERO)


class Memory:
    """An intermediate value with no view yet is taken to be contiguous, which it will be if it is ever stored."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.views: dict[Node, View] = {}
        self._addresses: dict[tuple[Node, Place], Index] = {}
        self._regions: dict[tuple[Node, Place, bool], Footprint] = {}

    def allocate(self, tensor: Node, name: str) -> Buffer:
        buffer = Buffer(name, held_as(tensor), tensor.shape, row_major(tensor.shape))
        self.views[tensor] = whole(buffer)
        return buffer

    def strides(self, tensor: Node) -> tuple[Size, ...]:
        return self.views[tensor].strides if tensor in self.views else row_major(tensor.shape)

    def address(self, tensor: Node, place: Place) -> Index:
        """In elements, from the tensor's first."""
        if (address := self._addresses.get((tensor, place))) is None:
            address = self._addresses[tensor, place] = flatten(place, self.strides(tensor))
        return address

    def interleave(self, step: Size) -> int | None:
        """The step as a number, if it is that of an interleaving."""
        if step.constant in PACKINGS:
            return step.constant
        number = self.facts.peek(step)
        return number if number in INTERLEAVES and self.facts.equal(step, number) else None

    def pinned(self, offset: Size, step: Size) -> Size:
        """An offset in an interleaving, with numbers for the symbols that make up its step."""
        numbers = {name: self.interleave(atom(name)) for name in step.symbols()}
        return offset.substitute({name: size(number) for name, number in numbers.items() if number})

    def lane(self, address: Index, among: Iterable[Var]) -> Var | None:
        """The variable along which an address runs through memory element by element, or in an interleaving."""
        steps = {var: address.terms[var] for var in among if var in address.terms}
        for var, step in steps.items():
            if step.constant in (1, -1):
                return var
        return next((var for var, step in steps.items() if self.interleave(step)), None)

    def region(self, tensor: Node, place: Place, loose: bool = False) -> Footprint:
        """With `loose`, the accesses of one interleaving, such as `x[0::2]` and `x[1::2]`, count as the same."""
        if (region := self._regions.get((tensor, place, loose))) is None:
            region = self._regions[tensor, place, loose] = self._region(tensor, place, loose)
        return region

    def _region(self, tensor: Node, place: Place, loose: bool) -> Footprint:
        if not all(index.is_affine for index in place):
            variables = frozenset[Var]().union(*(index.vars for index in place))
            return Footprint((tensor, place), tuple(sorted(variables, key=lambda var: var.name)))
        key: list[Hashable] = [tensor]
        order: list[Var] = []
        for index, extent, stride in zip(place, tensor.shape, self.strides(tensor), strict=True):
            terms = sorted(index.terms.items(), key=lambda item: item[1].terms)
            offset = index.offset
            if loose and stride == 1 and all(step != 1 for _, step in terms):
                for step in islice(filter(self.interleave, [step for _, step in terms] or [extent]), 1):
                    offset = self.pinned(offset, step)
                    offset -= int(dict(offset.terms).get((), 0)) % self.facts.peek(step)
            variables_here = [var for var, _ in terms if isinstance(var, Var)]
            key.append((offset, tuple((index.terms[var], var.extent) for var in variables_here)))
            order += variables_here
        return Footprint(tuple(key), tuple(order))
