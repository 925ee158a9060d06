"""Changes what a decorator's wrapper calls, for a wrapper that must not be wrapped itself."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

PlainFunction = Callable[..., Any]


def knows_itself(function: PlainFunction) -> bool:
    """Whether its closure holds both itself and a function that it wraps."""
    return any(_held(cell) is function for cell in _cells(function)) and _wrapped(function) is not None


def rewrapped(wrapper: Any, change: Callable[[PlainFunction], PlainFunction], replaces: bool) -> PlainFunction:
    """A copy of the wrapper around `change(wrapped)`. With `replaces` it knows itself, and otherwise the original."""
    wrapped, itself = _wrapped(wrapper), CellType(wrapper)
    assert wrapped is not None
    swaps = {id(wrapper): itself, id(wrapped): CellType(change(wrapped))}
    closure = tuple(swaps.get(id(_held(cell)), cell) for cell in _cells(wrapper))
    copy = FunctionType(wrapper.__code__, wrapper.__globals__, wrapper.__name__, wrapper.__defaults__, closure)
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    if replaces:
        itself.cell_contents = copy
    return functools.update_wrapper(copy, wrapper)


def _cells(function: PlainFunction) -> tuple[CellType, ...]:
    return (function.__closure__ or ()) if isinstance(function, FunctionType) else ()


def _held(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # the variable has no value yet
        return cell.cell_contents
    return None


def _wrapped(wrapper: PlainFunction) -> PlainFunction | None:
    """The function in its closure that `functools.wraps` named, or else the only one with a `forward`'s name."""
    others = [held for held in map(_held, _cells(wrapper)) if isinstance(held, FunctionType) and held is not wrapper]
    named = [held for held in others if held is getattr(wrapper, "__wrapped__", None)]
    found = named or [held for held in others if held.__name__ == "forward"]
    return found[0] if len(found) == 1 else None
