"""The Python variables of one pass, which its method and its launcher share."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.sizes import Shape
from topsc.export.variants.calls import Variant
from topsc.export.variants.floats import ROUNDED, STORED
from topsc.export.variants.needs import Names, Needs
from topsc.export.variants.passes import Passes
from topsc.export.writers.formulas import Block
from topsc.export.writers.python import Locals, tupled

_LAYOUT = re.compile(r"(.+)\.(address|given|stride\((\d+)\))")


class Variables:
    """`carried` has the values that the pass takes from the op's checks, each with its variable.

    Such a value is a symbol's name, `("dtype", numbers of groups)`, `("order", an input's name)`, `("device",)` or
    `("lead",)`, the sizes of `...`. `flags` has the formula of each bool that the method works out, and `optional` the
    rank of each tensor that may be None.
    """

    def __init__(self, variant: Variant, passes: Passes, local: Locals, needs: Needs) -> None:
        self.variant, self.passes, self.local, self.names, self.needs = variant, passes, local, local.names, needs
        self.carried: dict[Hashable, str] = {}
        self.flags: dict[str, str] = {}
        self.optional: dict[str, int] = {}
        self.places = {node.name: place for place, node in enumerate(variant.instance.graph.inputs)}

    def block(self) -> Block:
        return Block(self.local, self._symbol)

    @property
    def torch(self) -> str:
        return self.names.builtin("torch")

    @property
    def device(self) -> str:
        return self.carried.setdefault(("device",), self.local("own", "device"))

    def tensor(self, name: str) -> str:
        return self.local("tensor", name)

    def order(self, name: str) -> str:
        return self.carried.setdefault(("order", name), self.local("order", name, f"{name}_order"))

    def given(self, cotangent: str) -> str:
        """What autograd passes, which may be None."""
        return self.local("given", cotangent, "grad_" + cotangent.removeprefix("d_"))

    def is_given(self, cotangent: str) -> str:
        flag = self.local("presence", cotangent, f"has_{cotangent}")
        self.flags[flag] = f"{self.given(cotangent)} is not None"
        return flag

    def wants(self, name: str) -> str:
        return self.local("wants", name, f"wants_{name}")

    def test(self, need: Names) -> str:
        """Whether a call has that need; empty if all have."""
        wanted = sorted(need, key=self.places.__getitem__) if need != self.needs.everything else []
        return " or ".join(map(self.wants, wanted))

    def if_needed(self, text: str, need: Names) -> str:
        return f"{text} if {test} else None" if (test := self.test(need)) else text

    def strides(self, name: str) -> str:
        if name in self.optional:
            return f"{self.names.helper('strides')}({self.tensor(name)}, {self.optional[name]})"
        return f"{self.tensor(name)}.stride()"

    def _symbol(self, name: str) -> str:
        if not (match := _LAYOUT.fullmatch(name)):
            return self.carried.setdefault(name, number_variable(self.variant, self.local, name))
        if match[2] == "given":
            return f"{self.names.builtin('int')}({self.is_given(match[1])})"
        if match[2] == "address":
            return f"{self.names.helper('misalignment')}({self.tensor(match[1])})"
        if match[1] in self.optional:
            return f"{self.strides(match[1])}[{match[3]}]"
        return f"{self.tensor(match[1])}.{match[2]}"

    def dtype(self, dtype: DType, groups: Sequence[int] | None = None) -> str:
        """With no `groups`, a stand-in for a stored float is the dtype that holds them all."""
        floats = self.passes.floats
        if floats is None or dtype not in (STORED, ROUNDED):
            return self.names.literal(dtype)
        every = tuple(range(len(floats.groups)))
        numbers = floats.rounding if dtype is ROUNDED else tuple(sorted(set(groups or every)))
        firsts = [floats.groups[number][0] for number in numbers[:3]]
        wish = "_".join([*(name if index is None else f"{name}{index}" for name, index in firsts), "dtype"])
        variable = self.local("own", "dtype") if numbers == every else self.local(f"dtype {numbers}", wish)
        return self.carried.setdefault(("dtype", numbers), variable)

    def full_shape(self, block: Block, shape: Shape) -> str:
        """A result's shape, with the axes of `...` apart again."""
        rows = self.variant.flattening and self.variant.flattening.rows
        if rows is None or all(extent.as_symbol != rows for extent in shape):
            return block.sizes(shape)
        lead = self.carried.setdefault(("lead",), self.local("own", "lead"))
        return tupled([f"*{lead}" if extent.as_symbol == rows else block.size(extent) for extent in shape])

    def in_order(self, carried: dict[Hashable, str]) -> dict[Hashable, str]:
        """Numbers as the signature has them, then the sizes of `...`, orders, dtypes and the device."""
        places = {name: place for place, name in enumerate(self.variant.values)}

        def place(key: Hashable) -> tuple[int, object]:
            if isinstance(key, tuple):
                return ["lead", "order", "dtype", "device"].index(key[0]) + 1, key[1:]
            return 0, places.get(str(key), len(places))

        return {key: carried[key] for key in sorted(carried, key=place)}


def number_variable(variant: Variant, local: Locals, name: str) -> str:
    if variant.flattening and variant.flattening.rows.name == name:
        return local("own", "rows")
    return local("number", name)
