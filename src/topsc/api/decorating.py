"""`@topsc.op`: gives a function or a method the body of an op.

The result is a plain function with the same parameters, so a module that has one holds nothing of topsc's, and copies,
pickles and compiles as any other does.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, TypeVar

from torch import nn

from topsc.api.ops import Op
from topsc.api.placing import SpecPlace
from topsc.dsl.check.module import Module, load_file
from topsc.dsl.check.spec import Spec
from topsc.grammar.errors import SpecError
from topsc.runtime.call.arguments import ArgumentError, default_of

Function = TypeVar("Function", bound=Callable[..., Any])

_FILE = re.compile(r"(?P<path>[^\n{]*\.tops)(:(?P<name>\w+))?")
_NEEDED: Any = Parameter.empty


@dataclass(frozen=True)
class Decorated:
    """`body` is the function as it was written, and `arguments` turns its arguments into the op's, by name."""

    op: Op
    body: Callable[..., Any]
    arguments: Callable[..., dict[str, Any]]


def op(spec: str | os.PathLike[str] | Op) -> Callable[[Function], Function]:
    """Makes a function or a method run an op. `spec` is its text, `"file.tops:name"` or a loaded op.

    Arguments go to the op's parameters of the same names, and a method finds the others on `self`. The function's own
    body is run only by `topsc.verify`, as the reference; it may be `...`.
    """
    place = SpecPlace.of(inspect.currentframe().f_back)  # type: ignore[union-attr, arg-type]
    source, name = (spec, None) if isinstance(spec, Op) else _load(spec, place)

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not inspect.isfunction(function):
            hint = "; put it on the forward method" if isinstance(function, type | nn.Module) else ""
            raise TypeError(f"topsc.op decorates a function or a method, not {function!r}{hint}")
        chosen = source if isinstance(source, Op) else Op(_choose(source, name or function.__name__, name, place))
        return _decorated(function, chosen, place)

    return decorate


def _load(spec: Any, place: SpecPlace) -> tuple[Module, str | None]:
    if not isinstance(spec, str | os.PathLike):
        hint = '; write @topsc.op("op f(x: [N]) { ... }"), or @topsc.fuse to need no spec' * inspect.isfunction(spec)
        raise TypeError(
            f'topsc.op takes a spec\'s text, "file.tops:name" or one loaded op, not {type(spec).__name__}{hint}'
        )
    if isinstance(spec, str) and not _FILE.fullmatch(spec):
        return place.load(spec), None
    match = _FILE.fullmatch(os.fspath(spec))
    path, name = match.group("path", "name") if match else (os.fspath(spec), None)
    tried = dict.fromkeys([os.path.join(place.folder, path), path])
    for candidate in tried:
        if os.path.exists(candidate):
            return load_file(candidate), name
    raise SpecError(f"{place}: error: no such file: {' or '.join(map(os.path.abspath, tried))}")


def _choose(module: Module, wanted: str, named: str | None, place: SpecPlace) -> Spec:
    """The op that is named, or that has the function's name; else a file's only op, or a text's last."""
    if wanted in module.ops:
        return module.ops[wanted]
    is_text = module.source.name.startswith(place.file)
    if not named and module.ops and (is_text or len(module.ops) == 1):
        return list(module.ops.values())[-1]
    subject = "this spec" if is_text else module.source.name
    raise SpecError(f"{place}: error: {subject} has no op {wanted}; its ops are {', '.join(module.ops) or 'none'}")


def _decorated(body: Any, op: Op, place: SpecPlace) -> Callable[..., Any]:
    parameters = list(inspect.signature(body).parameters.values())
    owner = _owner(body, parameters, op.spec)
    _check(body, parameters[owner is not None :], owner, op.spec, place)
    names = [parameter.name for parameter in op.spec.parameters]
    function: Any = functools.update_wrapper(_forwarding(body, parameters, owner, op.spec, op), body)
    arguments = _forwarding(body, parameters, owner, op.spec, lambda *given, **_: dict(zip(names, given, strict=True)))
    function.op, function._topsc_decorated = op, Decorated(op, body, arguments)
    function.__doc__ = body.__doc__ or op.__doc__
    return function


def _owner(body: Any, parameters: list[Parameter], spec: Spec) -> str | None:
    """The name of a method's `self`."""
    if not parameters or parameters[0].kind > Parameter.POSITIONAL_OR_KEYWORD:
        return None
    first, scope = parameters[0].name, body.__qualname__.rpartition(".")[0]
    is_method = first in ("self", "cls") or (scope and not scope.endswith("<locals>"))
    return first if is_method and all(parameter.name != first for parameter in spec.parameters) else None


def _check(body: Any, parameters: list[Parameter], owner: str | None, spec: Spec, place: SpecPlace) -> None:
    kinds = {parameter.name: parameter.kind for parameter in spec.parameters}
    start = f"{place}: error: {body.__qualname__}"
    for parameter in parameters:
        name = parameter.name
        if parameter.kind is Parameter.VAR_KEYWORD or (
            parameter.kind is Parameter.VAR_POSITIONAL and kinds.get(name) not in ("list", "ints")
        ):
            raise SpecError(
                f"{start} takes {parameter.replace(annotation=Parameter.empty)}, but arguments go to the op by name\n"
                f"hint: name each one; the op is {spec.signature}"
            )
        if name not in kinds and name != "out":
            close = difflib.get_close_matches(name, kinds, 1)
            hint = f"did you mean {close[0]}?" if close else f"the op is {spec.signature}"
            raise SpecError(f"{start} takes {name}, but the op has no parameter of that name\nhint: {hint}")
    taken = {parameter.name for parameter in parameters}
    missing = [p.name for p in spec.parameters if p.name not in taken and not p.has_default]
    if missing and owner is None:
        raise SpecError(
            f"{start} does not take {', '.join(missing)}, which the op needs\n"
            "hint: only a method finds the op's other parameters, on self"
        )


def _forwarding(
    body: Any, parameters: list[Parameter], owner: str | None, spec: Spec, target: Callable[..., Any]
) -> Callable[..., Any]:
    """A function with these parameters that calls `target` with the op's arguments, in order.

    It is compiled from text, since binding arguments in Python would cost more than the op's own call, and since
    `torch.compile` keeps only a few graphs for each code object.
    """
    taken = {parameter.name for parameter in parameters}
    scope: dict[str, Any] = {}

    def held(value: Any) -> str:
        name = f"_topsc_{len(scope)}"
        scope[name] = value
        return name

    given = []
    for parameter in spec.parameters:
        default = held(default_of(parameter) if parameter.has_default else _NEEDED)
        if parameter.name in taken or owner is None:
            given.append(parameter.name if parameter.name in taken else default)
        else:
            given.append(f"{held(_attribute)}({owner}, {parameter.name!r}, {default}, {spec.name!r})")
            if parameter.kind == "list":
                given[-1] = f"{held(_listed)}({given[-1]})"
    if "out" in taken and "out" not in given:
        given.append("out=out")
    bare = inspect.Signature([Parameter(parameter.name, parameter.kind) for parameter in parameters])
    code = inspect.unwrap(body).__code__  # tracebacks then show the line of the decorator
    text = "\n" * (code.co_firstlineno - 1) + f"def call{bare}: return {held(target)}({', '.join(given)})"
    exec(compile(text, code.co_filename, "exec", dont_inherit=True), scope)
    function = scope.pop("call")
    function.__code__ = function.__code__.replace(co_name=body.__name__, co_qualname=body.__qualname__)
    defaults = [parameter for parameter in parameters if parameter.default is not Parameter.empty]
    function.__defaults__ = tuple(p.default for p in defaults if p.kind is not Parameter.KEYWORD_ONLY) or None
    function.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is Parameter.KEYWORD_ONLY} or None
    return function


def _attribute(owner: Any, name: str, default: Any, op: str) -> Any:
    value = getattr(owner, name, default)
    if value is _NEEDED:
        raise ArgumentError(f"{op}: {name} is neither an argument nor an attribute of this {type(owner).__name__}")
    return value


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, nn.ParameterList) else value
