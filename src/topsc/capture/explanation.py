"""What `topsc.explain` reports."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from topsc.api.ops import Op
from topsc.capture.trace import reasons
from topsc.reports.inspection import InspectedLaunch


@dataclass(frozen=True)
class Region:
    """One call of a fused op. It stands for the ATen `ops`, which would read and write `eager_bytes` in all."""

    name: str
    spec: str = field(repr=False)
    op: Op = field(repr=False)
    ops: tuple[str, ...]
    eager_bytes: int
    launches: tuple[InspectedLaunch, ...] = field(repr=False)
    where: str

    @property
    def bytes(self) -> int:
        """What the launches read and write."""
        return sum(launch.bytes_read + launch.bytes_written for launch in self.launches)


@dataclass(frozen=True)
class Left:
    """One call that stays with PyTorch, where it runs the ATen `ops`, which read and write `bytes`."""

    op: str
    reason: str
    ops: tuple[str, ...] = ()
    bytes: int = 0
    where: str = ""

    @property
    def is_heavy(self) -> bool:
        """Whether it is a matrix product, a convolution, a pool or attention."""
        return self.reason in reasons.HEAVY


@dataclass(repr=False)
class _Pass:
    """The regions that ran, in order, and the calls that stayed with PyTorch. Views are free, and in neither list.

    The totals leave out matrix products, convolutions, pools and attention.
    """

    regions: list[Region] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)

    @property
    def _glue(self) -> list[Left]:
        return [call for call in self.left if not call.is_heavy]

    @property
    def launches(self) -> int:
        return sum(len(region.launches) for region in self.regions) + sum(len(call.ops) for call in self._glue)

    @property
    def bytes(self) -> int:
        return sum(region.bytes for region in self.regions) + sum(call.bytes for call in self._glue)

    def _left_lines(self, where: str) -> list[str]:
        left = Counter((call.op, call.reason) for call in self.left)
        title = f"Left to PyTorch{where}:" if left else f"Nothing is left to PyTorch{where}."
        return [title, *(f"  {times} x {op}: {reason}" for (op, reason), times in left.items())]


@dataclass(repr=False)
class BackwardPass(_Pass):
    """A region here has the launches of its gradient, or those of its forward pass if a checkpoint ran that again.

    `saved_bytes` were made before the pass, and freed by it.
    """

    saved_bytes: int = 0


@dataclass(repr=False)
class Explanation(_Pass):
    """All that the call ran, but for any backward passes, which are in `backward`."""

    backward: BackwardPass | None = None

    @property
    def eager_launches(self) -> int:
        """Each ATen op that moves data counts as one."""
        return sum(len(region.ops) for region in self.regions) + sum(len(call.ops) for call in self._glue)

    @property
    def eager_bytes(self) -> int:
        return sum(region.eager_bytes for region in self.regions) + sum(call.bytes for call in self._glue)

    @property
    def share(self) -> float:
        """The fraction of the ops that run inside regions."""
        return sum(len(region.ops) for region in self.regions) / max(self.eager_launches, 1)

    def __str__(self) -> str:
        blocks = []
        calls, first = Counter(r.spec for r in self.regions), {r.spec: r for r in reversed(self.regions)}
        for spec, times in calls.items():
            region = first[spec]
            launches = _count(len(region.launches), "launch", "es")
            place = f", ending at {region.where}" if region.where else ""
            blocks.append(
                f"# Called {_count(times, 'time')}: {_count(len(region.ops), 'op')} in {launches}{place}\n{spec}"
            )
        hubs = {region.spec for region in self.backward.regions} - calls.keys() if self.backward else ()
        blocks += [f"# Only its gradient is worked out.\n{spec}" for spec in sorted(hubs)]
        lines = self._left_lines("")
        lines.append(
            f"{self.share:.0%} of {_count(self.eager_launches, 'op')} fused. Launches: {self.eager_launches} -> "
            f"{self.launches}. Bytes: {self.eager_bytes:,} -> {self.bytes:,}."
        )
        if (backward := self.backward) is not None:
            lines += backward._left_lines(" in backward")
            own, whole = (_count(n, "launch", "es") for n in (backward.launches, self.launches + backward.launches))
            lines.append(f"Backward: {own}, {backward.bytes:,} bytes. Saved for it: {backward.saved_bytes:,} bytes.")
            lines.append(f"The whole step: {whole}, {self.bytes + backward.bytes:,} bytes.")
        # All but the ops is comment, so that the whole report is a valid `.tops` file.
        return "\n".join([*blocks, *(f"# {part}" for line in lines for part in line.splitlines())])

    __repr__ = __str__


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"
