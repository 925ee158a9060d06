"""Runs an op's kernels on a draw of inputs, and measures each result and gradient against float64.

The reference shares only the front end with the kernels: it is the graph as written, before any rewrite, run as
PyTorch ops, and its gradients come from PyTorch's autograd. Only where an op gives its own are they derived.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from topsc.accuracy import errors
from topsc.accuracy.answers import Answers, with_gradients
from topsc.accuracy.errors import Comparison
from topsc.api.ops import Op
from topsc.dsl.check.spec import Call, Spec
from topsc.dsl.ir.algebra import cast
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Constant, Custom, Graph, Input, Map, Node, topological
from topsc.dsl.ir.rebuilding import rewritten
from topsc.dsl.transforms.gradients import backward
from topsc.grammar.errors import TopsError
from topsc.runtime.host import backends
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch.evaluate import evaluate


def drawn(
    spec: Spec, call: Call, draw: Callable[..., dict[str, Any]], device: str, cotangents: Mapping[int, Tensor]
) -> Trial:
    """`draw` makes the call's arguments. The cotangents that are not given, by their result's place, are random."""
    try:
        trial = Trial(spec, call, draw(device, positive=False), device, cotangents)
        if trial.nans():  # a logarithm or a root says more on inputs for which it is defined
            trial = min(trial, Trial(spec, call, draw(device, positive=True), device, cotangents), key=Trial.nans)
    except (IndexError, RuntimeError) as error:
        if not isinstance(error, IndexError) and "ZeroDivision" not in str(error):
            raise
        raise TopsError(f"{spec.name} is not defined on the random inputs that were drawn: {error}") from None
    return trial


def compare(trial: Trial, answers: Answers) -> dict[str, list[Comparison]]:
    """The results under `forward`, and the gradients under `backward`."""
    graph = trial.instance.graph
    names = [output.name for output in graph.outputs] + [f"d_{node.name}" for node in graph.inputs]
    passes: dict[str, list[Comparison]] = {"forward": [], "backward": []}
    for place, (got, want) in enumerate(zip(answers, trial.exact, strict=True)):
        if got is None and want is None:
            continue
        is_result = place < len(graph.outputs)
        found = errors.measured(names[place], trial.nodes[place].dtype, got, want, trial.limit(place))
        if errors.is_near_miss(found):
            found = errors.excused(found, trial.pytorchs_error(place))
        passes["forward" if is_result else "backward"].append(found)
    return passes


class Trial:
    """One draw of inputs and cotangents. `nodes` has the value that each of its answers is, or is the gradient of."""

    def __init__(
        self, spec: Spec, call: Call, arguments: dict[str, Any], device: str, cotangents: Mapping[int, Tensor]
    ) -> None:
        self.spec, self.call, self.arguments, self.device, self.instance = spec, call, arguments, device, call.instance
        torch.manual_seed(0)
        seed = torch.randint(2**62, (), device=device)  # the one that the op will draw
        given = [(self.arguments.get(source.parameter or "", seed), source.index) for source in self.instance.sources]
        self.inputs = [value if index is None else value[index] for value, index in given]
        results = [output.node for output in self.instance.graph.outputs]
        self.nodes = [*results, *self.instance.graph.inputs]
        self.cotangents = [cotangents.get(at, self._cotangent(node)).to(device) for at, node in enumerate(results)]
        self.exact = self.reference(lambda dtype: DType.f64)

    def _cotangent(self, node: Node) -> Tensor:
        shape = [extent.evaluate(self.call.values) for extent in node.shape]
        return torch.randn(shape, device=self.device).to(TORCH_DTYPES[node.dtype])

    def limit(self, place: int) -> float:
        graph, node = self.instance.graph, self.nodes[place]
        return errors.limit(node.dtype, topological([node]) if place < len(graph.outputs) else graph.nodes())

    def pytorchs_error(self, place: int) -> float:
        """That of the same graph in the dtypes that kernels work in."""
        return errors.measured("", self.nodes[place].dtype, self._as_kernels_work[place], self.exact[place], 0).error

    @functools.cached_property
    def _as_kernels_work(self) -> Answers:
        return self.reference(lambda dtype: dtype.wide)

    def nans(self) -> int:
        return sum(int(tensor.isnan().sum()) for tensor in self.exact if tensor is not None)

    def reference(self, carried: Callable[[DType], DType]) -> Answers:
        graph = _retyped(self.instance.graph, carried)
        updates = graph.updates
        inputs = [
            tensor.detach().to(TORCH_DTYPES[node.dtype], copy=node in updates).requires_grad_(tensor.requires_grad)
            for tensor, node in zip(self.inputs, graph.inputs, strict=True)
        ]
        results = evaluate(graph, inputs, self.call.values, self.device)
        results = [
            y.detach() if output.alias == "into" else y for y, output in zip(results, graph.outputs, strict=True)
        ]
        if not any(isinstance(node, Custom) for node in graph.nodes()):
            return with_gradients(results, inputs, self.cotangents)
        wanted = [node.name for node, tensor in zip(graph.inputs, inputs, strict=True) if tensor.requires_grad]
        derived = backward(graph, wanted, range(len(results)))
        with torch.no_grad():
            seeds = [g.to(y) for g, y in zip(self.cotangents, results, strict=True)]
            found = evaluate(derived.graph, [*inputs, *seeds], self.call.values, self.device)
        places = (derived.gradients.get(node.name) for node in graph.inputs)
        return [*(y.detach() for y in results), *(None if place is None else found[place] for place in places)]

    def kernels(self, backend: str) -> Answers:
        torch.manual_seed(0)
        changed = self.spec.definition.signature.mutable
        arguments = {name: copy.deepcopy(value) if name in changed else value for name, value in self.arguments.items()}
        with backends.backend(backend):
            returned = Op(self.spec)(**arguments)
        results = self.instance.results
        outputs: dict[int, Tensor] = {}
        for item, value in zip(results.items, returned if results.is_tuple else [returned], strict=False):
            if item.outputs:
                outputs.update(zip(item.outputs, value if item.kind == "list" else [value], strict=True))
        stored = tree_leaves([arguments[name] for name in changed if arguments[name] is not None])
        return with_gradients([*(outputs[place] for place in sorted(outputs)), *stored], self.inputs, self.cotangents)


def _retyped(graph: Graph, carried: Callable[[DType], DType]) -> Graph:
    """The graph with every float in the dtype that `carried` gives for it. A `cast` still rounds."""

    retyped_rule = functools.cache(lambda rule: _retyped(rule, carried))

    def retyped(old: Node, node: Node) -> Node:
        if isinstance(node, Custom):
            return Custom(node.x, node.args, retyped_rule(node.rule), node.number)
        if isinstance(node, Map) and node.op == "bitcast":
            node = Map("bitcast", (cast(node.args[0], old.operands[0].dtype),), node.dtype)
        if node.dtype.is_float and isinstance(node, Map) and node.op in ("cast", "bitcast", "uniform"):
            return Map("promote", (node,), carried(node.dtype))
        if node.dtype.is_float and isinstance(node, Input | Constant | Map):
            fields: Any = (*node.fields[:-1], carried(node.dtype))
            return type(node)(*fields)
        return node

    inputs = tuple(Input(x.name, x.shape, retyped(x, x).dtype) for x in graph.inputs)
    return replace(rewritten(graph, retyped), inputs=inputs)
