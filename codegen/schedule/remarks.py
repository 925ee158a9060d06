"""Says, in the spec's names, what a launch's pieces do and why it could not be part of the launch before."""

from __future__ import annotations

from collections.abc import Container, Mapping

from topsc.codegen.schedule.bodies import Dim
from topsc.codegen.schedule.fusion import LoopNest
from topsc.codegen.schedule.ir import Group
from topsc.dsl.ir.graph import Concat, Graph, Input, Map, Node, Origin, Permute, Reduce, Reshape, Scatter

MOST_NAMES = 4


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names) if len(names) <= MOST_NAMES else f"{', '.join(names[: MOST_NAMES - 1])} and more"


def with_inherited_names(graph: Graph) -> dict[Node, Origin]:
    """The graph's origins, in which a reduction that is only moved into a named value, or a result, has that name.

    So have the sums that a gradient is put together from.
    """
    origins = dict(graph.origins)
    pending = [(node, origin.name, False) for node, origin in reversed([*graph.origins.items()]) if origin.name]
    pending += [(output.node, output.name, output.alias == "may") for output in reversed(graph.outputs)]
    seen: set[tuple[Node, bool]] = set()
    while pending:
        node, name, is_gradient = pending.pop()
        op, origin = node.op if isinstance(node, Map) else "", origins.get(node, Origin(None, None))
        is_moved = isinstance(node, Reshape | Permute) or op in ("cast", "promote")
        is_joined = is_gradient and (isinstance(node, Concat) or op in ("add", "sub", "neg"))
        if isinstance(node, Reduce | Scatter) and not origin.name:
            origins[node] = Origin(name, origin.span, origin.hint)
        elif (is_moved or is_joined) and (node, is_gradient) not in seen:
            seen.add((node, is_gradient))
            pending += [(operand, name, is_gradient) for operand in node.operands]
    return origins


class Remarks:
    def __init__(self, origins: Mapping[Node, Origin]) -> None:
        self.origins = origins

    def name(self, node: Node) -> str:
        origin = self.origins.get(node)
        if origin and origin.name:
            return origin.name
        kind = node.op if isinstance(node, Reduce) else "scattered" if isinstance(node, Scatter) else "staged"
        while node.operands and not (origin and origin.name):
            node = node.operands[0]
            origin = self.origins.get(node)
        stem = origin.name if origin and origin.name else node.name if isinstance(node, Input) else "row"
        return f"{stem.partition(':')[0]}_{kind}"

    def makes(self, group: Group) -> str:
        written = [at for at, task in enumerate(group.body.tasks) if task.write]
        return _listed([self.name(use.pieces[at].target) for use in group.uses for at in written])

    def reasons(
        self, nests: list[LoopNest], available: Container[Node], updated: Container[Node], number: int
    ) -> list[str]:
        """Why a launch after the first is needed."""
        pieces = [member.piece for nest in nests for member in nest.members]
        sources = [source for piece in pieces for source in piece.sources if source in available]
        notes = []
        if finished := [self.name(piece.target) for piece in pieces if piece.finishing]:
            notes.append(
                f"finishes {_listed(finished)}: the launch before split the reduction across programs, to fill the "
                "chip or share loads, and adding the shares here keeps the bits the same on each run. A reduction that "
                "keeps more of its axes, or a gradient that is not asked for, needs no such launch"
            )
        if number and (added := [self.name(piece.target) for piece in pieces if piece.op == "add"]):
            notes.append(f"adds into {_listed(added)}, the gradient of a take, which the launch before set to zero")
        if number and (late := [self.name(piece.target) for piece in pieces if piece.turn and piece.op == "put"]):
            notes.append(f"replaces elements of {_listed(late)}, which an earlier launch has filled")
        if number and (late := [self.name(piece.target) for piece in pieces if piece.target in updated]):
            notes.append(f"writes {_listed(late)} in place, now that all have read the old values")
        if waited := [self.name(source) for source in sources if not isinstance(source, Input)]:
            notes.append(
                f"reads {_listed(waited)} from an earlier launch, since its programs need elements that other programs "
                "work out. Using a reduction only along the axes that it reduced keeps it in one launch"
            )
        return notes


def summary(group: Group) -> str:
    body, tiling, count = group.body, group.tiling, len(group.uses)

    def extent(dim: Dim) -> str:
        first, *others = group.values(dim.extent)
        return str(first) if len(str(first)) <= 40 and set(others) <= {first} else "_"

    text = f"{count} piece{'s' * (count > 1)} of {group.makes} over [{', '.join(map(extent, body.dims))}]"
    text += f" in tiles of [{', '.join(str(tiling.capacity(dim)) for dim in body.dims)}]"
    if rows := [sweep for task in body.tasks if task.kind == "row" for sweep, _ in task.terms]:
        text += ", looping over the row" if any(map(tiling.loops, rows)) else ", with the row in registers"
    return text + ", leaving partial results" * bool(body.columns)
