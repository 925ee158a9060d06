"""From a graph to a schedule: cut every value into pieces, then fill one step after another with what is ready."""

from __future__ import annotations

from dataclasses import replace

from topsc.codegen.cost.target import Target
from topsc.codegen.lower.buffers import Buffer, Placement
from topsc.codegen.lower.lowering import Lowering, MustStore
from topsc.codegen.lower.materialize import FEW_PARTS, materialized
from topsc.codegen.lower.memory import Memory, whole
from topsc.codegen.lower.orders import proof_of
from topsc.codegen.lower.pieces import Cutter, Piece, changing, copying, reducing, scattering
from topsc.codegen.lower.refinement import refine
from topsc.codegen.lower.strategies import broadcast_back
from topsc.codegen.schedule import updates
from topsc.codegen.schedule.alignment import align
from topsc.codegen.schedule.bodies import Body
from topsc.codegen.schedule.candidates import Tiler
from topsc.codegen.schedule.fusion import Fuser, LoopNest, Partials, Workspace
from topsc.codegen.schedule.ir import Arguments, Group, Schedule, Step
from topsc.codegen.schedule.partials import finishing, lay_out
from topsc.codegen.schedule.remarks import Remarks, with_inherited_names
from topsc.codegen.schedule.separation import separate
from topsc.dsl.ir.algebra import substitute, zeros
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Concat, Graph, Input, Map, Node, Origin, Put, Reduce, Rising, Scan, Scatter
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, product
from topsc.dsl.text.names import unused_name
from topsc.dsl.transforms.changes import changes, holds_indexed, is_indexed

_UNKNOWN = Origin(None, None)


def schedule(graph: Graph, placement: Placement, results: list[Buffer], facts: Facts, target: Target) -> Schedule:
    """`results` has the buffer of each of the graph's outputs."""
    stored, staged, copied = materialized(graph), set[Input](), False
    while True:
        try:
            scheduler = _Scheduler(graph, placement.inputs, results, stored, staged, copied, facts, target)
            steps, title = tuple(scheduler.steps()), graph.title or graph.name
            return Schedule(graph.name, title, target, placement, tuple(scheduler.scratch), steps, scheduler.wide)
        except MustStore as demand:
            assert demand.node not in stored, "a stored value is worked out over its own loops"
            stored.add(demand.node)
        except updates.MustStage as demand:
            is_new = not demand.inputs <= staged
            assert is_new or not copied, "a staged update reads nothing that is updated"
            staged, copied = staged | demand.inputs, copied or not is_new


def _largest_under(ranked: Node) -> Node:
    best = ranked.operands[0]
    return best.x if isinstance(best, Broadcast) else best


class _Scheduler:
    """With `copied`, the last resort, a put that is read is worked out in scratch, and not read from its input."""

    def __init__(
        self,
        graph: Graph,
        inputs: tuple[Buffer, ...],
        results: list[Buffer],
        stored: set[Node],
        staged: set[Input],
        copied: bool,
        facts: Facts,
        target: Target,
    ) -> None:
        self.graph, self.facts, self.target = graph, facts, target
        self.memory = memory = Memory(facts)
        self.scratch: list[Buffer] = []
        self.names: set[str] = set()
        self.origins = with_inherited_names(graph)
        self.lowering = Lowering(facts, stored, self.origins, memory.strides)
        nodes = graph.nodes()
        parts = sum(len(node.parts) for node in nodes if isinstance(node, Concat) and len(node.parts) > FEW_PARTS)
        self.stored, self.staged, self.copied = stored, staged, copied
        self.ranked = {_largest_under(node): node for node in nodes if isinstance(node, Map) and node.op == "ranked"}
        uncut = {node for pair in self.ranked.items() if pair[1] in stored for node in pair}
        has_scans = any(isinstance(node, Scan) for node in nodes)
        self.cutter = Cutter(self.lowering, memory, target.pieces + 2 * parts, uncut, has_scans)
        self.updated: dict[Node, Input] = {}
        self.distinct = updates.distinct_indices(graph)
        self.available: set[Node] = set(graph.inputs)
        self.reused = broadcast_back(nodes) | stored | uncut
        for node, buffer in zip(graph.inputs, inputs, strict=True):
            memory.views[node] = whole(buffer)
            self.names.add(buffer.name)
        self.results: set[Node] = set()
        self.pending = self._pieces(nodes, results)
        spans = (sum(((n - 1) * s for n, s in zip(b.shape, b.strides, strict=True)), ONE) for b in (*inputs, *results))
        reach = dict.fromkeys([*map(product, dict.fromkeys(node.shape for node in nodes)), *spans])
        self.wide = not all(facts.at_most(count, target.offset_limit) for count in reach)
        self.remarks = Remarks(self.origins)

    def _pieces(self, nodes: list[Node], results: list[Buffer]) -> list[Piece]:
        """The pieces of the results, and of the values that those load, in an order of dependence."""
        last: list[Piece] = []
        needed: set[Node] = set()
        changed = {output: tensor for tensor, output in self.graph.updates.items()}
        for output, buffer in zip(self.graph.outputs, results, strict=True):
            node = output.node
            self.names.add(buffer.name)
            is_whole = node.dtype.wide is node.dtype and node not in self.results and output not in changed
            summed_in_place = isinstance(node, Scatter | Put) and is_whole
            tensor = node if summed_in_place else Input(f"result:{buffer.name}", node.shape, node.dtype)
            self.results.add(tensor)
            self.memory.views[tensor] = whole(buffer)
            span = self.origins[node].span if node in self.origins else None
            self.origins[tensor] = Origin(buffer.name, span)
            if summed_in_place:
                needed.add(node)
            elif output in changed:
                last += self._updating(tensor, changed[output], node)
            else:
                last += self._filling(tensor, node) if holds_indexed(node) else [copying(tensor, node)]
        last += [self._checking(node) for node in nodes if isinstance(node, Rising)]
        last = self.cutter.settle(last)
        last = [x for x in last if x.target not in self.updated or not updates.is_idle(x, self.updated[x.target])]
        needed.update(source for piece in last for source in piece.sources)
        earlier: list[list[Piece]] = []
        for node in reversed(nodes):
            if node in needed and not isinstance(node, Input):
                if is_indexed(node):
                    made = self._filling(node, node)
                elif isinstance(node, Scatter):
                    made = [copying(node, zeros(node.shape, node.dtype)), scattering(node)]
                else:
                    made = [reducing(node) if isinstance(node, Reduce) else copying(node, node)]
                earlier.append(self.cutter.settle(made))
                needed.update(source for piece in earlier[-1] for source in piece.sources)
        return [piece for pieces in reversed(earlier) for piece in pieces] + last

    def _filling(self, tensor: Node, node: Node) -> list[Piece]:
        blank = Input("result:", node.shape, node.dtype)
        return [changing(tensor, change) for change in changes(node, blank, self.facts.equal)]

    def _updating(self, tensor: Node, old: Input, node: Node) -> list[Piece]:
        """What reads a cache after an append needs no copy of it. So each put that is read makes a version of it."""
        pieces: list[Piece] = []
        held, name = None, old.name
        for number, put in enumerate([] if self.copied else updates.puts_that_are_read(self.graph, old, node)):
            version = Input(f"result:{name}:version{number}", old.shape, old.dtype)
            self.memory.views[version], self.origins[version] = self.memory.views[tensor], self.origins[tensor]
            pieces += self._changing(version, old, put, held)
            old, held = version, put
        return pieces + self._changing(tensor, old, node, held)

    def _changing(self, tensor: Node, old: Input, node: Node, held: Node | None) -> list[Piece]:
        self.updated[tensor] = old
        found = changes(node, old, self.facts.equal, held)
        for change in found:
            if change.outcome is not None and not self.copied:
                self.lowering.aliases[change.outcome] = substitute([change.view], {old: tensor})[change.view]
        if old in self.staged:
            return list(updates.staged(tensor, found, self.graph.updates))
        return [changing(tensor, change) for change in found]

    def _checking(self, node: Rising) -> Piece:
        """A piece beside the others, whose value nothing reads."""
        name, proof = unused_name("offsets_checked", self.names), proof_of(node)
        tensor = Input(f"result:{name}", proof.shape, DType.bool)
        self.origins[tensor] = Origin(name, self.origins[node].span if node in self.origins else None)
        self.scratch.append(self.memory.allocate(tensor, name))
        return copying(tensor, proof)

    def steps(self) -> list[Step]:
        """One loop, since the tiling of a split reduction sizes the step that finishes it."""
        steps: list[Step] = []
        self.pending = refine(self.pending, self.cutter, self.available)
        while self.pending:
            fuser, waiting = self._fused()
            later = {source for piece in waiting for source in piece.sources}
            written = self._written(fuser.nests, later)
            split: dict[Partials, Input] = {}
            if written or fuser.partials:  # else all that was ready is parts of values that nothing reads
                step, split = self._step(fuser, written, len(steps))
                steps.append(step)
            self._advance(waiting, split)
        return steps

    def _fused(self) -> tuple[Fuser, set[Piece]]:
        """The next launch's nests, and the pieces that must wait. A target's turns each take a launch."""
        turns: dict[Node, int] = {}
        for piece in self.pending:
            turns[piece.target] = min(piece.turn, turns.get(piece.target, piece.turn))
        read = {source for piece in self.pending for source in piece.sources}
        held: set[Node] = set()
        while True:
            blocked = {piece for piece in self.pending if piece.turn > turns[piece.target] or piece.target in held}
            blocked |= {piece for piece in self.pending if self.updated.get(piece.target) in turns}
            fuser = Fuser(self.cutter, self.target, self.available, read, self.updated)
            waiting = blocked.union(fuser.fuse([p for p in self.pending if p not in blocked], self.reused))
            if not (early := updates.unsafe(fuser.nests, waiting, self.updated, self.distinct, self.facts)):
                break
            held |= early
        if len(waiting) == len(self.pending):
            assert self.updated, "the first piece that is left depends on nothing else that is"
            raise updates.MustStage({self.updated[target] for target in held or self.updated})
        return fuser, waiting

    def _advance(self, waiting: set[Piece], tensors: dict[Partials, Input]) -> None:
        """Drops the pieces that are done, and puts each split reduction's finishing pieces in its place."""
        split = {partials.piece: finishing(partials, tensor) for partials, tensor in tensors.items()}
        before, self.pending = self.pending, []
        for piece in before:
            if piece in split:
                self.pending += self.cutter.settle(split[piece])
                for each in split[piece]:
                    self.origins.setdefault(each.target, self.origins.get(piece.target, _UNKNOWN))
                    self.reused |= {each.target} if piece.target in self.reused else set()
            elif piece in waiting:
                self.pending.append(piece)
        left = {piece.target for piece in self.pending}
        self.available.update(tensors.values(), (piece.target for piece in before if piece.target not in left))
        if split:
            self.pending = refine(self.pending, self.cutter, self.available)

    def _written(self, nests: list[LoopNest], later: set[Node]) -> set[Node]:
        """The values that this launch stores, each with memory: results, and what later launches read."""
        written = set()
        for piece in (member.piece for nest in nests for member in nest.members if not member.partials):
            target = piece.target
            if target in later and target in self.ranked:
                raise MustStore(self.ranked[target])
            if target in later or target in self.memory.views:
                written.add(target)
                if target not in self.memory.views:
                    self.scratch.append(
                        self.memory.allocate(target, unused_name(self.remarks.name(target), self.names))
                    )
        return written

    def _step(self, fuser: Fuser, written: set[Node], number: int) -> tuple[Step, dict[Partials, Input]]:
        """The step, and the tensor of partial results that each of its split reductions leaves."""
        views = self.memory.views
        self._name_workspaces(fuser.partials)
        uses: dict[Body, list[Arguments]] = {}
        for nest in fuser.nests:
            nest.prune(written)
            if nest.members:
                self._check_scans(nest)
                body, use = separate(nest, self.memory, written, self.updated, self.lowering.elements)
                uses.setdefault(body, []).append(use)
        # Each listed use is a copy of its body, and Triton gives each copy buffers of its own.
        copies = sum(
            len(own) if len(own) <= self.target.branches else 1 for body, own in uses.items() if body.reductions
        )
        buffers, own_buffers = (n // max(1, copies) for n in (self.target.buffers, self.target.program_buffers))
        target = replace(self.target, buffers=buffers, program_buffers=own_buffers)
        tilers = [Tiler(body, own, self.facts, target) for body, own in uses.items()]
        warps = self.target.warps or max(tiler.wanted_warps() for tiler in tilers)
        groups, split = lay_out(fuser.partials, [tiler.tile(warps) for tiler in tilers])
        partials = dict(split.values())
        views.update(partials.items())
        workspace = {each.home: view.base for each, (_, view) in split.items()}
        self.scratch += workspace.values()
        notes = self.remarks.reasons(fuser.nests, self.available, self.updated, number)
        groups = [self._completed(group, workspace, notes) for group in groups]
        sources = (source for nest in fuser.nests for member in nest.members for source in member.piece.sources)
        step = Step(
            warps,
            tuple(groups),
            {source: views[source] for source in sources if source in self.available},
            {tensor: views[tensor] for tensor in written},
            dict(partials.items()),
            tuple(dict.fromkeys(notes)),
        )
        return step, {each: tensor for each, (tensor, _) in split.items()}

    def _name_workspaces(self, partials: list[Partials]) -> None:
        is_shared = len(partials) > self.target.workspaces
        shared = unused_name("partials", self.names) if is_shared else ""
        for each in partials:
            each.workspace = shared or unused_name(f"{self.remarks.name(each.piece.target)}_partials", self.names)

    def _check_scans(self, nest: LoopNest) -> None:
        """A tile holds only one dim whole, so of scans along several, the smallest is stored."""
        scans = [scan for member in nest.members for scan in member.piece.scans]
        if len({var for scan in scans for var in scan.along.vars} | nest.folded) > 1:
            nodes = {scan.node for scan in scans} - self.stored
            ordered = (node for node in self.graph.nodes() if node in nodes)
            raise MustStore(min(ordered, key=lambda node: self.facts.peek(product(node.shape))))

    def _completed(self, group: Group, workspace: dict[Workspace, Buffer], notes: list[str]) -> Group:
        """The group with its buffers, alignment and names. It adds to the notes."""
        slots = zip(*(use.tensors for use in group.uses), strict=True)
        buffers = tuple(
            tuple(workspace[tensor] if isinstance(tensor, tuple) else self.memory.views[tensor].base for tensor in slot)
            for slot in slots
        )
        tasks = zip(*(use.pieces for use in group.uses), strict=True)
        origins = [[self.origins.get(piece.target, _UNKNOWN) for piece in task] for task in tasks]
        firsts, names = tuple(task[0] for task in origins), tuple(tuple(x.name for x in task) for task in origins)
        group = replace(group, buffers=buffers, origins=firsts, task_names=names, makes=self.remarks.makes(group))
        alignment, reasons = align(group, self.facts)
        notes += reasons
        return replace(group, alignment=alignment)
