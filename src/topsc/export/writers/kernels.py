"""Gathers the kernels of all plans in one module, each once, and fits them to Triton's public way of launching.

That launch guesses each argument's type and alignment from its value, so a kernel restates what its plan relies on.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass

from topsc.codegen.kernel.arithmetic import type_name
from topsc.codegen.kernel.library import HELPERS
from topsc.codegen.plan import Constexpr, Float, Integer, Launch, Pointer
from topsc.dsl.ir.dtypes import DType
from topsc.export.variants.floats import ROUNDED, STORED
from topsc.export.variants.guards import Divisors
from topsc.export.writers.folding import INDENT
from topsc.export.writers.masks import spread_conditions
from topsc.export.writers.python import Globals, Namespace, quoted

_TYPE_NAMES = {STORED: "FLOAT", ROUNDED: "ROUNDED"}
_MOST_SPECIALISED = 32  # each such argument can multiply the binaries that one kernel needs
_SEEN = 16  # Triton notices by itself that an argument is a multiple of this
_OWN_NAME = "\0"


@dataclass(frozen=True)
class Kernel:
    """A kernel's name in the module, and its parameters for the dtypes that stand-ins have at a call."""

    name: str
    types: Mapping[DType, str]


@dataclass(frozen=True)
class Fitting:
    """`stand_ins` says whether `STORED` and `ROUNDED` are such, and `mixed` whether the tensors' dtypes may differ."""

    is_general: bool
    stand_ins: bool
    mixed: bool
    renamed: Mapping[str, str]
    divisors: Divisors


class Kernels:
    def __init__(self, names: Globals) -> None:
        self.names = names
        self.helpers: dict[str, list[str]] = {}
        self._named: dict[str, str] = {}
        self._fresh: list[list[str]] = []

    def take_new(self) -> list[list[str]]:
        """The definitions that were added since the last time."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def add(self, launch: Launch, stem: str, fitting: Fitting) -> Kernel:
        """`stem` starts the names of the launch's functions."""
        lines = launch.source.split("\n")
        functions = [node for node in ast.parse(launch.source).body if isinstance(node, ast.FunctionDef)]
        own = [function for function in functions if function.name not in HELPERS]
        words = {word for function in own for word in _words(function)}
        renamed = {old: new for old, new in fitting.renamed.items() if new not in words}
        for function in functions:
            if function.name in HELPERS:
                key = f"helper {function.name}"
                self._named[key] = self._named.get(key) or self.names.take(self.names.prefix + function.name)
                renamed[function.name] = self._named[key]
        for function in functions:
            if function.name in HELPERS:
                edited = _Editor(function, lines, {name: renamed[name] for name in HELPERS if name in renamed})
                head = lines[function.lineno - 1].replace(function.name, renamed[function.name], 1)
                self.helpers[function.name] = ["@triton.jit", head, *edited.body()]

        local = Namespace(words)
        types = {dtype: local.take(name) for dtype, name in _TYPE_NAMES.items() if fitting.stand_ins}
        stored = _stored_pointers(launch, own) if fitting.mixed else {}
        callees: dict[str, tuple[str, list[str]]] = {}
        for function in own:
            editor = _Editor(function, lines, renamed)
            editor.fit(types, stored.get(function.name, set()), callees, self.names)
            passed = [name for name in types.values() if name in editor.types]
            is_entry = function is own[-1]
            if is_entry:
                decorator, declared, restated = _entry(launch, fitting, renamed)
            else:
                declared = [_declared(argument, renamed) for argument in function.args.args]
                decorator, restated = "@triton.jit", []
            declared += [f"{name}: tl.constexpr" for name in passed]
            text = [decorator, f"def {_OWN_NAME}({', '.join(declared)}):", *editor.body(restated)]
            wish = stem + ("" if is_entry else function.name.removeprefix(launch.name))
            callees[function.name] = self._define(text, wish, words), passed
        name, passed = callees[own[-1].name]
        return Kernel(name, {dtype: parameter for dtype, parameter in types.items() if parameter in passed})

    def _define(self, lines: list[str], wish: str, avoiding: set[str]) -> str:
        key = "\n".join(lines)
        if key not in self._named:
            self._named[key] = name = self.names.take(wish, avoiding)
            self._fresh.append([line.replace(_OWN_NAME, name) for line in lines])
        return self._named[key]


def _words(function: ast.FunctionDef) -> set[str]:
    stored = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {argument.arg for argument in function.args.args}


def _declared(argument: ast.arg, renamed: Mapping[str, str]) -> str:
    annotation = f": {ast.unparse(argument.annotation)}" if argument.annotation else ""
    return renamed.get(argument.arg, argument.arg) + annotation


def _entry(launch: Launch, fitting: Fitting, renamed: Mapping[str, str]) -> tuple[str, list[str], list[str]]:
    """The decorator, the parameters and the first lines of the function that is launched.

    A tuned kernel is compiled once, for the multiples that its guards ensure. A general one lets Triton specialise it
    for strides of 1 and multiples of 16, which gives wide accesses where the call allows them.
    """
    specialised = fitting.is_general and sum(isinstance(p, Integer) for p in launch.parameters) <= _MOST_SPECIALISED
    declared, restated, unspecialised = [], [], []
    for parameter in launch.parameters:
        name, annotation = renamed.get(parameter.name, parameter.name), ""
        match parameter:
            case Constexpr():
                annotation = ": tl.constexpr"
            case Float(wide=True):
                annotation = ": tl.float64"
            case Integer(_, value, multiple, wide):
                # A stride only ever multiplies a 64-bit index, and an annotation would hide that it is 1.
                is_stride = specialised and (symbol := value.as_symbol) is not None and ".stride(" in symbol.name
                annotation = ": tl.int64" if wide and not is_stride else ""
                if fitting.divisors.of(value) % _SEEN:
                    if multiple > 1:
                        restated.append(f"{name} = {name} // {multiple} * {multiple}")
                    if not specialised:
                        unspecialised.append(quoted(name))
        declared.append(name + annotation)
    decorator = f"@triton.jit(do_not_specialize=[{', '.join(unspecialised)}])" if unspecialised else "@triton.jit"
    if restated:
        restated.insert(0, "# These are multiples already; saying so allows wide accesses.")
    return decorator, declared, restated


def _stored_pointers(launch: Launch, functions: list[ast.FunctionDef]) -> dict[str, set[str]]:
    """The parameters of each function that point at `STORED`."""
    entry = {p.name for p in launch.parameters if isinstance(p, Pointer) and p.buffer.dtype is STORED}
    found = {functions[-1].name: entry}
    pieces = {function.name: function for function in functions[:-1]}
    for node in ast.walk(functions[-1]):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in pieces:
            pairs = zip(pieces[node.func.id].args.args, node.args, strict=True)
            found.setdefault(node.func.id, set()).update(own.arg for own, given in pairs if ast.unparse(given) in entry)
    return found


class _Editor:
    """Changes a function's text in place, which keeps its comments."""

    def __init__(self, function: ast.FunctionDef, lines: list[str], renamed: Mapping[str, str]) -> None:
        self.function, self.lines, self.renamed = function, lines, renamed
        self.types: set[str] = set()
        self._edits: dict[int, list[tuple[int, int, str]]] = {}
        self._statements: dict[int, str | None] = {}
        for statement in function.body:
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and node.id in renamed:
                    self._replace(node, renamed[node.id])

    def _replace(self, node: ast.expr, text: str) -> None:
        assert node.end_col_offset is not None and node.lineno == node.end_lineno
        self._edits.setdefault(node.lineno, []).append((node.col_offset, node.end_col_offset, text))

    def _surround(self, node: ast.expr, before: str, after: str, dropped: tuple[int, int] = (0, 0)) -> None:
        """`dropped` counts the characters that go, before the node and after it."""
        assert node.end_lineno is not None and node.end_col_offset is not None
        self._edits.setdefault(node.lineno, []).append((node.col_offset - dropped[0], node.col_offset, before))
        end = node.end_col_offset
        self._edits.setdefault(node.end_lineno, []).append((end, end + dropped[1], after))

    def _in_brackets(self, node: ast.expr) -> bool:
        assert node.end_lineno is not None
        before, after = self.lines[node.lineno - 1], self.lines[node.end_lineno - 1]
        return before[: node.col_offset].endswith("(") and after[node.end_col_offset :].startswith(")")

    def fit(
        self, types: Mapping[DType, str], stored: set[str], callees: Mapping[str, tuple[str, list[str]]], names: Globals
    ) -> None:
        spelled = {type_name(dtype): name for dtype, name in types.items()}
        nodes = [node for statement in self.function.body for node in ast.walk(statement)]
        converted = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "to"}
        dropped: set[ast.AST] = set()
        for node in nodes:
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name("tl"), "store"), [_, ast.Call(ast.Attribute(value, "to"), [dtype]), *_]
                ):
                    if spelled.get(ast.unparse(dtype)) == types.get(STORED, ""):  # a store converts by itself
                        brackets = self._in_brackets(value)
                        self._surround(value, "", "", (brackets, brackets + len(f".to({ast.unparse(dtype)})")))
                        dropped.add(dtype)
                case ast.Call(ast.Attribute(ast.Name("tl"), "load"), [pointer, *_]) if node not in converted:
                    while isinstance(pointer, ast.BinOp):
                        pointer = pointer.left
                    if ast.unparse(pointer) in stored:
                        self._surround(node, "", f".to({types[STORED]})")
                        self.types.add(types[STORED])
                case ast.Attribute(ast.Name("tl"), "device_assert"):
                    self._replace(node, names.helper("assert"))
                case ast.Attribute(ast.Name("tl"), attr) if f"tl.{attr}" in spelled and node not in dropped:
                    self._replace(node, spelled[f"tl.{attr}"])
                    self.types.add(spelled[f"tl.{attr}"])
                case ast.Expr(ast.Call(ast.Name(name), args)) if name in callees:
                    callee, passed = callees[name]
                    given = [
                        re.sub(r"\w+", lambda word: self.renamed.get(word[0], word[0]), ast.unparse(a)) for a in args
                    ]
                    self._statements |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1))
                    self._statements[node.lineno] = " " * node.col_offset + f"{callee}({', '.join(given + passed)})"
                    self.types.update(passed)
        for condition in spread_conditions(self.function):
            brackets = self._in_brackets(condition)
            self._surround(condition, "tl.where(", ", True, False)", (brackets, brackets))
        self._drop_unread(nodes)

    def _drop_unread(self, nodes: list[ast.AST]) -> None:
        """Drops the lines that make a value which nothing reads, such as the index of a loop with one step."""
        reads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
        assignments = {node: node.targets[0] for node in nodes if isinstance(node, ast.Assign)}
        updated = {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
        while True:
            read = updated | {node.id for node in reads}
            idle = [each for each, name in assignments.items() if isinstance(name, ast.Name) and name.id not in read]
            if not idle:
                break
            gone = {number for each in idle for number in range(each.lineno, (each.end_lineno or 0) + 1)}
            self._statements |= dict.fromkeys(gone)
            reads = [node for node in reads if node.lineno not in gone]
            assignments = {each: name for each, name in assignments.items() if each.lineno not in gone}
        for names in assignments.values():
            for target in getattr(names, "elts", ()):
                if target.id not in read:
                    self._replace(target, "_")

    def body(self, first: list[str] | None = None) -> list[str]:
        """The function's lines after its header, with `first` after the docstring."""
        statements, result = self.function.body, []
        start = statements[0].lineno
        for number in range(start, (self.function.end_lineno or 0) + 1):
            line = self.lines[number - 1]
            for begin, end, text in sorted(self._edits.get(number, ()), reverse=True):
                line = line[:begin] + text + line[end:]
            if line.lstrip().startswith("#"):  # a spec's own comment might be a directive to some tool
                line = re.sub(r"(#[^#]*?)\s*#.*", r"\1", line)
            if (kept := self._statements.get(number, line)) is not None:
                result.append(kept)
            if number == statements[0].end_lineno:
                result += [INDENT + each for each in first or ()]
        return result
