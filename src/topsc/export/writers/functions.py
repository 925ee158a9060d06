"""Writes the `torch.autograd.Function` of one kind of call."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from topsc.codegen.lower.buffers import View
from topsc.dsl.ir.graph import Input, Node, Slice
from topsc.dsl.symbolic.sizes import Shape
from topsc.dsl.text.wrap import WIDTH
from topsc.export.variants.calls import Variant, symbols_of
from topsc.export.variants.passes import Branch, Passes
from topsc.export.writers.formulas import Block
from topsc.export.writers.kernels import Kernels
from topsc.export.writers.launches import PassWriter
from topsc.export.writers.python import Locals, condition, docstring, indented, quoted, tupled

_MOST_SHOWN = 12


@dataclass(frozen=True)
class AutogradFunction:
    """Its `apply` takes the graph's inputs, and then the values that `carried` names, as in `PassWriter`."""

    name: str
    lines: list[str]
    carried: list[Hashable]


def write_function(variant: Variant, passes: Passes, local: Locals, kernels: Kernels) -> AutogradFunction:
    names = local.names
    forward = _Forward(variant, passes, local, kernels, "forward")
    backward = _Backward(variant, passes, local, kernels, "backward")
    forward.write()
    backward.write()
    ctx, torch = local("own", "ctx"), names.builtin("torch")
    carried = _in_order(variant, forward.carried | backward.carried)
    backward.carried = _in_order(variant, backward.carried)
    inputs = [forward.tensor(node.name) for node in variant.instance.graph.inputs]
    results = [forward.tensor(output.name) for output in variant.instance.graph.results]

    lines = [*forward.block.lines, *_constant_results(variant, passes, local, results)]
    if passes.derived:
        if saved := backward.held("input", "output"):
            lines.append(f"{ctx}.save_for_backward({', '.join(saved)})")
        if kept := [*backward.carried.values(), *(f"{names.helper('layout')}({name})" for name in backward.models())]:
            lines.append(f"{ctx}.kept = {tupled(kept)}")
        lines.append(f"{ctx}.set_materialize_grads(False)")
    header = f"def forward({', '.join([ctx, *inputs, *carried.values()])}):"
    lines += [f"return {', '.join(results)}"] if results else []
    body = ["@staticmethod", header, *indented(lines or ["pass"])]
    if passes.derived:
        body += ["", "@staticmethod", *backward.method(ctx, len(carried))]
    if about := _about(variant, carried):
        body = [*docstring(about), "", *body]
    name = names.take(names.prefix + "".join(map(str.capitalize, variant.stem.split("_"))))
    return AutogradFunction(name, [f"class {name}({torch}.autograd.Function):", *indented(body)], list(carried))


def _in_order(variant: Variant, carried: dict[Hashable, str]) -> dict[Hashable, str]:
    """Numbers as the signature has them, then the sizes of `...`, dtypes and the device."""
    places = {name: place for place, name in enumerate(variant.values)}

    def place(key: Hashable) -> tuple[int, object]:
        if isinstance(key, tuple):
            return ["lead", "dtype", "device"].index(key[0]) + 1, key[1:]
        return 0, places.get(str(key), len(places))

    return {key: carried[key] for key in sorted(carried, key=place)}


def _about(variant: Variant, carried: dict[Hashable, str]) -> str:
    calls = []
    for tuning in variant.tunings:
        sizes = [f"{name}={n}" for key, name in carried.items() if type(n := tuning.values.get(str(key))) is int]
        shown = [*sizes[:_MOST_SHOWN], "and so on"] if len(sizes) > _MOST_SHOWN else sizes
        calls += [", ".join(shown)] if shown else []
    sentences = [f"Tuned for {', and for '.join(calls)}."] if calls else []
    if variant.frozen:
        sentences.append(f"For calls that need no gradient for {', '.join(sorted(variant.frozen))}.")
    return textwrap.fill(" ".join(sentences), WIDTH - 10)


def _constant_results(variant: Variant, passes: Passes, local: Locals, results: list[str]) -> list[str]:
    """As in PyTorch, a result needs a gradient only if an input that it depends on does."""
    inputs, ctx = [node.name for node in variant.instance.graph.inputs], local("own", "ctx")
    sources = {
        result: [str(place) for place, name in enumerate(inputs) if index in passes.reaching.get(name, ())]
        for index, result in enumerate(results)
    }
    able = sum(
        node.dtype.is_float and source.parameter not in variant.frozen
        for node, source in zip(variant.instance.graph.inputs, variant.instance.sources, strict=True)
    )
    partial = {result: places for result, places in sources.items() if len(places) < able or not places}
    if not partial:
        return []
    if not any(partial.values()):
        return [f"{ctx}.mark_non_differentiable({', '.join(partial)})"]
    pairs = [f"({result}, [{', '.join(places)}])" for result, places in partial.items()]
    return [f"{local.names.helper('mark_constants')}({', '.join([ctx, *pairs])})"]


def _unpacked(names: Sequence[str]) -> str:
    """In brackets if there is one name, or if the line may have to be folded."""
    text = ", ".join(names)
    return tupled(names) if len(names) == 1 or len(text) > WIDTH - 30 else text


def _flattened_inputs(variant: Variant) -> set[str]:
    patterns = {parameter.name: parameter.pattern for parameter in variant.spec.parameters}
    return {
        node.name
        for node, source in zip(variant.instance.graph.inputs, variant.instance.sources, strict=True)
        if variant.flattening and (pattern := patterns.get(source.parameter or "")) and pattern.ellipsis is not None
    }


class _Forward(PassWriter):
    def groups(self, number: int) -> Sequence[int]:
        results = self.passes.floats.results if self.passes.floats else ()
        return results[number] if number < len(results) else ()

    def shape(self, block: Block, number: int, shape: Shape) -> str:
        is_result = number < len(self.variant.instance.graph.outputs)
        return self.full_shape(block, shape) if is_result else block.sizes(shape)

    def write(self) -> None:
        flattened = _flattened_inputs(self.variant)
        for node in self.variant.instance.graph.inputs:
            if node.name in flattened:
                line = f"{self.tensor(node.name)} = {self.tensor(node.name)}.reshape({self.block.sizes(node.shape)})"
                self.block.lines.append(line)
        self.choose(self.passes.forward)


class _Backward(PassWriter):
    def _inputs(self, *variants: str) -> dict[Input, int]:
        """The backward graph's inputs of these kinds, each with its place in the forward graph."""
        derived = self.passes.derived
        pairs = zip(derived.graph.inputs, derived.sources, strict=True) if derived else ()
        return {node: source.index for node, source in pairs if source.kind in variants}

    def held(self, *variants: str) -> list[str]:
        return [self.tensor(node.name) for node in self._inputs(*variants)]

    @cached_property
    def _tested(self) -> set[str]:
        """The tensors whose layouts choose a branch."""
        guards = (guard for branch in self.passes.backward for guard in branch.guards)
        names = {name.partition(".")[0] for guard in guards for name in symbols_of(guard)}
        return names.union(*(branch.dense for branch in self.passes.backward))

    def models(self) -> list[str]:
        """The inputs of which only the layout is kept, for a gradient to copy."""
        copied = {
            output.like
            for branch in self.passes.backward
            for output, result in zip(branch.graph.outputs, branch.plan.results, strict=True)
            if not isinstance(result, View)
        }
        return [self.tensor(node.name) for node in self._inputs("layout") if node.name in copied | self._tested]

    @cached_property
    def _read(self) -> set[Node]:
        """What the pass looks into, which leaves out a cotangent that is only handed on."""
        found: set[Node] = {node for node in self._inputs("cotangent") if node.name in self._tested}
        for branch in self.passes.backward:
            found.update(operand for node in branch.graph.nodes() for operand in node.operands)
            for number, (output, result) in enumerate(zip(branch.graph.outputs, branch.plan.results, strict=True)):
                if not (isinstance(result, View) and self._is_handed_on(number)):
                    found.add(output.node)
        return found

    def _is_handed_on(self, number: int) -> bool:
        """Whether that gradient is a cotangent as it came, and None when that is."""
        assert self.passes.derived
        owner = self.variant.instance.graph.inputs[self._owner(number)]
        node = self.passes.derived.graph.outputs[number].node
        return isinstance(node, Input) and len(self.passes.reaching[owner.name]) == 1

    def _owner(self, number: int) -> int:
        """The place of the input whose gradient is the output with that number."""
        assert self.passes.derived
        name = next(name for name, index in self.passes.derived.gradients.items() if index == number)
        return [node.name for node in self.variant.instance.graph.inputs].index(name)

    def _groups_of(self, place: int) -> Sequence[int]:
        source, floats = self.variant.instance.sources[place], self.passes.floats
        return [
            n for n, group in enumerate(floats.groups if floats else ()) if (source.parameter, source.index) in group
        ]

    def groups(self, number: int) -> Sequence[int]:
        return self._groups_of(self._owner(number))

    def _shape_of(self, block: Block, node: Input) -> str:
        return (
            self.full_shape(block, node.shape)
            if node.name in _flattened_inputs(self.variant)
            else block.sizes(node.shape)
        )

    def shape(self, block: Block, number: int, shape: Shape) -> str:
        return self._shape_of(block, self.variant.instance.graph.inputs[self._owner(number)])

    def demands(self, branch: Branch) -> list[str]:
        cotangents = [] if branch.is_general else list(self._inputs("cotangent"))
        return [f"{self.given(node.name)} is not None" for node in cotangents if len(self.passes.live) > 1]

    def view(self, block: Block, number: int, view: View) -> str:
        return self.given(view.base.name) if self._is_handed_on(number) else super().view(block, number, view)

    def finish(self, block: Block, branch: Branch) -> None:
        """Holds views that overlap, since autograd keeps as `.grad`, and adds into, a tensor that it alone holds."""
        sharing: dict[object, dict[Node, str]] = {}
        whole: set[object] = set()
        for number, (result, output) in enumerate(zip(branch.plan.results, branch.graph.outputs, strict=True)):
            if isinstance(result, View) and not self._is_handed_on(number):
                sharing.setdefault(result.base, {}).setdefault(output.node, self.tensor(output.name))
            else:
                whole.add(result.base if isinstance(result, View) else result)
        overlapping = (views for base, views in sharing.items() if base in whole or not _are_apart(list(views)))
        held = [name for views in overlapping for name in views.values()]
        if held:
            block.lines.append(f"{self.local('own', 'ctx')}.overlapping = {tupled(held)}")

    def write(self) -> None:
        if not self.passes.derived:
            return
        block, results = self.block, self.variant.instance.graph.outputs
        for node, place in self._inputs("output").items():
            if place < len(results) and self.full_shape(block, node.shape) != (flat := block.sizes(node.shape)):
                block.lines.append(f"{self.tensor(node.name)} = {self.tensor(node.name)}.reshape({flat})")
        for node in self._inputs("cotangent"):
            if node in self._read:
                given = [self.given(node.name), block.sizes(node.shape), self.dtype(node.dtype), self.device]
                block.lines.append(f"{self.tensor(node.name)} = {self.names.helper('cotangent')}({', '.join(given)})")
        if self.passes.backward:
            self.choose(self.passes.backward)
        self.answers = [self._answer(place, node) for place, node in enumerate(self.variant.instance.graph.inputs)]

    def _answer(self, place: int, node: Input) -> str:
        """As in PyTorch, an input that a used result depends on gets zeros, as under `floor`; any other gets None."""
        derived = self.passes.derived
        if derived is None or node.name not in self.passes.reaching:
            return "None"
        if (number := derived.gradients[node.name]) is not None:
            text = self.tensor(derived.graph.outputs[number].name)
        else:
            shape, dtype = self._shape_of(self.block, node), self.dtype(node.dtype, self._groups_of(place))
            text = self.local("zeros", node.name, f"d_{node.name}")
            self.block.lines.append(f"{text} = {self.torch}.zeros({shape}, dtype={dtype}, device={self.device})")
        feeding = self.passes.reaching[node.name]
        if len(feeding) == len(self.passes.live):
            return text
        return f"None if {' and '.join(f'{self.arguments[index]} is None' for index in feeding)} else {text}"

    @cached_property
    def arguments(self) -> list[str]:
        """What autograd passes for each result."""
        read = {index: node.name for node, index in self._inputs("cotangent").items()}
        outputs = enumerate(self.variant.instance.graph.results)
        return [self.given(read.get(index, f"d_{output.name}")) for index, output in outputs]

    def method(self, ctx: str, numbers: int) -> list[str]:
        lines = [
            f"{self.names.helper('first_order_only')}({quoted(self.variant.spec.name)})",
            condition("if", [f"{self.arguments[index]} is None" for index in self.passes.live]),
            f"    return (None,) * {len(self.answers) + numbers}",
        ]
        kept = [*self.carried.values(), *self.models()]
        for names, source in ((self.held("input", "output"), "saved_tensors"), (kept, "kept")):
            if names:
                lines.append(f"{_unpacked(names)} = {ctx}.{source}")
        nothing = [f"*(None,) * {numbers}"] if numbers > 3 else ["None"] * numbers
        lines += [*self.block.lines, f"return {', '.join([*self.answers, *nothing])}"]
        return [f"def backward({', '.join([ctx, *self.arguments])}):", *indented(lines)]


def _are_apart(nodes: Sequence[Node]) -> bool:
    """Whether they are slices of one tensor along one axis, each starting after the one before it."""
    slices = []
    for node in nodes:
        while not isinstance(node, Slice) and len(node.operands) == 1:
            node = node.operands[0]
        slices.append(node)
    return all(
        isinstance(a, Slice)
        and isinstance(b, Slice)
        and (a.x, a.axis, a.step, b.step) == (b.x, b.axis, 1, 1)
        and (b.start - a.start - a.extent).ungrouped().is_nonnegative
        for a, b in pairwise(slices)
    )
