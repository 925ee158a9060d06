"""Packs pieces into the loop nests of one launch: those that share data or a reduction become one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from topsc.codegen.cost.model import COLUMNS, has_too_many_segments, holds_totals, suits_one_program
from topsc.codegen.cost.target import Target
from topsc.codegen.lower.indices import Place, Var
from topsc.codegen.lower.lowering import held_as
from topsc.codegen.lower.materialize import MOST_STEPS
from topsc.codegen.lower.memory import Footprint
from topsc.codegen.lower.pieces import Cutter, Piece, Segment, major, volume
from topsc.codegen.lower.scalars import Load, Scalar, ordered
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node, Put, Scan, Scatter
from topsc.dsl.symbolic.sizes import ONE, Size, total

MOST_MEMBERS = 32
SHORT_LOOP = 16  # a broadcast axis up to this long is a loop of stores

Pairing = dict[Var, Var]
"""From a newcomer's variables to a nest's."""


Workspace = tuple[str, DType]


@dataclass(eq=False)
class Partials:
    """A reduction that programs each do a part of. `order` lists its kept axes as the partial results hold them.

    Those of one dtype and one `workspace`, which is a name, lie in one buffer.
    """

    piece: Piece
    order: tuple[int, ...]
    workspace: str = ""

    @property
    def home(self) -> Workspace:
        return self.workspace, held_as(self.piece.target)


@dataclass(frozen=True, eq=False)
class Member:
    """A piece in a nest. With `partials` it is a column reduction: one segment of a larger one, done in splits.

    One that `folds` reduces each short run of a row, across a tile, wherever its value is used.
    """

    piece: Piece
    partials: Partials | None = None
    folds: bool = False


@dataclass(eq=False)
class LoopNest:
    """The work for one point of `outer`; each member sweeps its other variables. Members use only earlier ones.

    `spread` lets several programs each repeat the (small) reductions and take a share of the stores.
    """

    outer: tuple[Var, ...]
    members: list[Member] = field(default_factory=list)
    spread: bool = False
    scalars: set[Scalar] = field(default_factory=set)

    @property
    def is_full(self) -> bool:
        return len(self.scalars) > 2 * MOST_STEPS

    @property
    def folded(self) -> set[Var]:
        """The variable that members fold along, if any."""
        return {member.piece.segments[0].axes[0] for member in self.members if member.folds}

    def row(self, piece: Piece, segment: Segment) -> tuple[Var, ...]:
        return tuple(var for var in piece.axes + segment.axes if var not in self.outer)

    def prune(self, written: Container[Node]) -> None:
        """Drops the members whose values are neither stored nor used by another."""
        used: set[tuple[Node, Place]] = set()
        for member in self.members[::-1]:
            piece = member.piece
            if member.partials or piece.target in written or (piece.target, piece.place) in used:
                used.update((load.tensor, load.place) for each in piece.segments for load in piece.loads(each))
            else:
                self.members.remove(member)

    @property
    def row_reductions(self) -> list[Piece]:
        return [member.piece for member in self.members if member.piece.reduces and not member.partials]


@dataclass(frozen=True)
class Host:
    nest: LoopNest
    pairing: Pairing


class Fuser:
    """Takes the pieces that are left, in order of dependence, and keeps those that this launch can do."""

    def __init__(
        self,
        cutter: Cutter,
        target: Target,
        available: Container[Node],
        read: Container[Node],
        updated: Mapping[Node, Node],
    ) -> None:
        self.cutter, self.memory, self.facts = cutter, cutter.memory, cutter.memory.facts
        self.target = target
        self.available = available  # in memory before this launch
        self.read = read  # values that some piece loads, as against results
        self.updated = updated  # the input whose memory a result has
        self.nests: list[LoopNest] = []
        self.partials: list[Partials] = []
        self._residents: dict[Hashable, tuple[LoopNest, tuple[Var, ...]]] = {}
        self._readers: dict[Hashable, tuple[LoopNest, tuple[Var, ...]]] = {}
        self._other_readers: dict[Hashable, tuple[LoopNest, tuple[Var, ...]]] = {}  # that the first could not take
        self._demand: Counter[Hashable] = Counter()
        self._pieces: list[Piece] = []
        self._reused: Container[Node] = ()

    def fuse(self, pieces: list[Piece], reused: Container[Node]) -> list[Piece]:
        """Returns the pieces that must wait. `reused` has the reductions that are broadcast back."""
        self._pieces, self._reused = pieces, reused
        for piece in pieces:
            self._demand.update({self._region(load).key for s in piece.segments for load in self._needs(piece, s)})
        first = [piece for piece in pieces if piece.target in reused]
        # A reduction that will be split joins the nest that stores from the same data, so it comes after the stores.
        rest = [piece for piece in pieces if piece.target not in reused]
        last = [piece for piece in rest if piece.reduces and not self._is_local(piece)]
        middle = [piece for piece in rest if piece not in set(last)] if last else rest
        middle.sort(key=lambda piece: piece.target not in self.read)
        waiting = {piece for piece in first + middle + last if not self._place(piece)}
        return [piece for piece in pieces if piece in waiting]

    def _region(self, load: Load) -> Footprint:
        return self.memory.region(load.tensor, load.place)

    def _needs(self, piece: Piece, segment: Segment) -> list[Load]:
        return [load for load in piece.loads(segment) if load.tensor not in self.available]

    def _shared(self, piece: Piece, segment: Segment) -> list[Footprint]:
        """What another piece may have in common with this one: data loads, and the interleaving that it stores into."""
        loads = [load for load in major(segment.value.loads) if load.vars and load.tensor in self.available]
        regions = [self.memory.region(load.tensor, load.place, loose=True) for load in loads]
        if piece.op == "store" and piece.axes:
            regions.append(self.memory.region(self.updated.get(piece.target, piece.target), piece.place, loose=True))
        return regions

    def _lane(self, piece: Piece, segment: Segment) -> Var | None:
        addresses = (self.memory.address(load.tensor, load.place) for load in major(segment.value.loads))
        return next(filter(None, (self.memory.lane(address, piece.axes + segment.axes) for address in addresses)), None)

    def _suits_one_program(self, outer: Iterable[Var], row: Size, lane: Var | None) -> bool:
        outer = tuple(outer)
        neighbours = lane.extent if lane is not None and lane in outer else ONE
        return suits_one_program(volume(outer), row, neighbours, self.facts, self.target)

    def _is_local(self, piece: Piece) -> bool:
        """Whether a reduction can be done with no partial results."""
        if piece.op == "top" or has_too_many_segments(len(piece.segments), self.target):
            return piece.op == "top"
        row = total(volume(segment.axes) for segment in piece.segments)
        local = piece.finishing or (self.facts.general and bool(piece.axes))  # a total would get one program
        return local or self._suits_one_program(piece.axes, row, self._lane(piece, piece.segments[0]))

    def _required(self, piece: Piece, segment: Segment) -> list[Host] | None:
        """The nests that hold the values which a segment needs from this launch, if all are at hand."""
        hosts = []
        for load in self._needs(piece, segment):
            region = self._region(load)
            if region.key not in self._residents or self._demand[region.key] > MOST_MEMBERS:
                return None
            if self._residents[region.key][0].is_full:
                return None
            nest, variables = self._residents[region.key]
            hosts.append(Host(nest, dict(zip(region.vars, variables, strict=True))))
        return hosts

    def _offered(self, piece: Piece, segment: Segment) -> list[Host]:
        """The nests that already visit a segment's data, one point of it for each of their own."""
        hosts = []
        for region in self._shared(piece, segment):
            readers = (table[region.key] for table in (self._readers, self._other_readers) if region.key in table)
            for nest, variables in readers:
                if set(nest.outer) <= set(variables):
                    hosts.append(Host(nest, dict(zip(region.vars, variables, strict=True))))
        return hosts

    def _place(self, piece: Piece) -> bool:
        if isinstance(piece.target, Scan) or (piece.target in self.cutter.uncut and not piece.reduces):
            return self._place_stored(piece)
        required = [self._required(piece, segment) for segment in piece.segments]
        needs = [hosts or [] for hosts in required]
        if any(hosts is None for hosts in required) or not _meet_their_folds(piece, needs):
            return False
        if not piece.reduces:
            return self._place_store(piece, needs[0])
        kept = set(piece.axes)
        hosts = [host for hosts in needs for host in hosts]
        if self._is_local(piece) and all(_anchor(host) == kept for host in hosts):
            offers = [host for segment in piece.segments for host in self._offered(piece, segment)]
            fitting = [host for host in offers if _anchor(host) == kept]
            across = piece.op != "top" and any(self._takes_column(host, piece, piece.segments[0]) for host in offers)
            if (hosts or fitting or not across) and _can_unite(hosts):
                self._add(piece, None, hosts, fitting, piece.axes)
                return True
        return piece.op != "top" and (self._place_fold(piece, hosts) or self._place_columns(piece, needs))

    def _place_fold(self, piece: Piece, hosts: list[Host]) -> bool:
        """A short reduction inside the rows of a nest that it needs, as of each block of a normalised row."""
        segment, *others = piece.segments
        if others or len(segment.axes) != 1 or piece.op in ("var", "sumexp") or piece.target not in self._reused:
            return False
        if not hosts or self.facts.general or any(host.nest is not hosts[0].nest for host in hosts):
            return False
        nest, (var,) = hosts[0].nest, segment.axes
        if nest.spread or piece.scans or not (_can_unite(hosts) and _anchor(hosts[0]) < set(piece.axes)):
            return False
        paired = {own for host in hosts for own in host.pairing.values()}
        if any(own.extent != var.extent or own in paired for own in nest.folded):
            return False
        if not (self.facts.at_most(var.extent, self.target.row // 32) and self._takes_row(hosts[0], piece, segment)):
            return False
        same = [Host(nest, {**hosts[0].pairing, var: own}) for own in nest.folded]
        self._add(
            piece,
            None,
            [*same, *hosts],
            [host for host in self._offered(piece, segment) if host.nest is nest],
            (),
            True,
        )
        return True

    def _place_stored(self, piece: Piece) -> bool:
        """A stored scan has a nest to itself. A stored ranking joins the nest that holds it, however full."""
        regions = [self._region(load) for load in self._needs(piece, piece.segments[0])]
        if isinstance(piece.target, Scan):
            self.nests += [] if regions else [LoopNest(piece.axes, [Member(piece)])]
            return not regions
        if any(region.key not in self._residents for region in regions):
            return False
        found = ((region, *self._residents[region.key]) for region in regions)
        hosts = [Host(nest, dict(zip(region.vars, variables, strict=True))) for region, nest, variables in found]
        self._add(piece, None, hosts, [], piece.axes)
        return True

    def _place_store(self, piece: Piece, needs: list[Host]) -> bool:
        segment = piece.segments[0]
        if needs:
            if not _can_unite(needs):
                return False
            spread = not self._takes_row(needs[0], piece, segment)
            if spread and not all(self._can_spread(host.nest) for host in needs):
                return False
            self._add(piece, None, needs, self._offered(piece, segment), ()).spread |= spread
            return True
        # Looping over a short broadcast axis loads each element once.
        varying = segment.value.vars
        lane = self.memory.lane(self.memory.address(piece.target, piece.place), piece.axes)
        loops = {
            var
            for var in piece.axes
            if varying and var not in varying and var is not lane and self.facts.at_most(var.extent, SHORT_LOOP)
        }
        offers = [
            host
            for host in self._offered(piece, segment)
            if all(var in host.pairing or var in loops for var in piece.axes)
        ]
        self._add(piece, None, [], offers, tuple(var for var in piece.axes if var not in loops))
        return True

    def _place_columns(self, piece: Piece, needs: list[list[Host]]) -> bool:
        for segment, hosts in zip(piece.segments, needs, strict=True):
            if not _can_unite(hosts) or not all(self._takes_column(host, piece, segment) for host in hosts):
                return False
        lane = self._lane(piece, piece.segments[0])
        partials = Partials(piece, tuple(sorted(range(len(piece.axes)), key=lambda at: piece.axes[at] is lane)))
        self.partials.append(partials)
        for segment in piece.segments:
            part = replace(piece, segments=(segment,))
            offers = [host for host in self._offered(part, segment) if self._takes_column(host, part, segment)]
            # Placing an earlier segment may have united the nests, so ask again.
            self._add(part, partials, self._required(part, segment) or [], offers, piece.axes + segment.axes)
        return True

    def _takes_row(self, host: Host, piece: Piece, segment: Segment) -> bool:
        anchor = _anchor(host)
        row = volume(var for var in piece.axes + segment.axes if var not in anchor)
        return self.facts.general or self._suits_one_program(anchor, row, self._lane(piece, segment))

    def _takes_column(self, host: Host, piece: Piece, segment: Segment) -> bool:
        """A program can keep a total for each kept element of its row in registers, or reduce most of its row away."""
        anchor = _anchor(host)
        if host.nest.spread or not self._takes_row(host, piece, segment):
            return False
        kept = [var for var in piece.axes if var not in anchor]
        gone = [var for var in segment.axes if var not in anchor]
        if not kept or self.facts.at_most(volume(kept + gone), self.target.row):
            return True
        if gone:
            return self.facts.at_most(COLUMNS, volume(gone))
        totals = [piece, *(member.piece for member in host.nest.members if member.partials)]
        itemsize = sum(held_as(each.target).itemsize for each in totals)
        own = {load.tensor for load in major(segment.value.loads)}
        every = (major(each.value.loads) for other in self._pieces for each in other.segments)
        beside = (loads for loads in every if any(load.tensor in own for load in loads))
        data = max((sum(load.dtype.itemsize for load in loads) for loads in beside), default=0)
        return len(kept) == 1 and holds_totals(volume(kept), itemsize, data, self.facts, self.target)

    def _can_spread(self, nest: LoopNest) -> bool:
        if any(member.partials or member.folds for member in nest.members):
            return False
        return all(
            piece.finishing or self.facts.at_most(total(volume(s.axes) for s in piece.segments), self.target.tile)
            for piece in nest.row_reductions
        )

    def _add(
        self,
        piece: Piece,
        partials: Partials | None,
        needs: list[Host],
        offers: list[Host],
        outer: tuple[Var, ...],
        folds: bool = False,
    ) -> LoopNest:
        """Puts a piece in the union of the nests that it needs and of those on offer that suit, or in a new one."""
        hosts = list(needs)
        for offer in offers:
            if _can_unite([*hosts, offer]):
                hosts.append(offer)
        if hosts:
            nest = hosts[0].nest
            anchor = {var: own for var, own in hosts[0].pairing.items() if own in nest.outer}
            for other in {host.nest: host for host in hosts if host.nest is not nest}.values():
                self._absorb(nest, other.nest, {other.pairing[var]: own for var, own in anchor.items()})
            pairing = dict(anchor)
            for host in hosts:
                if host.nest is nest:
                    pairing |= {
                        v: own for v, own in host.pairing.items() if v not in pairing and own not in pairing.values()
                    }
            piece = self._adopted(nest, piece, pairing)
        else:
            nest = LoopNest(outer)
            self.nests.append(nest)
            if len(piece.segments) > 1:
                piece = self._adopted(nest, piece, {var: var for var in outer})
        self._enter(nest, Member(piece, partials, folds))
        return nest

    def _absorb(self, nest: LoopNest, other: LoopNest, pairing: Pairing) -> None:
        self.nests.remove(other)
        nest.spread |= other.spread
        for table in (self._residents, self._readers, self._other_readers):
            for key in [key for key, (owner, _) in table.items() if owner is other]:
                del table[key]
        for member in other.members:
            self._enter(nest, Member(self._adopted(nest, member.piece, pairing), member.partials))

    def _adopted(self, nest: LoopNest, piece: Piece, pairing: Pairing) -> Piece:
        """The piece in the nest's variables. Row variables of equal extent are shared, and with them their loads."""
        pool = [var for m in nest.members for s in m.piece.segments for var in nest.row(m.piece, s)]
        pool = list(dict.fromkeys(pool))
        segments: list[Segment] = []
        for segment in piece.segments:
            mine = piece.axes + segment.axes
            names = {var: pairing[var] for var in mine if var in pairing}
            for var in reversed(mine):
                if var not in names:
                    taken = {*names.values(), *nest.outer}
                    free = (own for own in reversed(pool) if own.extent == var.extent and own not in taken)
                    own = var if var in pool and var not in taken else next(free, var)
                    while own in taken:
                        own = Var(own.name + "'", var.extent)
                    names[var] = own
                    pool += [own] * (own not in pool)
            renamed = self.cutter.renamed(replace(piece, segments=(segment,)), names)
            segments += renamed.segments
        return replace(renamed, segments=tuple(segments))

    def _enter(self, nest: LoopNest, member: Member) -> None:
        piece = member.piece
        if twin := next((other for other in nest.members if _share_a_total(other, member)), None):
            nest.members.remove(twin)
            member = Member(replace(piece, segments=twin.piece.segments + piece.segments), member.partials)
        nest.members.append(member)
        nest.scalars.update(ordered((segment.value for segment in piece.segments), nest.scalars.__contains__))
        for segment in piece.segments:
            for region in self._shared(piece, segment):
                known = self._readers.get(region.key)
                if known is None or len(known[0].members) >= MOST_MEMBERS:
                    self._readers[region.key] = nest, region.vars
                elif known[0] is not nest and piece.reduces:
                    self._other_readers[region.key] = nest, region.vars
        if is_resident(nest, member) and piece.target in self.read:
            region = self.memory.region(piece.target, piece.place)
            self._residents[region.key] = nest, region.vars


def is_resident(nest: LoopNest, member: Member) -> bool:
    """Whether a member gives one finished value for each program, which later members can take from registers."""
    piece = member.piece
    is_written_over = piece.scatter is not None or isinstance(piece.target, Scatter | Put)
    is_finished = not member.partials and not is_written_over
    is_single = member.folds or set(piece.axes) == set(nest.outer)
    return is_finished and is_single and bool(piece.reduces or piece.segments[0].value.loads)


def _share_a_total(a: Member, b: Member) -> bool:
    """Whether two segments of one column run over the same loops, so that one running total serves both."""
    segments = a.piece.segments + b.piece.segments
    alike = a.partials is not None and a.partials is b.partials and a.piece.axes == b.piece.axes
    return alike and len(segments) <= MOST_MEMBERS // 4 and len({frozenset(s.axes) for s in segments}) == 1


def _anchor(host: Host) -> set[Var]:
    """The newcomer's variables that become the nest's outer ones."""
    return {var for var, own in host.pairing.items() if own in host.nest.outer}


def _meet_their_folds(piece: Piece, needs: list[list[Host]]) -> bool:
    """Whether a piece can take the very row variables of each fold that it reads."""
    hosts = [host for each in needs for host in each]
    if not any(host.nest.folded for host in hosts):
        return True
    pairs = {pair for host in hosts for pair in host.pairing.items()}
    return len(piece.segments) == 1 and len(pairs) == len(dict(pairs)) == len({own for _, own in pairs})


def _can_unite(hosts: list[Host]) -> bool:
    """Nests unite if the newcomer meets them all at the same variables, and each in only one way."""
    met: dict[LoopNest, Pairing] = {}
    for host in hosts:
        pairing = {var: host.pairing[var] for var in _anchor(host)}
        if len(pairing) != len(host.nest.outer) or met.setdefault(host.nest, pairing) != pairing:
            return False
    if any(pairing.keys() != met[hosts[0].nest].keys() for pairing in met.values()):
        return False
    if any(nest.folded for nest in list(met)[1:]):  # its row variables would be renamed
        return False
    members = [member for nest in met for member in nest.members]
    clash = any(nest.spread for nest in met) and any(member.partials for member in members)
    return len(members) < MOST_MEMBERS and not clash
