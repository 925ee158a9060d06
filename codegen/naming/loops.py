"""Names a body's loops after the sizes that they run over."""

from __future__ import annotations

from topsc.codegen.lower.indices import Var
from topsc.codegen.naming.words import shared_start
from topsc.codegen.schedule.bodies import Dim
from topsc.codegen.schedule.ir import Arguments, Group


def loop_labels(group: Group) -> dict[Var | Dim, str]:
    """A loop that is over `Hq` in one use and over `Hk` in another is `h`."""
    labels: dict[Var | Dim, str] = {}
    for dim in group.body.dims:
        default = "col" if dim.lane else "row" if dim.outer else "split" if group.body.finishing else "step"
        for var, letter in zip(dim.vars, "ijkmnpqrstuv" * len(dim.vars), strict=False):
            shared = "".join(shared_start({_loop_name(use, var) for use in group.uses}))
            labels[var] = shared or (letter if len(dim.vars) > 1 else default)
        labels[dim] = default if len(dim.vars) > 1 else labels[dim.vars[0]]
    return labels


def _loop_name(use: Arguments, var: Var) -> str:
    """`s` for a loop over `S`, and `hw` for one over `H` and `W` together."""
    names = []
    for loop in use.loops[var]:
        named = [symbol.name for symbol in loop.extent.symbols() if symbol.kind == "named"]
        if len(named) != 1 or len(named[0]) > 3 or not named[0][0].isupper():
            return ""
        names.append(named[0].lower())
    return "".join(names) if len(names) <= 2 else ""
