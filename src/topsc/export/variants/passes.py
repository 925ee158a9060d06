"""Plans both passes of one kind of call: for each call that it is tuned for, and in general."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from topsc.codegen import planner
from topsc.codegen.cost.target import Target
from topsc.codegen.kernel.ir import Store
from topsc.codegen.kernel.parameters import PointerTable
from topsc.codegen.lower import layouts
from topsc.codegen.lower.buffers import Buffer, View, address_name, stride_name
from topsc.codegen.plan import Plan
from topsc.dsl.ir.algebra import apply, full, where, zeros
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Graph, Input, Map, Node, Put, Reduce, topological
from topsc.dsl.ir.rebuilding import rebuilt, values_only
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.symbolic.facts import Facts, Relation
from topsc.dsl.symbolic.sizes import Values, symbol, total
from topsc.dsl.transforms.custom import has_linear_gradients
from topsc.dsl.transforms.gradients import Backward
from topsc.dsl.transforms.saving import plan_saving
from topsc.export.variants import floats
from topsc.export.variants.calls import Variant
from topsc.export.variants.guards import tightest
from topsc.grammar.errors import ShapeError

Orders = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Branch:
    """A plan, and the calls that it serves. `dense` has the order in memory of the inputs that must have no gaps.

    `role` goes into its kernels' names, and is empty for the first tuned plan. A general one has no guards. Where
    a result's layout follows an input's, the host allocates it, so it is `given`.
    """

    plan: Plan
    graph: Graph
    is_general: bool
    role: str
    guards: tuple[Relation, ...] = ()
    dense: Orders = field(default_factory=dict)

    @property
    def depends_on_timing(self) -> bool:
        """Whether it adds with atomics, or may put two values in one place."""
        statements = (statement for launch in self.plan.launches for statement in launch.kernel.statements())
        adds = any(isinstance(statement, Store) and statement.atomic for statement in statements)
        return adds or any(isinstance(node, Put) for node in self.graph.nodes())


@dataclass(frozen=True)
class Passes:
    """`forward` gives the op's results and then statistics. `reaching` has the results that each wanted input affects.

    `floats` is the kind's own, or narrower where a kernel finds its tensors through a table, which has one type.
    """

    forward: list[Branch]
    backward: list[Branch]
    derived: Backward | None
    reaching: Mapping[str, tuple[int, ...]]
    floats: floats.FloatGroups | None

    @property
    def live(self) -> list[int]:
        """The results that can have a cotangent."""
        return sorted({index for results in self.reaching.values() for index in results})


def presence_name(cotangent: str) -> str:
    """The key, among a call's values, of 1 if autograd gave that cotangent and 0 if not."""
    return f"{cotangent}.given"


def plan_passes(variant: Variant, target: Target) -> Passes:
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
        derived = _without_idle_layouts(derived, variant.flattening is not None)

    forward, backward = [], []
    for number, tuning in enumerate(variant.tunings, 1):
        role = f"tuning{number}" if number > 1 else ""
        given = zip(graph.inputs, variant.instance.sources, strict=True)
        orders = {
            node.name: tuning.orders[s.parameter] for node, s in given if s.parameter and s.parameter in tuning.orders
        }
        forward.append(_tuned(graph, tuning.values, orders, target, role))
        if derived and derived.graph.outputs:
            laid_out = [_order(result, tuning.values) for result in forward[-1].plan.results]
            for node, source in zip(derived.graph.inputs, derived.sources, strict=True):
                if source.kind in ("output", "cotangent"):
                    orders[node.name] = laid_out[source.index]
            backward.append(_tuned(derived.graph, tuning.values, orders, target, role))
    try:
        forward += _general(graph, variant.values, target, keeps_layouts=variant.flattening is None)
    except ShapeError:  # a view that only some strides allow
        forward = forward or [_tuned(graph, variant.values, {}, target, "")]
    if derived and derived.graph.outputs:
        backward += _general(
            _with_absences(derived, len(live)) if has_linear_gradients(graph) else derived.graph,
            variant.values,
            target,
            keeps_layouts=variant.flattening is None,
        )

    parameters = (p for branch in (*forward, *backward) for launch in branch.plan.launches for p in launch.parameters)
    if typing and any(
        isinstance(p, PointerTable) and floats.STORED in [b.dtype for b in p.buffers] for p in parameters
    ):
        typing = typing.joined()
    return Passes(_without_idle_tunings(forward), _without_idle_tunings(backward), derived, reaching, typing)


def _differentiable_inputs(root: Node) -> set[Node]:
    def blocks(node: Node) -> bool:
        return not node.dtype.is_float or (isinstance(node, Map) and node.op == "detach")

    return {node for node in topological([root], blocks) if isinstance(node, Input) and node.dtype.is_float}


def _without_idle_layouts(derived: Backward, is_flattened: bool) -> Backward:
    """A gradient with one axis, or of a flattened input, is contiguous whatever its input's strides."""
    graph = derived.graph
    outputs = [
        replace(output, like=None, order=tuple(range(rank))) if is_flattened or rank < 2 else output
        for output in graph.outputs
        for rank in [len(output.node.shape)]
    ]
    models = {output.like for output in outputs}
    sources = dict(zip(graph.inputs, derived.sources, strict=True))
    sources = {node: source for node, source in sources.items() if source.kind != "layout" or node.name in models}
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


def _tuned(graph: Graph, values: Values, orders: Orders, target: Target, role: str) -> Branch:
    facts = Facts(_laid_out([(node.name, node) for node in graph.inputs], values, orders))
    plan = planner.plan(graph, facts, target)
    dense: dict[str, tuple[int, ...]] = {}
    implied: set[Relation] = set()
    for node in graph.inputs:
        own = Facts(facts.values)
        buffer, order = layouts.given_layout(node.name, node.shape, node.dtype, own)
        if buffer.strides == layouts.dense_strides(node.shape, order) and own.guards:
            dense[node.name] = order
            implied.update(guard for guard in own.guards if any("." in s.name for s in guard.left.symbols()))
    # Triton sees for itself whether a pointer argument is aligned, but takes a kernel's word for one in a table.
    if not any(launch.kernel.tables for launch in plan.launches):
        addresses = {symbol(address_name(node.name)) for node in graph.inputs}
        implied.update(guard for guard in facts.guards if guard.left in addresses)
    return Branch(plan, graph, False, role, tuple(tightest(g for g in facts.guards if g not in implied)), dense)


def _without_idle_tunings(branches: list[Branch]) -> list[Branch]:
    """Views are as cheap at any strides."""
    last = branches[-1:]
    return last if last and last[0].is_general and not last[0].plan.launches else branches


def _general(graph: Graph, values: Values, target: Target, keeps_layouts: bool) -> list[Branch]:
    """One branch; and if that depends on timing, another for deterministic mode."""
    tensors = [*((node.name, node) for node in graph.inputs), *((output.name, output.node) for output in graph.outputs)]
    values = _laid_out(tensors, values, {})
    placed = layouts.place(values_only(graph), Facts(values, general=True))
    firsts: dict[Buffer | View, int] = {}
    for number, result in enumerate(placed.results):
        firsts.setdefault(result, number)
    outputs = tuple(graph.outputs[number] for number in firsts.values())
    bases = {result.base for result in placed.results if isinstance(result, View)}
    out = frozenset(
        output.name
        for output, result in zip(outputs, firsts, strict=True)
        if keeps_layouts
        and isinstance(result, Buffer)
        and result not in (*bases, *placed.inputs)
        and output.order is None
        if output.like is not None or channel_sources(output.node)
    )

    def branch(deterministic: bool) -> Branch:
        plan = planner.plan(replace(graph, outputs=outputs), Facts(values, general=True), target, out, deterministic)
        made = dict(zip(firsts, plan.results, strict=True))
        plan = replace(plan, results=tuple(made[result] for result in placed.results))
        return Branch(plan, graph, True, "deterministic" if deterministic else "general")

    first = branch(False)
    return [first, branch(True)] if first.depends_on_timing else [first]


def channel_sources(node: Node) -> list[Input]:
    """The inputs that make a result channels-last, if they all are."""
    return layouts.sources_of_channels(node) if len(node.shape) in (4, 5) else []
