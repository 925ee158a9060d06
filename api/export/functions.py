"""Writes the `torch.autograd.Function` of one kind of call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from topsc.codegen.plan import View
from topsc.codegen.sheet import identifier
from topsc.dsl.graph import Input, Node, Slice
from topsc.dsl.sizes import Shape
from topsc.export.formulas import Block
from topsc.export.kernels import Kernels
from topsc.export.kinds import Kind
from topsc.export.launches import PassWriter
from topsc.export.passes import Branch, Passes
from topsc.export.python import Locals, indented, quoted, tupled


@dataclass(frozen=True)
class Function:
    """Its `apply` takes the graph's inputs, and then the values that `carried` names, as in `PassWriter`."""

    name: str
    lines: list[str]
    carried: list[Hashable]


def write_function(kind: Kind, passes: Passes, local: Locals, kernels: Kernels) -> Function:
    names = local.names
    forward = _Forward(kind, passes, local, kernels, "forward")
    backward = _Backward(kind, passes, local, kernels, "backward")
    forward.write()
    backward.write()
    ctx, torch = local("own", "ctx"), names.builtin("torch")
    carried = forward.carried | backward.carried
    inputs = [forward.tensor(node.name) for node in kind.instance.graph.inputs]
    results = [forward.tensor(output.name) for output in kind.instance.graph.outputs]
    live = {index for indices in passes.reaching.values() for index in indices}
    inert = [result for index, result in enumerate(results) if index not in live]

    lines = forward.block.lines
    lines += [f"{ctx}.mark_non_differentiable({', '.join(inert)})"] * bool(inert)
    if passes.derived:
        kept = [*backward.carried.values(), *(f"{names.helper('layout')}({name})" for name in backward.held("layout"))]
        lines += [
            f"{ctx}.save_for_backward({', '.join(saved)})" for saved in [backward.held("input", "output")] if saved
        ]
        lines += [f"{ctx}.kept = {tupled(kept)}"] * bool(kept)
        lines.append(f"{ctx}.set_materialize_grads(False)")
    header = f"def forward({', '.join([ctx, *inputs, *carried.values()])}):"
    body = ["@staticmethod", header, *indented([*lines, f"return {_several(results)}"])]
    if passes.derived:
        body += ["", "@staticmethod", *backward.method(ctx, len(carried))]
    name = names.take(names.prefix + "".join(map(str.capitalize, identifier(kind.spec.name).split("_"))))
    return Function(name, [f"class {name}({torch}.autograd.Function):", *indented(body)], list(carried))


def _several(items: Sequence[str]) -> str:
    text = ", ".join(items)
    return f"({text})" if len(text) > 80 and len(items) > 1 else text


def _flattened_inputs(kind: Kind) -> set[str]:
    patterns = {parameter.name: parameter.pattern for parameter in kind.spec.parameters}
    return {
        node.name
        for node, source in zip(kind.instance.graph.inputs, kind.instance.sources, strict=True)
        if kind.flattening and (pattern := patterns.get(source.parameter or "")) and pattern.ellipsis is not None
    }


class _Forward(PassWriter):
    def groups(self, number: int) -> Sequence[int]:
        results = self.passes.floats.results if self.passes.floats else ()
        return results[number] if number < len(results) else ()

    def shape(self, block: Block, number: int, shape: Shape) -> str:
        is_result = number < len(self.kind.instance.graph.outputs)
        return self.full_shape(block, shape) if is_result else block.sizes(shape)

    def write(self) -> None:
        flattened = _flattened_inputs(self.kind)
        for node in self.kind.instance.graph.inputs:
            if node.name in flattened:
                line = f"{self.tensor(node.name)} = {self.tensor(node.name)}.reshape({self.block.sizes(node.shape)})"
                self.block.lines.append(line)
        self.choose(self.passes.forward)


class _Backward(PassWriter):
    def _inputs(self, *kinds: str) -> dict[Input, int]:
        """The backward graph's inputs of these kinds, each with its place in the forward graph."""
        derived = self.passes.derived
        pairs = zip(derived.graph.inputs, derived.sources, strict=True) if derived else ()
        return {node: source.index for node, source in pairs if source.kind in kinds}

    def held(self, *kinds: str) -> list[str]:
        return [self.tensor(node.name) for node in self._inputs(*kinds)]

    def _owner(self, number: int) -> int:
        """The place of the input whose gradient is the output with that number."""
        assert self.passes.derived
        name = next(name for name, index in self.passes.derived.gradients.items() if index == number)
        return [node.name for node in self.kind.instance.graph.inputs].index(name)

    def _groups_of(self, place: int) -> Sequence[int]:
        source, floats = self.kind.instance.sources[place], self.passes.floats
        return [
            n for n, group in enumerate(floats.groups if floats else ()) if (source.parameter, source.index) in group
        ]

    def groups(self, number: int) -> Sequence[int]:
        return self._groups_of(self._owner(number))

    def _shape_of(self, block: Block, node: Input) -> str:
        return (
            self.full_shape(block, node.shape) if node.name in _flattened_inputs(self.kind) else block.sizes(node.shape)
        )

    def shape(self, block: Block, number: int, shape: Shape) -> str:
        return self._shape_of(block, self.kind.instance.graph.inputs[self._owner(number)])

    def demands(self, branch: Branch) -> list[str]:
        cotangents = [] if branch.is_general else list(self._inputs("cotangent"))
        return [f"{self.given(node.name)} is not None" for node in cotangents if len(cotangents) > 1]

    def view(self, block: Block, number: int, view: View) -> str:
        assert self.passes.derived
        node = self.passes.derived.graph.outputs[number].node
        return self.given(node.name) if isinstance(node, Input) else super().view(block, number, view)

    def finish(self, block: Block, branch: Branch) -> None:
        """Autograd keeps as `.grad`, and later adds into, a tensor that it alone holds; so overlapping views are held."""
        sharing: dict[object, dict[Node, str]] = {}
        for result, output in zip(branch.plan.results, branch.graph.outputs, strict=True):
            if isinstance(result, View) and not isinstance(output.node, Input):
                sharing.setdefault(result.base, {}).setdefault(output.node, self.tensor(output.name))
        held = [name for views in sharing.values() if not _are_apart(list(views)) for name in views.values()]
        if held:
            block.lines.append(f"{self.local('own', 'ctx')}.overlapping = {tupled(held)}")

    def write(self) -> None:
        if not self.passes.derived:
            return
        block, results = self.block, self.kind.instance.graph.outputs
        read = {node for branch in self.passes.backward for node in branch.graph.nodes()}
        for node, place in self._inputs("output").items():
            if place < len(results) and self.full_shape(block, node.shape) != (flat := block.sizes(node.shape)):
                block.lines.append(f"{self.tensor(node.name)} = {self.tensor(node.name)}.reshape({flat})")
        passed_on = {output.node for output in self.passes.derived.graph.outputs}
        used = {operand for node in read for operand in node.operands} | (read - passed_on)
        for node in self._inputs("cotangent"):
            if node in used or any(branch.plan.launches or branch.dense for branch in self.passes.backward):
                given = [self.given(node.name), block.sizes(node.shape), self.dtype(node.dtype), self.device]
                block.lines.append(f"{self.tensor(node.name)} = {self.names.helper('cotangent')}({', '.join(given)})")
        if self.passes.backward:
            self.choose(self.passes.backward)
        self.answers = [self._answer(place, node) for place, node in enumerate(self.kind.instance.graph.inputs)]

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
        cotangents = self._inputs("cotangent")
        feeding = [
            self.given(each.name) for each, index in cotangents.items() if index in self.passes.reaching[node.name]
        ]
        if len(feeding) == len(cotangents):
            return text
        return f"None if {' and '.join(f'{name} is None' for name in feeding)} else {text}"

    def method(self, ctx: str, numbers: int) -> list[str]:
        cotangents = {index: self.given(node.name) for node, index in self._inputs("cotangent").items()}
        outputs = self.kind.instance.graph.outputs
        arguments = [cotangents.get(index) or self.given(f"d_{output.name}") for index, output in enumerate(outputs)]
        absent = " and ".join(f"{name} is None" for name in cotangents.values())
        lines = [
            f"{self.names.helper('first_order_only')}({quoted(self.kind.spec.name)})",
            f"if {f'({absent})' if len(absent) > 100 else absent}:",
            f"    return (None,) * {len(self.answers) + numbers}",
        ]
        kept = [*self.carried.values(), *self.held("layout")]
        for names, source in ((self.held("input", "output"), "saved_tensors"), (kept, "kept")):
            lines += [f"{tupled(names) if len(names) == 1 else _several(names)} = {ctx}.{source}"] * bool(names)
        lines += [*self.block.lines, f"return {_several([*self.answers, *['None'] * numbers])}"]
        return [f"def backward({', '.join([ctx, *arguments])}):", *indented(lines)]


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
