"""Gathers the kernels of all plans in one module, each once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from topsc.codegen.emit.printer import function_lines, helper_lines
from topsc.codegen.kernel import library, passes
from topsc.codegen.kernel.ir import Assert, Expr, Function, Invocation, Loop, Statement
from topsc.codegen.kernel.tiles import name
from topsc.codegen.plan import Launch
from topsc.dsl.ir.dtypes import DType
from topsc.export.variants.floats import ROUNDED, STORED
from topsc.export.writers import fitting as fit
from topsc.export.writers.fitting import Fitting
from topsc.export.writers.python import Globals, Namespace

_TYPE_NAMES = {STORED: "FLOAT", ROUNDED: "ROUNDED"}


@dataclass(frozen=True)
class ExportedKernel:
    """A kernel's name in the module, and its parameters for the dtypes that stand-ins have at a call."""

    name: str
    types: Mapping[DType, str]


class Kernels:
    def __init__(self, names: Globals) -> None:
        self.names = names
        self._helpers: dict[str, str] = {}
        self._named: dict[tuple[str, ...], str] = {}
        self._fresh: list[list[str]] = []

    def __len__(self) -> int:
        return len(self._named)

    def take_new(self) -> list[list[str]]:
        """The definitions that were added since the last time."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def helpers(self) -> list[list[str]]:
        """The definitions of the library's functions that any kernel uses."""
        return [helper_lines(library.source_of(each, self._helpers)) for each in library.needed(self._helpers)]

    def add(self, launch: Launch, stem: str, fitting: Fitting) -> ExportedKernel:
        """`stem` starts the names of the launch's functions."""
        kernel = launch.kernel
        words = {word for function in kernel.functions for word in passes.variables(function)}
        for helper in library.needed(x.attribute for x in kernel.expressions() if x.op == "function"):
            self._helpers[helper] = self._helpers.get(helper) or self.names.take(self.names.prefix + helper)
        renamed = {old: new for old, new in fitting.renamed.items() if new not in words} | self._helpers
        local = Namespace(words)
        types = {dtype: local.take(wish) for dtype, wish in _TYPE_NAMES.items() if fitting.stand_ins}
        callees: dict[str, tuple[str, list[str]]] = {}

        def linked(statement: Statement) -> Statement:
            match statement:
                case Invocation(function, args):
                    callee, passed = callees[function]
                    return replace(statement, function=callee, args=(*args, *map(name, passed)))
                case Loop() if statement.stages > 1:
                    return replace(statement, iterator=self.names.helper("range"))
                case Assert(condition, message):
                    return Invocation(self.names.helper("assert"), (condition, Expr("string", (), message)))
            return statement

        for function in kernel.functions:
            body = fit.for_other_tools(passes.without_dead_code(function.body))
            if types:
                body = fit.with_type_parameters(body, types, fit.stored_pointers(kernel, function) * fitting.mixed)
            fitted = replace(function, body=passes.with_statements(body, linked))
            if function is kernel.functions[-1]:
                fitted = fit.as_entry(fitted, kernel.parameters, fitting, renamed)
            fitted = fit.declaring(passes.renamed(fitted, renamed), types.values())
            passed = [each.name for each in fitted.parameters[len(function.parameters) :]]
            callees[function.name] = self._define(fitted, stem + function.name.removeprefix(launch.name), words), passed
        own, passed = callees[launch.name]
        return ExportedKernel(own, {dtype: parameter for dtype, parameter in types.items() if parameter in passed})

    def _define(self, function: Function, wish: str, avoiding: set[str]) -> str:
        key = tuple(function_lines(replace(function, name="")))
        if key not in self._named:
            self._named[key] = self.names.take(wish, avoiding)
            self._fresh.append(function_lines(replace(function, name=self._named[key])))
        return self._named[key]
