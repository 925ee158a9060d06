"""Shares a step's updates out among calls of the op, and makes those calls."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from topsc.optimizers.methods import ParameterUpdate, UpdateMethod, ops
from topsc.runtime.launch.tables import DeviceTable

MOST_PARAMETERS = 1024  # an op's text is unrolled for each, and its size is limited
FREE_PLANS = 4
PATIENCE = 50  # steps

Updates = Sequence[ParameterUpdate]


class PlanBudget:
    """A call on a new set of parameters is planned anew, which takes seconds for hundreds of them.

    Where experts or dropped layers change the set at every step, that would never end. So after the first few sets,
    one gets a plan of its own only when it has lasted.
    """

    def __init__(self) -> None:
        self._planned: set[int] = set()
        self._last, self._lasted = 0, 0

    def allows(self, parameters: Sequence[Tensor]) -> bool:
        key = hash(tuple(map(id, parameters)))
        self._last, self._lasted = key, self._lasted + 1 if key == self._last else 1
        if len(self._planned) < FREE_PLANS or self._lasted > PATIENCE:
            self._planned.add(key)
        return key in self._planned


def whole(updates: Updates) -> Iterator[Updates]:
    return (updates[start : start + MOST_PARAMETERS] for start in range(0, len(updates), MOST_PARAMETERS))


def by_layout(updates: Updates) -> Iterator[Updates]:
    """Parameters of one layout, a power of two at a time. Whichever have gradients, these are a few kinds of call."""
    alike: dict[Hashable, list[ParameterUpdate]] = defaultdict(list)
    for update in updates:
        p = update.tensors[0]
        alike[p.shape, p.stride(), p.dtype].append(update)
    for left in alike.values():
        while left:
            count = min(1 << len(left).bit_length() - 1, MOST_PARAMETERS)
            yield left[:count]
            left = left[count:]


def update_all(method: UpdateMethod, updates: Updates, device: torch.device) -> dict[str, Any]:
    """Calls the op once, and gives its arguments. The updates have the same `lists`."""
    columns = zip(*[update.tensors for update in updates], strict=True)
    arguments: dict[str, Any] = dict(zip(updates[0].lists, columns, strict=True))
    arguments |= {name: tensor.to(device, non_blocking=True).reshape(()) for name, tensor in method.scaling.items()}
    is_wide = torch.float64 in [p.dtype for p in arguments["ps"]]
    options = _uploaded(np.array([update.row for update in updates], np.float64 if is_wide else np.float32), device)
    ops()[f"{method.op}_scaled" if "grad_scale" in arguments else method.op](options=options, **arguments)
    return arguments


def _uploaded(rows: np.ndarray, device: torch.device) -> Tensor:
    """As a launch's own tables are, so that the host does not wait and a CUDA graph can capture it. Those hold ints."""
    host = torch.from_numpy(rows)
    if device.type not in ("cpu", "cuda"):
        return host.to(device)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    bits = tuple(rows.ravel().view(np.int32).tolist())
    return _table(device).holding(bits, stream).view(host.dtype).view(host.shape)


@functools.cache
def _table(device: torch.device) -> DeviceTable:
    return DeviceTable(torch.int32, device)
