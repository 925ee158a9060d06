"""From a graph to a plan: cut every value into pieces, then fill one launch after another with what is ready."""

from __future__ import annotations

from dataclasses import replace

from topsc.codegen.cost.target import Target
from topsc.codegen.kernel.kernels import assemble
from topsc.codegen.kernel.sheet import Names, identifier
from topsc.codegen.kernel.stages import Function, write_body
from topsc.codegen.lower.instructions import select_instructions
from topsc.codegen.lower.layouts import place
from topsc.codegen.lower.lowering import Lowering, MustStore
from topsc.codegen.lower.materialize import FEW_PARTS, heavy_nodes
from topsc.codegen.lower.memory import Memory, whole
from topsc.codegen.lower.pieces import Cutter, Piece, copying, reducing, scattering
from topsc.codegen.lower.refinement import refine
from topsc.codegen.lower.strategies import broadcast_back, choose_forms
from topsc.codegen.plan import Buffer, Launch, Plan
from topsc.codegen.schedule.alignment import align
from topsc.codegen.schedule.blocks import Tiler
from topsc.codegen.schedule.bodies import Access, Body
from topsc.codegen.schedule.filling import Filling, separate
from topsc.codegen.schedule.fusion import Fuser, Program
from topsc.codegen.schedule.partials import Storeroom, finishing, lay_out
from topsc.codegen.schedule.remarks import Narrator, with_inherited_names
from topsc.codegen.schedule.tiling import Group, Tiling
from topsc.codegen.schedule.traffic import Traffic
from topsc.dsl.ir.algebra import zeros
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Concat, Graph, Input, Node, Origin, Reduce, Scatter
from topsc.dsl.ir.rounding import with_rounding
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, Size, product


def plan(
    graph: Graph, facts: Facts, target: Target, out: frozenset[str] = frozenset(), deterministic: bool = False
) -> Plan:
    """The plan holds for every call that keeps `facts.guards`. The caller gives the outputs named in `out`."""
    placed = place(graph, facts, out)
    results: dict[Buffer, int] = {}
    for number, result in enumerate(placed.results):
        if isinstance(result, Buffer):
            results.setdefault(result, number)
    if not results:
        return placed
    graph = replace(graph, outputs=tuple(graph.outputs[number] for number in results.values()))
    graph = select_instructions(choose_forms(with_rounding(graph), facts, target, deterministic))
    stored = heavy_nodes(graph)
    while True:
        try:
            planner = _Planner(graph, placed.inputs, list(results), stored, facts, target)
            launches = planner.launches()
            return replace(placed, scratch=tuple(planner.scratch), launches=tuple(launches))
        except MustStore as demand:
            assert demand.node not in stored, "a stored concat is cut along its own loop"
            stored.add(demand.node)


class _Planner:
    def __init__(
        self,
        graph: Graph,
        inputs: tuple[Buffer, ...],
        results: list[Buffer],
        stored: set[Node],
        facts: Facts,
        target: Target,
    ) -> None:
        self.graph, self.facts, self.target = graph, facts, target
        self.memory = memory = Memory(facts)
        self.scratch: list[Buffer] = []
        self.names = Names()
        self.origins = with_inherited_names(graph)
        self.lowering = Lowering(facts, stored, self.origins, memory.strides)
        nodes = graph.nodes()
        parts = sum(len(node.parts) for node in nodes if isinstance(node, Concat) and len(node.parts) > FEW_PARTS)
        self.cutter = Cutter(self.lowering, memory, target.pieces + 2 * parts)
        self.available: set[Node] = set(graph.inputs)
        self.reused = broadcast_back(nodes) | stored
        for node, buffer in zip(graph.inputs, inputs, strict=True):
            memory.views[node] = whole(buffer)
            self.names.take(buffer.name)
        self.results: set[Node] = set()
        self.pending = self._pieces(nodes, results, stored)
        spans = (sum(((n - 1) * s for n, s in zip(b.shape, b.strides, strict=True)), ONE) for b in (*inputs, *results))
        reach = dict.fromkeys([*map(product, dict.fromkeys(node.shape for node in nodes)), *spans])
        self.wide = not all(facts.at_most(count, target.offset_limit) for count in reach)
        self.narrator = Narrator(self.origins, memory)

    def _pieces(self, nodes: list[Node], results: list[Buffer], stored: set[Node]) -> list[Piece]:
        """The pieces of the results, and of the values that those load, in an order of dependence."""
        last: list[Piece] = []
        needed: set[Node] = set()
        for output, buffer in zip(self.graph.outputs, results, strict=True):
            node = output.node
            self.names.take(buffer.name)
            summed_in_place = isinstance(node, Scatter) and node.dtype.wide is node.dtype and node not in self.results
            tensor = node if summed_in_place else Input(f"result:{buffer.name}", node.shape, node.dtype)
            self.results.add(tensor)
            self.memory.views[tensor] = whole(buffer)
            span = self.origins[node].span if node in self.origins else None
            self.origins[tensor] = Origin(buffer.name, span)
            if summed_in_place:
                needed.add(node)
            else:
                last += self.cutter.settle([copying(tensor, node)])
        needed.update(source for piece in last for source in piece.sources)
        earlier: list[list[Piece]] = []
        for node in reversed(nodes):
            if node in needed and not isinstance(node, Input):
                if isinstance(node, Scatter):
                    made = [copying(node, zeros(node.shape, node.dtype)), scattering(node)]
                else:
                    made = [reducing(node) if isinstance(node, Reduce) else copying(node, node)]
                earlier.append(self.cutter.settle(made))
                needed.update(source for piece in earlier[-1] for source in piece.sources)
        return [piece for pieces in reversed(earlier) for piece in pieces] + last

    def launches(self) -> list[Launch]:
        launches: list[Launch] = []
        self.pending = refine(self.pending, self.cutter, self.available)
        while self.pending:
            # An atomic add comes a launch after the zeros that it adds to.
            unfilled = {piece.target for piece in self.pending if piece.op == "store"}
            blocked = {piece for piece in self.pending if piece.op == "add" and piece.target in unfilled}
            read = {source for piece in self.pending for source in piece.sources}
            fuser = Fuser(self.cutter, self.target, self.available, read)
            waiting = blocked.union(fuser.fuse([p for p in self.pending if p not in blocked], self.reused))
            assert len(waiting) < len(self.pending), "the first piece that is left depends on nothing else that is"
            later = {source for piece in waiting for source in piece.sources}
            written = self._written(fuser.programs, later)
            room = Storeroom()
            if written or fuser.partials:  # else all that was ready is parts of values that nothing reads
                launch, room = self._launch(fuser, written, len(launches))
                launches.append(launch)
            self._advance(waiting, room)
        return launches

    def _advance(self, waiting: set[Piece], room: Storeroom) -> None:
        """Drops the pieces that are done, and puts each split reduction's finishing pieces in its place."""
        split = {partials.piece: finishing(partials, tensor) for partials, tensor in room.tensors.items()}
        before, self.pending = self.pending, []
        for piece in before:
            if piece in split:
                self.pending += self.cutter.settle(split[piece])
                for each in split[piece]:
                    self.origins.setdefault(each.target, self.origins.get(piece.target, Origin(None, None)))
                    self.reused |= {each.target} if piece.target in self.reused else set()
            elif piece in waiting:
                self.pending.append(piece)
        left = {piece.target for piece in self.pending}
        self.available.update(room.tensors.values(), (piece.target for piece in before if piece.target not in left))
        if split:
            self.pending = refine(self.pending, self.cutter, self.available)

    def _written(self, programs: list[Program], later: set[Node]) -> set[Node]:
        """The values that this launch stores, each with memory: results, and what later launches read."""
        written = set()
        for piece in (member.piece for program in programs for member in program.members if not member.partials):
            target = piece.target
            if target in later or target in self.memory.views:
                written.add(target)
                if target not in self.memory.views:
                    self.scratch.append(self.memory.allocate(target, self.names.take(self.narrator.name(target))))
        return written

    def _launch(self, fuser: Fuser, written: set[Node], number: int) -> tuple[Launch, Storeroom]:
        facts, target = self.facts, self.target
        groups: dict[Body, Group] = {}
        for program in fuser.programs:
            program.prune(written)
            if program.members:
                body, filling = separate(program, self.memory, written, self.lowering.origins)
                groups.setdefault(body, Group(body, [])).fillings.append(filling)
        tilers = [Tiler(group, facts, target) for group in groups.values()]
        warps = target.warps or max(tiler.wanted_warps() for tiler in tilers)
        tilings = [tiler.tile(warps, len(tiler.group.fillings)) for tiler in tilers]
        room = lay_out(fuser.partials, tilings, self.memory, self.names.take("partials") if fuser.partials else "")
        self.scratch += room.buffers.values()
        notes = self.narrator.reasons(fuser.programs, self.available, number)
        functions = [self._function(tiling, room, notes) for tiling in tilings]
        finishes = all(group.body.finishing for group in groups.values())
        suffix = "" if not number else "_finish" if finishes and number == 1 else f"_{number + 1}"
        name = identifier(self.graph.name) + suffix
        docs = [self.narrator.doc(group) for group in groups.values()]
        kernel = assemble(name, self.graph.title or self.graph.name, functions, docs, self.wide, target.branches)
        # Left to itself, the compiler would fuse a product into one of its readers, and round it for another.
        options = {"num_warps": max(1, warps * 32 // target.warp_size), "enable_fp_fusion": False}
        programs = [(each.program, tiling.programs(each)) for tiling in tilings for each in tiling.group.fillings]
        fetched = {source for program, _ in programs for m in program.members for source in m.piece.sources}
        launch = Launch(
            name,
            kernel.source,
            kernel.parameters,
            kernel.programs,
            options,
            any(function.checks_indices for function in functions),
            Traffic(programs, self.memory, fetched & self.available, written, room.elements, kernel.tables),
            kernel.lines,
            tuple(self.narrator.piece(tiling) for tiling in tilings),
            tuple(dict.fromkeys(notes)),
        )
        return launch, room

    def _function(self, tiling: Tiling, room: Storeroom, notes: list[str]) -> Function:
        group, shelves = tiling.group, room.shelves[tiling]

        def buffer(filling: Filling, slot: int) -> Buffer:
            tensor = filling.tensors[slot]
            return room.buffers[tensor] if isinstance(tensor, DType) else self.memory.views[tensor].base

        first = group.fillings[0]
        buffers = [[buffer(filling, slot) for filling in group.fillings] for slot in range(len(first.tensors))]
        late: dict[Access, list[Size]] = {}
        for number, shelf in shelves.items():
            write = group.body.tasks[number].write
            assert write
            late.setdefault(write, []).extend((shelf.start, shelf.pitch, shelf.width))
        alignment = align(tiling, buffers, late, self.facts)
        notes += alignment.notes
        origins = [self.origins.get(target) for target in first.targets]
        return write_body(tiling, buffers, alignment, shelves, origins, self.wide)
