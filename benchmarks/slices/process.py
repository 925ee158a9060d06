"""A child process, with its messages and its output. Ending it ends all that it started."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from slices.worker import CHANNEL

_POLL = 0.1
_DUMP_SECONDS = 2
_OUTPUT_BYTES = 1 << 16


class Process:
    def __init__(self, command: list[str], environment: Mapping[str, str], folder: Path | None) -> None:
        self._socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed with the process)
        self._received, self._mark = b"", 0
        with theirs:
            self._child = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **environment, CHANNEL: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGKILL)
        self._wait(_DUMP_SECONDS)  # one that is stuck in a driver may never end
        self._socket.close()
        self._output.close()

    @property
    def status(self) -> int | None:
        return self._child.poll()

    def receive(self, is_late: Callable[[], bool]) -> Any:
        """The next message; None if none is waiting, and the process has ended or is late."""
        while b"\n" not in self._received:
            is_last, data = self.status is not None or is_late(), b""
            self._socket.settimeout(0 if is_last else _POLL)
            with suppress(TimeoutError, BlockingIOError, ConnectionError):
                data = self._socket.recv(1 << 20)
            self._received += data
            if not data:
                if is_last:
                    return None
                self._wait(_POLL / 10)  # a closed socket answers at once
        line, self._received = self._received.split(b"\n", 1)
        return json.loads(line)

    def send(self, message: Any) -> None:
        self._socket.settimeout(None)
        with suppress(ConnectionError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def abort(self) -> None:
        """Under `-X faulthandler`, Python first prints where each of its threads is."""
        with suppress(ProcessLookupError):
            self._child.send_signal(signal.SIGABRT)
        self._wait(_DUMP_SECONDS)

    def output(self, end: int | None = None) -> str:
        """What it has printed since this was last asked, up to the byte `end`."""
        end = os.fstat(self._output.fileno()).st_size if end is None else end
        start, self._mark = max(self._mark, end - _OUTPUT_BYTES), end
        lines = os.pread(self._output.fileno(), end - start, start).decode(errors="replace").splitlines()
        return "\n".join(line for line in lines if not line.startswith("Extension modules: ")).strip()

    def ending(self) -> str:
        status = self._child.returncode
        how = f"with status {status}" if status >= 0 else f"by a signal: {signal.strsignal(-status)}"
        return f"its process ended {how}"

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
