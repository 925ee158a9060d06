"""Names programs in plain data, so that a traced or exported graph finds them again, in this process or another."""

from __future__ import annotations

import functools
import hashlib
import importlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from topsc.dsl.check.module import Module
from topsc.dsl.check.spec import Instance, Spec, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Graph
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.semantics.settings import USUAL, Settings
from topsc.grammar.errors import TopsError
from topsc.runtime.host.bounded import Bounded
from topsc.runtime.programs import derivatives
from topsc.runtime.programs.aliasing import parted
from topsc.runtime.programs.programs import Program

_INSTANCES = 256


class Family:
    """The programs of one op, which all loads of the same text share. `operator` is one of those loads."""

    def __init__(self, spec: Spec, token: str) -> None:
        self.spec, self.token = spec, token
        self.operator: Any = None
        self._programs: Bounded[Graph, Program] = Bounded(_INSTANCES)

    def program(self, instance: Instance, arguments: Mapping[str, Any], settings: Settings = USUAL) -> Program:
        """The program of the instance that these plain arguments were bound to."""
        if (program := self._programs.get(instance.graph)) is None:
            encoded = {name: _encoded(value) for name, value in arguments.items()}
            recipe = ((self.token, encoded, settings.default_float.name, settings.always_draws),)
            program = self._programs.keep(
                instance.graph, Program(simplify(instance.graph), recipe, written=instance.graph)
            )
        return program


_families: WeakValueDictionary[str, Family] = WeakValueDictionary()
_lock = threading.Lock()


@functools.lru_cache(maxsize=64)
def _digest(module: Module) -> str:
    texts = (module.source.text, [_digest(imported) for imported in module.imports.values()])
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]


def family(spec: Spec) -> Family:
    token = f"{spec.name}@{_digest(spec.module)}"
    with _lock:
        return _families.setdefault(token, Family(spec, token))


def loaded(token: str) -> Family:
    if token not in _families:
        importlib.import_module("topsc.api.ready_made")  # no user has the specs of `topsc.concat` and its kin
    if (found := _families.get(token)) is None:
        raise TopsError(
            f"this graph calls the topsc op {token.partition('@')[0]}: load the spec that it was traced with, "
            "unchanged, and keep the result of topsc.load while the graph runs"
        )
    return found


def follow(recipe: Sequence[Any]) -> Program:
    (token, encoded, *named), *steps = recipe
    settings = Settings(DType[named[0]], named[1]) if named else Settings(always_draws=True)
    root, arguments = loaded(token), {name: _decoded(value) for name, value in encoded.items()}
    made: Any = root.program(root.spec.under(settings).bind(arguments).instance, arguments, settings)
    for step in steps:
        match step:
            case ["writing"]:
                made = made.writing()
            case ["copying"]:
                made = made.copying()
            case ["pure"]:
                made = made.pure()
            case ["parted"]:
                made = parted(made).core
            case _:
                made = derivatives.take_step(made, step)
    return made


def _encoded(value: Any) -> Any:
    match value:
        case TensorType(shape, dtype):
            return {dtype.name: shape}
        case DType():
            return {value.name: None}
        case list() | tuple():
            return [_encoded(item) for item in value]
    return value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, shape),) = value.items()
        return DType[name] if shape is None else TensorType(tuple(shape), DType[name])
    return [_decoded(item) for item in value] if isinstance(value, list) else value
