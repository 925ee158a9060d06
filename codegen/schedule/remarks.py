"""Says, in the spec's names, what a launch's pieces do and why it could not be part of the launch before."""

from __future__ import annotations

from collections.abc import Container, Mapping

from topsc.codegen.lower.memory import Memory
from topsc.codegen.schedule.bodies import Dim
from topsc.codegen.schedule.fusion import Program
from topsc.codegen.schedule.tiling import Group, Tiling
from topsc.dsl.ir.graph import Graph, Input, Map, Node, Origin, Permute, Reduce, Reshape, Scatter

MOST_NAMES = 4


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names) if len(names) <= MOST_NAMES else f"{', '.join(names[: MOST_NAMES - 1])} and more"


def with_inherited_names(graph: Graph) -> dict[Node, Origin]:
    """The graph's origins, in which a reduction that is only moved into a named value, or a result, has that name."""
    origins = dict(graph.origins)
    named = [(output.node, output.name) for output in graph.outputs]
    for node, name in [*named, *((node, origin.name) for node, origin in graph.origins.items() if origin.name)]:
        while isinstance(node, Reshape | Permute) or (isinstance(node, Map) and node.op in ("cast", "promote")):
            node = node.operands[0]
        origin = origins.get(node, Origin(None, None))
        if isinstance(node, Reduce | Scatter) and not origin.name:
            origins[node] = Origin(name, origin.span)
    return origins


class Narrator:
    def __init__(self, origins: Mapping[Node, Origin], memory: Memory) -> None:
        self.origins, self.memory = origins, memory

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

    def doc(self, group: Group) -> str:
        written = [at for at, task in enumerate(group.body.tasks) if task.write]
        return "Works out a piece of " + _listed([self.name(f.targets[at]) for f in group.fillings for at in written])

    def piece(self, tiling: Tiling) -> str:
        group = tiling.group
        body, first = group.body, group.fillings[0]

        def extent(dim: Dim) -> str:
            text = str(first.value(dim.extent))
            return text if len(text) <= 40 and len(set(group.values(dim.extent))) == 1 else "_"

        count = f"{len(group.fillings)} pieces" if len(group.fillings) > 1 else "1 piece"
        text = f"{count} of {self.doc(group).removeprefix('Works out a piece of ')}"
        text += f" over [{', '.join(map(extent, body.dims))}]"
        text += f" in tiles of [{', '.join(str(tiling.blocks[dim]) for dim in body.dims)}]"
        if rows := [sweep for task in body.tasks if task.kind == "row" for sweep, _ in task.terms]:
            text += ", looping over the row" if any(map(tiling.loops, rows)) else ", with the row in registers"
        return text + ", leaving partial results" * bool(body.columns)

    def reasons(self, programs: list[Program], available: Container[Node], number: int) -> list[str]:
        """Why a launch after the first is needed."""
        pieces = [member.piece for program in programs for member in program.members]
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
        if waited := [self.name(source) for source in sources if not isinstance(source, Input)]:
            notes.append(
                f"reads {_listed(waited)} from an earlier launch, since its programs need elements that other programs "
                "work out. Using a reduction only along the axes that it reduced keeps it in one launch"
            )
        return notes
