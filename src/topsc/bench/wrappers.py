"""The calls that an op's host time is held against. They allocate and launch, and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition  # type: ignore[import-untyped]

from topsc.api.ops import Op
from topsc.bench.workload import Contender, bound, defined, header, input_expressions, inspected, tensors
from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, Pointer, PointerTable, SizeTable
from topsc.codegen.lower.buffers import Buffer, View
from topsc.codegen.plan import Launch
from topsc.dsl.symbolic.sizes import Shape
from topsc.reports.inspection import Pass
from topsc.runtime.host import private
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch.kernels import TritonKernel, function_of


def launch_nothing(*arguments: Any) -> None:
    pass


def hand_written(op: Op, given: Sequence[Any], arch: str, bare: bool) -> Contender:
    """The least that a person would write around the op's kernels: no check, and every size a literal.

    It launches with `kernel[grid](...)`, or if `bare` hands addresses straight to the launcher. Where gradients are
    wanted, it is an `autograd.Function`.
    """
    report = inspected(op, given, arch)
    body = _Body(report.forward_pass, bare)
    call = bound(op, given)
    inputs = ", ".join(text or "torch.randint(2**62, ())" for text in input_expressions(op, call))
    parameters = ", ".join(body.names[buffer] for buffer in report.forward_pass.plan.inputs)
    results = "".join(f"{result}, " for result in body.results[: len(call.instance.graph.outputs)])
    if report.backward_pass is None:
        lines = [header("call", op), *([f"    {parameters}, = {inputs},"] if inputs else [])]
        return defined(
            "call", [*lines, *(f"    {line}" for line in body.lines), f"    return ({results})"], body.globals
        )
    read = {getattr(node, "name", None) for node in report.backward_pass.graph.nodes()}
    saved = ", ".join(name for buffer, name in body.names.items() if buffer.name in read)
    statements = [*body.lines, f"ctx.save_for_backward({saved})", f"return ({results})"]
    lines = ["class Wrapper(torch.autograd.Function):", "    @staticmethod", f"    def forward(ctx, {parameters}):"]
    lines += [f"        {statement}" for statement in statements]
    return defined("call", [*lines, header("call", op), f"    return Wrapper.apply({inputs})"], body.globals)


class _Body:
    """The statements that run a pass."""

    def __init__(self, side: Pass, bare: bool) -> None:
        self.values, self.bare = side.values, bare
        self.names = {buffer: f"b{place}" for place, buffer in enumerate(side.plan.inputs)}
        self.globals: dict[str, Any] = {"launch": launch_nothing}
        self.lines: list[str] = []
        for launch in side.plan.launches:
            if programs := launch.programs.evaluate(self.values):
                self.launch(launch, programs)
        self.results = [self.tensor(result) for result in side.plan.results]

    def sizes(self, sizes: Shape) -> tuple[int, ...]:
        return tuple(size.evaluate(self.values) for size in sizes)

    def tensor(self, buffer: Buffer | View) -> str:
        layout = f"{self.sizes(buffer.shape)}, {self.sizes(buffer.strides)}"
        if isinstance(buffer, View):
            return f"{self.tensor(buffer.base)}.as_strided({layout}, {buffer.offset.evaluate(self.values)})"
        if buffer not in self.names:
            self.names[buffer] = f"b{len(self.names)}"
            self.lines.append(
                f"{self.names[buffer]} = torch.empty_strided({layout}, dtype={TORCH_DTYPES[buffer.dtype]})"
            )
        return self.names[buffer]

    def launch(self, launch: Launch, programs: int) -> None:
        address = ".data_ptr()" * self.bare
        arguments = []
        for parameter in launch.parameters:
            match parameter:
                case Pointer(_, buffer, _):
                    arguments.append(self.tensor(buffer) + address)
                case PointerTable(_, buffers):
                    addresses = ", ".join(f"{self.tensor(buffer)}.data_ptr()" for buffer in buffers)
                    arguments.append(f"torch.tensor([{addresses}]){address}")
                case SizeTable(_, entries, _):
                    arguments.append(self.hold(torch.tensor(self.sizes(entries))) + address)
                case Integer(_, size, _, _):
                    arguments.append(str(size.evaluate(self.values)))
                case Float():
                    arguments.append("1.0")
                case Constexpr(_, value):
                    arguments.append(str(value))
        start = f"launch({programs}, 1, 1, " if self.bare else f"{self.hold(_empty_kernel(launch))}[({programs},)]("
        self.lines.append(f"{start}{', '.join(arguments)})")

    def hold(self, value: Any) -> str:
        name = f"held{len(self.globals)}"
        self.globals[name] = value
        return name


def _empty_kernel(launch: Launch) -> Any:
    """It has the launch's signature, which is all that the host's time depends on, and compiles at once."""
    names = [f"a{i}" + ": tl.constexpr" * isinstance(each, Constexpr) for i, each in enumerate(launch.parameters)]
    source = f"import triton\nimport triton.language as tl\n\n@triton.jit\ndef empty({', '.join(names)}):\n    pass\n"
    return triton.jit(function_of(TritonKernel("empty", source, (), ())).fn)  # a new one, bound to no earlier driver


def compiled(reference: Contender) -> Contender:
    """`torch.compile`, with the least that Inductor's code could do in its place: allocate, and launch once, bare.

    Dynamo's guards and AOTAutograd's wrappers are real, so its time is a lower bound on that of a compiled call.
    """
    from torch._dynamo.backends.common import aot_autograd

    torch.compiler.reset()
    compiler = aot_autograd(fw_compiler=_allocating, partition_fn=min_cut_rematerialization_partition)
    return torch.compile(reference, backend=compiler, dynamic=False)


def _allocating(module: torch.fx.GraphModule, examples: Any) -> Contender:
    inputs = module.graph.find_nodes(op="placeholder")
    names = {node: f"b{place}" for place, node in enumerate(inputs)}
    lines = [f"def run({', '.join(names.values())}):"]
    (outputs,) = module.graph.output_node().args
    for node in outputs:  # type: ignore[union-attr]
        if isinstance(node, torch.fx.Node) and node not in names:
            (like,) = tensors(node.meta["val"])
            names[node] = f"b{len(names)}"
            lines.append(f"    {names[node]} = allocate({tuple(like.shape)}, {like.stride()}, {like.dtype})")
    lines.append(f"    launch({', '.join(f'{name}.data_ptr()' for name in names.values())})")
    lines.append(f"    return [{', '.join(names.get(node, repr(node)) for node in outputs)}]")  # type: ignore
    allocate = private.find(
        "torch._C._dynamo.guards:_empty_strided_cpu",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
    )
    return make_boxed_func(defined("run", lines, {"launch": launch_nothing, "allocate": allocate}))
