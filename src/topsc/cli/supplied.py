"""Makes calls of the user's own tensors, and holds them against the words of the command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from topsc.accuracy.inputs import laid_out_as
from topsc.cli import sizes
from topsc.cli.calls import Example
from topsc.cli.errors import UsageError
from topsc.cli.keys import InputFiles, StoredValue
from topsc.cli.tensor_files import RawItems
from topsc.dsl.check.spec import Parameter, Spec, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics import hints
from topsc.grammar.errors import ShapeError
from topsc.runtime.host.dtypes import DTYPES, TORCH_DTYPES
from topsc.runtime.launch.evaluate import evaluate

_LISTED = 4


def examples(
    wanted: Mapping[Spec, Mapping[str, str]], files: InputFiles, dtype: DType, is_dtype_given: bool
) -> list[Example]:
    """A call of each op, which comes with the command line's words for it."""
    found = [_Supply(spec, words, files, dtype if is_dtype_given else None) for spec, words in wanted.items()]
    names = [parameter.name for spec in wanted for parameter in spec.parameters]
    for name in files.keys:
        if name not in names and not name.startswith("d_"):
            raise _unknown(name, names)
    made = [supply.example(dtype, len(wanted) > 1) for supply in found]
    names += [name for example in made for name in example.gradient_names[0] if name]
    for name in sorted(files.keys.keys() - names):
        raise _unknown(name, names)
    return made


def _unknown(name: str, names: Sequence[str]) -> UsageError:
    hint = hints.closest(name, names) or f"the names are {', '.join(dict.fromkeys(names)) or 'none'}"
    return UsageError(f"--key: no op has a parameter {name}\nhint: {hint}")


def refuse_if_undefined(example: Example) -> None:
    """Tries the user's integers on the CPU, since on a GPU an index out of range is an assertion with no name."""
    if all(tensor.is_floating_point() for tensor in example.own.values()):
        return
    call, arguments = example.call, example.tensors("cpu", requires_grad=False)
    given = [(arguments.get(source.parameter or "", torch.tensor(0)), source.index) for source in call.instance.sources]
    try:
        evaluate(call.instance.graph, [x if index is None else x[index] for x, index in given], call.values, "cpu")
    except (IndexError, RuntimeError) as error:
        if not isinstance(error, IndexError) and "ZeroDivision" not in str(error):
            raise
        lines = [f"{example.spec.name} is not defined on these inputs: {error}", *example.origins]
        raise UsageError("\n    ".join(lines)) from None


class _Supply:
    """What the files have for one op. `dtype` is that of `--dtype`, if it was given."""

    def __init__(self, spec: Spec, words: Mapping[str, str], files: InputFiles, dtype: DType | None) -> None:
        self.spec, self.words, self.files, self.dtype = spec, dict(words), files, dtype
        self.known: dict[str, Any] = {}
        self.own: dict[tuple[str, int | None], Tensor] = {}
        self.origins: list[str] = []

    def example(self, default: DType, has_siblings: bool) -> Example:
        spec, given = self.spec, dict(self.words)
        for parameter in spec.parameters:
            is_tensor = parameter.kind in ("tensor", "list")
            if not (self._tensors(parameter) if is_tensor else self._scalar(parameter)):
                cures = [f"name the ops to take: this is for {spec.name}"] * has_siblings
                raise self._lacking(parameter, cures)
        floats = {DTYPES[x.dtype] for x in self.own.values() if x.is_floating_point()}
        dtype = floats.pop() if len(floats) == 1 and self.dtype is None else default
        try:
            arguments = sizes.arguments(spec, self.words, dtype, False, self.known)
        except (UsageError, ShapeError) as error:
            text, mark, hint = str(error).partition("\nhint: ")
            raise UsageError("\n    ".join([text, *self.origins]) + mark + hint) from None
        example = Example(spec, arguments, dtype, self._as_words() | given, own=self.own, origins=tuple(self.origins))
        return replace(example, cotangents=self._cotangents(example), origins=tuple(self.origins))

    def _lacking(self, parameter: Parameter, cures: list[str]) -> UsageError:
        name = parameter.name
        if parameter.kind in ("tensor", "list"):
            cure = f"--key {name}=KEY reads another key, and a shape or a dtype, as in {name}=f32, draws it at random"
        else:
            cure = f"give it on the command line, as {name}=VALUE"
        return self.files.lacking(name, f"{name}.0" if parameter.kind == "list" else name, cure, *cures)

    def _as_words(self) -> dict[str, str]:
        """What makes the same kind of call at other sizes."""
        words = {}
        for name, value in self.known.items():
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(first, TensorType):
                words[name] = str(first.dtype)
            elif not isinstance(value, list):
                words[name] = str(value)
        return words

    def _scalar(self, parameter: Parameter) -> bool:
        """Whether it has a value, be it the command line's or its default."""
        name = parameter.name
        if name in self.words:
            return True
        if (stored := self.files.one(name)) is None:
            return parameter.has_default or any(other.dtype == name for other in self.spec.parameters)
        value = stored.value
        if isinstance(value, Tensor):
            if value.ndim > 1 or (parameter.kind != "ints" and value.numel() != 1):
                raise UsageError(f"{name} is declared {parameter.type_text}, but {stored} is {list(value.shape)}")
            value = _plain(stored, value).tolist() if parameter.kind == "ints" else _plain(stored, value).item()
        elif parameter.kind == "dtype" and isinstance(value, torch.dtype | str):
            value = sizes.dtype_of(str(value), str(stored))
        if parameter.kind == "int" and type(value) is not int and not (value is None and parameter.optional):
            raise UsageError(f"{stored} must be an int, but is of type {type(value).__name__}")
        self.known[name] = list(value) if isinstance(value, tuple) else value
        self.origins.append(f"{name} is {stored}")
        return True

    def _tensors(self, parameter: Parameter) -> bool:
        """Whether it has a value: the files', a random one that the command line describes, or None."""
        name, text = parameter.name, self.words.get(parameter.name)
        if parameter.optional and (text or "").lower() == "none":
            return True
        if parameter.kind == "list":
            items = self.files.several(name)
        else:
            items = [stored] if (stored := self.files.one(name)) and stored.value is not None else None
        if items is None:
            if text is not None:
                self.origins.append(f"{name} is random")
            elif parameter.optional:
                self.known[name] = None
            return text is not None or parameter.optional

        asked, shapes = sizes.tensor_word(parameter, text) if text is not None else (None, None)
        self.words.pop(name, None)
        types: list[TensorType] = []
        notes: list[str] = []
        for place, stored in enumerate(items):
            index = place if parameter.kind == "list" else None
            tensor = self.own[name, index] = self._typed(parameter, stored, asked, notes)
            types.append(TensorType(tuple(tensor.shape), DTYPES[tensor.dtype]))
        found = [list(each.shape) for each in types]
        if shapes is not None and shapes not in ([found, len(found)] if parameter.kind == "list" else found):
            actual = f"{len(found):,} items in {self.files} are {found[:_LISTED]}"
            actual = actual if parameter.kind == "list" else f"{items[0]} is {found[0]}"
            raise UsageError(f"{name} is given as {text}, but {actual}")
        self.known[name] = types if parameter.kind == "list" else types[0]
        shown = [*map(str, items[:_LISTED]), *[f"and {len(items) - _LISTED:,} more"] * (len(items) > _LISTED)]
        self.origins.append(f"{name} is {', '.join([*(shown or ['empty']), *dict.fromkeys(notes)])}")
        return True

    def _typed(self, parameter: Parameter, stored: StoredValue, asked: DType | None, notes: list[str]) -> Tensor:
        """In the dtype that the command line asks for, if it asks."""
        name, declared, value = parameter.name, parameter.dtype, stored.value
        if asked is None and isinstance(declared, str) and declared in self.words:
            asked = sizes.dtype_of(self.words[declared], declared)
        general = None if isinstance(declared, DType) else self.dtype
        if isinstance(value, RawItems):
            meant = asked or general or declared
            if not isinstance(meant, DType) or meant.itemsize != value.bits.itemsize:
                likely = DType.bf16 if value.bits.itemsize == 2 else DType.f8e4m3
                raise UsageError(
                    f"{stored} has raw {value.bits.itemsize}-byte items, with no dtype\n"
                    f"hint: say which they are, as in {name}={likely}"
                )
            return value.bits.view(TORCH_DTYPES[meant])
        tensor = _plain(stored, value)
        have = DTYPES.get(tensor.dtype)
        is_alike = general and (tensor.is_floating_point() or not general.is_float) and tensor.dtype != torch.bool
        asked = asked or (general if is_alike else None)
        if asked not in (None, have):
            notes.append(f"converted from {have or tensor.dtype}")
            return _converted(stored, tensor, asked)
        if have is None or (isinstance(declared, DType) and have is not declared):
            need = f"{name} is declared {declared}" if have else "topsc has no such dtype"
            cure = declared if isinstance(declared, DType) else DType.f32 if tensor.is_floating_point() else DType.i64
            hint = f"\nhint: {name}={cure} converts it" * (not tensor.is_complex())
            raise UsageError(f"{stored} is {have or tensor.dtype}, but {need}{hint}")
        return tensor

    def _cotangents(self, example: Example) -> dict[int, Tensor]:
        found = {}
        outputs = example.call.instance.graph.outputs
        for place, (name, output) in enumerate(zip(example.gradient_names[0], outputs, strict=True)):
            if name and (stored := self.files.one(name)):
                dtype, value = output.node.dtype, stored.value
                if isinstance(value, RawItems) and value.bits.itemsize == dtype.itemsize:
                    value = value.bits.view(TORCH_DTYPES[dtype])
                found[place] = tensor = _converted(stored, _plain(stored, value), dtype)
                shape = [extent.evaluate(example.call.values) for extent in output.node.shape]
                if list(tensor.shape) != shape:
                    raise UsageError(f"{stored} is {list(tensor.shape)}, but the result {output.name} is {shape}")
                self.origins.append(f"{name} is {stored}")
        return found


def _plain(stored: StoredValue, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise UsageError(f"{stored} must be a tensor, but is of type {type(value).__name__}")
    kinds = {"sparse": value.layout != torch.strided, "nested": value.is_nested, "quantized": value.is_quantized}
    for kind, holds in (kinds | {"meta": value.is_meta}).items():
        if holds:
            raise UsageError(f"{stored} is a {kind} tensor, but a kernel reads only dense values")
    return value.detach().resolve_neg()


def _converted(stored: StoredValue, tensor: Tensor, dtype: DType) -> Tensor:
    """With the same strides. A float may be rounded, but no value may be lost."""
    if tensor.dtype == TORCH_DTYPES[dtype]:
        return tensor
    refusal = f"{stored} is {DTYPES.get(tensor.dtype, tensor.dtype)}, and has values that {dtype} cannot hold"
    try:
        if tensor.is_complex():
            raise UsageError(refusal)
        found = laid_out_as(tensor, "cpu", TORCH_DTYPES[dtype])
        if dtype.is_float:
            wide = tensor.double()
            limit = torch.finfo(found.dtype).max * (1 + torch.finfo(found.dtype).eps / 4)
            is_lost = (wide.isfinite() & (wide.abs() > limit)).any()
        else:
            is_lost = (found.double() != tensor.double()).any()
    except RuntimeError:  # PyTorch has no arithmetic on packed dtypes
        raise UsageError(refusal) from None
    if is_lost:
        raise UsageError(refusal)
    return found
