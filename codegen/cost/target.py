"""The limits of the chip that a plan is made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Tests shrink these to force looped and split schedules on tiny inputs."""

    processors: int = 132
    warp_size: int = 32
    tile: int = 1024  # elements that a program of four warps takes at a time
    row: int = 8192  # the longest row that stays in registers
    pieces: int = 64  # how many pieces one value may be cut into, beyond the parts of its concats
    branches: int = 16  # the most pieces of one body that a kernel lists; more go in a table
    offset_limit: int = 2**31 - 2**26  # for 32-bit arithmetic, with room for a last tile or step to overshoot
    warps: int | None = None  # a tuned count for every launch, in place of the rule's


TARGETS = {
    "sm_80": Target(processors=108),
    "sm_90": Target(processors=132),
    "sm_100": Target(processors=148),
    "gfx942": Target(processors=304, warp_size=64),
}
