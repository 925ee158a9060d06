"""The disk cache of compiled kernels: one checksummed file each, written atomically."""

import base64
import contextlib
import hashlib
import json
import os
import re
import tempfile
import time
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import platformdirs

DEFAULT_MEGABYTES = 1024
_SUFFIX = ".kernel"
_OURS = re.compile(r"[0-9a-f]{64}(\.kernel|\.\w+\.partial)")
_ABANDONED_SECONDS = 3600
_SWEEP_SHARE = 16  # the folder is measured again once this fraction of its limit has been written

_warned: set[Path] = set()
_written: dict[Path, int] = {}


@dataclass(frozen=True)
class CacheInfo:
    folder: Path
    entries: int
    bytes: int
    limit: int


def folder() -> Path:
    root = os.environ.get("TOPSC_CACHE_DIR") or platformdirs.user_cache_dir("topsc")
    return Path(root).expanduser() / "kernels"


def limit() -> int:
    """The most bytes that the cache may hold."""
    text = os.environ.get("TOPSC_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d+(\.\d*)?", text.strip()):
        raise ValueError(f"TOPSC_CACHE_MB must be a number of megabytes, not {text!r}")
    return int(float(text) * 2**20)


def info() -> CacheInfo:
    files = _files(folder())
    entries = sum(path.suffix == _SUFFIX for path in files)
    return CacheInfo(folder(), entries, sum(status.st_size for status in files.values()), limit())


def clear() -> CacheInfo:
    """Removes topsc's own files and no others, and says what there was."""
    before = info()
    for path in _files(before.folder):
        path.unlink(missing_ok=True)
    return before


def read(key: str) -> dict[str, bytes] | None:
    """The files stored under a SHA-256 `key`, unless they are missing, damaged or another user's."""
    path = folder() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, body = file.read(32), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, body):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return {name: base64.b64decode(text) for name, text in json.loads(zlib.decompress(body)).items()}


def write(key: str, files: dict[str, bytes]) -> None:
    """Stores the files. A folder that cannot take them gives one warning."""
    place = folder()
    body = zlib.compress(json.dumps({name: base64.b64encode(data).decode() for name, data in files.items()}).encode())
    try:
        place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        place.mkdir(mode=0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", key + ".", place)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, body) + body)
            os.replace(partial, place / (key + _SUFFIX))
        finally:
            Path(partial).unlink(missing_ok=True)
        _make_room(place, len(body))
    except OSError as error:
        if place not in _warned:
            _warned.add(place)
            warnings.warn(
                f"topsc cannot write its cache in {place} ({error.strerror}), so each process will compile its "
                "kernels again; set TOPSC_CACHE_DIR to a folder with room",
                RuntimeWarning,
                stacklevel=2,
            )


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _is_private(status: os.stat_result) -> bool:
    """An entry is code that will run, so nobody else may have been able to write it."""
    return not hasattr(os, "geteuid") or (status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022)


def _files(place: Path) -> dict[Path, os.stat_result]:
    files = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(place) as entries:
        for entry in entries:
            if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):  # another process may be evicting
                    files[Path(entry.path)] = entry.stat()
    return files


def _make_room(place: Path, added: int) -> None:
    most = limit()
    margin = most // _SWEEP_SHARE
    _written[place] = _written.get(place, margin) + added
    if _written[place] < margin:
        return
    _written[place] = held = 0
    for path, status in sorted(_files(place).items(), key=lambda item: -item[1].st_mtime_ns):
        if path.suffix == _SUFFIX:
            held += status.st_size
            if held > most - margin:
                _evict(path)
        elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
            _evict(path)


def _evict(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that any process has open
        path.unlink()
