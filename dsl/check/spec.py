"""An op as its callers see it: parameters, and a graph for each kind of call."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from topsc.dsl.check import examples, implications, static
from topsc.dsl.check.binding import Binding, TensorType
from topsc.dsl.check.definition import Definition
from topsc.dsl.check.instance import InputSource, Instance, Result, Results, instantiate
from topsc.dsl.check.signature import Parameter
from topsc.dsl.collector import collector_paused
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics.context import Condition, Context
from topsc.dsl.semantics.settings import USUAL, Settings
from topsc.dsl.semantics.values import Mistake
from topsc.dsl.symbolic.sizes import Values
from topsc.grammar.errors import ShapeError, printable

if TYPE_CHECKING:
    from topsc.dsl.check.module import Module

__all__ = ["Call", "Condition", "InputSource", "Instance", "Parameter", "Result", "Results", "Spec", "TensorType"]

_KINDS_KEPT = 256
_INSTANCES_KEPT = 32
"""For each kind of call."""


@dataclass(frozen=True)
class Call:
    """`values` has the number of each symbol in the instance's graph."""

    instance: Instance
    values: Values


class Spec:
    """One checked op. It is pickled and copied by way of its module's text."""

    def __init__(
        self, definition: Definition, report: static.Findings, module: Module, settings: Settings = USUAL
    ) -> None:
        self.definition, self.module, self._report = definition, module, report
        self.name, self.doc, self.span = definition.name, definition.op.doc, definition.op.span
        self.parameters = definition.signature.parameters
        self._instances: OrderedDict[Any, tuple[Instance, ...]] = OrderedDict()
        self._lock = threading.Lock()
        self.settings = settings
        self._others: dict[Settings, Spec] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _op_of, (self.module, self.name)

    def __deepcopy__(self, memo: Any) -> Spec:
        return self

    def __repr__(self) -> str:
        return f"<op {self.signature}>"

    @cached_property
    def _at_another_rank(self) -> static.Findings:
        """What differs between two lengths of `...` depends on the call, so it is not reported."""
        if self.definition.signature.has_ellipsis:
            report = static.check_at_rank(self.definition, self._report.rank + 1)
            return self._report if report.mistakes else report
        return self._report

    @cached_property
    def _result_text(self) -> str:
        signature = self.definition.signature
        if signature.results is None:
            return self._report.result if self._report.result == self._at_another_rank.result else "?"
        text = ", ".join(result.type_text for result in signature.results)
        return f"({text})" if signature.returns_tuple else text

    def _header(self, parameters: list[Parameter]) -> str:
        result = "" if self._result_text == "?" else f" -> {self._result_text}"
        return f"{self.name}({', '.join(map(str, parameters))}){result}"

    @cached_property
    def signature(self) -> str:
        """The header, with the result type inferred if it is not written. ? stands where only a call can tell."""
        return self._header(list(self.parameters))

    @cached_property
    def conditions(self) -> tuple[str, ...]:
        """What each call must keep, beyond the parameters' shapes."""
        elsewhere = {condition.text for condition in self._at_another_rank.conditions}
        shared = [condition for condition in self._report.conditions if condition.text in elsewhere]
        return (*(condition.text for condition in implications.essential(shared)), *self._report.deferred)

    @cached_property
    def _title(self) -> str:
        tensors = [parameter for parameter in self.parameters if parameter.kind in ("tensor", "list")]
        return f"{self._header(tensors)}, from {os.path.basename(self.span.source.name)}:{self.span.line}"

    def under(self, settings: Settings) -> Spec:
        """The same op, whose calls are bound under these settings."""
        if settings == self.settings:
            return self
        if settings not in self._others:
            self._others.setdefault(settings, Spec(self.definition, self._report, self.module, settings))
        return self._others[settings]

    def bind(self, arguments: Mapping[str, Any]) -> Call:
        """The graph and the numbers for these arguments, which are plain data; or a ShapeError."""
        binding = Binding(self.name, self.definition.signature, arguments)
        with self._lock:
            instances = self._instances.get(binding.key, ())
            if instances:
                self._instances.move_to_end(binding.key)
        for instance in instances:
            if instance.serves(binding.values):
                return Call(instance, binding.values)
        # A call that breaks a condition is checked afresh too, which gives the error in that call's numbers.
        instance = self._instantiate(binding)
        with self._lock:
            instances = self._instances.get(binding.key, ())
            instance = next((other for other in instances if other.serves(binding.values)), instance)
            if instance not in instances:
                self._instances[binding.key] = (instance, *instances[: _INSTANCES_KEPT - 1])
            if len(self._instances) > _KINDS_KEPT:
                self._instances.popitem(last=False)
        return Call(instance, binding.values)

    @collector_paused()
    def _instantiate(self, binding: Binding) -> Instance:
        context = Context(binding.values, self.settings)
        try:
            with static.within_the_stack(self.span):
                return instantiate(context, self.definition, binding, self._title)
        except Mistake as mistake:
            if context.read_default_float and (default := self.settings.default_float) is not DType.f32:
                with suppress(ShapeError):  # an op may insist on f32, as by a declared result, and loading agreed
                    in_f32 = self.under(replace(self.settings, default_float=DType.f32))
                    return replace(in_f32._instantiate(binding), default_float=default)
            origin = binding.provenance(sorted(name.name for name in context.mentioned), said=mistake.message)
            lines = [f"{self.name}: {mistake.message}" + (f" ({origin})" if origin else "")]
            lines += [f"{mistake.span}: note: in this expression"] if mistake.span else []
            error = ShapeError(printable("\n".join(lines + mistake.diagnostic.details())))
            error.__dict__["failed"] = mistake.failed
            raise error from None

    def example_arguments(
        self, sizes: Mapping[str, Any], dtype: DType = DType.f32, large: bool = False
    ) -> dict[str, Any]:
        """Valid arguments, as plain data. `sizes` gives sizes and parameters by name, and the rest are chosen."""
        return examples.search(self.name, self.definition.signature, self.bind, sizes, dtype, large, self._report)


def _op_of(module: Module, name: str) -> Spec:
    return module.ops[name]
