"""Reads the calls to tune for from a command line, and asks for what an op cannot be exported without."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from topsc.cli import calls, sizes
from topsc.cli.errors import UsageError
from topsc.dsl.check.module import Module
from topsc.dsl.check.spec import Spec, TensorType
from topsc.dsl.semantics import hints
from topsc.dsl.semantics.promotion import DTYPE_NAMES
from topsc.export.variants import ranks
from topsc.export.variants.calls import VariantRequest, fixed_parameters


def read_requests(options: argparse.Namespace, module: Module) -> list[VariantRequest]:
    examples = calls.examples(options, large=True, module=module)
    specs = [example.spec for example in examples]
    for words in options.also:
        examples += _others(options, module, specs, words.split())
    orders = dict(map(_order, options.order))
    tensors = {p.name: None for spec in specs for p in spec.parameters if p.kind in ("tensor", "list")}
    for name in sorted(orders.keys() - tensors.keys()):
        hint = hints.closest(name, tensors) or f"the tensors are {', '.join(tensors) or 'none'}"
        raise UsageError(f"--order: no op has a tensor {name}\nhint: {hint}")

    requests, missing = [], []
    for example in examples:
        ranked = {name: _ranks(value) for name, value in example.arguments.items() if _ranks(value)}
        own = {name: order for name, order in orders.items() if ranked.get(name) == {len(order)}}
        request = VariantRequest(
            example.spec, example.arguments, own, examples[0].frozen.intersection(ranked), options.keep_rank
        )
        requests.append(request)
        missing += _missing(example, request)
    for name, order in orders.items():
        if not any(name in request.orders for request in requests):
            raise UsageError(
                f"--order: {name} does not have {len(order)} axes\nhint: give its shape, as in {name}=2x3x4"
            )
    if missing:
        raise UsageError(
            "\n    ".join(["some ops have different kernels for each rank, length or axis:", *dict.fromkeys(missing)])
            + "\nhint: add those words to the command, or name only the ops to export; --also adds a second choice"
        )
    return requests


def _others(
    options: argparse.Namespace, module: Module, specs: Sequence[Spec], words: list[str]
) -> list[calls.Example]:
    """The calls of one --also. Its words replace the command's own, or stand alone where they contradict the rest."""
    values = dict(word.split("=", 1) for word in words if "=" in word)
    named = {spec.name: spec for spec in specs}
    chosen, dtype = [], options.dtype
    for word in words:
        if word in named:
            chosen.append(named[word])
        elif "=" not in word:
            if word.removeprefix("torch.").replace("fp", "f", 1) not in DTYPE_NAMES:
                hint = hints.closest(word, named) or f"the ops being exported are {', '.join(named)}"
                raise UsageError(f"--also: {word} is not an op, a dtype or NAME=VALUE\nhint: {hint}")
            dtype = word
    chosen = chosen or [spec for spec in specs if not values or values.keys() & set(sizes.names(spec))]
    if unknown := [name for name in values if not any(name in sizes.names(spec) for spec in chosen)]:
        raise UsageError(f"--also: no op has the size or parameter {unknown[0]}")
    first = dict(word.split("=", 1) for word in options.words if "=" in word)

    def example(spec: Spec, given: dict[str, str]) -> list[calls.Example]:
        own = [f"{name}={text}" for name, text in given.items() if name in sizes.names(spec)]
        return calls.examples(argparse.Namespace(dtype=dtype, words=[spec.name, *own]), large=True, module=module)

    found = []
    for spec in chosen:
        try:
            found += example(spec, first | values)
        except UsageError:
            found += example(spec, values)
    return found


def _order(word: str) -> tuple[str, tuple[int, ...]]:
    name, _, text = word.partition("=")
    axes = text.split(",")
    if sorted(axes) != sorted(map(str, range(len(axes)))):
        raise UsageError(f"--order takes a tensor's axes from the outermost in memory, as in x=0,2,3,1, not {word!r}")
    return name, tuple(map(int, axes))


def _ranks(value: object) -> set[int]:
    return {len(item.shape) for item in (value if isinstance(value, list) else [value]) if isinstance(item, TensorType)}


def _missing(example: calls.Example, request: VariantRequest) -> list[str]:
    """What the graph depends on, where neither the command nor a default says what it is."""
    spec, arguments, needs = example.spec, example.arguments, []
    fixed = fixed_parameters(spec, example.call.instance).values()
    has_rank = sizes.ELLIPSIS in example.given
    for parameter in spec.parameters:
        name, value, text = parameter.name, arguments[parameter.name], example.given.get(parameter.name, "")
        is_tensor = parameter.kind in ("tensor", "list")
        shape = text.partition("[")[2] if text[:1].isalpha() else text
        has_shape = bool(shape) and not (parameter.kind == "list" and shape.isdecimal())
        has_rank |= has_shape and parameter.pattern is not None and parameter.pattern.ellipsis is not None
        if value is None:
            continue
        if is_tensor and parameter.pattern is None and not has_shape:
            shapes = ["x".join(map(str, item.shape)) for item in (value if isinstance(value, list) else [value])]
            needs.append(f"the rank of {name}: give its shape, as in {name}={','.join(shapes)}")
        elif parameter.kind == "list" and not shape:
            needs.append(f"the length of {name}, as in {name}={len(value)}")
        elif (parameter.kind in ("ints", "str") or name in fixed) and not text and not parameter.has_default:
            typical = ",".join(map(str, value)) if isinstance(value, list) else value
            what = "length" if parameter.kind == "ints" and name not in fixed else "value"
            needs.append(f"the {what} of {name}, as in {name}={typical}")
    axes = ranks.ellipsis(spec, arguments)
    if axes and not has_rank and (request.keeps_rank or request.orders or not ranks.flattened(spec, arguments)):
        needs.append(f"the rank of ...: give its sizes, as in ...={'x'.join(map(str, axes[1])) or '8'}")
    return [f"{spec.name} needs {need}" for need in needs]
