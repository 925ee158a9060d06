"""Loads a file of ops with its imports, and checks every op."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from topsc.dsl.builtins import BUILTINS
from topsc.dsl.check import signature, static
from topsc.dsl.check.checker import Checker
from topsc.dsl.check.definition import Definition
from topsc.dsl.check.spec import Spec
from topsc.dsl.collector import collector_paused
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake, too_large
from topsc.grammar import limits, reading, syntax
from topsc.grammar.errors import Diagnostic, SpecError
from topsc.grammar.parser import parse, parse_leniently
from topsc.grammar.source import Source, Span


class Module:
    """The ops of one file. `imported` has those of the files that it imports, at any depth.

    It is pickled as the text of all those files, so it loads again where they are missing or have changed.
    """

    def __init__(self, source: Source, imports: Mapping[str, Module]) -> None:
        self.source, self.imports = source, dict(imports)
        self.ops: dict[str, Spec] = {}
        self.imported: dict[str, Spec] = {}

    def files(self) -> list[Module]:
        """This module and those that it imports, at any depth: each once, and after all of its own imports."""
        found: dict[Module, None] = {}

        def visit(module: Module) -> None:
            if module not in found:
                for imported in module.imports.values():
                    visit(imported)
                found[module] = None

        visit(self)
        return list(found)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_source, (self.source, self.imports)

    def __deepcopy__(self, memo: Any) -> Module:
        return self


def load_text(
    text: str, name: str = "<spec>", first_line: int = 1, folder: str | os.PathLike[str] | None = None
) -> Module:
    """Imports are relative to `folder`, by default the current one."""
    return _Loader().load(reading.from_text(text, name, first_line), os.fspath(folder or ""))


def load_file(path: str | os.PathLike[str]) -> Module:
    return _Loader().load_file(os.fspath(path))


@collector_paused()
def from_source(source: Source, imports: Mapping[str, Module]) -> Module:
    """`imports` has the module for each path that the source imports, so no file is read."""
    return _check(parse(source), imports, [], lost_import=False)


class _Loader:
    def __init__(self) -> None:
        self.loaded: dict[str, Module | SpecError] = {}
        self.loading: dict[str, str] = {}

    def load_file(self, path: str) -> Module:
        source = reading.from_file(path)
        identity = os.path.realpath(path)
        if identity in self.loading:
            cycle = list(self.loading.values())[list(self.loading).index(identity) :]
            raise SpecError(f"import cycle: {' imports '.join([*cycle, path])}")
        if len(self.loading) >= limits.IMPORT_DEPTH:
            raise SpecError(f"imports are nested deeper than the limit of {limits.IMPORT_DEPTH}")
        if identity not in self.loaded:
            self.loading[identity] = path
            try:
                self.loaded[identity] = self.load(source, os.path.dirname(path))
            except SpecError as error:
                self.loaded[identity] = error
            del self.loading[identity]
        outcome = self.loaded[identity]
        if isinstance(outcome, SpecError):
            raise outcome
        return outcome

    @collector_paused()
    def load(self, source: Source, folder: str) -> Module:
        problems: list[Diagnostic] = []
        file = parse_leniently(source, problems)
        imports, lost_import = {}, False
        for item in file.items:
            if isinstance(item, syntax.Import):
                path = os.path.join(folder, item.path)
                try:
                    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
                        raise SpecError(f"{path}: only a regular file can be imported")
                    imports[item.path] = self.load_file(path)
                except SpecError as error:
                    problems += [d if d.span else Diagnostic(d.message, item.span) for d in error.diagnostics]
                    lost_import = True
        return _check(file, imports, problems, lost_import)


@cache
def _prelude() -> dict[str, Definition]:
    text = (files("topsc.dsl.builtins") / "prelude.tops").read_text(encoding="utf-8")
    definitions: dict[str, Definition] = {}
    for op in parse(Source("prelude.tops", text)).items:
        assert isinstance(op, syntax.Op)
        definitions[op.name.name] = Definition(op, _signature(op, []), definitions, in_prelude=True)
    return definitions


class _Prelude(Mapping[str, Definition]):
    """The prelude, which is not read until a name is found neither in the file nor among the other builtins."""

    def __getitem__(self, name: str) -> Definition:
        if name in BUILTINS:
            raise KeyError(name)
        return _prelude()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_prelude())

    def __len__(self) -> int:
        return len(_prelude())


def _signature(op: syntax.Op, mistakes: list[Mistake]) -> signature.Signature:
    return signature.read(op, Checker(Context(), {}, {}).evaluate, mistakes)


def _check(file: syntax.File, imports: Mapping[str, Module], problems: list[Diagnostic], lost_import: bool) -> Module:
    module = Module(file.source, imports)
    own: dict[str, Definition | None] = dict.fromkeys(file.unparsed)
    ops = [item for item in file.items if isinstance(item, syntax.Op)]
    _gather_imports(file, module, problems)
    borrowed = {name: spec.definition for name, spec in module.imported.items()}
    visible: Any = ChainMap(own, borrowed, _Prelude())  # type: ignore[arg-type]
    for op in ops:
        mistakes: list[Mistake] = []
        definition = Definition(op, _signature(op, mistakes), visible)
        if op.name.name in own:
            problems.append(Diagnostic(f"there are two ops called {op.name.name}", op.name.span, "rename one of them"))
        own[op.name.name] = None if mistakes else definition
        problems += [mistake.diagnostic for mistake in mistakes]

    specs: dict[str, Spec] = {}
    steps = 0
    for definition in _callees_first([d for d in own.values() if d], problems):
        report = static.check(definition, steps)
        steps = report.steps
        mistakes = [m for m in report.mistakes if not (lost_import and m.message.startswith("unknown op"))]
        found = [mistake.diagnostic for mistake in mistakes] + _misplaced_returns(definition.op)
        problems += found
        definition.sound = definition.sound and not found and not report.mistakes
        specs[definition.name] = Spec(definition, report, module)
        if len(problems) >= limits.ERRORS or any(mistake.fatal for mistake in mistakes):
            break
    if problems:
        here = file.source
        ordered = sorted(
            dict.fromkeys(problems), key=lambda d: d.span.start if d.span and d.span.source is here else -1
        )
        raise SpecError(ordered[: limits.ERRORS])
    module.ops = {op.name.name: specs[op.name.name] for op in ops}
    return module


def _gather_imports(file: syntax.File, module: Module, problems: list[Diagnostic]) -> None:
    """A file's own op hides an imported one, and one imported directly hides one that came along with an import."""
    own = {item.name.name for item in file.items if isinstance(item, syntax.Op)}
    direct: dict[str, Spec] = {}
    for item in file.items:
        if isinstance(item, syntax.Import) and item.path in module.imports:
            module.imported = module.imports[item.path].imported | module.imported
            for name, spec in module.imports[item.path].ops.items():
                first = direct.setdefault(name, spec)
                if first is not spec and name not in own:
                    message = f"{name} is imported twice: from {first.span.source.name} and {spec.span.source.name}"
                    problems.append(Diagnostic(message, item.span, "rename one of them"))
    module.imported = {name: spec for name, spec in (module.imported | direct).items() if name not in own}


def _misplaced_returns(op: syntax.Op) -> list[Diagnostic]:
    is_optional = any(parameter.mutable for parameter in op.parameters) and not (op.result or op.backward)
    found = _misplaced_return(op.body, op.name.name, op.name.span, is_optional)
    return found + (_misplaced_return(op.backward.body, "backward", op.backward.span) if op.backward else [])


def _misplaced_return(
    body: Sequence[syntax.Statement], name: str, span: Span, is_optional: bool = False
) -> list[Diagnostic]:
    returns = [i for i, statement in enumerate(body) if isinstance(statement, syntax.Return)]
    if returns and returns[0] < len(body) - 1:
        hint = "an op has one `return`, at its end"
        return [Diagnostic("this statement comes after the return", body[returns[0] + 1].span, hint)]
    last = body[-1] if body else None
    if returns or is_optional or (isinstance(last, syntax.Require) and isinstance(last.value, syntax.Broken)):
        return []
    result = last.target.span.text if isinstance(last, syntax.Assign) else "..."
    return [Diagnostic(f"{name} has no return", span, f"end it with `return {result}`")]


def _callees_first(definitions: list[Definition], problems: list[Diagnostic]) -> list[Definition]:
    """The ops in an order for checking. It reports recursion, and gives none if one is too large to inline."""
    calls: dict[Definition, list[tuple[syntax.Call, Definition]]] = {}
    for definition in definitions:
        expressions = [node for statement in definition.op.statements for node in statement.value.walk()]
        definition.steps = len(expressions)
        calls[definition] = [
            (node, callee)
            for node in expressions
            if isinstance(node, syntax.Call) and isinstance(node.function, syntax.Name)
            if node.function.name not in definition.signature.names
            if (callee := definition.visible.get(node.function.name))
        ]
    order: dict[Definition, None] = {}
    for root in definitions:
        path = {root: iter(calls[root])} if root not in order else {}
        while path:
            current = next(reversed(path))
            call, callee = next(path[current], (None, None))
            if call is None or callee is None:
                del path[current]
                current.steps += sum(callee.steps for _, callee in calls[current] if callee.sound)
                if current.steps > limits.STEPS:
                    what = f"the size of {current.name}, with its calls inlined,"
                    problems.append(too_large(what, limits.STEPS, current.op.name.span).diagnostic)
                    return []
                order[current] = None
            elif callee in path:
                cycle = list(path)[list(path).index(callee) :]
                hides = callee.name in BUILTINS or callee.name in _prelude()
                hint = f"your op hides the builtin {callee.name}; give it another name" if hides else None
                message = f"recursion is not allowed: {' calls '.join(d.name for d in (*cycle, callee))}"
                problems.append(Diagnostic(message, call.span, hint or "calls are inlined, so they must end"))
                for member in cycle:
                    member.sound = False
            elif callee in calls and callee not in order:
                path[callee] = iter(calls[callee])
    return list(order)
