"""Writes a command's output: a file is either all there or as it was, and is never a spec that the command read."""

import os
import secrets
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from topsc.cli.calls import STDIN
from topsc.cli.errors import UsageError
from topsc.dsl.check.module import Module


def refuse_specs(path: str, file: str, module: Module) -> None:
    """Refuses an output that is, by any name or link, the `file` of the command line or one that its module imports."""
    if not os.path.isfile(path):
        return
    if _is_same(path, file):
        raise UsageError(f"{path} is the spec itself\nhint: give the output another name")
    for imported in module.files()[:-1]:
        if _is_same(path, os.path.join(os.curdir, imported.source.name)):
            raise UsageError(f"{path} is a spec that {module.source.name} imports\nhint: give the output another name")


def refuse_inputs(path: str, inputs: Iterable[str]) -> None:
    """Refuses an output that is, by any name or link, one of the command's files of tensors."""
    if any(_is_same(path, os.path.join(os.curdir, each)) for each in inputs):
        raise UsageError(f"{path} is one of the inputs\nhint: give the output another name")


def _is_same(path: str, file: str) -> bool:
    with suppress(OSError, ValueError):  # standard input need not have a descriptor
        return os.path.samestat(os.stat(path), os.stat(sys.stdin.fileno() if file == STDIN else file))
    return False


def write_to_stdout(text: str) -> None:
    """Writes UTF-8 with the text's own line ends, whatever the terminal's encoding."""
    if sys.stdout is None:
        raise UsageError("standard output is closed")
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
    else:
        sys.stdout.write(text)


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Text is UTF-8 with its own line ends. A link is followed, and an existing file keeps its permissions."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    try:
        mode = _mode(path)
        if mode is not None and not stat.S_ISREG(mode):
            Path(path).write_bytes(data)  # a pipe or a device must not be replaced, and a folder refuses
        elif mode is not None and not os.access(path, os.W_OK):
            raise UsageError(f"cannot write {path}: it is read-only")
        else:
            _replace(Path(os.path.realpath(path)), data, mode)
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        cause = "its folder does not exist" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", "")
        raise UsageError(f"cannot write {path}: {cause or error}") from None


def _mode(path: str | os.PathLike[str]) -> int | None:
    try:
        return os.stat(path).st_mode
    except FileNotFoundError:
        if os.path.exists(os.path.realpath(path)):  # `missing/../file` would get past every check on what it replaces
            raise
        return None


def _replace(target: Path, data: bytes, mode: int | None) -> None:
    partial = target.with_name(f".topsc-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if mode is not None:
                partial.chmod(stat.S_IMODE(mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
