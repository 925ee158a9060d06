"""Writes one pass as host code: choose a plan, allocate its buffers, launch its kernels and make its views."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import takewhile

from topsc.codegen.kernel.builder import identifier
from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, Pointer, PointerTable, SizeTable
from topsc.codegen.lower.buffers import Buffer, View
from topsc.codegen.lower.layouts import dense_strides
from topsc.codegen.plan import Launch
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Output
from topsc.dsl.symbolic.sizes import Opaque, Shape, Size
from topsc.export.variants.calls import Variant
from topsc.export.variants.floats import ROUNDED, STORED
from topsc.export.variants.guards import Divisors
from topsc.export.variants.passes import Branch, Passes, channel_sources
from topsc.export.writers.fitting import Fitting
from topsc.export.writers.formulas import Block
from topsc.export.writers.kernels import Kernels
from topsc.export.writers.python import Locals, condition, indented, quoted, tupled

_LAYOUT = re.compile(r"(.+)\.(address|given|stride\(\d+\))")
_BITS = (DType.f8e4m3, DType.f8e5m2)
_LONGEST_ARGUMENT = 24
_LONGEST_GRID = 64


class PassWriter:
    """`carried` has the values that the pass takes from the op's checks, each with its variable.

    Such a value is a symbol's name, `("dtype", numbers of groups)`, `("device",)` or `("lead",)`, the sizes of `...`.
    """

    def __init__(self, variant: Variant, passes: Passes, local: Locals, kernels: Kernels, title: str) -> None:
        self.variant, self.passes, self.local, self.kernels, self.title = variant, passes, local, kernels, title
        self.names = local.names
        self.carried: dict[Hashable, str] = {}
        self.block = Block(local, self._symbol)

    @property
    def torch(self) -> str:
        return self.names.builtin("torch")

    @property
    def device(self) -> str:
        return self.carried.setdefault(("device",), self.local("own", "device"))

    def tensor(self, name: str) -> str:
        return self.local("tensor", name)

    def given(self, cotangent: str) -> str:
        """What autograd passes, which may be None."""
        return self.local("given", cotangent, "grad_" + cotangent.removeprefix("d_"))

    def _symbol(self, name: str) -> str:
        if match := _LAYOUT.fullmatch(name):
            if match[2] == "given":
                return f"{self.names.builtin('int')}({self.given(match[1])} is not None)"
            return f"{self.tensor(match[1])}." + ("data_ptr() % 16" if match[2] == "address" else match[2])
        return self.carried.setdefault(name, number_variable(self.variant, self.local, name))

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

    # What differs between the passes

    def groups(self, number: int) -> Sequence[int]:
        """The groups of arguments whose promotion is the dtype of the pass's output with that number."""
        raise NotImplementedError

    def shape(self, block: Block, number: int, shape: Shape) -> str:
        raise NotImplementedError

    def demands(self, branch: Branch) -> list[str]:
        """What a plan asks of a call, beyond its guards."""
        return []

    def view(self, block: Block, number: int, view: View) -> str:
        block.name(view.offset, "offset", _LONGEST_GRID)
        strides = _whole_strides([block.size(n) for n in view.strides], {self.tensor(view.base.name): view.base})
        whole = strides[0][1:] if len(strides) == 1 and strides[0].startswith("*") else tupled(strides)
        arguments = [self.tensor(view.base.name), block.sizes(view.shape), whole, block.size(view.offset)]
        text, shape = f"{self.names.helper('view')}({', '.join(arguments)})", self.shape(block, number, view.shape)
        return text if shape == arguments[1] else f"{text}.view({shape})"

    def finish(self, block: Block, branch: Branch) -> None:
        """Ends a branch."""

    # Branches

    def choose(self, branches: Sequence[Branch]) -> None:
        tests = [self._tests(branch, branch is branches[-1]) for branch in branches]
        count = next((number + 1 for number, test in enumerate(tests) if not test), len(branches))
        lines, bodies = self.block.lines, [self._branch(branch) for branch in branches[:count]]
        if not tests[0]:
            lines += bodies[0]
            return
        if tests[count - 1]:
            message = f"{self.variant.spec.name}: this module cannot make a view() at these sizes and strides"
            bodies.append([f"raise {self.names.builtin('ValueError')}({quoted(message)})"])
        first = _shared_start([body[:-1] for body in bodies])
        last = _shared_start([body[: len(first) : -1] for body in bodies])[::-1]
        lines += first
        for number, (body, test) in enumerate(zip(bodies, [*tests, []], strict=False)):
            lines.append(condition("elif" if number else "if", test) if test else "else:")
            lines += indented(body[len(first) : len(body) - len(last)])
        lines += last

    def _tests(self, branch: Branch, is_last: bool) -> list[str]:
        tests = [*self.demands(branch), *map(self.block.test, branch.guards)]
        for name, order in branch.dense.items():
            permuted = "" if list(order) == sorted(order) else f".permute{order}"
            tests.append(f"{self.tensor(name)}{permuted}.is_contiguous()")
        if branch.depends_on_timing and not is_last:
            tests.append(f"not {self.torch}.are_deterministic_algorithms_enabled()")
        return tests

    def _branch(self, branch: Branch) -> list[str]:
        block, results, outputs = self.block.nested(), branch.plan.results, branch.graph.outputs
        places: dict[Buffer | View, list[int]] = {}
        for number, result in enumerate(results):
            places.setdefault(result, []).append(number)
        variables = {buffer: self.tensor(buffer.name) for buffer in branch.plan.inputs}
        for result, numbers in places.items():
            if isinstance(result, Buffer) and result not in variables:
                variables[result] = self.tensor(result.name)
                made = self._allocation(block, result, outputs[numbers[0]], numbers)
                block.lines.append(f"{variables[result]} = {made}")
        for launch in branch.plan.launches:
            self._launch(block, launch, branch, variables)
        for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
            first = places[result][0]
            if first != number and output.alias == "may":
                block.lines.append(f"{self.tensor(output.name)} = {self.tensor(outputs[first].name)}")
            elif isinstance(result, View):
                line = f"{self.tensor(output.name)} = {self.view(block, number, result)}"
                block.lines.append(line)
        self.finish(block, branch)
        return block.lines

    def _allocation(self, block: Block, buffer: Buffer, output: Output, numbers: list[int]) -> str:
        shape = self.shape(block, numbers[0], buffer.shape)
        dtype = self.dtype(buffer.dtype, [group for number in numbers for group in self.groups(number)])
        if not buffer.given:
            return self._empty(block, buffer, shape, dtype)
        if output.like is not None:
            order = f"{self.names.helper('order')}({self.tensor(output.like)})"
        else:
            sources = [self.tensor(node.name) for node in channel_sources(output.node)]
            order = f"{self.names.helper('channel_order')}({', '.join(sources)})"
        return f"{self.names.helper('empty')}({shape}, {order}, {dtype}, {self.device})"

    def _empty(self, block: Block, buffer: Buffer, shape: str, dtype: str) -> str:
        if buffer.strides == dense_strides(buffer.shape, range(len(buffer.shape))):
            return f"{self.torch}.empty({shape}, dtype={dtype}, device={self.device})"
        return (
            f"{self.torch}.empty_strided({shape}, {block.sizes(buffer.strides)}, dtype={dtype}, device={self.device})"
        )

    def _launch(self, block: Block, launch: Launch, branch: Branch, variables: dict[Buffer, str]) -> None:
        """Allocates the scratch buffers that it is the first to use."""
        floats, flattening, divisors = self.passes.floats, self.variant.flattening, Divisors(branch.guards)
        renamed = {identifier(flattening.rows.name): "rows"} if flattening else {}
        fitting = Fitting(branch.is_general, floats is not None, bool(floats and floats.groups[1:]), renamed, divisors)
        suffix = launch.name.removeprefix(identifier(branch.graph.name))
        stem = "_".join([self.variant.stem, self.title, *([branch.role] if branch.role else [])]) + suffix
        kernel = self.kernels.add(launch, stem, fitting)

        def plain(value: Size) -> Size:
            """A division, `min` or `max` is worked out here as far as the guards fix its sizes."""
            is_compound = any(isinstance(factor, Opaque) for factor in value.atoms())
            return divisors.put_in(value) if is_compound else value

        for parameter in launch.parameters:
            if isinstance(parameter, Integer):
                block.name(plain(parameter.value), parameter.name, _LONGEST_ARGUMENT)
            elif isinstance(parameter, SizeTable):
                for entry in parameter.entries:
                    block.name(entry, "entry", _LONGEST_ARGUMENT)
        block.name(plain(launch.programs), "programs", _LONGEST_GRID)
        for buffer in _buffers(launch):
            if buffer not in variables:
                variables[buffer] = self.local("scratch", buffer.name)
                shape = block.sizes([plain(extent) for extent in buffer.shape])
                made = self._empty(block, buffer, shape, self.dtype(buffer.dtype))
                block.lines.append(f"{variables[buffer]} = {made}")

        def table(entries: Sequence[str], wide: bool) -> str:
            dtype = f"{self.torch}.int{64 if wide else 32}"
            return f"{self.torch}.tensor({tupled(entries)}, dtype={dtype}, device={self.device})"

        items = [kernel.name, block.size(plain(launch.programs)), self.device]
        for parameter in launch.parameters:
            match parameter:
                case Pointer(_, buffer, _):
                    items.append(variables[buffer] + (f".view({self.torch}.uint8)" if buffer.dtype in _BITS else ""))
                case Integer(_, value):
                    items.append(block.size(plain(value)))
                case Float(_, number):
                    items.append(block.real(number))
                case Constexpr(name, constant):
                    items.append(f"{name}={constant}")
                case SizeTable(_, entries, wide):
                    items.append(table([block.size(entry) for entry in entries], wide))
                case PointerTable(_, buffers):
                    items.append(table([f"{variables[buffer]}.data_ptr()" for buffer in buffers], wide=True))
        items += [f"{name}={self.names.helper('FLOATS')}[{self.dtype(dtype)}]" for dtype, name in kernel.types.items()]
        options = launch.options | ({"debug": True, "sanitize_overflow": False} if launch.checks_indices else {})
        items += [f"{name}={value}" for name, value in options.items()]
        items = _whole_strides(items, {variables[buffer]: buffer for buffer in _buffers(launch)})
        block.lines.append(f"{self.names.helper('launch')}({', '.join(items)})")


def _buffers(launch: Launch) -> Iterator[Buffer]:
    for parameter in launch.parameters:
        if isinstance(parameter, Pointer):
            yield parameter.buffer
        elif isinstance(parameter, PointerTable):
            yield from parameter.buffers


def _whole_strides(items: Sequence[str], buffers: Mapping[str, Buffer]) -> list[str]:
    """The arguments, with `*x.stride()` for a run of all of a tensor's strides."""
    found, place = [], 0
    while place < len(items):
        name = items[place].removesuffix(".stride(0)")
        run = [f"{name}.stride({axis})" for axis in range(len(buffers[name].shape))] if name in buffers else []
        is_whole = len(run) > 1 and items[place : place + len(run)] == run
        found.append(f"*{name}.stride()" if is_whole else items[place])
        place += len(run) if is_whole else 1
    return found


def _shared_start(bodies: Sequence[Sequence[str]]) -> list[str]:
    return [lines[0] for lines in takewhile(lambda lines: len(set(lines)) == 1, zip(*bodies, strict=False))]


def number_variable(variant: Variant, local: Locals, name: str) -> str:
    if variant.flattening and variant.flattening.rows.name == name:
        return local("own", "rows")
    return local("number", name)
