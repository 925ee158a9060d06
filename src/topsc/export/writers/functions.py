"""Writes the `torch.autograd.Function` of one kind of call. Its methods run the launchers, and make the views."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from topsc.dsl.ir.graph import Broadcast, Input, Node, Output, Permute, Reshape, Slice
from topsc.dsl.symbolic.sizes import Shape
from topsc.dsl.text.wrap import WIDTH
from topsc.export.variants.calls import Variant
from topsc.export.variants.needs import Names, Needs
from topsc.export.variants.passes import Passes, PlannedPass
from topsc.export.writers.formulas import Block
from topsc.export.writers.kernels import Kernels
from topsc.export.writers.launches import Launcher, LauncherWriter
from topsc.export.writers.python import Locals, condition, docstring, indented, mentioned, quoted, tupled, unpacked
from topsc.export.writers.variables import Variables

_MOST_SHOWN = 12


@dataclass(frozen=True)
class AutogradFunction:
    """Its `apply` takes the graph's inputs, and then the values that `carried` names, as in `Variables`."""

    name: str
    lines: list[str]
    carried: list[Hashable]
    launchers: list[Launcher]


def write_function(variant: Variant, passes: Passes, local: Locals, kernels: Kernels) -> AutogradFunction:
    names = local.names
    forward = _Forward(Variables(variant, passes, local, Needs((), {}, ())), passes.forward, kernels)
    forward.write()
    ctx, torch = local("own", "ctx"), names.builtin("torch")
    inputs = [forward.tensor(node.name) for node in variant.instance.graph.inputs]
    results = [forward.tensor(output.name) for output in variant.instance.graph.results]
    lines = [*forward.block.lines, *_constant_results(variant, passes, local, results)]
    carried, launchers, backward = forward.variables.carried, forward.launchers, None
    if passes.backward:
        backward = _Backward(Variables(variant, passes, local, _needs(passes)), passes.backward, kernels)
        backward.write()
        carried, launchers = carried | backward.variables.carried, launchers + backward.launchers
        lines += backward.keeping(ctx)
    carried = forward.variables.in_order(carried)
    header = f"def forward({', '.join([ctx, *inputs, *carried.values()])}):"
    lines += [f"return {', '.join(results)}"] if results else []
    body = ["@staticmethod", header, *indented(lines or ["pass"])]
    if backward:
        body += ["", "@staticmethod", *backward.method(ctx, len(carried))]
    if about := _about(variant, carried):
        body = [*docstring(about), "", *body]
    name = names.take(names.prefix + "".join(map(str.capitalize, variant.stem.split("_"))))
    lines = [f"class {name}({torch}.autograd.Function):", *indented(body)]
    return AutogradFunction(name, lines, list(carried), launchers)


def _needs(passes: Passes) -> Needs:
    assert passes.backward and passes.derived
    results: dict[str, Names] = {}
    for name, number in passes.derived.gradients.items():
        if number is not None and isinstance(source := passes.backward.source(number), Output):
            results[source.name] = results.get(source.name, frozenset()) | {name}
    launches = [launch for branch in passes.backward.branches for launch in branch.plan.launches]
    return Needs(launches, results, passes.reaching)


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


def _flattened_inputs(variant: Variant) -> set[str]:
    patterns = {parameter.name: parameter.pattern for parameter in variant.spec.parameters}
    return {
        node.name
        for node, source in zip(variant.instance.graph.inputs, variant.instance.sources, strict=True)
        if variant.flattening and (pattern := patterns.get(source.parameter or "")) and pattern.ellipsis is not None
    }


class _Method:
    """The statements of `forward` or `backward`. A result is known by its number in the pass's graph."""

    def __init__(self, variables: Variables, plans: PlannedPass, kernels: Kernels) -> None:
        self.variables, self.plans, self.kernels = variables, plans, kernels
        self.variant, self.passes, self.names = variables.variant, variables.passes, variables.names
        self.block, self.tensor = variables.block(), variables.tensor
        self.launchers: list[Launcher] = []

    def groups(self, number: int) -> Sequence[int]:
        """The groups of arguments whose promotion is a result's dtype."""
        raise NotImplementedError

    def shape(self, block: Block, number: int) -> str:
        raise NotImplementedError

    @cached_property
    def _numbers(self) -> dict[str, list[int]]:
        """The results that each tensor is as it stands."""
        found: dict[str, list[int]] = {}
        for number, (_, moves) in enumerate(self.plans.routes):
            found.setdefault(self.plans.source(number).name, []).extend([] if moves else [number])
        return found

    def _typing(self, block: Block, output: Output) -> tuple[str, str]:
        numbers = self._numbers[output.name]
        groups = [group for number in numbers for group in self.groups(number)]
        return self.shape(block, numbers[0]), self.variables.dtype(output.node.dtype, groups)

    def launch(self, title: str, demands: Sequence[str] = ()) -> None:
        if self.plans.branches:
            writer = LauncherWriter(self.variables, self.plans, self.kernels, title, demands)
            self.launchers.append(writer.write(self._typing))
            self.block.lines.append(self.launchers[0].call)

    def routed(self, number: int) -> str:
        """A result, from the tensor that it is a view of."""
        block, output, source = self.block, self.plans.graph.results[number], self.plans.source(number)
        text, moves = self.tensor(source.name), self.plans.routes[number][1]
        flat = block.sizes(source.shape if isinstance(source, Input) else source.node.shape)
        shape = flat if isinstance(source, Input) else self._typing(block, source)[0]

        def reshaped(wanted: str) -> str:
            if wanted == shape:
                return text
            if output.alias == "must":
                return f"{self.names.helper('view')}({quoted(self.variant.spec.name)}, {text}, {wanted})"
            return f"{text}.reshape({wanted})"

        if moves and not isinstance(moves[0], Reshape):
            text, shape = reshaped(flat), flat
        for place, move in enumerate(moves, 1):
            if not isinstance(move, Reshape):
                text, shape = text + self._moved(move), block.sizes(move.shape)
            elif place < len(moves):
                text, shape = reshaped(block.sizes(move.shape)), block.sizes(move.shape)
        text = reshaped(self.shape(block, number))
        return f"{text}.view_as({text})" if output.alias == "must" and text.isidentifier() else text

    def _moved(self, move: Node) -> str:
        block = self.block
        match move:
            case Slice(_, axis, start, extent, step):
                block.name(start, "start", WIDTH // 2)
                if step == 1:
                    return f".narrow({axis}, {block.size(start)}, {block.size(extent)})"
                index = f"{':, ' * axis}{block.size(start)} :: {block.size(step)}"
                return f"[{index}].narrow({axis}, 0, {block.size(extent)})"
            case Permute(_, axes):
                return f".permute({', '.join(map(str, axes))})"
            case Broadcast():
                return f".expand({block.sizes(move.shape)})"
        return ""


class _Forward(_Method):
    def groups(self, number: int) -> Sequence[int]:
        results = self.passes.floats.results if self.passes.floats else ()
        return results[number] if number < len(results) else ()

    def shape(self, block: Block, number: int) -> str:
        shape = self.plans.graph.results[number].node.shape
        is_result = number < len(self.variant.instance.graph.results)
        return self.variables.full_shape(block, shape) if is_result else block.sizes(shape)

    def write(self) -> None:
        flattened, lines = _flattened_inputs(self.variant), self.block.lines
        for node in self.variant.instance.graph.inputs:
            if node.name in flattened:
                lines.append(
                    f"{self.tensor(node.name)} = {self.tensor(node.name)}.reshape({self.block.sizes(node.shape)})"
                )
        self.launch("forward")
        for number, output in enumerate(self.plans.graph.results):
            if output.alias != "never":
                lines.append(f"{self.tensor(output.name)} = {self.routed(number)}")


class _Backward(_Method):
    def __init__(self, variables: Variables, plans: PlannedPass, kernels: Kernels) -> None:
        super().__init__(variables, plans, kernels)
        assert self.passes.derived
        self.derived, self.needs = self.passes.derived, variables.needs
        self.owners = {number: name for name, number in self.derived.gradients.items() if number is not None}
        self._views: dict[str, dict[Node, str]] = defaultdict(dict)
        self._whole: set[str] = set()
        self.saved = list(self._inputs("input", "output"))
        for node in self.saved:
            if self.needs.of_buffer(node.name) != self.needs.everything:
                variables.optional[node.name] = len(node.shape)

    def _inputs(self, *kinds: str) -> dict[Input, int]:
        """The backward graph's inputs of these kinds, each with its place in the forward graph."""
        pairs = zip(self.derived.graph.inputs, self.derived.sources, strict=True)
        return {node: source.index for node, source in pairs if source.kind in kinds}

    def _groups_of(self, name: str) -> Sequence[int]:
        source, floats = self.variant.instance.sources[self.variables.places[name]], self.passes.floats
        return [
            n for n, group in enumerate(floats.groups if floats else ()) if (source.parameter, source.index) in group
        ]

    def groups(self, number: int) -> Sequence[int]:
        return self._groups_of(self.owners[number])

    @cached_property
    def _flattened(self) -> set[str]:
        return _flattened_inputs(self.variant)

    def _shape_of(self, block: Block, name: str) -> str:
        shape: Shape = self.variant.instance.graph.inputs[self.variables.places[name]].shape
        return self.variables.full_shape(block, shape) if name in self._flattened else block.sizes(shape)

    def shape(self, block: Block, number: int) -> str:
        return self._shape_of(block, self.owners[number])

    def _is_handed_on(self, number: int) -> bool:
        """Whether that gradient is a cotangent as it came, and None when that is."""
        is_whole = isinstance(self.plans.source(number), Input) and not self.plans.routes[number][1]
        return is_whole and len(self.passes.reaching[self.owners[number]]) == 1

    def write(self) -> None:
        block, variables, results = self.block, self.variables, self.variant.instance.graph.results
        cotangents = list(self._inputs("cotangent"))
        self.launch("backward", [variables.is_given(node.name) for node in cotangents if len(self.passes.live) > 1])
        self.answers = [self._answer(node) for node in self.variant.instance.graph.inputs]
        self._keep_apart()
        read, first = mentioned([*block.lines, *self.answers]), variables.block()
        for name, feeding in self.passes.reaching.items():
            if variables.wants(name) in read:
                tests = [f"{variables.local('own', 'ctx')}.needs_input_grad[{variables.places[name]}]"]
                if len(feeding) < len(self.passes.live):
                    given = " or ".join(f"{self.arguments[index]} is not None" for index in feeding)
                    tests.append(f"({given})" if feeding[1:] else given)
                first.lines.append(f"{variables.wants(name)} = {' and '.join(tests)}")
        first.lines += [f"{flag} = {formula}" for flag, formula in variables.flags.items() if flag in read]
        for node, place in self._inputs("output").items():
            if place < len(results) and variables.full_shape(first, node.shape) != (flat := first.sizes(node.shape)):
                reshaped = f"{self.tensor(node.name)}.reshape({flat})"
                first.lines.append(
                    f"{self.tensor(node.name)} = {variables.if_needed(reshaped, self.needs.of_buffer(node.name))}"
                )
        for node in cotangents:
            if self.tensor(node.name) in read:
                given = ", ".join(
                    [variables.given(node.name), first.sizes(node.shape), variables.dtype(node.dtype), variables.device]
                )
                first.lines.append(f"{self.tensor(node.name)} = {self.names.helper('cotangent')}({given})")
        block.lines[:0] = first.lines

    def _answer(self, node: Input) -> str:
        """As in PyTorch, an input that a used result depends on gets zeros, as under `floor`; any other gets None."""
        variables, own = self.variables, frozenset([node.name])
        if node.name not in self.passes.reaching:
            return "None"
        if (number := self.derived.gradients[node.name]) is None:
            dtype = variables.dtype(node.dtype, self._groups_of(node.name))
            arguments = f"{self._shape_of(self.block, node.name)}, dtype={dtype}, device={variables.device}"
            name = variables.local("zeros", node.name, f"d_{node.name}")
            self.block.lines.append(f"{name} = {variables.if_needed(f'{variables.torch}.zeros({arguments})', own)}")
            return name
        source = self.plans.source(number)
        if self._is_handed_on(number):
            return variables.given(source.name)
        # A cotangent is there whether or not a kernel needs it.
        need = self.needs.everything if isinstance(source, Input) else self.needs.of_buffer(source.name)
        name = self.routed(number)
        if not name.isidentifier():
            output, text = self.plans.graph.outputs[number], name
            if (name := self._views[source.name].get(output.node, "")) == "":
                name = self._views[source.name][output.node] = self.tensor(output.name)
                self.block.lines.append(f"{name} = {variables.if_needed(text, need)}")
        else:
            self._whole.add(source.name)
        is_always_fed = len(self.passes.reaching[node.name]) == len(self.passes.live)
        return name if is_always_fed or need == own else variables.if_needed(name, own)

    def _keep_apart(self) -> None:
        """Autograd keeps as `.grad`, and adds into, a tensor that it alone holds, so views must not overlap unseen."""
        whole = self._whole | {self.plans.source(number).name for number in self.owners if self._is_handed_on(number)}
        overlapping = (views for base, views in self._views.items() if base in whole or not _are_apart(list(views)))
        if held := [name for views in overlapping for name in views.values()]:
            arguments = ", ".join([self.variables.local("own", "ctx"), *held])
            self.block.lines.append(f"{unpacked(held)} = {self.names.helper('kept_apart')}({arguments})")

    @cached_property
    def arguments(self) -> list[str]:
        """What autograd passes for each result."""
        read = {index: node.name for node, index in self._inputs("cotangent").items()}
        outputs = enumerate(self.variant.instance.graph.results)
        return [self.variables.given(read.get(index, f"d_{output.name}")) for index, output in outputs]

    def keeping(self, ctx: str) -> list[str]:
        """The end of `forward`. It saves no tensor that only unwanted gradients would read."""
        variables = self.variables
        saved = [variables.if_needed(self.tensor(node.name), self.needs.of_buffer(node.name)) for node in self.saved]
        read, places = mentioned(saved), variables.places.items()
        lines = [
            f"{variables.wants(x)} = {ctx}.needs_input_grad[{at}]" for x, at in places if variables.wants(x) in read
        ]
        lines += [f"{ctx}.save_for_backward({', '.join(saved)})"] if saved else []
        lines += [f"{ctx}.kept = {tupled(self._kept)}"] if self._kept else []
        return [*lines, f"{ctx}.set_materialize_grads(False)"]

    @cached_property
    def _kept(self) -> list[str]:
        return [*self.variables.in_order(self.variables.carried).values()]

    def method(self, ctx: str, numbers: int) -> list[str]:
        lines = [
            f"{self.names.helper('first_order_only')}({quoted(self.variant.spec.name)})",
            condition("if", [f"{self.arguments[index]} is None" for index in self.passes.live]),
            f"    return (None,) * {len(self.answers) + numbers}",
        ]
        for names, source in (([self.tensor(node.name) for node in self.saved], "saved_tensors"), (self._kept, "kept")):
            if names:
                lines.append(f"{unpacked(names)} = {ctx}.{source}")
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
