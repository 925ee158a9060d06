"""The questions about the chip that more than one stage asks, so that they all get one answer."""

from __future__ import annotations

from topsc.codegen.cost.target import Target
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import Size, minimum

COLUMNS = 64  # how many neighbouring columns a program takes when it reduces down them


def suits_one_program(rows: Size, length: Size, neighbours: Size, facts: Facts, target: Target) -> bool:
    """Whether a program can take whole rows: they are short, or there are enough of them to fill the chip.

    `neighbours` counts the rows that lie side by side in memory, which is 1 where each row is contiguous.
    """
    taken = minimum(neighbours, COLUMNS)
    return facts.at_most(length * taken, 4 * target.row) or facts.at_most(taken * target.processors, rows)


def has_too_many_segments(count: int, target: Target) -> bool:
    """Whether a row in so many parts is split among programs, since one body would grow too long."""
    return count > target.branches
