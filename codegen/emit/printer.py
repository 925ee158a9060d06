"""Prints the kernel IR as Triton."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from topsc.codegen.kernel import ir, library
from topsc.codegen.kernel.ir import Declaration, Expr, Function, Kernel, Statement
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.text.precedence import ATOM, BINDING, PRODUCT, Text, joined
from topsc.dsl.text.wrap import INDENT, WIDTH, laid_out

_TYPES = {DType.bool: "int1", DType.f8e4m3: "uint8", DType.f8e5m2: "uint8"}


@dataclass(frozen=True)
class Listing:
    """A Python module. `origins` has the function and the statement on each line, from 1, that has one."""

    text: str
    origins: dict[int, tuple[Function, Statement]]


def listing(kernel: Kernel) -> Listing:
    lines = ["import triton", "import triton.language as tl"]
    for name in library.needed(x.attribute for x in kernel.expressions() if x.op == "function"):
        lines += ["", "", *helper_lines(library.HELPERS[name])]
    origins = {}
    for function in kernel.functions:
        lines += ["", "", *laid_out(_head(function))]
        for line, statement in _block(function.body, INDENT):
            for row in laid_out([line]):
                lines.append(row)
                origins[len(lines)] = function, statement
    return Listing("".join(f"{line}\n" for line in lines), origins)


def helper_lines(source: str) -> list[str]:
    return ["@triton.jit", *source.split("\n")]


def function_lines(function: Function) -> list[str]:
    """With each statement on one line, however long."""
    return [*_head(function), *(line for line, _ in _block(function.body, INDENT))]


def _head(function: Function) -> list[str]:
    names = ", ".join(f'"{name}"' for name in function.unspecialised)
    doc = textwrap.wrap(f'"""{_printable(function.doc).rstrip(".")}."""', WIDTH - len(INDENT), break_long_words=False)
    return [
        "@triton.jit" + f"(do_not_specialize=[{names}])" * bool(names),
        f"def {function.name}({', '.join(map(_declared, function.parameters))}):",
        *(INDENT + row for row in doc),
    ]


def _declared(parameter: Declaration) -> str:
    annotation = "tl.constexpr" if parameter.is_constexpr else parameter.dtype and _type(parameter.dtype)
    return f"{parameter.name}: {annotation}" if annotation else parameter.name


def _printable(text: str) -> str:
    """Text from a spec as one line, which can end neither a comment nor a docstring."""
    return "".join(c if c.isprintable() else " " for c in text).replace("\\", "/").replace('"""', "'''").strip()


def _block(body: Iterable[Statement], margin: str) -> Iterator[tuple[str, Statement]]:
    """A plain loop is a `while`, since Triton's interpreter cannot always run a `range` whose bound is an argument."""
    for statement in body:
        match statement:
            case ir.Loop(counter, first, end, step, inner, stages, iterator) if stages > 1:
                bounds = f"{text(first)}, -1, -1" if end is None else _items((first, end, step))
                yield f"{margin}for {counter} in {iterator or 'tl.range'}({bounds}, num_stages={stages}):", statement
                yield from _block(inner, margin + INDENT)
            case ir.Loop(counter, first, end, step, inner):
                test = ">= 0" if end is None else f"< {text(end)}"
                yield f"{margin}{counter} = {text(first)}", statement
                yield f"{margin}while {counter} {test}:", statement
                yield from _block(inner, margin + INDENT)
                yield f"{margin}{INDENT}{counter} {'-' if end is None else '+'}= {text(step)}", statement
            case ir.If(conditions, bodies):
                heads = [f"{'elif' if at else 'if'} {text(condition)}:" for at, condition in enumerate(conditions)]
                for head, inner in zip([*heads, "else:"], bodies, strict=False):
                    yield margin + head, statement
                    yield from _block(inner, margin + INDENT)
            case _:
                yield margin + _simple(statement), statement


def _simple(statement: Statement) -> str:
    match statement:
        case ir.Comment(words):
            words = _printable(words)
            return f"# {words if len(words) <= 104 else words[:101] + '...'}"
        case ir.Assignment(targets, value, operator):
            return f"{', '.join(targets)} {operator}= {text(value)}"
        case ir.Store(_, pointers, value, mask, atomic):
            items = _items(filter(None, (pointers, value, mask)))
            return f'tl.atomic_add({items}, sem="relaxed")' if atomic else f"tl.store({items})"
        case ir.Assert(condition, message):
            return f'tl.device_assert({text(condition)}, "{message}")'
        case ir.Barrier():
            return "tl.debug_barrier()"
        case ir.Invocation(function, args):
            return f"{function}({_items(args)})"
    raise NotImplementedError(statement)


def text(x: Expr) -> str:
    return _bound(x).text


def _items(args: Iterable[Expr]) -> str:
    return ", ".join(map(text, args))


def _type(dtype: DType) -> str:
    return f"tl.{_TYPES.get(dtype, dtype.torch_name)}"


def _bound(x: Expr) -> Text:
    if x.op in BINDING:
        return joined(_bound(x.args[0]), x.op, _bound(x.args[1]))
    if x.op in ("neg", "not"):
        return Text(("-" if x.op == "neg" else "~") + _bound(x.args[0]).at(ATOM), PRODUCT)
    atom = _atom(x)
    return Text(atom, PRODUCT if atom[0] == "-" else ATOM)


def _atom(x: Expr) -> str:
    match x.op:
        case "name" | "function":
            return x.attribute
        case "int" | "bool" | "float":
            return repr(x.attribute) if math.isfinite(x.attribute) else f'float("{x.attribute}")'
        case "string":
            return f'"{x.attribute}"'
        case "type":
            return _type(x.attribute)
        case "list":
            return f"[{_items(x.args)}]"
        case "expand":
            return f"{_bound(x.args[0]).at(ATOM)}[{', '.join(':' if kept else 'None' for kept in x.attribute)}]"
        case "cast":
            return f"{_bound(x.args[0]).at(ATOM)}.to({text(x.args[1])})"
        case "bitcast":
            return f"{_bound(x.args[0]).at(ATOM)}.to({text(x.args[1])}, bitcast=True)"
        case "load":
            return f"tl.load({_items(x.args)})"
        case "intrinsic":
            return f"tl.{x.attribute}({_items(x.args)})"
        case "any_given":
            return " or ".join(f"{text(pointer)} is not None" for pointer in x.args)
        case "keep_nan":
            return "propagate_nan=tl.PropagateNan.ALL"
        case "eviction":
            return f'eviction_policy="{x.attribute}"'
        case "call":
            return f"{text(x.args[0])}({_items(x.args[1:])})"
    raise NotImplementedError(x.op)
