"""Writes a job out in the graph that is being traced, so that the graph runs without topsc.

AOTInductor asks for that, and so does `run_decompositions(decompose_custom_triton_ops=True)`. Launches become calls of
Triton kernels, and the `torch` backend becomes PyTorch's ops. Nothing will check a guard, so none is made.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from topsc.codegen import planner
from topsc.codegen.cost.target import Target
from topsc.codegen.kernel.ir import Assignment, Statement
from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, Pointer
from topsc.codegen.kernel.tiles import infix, intrinsic, load, name, type_of
from topsc.codegen.lower.buffers import Buffer
from topsc.codegen.plan import Launch, Plan
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.rebuilding import resized, values_only
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import size
from topsc.runtime.host import private
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch import machines
from topsc.runtime.launch.evaluate import evaluate
from topsc.runtime.launch.kernels import TritonKernel, function_of
from topsc.runtime.launch.prepared import Floats
from topsc.runtime.launch.unguarded import Unguarded
from topsc.runtime.programs.programs import Job, Tensors

_HOLD = TritonKernel(
    "hold",
    "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"
    "def hold(written_ptr, read_ptr):\n    tl.store(written_ptr, tl.load(read_ptr))\n",
    (),
    (),
)
"""It runs on no programs. Inductor would drop a clone of a written tensor, unless something reads it later."""


def write_out(job: Job, inputs: Tensors, floats: Floats, results: Tensors) -> None:
    """Fills the results of a job, and writes the inputs that it changes."""
    if job.backend == "torch" or (job.backend is None and job.device.type != "cuda"):
        graph = job.program.graph
        made = evaluate(values_only(graph), inputs, job.with_floats(floats), job.device)
        changed = [value.clone() for value in made[len(results) :]]  # each may be a view of what another replaces
        targets = [*results, *(inputs[place] for place in job.program.mutated)]
        for target, value in zip(targets, [*made[: len(results)], *changed], strict=True):
            target.copy_(value)
        return
    job = job.of(job.program.writing()).measured([*inputs, *results])
    plan = _plan(job, machines.machine_for("triton", job.device).target)
    numbers = Unguarded(job.with_floats(floats))
    tensors: dict[Any, Tensor] = dict(zip((*plan.inputs, *plan.results), (*inputs, *results), strict=False))
    for buffer in plan.scratch:
        shape, strides = ([*map(numbers.size, sizes)] for sizes in (buffer.shape, buffer.strides))
        tensors[buffer] = torch.empty_strided(shape, strides, dtype=TORCH_DTYPES[buffer.dtype], device=job.device)
    for launch in plan.launches:
        _launch(launch, tensors, numbers, job.device)
    written = {inputs[place].dtype: inputs[place] for place in job.program.mutated}
    for place, tensor in enumerate(inputs):
        if tensor is not None and tensor.dtype in written and place not in job.program.mutated:
            torch.library.wrap_triton(function_of(_HOLD))[(0,)](written[tensor.dtype], tensor)


def _plan(job: Job, target: Target) -> Plan:
    """The usual plan if all sizes are static, and else one for the static sizes and any values of the others."""
    hints = {key: private.hint(value) for key, value in job.values.items()}
    static = {key: value for key, value in job.values.items() if type(value) is int}
    graph, is_static = job.program.graph, len(static) == len(hints)
    if not is_static:
        symbols = {
            each for node in (*graph.inputs, *graph.nodes()) for extent in node.shape for each in extent.symbols()
        }
        graph = resized(values_only(graph), {each: size(static[each.name]) for each in symbols if each.name in static})
    out = frozenset(output.name for output in graph.results)
    plan = planner.plan(graph, Facts(hints, general=not is_static), target, out, private.is_deterministic())
    if any(launch.kernel.tables for launch in plan.launches):  # no graph can hold a table of addresses
        return _plan(job, replace(target, branches=sys.maxsize))
    return plan


def _launch(launch: Launch, tensors: dict[Buffer, Tensor], numbers: Unguarded, device: torch.device) -> None:
    """Inductor picks its own types for numbers, and has none for a symbolic float. So the kernel restates them."""
    if isinstance(programs := numbers.size(launch.programs), int) and not programs:
        return
    arguments: dict[str, Any] = {}
    restated: list[Statement] = []
    in_memory: set[str] = set()
    for parameter in launch.parameters:
        given = name(parameter.name)
        match parameter:
            case Pointer(own, buffer):
                is_bits = buffer.dtype in (DType.f8e4m3, DType.f8e5m2)
                arguments[own] = tensors[buffer].view(torch.uint8) if is_bits else tensors[buffer]
            case Constexpr(own, constant):
                arguments[own] = constant
            case Integer(own, value, multiple, wide):
                arguments[own] = numbers.size(value)
                given = intrinsic("cast", given, type_of(DType.i64 if wide else DType.i32))
                given = infix(infix(given, "//", multiple), "*", multiple) if multiple > 1 else given
                restated.append(Assignment((own,), given))
            case Float(own, number, wide):
                dtype = DType.f64 if wide else DType.f32
                arguments[own] = torch.sym_float(numbers.number(number))
                if not isinstance(arguments[own], float):
                    arguments[own] = torch.full((1,), arguments[own], dtype=TORCH_DTYPES[dtype], device=device)
                    given = load(own, given)
                    in_memory.add(own)
                restated.append(Assignment((own,), intrinsic("cast", given, type_of(dtype))))
    *pieces, entry = launch.kernel.functions
    declared = tuple(replace(each, dtype=None) if each.name in in_memory else each for each in entry.parameters)
    entry = replace(entry, parameters=declared, body=(*restated, *entry.body))
    kernel = TritonKernel.of(replace(launch, kernel=replace(launch.kernel, functions=(*pieces, entry))))
    torch.library.wrap_triton(function_of(kernel))[(programs,)](**arguments, **dict(kernel.options))
