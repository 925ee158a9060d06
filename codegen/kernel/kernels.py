"""Joins the bodies of one launch into a kernel, in which each program owns a range of program ids.

A few programs of one body are listed, each as a call. Many are looked up in a table, so that code does not grow with a
list of inputs.
"""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from topsc.codegen.kernel.arguments import Argument
from topsc.codegen.kernel.arithmetic import type_name
from topsc.codegen.kernel.library import helper_sources
from topsc.codegen.kernel.sheet import Line, Names, printable
from topsc.codegen.kernel.stages import Function
from topsc.codegen.plan import Constexpr, Float, Integer, Parameter, Pointer, PointerTable, SizeTable
from topsc.dsl.symbolic.sizes import ZERO, Size, running_sums
from topsc.grammar.source import Span

WIDTH = 120


@dataclass(frozen=True)
class Table:
    """A first id of `width` bytes and a row of `bytes_each` for each program. The ids are searched `fan` at a time."""

    programs: tuple[Size, ...]
    bytes_each: int
    width: int
    fan: int

    def bytes_read(self, busy: list[int]) -> int:
        """Each program that has work reads the head of every run of ids, the whole of its own run, and its row."""
        ids = range(len(self.programs))
        runs = (ids[start : start + self.fan] for start in {row - row % self.fan for row in busy})
        return len(busy) * self.bytes_each + len(set(ids[:: self.fan]).union(*runs)) * self.width if busy else 0


@dataclass
class Kernel:
    source: str = ""
    parameters: tuple[Parameter, ...] = ()
    programs: Size = ZERO
    lines: dict[int, Span] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)


def _wrapped(head: str, items: list[str], tail: str) -> list[str]:
    text = f"{head}{', '.join(items)}{tail}"
    if len(text) <= WIDTH - 8:
        return [text]
    joined = " ".join(item.replace(" ", "\0") + "," for item in items)
    rows = textwrap.wrap(joined, WIDTH - 12, break_long_words=False, break_on_hyphens=False)
    return [head, *("    " + row.replace("\0", " ") for row in rows), tail]


def _folded(line: Line) -> list[Line]:
    """A long statement, with what its largest pair of brackets holds on lines of its own."""
    text, pairs, commas, depth, start = line.text, [], [], 0, 0
    if len(text) <= WIDTH or text.lstrip().startswith(("#", '"')):
        return [line]
    for at, letter in enumerate(text):
        start = at if not depth else start
        depth += (letter in "([") - (letter in ")]")
        pairs += [(start, at)] * (letter == ")" and not depth)
        commas += [at] * (letter == "," and depth == 1)
    first, last = max(pairs, key=lambda pair: pair[1] - pair[0], default=(0, 0))
    if last - first < len(text) - WIDTH + 4:
        name, sign, value = text.partition("= ")
        return _folded(replace(line, text=f"{name}{sign}({value})")) if sign and len(name) < WIDTH // 2 else [line]
    indent = " " * (len(text) - len(text.lstrip()) + 4)
    cuts = [first, *(at for at in commas if first < at < last and len(indent) + last - first > WIDTH), last - 1]
    items = (text[a + 1 : b + 1].strip() for a, b in pairwise(cuts))
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    rows = [indent + row for item in items for row in textwrap.wrap(item, max(60, WIDTH - len(indent)), **options)]
    return [replace(line, text=row) for row in (text[: first + 1], *rows, indent[4:] + text[last:])]


def _declaration(name: str, is_block: bool, is_double: bool) -> str:
    return name + (": tl.constexpr" if is_block else ": tl.float64" if is_double else "")


def _definition(name: str, parameters: list[str], doc: str, body: list[Line]) -> list[Line]:
    head = ["@triton.jit", *_wrapped(f"def {name}(", parameters, "):")]
    rows = textwrap.wrap(f'"""{printable(doc).rstrip(".")}."""', WIDTH - 4, break_long_words=False)
    return [*map(Line, head), *(row for line in (*map(Line, rows), *body) for row in _folded(line.indented()))]


class _Assembler:
    def __init__(self, name: str, wide: bool, branches: int) -> None:
        self.name, self.wide, self.branches = name, wide, branches
        self.names = Names()
        self.made: dict[Any, Parameter] = {}
        self.kernel = Kernel()
        for taken in ("pid", name):
            self.names.take(taken)

    def parameter(self, argument: Argument, member: int, hint: str, exact: bool = False) -> str:
        """The kernel's own parameter for one program's argument. Equal values share one."""
        value = argument.values[member if len(argument.values) > 1 else 0]
        key = (argument.kind, value, argument.wide, hint if argument.kind == "block" else None)
        known = self.made.get(key)
        name = known.name if known else hint if exact else self.names.take(hint)
        if argument.kind == "pointer":
            self.made[key] = Pointer(
                name, value, argument.multiple > 1 or (isinstance(known, Pointer) and known.aligned)
            )
        elif argument.kind == "integer":
            multiple = max(argument.multiple, known.multiple if isinstance(known, Integer) else 1)
            self.made[key] = Integer(name, value, multiple, argument.wide)
        else:
            self.made[key] = Float(name, value, argument.wide) if argument.kind == "float" else Constexpr(name, value)
        return name

    def integer(self, value: Size, hint: str) -> str:
        return self.parameter(Argument("integer", hint, (value,), self.wide), 0, hint)

    def listed(self, function: Function, name: str, member: int, pid: str) -> list[str]:
        items = [pid]
        for argument in function.parameters:
            value, hint = argument.values[member if len(argument.values) > 1 else 0], argument.name
            if argument.kind == "integer" and value.constant is not None and not argument.wide:
                items.append(str(value))
                continue
            if not argument.is_shared:
                hint = f"{value.name}_ptr" if argument.hole is None else function.arguments.hint(argument.hole, member)
            items.append(self.parameter(argument, member, hint))
        return _wrapped(f"{name}(", items, ")")

    def looked_up(self, function: Function, name: str, pid: str, programs: list[Size]) -> list[str]:
        """Finds a program's row of the table in two steps, each of which compares the id with a tile of first ids."""
        take = self.names.take
        varying = [argument for argument in function.parameters if not argument.is_shared]
        sizes = [argument for argument in varying if argument.kind == "integer"]
        pointers = [argument for argument in varying if argument.kind == "pointer"]
        wide = self.wide or any(argument.wide for argument in sizes)
        rows = range(len(programs))
        table, addresses = take("table_ptr"), take("pointers_ptr")
        entries = [*running_sums(programs)[:-1], *(argument.values[row] for row in rows for argument in sizes)]
        self.made[table] = SizeTable(table, tuple(entries), wide)
        if pointers:
            self.made[addresses] = PointerTable(addresses, tuple(a.values[row] for row in rows for a in pointers))
        width = 8 if wide else 4
        step = max(32, 1 << -(-(len(programs) - 1).bit_length() // 2))
        self.kernel.tables.append(Table(tuple(programs), width * len(sizes) + 8 * len(pointers), width, step))
        count = self.integer(ZERO + len(programs), "pieces")
        fan = self.parameter(Argument("block", "FAN", (step,)), 0, "FAN")
        own, tries, piece, row = take("own"), take("tries"), take("piece"), take("entry")

        def passed(step: str) -> str:
            firsts = f"tl.load({table} + {tries}, {tries} < {count}, {own} + 1)"
            return f"(tl.sum(({firsts} <= {own}).to(tl.int32), 0) - 1){step}"

        lines = [
            "# The table has each piece's first program, and then each piece's sizes.",
            f"{own} = {pid}",
            f"{tries} = tl.arange(0, {fan}) * {fan}",
            f"{piece} = {passed(f' * {fan}')}",
            f"{tries} = {piece} + tl.arange(0, {fan})",
            f"{piece} += {passed('')}",
            *[f"{row} = {table} + {count} + {piece} * {len(sizes)}"] * bool(sizes),
        ]
        items = [f"{own} - tl.load({table} + {piece})"]
        for argument in function.parameters:
            if argument.is_shared:
                items.append(self.parameter(argument, 0, argument.name))
                continue
            if argument.kind == "integer":
                text = f"tl.load({row}" + f" + {sizes.index(argument)}" * (argument is not sizes[0]) + ")"
                text += ".to(tl.int32)" * (wide and not argument.wide)
            else:
                at = f"{piece} * {len(pointers)}" if len(pointers) > 1 else piece
                at += f" + {pointers.index(argument)}" * (argument is not pointers[0])
                dtype = argument.values[0].dtype
                text = f"tl.load({addresses} + {at}).to(tl.pointer_type({type_name(dtype)}))"
            items.append(take(argument.name))
            lines.append(
                f"{items[-1]} = " + (f"tl.multiple_of({text}, {argument.multiple})" if argument.multiple > 1 else text)
            )
        return lines + _wrapped(f"{name}(", items, ")")

    def dispatch(self, functions: list[Function], names: list[str]) -> list[Line]:
        branches: list[tuple[Function, str, int | None]] = []
        counts: list[Size] = []
        for function, name in zip(functions, names, strict=True):
            programs = [function.tiling.programs(filling) for filling in function.tiling.group.fillings]
            if len(programs) > self.branches:
                branches.append((function, name, None))
                counts.append(running_sums(programs)[-1])
            else:
                branches += [(function, name, member) for member in range(len(programs))]
                counts += programs
        starts = running_sums(counts)
        self.kernel.programs = starts[-1]
        bounds = [self.integer(start, f"start_{number}") for number, start in enumerate(starts[1:-1], 1)]

        def branch(number: int) -> list[Line]:
            function, name, member = branches[number]
            pid = f"pid - {bounds[number - 1]}" if number else "pid"
            if member is not None:
                return [*map(Line, self.listed(function, name, member, pid))]
            programs = [function.tiling.programs(filling) for filling in function.tiling.group.fillings]
            return [*map(Line, self.looked_up(function, name, pid, programs))]

        def choose(first: int, end: int) -> list[Line]:
            """A chain of tests; halved first if it is long, since Triton's compiler recurses along it."""
            if end - first == 1:
                return branch(first)
            cuts = [first, (first + end) // 2, end] if end - first > self.branches else list(range(first, end + 1))
            lines = []
            for low, high in pairwise(cuts):
                head = "else:" if high == end else f"{'if' if low == first else 'elif'} pid < {bounds[high - 1]}:"
                lines += [Line(head), *(line.indented() for line in choose(low, high))]
            return lines

        return choose(0, len(branches))


def assemble(name: str, title: str, functions: list[Function], docs: list[str], wide: bool, branches: int) -> Kernel:
    """`docs` says what each function does."""
    assembler = _Assembler(name, wide, branches)
    blocks: list[list[Line]] = [
        [*map(Line, text.split("\n"))] for text in helper_sources(h for f in functions for h in f.helpers)
    ]
    body = [Line("pid = tl.program_id(0)" + ".to(tl.int64)" * wide)]
    if len(functions) == 1 and len(functions[0].tiling.group.fillings) == 1:
        (function,) = functions
        for argument in function.parameters:
            assembler.parameter(argument, 0, argument.name, exact=True)
        assembler.kernel.programs = function.tiling.programs(function.tiling.group.fillings[0])
        body += function.lines
    else:
        names = [
            assembler.names.take(f"{name}_piece" + f"_{n + 1}" * (len(functions) > 1)) for n in range(len(functions))
        ]
        for function, own, doc in zip(functions, names, docs, strict=True):
            declared = [_declaration(a.name, a.kind == "block", False) for a in function.parameters]
            blocks.append(_definition(own, ["pid", *declared], doc, function.lines))
        body += assembler.dispatch(functions, names)
    order = [Pointer, SizeTable, PointerTable, Integer, Float, Constexpr]
    parameters = tuple(sorted(assembler.made.values(), key=lambda parameter: order.index(type(parameter))))
    declared = [_declaration(p.name, isinstance(p, Constexpr), isinstance(p, Float) and p.wide) for p in parameters]
    blocks.append(_definition(name, declared, title, body))
    lines = [Line("import triton"), Line("import triton.language as tl")]
    for block in blocks:
        lines += [Line(""), Line(""), *block]
    spans = {number: line.span for number, line in enumerate(lines, 1) if line.span}
    return replace(
        assembler.kernel, source="".join(f"{line.text}\n" for line in lines), parameters=parameters, lines=spans
    )
