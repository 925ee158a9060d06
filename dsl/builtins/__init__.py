"""The builtins that are written in Python. The others are in `prelude.tops`."""

from topsc.dsl.builtins import clamp, elementwise, joins, lists, moves, rearrange, reductions
from topsc.dsl.builtins.table import BUILTINS, Builtin

__all__ = ["BUILTINS", "Builtin", "clamp", "elementwise", "joins", "lists", "moves", "rearrange", "reductions"]
