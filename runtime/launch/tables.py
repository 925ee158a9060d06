"""Puts a launch's tables of sizes and addresses on the device, without making the host wait."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from topsc.runtime.host import private
from topsc.runtime.host.bounded import Bounded

_RESERVE_BYTES = 1 << 20
_SHELF_BYTES = _RESERVE_BYTES // 2  # a table on the shelf takes its size from the reserve twice
_PATIENCE = 1.0  # seconds
_RECENT = 8  # a training loop's allocator cycles through a few sets of addresses

_lock = threading.Lock()
_reserves: dict[str, Tensor] = {}
"""By the type of device: what is set aside for the CPU is not pinned, so a capture would refuse to copy from it."""
_captured: dict[int, Tensor] = {}
"""A CUDA graph replays with the addresses that it saw, and does not say when it is dropped, so these stay for good."""
_shelves: dict[torch.device, "_Shelf"] = {}


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def streams_of(device: torch.device) -> Any:
    """`torch.cuda`, for a device on which graphs can be captured."""
    return torch.cuda if device.type == "cuda" and torch.cuda.is_available() else None


def pinned(nbytes: int, device: torch.device) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


class DeviceTable:
    """One table argument of one launch. Entries that a stream has been sent lately are not sent again."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._sent: Bounded[tuple[Any, ...], Tensor] = Bounded(_RECENT)

    def holding(self, entries: tuple[int, ...], stream: Any) -> Tensor:
        """A tensor of the entries, which the caller keeps until it has launched."""
        table = self._sent.get((stream, entries))
        if is_capturing(self.device):
            if table is None and (shelf := _shelves.get(self.device)):
                table = shelf.holding(entries, self.dtype)
            if table is None:
                # The copy runs only on a replay, and on each. So later calls cannot use this table, and none keeps it.
                return self._upload(entries, _staging_for_capture(len(entries) * self.dtype.itemsize, self.device))
            _captured[id(table)] = table
        elif table is None:
            _prepare_for_captures(self.device)
            # PyTorch does not reuse pinned memory until the copy from it is done, nor the table before its stream is.
            table = self._upload(entries, pinned(len(entries) * self.dtype.itemsize, self.device))
            if not private.in_graph_warmup(self.device):
                self._sent.keep((stream, entries), table)
        return table

    def _upload(self, entries: tuple[int, ...], staging: Tensor) -> Tensor:
        host = staging.view(self.dtype)
        host.numpy()[:] = entries
        return host.to(self.device, non_blocking=True)


class _Shelf:
    """Device memory for the tables of captured launches. Each is filled once, by a stream that is not captured.

    The graph's own pool will not do: a replay writes earlier tensors where a table that is made later lies.
    """

    def __init__(self, device: torch.device, cuda: Any) -> None:
        self.device, self.cuda = device, cuda
        cuda.set_device(device)  # a new thread is on the first GPU, and going back there would start a context
        # PyTorch hands out a few streams of each priority in turn, and captures on one of the default priority.
        self.stream = cuda.Stream(device, priority=-1)
        with cuda.stream(self.stream):
            self.room = torch.empty(_SHELF_BYTES, dtype=torch.uint8, device=device)
        self._tables: dict[tuple[Any, ...], Tensor] = {}

    def holding(self, entries: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """None if there is no room, or if the stream is itself captured or is busy."""
        if (dtype, entries) in self._tables:
            return self._tables[dtype, entries]
        nbytes = len(entries) * dtype.itemsize
        with _lock:
            if len(self.room) < nbytes:
                return None
            table, self.room = self.room[:nbytes].view(dtype), self.room[_aligned(nbytes) :]
        _captured[id(table)] = table
        sent, echo = (_staging_for_capture(nbytes, self.device).view(dtype) for _ in range(2))
        sent.numpy()[:] = entries
        echo.numpy()[:] = ~sent.numpy()
        with self.cuda.stream(self.stream):
            if self.cuda.is_current_stream_capturing():
                return None
            table.copy_(sent, non_blocking=True)
            echo.copy_(table, non_blocking=True)
        # A capture forbids asking a stream or an event whether it is done, so the table is seen to come back.
        deadline = time.monotonic() + _PATIENCE
        while (echo.numpy() != sent.numpy()).any():
            if time.monotonic() > deadline:
                return None
        self._tables[dtype, entries] = table
        return table


def _prepare_for_captures(device: torch.device) -> None:
    """Sets aside, or tops up, what a capture may not allocate."""
    with _lock:
        if len(_reserves.get(device.type, ())) < _RESERVE_BYTES // 2:
            with torch.inference_mode(False):  # else no later capture could copy into it outside that mode
                _reserves[device.type] = pinned(_RESERVE_BYTES, device)
        shelf = _shelves.get(device)
        if (shelf is None or len(shelf.room) < _SHELF_BYTES // 2) and (cuda := streams_of(device)):
            # This thread may be allocating from a pool of Inductor's or the user's, where nothing stays for good.
            # With no memory to spare, or no new thread since Python is exiting, a graph copies for itself.
            with suppress(RuntimeError), ThreadPoolExecutor(1) as elsewhere:
                _shelves[device] = elsewhere.submit(_Shelf, device, cuda).result()


def _aligned(nbytes: int) -> int:
    return -(-nbytes // 16) * 16


def _staging_for_capture(nbytes: int, device: torch.device) -> Tensor:
    """Pinning memory can break a capture, so it comes from a reserve that an earlier call has set aside."""
    taken = _aligned(nbytes)
    with _lock:
        reserve = _reserves.get(device.type)
        if reserve is not None and len(reserve) >= taken:
            staging, _reserves[device.type] = reserve[:nbytes], reserve[taken:]
        else:
            staging = pinned(nbytes, device)
    _captured[id(staging)] = staging
    return staging
