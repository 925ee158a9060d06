"""Adds tensors up, so that a sum of padded disjoint slices is a concat: one pass, with no zero fill."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from topsc.dsl.ir.algebra import add, zeros
from topsc.dsl.ir.graph import Concat, Map, Node, Pad, Reshape, topological, with_extent
from topsc.dsl.symbolic.offsets import Offsets
from topsc.dsl.symbolic.sizes import ONE, ZERO, Size

_DEEPEST_NESTING = 8
_LAYERS_TRIED = 4


@dataclass
class _Run:
    """Parts that follow one another with no gap."""

    start: Size
    end: Size
    parts: list[Node]


def add_up(terms: Sequence[Node], depth: int = 0) -> Node:
    """The sum of the terms, in any order. The zeros of a pad stand for nothing, so they are not added."""
    return reduce(add, join_pads(terms, depth))


def join_pads(terms: Sequence[Node], depth: int = 0) -> list[Node]:
    """Terms with the same sum, and as few pads among them as their forms allow."""
    joined: list[Node] = []
    by_axis: dict[int, list[Pad]] = {}
    for term in terms:
        if isinstance(term, Pad) and depth < _DEEPEST_NESTING:
            by_axis.setdefault(term.axis, []).append(term)
        else:
            joined.append(term)
    for pads in by_axis.values():
        pads = _interleaved(_one_for_each_window(pads, depth))
        joined += [pad for pad in pads if pad.step != 1]
        joined += _concats([pad for pad in pads if pad.step == 1])
    return joined


def sums_of_pads(roots: Sequence[Node]) -> dict[Node, Node]:
    """A replacement for each sum under `roots` whose terms, or all but one, are pads that join into one tensor."""
    nodes = topological(roots)
    if not any(isinstance(node, Pad) for node in nodes):
        return {}
    uses = Counter([*roots, *(operand for node in nodes for operand in node.operands)])
    sums = [node for node in nodes if isinstance(node, Map) and node.op == "add"]
    inner = {arg for node in sums for arg in node.args if isinstance(arg, Map) and arg.op == "add" and uses[arg] == 1}
    replacements: dict[Node, Node] = {}
    for node in sums:
        if node not in inner:
            terms, pending = [], list(reversed(node.operands))
            while pending:
                term = pending.pop()
                if term in inner:
                    pending += reversed(term.operands)
                else:
                    terms.append(term)
            # More than two terms at one position would be added in another order, which rounds differently.
            if len(joined := join_pads(terms)) < min(len(terms), 3) and _few_overlap(terms, joined):
                replacements[node] = reduce(add, joined)
    return replacements


def _few_overlap(terms: list[Node], joined: list[Node]) -> bool:
    """Whether at most two terms meet at a position. Pads of one window meet, unless they are pads again inside."""
    windows = Counter(_window(term) for term in terms if isinstance(term, Pad) and not isinstance(term.x, Pad))
    return len(joined) + max(windows.values(), default=1) <= 3


def _window(pad: Pad) -> tuple[int, Size, Size, Size]:
    return pad.axis, pad.start, pad.x.shape[pad.axis], pad.step


def _one_for_each_window(pads: list[Pad], depth: int) -> list[Pad]:
    """spread(a) + spread(b) = spread(a + b), which lets pads on an inner axis meet."""
    windows: dict[tuple[int, Size, Size, Size], list[Node]] = {}
    for pad in pads:
        windows.setdefault(_window(pad), []).append(pad.x)
    return [
        Pad(inside[0] if len(inside) == 1 else add_up(inside, depth + 1), axis, start, pads[0].extent, step)
        for (axis, start, _, step), inside in windows.items()
    ]


def _interleaved(pads: list[Pad]) -> list[Pad]:
    """Strided pads that fill each other's gaps are one stack, flattened."""
    remaining = {_window(pad): pad for pad in pads}
    result = []
    for pad in pads:
        axis, start, length, step = _window(pad)
        if step.constant is None or not 1 < step.constant <= len(remaining):
            continue
        phases = [(axis, start + phase, length, step) for phase in range(step.constant)]
        if all(phase in remaining for phase in phases):
            shape = pad.x.shape
            columns = tuple(
                Reshape(remaining.pop(phase).x, (*shape[: axis + 1], ONE, *shape[axis + 1 :])) for phase in phases
            )
            woven = Reshape(Concat(columns, axis + 1), with_extent(shape, axis, length * step))
            result.append(Pad(woven, axis, start, pad.extent, ONE))
    return [*result, *remaining.values()]


def _concats(pads: list[Pad]) -> list[Node]:
    """One tensor for each layer of pads that do not overlap."""
    if len(pads) < 2:
        return list(pads)
    order = Offsets()
    layers: list[list[_Run]] = []
    for run in _runs(pads, order):
        for layer in layers[:_LAYERS_TRIED]:
            if order.ordered(layer[-1].end, run.start):
                layer.append(run)
                break
        else:
            layers.append([run])
    return [_filled(layer, pads[0], order) for layer in layers]


def _runs(pads: list[Pad], order: Offsets) -> list[_Run]:
    """The pads, chained where one ends and another starts, by their starts."""
    runs: list[_Run] = []
    ending_at: dict[int, _Run] = {}
    for pad in sorted(pads, key=lambda pad: (order.guess(pad.start), order.guess(pad.x.shape[pad.axis]))):
        run = ending_at.pop(order.guess(pad.start), None)
        if run is None or not order.equal(run.end, pad.start):
            runs.append(run := _Run(pad.start, pad.start, []))
        run.parts.append(pad.x)
        run.end = pad.start + pad.x.shape[pad.axis]
        ending_at[order.guess(run.end)] = run
    return runs


def _filled(layer: list[_Run], model: Pad, order: Offsets) -> Node:
    """The runs as one tensor of `model`'s shape, with zeros in the gaps."""
    axis = model.axis
    if len(layer) == len(layer[0].parts) == 1:
        return Pad(layer[0].parts[0], axis, layer[0].start, model.extent, ONE)
    parts: list[Node] = []
    position = ZERO
    for run in [*layer, _Run(model.extent, model.extent, [])]:
        if not order.equal(run.start, position):
            parts.append(zeros(with_extent(model.shape, axis, run.start - position), model.dtype))
        parts += run.parts
        position = run.end
    return Concat(tuple(parts), axis)
