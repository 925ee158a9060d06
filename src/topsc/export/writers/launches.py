"""Writes a pass's launcher: the function that allocates its results, chooses a plan and launches the kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from topsc.codegen.kernel.builder import identifier
from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, Pointer, PointerTable, SizeTable
from topsc.codegen.lower.buffers import Buffer, stride_name
from topsc.codegen.lower.layouts import dense_strides
from topsc.codegen.naming.words import shared_start
from topsc.codegen.plan import Launch
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Output
from topsc.dsl.symbolic.sizes import Opaque, Size
from topsc.export.variants.floats import STORED
from topsc.export.variants.guards import Divisors
from topsc.export.variants.passes import Branch, PlannedPass, channel_sources
from topsc.export.writers.fitting import Fitting
from topsc.export.writers.formulas import Block
from topsc.export.writers.kernels import Kernels
from topsc.export.writers.python import condition, indented, mentioned, quoted, tupled, unpacked
from topsc.export.writers.variables import Variables

_BITS = (DType.f8e4m3, DType.f8e5m2)
_LONGEST_ARGUMENT = 24
_LONGEST_GRID = 64

Typing = Callable[[Block, Output], tuple[str, str]]
"""Gives the shape and the dtype with which an output is allocated."""


@dataclass(frozen=True)
class Launcher:
    """It gives `results` new tensors, and writes its first `changes` arguments. `call` is the statement to run it."""

    name: str
    lines: list[str]
    call: str
    results: int
    changes: int
    has_tables: bool


class LauncherWriter:
    """`demands` are what a tuned plan asks of a call, beyond its guards."""

    def __init__(
        self, variables: Variables, plans: PlannedPass, kernels: Kernels, title: str, demands: Sequence[str]
    ) -> None:
        self.variables, self.plans, self.kernels, self.title, self.demands = variables, plans, kernels, title, demands
        self.variant, self.names, self.needs = variables.variant, variables.names, variables.needs
        self.block = variables.block()

    def write(self, typing: Typing) -> Launcher:
        variables, graph, branches = self.variables, self.plans.graph, self.plans.branches
        tensor, changed = variables.tensor, [node.name for node in graph.updates]
        others = [node.name for node in graph.inputs if node.name not in changed]
        if changed:
            written, read = (", ".join(f"{quoted(x)}: {tensor(x)}" for x in each) for each in (changed, others))
            name = quoted(self.variant.spec.name)
            self.block.lines.append(f"{self.names.helper('changing')}({name}, {{{written}}}, {{{read}}})")
        for output, buffer in zip(self.plans.stored, branches[-1].plan.results, strict=False):
            assert isinstance(buffer, Buffer)
            self._allocate(self.block, tensor(output.name), buffer, self._result(output, buffer, typing))
        results = [tensor(output.name) for output in self.plans.stored]
        end = f"return {', '.join(results)}".strip()
        self.block.lines += [f"if {self.names.helper('is_faked')}():", *indented([end])]
        self._choose(branches)

        lines = [*self.block.lines, *[end] * bool(results)]
        used = mentioned(lines) | {variables.device}
        taken = [*map(tensor, changed + others), *variables.in_order(variables.carried).values()]
        taken += [*variables.flags, *map(variables.wants, variables.places)]
        arguments = [each for each in dict.fromkeys(taken) if each in used]
        name = self.names.take(f"{self.names.prefix}launch_{self.variant.stem}_{self.title}")
        call = f"{self.names.helper('run')}({', '.join([name, *arguments])})"
        if results:
            call = f"{unpacked(results) if results[1:] else results[0]} = {call}"
        has_tables = any(launch.kernel.tables for branch in branches for launch in branch.plan.launches)
        lines = [f"def {name}({', '.join(arguments)}):", *indented(lines)]
        return Launcher(name, lines, call, len(results), len(changed), has_tables)

    def _choose(self, branches: Sequence[Branch]) -> None:
        tests = [self._tests(branch, branch is branches[-1]) for branch in branches]
        count = next(number + 1 for number, test in enumerate(tests) if not test)
        lines, bodies = self.block.lines, [self._branch(branch) for branch in branches[:count]]
        if count == 1:
            lines += bodies[0]
            return
        # What all begin with stands before the choice, as far as no line of it opens a block.
        first = list(takewhile(lambda line: not line.endswith(":"), shared_start(body[:-1] for body in bodies)))
        lines += first
        for number, (body, test) in enumerate(zip(bodies, tests, strict=False)):
            lines.append(condition("elif" if number else "if", test) if test else "else:")
            lines += indented(body[len(first) :] or ["pass"])

    def _tests(self, branch: Branch, is_last: bool) -> list[str]:
        tests = [] if branch.is_general else [*self.demands]
        if guards := list(dict.fromkeys(map(self.block.test, branch.guards))):
            tests.append(f"{self.names.helper('known')}({', '.join(guards)})")
        alike: dict[str, list[str]] = {}
        for name, order in branch.dense.items():
            alike.setdefault("" if list(order) == sorted(order) else f", order={order}", []).append(name)
        for keyword, names in alike.items():
            tests.append(f"{self.names.helper('are_dense')}({', '.join(map(self.variables.tensor, names))}{keyword})")
        if branch.arch:
            tests.append(f"{self.names.helper('is_chip')}({self.variables.device}, {quoted(branch.arch)})")
            if self.variables.passes.floats:  # a wider dtype would take more shared memory than was planned
                tests.append(f"{self.variables.dtype(STORED)}.itemsize == {STORED.itemsize}")
        if branch.depends_on_timing and not is_last:
            tests.append(f"not {self.variables.torch}.are_deterministic_algorithms_enabled()")
        return tests

    def _branch(self, branch: Branch) -> list[str]:
        block, plan = self.block.nested(), branch.plan
        held = {
            each: self.variables.tensor(each.name) for each in (*plan.inputs, *plan.results) if isinstance(each, Buffer)
        }
        for launch in plan.launches:
            self._launch(block, launch, branch, held)
        return block.lines

    def _allocate(self, block: Block, variable: str, buffer: Buffer, made: str) -> None:
        block.lines.append(f"{variable} = {self.variables.if_needed(made, self.needs.of_buffer(buffer.name))}")
        if self.needs.of_buffer(buffer.name) != self.needs.everything:
            self.variables.optional[buffer.name] = len(buffer.shape)

    def _result(self, output: Output, buffer: Buffer, typing: Typing) -> str:
        shape, dtype = typing(self.block, output)
        if output.name not in self.plans.following:
            return self._empty(self.block, buffer, shape, dtype)
        if output.like is not None:
            order = self.variables.order(output.like)
        else:
            sources = [self.variables.tensor(node.name) for node in channel_sources(output.node)]
            order = f"{self.names.helper('channel_order')}({', '.join(sources)})"
        return f"{self.names.helper('empty')}({shape}, {order}, {dtype}, {self.variables.device})"

    def _empty(self, block: Block, buffer: Buffer, shape: str, dtype: str) -> str:
        torch, rest = self.variables.torch, f"dtype={dtype}, device={self.variables.device}"
        if buffer.strides == dense_strides(buffer.shape, range(len(buffer.shape))):
            return f"{torch}.empty({shape}, {rest})"
        return f"{torch}.empty_strided({shape}, {block.sizes(buffer.strides)}, {rest})"

    def _launch(self, block: Block, launch: Launch, branch: Branch, held: dict[Buffer, str]) -> None:
        """Allocates the scratch buffers that it is the first to use."""
        variables, helper = self.variables, self.names.helper
        floats, flattening, divisors = variables.passes.floats, self.variant.flattening, Divisors(branch.guards)
        renamed = {identifier(flattening.rows.name): "rows"} if flattening else {}
        fitting = Fitting(branch.is_general, floats is not None, bool(floats and floats.groups[1:]), renamed, divisors)
        suffix = launch.name.removeprefix(identifier(branch.graph.name))
        stem = "_".join([self.variant.stem, self.title, *([branch.role] if branch.role else [])]) + suffix
        kernel = self.kernels.add(self.needs.guarded(launch), stem, fitting)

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
            if buffer not in held:
                held[buffer] = variables.local("scratch", buffer.name)
                shape = block.sizes([plain(extent) for extent in buffer.shape])
                made = self._empty(block, buffer, shape, variables.dtype(buffer.dtype))
                self._allocate(block, held[buffer], buffer, made)

        items = [kernel.name, block.size(plain(launch.programs)), variables.device]
        for parameter in launch.parameters:
            match parameter:
                case Pointer(_, buffer, _):
                    items.append(f"{helper('bits')}({held[buffer]})" if buffer.dtype in _BITS else held[buffer])
                case Integer(_, value):
                    items.append(block.size(plain(value)))
                case Float(_, number):
                    items.append(block.real(number))
                case Constexpr(name, constant):
                    items.append(f"{name}={constant}")
                case SizeTable(_, entries, wide):
                    dtype = f"{variables.torch}.int{64 if wide else 32}"
                    items.append(f"{helper('table')}({block.sizes(entries)}, {dtype}, {variables.device})")
                case PointerTable(_, buffers):
                    items.append(f"{helper('addresses')}({tupled([held[b] for b in buffers])}, {variables.device})")
        items += [f"{name}={helper('FLOATS')}[{variables.dtype(dtype)}]" for dtype, name in kernel.types.items()]
        options = launch.options | ({"debug": True, "sanitize_overflow": False} if launch.checks_indices else {})
        items += [f"{name}={value}" for name, value in options.items() if name != "enable_fp_fusion"]
        line = f"{helper('launch')}({', '.join(self._whole_strides(block, items, launch))})"
        test = variables.test(self.needs.of_launch(launch))
        block.lines += [f"if {test}:", *indented([line])] if test else [line]

    def _whole_strides(self, block: Block, items: Sequence[str], launch: Launch) -> list[str]:
        """The arguments, with `*x.stride()` for a run of all of a tensor's strides."""
        given = [buffer for buffer in _buffers(launch) if buffer.given and len(buffer.shape) > 1]
        runs = {
            buffer.name: [block.symbol(stride_name(buffer.name, axis)) for axis in range(len(buffer.shape))]
            for buffer in given
        }
        firsts = {run[0]: name for name, run in runs.items()}
        found, place = [], 0
        while place < len(items):
            name = firsts.get(items[place])
            is_whole = name is not None and items[place : place + len(runs[name])] == runs[name]
            found.append(f"*{self.variables.strides(name)}" if name and is_whole else items[place])
            place += len(runs[name]) if name and is_whole else 1
        return found


def _buffers(launch: Launch) -> Iterator[Buffer]:
    for parameter in launch.parameters:
        if isinstance(parameter, Pointer):
            yield parameter.buffer
        elif isinstance(parameter, PointerTable):
            yield from parameter.buffers
