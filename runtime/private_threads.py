"""A thread's choice of backend, lent to autograd's threads through a private part of PyTorch.

They take PyTorch's thread-local state from the caller of `backward()`, and none of Python's. Where that part is
missing, they have no choice.
"""

import threading
from typing import Any

import torch

_LOAN = "topsc.backend"
_stash: Any = getattr(torch._C, "_stash_obj_in_tls", None)
_unstash: Any = getattr(torch._C, "_remove_obj_from_tls", None)
_is_stashed = getattr(torch._C, "_is_key_in_tls", lambda key: False)
_stashed: Any = getattr(torch._C, "_get_obj_in_tls", None)
lenders: set[int] = set()


class _Choice(threading.local):
    name: str | None = None
    outer: tuple[str | None, ...] = ()


choice = _Choice()


def lend_choice() -> None:
    """Until `recall_choice`, this thread's choice is seen by autograd's threads while they work for it."""
    # Torch 2.11 can take nothing back, and a thread that ends with an object stashed can abort an exiting process.
    if _stash and _stashed and (_unstash or threading.current_thread() is threading.main_thread()):
        if not _is_stashed(_LOAN):
            _stash(_LOAN, vars(choice))
        lenders.add(threading.get_ident())


def recall_choice() -> None:
    lenders.discard(threading.get_ident())
    if _unstash and _is_stashed(_LOAN) and _stashed(_LOAN) is vars(choice):
        _unstash(_LOAN)


def borrowed_choice() -> str | None:
    """On a thread of autograd's, the choice of the thread that called `backward()`."""
    return _stashed(_LOAN).get("name") if lenders and _is_stashed(_LOAN) else None
