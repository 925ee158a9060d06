"""A new primitive is in every table that needs it, and a new element-wise one is a single row."""

import ast
import inspect
import subprocess
import sys

import pytest

from topsc.bench import reference
from topsc.codegen.lower import lowering, strategies
from topsc.dsl.ir import graph, print_nodes, rebuilding
from topsc.dsl.primitives.reduce import GRADIENTS
from topsc.dsl.primitives.table import RULES
from topsc.reports import dependence
from topsc.runtime.launch import evaluate

PRIMITIVES = [each for each in graph.Node.__subclasses__() if each not in (graph.Input, graph.Constant, graph.Iota)]
STAGES = [print_nodes, lowering, evaluate, dependence, reference]
"""Those that have a case for each primitive."""
INSTEAD = {(lowering, graph.TopK): strategies, (lowering, graph.Custom): rebuilding}
"""These are rewritten before they are lowered. A `Custom` carries its own rule."""


@pytest.mark.parametrize("primitive", PRIMITIVES, ids=lambda primitive: primitive.__name__)
def test_no_table_lacks_a_primitive(primitive):
    def names(module):
        return {node.id for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.Name)}

    stages = [INSTEAD.get((module, primitive), module) for module in STAGES]
    stages = [module for module in stages if (module, primitive) != (dependence, graph.Map)]  # that is its default
    missing = [module.__name__ for module in stages if primitive.__name__ not in names(module)]
    assert missing + ["RULES"] * (primitive not in {*RULES, graph.Custom}) == []


def test_each_reduction_has_a_gradient():
    assert set(GRADIENTS) == graph.REDUCTIONS


def test_one_row_gives_a_builtin_with_its_gradients_on_every_backend():
    code = """
from topsc.dsl.elementwise import ELEMENTWISE, Elementwise
ELEMENTWISE["sinh"] = Elementwise(1, "floats", lambda g, y, x: g * (y * y + 1).sqrt(), in_kernels=("sh", "sh"))
ELEMENTWISE["hypot"] = Elementwise(2, "floats", lambda g, y, a, b: (g * a / y, g * b / y), in_kernels=("hyp", "hyp"))
from topsc.codegen.kernel.library import HELPERS
HELPERS["hyp"] = "def hyp(a, b):\\n    return tl.sqrt(a * a + b * b)"
HELPERS["sh"] = "def sh(x):\\n    return (tl.exp(x) - tl.exp(-x)) / 2"

import torch, topsc
op = topsc.loads("op f(x: [N], s: float) { return sinh(x) * sinh(s) + hypot(x, hypot(s, 4)) }").f
x = torch.randn(5, dtype=torch.float64, requires_grad=True)
for backend in ("torch", "interpret"):
    with topsc.backend(backend):
        torch.testing.assert_close(op(x, 3.0), torch.tensor(3.0).double().sinh() * x.sinh() + (x * x + 25).sqrt())
        assert torch.autograd.gradgradcheck(lambda x: op(x, 3.0), x)
assert "ex2" in op.inspect(x.float(), 3.0).forward[0].ptx
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
