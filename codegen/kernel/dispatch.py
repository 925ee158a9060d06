"""Joins the bodies of one step into a kernel, in which each use of a body owns a range of program ids.

A few uses of one body are listed, each as a call. Many are looked up in a table, so that code does not grow with a list
of inputs.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from topsc.codegen.kernel.builder import Names
from topsc.codegen.kernel.formals import Formal
from topsc.codegen.kernel.ir import (
    Assignment,
    Comment,
    Declaration,
    Expr,
    Function,
    If,
    Invocation,
    Kernel,
    Statement,
    Statements,
)
from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, KernelParameter, Pointer, PointerTable, SizeTable
from topsc.codegen.kernel.stages import WrittenBody, write_body
from topsc.codegen.kernel.tables import LookupTable
from topsc.codegen.kernel.tiles import cast, infix, intrinsic, literal, load, name, type_of
from topsc.codegen.naming.sizes import Meaning, size_wishes
from topsc.codegen.schedule.ir import Schedule, Step
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.sizes import Size, running_sums, size

_PID = name("pid")
_ORDER = [Pointer, SizeTable, PointerTable, Integer, Float, Constexpr]


def build_kernel(schedule: Schedule, step: Step, kernel_name: str) -> Kernel:
    bodies = [write_body(group, schedule.wide) for group in step.groups]
    dispatcher, functions = _Dispatcher(kernel_name, schedule.wide, schedule.target.branches), []
    pid = intrinsic("program_id", literal(0))
    statements: Statements = (Assignment(("pid",), cast(pid, DType.i64) if schedule.wide else pid),)
    if len(bodies) == len(bodies[0].group.uses) == 1:
        for formal in bodies[0].formals.made:
            dispatcher.parameter(formal, 0, exact=True)
        statements, (programs,) = statements + bodies[0].statements, bodies[0].group.programs
    else:
        for number, body in enumerate(bodies, 1):
            own = dispatcher.names.take(f"{kernel_name}_piece" + f"_{number}" * (len(bodies) > 1))
            declared = (Declaration(formal.name, formal.kind == "block") for formal in body.formals.made)
            doc = f"Works out a piece of {body.group.makes}"
            functions.append(Function(own, (Declaration("pid"), *declared), doc, body.statements))
        choice, programs = dispatcher.dispatch(bodies, [function.name for function in functions])
        statements += choice
    parameters = tuple(sorted(dispatcher.made.values(), key=lambda parameter: _ORDER.index(type(parameter))))
    entry = Function(kernel_name, tuple(map(_declaration, parameters)), schedule.title, statements)
    return Kernel((*functions, entry), parameters, programs, tuple(dispatcher.tables))


def _declaration(parameter: KernelParameter) -> Declaration:
    is_double = isinstance(parameter, Float) and parameter.wide
    return Declaration(parameter.name, isinstance(parameter, Constexpr), DType.f64 if is_double else None)


def _plus(x: Expr, offset: int) -> Expr:
    return infix(x, "+", offset) if offset else x


class _Dispatcher:
    def __init__(self, kernel_name: str, wide: bool, branches: int) -> None:
        self.wide, self.branches = wide, branches
        self.names = Names()
        self.made: dict[Any, KernelParameter] = {}
        self.tables: list[LookupTable] = []
        self.meanings: dict[tuple[Size, bool], list[Meaning]] = {}
        for taken in ("pid", kernel_name):
            self.names.take(taken)

    def parameter(self, formal: Formal, use: int, exact: bool = False) -> Expr:
        """The kernel's own parameter for one use's argument. Equal values share one."""
        value = formal.values[use if len(formal.values) > 1 else 0]
        key = (formal.kind, value, formal.wide, formal.name if formal.kind == "block" else None)
        known = self.made.get(key)
        own = known.name if known else formal.name if exact else self.names.take(self._wish(formal, value))
        if formal.kind == "pointer":
            self.made[key] = Pointer(own, value, formal.multiple > 1 or (isinstance(known, Pointer) and known.aligned))
        elif formal.kind == "integer":
            multiple = max(formal.multiple, known.multiple if isinstance(known, Integer) else 1)
            self.made[key] = Integer(own, value, multiple, formal.wide)
        else:
            self.made[key] = Float(own, value, formal.wide) if formal.kind == "float" else Constexpr(own, value)
        return name(own)

    def _wish(self, formal: Formal, value: Any) -> str:
        if formal.kind == "pointer":
            return f"{value.name}_ptr"
        if formal.kind != "integer" or (value, formal.wide) not in self.meanings:
            return formal.wish
        wishes = size_wishes([value], self.meanings[value, formal.wide])
        is_widened = formal.wide and (value, False) in self.meanings
        return self.names.choose([wish + "_i64" * is_widened for wish in wishes])

    def _note_meanings(self, body: WrittenBody, use: int | None) -> None:
        """Of the integers that one call passes; with no `use`, of those that are not in the table."""
        for formal in body.formals.made:
            if formal.kind == "integer" and (use is not None or formal.is_shared):
                meanings = self.meanings.setdefault((formal.values[use or 0], formal.wide), [])
                meanings += (body.formals.meaning(parameter, use) for parameter in formal.parameters)

    def integer(self, value: Size, hint: str) -> Expr:
        """One for the dispatch itself. If a body takes the same value, it has that name."""
        return self.parameter(Formal("integer", hint, (value,), self.wide, wish=hint), 0)

    def listed(self, body: WrittenBody, function: str, use: int, pid: Expr) -> Invocation:
        items = [pid]
        for formal in body.formals.made:
            value = formal.values[use if len(formal.values) > 1 else 0]
            if formal.kind == "integer" and value.constant is not None and not formal.wide:
                items.append(literal(value.constant))
            else:
                items.append(self.parameter(formal, use))
        return Invocation(function, tuple(items))

    def looked_up(self, body: WrittenBody, function: str, pid: Expr) -> Statements:
        """Finds a use's row of the table in two steps, each of which compares the id with a tile of first ids."""
        take, programs = self.names.take, body.group.programs
        varying = [formal for formal in body.formals.made if not formal.is_shared]
        sizes = [formal for formal in varying if formal.kind == "integer"]
        pointers = [formal for formal in varying if formal.kind == "pointer"]
        wide = self.wide or any(formal.wide for formal in sizes)
        rows = range(len(programs))
        table, addresses = take("table_ptr"), take("pointers_ptr")
        entries = [*running_sums(programs)[:-1], *(formal.values[row] for row in rows for formal in sizes)]
        self.made[table] = SizeTable(table, tuple(entries), wide)
        if pointers:
            self.made[addresses] = PointerTable(addresses, tuple(f.values[row] for row in rows for f in pointers))
        width = 8 if wide else 4
        step = max(32, 1 << -(-(len(programs) - 1).bit_length() // 2))
        self.tables.append(LookupTable(programs, width * len(sizes) + 8 * len(pointers), width, step))
        count = self.integer(size(len(programs)), "pieces")
        fan = self.parameter(Formal("block", "FAN", (step,), wish="FAN"), 0)
        own, tries, piece, row = (name(take(hint)) for hint in ("own", "tries", "piece", "entry"))
        firsts = load(table, infix(name(table), "+", tries), infix(tries, "<", count), infix(own, "+", 1))
        passed = infix(intrinsic("sum", cast(infix(firsts, "<=", own), DType.i32), literal(0)), "-", 1)
        lanes = intrinsic("arange", literal(0), fan)
        statements: list[Statement] = [
            Comment("The table has each piece's first program, and then each piece's sizes.")
        ]

        def assign(target: Expr, value: Expr, operator: str = "") -> None:
            statements.append(Assignment((target.attribute,), value, operator))

        assign(own, pid)
        assign(tries, infix(lanes, "*", fan))
        assign(piece, infix(passed, "*", fan))
        assign(tries, infix(piece, "+", lanes))
        assign(piece, passed, "+")
        if sizes:
            assign(
                row, infix(infix(name(table), "+", count), "+", infix(piece, "*", len(sizes)) if sizes[1:] else piece)
            )
        items = [infix(own, "-", load(table, infix(name(table), "+", piece)))]
        for formal in body.formals.made:
            if formal.is_shared:
                items.append(self.parameter(formal, 0))
                continue
            if formal.kind == "integer":
                value = load(table, _plus(row, sizes.index(formal)))
                value = cast(value, DType.i32) if wide and not formal.wide else value
            else:
                first = infix(name(addresses), "+", infix(piece, "*", len(pointers)) if pointers[1:] else piece)
                address = load(addresses, _plus(first, pointers.index(formal)))
                value = Expr("cast", (address, intrinsic("pointer_type", type_of(formal.values[0].dtype))))
            items.append(name(take(formal.name)))
            assign(
                items[-1], intrinsic("multiple_of", value, literal(formal.multiple)) if formal.multiple > 1 else value
            )
        return (*statements, Invocation(function, tuple(items)))

    def dispatch(self, bodies: list[WrittenBody], functions: list[str]) -> tuple[Statements, Size]:
        """The statements that choose a body by the program's id, and how many ids there are."""
        branches: list[tuple[WrittenBody, str, int | None]] = []
        counts: list[Size] = []
        for body, function in zip(bodies, functions, strict=True):
            programs = body.group.programs
            if len(programs) > self.branches:
                branches.append((body, function, None))
                counts.append(running_sums(programs)[-1])
            else:
                branches += [(body, function, use) for use in range(len(programs))]
                counts += programs
        for body, _, use in branches:
            self._note_meanings(body, use)
        starts = running_sums(counts)
        bounds = [self.integer(start, f"start_{number}") for number, start in enumerate(starts[1:-1], 1)]

        def choose(first: int, end: int) -> Statements:
            """A chain of tests; halved first if it is long, since Triton's compiler recurses along it."""
            if end - first == 1:
                body, function, use = branches[first]
                pid = infix(_PID, "-", bounds[first - 1]) if first else _PID
                return self.looked_up(body, function, pid) if use is None else (self.listed(body, function, use, pid),)
            cuts = [first, (first + end) // 2, end] if end - first > self.branches else list(range(first, end + 1))
            conditions = tuple(infix(_PID, "<", bounds[cut - 1]) for cut in cuts[1:-1])
            return (If(conditions, tuple(choose(low, high) for low, high in pairwise(cuts))),)

        return choose(0, len(branches)), starts[-1]
