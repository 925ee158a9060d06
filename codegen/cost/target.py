"""The limits of the chip that a plan is made for."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Target:
    """Tests shrink these to force looped and split schedules on tiny inputs."""

    processors: int = 132
    warp_size: int = 32
    tile: int = 1024  # elements that a program of four warps takes at a time
    row: int = 8192  # the longest row that any body keeps in registers; a light one keeps four times that
    pieces: int = 64  # how many pieces one value may be cut into, beyond the parts of its concats
    branches: int = 16  # the most pieces of one body that a kernel lists; more go in a table
    offset_limit: int = 2**31 - 2**26  # for 32-bit arithmetic, with room for a last tile or step to overshoot
    warps: int | None = None  # a tuned count for every launch, in place of the rule's
    choice: int = 0  # which tiling a body gets, in the cost model's order: tuning and tests try those after the first
    full_warps: int = 32  # a program of so many is usually alone on its processor
    cache: int = 50 << 20  # bytes of the last cache before DRAM
    buffers: int = 0  # bytes of a processor's shared memory that pipelined loops may fill by asynchronous copies
    program_buffers: int = 1 << 30  # how many of those one program may take
    workspaces: int = 0  # so many split reductions of a step get a buffer each; more share one

    def portable(self) -> "Target":
        """For kernels that must launch on any chip: some have 64 KiB of shared memory, and some 64 threads a warp."""
        return replace(self, program_buffers=48 << 10, full_warps=16)


TARGETS = {
    "sm_80": Target(processors=108, cache=40 << 20, buffers=96 << 10),
    "sm_90": Target(processors=132, buffers=160 << 10),
    "sm_100": Target(processors=148, cache=126 << 20, buffers=160 << 10),
    "gfx942": Target(processors=304, warp_size=64, cache=256 << 20),
}
