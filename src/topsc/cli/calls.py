"""The `FILE [OP] [sizes] --dtype` that commands share, and the calls that they describe."""

from __future__ import annotations

import argparse
import os
import sys
import unicodedata
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from topsc.cli import no_grad, sizes
from topsc.cli.errors import UsageError
from topsc.dsl.check.module import Module, load_file, load_text
from topsc.dsl.check.spec import Call, Spec, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics import hints
from topsc.dsl.text.names import unused_name
from topsc.grammar import limits, reading
from topsc.grammar.errors import SpecError
from topsc.grammar.source import Source

__all__ = ["Example", "UsageError", "add_arguments", "examples", "load"]

STDIN = "-"
_LISTED = 4


@dataclass(frozen=True)
class Example:
    """One valid call. `arguments` is plain data, and `given` has the command line's words that concern this op.

    The parameters in `frozen` need no gradient. `own` has the user's tensors, by their parameter and their place in its
    list, and `cotangents` the user's gradients of results, by the result's place. `origins` says where they are from.
    """

    spec: Spec
    arguments: Mapping[str, Any]
    dtype: DType
    given: Mapping[str, str]
    frozen: frozenset[str] = frozenset()
    own: Mapping[tuple[str, int | None], Any] = field(default_factory=dict)
    cotangents: Mapping[int, Any] = field(default_factory=dict)
    origins: tuple[str, ...] = ()

    @cached_property
    def call(self) -> Call:
        return self.spec.bind(self.arguments)

    @cached_property
    def gradient_names(self) -> tuple[list[str | None], list[str]]:
        """In files: of each result's gradient, if it can have one, and of each input's."""
        graph = self.call.instance.graph
        taken = {*self.arguments, *(output.name for output in graph.outputs)}
        incoming = [
            unused_name(f"d_{output.name}", taken) if output.node.dtype.is_float and output.alias != "into" else None
            for output in graph.outputs
        ]
        return incoming, [unused_name(f"d_{node.name}", taken) for node in graph.inputs]

    def tensors(self, device: Any = "cpu", requires_grad: bool = True, positive: bool = False) -> dict[str, Any]:
        """Keyword arguments for the op: new tensors with the same values, or none on `"meta"`. It imports torch."""
        from topsc.accuracy.inputs import make_arguments

        frozen = self.frozen if requires_grad else self.arguments
        return make_arguments(self.arguments, self.call, device, frozen, positive, self.own)

    def __str__(self) -> str:
        """As in `rope(x: bf16[2, 8], H=4)`."""
        return f"{self.spec.name}({', '.join(_described(*item) for item in self.arguments.items())})"


def _described(name: str, value: Any) -> str:
    def text(item: Any) -> str:
        if isinstance(item, list):
            rest = [f"and {len(item) - _LISTED:,} more"] if len(item) > 2 * _LISTED else []
            return f"[{', '.join([*map(text, item[:_LISTED] if rest else item), *rest])}]"
        return f"{item.dtype}{list(item.shape)}" if isinstance(item, TensorType) else str(item)

    is_tensor = isinstance(value[0] if isinstance(value, list) and value else value, TensorType)
    return f"{name}: {text(value)}" if is_tensor else f"{name}={text(value)}"


def add_arguments(parser: argparse.ArgumentParser, dtype: str = "f32") -> None:
    """`dtype` is the default."""
    parser.add_argument("file", metavar="FILE", help="a .tops file, or - for standard input")
    parser.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="OP|NAME=VALUE",
        help="ops (all, if none is named) and values: a size (B=2), a parameter (eps=1e-5, sizes=3,2,4, bias=None), "
        "a tensor's shape or dtype (x=2x8, w=f32), a list's length (xs=4) or the axes of ... (...=2x128)",
    )
    parser.add_argument(
        "--dtype", default=dtype, action=_NoteDtype, help="of the tensors that declare none (default: %(default)s)"
    )
    parser.set_defaults(is_dtype_given=False)


class _NoteDtype(argparse.Action):
    def __call__(self, parser: Any, options: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        options.dtype, options.is_dtype_given = value, True


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        metavar="TENSORS",
        help="a .safetensors, .npz or .pt file with arguments under their parameters' names; may be repeated",
    )
    parser.add_argument(
        "--key",
        action="append",
        default=[],
        metavar="NAME=KEY",
        help="read a parameter from another key of those files, as in --key w=model.norm.weight; may be repeated",
    )


def read(file: str) -> tuple[str, bytes]:
    """What errors call the file, and its bytes."""
    if file == STDIN and sys.stdin is None:
        raise UsageError("standard input is closed")
    name = "<stdin>" if file == STDIN else file
    try:
        with nullcontext(sys.stdin.buffer) if file == STDIN else open(file, "rb") as stream:
            return name, stream.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"{name}: {_why_unreadable(file, error)}") from None


def _why_unreadable(file: str, error: Exception) -> str:
    if os.path.isdir(file):  # Windows reports it as a lack of permission
        return f"this is a folder, not a .tops file\nhint: name its files, as in {os.path.join(file, '*.tops')}"
    if isinstance(error, FileNotFoundError):
        return "no such file" + f"\nhint: did you mean {file}.tops?" * os.path.isfile(f"{file}.tops")
    return f"cannot read the file: {getattr(error, 'strerror', None) or error}"


def decoded(name: str, data: bytes) -> Source:
    if len(data) > limits.FILE_BYTES:
        raise SpecError(f"{name}: the spec is larger than the limit of {limits.FILE_BYTES:,} bytes")
    return reading.from_text(reading._decode(data, name), name)


def load(file: str) -> Module:
    """The imports of standard input, or of a pipe, are relative to the current folder."""
    if file != STDIN and os.path.isfile(file) and os.access(file, os.R_OK):
        return load_file(file)
    source = decoded(*read(file))
    return load_text(source.text, source.name)


def examples(options: argparse.Namespace, large: bool = False, module: Module | None = None) -> list[Example]:
    """A call for each op that the options name, or for each op of the file. Sizes left out are small, or `large`.

    A value goes to each of those ops that has its name. Pass the `module` if it is loaded already. With `--inputs`,
    this imports torch.
    """
    dtype = sizes.dtype_of(options.dtype)
    values = _values([unicodedata.normalize("NFC", word) for word in options.words if "=" in word])
    module = module or load(options.file)
    if flagged := getattr(options, "no_grad", ()):
        no_grad.give_back_ops(options, module)
        flagged = options.no_grad
    named = dict.fromkeys(unicodedata.normalize("NFC", word) for word in options.words if "=" not in word)
    specs = [_op(module, word) for word in named] or list(module.ops.values())
    if not specs:
        raise SpecError(f"{module.source.name}: the file has no ops")
    known = list(dict.fromkeys(name for spec in specs for name in sizes.names(spec)))
    for name in values:
        if name not in known:
            owner = f"{specs[0].name} has no" if len(specs) == 1 else "no op has the"
            hint = hints.closest(name, known) or f"the names are {', '.join(known) or 'none'}"
            raise UsageError(f"{owner} size or parameter {name}\nhint: {hint}")
    frozen = no_grad.frozen(specs, flagged)
    wanted = {spec: {name: values[name] for name in sizes.names(spec) if name in values} for spec in specs}
    if getattr(options, "inputs", ()):
        from topsc.cli import keys, supplied

        found = supplied.examples(wanted, keys.InputFiles(options.inputs, options.key), dtype, options.is_dtype_given)
        return [replace(example, frozen=frozen) for example in found]
    if getattr(options, "key", ()):
        raise UsageError("--key names a key of a file of tensors\nhint: give that file with --inputs")
    return [
        Example(spec, sizes.arguments(spec, given, dtype, large), dtype, given, frozen)
        for spec, given in wanted.items()
    ]


def _values(words: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for word in words:
        name, _, text = word.partition("=")
        if not name:
            raise UsageError(f"{word!r} has no name\nhint: write a size without spaces, as in B=2")
        if values.setdefault(name, text) != text:
            raise UsageError(f"{name} is given twice: as {values[name]} and as {text}")
    return values


def _op(module: Module, name: str) -> Spec:
    ops = module.imported | module.ops
    if name not in ops:
        hint = "give a size with its name, as in B=2" if name[:1].isdigit() else hints.closest(name, ops)
        hint = hint or f"its ops are {', '.join(ops) or 'none'}"
        raise UsageError(f"{module.source.name} has no op {name}\nhint: {hint}")
    return ops[name]
