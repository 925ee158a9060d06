"""Passes that fit a kernel to life without topsc: Triton's public launch, its interpreter, and several dtypes.

That launch guesses each argument's type and alignment from its value, so a kernel restates what its plan relies on.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from topsc.codegen.kernel import ir
from topsc.codegen.kernel.ir import Assignment, Comment, Declaration, Expr, Function, Statement, Statements, Store
from topsc.codegen.kernel.parameters import Integer, KernelParameter, Pointer
from topsc.codegen.kernel.passes import with_expressions, with_statements
from topsc.codegen.kernel.tiles import elementwise, infix, intrinsic, literal, name, type_of
from topsc.dsl.ir.dtypes import DType
from topsc.export.variants.floats import STORED
from topsc.export.variants.guards import Divisors

_MOST_SPECIALISED = 32  # each such argument can multiply the binaries that one kernel needs
_SEEN = 16  # Triton notices by itself that an argument is a multiple of this


@dataclass(frozen=True)
class Fitting:
    """`stand_ins` says whether `STORED` and `ROUNDED` are such, and `mixed` whether the tensors' dtypes may differ."""

    is_general: bool
    stand_ins: bool
    mixed: bool
    renamed: Mapping[str, str]
    divisors: Divisors


def as_entry(
    function: Function, parameters: Sequence[KernelParameter], fitting: Fitting, renamed: Mapping[str, str]
) -> Function:
    """The function that is launched.

    A tuned kernel is compiled once, for the multiples that its guards ensure. A general one lets Triton specialise it
    for strides of 1 and multiples of 16, which gives wide accesses where the call allows them.
    """
    integers = [parameter for parameter in parameters if isinstance(parameter, Integer)]
    specialised = fitting.is_general and len(integers) <= _MOST_SPECIALISED

    def is_stride(integer: Integer) -> bool:
        """A stride only ever multiplies a 64-bit index, and an annotation would hide that it is 1."""
        return specialised and (symbol := integer.value.as_symbol) is not None and ".stride(" in symbol.name

    wide = {each.name for each in integers if each.wide and not is_stride(each)}
    unseen = [each for each in integers if fitting.divisors.of(each.value) % _SEEN]
    restated: list[Statement] = [
        Assignment((each.name,), infix(infix(name(each.name), "//", each.multiple), "*", each.multiple))
        for each in unseen
        if each.multiple > 1
    ]
    reason = [Comment("These are multiples already; saying so allows wide accesses.")] * bool(restated)
    return replace(
        function,
        parameters=tuple(replace(each, dtype=DType.i64) if each.name in wide else each for each in function.parameters),
        body=(*reason, *restated, *function.body),
        unspecialised=() if specialised else tuple(renamed.get(each.name, each.name) for each in unseen),
    )


def stored_pointers(kernel: ir.Kernel, function: Function) -> list[str]:
    """The parameters of one of a kernel's functions that point at `STORED`."""
    entry = [each.name for each in kernel.parameters if isinstance(each, Pointer) and each.buffer.dtype is STORED]
    if function is kernel.functions[-1]:
        return entry
    return [own for own, given in kernel.arguments_of(function).items() if not set(given).isdisjoint(entry)]


def with_type_parameters(body: Statements, types: Mapping[DType, str], mixed: Collection[str]) -> Statements:
    """The stand-in dtypes become parameters. What is loaded through a `mixed` pointer is brought to the common one."""
    common = name(types[STORED])

    def stored(statement: Statement) -> Statement:
        match statement:
            case Store(value=Expr("cast", (value, dtype)), atomic=False) if dtype == type_of(STORED):
                return replace(statement, value=value)  # a store converts by itself
        return statement

    def typed(x: Expr) -> Expr:
        match x:
            case Expr("type", _, dtype) if dtype in types:
                return name(types[dtype])
            case Expr("load", _, tensor) if tensor in mixed:
                return elementwise("cast", (x, common))
            case Expr("cast", (Expr("cast", (Expr("load", _, tensor) as loaded, _)), dtype)) if tensor in mixed:
                return replace(x, args=(loaded, dtype))
        return x

    return with_expressions(with_statements(body, stored), typed)


def declaring(function: Function, types: Iterable[str]) -> Function:
    """The function with a parameter for each of these that it uses."""
    used = ir.names_read(function.body)
    more = (Declaration(each, is_constexpr=True) for each in types if each in used)
    return replace(function, parameters=(*function.parameters, *more))


def for_other_tools(body: Statements) -> Statements:
    """Cuts a spec's own comment off a quote, since it might be a directive to a linter, and helps the interpreter.

    That spreads a comparison of scalars over a tile in its operands' dtype, and then refuses it as a mask. A `where`
    around it gives it the right dtype there, and compiles to nothing.
    """
    conditions: set[str] = set()

    def is_condition(x: Expr) -> bool:
        if x.op in ir.LOGICAL or x.op == "not":
            return all(map(is_condition, x.args))
        return x.op in ir.COMPARISONS or (x.op == "name" and x.attribute in conditions)

    def beside(x: Expr, other: Expr) -> Expr:
        is_spread = other.axes and not x.axes and is_condition(x)
        return intrinsic("where", x, literal(True), literal(False)) if is_spread else x

    def in_expression(x: Expr) -> Expr:
        match x:
            case Expr(op, (a, b)) if op in ir.LOGICAL:
                return replace(x, args=(beside(a, b), beside(b, a)))
            case Expr("load", (pointers, mask, *options)):
                return replace(x, args=(pointers, beside(mask, pointers), *options))
        return x

    def in_statement(statement: Statement) -> Statement:
        match statement:
            case Comment(text):
                return replace(statement, text=re.sub(r"\s*#.*", "", text))
            case Assignment((target,), value):
                (conditions.add if is_condition(value) else conditions.discard)(target)
            case Store(_, pointers, _, mask) if mask:
                statement = replace(statement, mask=beside(mask, pointers))
        return statement if isinstance(statement, ir.Loop | ir.If) else with_expressions((statement,), in_expression)[0]

    return with_statements(body, in_statement)
