"""The distinct bytes that one of Inductor's kernels reads and writes, from its loop bodies. It needs torch 2.14."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from math import prod
from typing import Any
from unittest.mock import patch

import numpy as np
import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V

from topsc.codegen.cost.model import missed
from topsc.codegen.cost.target import TARGETS

NUMPY = dict(
    lt=np.less,
    ge=np.greater_equal,
    eq=np.equal,
    and_=np.logical_and,
    logical_and=np.logical_and,
    FloorDiv=np.floor_divide,
    ModularIndexing=lambda x, divisor, modulus: x // divisor % modulus,
)


class Footprint:
    """An Inductor ops handler that collects one kernel's accesses, each as an index and the masks around it."""

    def __init__(self, nodes: list[Any]) -> None:
        self.ranges, self.masks, self.accesses = {}, [], defaultdict(set)
        with V.set_ops_handler(self):
            for node in nodes:
                node._body(*[[self.indirect_indexing(None, n) for n in sizes] for sizes in node._body.sizes])

    def indirect_indexing(self, value: Any, size: int, *_: Any) -> sympy.Symbol:
        self.ranges[symbol := sympy.Symbol(f"v{len(self.ranges)}", integer=True)] = int(size)  # takes every value
        return symbol

    def masked(self, mask: sympy.Expr, body: Any, other: Any) -> None:
        with patch.object(self, "masks", [*self.masks, mask]):
            body()

    def __getattr__(self, op: str) -> Any:
        def apply(*args: Any, **_: Any) -> Any:
            if op in ("load", "store", "store_reduction"):
                self.accesses[op == "load", args[0]].add((sympy.expand(args[1], identity=True), *self.masks))
            elif op in ("index_expr", "value_expr", "constant", "to_dtype") and isinstance(args[0], (int, sympy.Expr)):
                return sympy.expand(1 * args[0], identity=True)
            elif op in NUMPY and all(isinstance(arg, sympy.Expr) for arg in args):
                return sympy.Function(op)(*args)
            return (None,) * 3  # data, in as many parts as a reduction can have

        return apply

    def distinct(self, accesses: set[tuple[sympy.Expr, ...]]) -> int:
        marks = np.zeros(0, bool)
        for index, *masks in accesses:  # enumerate masked and non-affine variables; a strided view covers the others
            hard = list(set().union(*(term.free_symbols for term in [*masks, *index.atoms(sympy.Function)])))
            flipped = [v for v in index.free_symbols - set(hard) if index.coeff(v) < 0]
            index = sympy.expand(index.subs({v: self.ranges[v] - 1 - v for v in flipped}))
            easy = sorted(index.free_symbols - set(hard), key=lambda v: -index.coeff(v))
            shape, strides = [self.ranges[v] for v in easy], [int(index.coeff(v)) for v in easy]
            if len(accesses) == 1 and not hard:
                return prod(shape)
            evaluate = sympy.lambdify(hard, [index.subs({v: 0 for v in easy}), *masks], [NUMPY, "numpy"])
            starts, *live = np.broadcast_arrays(*evaluate(*np.ix_(*(np.arange(self.ranges[v]) for v in hard))))
            count = (starts := starts[np.all(live, 0)]).max(initial=0) + 1
            marks = np.pad(
                marks, (0, max(0, count + sum(s * (n - 1) for n, s in zip(shape, strides, strict=True)) - len(marks)))
            )
            np.ndarray([count, *shape], bool, marks, strides=[1, *strides])[starts] = True
        return int(np.count_nonzero(marks))


def _footprint(kernel: Any) -> Footprint:
    return Footprint([node for part in _parts(kernel) for node in part.features.scheduler_nodes()])


def _parts(kernel: Any) -> list[Any]:
    return getattr(kernel, "sub_kernels", [kernel])


def read_again(kernel: Any) -> int:
    """The bytes that its later loops over a row fetch from DRAM, by the model that topsc's own plans are held to.

    Inductor picks its blocks on the GPU, so it is given the best for the cache: one row at a time on each processor.
    """
    total, target = 0, TARGETS["sm_90"]
    for part in _parts(kernel):
        loops = re.findall(r"^( *)for r\d+_offset in .*\n((?:\1 .*\n)+)", part.body.getvalue(), re.M)
        times = Counter(pointer for _, loop in loops for pointer in set(re.findall(r"tl\.load\((\w+)", loop)))
        if max(times.values(), default=0) > 1:
            seen, again = _footprint(part), []
            for (is_load, name), accesses in seen.accesses.items():
                pointer = getattr(part.args.inplace_buffers.get(name), "inner_name", part.args.input_buffers.get(name))
                if is_load and times[pointer] > 1:
                    again.append((seen.distinct(accesses) * V.graph.get_dtype(name).itemsize, times[pointer] - 1))
            between = sum(size for size, _ in again) * min(1, target.processors / int(part.features.numel))
            total += int(missed(between, target) * sum(size * count for size, count in again))
    return total


def launches(kernel: Any) -> list[int]:
    """The bytes of the kernel, and of each launch that finishes its partial sums.

    It leaves out buffers that stay in registers, and reads of what the same kernel wrote.
    """
    seen = _footprint(kernel)
    unstored = V.graph.removed_buffers | V.graph.inplaced_to_remove
    total = sum(
        seen.distinct(accesses) * V.graph.get_dtype(name).itemsize
        for (load, name), accesses in seen.accesses.items()
        if ((False, name) not in seen.accesses if load else name not in unstored)
    )
    partials, after = sum(int(w.count) * w.dtype.itemsize for w in kernel.args.workspace_args), []
    for partial in (sums := getattr(kernel, "saved_partial_accumulate", [])):  # mix-order reductions end in .sum().to()
        count, width = int(V.graph.get_numel(partial.buffer_name)), V.graph.get_dtype(partial.buffer_name).itemsize
        after += [partials // len(sums) + 4 * count] + [(4 + width) * count] * (width != 4)
    return [total + partials, *after]


def extern_bytes(graph: Any, counts: Callable[[Any], bool] = lambda op: True) -> list[int]:
    """The bytes of each op that it leaves to ATen, taken as one launch that touches each tensor once.

    Of a tensor that it writes in place, it touches no more than the largest of the others.
    """

    def sizes(nodes: list[Any]) -> list[int]:
        return [int(node.get_numel()) * node.get_dtype().itemsize for node in nodes if node.has_tensor_output()]

    moved = []
    for op in (node.node for node in graph.scheduler.nodes if node.is_extern()):
        if not isinstance(op, ir.MultiOutput) and counts(op):
            written = [x for x in op.inputs if x.get_name() in op.get_mutation_names()]
            others = sizes([x for x in op.inputs if x not in written] + list(getattr(op, "outputs", None) or [op]))
            moved.append(sum(others) + sum(min(size, max(others)) for size in sizes(written)))
    return moved
