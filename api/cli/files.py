"""Writes a file so that it is either all there or as it was."""

import os
import secrets
import stat
from pathlib import Path

from topsc.cli.errors import UsageError


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Writes UTF-8 with the text's own line ends. A link is followed, and an existing file keeps its permissions."""
    data = text.encode("utf-8", "backslashreplace")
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
