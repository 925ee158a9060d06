"""`topsc run --save`: what a run worked out, by name, in a file that is none of the command's inputs."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from topsc.cli import files
from topsc.cli.calls import Example
from topsc.cli.errors import UsageError
from topsc.dsl.check.module import Module
from topsc.reports.figures import counted

if TYPE_CHECKING:
    from torch import Tensor

    from topsc.accuracy.answers import Answers
    from topsc.accuracy.comparing import Trial


def refuse_losses(options: argparse.Namespace, module: Module) -> None:
    """Refuses a destination that cannot be written, or whose content would be missed."""
    from topsc.cli import tensor_files

    path = options.save
    files.refuse_specs(path, options.file, module)
    files.refuse_inputs(path, options.inputs)
    tensor_files.format_of(path)
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(os.path.dirname(path) or os.curdir):
        raise UsageError(f"cannot write {path}: its folder does not exist")
    if os.path.lexists(path) and not options.force:
        raise UsageError(f"{path} exists\nhint: add --force to replace it")


def named(example: Example, trial: Trial, answers: Answers) -> dict[str, Tensor]:
    """The results and gradients, and all that was drawn at random for them, under the keys that `--inputs` reads."""
    instance = example.call.instance
    outputs = instance.graph.outputs
    incoming, outgoing = example.gradient_names
    gradients = {name: x for name, x in zip(outgoing, answers[len(outputs) :], strict=True) if x is not None}
    found = {
        source.parameter + ("" if source.index is None else f".{source.index}"): tensor
        for source, tensor in zip(instance.sources, trial.inputs, strict=True)
        if source.parameter and (source.parameter, source.index) not in example.own
    }
    for place, (name, cotangent) in enumerate(zip(incoming, trial.cotangents, strict=True)):
        if name and gradients and place not in example.cotangents:
            found[name] = cotangent
    return found | {output.name: y for output, y in zip(outputs, answers, strict=False) if y is not None} | gradients


def save(options: argparse.Namespace, module: Module, by_op: Mapping[str, Mapping[str, Tensor]]) -> str:
    """Writes the file, and gives a sentence on it."""
    from topsc.cli import tensor_files

    path = options.save
    tensors = {f"{op}." * (len(by_op) > 1) + key: x for op, each in by_op.items() for key, x in each.items()}
    data = tensor_files.encoded(path, tensors)
    refuse_losses(options, module)  # again, since a file may have appeared meanwhile
    files.write_atomically(path, data)
    note = " NumPy has no bf16 or fp8, so those are there as f32." * tensor_files.widened(path, tensors)
    return f"Saved {counted(len(tensors), 'tensor')} in {path}.{note}"
