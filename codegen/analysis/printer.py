"""Prints a schedule, with the numbers of one call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from topsc.codegen.analysis.census import Census
from topsc.codegen.analysis.traffic import cost_of
from topsc.codegen.lower.buffers import Buffer, View
from topsc.codegen.lower.scalars import ordered
from topsc.codegen.schedule.bodies import Access, Dim, Read, Sweep, Task
from topsc.codegen.schedule.ir import PARTS, Group, Schedule
from topsc.dsl.symbolic.sizes import Size, Values, total

_MOST_SHOWN = 6  # of the things in a list


def schedule_text(schedule: Schedule, values: Values) -> str:
    census, placement = Census(values), schedule.placement
    lines = [f"schedule {schedule.name}" + ", with 64-bit offsets" * schedule.wide]
    for title, tensors in (("inputs", placement.inputs), ("results", placement.results), ("scratch", schedule.scratch)):
        lines += [f"  {title}: {_listed(_tensor(tensor, census) for tensor in tensors)}"] * bool(tensors)
    for number, step in enumerate(schedule.steps, 1):
        cost = cost_of(step, values)
        moved = f"reads {cost.bytes_read:,} bytes of tensors, writes {cost.bytes_written:,}"
        lines.append(f"  step {number}: {_counted(step.warps, 'warp')}, {moved}")
        lines += [f"    {line}" for group in step.groups for line in _GroupText(group, census).lines()]
    return "\n".join(lines) + "\n"


def _listed(items: Iterable[str]) -> str:
    shown = list(dict.fromkeys(items))
    return ", ".join(shown[:_MOST_SHOWN]) + f" and {len(shown) - _MOST_SHOWN} more" * (len(shown) > _MOST_SHOWN)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _tensor(tensor: Buffer | View, census: Census) -> str:
    shape = [census.number(extent) for extent in tensor.shape]
    return (
        f"{tensor.name} {tensor.dtype}{shape}"
        if isinstance(tensor, Buffer)
        else f"a view {shape} of {tensor.base.name}"
    )


class _GroupText:
    def __init__(self, group: Group, census: Census) -> None:
        self.group, self.tiling, self.census = group, group.tiling, census
        self.names = {dim: f"d{number}" for number, dim in enumerate(group.body.dims)}

    def lines(self) -> Iterator[str]:
        group = self.group
        programs = _counted(self.census.number(total(group.programs)), "program")
        yield (
            f"{group.makes}: {_counted(len(group.uses), 'use')} of a body, {programs}"
            + f", pipelined {self.tiling.depth} deep" * (self.tiling.depth > 1)
            + (", reading its row in each stage" if self.tiling.rereads else ", loading late" * self.tiling.lean)
        )
        yield from (f"  {self._dim(dim)}" for dim in group.body.dims)
        for number, task in sorted(enumerate(group.body.tasks), key=lambda pair: pair[1].stage):
            yield f"  stage {task.stage}: {self._task(task, group.origins[number].name)}"

    def _numbers(self, parameter: Size) -> str:
        return _listed(str(self.census.number(size)) for size in self.group.values(parameter))

    def _dim(self, dim: Dim) -> str:
        tiling = self.tiling
        if dim in tiling.one_block:
            dealt = "in one block" if tiling.capacity(dim) == tiling.blocks[dim] else f"in {tiling.chunks} chunks"
        elif dim in tiling.shared or (not dim.outer and self.group.body.spread):
            dealt = f"a loop that {self._numbers(PARTS)} programs share, in blocks"
        else:
            dealt = "across programs, in blocks" if dim.outer else "a loop, in blocks"
        traits = ["masked"] * (dim not in tiling.unmasked) + ["contiguous"] * dim.lane
        return ", ".join([f"{self.names[dim]} = {self._numbers(dim.extent)}: {dealt} of {tiling.blocks[dim]}", *traits])

    def _dims(self, dims: Sweep) -> str:
        return ", ".join(self.names[dim] for dim in dims)

    def _access(self, access: Access) -> str:
        first, *others = dict.fromkeys(buffer.name for buffer in self.group.buffers[access.slot])
        names = "|".join([first, *others]) if len(others) < 3 else f"{first}|...|{others[-1]}"
        dims = tuple(dim for dim in self.names if not access.address.vars.isdisjoint(dim.vars))
        return f"{names}[{self._dims(dims)}]"

    def _task(self, task: Task, name: str | None) -> str:
        text = f"{task.op} over {self._dims(tuple(dim for dim in self.names if dim in task.reduced))}"
        if task.reduces:
            text += (f" as {name}" if name else "") + (f" into {self._access(task.write)}" if task.write else "")
        elif task.write:
            text = f"{'add into' if task.kind == 'add' else 'store'} {self._access(task.write)}"
        reads = [self._access(x) for x in ordered(value for _, value in task.terms) if isinstance(x, Read)]
        return text + f", from {_listed(reads)}" * bool(reads)
