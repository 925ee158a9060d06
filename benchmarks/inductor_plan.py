"""What `torch.compile` would launch on an H100, worked out with no GPU: python benchmarks/inductor_plan.py

It reads a case's name from each line of its input, and answers with a line of JSON. It patches private parts of
torch 2.14 and needs a CUDA build of that, so run.py starts it as a process of its own. No kernel is compiled or run.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import workloads
from cases import Case

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
)


class Generated(Exception):
    """The source of both passes exists, and the call must go no further."""


@torch.no_grad()
def run_backward(outputs: Any, seeds: Any, keep: bool, create: bool, inputs: Any, *_: Any, **__: Any) -> Any:
    """Autograd's engine, in the same order. The native one asks the driver for streams."""
    pending, edge = defaultdict(dict), torch.autograd.graph.get_gradient_edge
    flow = [(edge(output)[:2], seed) for output, seed in zip(outputs, seeds, strict=True)]
    while True:
        for (node, slot), grad in flow:
            if node is not None and grad is not None:
                grad = grad.sum_to_size(node._input_metadata[slot].shape).to(node._input_metadata[slot].dtype)
                pending[node][slot] = pending[node][slot] + grad if slot in pending[node] else grad
        if not (node := max((n for n in pending if n.next_functions), key=lambda n: n._sequence_nr(), default=None)):
            return tuple(pending[edge(t).node].get(0) for t in inputs)
        grads = node(*map(pending.pop(node).get, range(len(node._input_metadata))))
        flow = list(zip(node.next_functions, grads if isinstance(grads, tuple) else [grads], strict=False))


@contextmanager
def pretend_h100() -> Iterator[None]:
    """Constant folding would need the GPU, so it is off; so are the caches, which would skip the work being timed."""

    def properties(*_: Any) -> Any:
        return H100

    def yes(**_: Any) -> bool:
        return True

    interface = "torch._dynamo.device_interface.CudaInterface"
    with (
        patch("torch.autograd._engine_run_backward", run_backward),
        patch("torch.cuda.get_device_properties", properties),
        patch(f"{interface}.Worker.get_device_properties", properties),
        patch.multiple(interface, get_device_properties=properties, is_available=yes, is_bf16_supported=yes),
        patch("torch.utils._triton.triton_hash_with_backend", str),
        patch("torch._inductor.scheduler.has_triton", yes),  # it remembers its first answer
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1, joint_graph_constant_folding=False),
        torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
    ):
        yield


@contextmanager
def planning() -> Iterator[tuple[list[Any], list[tuple[Any, Any]]]]:
    """Inductor stops once it has a graph's source. Gives the graphs, and each kernel with its graph."""
    from torch._inductor.codegen.triton_combo_kernel import ComboKernel, TritonKernel, V

    graphs, kernels = [], []

    def stop(*_: Any) -> None:
        raise Generated

    def generate(graph: Any) -> Any:
        graph.codegen()
        graphs.append(graph)
        return SimpleNamespace(call=stop)

    def spying(kind: Any) -> Any:
        call_kernel = kind.call_kernel

        def spy(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            kernels.append((V.graph, kernel))
            return call_kernel(kernel, *args, **kwargs)

        return patch.object(kind, "call_kernel", spy)

    with (
        pretend_h100(),
        patch("torch._inductor.graph.GraphLowering.compile_to_module", generate),
        spying(TritonKernel),
        spying(ComboKernel),
    ):
        yield graphs, kernels


def plan(case: Case, sizes: tuple[int, ...]) -> dict[str, Any]:
    """The bytes of each launch of each pass, and the seconds of tracing, scheduling and writing the source."""
    from inductor_bytes import extern_bytes, launches, read_again
    from torch._inductor.virtualized import V

    with torch._subclasses.FakeTensorMode():
        arguments = case.arguments(sizes, torch.bfloat16, "cuda:0")
    with planning() as (graphs, kernels), suppress(Generated):
        torch.compiler.reset()
        start = time.perf_counter()
        torch.compile(case.reference, fullgraph=True, dynamic=False)(**arguments)
    seconds = time.perf_counter() - start
    moved: tuple[list[int], list[int]] = ([], [])
    again = 0
    for graph, kernel in kernels:
        with V.set_graph_handler(graph):
            moved[graph.is_backward].extend(launches(kernel))
            again += read_again(kernel)
    for graph in graphs:
        with V.set_graph_handler(graph):
            moved[graph.is_backward].extend(extern_bytes(graph))
    return {"passes": moved, "again": again, "seconds": seconds}


def missing() -> str | None:
    """Why nothing can be planned here, if that is so."""
    if torch.__version__.startswith("2.14.") and torch.version.cuda:
        return None
    return f"it needs a CUDA build of torch 2.14, not {torch.__version__}"


def main() -> int:
    if reason := missing():
        print(json.dumps({"failure": reason}), flush=True)
        return 1
    with redirect_stdout(sys.stderr):  # a process's first compilation also imports most of Inductor
        plan(workloads.ALL["add_rms_norm"], workloads.ALL["add_rms_norm"].small)
    print(json.dumps({"torch": str(torch.__version__)}), flush=True)
    for line in sys.stdin:
        try:
            with redirect_stdout(sys.stderr):
                answer = plan(workloads.ALL[line.strip()], workloads.ALL[line.strip()].full)
        except Exception as failure:
            answer = {"failure": f"{type(failure).__name__}: {failure}"}
        print(json.dumps(answer), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
