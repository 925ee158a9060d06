"""An op as users hold it."""

from __future__ import annotations

import inspect
import keyword
from typing import Any

from topsc.api import pickles
from topsc.dsl.check.spec import Spec
from topsc.reports import inspection
from topsc.runtime.call import arguments
from topsc.runtime.call.operators import Operator
from topsc.runtime.dispatch import library
from topsc.runtime.programs import destinations
from topsc.runtime.programs.aliasing import parted


class Op(Operator):
    """Call it with the spec's parameters, by position or by name, and optionally with `out=`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.__name__ = self.__qualname__ = spec.name
        self.__doc__ = f"{spec.signature}\n\n{spec.doc}".strip()
        self.__signature__ = _signature(spec, self._takes_out)

    def inspect(self, /, *args: Any, **kwargs: Any) -> inspection.Inspection:
        """The launches that this call would make on the chip `arch` ("sm_90" by default). Meta tensors will do."""
        own = {parameter.name for parameter in self.spec.parameters}
        arch = "sm_90" if "arch" in own else kwargs.pop("arch", "sm_90")
        out = None if "out" in own else kwargs.pop("out", None)
        bound = self.bind(arguments.named(self.spec, args, kwargs))
        into = [] if out is None else arguments.flat_out(self.spec.name, out)
        if out is not None:
            destinations.check(self.spec.name, bound.job, bound.tensors, into)
        return inspection.inspect(self.spec, bound, into, arch, self.fates)

    def library_args(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The arguments with which `torch.ops.topsc.launch` makes this call's launches, as `opcheck` needs them."""
        bound = self.bind(arguments.named(self.spec, args, kwargs))
        return library.describe(bound.job.of(parted(bound.job.program).core), bound.inputs(), bound.floats)

    def __repr__(self) -> str:
        return f"<topsc op {self.spec.signature.removeprefix('op ')}>"

    def _repr_html_(self) -> str:
        from topsc.reports import notebook

        return notebook.of_op(self.spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced(self.spec.module, self.spec.name)

    def __copy__(self) -> Op:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Op:
        return self


def _signature(spec: Spec, takes_out: bool) -> inspect.Signature:
    """Python's signatures have no keywords for names, and nothing required after a default, unless by keyword."""
    kinds = inspect.Parameter
    kind: Any = kinds.POSITIONAL_OR_KEYWORD
    parameters: list[inspect.Parameter] = []
    for parameter in spec.parameters:
        name = parameter.name
        if keyword.iskeyword(name) or not name.isidentifier():
            return inspect.Signature([kinds("args", kinds.VAR_POSITIONAL), kinds("kwargs", kinds.VAR_KEYWORD)])
        if not parameter.has_default and parameters and parameters[-1].default is not kinds.empty:
            kind = kinds.KEYWORD_ONLY
        parameters.append(
            kinds(name, kind, default=arguments.default_of(parameter) if parameter.has_default else kinds.empty)
        )
    return inspect.Signature(parameters + [kinds("out", kinds.KEYWORD_ONLY, default=None)] * takes_out)
