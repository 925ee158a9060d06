"""Writes each op's public function, and the definitions that make it and its passes PyTorch ops."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from topsc.dsl.check.instance import Results
from topsc.dsl.check.signature import Parameter
from topsc.dsl.check.spec import Spec
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import Size
from topsc.export.writers.entries import Served, declared
from topsc.export.writers.launches import Launcher
from topsc.export.writers.python import Globals, Locals, Namespace, condition, docstring, indented, quoted

_MOST_PARAMETERS = 64  # of a PyTorch op
_RESERVED = ("Ellipsis", "NoneType", "property")  # by the language of schemas, beside Python's keywords
_TYPES = {"int": "SymInt", "ints": "SymInt[]", "float": "float", "bool": "bool", "str": "str", "dtype": "ScalarType"}
_ABOUT = "# The ops as PyTorch knows them. Only tracers and dispatch modes call these."


class Operators:
    def __init__(self, names: Globals) -> None:
        self.names = names
        self._taken = Namespace([*_RESERVED, "name"])
        self._lines: list[str] = []

    def definitions(self) -> list[list[str]]:
        return [[_ABOUT, *self._lines]] if self._lines else []

    def public_function(
        self, name: str, entry: str, spec: Spec, served: Sequence[Served], local: Locals, doc: str
    ) -> list[str]:
        """While a graph is compiled it calls the op, which a compiler decomposes into what the `entry` does."""
        helper, arguments = self.names.helper, ", ".join(local.parameters.values())
        lines = docstring(doc)
        if len(spec.parameters) <= _MOST_PARAMETERS:
            op = self._taken.take(_plain(name))
            schema = f"({_parameters(spec, local)}) -> {_returns([each.variant.instance.results for each in served])}"
            self._lines.append(f"{name}.op = {helper('define_op')}({quoted(op)}, {entry}, {quoted(schema)})")
            own = [(parameter, local.parameters[parameter.name]) for parameter in spec.parameters]
            tests = [f"{self.names.builtin('torch')}.compiler.is_compiling()"]
            if numbers := [text for parameter, text in own if parameter.kind in ("int", "ints", "float")]:
                tests.append(f"{helper('are_plain')}({', '.join(numbers)})")
            given = [f"{helper('static')}({text})" if _is_either(parameter) else text for parameter, text in own]
            lines += [condition("if", tests), *indented([f"return {helper('OPS')}.{op}.default({', '.join(given)})"])]
        for function in (each.function for each in served if each.function):
            self._lines += map(self._definition, function.launchers)
        return [f"def {name}({declared(spec, local)}):", *indented([*lines, f"return {entry}({arguments})"])]

    def _definition(self, launcher: Launcher) -> str:
        arguments = [quoted(self._taken.take(_plain(launcher.name))), launcher.name, f"results={launcher.results}"]
        if launcher.changes:
            arguments += [f"changes={launcher.changes}", f"protect={self.names.helper('protect_readers')}"]
        arguments += ["has_tables=True"] * launcher.has_tables
        return f"{self.names.helper('define_pass')}({', '.join(arguments)})"


def _plain(name: str) -> str:
    """A schema has only ASCII names."""
    return re.sub(r"\W", "", name, flags=re.ASCII).lstrip("0123456789_") or "value"


def _is_either(parameter: Parameter) -> bool:
    return parameter.kind == "ints" and parameter.takes_one_int


def _parameters(spec: Spec, local: Locals) -> str:
    names, texts = Namespace(_RESERVED), []
    defaults = [_default(parameter) for parameter in spec.parameters]
    for place, parameter in enumerate(spec.parameters):
        tensor = f"Tensor(a{place}!)" if parameter.mutable else "Tensor"
        kind = {"tensor": tensor, "list": f"{tensor}[]", **_TYPES}[parameter.kind] + "?" * parameter.optional
        kind = "Any" if _is_either(parameter) else kind
        default = f"={defaults[place]}" if all(defaults[place:]) else ""
        texts.append(f"{kind} {names.take(_plain(local.parameters[parameter.name]))}{default}")
    return ", ".join(texts)


def _default(parameter: Parameter) -> str:
    """Empty if it has none that a schema can spell."""
    value = parameter.default
    is_plain = parameter.kind in ("int", "float", "bool") and value is not None and math.isfinite(value)
    return repr(value) if parameter.optional or (parameter.has_default and is_plain) else ""


def _returns(variants: Sequence[Results]) -> str:
    """`Any` where the calls differ, or where no schema tells a tuple of one item from that item."""
    found = set()
    for results in variants:
        kinds = [
            {"tensor": "Tensor", "ints": "Tensor", "list": "Tensor[]"}.get(item.kind) or _number_type(item.numbers[0])
            for item in results.items
        ]
        is_single = len(kinds) == 1
        found.add(f"({', '.join(kinds)})" if not is_single else "Any" if results.is_tuple else kinds[0])
    return found.pop() if len(found) == 1 else "Any"


def _number_type(number: Number) -> str:
    return "bool" if isinstance(number, bool) else "SymInt" if isinstance(number, Size | int) else "Scalar"
