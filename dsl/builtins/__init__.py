"""The builtins that are written in Python. The others are in `prelude.tops`."""

from topsc.dsl.builtins import (  # noqa: F401  (importing them fills the table)
    clamp,
    elementwise,
    indexed,
    joins,
    lists,
    moves,
    orders,
    ragged,
    rearrange,
    reductions,
)
from topsc.dsl.builtins.table import BUILTINS, Builtin

__all__ = ["BUILTINS", "Builtin"]
