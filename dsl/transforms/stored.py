"""Finds the values of a forward pass that its backward pass does better to read than to work out again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from topsc.dsl.ir.algebra import constant_under
from topsc.dsl.ir.graph import Custom, Graph, Input, Map, Node, Permute, Reduce, Reshape, Slice, Take, TopK, topological
from topsc.dsl.ir.rounding import is_step
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, Size, atom, product, total

_TRAFFIC_PER_SAVED_BYTE = 50
"""Statistics may add 2% to the bytes of the forward pass."""
_MOST_TRIALS = 8
"""Each trial of one more candidate walks the graph or adds a guard."""


def results_to_read(forward: Graph, gradients: Sequence[Node], facts: Facts) -> dict[Node, int]:
    """The nodes that `gradients` should read from the stored results, each with its output's index."""
    nodes = topological(gradients)
    usable = set(nodes) - under_jumps(nodes)
    candidates: dict[Node, int] = {}
    for index, output in enumerate(forward.outputs):
        node = output.node
        # An 8-bit float is too coarse to stand in for the value that was rounded to it.
        coarse = node.dtype.is_float and node.dtype.itemsize == 1
        if node in usable and node.operands and output.alias == "never" and not coarse:
            candidates.setdefault(node, index)
    if not candidates:
        return {}

    def reads(stored: Collection[Node]) -> list[Node]:
        return [
            node for node in topological(gradients, stored.__contains__) if node in stored or isinstance(node, Input)
        ]

    chosen: dict[Node, int] = {}
    best = reads(chosen)
    # Results may free an input only together, so the last trial is all of them.
    for extra in [*([node] for node in list(candidates)[:_MOST_TRIALS]), candidates]:
        trial = {**chosen, **{node: candidates[node] for node in extra}}
        now = reads(trial)
        before, after = set(best), set(now)
        added, freed = [node for node in now if node not in before], [node for node in best if node not in after]
        if freed and _is_better(added, freed, facts):
            chosen, best = {node: index for node, index in trial.items() if node in after}, now
    return chosen


def _is_better(added: list[Node], freed: list[Node], facts: Facts) -> bool:
    """Whether reading `added` beats reading `freed`. At equal bytes it does if it spares combining several inputs."""
    more, less = total(map(_bytes, added)), total(map(_bytes, freed))
    if more == less:
        return sum(isinstance(node, Input) for node in topological(added)) > len(added)
    return not (more - less).is_nonnegative and facts.at_most(more, less)


def irreproducible(forward: Graph, gradients: Sequence[Node], results: Collection[Node]) -> list[Node]:
    """What `gradients` read and cannot get again: an overwritten input, or a ranking that a last bit may turn."""
    lost = {*forward.updates, *(node for node in forward.nodes() if isinstance(node, TopK))}
    views = set[Node](forward.updates)
    for node in forward.nodes() if views else ():
        if isinstance(node, Slice | Reshape | Permute) and node.x in views:
            views.add(node)
        if isinstance(node, Slice | Take) and node.x in views:  # a few rows of a cache are kept in place of it
            lost.add(node)
    return [node for node in topological(gradients, lambda node: node in lost or node in results) if node in lost]


def statistics_to_save(
    forward: Graph, gradients: Sequence[Node], results: Collection[Node], facts: Facts
) -> list[Node]:
    """The per-row values to save beside `results`: of those made from a reduction, the last that `gradients` share."""
    nodes = topological(gradients, results.__contains__)
    # Beneath a ragged take, a row's statistics are worked out for the rows that are taken, and not for the table.
    own = topological((output.node for output in forward.outputs), _is_ragged)
    rows = row_values(own, _compared_extremes(topological(gradients)))

    def is_last(node: Node) -> bool:
        return node in rows and node not in results

    needed = set()
    for node in topological(gradients, lambda node: node in rows or node in results):
        if is_last(node):
            while isinstance(node, Reshape | Permute):
                node = node.x
            needed.add(node)

    by_shape: dict[Size, list[Node]] = {}
    known = set(results)
    for node in nodes:
        if is_last(node):
            follows = not isinstance(node, Reduce) and all(x in known or x not in rows for x in node.operands)
            if node in needed and not follows:
                by_shape.setdefault(product(node.shape), []).append(node)
            if node in needed or follows:
                known.add(node)

    everything = [node for group in by_shape.values() for node in group]
    if not everything or _is_small(everything, rows, forward, facts):
        return everything
    chosen: list[Node] = []
    for group in list(by_shape.values())[: _MOST_TRIALS if len(by_shape) > 1 else 0]:
        if _is_small(chosen + group, rows, forward, facts):
            chosen += group
    return chosen


def _is_ragged(node: Node) -> bool:
    return isinstance(node, Custom) and isinstance(node.x, Take)


def row_values(nodes: Iterable[Node], barred: Collection[Node] = ()) -> dict[Node, Reduce]:
    """The nodes made from reductions and constants alone, with no broadcast, each with one of those reductions."""
    rows: dict[Node, Reduce] = {}
    for node in nodes:
        if isinstance(node, Reduce):
            if node not in barred:
                rows[node] = node
        elif isinstance(node, Map | Reshape | Permute):
            varying = [operand for operand in node.operands if constant_under(operand) is None]
            if varying and all(operand in rows for operand in varying):
                rows[node] = rows[varying[0]]
    return rows


def _compared_extremes(nodes: Sequence[Node]) -> set[Node]:
    """The maxima and minima that are compared with their rows.

    Two kernels need not sum a row in one order, so a saved maximum might equal none of the elements worked out again.
    """
    rows = row_values(nodes)
    comparisons = [node for node in nodes if is_step(node) and node not in rows]
    beneath = topological(comparisons, lambda node: isinstance(node, Map) and node.op == "exp")
    return {node for node in beneath if isinstance(node, Reduce) and node.op in ("max", "min")}


def under_jumps(nodes: Iterable[Node]) -> set[Node]:
    """The values for which one that was rounded on its way to memory cannot stand in."""
    return set(topological(node for node in nodes if is_step(node)))


def _is_small(statistics: list[Node], rows: dict[Node, Reduce], forward: Graph, facts: Facts) -> bool:
    """Whether the statistics are within their share of the forward pass's bytes.

    The batch sizes are divided out of both sides, and tensors without them are not counted. The question is then about
    the length of a row, and one plan serves every batch.
    """
    saved = total(product(node.shape) * node.dtype.wide.itemsize for node in statistics)
    counts = [saved, *(product(rows[node].x.shape) for node in statistics)]
    batch = ONE
    for factor in dict.fromkeys(saved.atoms()):
        if all(count.divided(batch * atom(factor)) is not None for count in counts):
            batch = batch * atom(factor)
    tensors = [node for node in forward.nodes() if isinstance(node, Input)]
    moved = map(_bytes, [*tensors, *(output.node for output in forward.outputs if output.alias == "never")])
    traffic = total(share for size in moved if (share := size.divided(batch)) is not None)
    return facts.at_most(saved.exactdiv(batch) * _TRAFFIC_PER_SAVED_BYTE, traffic)


def _bytes(node: Node) -> Size:
    return product(node.shape) * node.dtype.itemsize
