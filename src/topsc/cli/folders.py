"""Writes a package into a folder that may hold the user's own files, and their edits of an earlier package."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from topsc.cli import files
from topsc.cli.errors import UsageError

_RECORD = ".topsc-package.json"
"""It has the digest of each file as topsc wrote it."""
_FIRST_DRAFTS = ("README.md", "MANIFEST.in", ".gitignore")
_PROJECT = "pyproject.toml"


def refuse_unless_folder(path: Path) -> None:
    """It need not exist yet."""
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise UsageError(f"cannot write into {path}: {'it' if nearest == path else nearest} is not a folder")


def targets(folder: Path, contents: Mapping[str, bytes]) -> list[Path]:
    return [folder / name for name in (*contents, _RECORD)]


def write_folder(folder: Path, contents: Mapping[str, bytes], force: bool) -> list[Path]:
    """Gives the user's files that were kept in place of new ones. Nothing is written unless all may be."""
    for path in targets(folder, contents):
        refuse_unless_folder(path.parent)
        if os.path.lexists(path) and not path.is_file():
            raise UsageError(f"cannot write {path}: something other than a file has that name")
    recorded = _read_record(folder / _RECORD, force)
    digests = {name: _digest(data) for name, data in contents.items()}
    present = {name: _digest((folder / name).read_bytes()) for name in contents if (folder / name).exists()}
    theirs = [name for name, digest in present.items() if digest not in (digests[name], recorded.get(name))]
    # An edited project file still describes the package, unless topsc would now write another.
    kept = [
        name for name in theirs if name in _FIRST_DRAFTS or (name == _PROJECT and recorded.get(name) == digests[name])
    ]
    if (lost := [name for name in theirs if name not in kept]) and not force:
        lines = [
            f"{folder / name}: {'it was edited' if name in recorded else 'topsc did not write it'}" for name in lost
        ]
        raise UsageError(
            "\n    ".join(["the package would replace files of yours:", *lines])
            + "\nhint: give another folder, or add --force to replace them"
        )
    due = {
        folder / name: data
        for name, data in contents.items()
        if name not in kept and present.get(name) != digests[name]
    }
    for path in due:
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"cannot write {path}: it is read-only")
    # The record comes last: after an interruption, each file is still as recorded or as it is to be.
    due[folder / _RECORD] = (json.dumps({"sha256": digests}, indent=2) + "\n").encode()
    for path, data in due.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        files.write_atomically(path, data)
    return [folder / name for name in kept]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read_record(path: Path, force: bool) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes())["sha256"]) if path.exists() else {}
    except (ValueError, KeyError, TypeError):
        if force:
            return {}
        raise UsageError(f"{path} is damaged\nhint: add --force to replace it") from None
