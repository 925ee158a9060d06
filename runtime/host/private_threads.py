"""A thread's choice of backend, lent to autograd's threads through a private part of PyTorch.

They take PyTorch's thread-local state from the caller of `backward()`, and none of Python's. Where that part is
missing, they have no choice.
"""

import sys
import threading
from typing import Any

_LOAN = "topsc.backend"
lenders: set[int] = set()


class _Choice(threading.local):
    name: str | None = None
    outer: tuple[str | None, ...] = ()


choice = _Choice()


def _native(name: str) -> Any:
    """A function of `torch._C`, or None. Choosing a backend does not import torch."""
    return getattr(sys.modules.get("torch._C"), name, None)


def _loan() -> dict[str, Any] | None:
    is_stashed, stashed = _native("_is_key_in_tls"), _native("_get_obj_in_tls")
    return stashed(_LOAN) if is_stashed and stashed and is_stashed(_LOAN) else None


def lend_choice() -> None:
    """Until `recall_choice`, this thread's choice is seen by autograd's threads while they work for it."""
    # Torch 2.11 can take nothing back, and a thread that ends with an object stashed can abort an exiting process.
    is_safe = _native("_remove_obj_from_tls") or threading.current_thread() is threading.main_thread()
    if is_safe and (stash := _native("_stash_obj_in_tls")):
        if _loan() is None:
            stash(_LOAN, vars(choice))
        lenders.add(threading.get_ident())


def recall_choice() -> None:
    lenders.discard(threading.get_ident())
    if (unstash := _native("_remove_obj_from_tls")) and _loan() is vars(choice):
        unstash(_LOAN)


def borrowed_choice() -> str | None:
    """On a thread of autograd's, the choice of the thread that called `backward()`."""
    return loan.get("name") if lenders and (loan := _loan()) else None
