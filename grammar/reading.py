"""Files and strings as people save them, to clean source text."""

import codecs
import json
import os
import stat
import unicodedata
from pathlib import Path

from topsc.grammar import limits
from topsc.grammar.errors import Diagnostic, SpecError
from topsc.grammar.source import Source, Span


def from_text(text: str, name: str, first_line: int = 1) -> Source:
    if len(text) > limits.FILE_BYTES:
        raise _too_large(name)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Source(name, unicodedata.normalize("NFC", text), first_line)


def from_file(path: str | os.PathLike[str]) -> Source:
    name = os.fspath(path)
    try:
        if stat.S_ISDIR(os.stat(name).st_mode):
            raise SpecError(f"{name}: this is a folder, not a .tops file")
        with Path(name).open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except FileNotFoundError:
        raise SpecError(f"{name}: no such file") from None
    except (OSError, ValueError) as error:
        raise SpecError(f"{name}: cannot read the file: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > limits.FILE_BYTES:
        raise _too_large(name)
    return from_text(_decode(data, name), name)


def _too_large(name: str) -> SpecError:
    return SpecError(f"{name}: the spec is larger than the limit of {limits.FILE_BYTES:,} bytes")


def _decode(data: bytes, name: str) -> str:
    binary = SpecError(f"{name}: this is a binary file, not a .tops file")
    encoding = _unmarked_utf16(data) or json.detect_encoding(data)  # which knows every byte order mark
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if not encoding.startswith("utf-8") or any(byte < 9 or 13 < byte < 27 for byte in data):
            raise binary from None
        text = _with_latin1_comments(data.removeprefix(codecs.BOM_UTF8), name)
    if "\0" in text:
        raise binary
    return text


def _unmarked_utf16(data: bytes) -> str | None:
    """Text that is mostly ASCII has a zero in every other byte, whatever it starts with."""
    for zeros, others, encoding in ((data[1::2], data[::2], "utf-16-le"), (data[::2], data[1::2], "utf-16-be")):
        if zeros.count(0) > 0.7 * len(zeros) and others.count(0) <= 0.01 * len(others):
            return encoding
    return None


def _with_latin1_comments(data: bytes, name: str) -> str:
    """A guess at the encoding does no harm in a comment. In code it could change a name, so there it is an error."""
    text = ""
    for line in data.splitlines():
        try:
            text += line.decode() + "\n"
        except UnicodeDecodeError as error:
            before, rest = line[: error.start].decode(), line[error.start :].decode("cp1252", "replace")
            if "#" not in before:
                start = len(text) + len(before)
                raise SpecError(
                    Diagnostic(
                        f"byte 0x{line[error.start]:02X} is not UTF-8; in Latin-1 it is {rest[0]!r} "
                        f"({unicodedata.name(rest[0], 'a control character')})",
                        Span(Source(name, text + before + rest), start, start + 1),
                        "save the file as UTF-8",
                    )
                ) from None
            text += before + rest + "\n"
    return text
