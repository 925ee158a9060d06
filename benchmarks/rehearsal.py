"""The tests' executor in the place of a GPU. Kernels really run, as PTX, and no time means anything."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from topsc.bench import tables, timing
from topsc.bench.device import Stopwatch
from topsc.bench.workload import Record

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))

import executor
from stand_in_cuda import stand_in_gpu

missing = executor.missing


@contextmanager
def gpu() -> Iterator[Stopwatch]:
    made = stand_in_gpu()
    made.backend = "triton"
    import torch._dynamo  # noqa: F401 (its objects are frozen with the rest)

    gc.freeze()  # the executor looks for tensors among the objects that are not frozen, at each launch
    with executor.emulated(), mock.patch.multiple(timing, ROUNDS=1, _WARM_UP=0, _DECODE_CALLS=1):
        yield made


def without_times(results: Record) -> Record:
    """Only the errors and failures stay, under a key that no table shows."""
    tables.text(results)  # a run on a GPU must not be the first to make its tables
    for record in results["workloads"].values():
        for part in record.keys() & {"gpu", "decode"}:
            record.setdefault("rehearsed", {})[part] = {
                contender: {key: value for key, value in found.items() if key in ("error", "failure", "traceback")}
                for contender, found in record.pop(part).items()
            }
    results["machine"] |= {"gpu": None, "copy_bytes_per_second": None}
    return results
