"""Plans both passes of one kind of call: for each call that it is tuned for, and in general."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from topsc.codegen import planner
from topsc.codegen.cost.target import TARGETS, Target
from topsc.codegen.kernel.ir import Store
from topsc.codegen.kernel.parameters import Constexpr, PointerTable
from topsc.codegen.lower import layouts
from topsc.codegen.lower.buffers import Buffer, Placement, View, address_name, stride_name
from topsc.codegen.plan import Launch, Plan
from topsc.dsl.ir.algebra import apply, full, where, zeros
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    Broadcast,
    Graph,
    Input,
    Map,
    Node,
    Output,
    Permute,
    Put,
    Reduce,
    Reshape,
    Slice,
    topological,
)
from topsc.dsl.ir.rebuilding import rebuilt, values_only
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.symbolic.facts import Facts, Relation
from topsc.dsl.symbolic.sizes import Values, symbol, total
from topsc.dsl.transforms.custom import has_linear_gradients
from topsc.dsl.transforms.gradients import Backward
from topsc.dsl.transforms.parting import Route, part
from topsc.dsl.transforms.saving import plan_saving
from topsc.export.variants import floats
from topsc.export.variants.calls import Tuning, Variant
from topsc.export.variants.guards import tightest

Orders = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Branch:
    """A plan, and the calls that it serves. `dense` has the order in memory of the tensors that must have no gaps.

    `role` goes into its kernels' names, and is empty for the first tuned plan. A general one has no guards. One
    with an `arch` asks more of a chip than some have, and serves only that one.
    """

    plan: Plan
    graph: Graph
    is_general: bool
    role: str
    guards: tuple[Relation, ...] = ()
    dense: Orders = field(default_factory=dict)
    arch: str | None = None

    @property
    def depends_on_timing(self) -> bool:
        """Whether it adds with atomics, or may put two values in one place."""
        statements = (statement for launch in self.plan.launches for statement in launch.kernel.statements())
        adds = any(isinstance(statement, Store) and statement.atomic for statement in statements)
        return adds or any(isinstance(node, Put) for node in self.graph.nodes())


@dataclass(frozen=True)
class PlannedPass:
    """Every branch fills the same `stored` outputs, and `routes` lead from those and the inputs to the graph's results.

    `following` names the stored outputs whose layout follows an input's, so that the host works it out.
    """

    graph: Graph
    stored: list[Output]
    routes: list[Route]
    branches: list[Branch]
    following: frozenset[str]

    def source(self, number: int) -> Input | Output:
        """The tensor where the route to a result starts."""
        place, inputs = self.routes[number][0], self.graph.inputs
        return inputs[place] if place < len(inputs) else self.stored[place - len(inputs)]


@dataclass(frozen=True)
class Passes:
    """`forward` gives the op's results and then statistics. `reaching` has the results that each wanted input affects.

    `floats` is the kind's own, or narrower where a kernel finds its tensors through a table, which has one type.
    """

    forward: PlannedPass
    backward: PlannedPass | None
    derived: Backward | None
    reaching: Mapping[str, tuple[int, ...]]
    floats: floats.FloatGroups | None

    @property
    def branches(self) -> list[Branch]:
        return [*self.forward.branches, *(self.backward.branches if self.backward else ())]

    @property
    def live(self) -> list[int]:
        """The results that can have a cotangent."""
        return sorted({index for results in self.reaching.values() for index in results})


def presence_name(cotangent: str) -> str:
    """The key, among a call's values, of 1 if autograd gave that cotangent and 0 if not."""
    return f"{cotangent}.given"


def plan_passes(variant: Variant, arch: str) -> Passes:
    written = variant.instance.graph
    typing = variant.floats
    has_own_rounding = typing is not None and len(typing.groups) > 1
    graph = simplify(floats.with_own_rounding(written) if has_own_rounding else written)
    reached = [_differentiable_inputs(output.node) for output in written.results]
    reaching = {
        node.name: results
        for node, source in zip(written.inputs, variant.instance.sources, strict=True)
        if source.parameter not in variant.frozen
        if (results := tuple(index for index, inputs in enumerate(reached) if node in inputs))
    }
    live = sorted({index for results in reaching.values() for index in results})
    derived = None
    if reaching:
        training = plan_saving(graph, list(reaching), Facts(variant.values))
        graph = training.forward
        derived = training.backward(live)
        derived = _without_layouts(derived, variant.flattening is not None)

    tunings = []
    for tuning in variant.tunings:
        given = zip(graph.inputs, variant.instance.sources, strict=True)
        orders = {x.name: tuning.orders[s.parameter] for x, s in given if s.parameter and s.parameter in tuning.orders}
        tunings.append(Tuning(tuning.values, orders))
    forward = _plan_pass(variant, graph, tunings, arch, lambda graph: graph)
    backward = None
    if derived:

        def in_general(core: Graph) -> Graph:
            return _with_absences(replace(derived, graph=core), len(live)) if has_linear_gradients(graph) else core

        tunings = [_for_backward(tuning, graph, derived) for tuning in tunings]
        backward = _plan_pass(variant, derived.graph, tunings, arch, in_general)

    passes = Passes(forward, backward, derived, reaching, typing)
    parameters = (p for branch in passes.branches for launch in branch.plan.launches for p in launch.parameters)
    if typing and any(
        isinstance(p, PointerTable) and floats.STORED in [b.dtype for b in p.buffers] for p in parameters
    ):
        return replace(passes, floats=typing.joined())
    return passes


def _plan_pass(
    variant: Variant, graph: Graph, tunings: Sequence[Tuning], arch: str, in_general: Callable[[Graph], Graph]
) -> PlannedPass:
    """What a loaded op would give as a view in one of these calls is made by slicing and reshaping in all."""
    graph = values_only(graph)
    viewed = {
        output.name
        for tuning in tunings or [Tuning(variant.values, {})]
        for output, result in zip(graph.outputs, _placed(graph, tuning).results, strict=True)
        if isinstance(result, View)
    }

    def is_move(node: Node, output: Output) -> bool:
        if isinstance(node, Slice):
            return output.name in viewed and (node.step.constant is None or node.step.constant > 0)
        is_plain = isinstance(node, Permute | Reshape | Broadcast)
        return output.name in viewed and (is_plain or (isinstance(node, Map) and node.op == "detach"))

    stored, routes = part(replace(graph, outputs=tuple(graph.results)), is_move)
    following = frozenset(
        output.name
        for output in stored
        if not variant.flattening and output.order is None and len(output.node.shape) > 1
        if output.like or channel_sources(output.node)
    )
    core, branches = replace(graph, outputs=(*stored, *graph.updates.values())), []
    # A call leaves a reduction out by giving it no workspace, so each has its own.
    target = replace(TARGETS[arch], workspaces=TARGETS[arch].branches)
    if core.outputs:
        for number, tuning in enumerate(tunings, 1):
            role = f"tuning{number}" if number > 1 else ""
            own, anywhere = (_tuned(core, tuning, following, each, role) for each in (target, target.portable()))
            if _launched(own) == _launched(anywhere):
                branches.append(anywhere)
            else:
                branches += [replace(own, arch=arch), replace(anywhere, role=f"{role}_any_chip".lstrip("_"))]
        branches += _general(_ordered(in_general(core), {}), variant.values, following, target.portable())
        if not branches[-1].plan.launches:
            branches = branches[-1:]
    return PlannedPass(graph, stored, routes, branches, following)


def _blocks(launch: Launch) -> list[Constexpr]:
    return [parameter for parameter in launch.parameters if isinstance(parameter, Constexpr)]


def _launched(branch: Branch) -> list[object]:
    return [(launch.source, launch.options, launch.programs, _blocks(launch)) for launch in branch.plan.launches]


def _for_backward(tuning: Tuning, forward: Graph, derived: Backward) -> Tuning:
    """A saved result and a cotangent are taken to lie as the forward pass lays that result out."""
    results, orders = _placed(forward, tuning).results, dict(tuning.orders)
    for node, source in zip(derived.graph.inputs, derived.sources, strict=True):
        if source.kind in ("output", "cotangent"):
            orders[node.name] = _order(results[source.index], tuning.values)
    return Tuning(tuning.values, orders)


def _differentiable_inputs(root: Node) -> set[Node]:
    def blocks(node: Node) -> bool:
        return not node.dtype.is_float or (isinstance(node, Map) and node.op == "detach")

    return {node for node in topological([root], blocks) if isinstance(node, Input) and node.dtype.is_float}


def _without_layouts(derived: Backward, is_flattened: bool) -> Backward:
    """The host lays a gradient out, so no kernel takes an input for its layout alone.

    A gradient with one axis, or of a flattened input, is contiguous whatever its input's strides.
    """
    graph = derived.graph
    outputs = [
        replace(output, like=None, order=tuple(range(rank))) if is_flattened or rank < 2 else output
        for output in graph.outputs
        for rank in [len(output.node.shape)]
    ]
    sources = dict(zip(graph.inputs, derived.sources, strict=True))
    sources = {node: source for node, source in sources.items() if source.kind != "layout"}
    graph = replace(graph, inputs=tuple(sources), outputs=tuple(outputs))
    return Backward(graph, derived.gradients, tuple(sources.values()))


def _with_absences(derived: Backward, results: int) -> Graph:
    """The backward graph for zeros in place of any absent cotangents, of which there are `results`.

    Zero times an infinite derivative is NaN, so a product of absent cotangents is dropped before it meets another.
    """
    graph = derived.graph
    cotangents = [
        node for node, source in zip(graph.inputs, derived.sources, strict=True) if source.kind == "cotangent"
    ]
    feeding: dict[Node, frozenset[str]] = {node: frozenset([node.name]) for node in cotangents}
    scaled: set[Node] = set()
    new: dict[Node, Node] = {}

    def guarded(node: Node, among: frozenset[str]) -> Node:
        if node not in scaled or feeding[node] == among:
            return new[node]
        count = total(symbol(presence_name(name)) for name in sorted(feeding[node]))
        return where(apply("gt", full(node.shape, count, DType.i64), 0), new[node], zeros(node.shape, node.dtype))

    for node in graph.nodes():
        carriers = [operand for operand in node.operands if operand in feeding]
        new[node] = node
        if carriers:
            feeding[node] = frozenset().union(*(feeding[operand] for operand in carriers))
            new[node] = node.with_operands(lambda operand, among=feeding[node]: guarded(operand, among))  # type: ignore[misc]
            is_product = isinstance(node, Map) and node.op not in ("add", "sub", "neg", "promote", "where")
            if is_product or (isinstance(node, Reduce) and node.op != "sum") or not scaled.isdisjoint(carriers):
                scaled.add(node)
    # A result such as floor's has a cotangent that the graph does not read, and it may be the only one given.
    every = frozenset(node.name for node in cotangents if len(cotangents) == results)
    outputs = tuple(replace(output, node=guarded(output.node, every)) for output in graph.outputs)
    return replace(rebuilt(graph, new), outputs=outputs)


def _laid_out(tensors: Sequence[tuple[str, Node]], values: Values, orders: Orders) -> dict[str, int]:
    """The values with those of dense, aligned tensors."""
    found = dict(values)
    for name, node in tensors:
        strides = layouts.dense_strides(node.shape, orders.get(name, range(len(node.shape))))
        found |= {stride_name(name, axis): stride.evaluate(values) for axis, stride in enumerate(strides)}
        found |= {address_name(name): 0, presence_name(name): 1}
    return found


def _order(result: Buffer | View, values: Values) -> tuple[int, ...]:
    axes = range(len(result.shape))
    if isinstance(result, View):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -result.strides[axis].evaluate(values)))


def _ordered(graph: Graph, orders: Orders) -> Graph:
    """The graph with an order of its own for each output that takes an input's."""
    outputs = (
        replace(output, like=None, order=orders.get(output.like, tuple(range(len(output.node.shape)))))
        if output.like and output.alias != "into" and output.order is None
        else output
        for output in graph.outputs
    )
    return replace(graph, outputs=tuple(outputs))


def _facts(graph: Graph, tuning: Tuning) -> Facts:
    return Facts(_laid_out([(node.name, node) for node in graph.inputs], tuning.values, tuning.orders))


def _placed(graph: Graph, tuning: Tuning) -> Placement:
    return layouts.place(values_only(_ordered(graph, tuning.orders)), _facts(graph, tuning))


def _tuned(graph: Graph, tuning: Tuning, following: frozenset[str], target: Target, role: str) -> Branch:
    graph, facts = _ordered(graph, tuning.orders), _facts(graph, tuning)
    plan = planner.plan(graph, facts, target)
    dense: dict[str, tuple[int, ...]] = {}
    implied: set[Relation] = set()
    for node in graph.inputs:
        own = Facts(facts.values)
        buffer, order = layouts.given_layout(node.name, node.shape, node.dtype, own)
        if buffer.strides == layouts.dense_strides(node.shape, order) and own.guards:
            dense[node.name] = order
            implied.update(guard for guard in own.guards if any("." in s.name for s in guard.left.symbols()))
    for output, result in zip(graph.outputs, plan.results, strict=True):
        if output.name in following:
            rank = len(result.shape)
            orders = filter(None, [output.order, tuple(range(rank)), layouts.channels_last(rank)])
            dense[output.name] = next(o for o in orders if layouts.dense_strides(result.shape, o) == result.strides)
    # Triton sees for itself whether a pointer argument is aligned, but takes a kernel's word for one in a table.
    if not any(launch.kernel.tables for launch in plan.launches):
        addresses = {symbol(address_name(node.name)) for node in graph.inputs}
        implied.update(guard for guard in facts.guards if guard.left in addresses)
    return Branch(plan, graph, False, role, tuple(tightest(g for g in facts.guards if g not in implied)), dense)


def _general(graph: Graph, values: Values, following: frozenset[str], target: Target) -> list[Branch]:
    """One branch; and if that depends on timing, another for deterministic mode."""
    tensors = [*((node.name, node) for node in graph.inputs), *((output.name, output.node) for output in graph.outputs)]
    values = _laid_out(tensors, values, {})

    def branch(deterministic: bool) -> Branch:
        plan = planner.plan(graph, Facts(values, general=True), target, following, deterministic)
        return Branch(plan, graph, True, "deterministic" if deterministic else "general")

    first = branch(False)
    return [first, branch(True)] if first.depends_on_timing else [first]


def channel_sources(node: Node) -> list[Input]:
    """The inputs that make a result channels-last, if they all are."""
    return layouts.sources_of_channels(node) if len(node.shape) in (4, 5) else []
