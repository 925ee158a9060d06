"""Plans written by hand, which test the runtime apart from the compiler."""

from types import SimpleNamespace

import torch

from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, Pointer, PointerTable, SizeTable
from topsc.codegen.lower.buffers import Buffer
from topsc.codegen.plan import Plan
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula
from topsc.dsl.symbolic.sizes import ONE, size, symbol
from topsc.runtime.launch.launched import Launched
from topsc.runtime.launch.machines import machine_for

HEAD = "import triton\nimport triton.language as tl\n\n\n"
N = symbol("N")
CPU = torch.device("cpu")


def launch(name, source, parameters, programs, checks=False):
    fields = dict(source=HEAD + source, parameters=parameters, programs=programs, checks_indices=checks)
    return SimpleNamespace(name=name, options={"num_warps": 4}, **fields)


def vector(name, dtype, given=False, extent=N):
    return Buffer(name, dtype, (extent,), (ONE,), given)


def scale(source=DType.f32, result=DType.f32, multiple=1):
    """out = x * (2 * factor), by way of a helper."""
    x, out = vector("x", source, True), vector("out", result)
    text = """@triton.jit
def times(x, factor):
    return x.to(tl.float32) * factor


@triton.jit
def scale(x_ptr, out_ptr, N, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, times(tl.load(x_ptr + i, i < N), factor), i < N)
"""
    parameters = (
        Pointer("x_ptr", x, True),
        Pointer("out_ptr", out, True),
        Integer("N", N, multiple),
        Float("factor", Formula("*", (2, FloatSymbol("factor")))),
        Constexpr("BLOCK", 1024),
    )
    return Plan((x,), (out,), (), (launch("scale", text, parameters, N.ceildiv(1024)),))


def lookup():
    """out[i] = x[index[i]], with a device assertion."""
    x, index, out = vector("x", DType.f32, True), vector("index", DType.i64, True), vector("out", DType.f32)
    text = """@triton.jit
def lookup(x_ptr, index_ptr, out_ptr, N):
    i = tl.arange(0, 16)
    index = tl.load(index_ptr + i, i < N, 0)
    tl.device_assert(index < N, "lookup: an index is out of range")
    tl.store(out_ptr + i, tl.load(x_ptr + index, index < N), i < N)
"""
    pointers = [Pointer(f"{buffer.name}_ptr", buffer, False) for buffer in (x, index, out)]
    return Plan((x, index), (out,), (), (launch("lookup", text, (*pointers, Integer("N", N)), ONE, True),))


def totals(count):
    """out[k] = the sum of the first k + 1 elements of input k, through both kinds of table."""
    xs, out = (
        tuple(vector(f"x{k}", DType.f32, True) for k in range(count)),
        vector("out", DType.f32, False, size(count)),
    )
    text = """@triton.jit
def totals(addresses, lengths, out_ptr):
    k = tl.program_id(0)
    x_ptr = tl.load(addresses + k).to(tl.pointer_type(tl.float32))
    i = tl.arange(0, 16)
    tl.store(out_ptr + k, tl.load(x_ptr + i, i < tl.load(lengths + k), 0.0).sum(0))
"""
    lengths = SizeTable("lengths", tuple(size(k + 1) for k in range(count)), False)
    parameters = (PointerTable("addresses", xs), lengths, Pointer("out_ptr", out, True))
    return Plan(xs, (out,), (), (launch("totals", text, parameters, size(count)),))


def ready(plan, backend, length, machine=None):
    return Launched(plan, {"N": length}, CPU, machine or machine_for(backend, CPU), ("factor",))
