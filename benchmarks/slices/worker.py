"""The side of a step's process: it lists its units, is told which to run, and reports on each."""

import json
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from slices.journal import BAD, FAILED, Outcome

CHANNEL = "TOPSC_SUPERVISOR_FD"


class Worker:
    def __init__(self) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core of a process with a GPU takes minutes to write
        self._socket = socket.socket(fileno=int(os.environ.pop(CHANNEL)))
        self._socket.set_inheritable(False)
        self._output = os.dup(1)

    def chosen(self, units: list[str]) -> list[str]:
        self._send({"units": units})
        with self._socket.makefile() as lines:
            chosen = json.loads(lines.readline())
        threading.Thread(target=self._end_with_supervisor, daemon=True).start()
        return chosen

    def begin(self, unit: str) -> None:
        self._send({"begin": unit})

    def end(self, outcome: Outcome) -> None:
        """It does not return if the device is lost, since every later unit of the process would fail too."""
        fault = _device_fault()
        if fault and outcome.status not in BAD:
            outcome = replace(outcome, status=FAILED, cause="it left the device unusable", detail=fault)
        self._send({"end": vars(outcome)})
        if fault:
            os._exit(1)

    def _send(self, message: dict[str, Any]) -> None:
        """`printed` tells the supervisor, which may read this much later, whose output is whose."""
        sys.stdout.flush()
        sys.stderr.flush()
        message |= {"printed": os.fstat(self._output).st_size}
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _end_with_supervisor(self) -> None:
        """Else a hung kernel would hold the GPU after the supervisor is killed. The process leads its own group."""
        with suppress(OSError):
            self._socket.recv(1)
        os.killpg(0, signal.SIGKILL)


def serve(units: Mapping[str, Callable[[], Outcome]], prepare: Callable[[list[str]], object] = lambda _: None) -> None:
    """`prepare` is told which units this process will run."""
    worker = Worker()
    prepare(chosen := worker.chosen(list(units)))
    for unit in chosen:
        worker.begin(unit)
        try:
            outcome = units[unit]()
        except Exception as failure:
            cause = traceback.format_exception_only(failure)[0].splitlines()[0]
            outcome = Outcome(FAILED, cause, traceback.format_exc())
        worker.end(outcome)


def _device_fault() -> str:
    """A device assertion or a bad address is reported late, and then by every call."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception:
        return traceback.format_exc()
    return ""
