"""Puts a launch's tables of sizes and addresses on the device, without making the host wait."""

import threading
from typing import Any

import torch
from torch import Tensor

from topsc.runtime import private
from topsc.runtime.bounded import Bounded

_RESERVE_BYTES = 1 << 20
_RECENT = 8  # a training loop's allocator cycles through a few sets of addresses

_lock = threading.Lock()
_reserves: dict[str, Tensor] = {}
"""By the type of device: what is set aside for the CPU is not pinned, so a capture would refuse to copy from it."""
_captured: dict[int, Tensor] = {}
"""A CUDA graph replays with the addresses that it saw, and does not say when it is dropped, so these stay for good."""


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def pinned(nbytes: int, device: torch.device) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


class Table:
    """One table argument of one launch. Entries that a stream has been sent lately are not sent again."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._sent: Bounded[tuple[Any, ...], Tensor] = Bounded(_RECENT)

    def holding(self, entries: tuple[int, ...], stream: Any) -> Tensor:
        """A tensor of the entries, which the caller keeps until it has launched."""
        table = self._sent.get((stream, entries))
        if is_capturing(self.device):
            if table is None:
                # The copy runs only on a replay, and on each. So later calls cannot use this table, and none keeps it.
                return self._upload(entries, _staging_for_capture(len(entries) * self.dtype.itemsize, self.device))
            _captured[id(table)] = table
        elif table is None:
            with _lock:
                if self.device.type not in _reserves:
                    _reserves[self.device.type] = pinned(_RESERVE_BYTES, self.device)
            # PyTorch does not reuse pinned memory until the copy from it is done, nor the table before its stream is.
            table = self._upload(entries, pinned(len(entries) * self.dtype.itemsize, self.device))
            if not private.in_graph_warmup(self.device):
                self._sent.keep((stream, entries), table)
        return table

    def _upload(self, entries: tuple[int, ...], staging: Tensor) -> Tensor:
        host = staging.view(self.dtype)
        host.numpy()[:] = entries
        return host.to(self.device, non_blocking=True)


def _staging_for_capture(nbytes: int, device: torch.device) -> Tensor:
    """Pinning memory can break a capture, so it comes from a reserve that an earlier call has set aside."""
    taken = -(-nbytes // 16) * 16
    with _lock:
        reserve = _reserves.get(device.type)
        if reserve is not None and len(reserve) >= taken:
            staging, _reserves[device.type] = reserve[:nbytes], reserve[taken:]
        else:
            staging = pinned(nbytes, device)
    _captured[id(staging)] = staging
    return staging
