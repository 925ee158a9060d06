"""Names a body's tensors, values and reductions. A body with several uses gets names that hold for all of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

from topsc.codegen.lower.indices import Place
from topsc.codegen.lower.scalars import Apply, Holds, Literal, Position, Probing, Running, Scalar
from topsc.codegen.naming.words import LONGEST, Offsets, common_name, number_in_words, phrase, place_tags, plain_number
from topsc.codegen.schedule.bodies import Folded, Phase, Read, Total
from topsc.codegen.schedule.ir import Group
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import NOWHERE
from topsc.dsl.symbolic.sizes import Size

_OPERATORS = {"add": "plus", "sub": "minus", "mul": "times", "div": "over", "div_rn": "over"}
_PARTS = {"add": "term", "sub": "term", "fma": "term", "mul": "factor", "div": "factor", "div_rn": "factor"}
_WITH_A_CONSTANT = {"where": "masked", "mul": "scaled", "div": "scaled", "add": "shifted", "sub": "shifted"}
_NOUNS = {"add": "total", "sub": "difference", "mul": "product", "div": "quotient", "div_rn": "quotient"}
_NOUNS |= {"fma": "total", "neg": "negated", "convert": "cast", "bitcast": "bits", "where": "selected"}
_NOUNS |= {"sqrt_rn": "sqrt", "pow_rn": "pow", "quick_exp": "exp"}

_Thing = TypeVar("_Thing")


def _tags(things: Iterable[tuple[_Thing, Hashable, Offsets]]) -> dict[_Thing, str]:
    """Tells apart the things of one kind, which differ only by their offsets."""
    kinds: dict[Hashable, dict[_Thing, Offsets]] = {}
    for thing, kind, offsets in things:
        kinds.setdefault(kind, {})[thing] = offsets
    found: dict[_Thing, str] = {}
    for alike in kinds.values():
        if len(alike) > 1 and (tags := place_tags(alike.values())):
            found |= {thing: tags[offsets] for thing, offsets in alike.items()}
    return found


def _placed(thing: _Thing, tensor: Hashable, place: Place) -> tuple[_Thing, Hashable, Offsets]:
    return thing, (tensor, *(frozenset(index.terms) for index in place)), tuple(index.offset for index in place)


def _unconverted(value: Scalar) -> Scalar:
    while isinstance(value, Apply) and value.op == "convert":
        value = value.args[0]
    return value


class ValueNames:
    """`given` has the names from the spec, and `tensors` a name for each slot.

    A value's *label* says what it is, so other names can be built from it. Its *stem* is the data that it comes from.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.body = group, group.body
        first = group.uses[0]
        self._taken = {buffer.name for slot in group.buffers for buffer in slot}
        self.tensors = [common_name((buffer.name for buffer in slot), self._taken) for slot in group.buffers]
        self.given: dict[Scalar, str] = {}
        for value, element in first.elements.items():
            if element.origin.name and not isinstance(value, Literal):
                names = [use.elements[value].origin.name if value in use.elements else None for use in group.uses]
                self.given |= {value: common_name(filter(None, names), self._taken)} if all(names) else {}
        self._tags = _tags(_placed(value, each.node, each.place) for value, each in first.elements.items())
        reads = ((read, (read.slot, frozenset(read.address.terms)), read.address.offset) for read in self.body.reads)
        self._read_tags = _tags((read, kind, (first.value(offset),)) for read, kind, offset in reads)
        reductions = (number for number, task in enumerate(self.body.tasks) if task.reduces)
        self._task_tags = _tags(_placed(at, first.pieces[at].target, first.pieces[at].place) for at in reductions)
        self._stored = {
            value: self.tensors[task.write.slot]
            for task in self.body.tasks
            if task.write and task.kind == "store" and task.op == "store"
            for _, term in task.terms
            for value in (term, _unconverted(term))
        }
        self._read_tensors = {self.tensors[read.slot] for read in self.body.reads}
        self._indexed: dict[Scalar, set[str]] = {}
        for access in self.body.accesses:
            for lookup in access.address.lookups:
                self._indexed.setdefault(lookup.value, set()).add(self.tensors[access.slot])
        self._hinted: dict[str | None, set[str | None]] = {}  # the stems of the values that have each hint
        self._labels: dict[Scalar, str] = {}
        self._stems: dict[Scalar, str] = {}
        self._readers: dict[Scalar, Scalar] = {}
        for value in self.body.scalars:
            self._meet(value)
        self._reserved = {phrase(name, self._tags.get(value)) for value, name in self.given.items()}

    def _meet(self, value: Scalar) -> None:
        for operand in value.operands:
            self._readers.setdefault(operand, value)
        carriers = sorted(
            value.operands, key=lambda x: (x.dtype is DType.bool, not x.dtype.is_float)
        )  # data before masks
        stem = next((self._stems[operand] for operand in carriers if operand in self._stems), None)
        label = self.given.get(value)
        match value:
            case _ if label:
                stem = label
            case Read(slot):
                label = stem = self.tensors[slot]
            case Total(task):
                label = stem = self._reduction(task)[0]
            case Literal(number) if value.dtype.is_float or not isinstance(number, Size):
                label = plain_number(number)
            case Phase():
                label = self.of_phase(value)
            case Apply("convert", (x,)) if x in self._labels:
                label = self._labels[x]
            case Apply("uniform"):
                label, stem = "uniform", None
            case _:
                label = self._hint(value)
                self._hinted.setdefault(label, set()).add(stem)
                stem = label if label and label.startswith("d_") else stem
        if label:
            self._labels[value] = label
        if stem:
            self._stems[value] = stem

    def _hint(self, value: Scalar) -> str | None:
        element = self.group.uses[0].elements.get(value)
        return element.origin.hint if element and not isinstance(value, Literal) else None

    def of_load(self, value: Scalar, read: Read) -> list[str]:
        """Wishes for a load, or for `value` if that is its conversion."""
        if named := next((each for each in (value, read) if each in self.given), None):
            return [phrase(self.given[named], self._tags.get(named))]
        return [phrase(self.tensors[read.slot], self._read_tags.get(read))]

    def of_phase(self, phase: Phase) -> str:
        if phase in self.given:
            return phrase(self.given[phase], self._tags.get(phase))
        which = ("even", "odd")[phase.which] if phase.read.interleave == 2 else str(phase.which)
        return phrase(self.tensors[phase.read.slot], self._read_tags.get(phase.read), which)

    def of_index(self, value: Scalar) -> str:
        """A value that a tensor is indexed with: by its own name, or after that tensor if it is the only one."""
        if value in self._labels:
            return self._labels[value]
        tensor, *others = self._indexed.get(value) or [""]
        return phrase(None if others else tensor, "index")

    def of_value(self, value: Scalar) -> list[str]:
        """Wishes for a value that is worked out, the best first."""
        source, stored = _unconverted(value), self._stored.get(value)
        tag = self._tags.get(value) or self._tags.get(source)
        name = self.given.get(value)
        renewed = next((f"new_{each}" for each in (name, stored) if each in self._read_tensors), None)
        if name:
            return [phrase(each, tag) for each in (name, stored, renewed) if each]
        if value in self._indexed and value not in self._labels:
            return [self.of_index(value)]
        if source is not value and isinstance(source, Phase):
            return [phrase(self._labels[source], value.dtype.name)]
        hint, stem = self._hint(value), self._stems.get(value)
        hinted = [hint] if hint and hint.startswith("d_") else [hint, phrase(stem, hint)] if hint else []
        hinted = hinted[::-1] if hint and len(self._hinted.get(hint, ())) > 1 else hinted
        wishes = [phrase(each, tag) for each in (*hinted, renewed or stored, self._described(value)) if each]
        return [wish for wish in wishes if wish not in self._reserved] or wishes

    def _described(self, value: Scalar) -> str:
        """By its operands if they have labels, else by what it goes into, else by its data and its op."""
        stem = self._stems.get(value)
        match value:
            case Literal(number):
                return "zero" if number == 0 else "nowhere" if number == NOWHERE else self._constant(value)
            case Position():
                return "index"
            case Holds() if value.operands:
                return phrase(self.of_index(value.operands[0]), "test")
            case Running():
                return phrase(stem, "cumsum")
            case Probing(stop=stop):
                return phrase(stem, "segment_sum" if stop else "found")
            case Folded(op):
                return phrase(stem, op)
            case Apply(op, args) if value.dtype is not DType.bool:
                if text := self._formula(op, args):
                    return text
                if op in _PARTS and (part := self._as_part(value)):
                    return part
                nouns = _WITH_A_CONSTANT if any(isinstance(arg, Literal) for arg in args) else {}
                return phrase(stem, nouns.get(op) or _NOUNS.get(op, op))
        return phrase(stem, "test")

    def _constant(self, value: Literal) -> str:
        known = self.group.uses[0].sizes.get(value.value, value.value) if isinstance(value.value, Size) else value.value
        return phrase(number_in_words(known) if len(self.group.uses) == 1 else "constant", value.dtype.name)

    def _formula(self, op: str, args: tuple[Scalar, ...]) -> str | None:
        labels = [self._labels.get(arg) for arg in args]
        if op not in _OPERATORS or not all(labels):
            return None
        is_square = op == "mul" and args[0] is args[1]
        text = phrase(labels[0], "squared") if is_square else phrase(labels[0], _OPERATORS[op], labels[1])
        return text if len(text) <= LONGEST else None

    def _as_part(self, value: Scalar) -> str | None:
        """`d_x_term` or `d_x_factor`, after the first value with a name that plain arithmetic takes it into."""
        part = None
        while isinstance(reader := self._readers.get(value), Apply) and reader.op in (*_PARTS, "neg", "convert"):
            is_multiplied = reader.op == "fma" and value is not reader.args[2]
            part = part or ("factor" if is_multiplied else _PARTS.get(reader.op))
            if whole := self.given.get(reader) or self._hint(reader) or self._stored.get(reader):
                return part and phrase(whole, part)
            value = reader
        return None

    def of_task(self, number: int, use: int | None = None) -> list[str]:
        """Wishes for a reduction, in one use or in all."""
        return [phrase(name, self._task_tags.get(number)) for name in self._reduction(number, use)]

    def _reduction(self, number: int, use: int | None = None) -> list[str]:
        task, origins, pieces = self.body.tasks[number], self.group.origins, self.group.uses[0].pieces
        names = self.group.task_names[number] if use is None else self.group.task_names[number][use : use + 1]
        if all(names):
            is_term = any(
                other.reduces and origin.name == origins[number].name and piece.target is not pieces[number].target
                for other, origin, piece in zip(self.body.tasks, origins, pieces, strict=True)
            )
            return [phrase(common_name(filter(None, names), self._taken), "term" * (is_term and self.body.finishing))]
        term, hint = _unconverted(task.terms[0][1]), origins[number].hint
        stem = self._stems.get(term, "row")
        if hint and hint.startswith("d_"):
            return [hint]
        if task.op == "sum" and isinstance(term, Apply) and term.op == "mul" and term not in self._labels:
            is_square = term.args[0] is term.args[1]
            return ["sum_of_squares", phrase(stem, "sum_of_squares")] if is_square else [phrase(stem, "dot")]
        return [phrase(self._labels.get(term, stem), task.op)]
