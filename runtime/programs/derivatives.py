"""The programs that derive from another (backward, forward-mode, batched, sharded), and how tensors reach them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from topsc.dsl.ir.algebra import zeros
from topsc.dsl.ir.graph import Map, Node, Output, topological
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import symbol
from topsc.dsl.text.names import unused_name
from topsc.dsl.transforms import batching, gradients
from topsc.dsl.transforms.gradients import Backward, BackwardSource
from topsc.dsl.transforms.keeping import Fates
from topsc.dsl.transforms.saving import Training, plan_saving
from topsc.dsl.transforms.sharding import Sharding, shard
from topsc.runtime.host import private
from topsc.runtime.host.bounded import Bounded
from topsc.runtime.programs.handouts import handouts
from topsc.runtime.programs.programs import Guarded, Job, Program, is_layout

Mask = tuple[bool, ...]

_PATTERNS = 64


@dataclass(frozen=True)
class Stage:
    """A program, each of its inputs' places among the tensors at hand, and each answer's place among its outputs."""

    program: Program
    sources: list[int | None]
    answers: list[int | None]

    def gather(self, held: Sequence[Any]) -> list[Any]:
        return [None if place is None else held[place] for place in self.sources]

    def scatter(self, outputs: Sequence[Any]) -> list[Any]:
        return [None if place is None else outputs[place] for place in self.answers]


class Derivation:
    """Both passes of a program, for the gradients of its `wanted` inputs.

    `forward` gives `count` results and then any statistics. `kept` says what to save, by place among its inputs
    followed by its outputs. `inert` lists the results that have no gradient. With `facts`, it saves whatever makes the
    backward pass read least; without, only inputs. With `fates` too, it saves the fewest bytes that will not change,
    and any residuals follow the program's own results.
    """

    def __init__(self, program: Program, wanted: Mask, facts: Facts | None, fates: Fates | None = None) -> None:
        graph = program.graph
        self.program, self.wanted, own = program, wanted, len(graph.outputs)
        names = [node.name for node, want in zip(graph.inputs, wanted, strict=True) if want]
        if facts is None:
            whole = gradients.backward(graph, names, range(own))
            self._training = Training(graph, whole, whole)
        else:
            self._training = plan_saving(graph, names, facts, fates)
        self.count = self._training.count
        self._results = [o.node for o in (*program.written.outputs, *self._training.forward.outputs[own : self.count])]
        sizes = facts and {name: value for name, value in facts.values.items() if not is_layout(name)}
        self.recipe = (*program.recipe, ("derivation", _bits(wanted), sizes, *(astuple(fates) if fates else ())))
        self.forward = program
        if len(self._training.forward.outputs) > own:
            self.forward = Program(self._training.forward, (*self.recipe, ("forward",)))
            self.forward.derivation = self
        self.handouts = handouts(self.forward, program.written, fates)
        self.kept = [source.index + len(graph.inputs) * (source.kind == "output") for source in self._training.needs]
        live: set[Node] = {node for node, want in zip(graph.inputs, wanted, strict=True) if want}
        for node in topological(self._results):
            if not _blocks_gradient(node) and not live.isdisjoint(node.operands):
                live.add(node)
        stored = {index for index, output in enumerate(graph.outputs) if output.alias == "into"}
        self.inert = [index for index, node in enumerate(self._results) if node not in live or index in stored]
        self._stages: Bounded[tuple[Mask, bool], Stage] = Bounded(_PATTERNS)

    def backward(self, present: Mask, create_graph: bool) -> Stage:
        """It takes the kept tensors and then a cotangent for each result, and answers with each input's gradient."""
        return self._stages.get((present, create_graph)) or self._stages.keep(
            (present, create_graph), self._stage(present, create_graph)
        )

    def _stage(self, present: Mask, create_graph: bool) -> Stage:
        indices = [index for index, there in enumerate(present) if there]
        found = self._with_zeros(self._training.backward(indices, create_graph), indices)
        places = {source: place for place, source in enumerate(self._training.needs)}
        places |= {BackwardSource("cotangent", index): len(self.kept) + index for index in indices}
        return Stage(
            Program(found.graph, (*self.recipe, ("backward", _bits(present), create_graph))),
            [None if source.kind == "layout" else places[source] for source in found.sources],
            [found.gradients.get(node.name) for node in self.program.graph.inputs],
        )

    def _with_zeros(self, found: Backward, present: Iterable[int]) -> Backward:
        """As in PyTorch, an input that a used result depends on gets zeros, as under `floor`; any other gets None."""
        written = self.program.written
        missing = [i for i, node in enumerate(written.inputs) if self.wanted[i] and found.gradients[node.name] is None]
        reached = set(topological((self._results[i] for i in present), _blocks_gradient)) if missing else set()
        inputs, sources = dict.fromkeys(found.graph.inputs), [*found.sources]
        outputs, indices = [*found.graph.outputs], dict(found.gradients)
        taken = {named.name for named in (*written.inputs, *found.graph.inputs)} | {output.name for output in outputs}
        for index in missing:
            if (node := written.inputs[index]) in reached:
                if node not in inputs:
                    inputs[node] = None
                    sources.append(BackwardSource("layout", index))
                indices[node.name] = len(outputs)
                outputs.append(
                    Output(unused_name(f"d_{node.name}", taken), zeros(node.shape, node.dtype), like=node.name)
                )
        return Backward(replace(found.graph, inputs=tuple(inputs), outputs=tuple(outputs)), indices, tuple(sources))


def _blocks_gradient(node: Node) -> bool:
    return not node.dtype.is_float or (isinstance(node, Map) and node.op == "detach")


def _bits(mask: Mask) -> str:
    return "".join("01"[bit] for bit in mask)


def _mask(bits: str) -> Mask:
    return tuple(bit == "1" for bit in bits)


def differentiate(job: Job, wanted: Mask, saving: bool = True, fates: Fates | None = None) -> Derivation:
    program = job.program
    if not saving:
        return program.derived(("recomputing", wanted), lambda: Derivation(program, wanted, None))
    values = {name: private.hint(n) for name, n in job.values.items()}
    known = program.derived(("saving", wanted, fates), Guarded)
    return known.find(values, lambda facts: Derivation(program, wanted, facts, fates))


def of_forward(job: Job, wanted: Mask) -> Derivation:
    """A derivation whose forward pass is the job's own program, for when that has already run."""
    derivation = job.program.derivation or differentiate(job, wanted)
    if derivation.forward is job.program and derivation.wanted == wanted:
        return derivation
    return differentiate(job, wanted, saving=False)


def tangents(program: Program, present: Mask) -> Stage:
    """It takes the inputs and then a tangent for each, and answers with each result's tangent."""

    def make() -> Stage:
        inputs = program.graph.inputs
        given = [place for place, there in enumerate(present) if there and inputs[place].dtype.is_float]
        found = gradients.jvp(program.graph, [inputs[place].name for place in given])
        outputs, answers = [*found.graph.outputs], [*found.tangents]
        for index, output in enumerate(program.graph.outputs):
            if answers[index] is None and output.node.dtype.is_float:  # PyTorch takes no symbolic zero here
                answers[index] = len(outputs)
                outputs.append(replace(output, node=zeros(output.node.shape, output.node.dtype)))
        derived = Program(replace(found.graph, outputs=tuple(outputs)), (*program.recipe, ("tangents", _bits(present))))
        return Stage(derived, [*range(len(inputs)), *(len(inputs) + place for place in given)], answers)

    return program.derived(("tangents", present), make)


def batched(program: Program, mapped: Mask) -> tuple[Program, str]:
    """The program with a first axis on the `mapped` inputs and on all results, and the name of that axis's size."""
    count = f"batch.{len(program.recipe)}"

    def make() -> Program:
        names = [node.name for node, there in zip(program.graph.inputs, mapped, strict=True) if there]
        graph = batching.vmap(program.graph, names, symbol(count))
        made = Program(graph, (*program.recipe, ("batched", _bits(mapped))))
        made.apart = program.apart
        return made

    return program.derived(("batched", mapped), make), count


def sharded(program: Program, axes: tuple[int | None, ...]) -> tuple[Program, Sharding] | None:
    """One rank's program for inputs that are sharded on these axes, unless it would need another rank's elements."""

    def make() -> tuple[Program, Sharding] | None:
        if (found := shard(program.written, axes, str(len(program.recipe)))) is None:
            return None
        return Program(simplify(found.graph), (*program.recipe, ("sharded", axes)), written=found.graph), found

    return program.derived(("sharded", axes), make)


def take_step(made: Any, step: Sequence[Any]) -> Any:
    """Follows one step of a recipe, from a program or a derivation."""
    match step:
        case ["derivation", wanted, sizes, *sides]:
            # Not from the cache, where other sizes' choice of what to save may keep its guards too.
            fates = Fates(*map(tuple, sides)) if sides else None
            return Derivation(made, _mask(wanted), None if sizes is None else Facts(sizes), fates)
        case ["forward"]:
            return made.forward
        case ["backward", present, create_graph]:
            return made.backward(_mask(present), create_graph).program
        case ["tangents", present]:
            return tangents(made, _mask(present)).program
        case ["batched", mapped]:
            return batched(made, _mask(mapped))[0]
        case ["sharded", axes] if found := sharded(made, tuple(axes)):
            return found[0]
    raise ValueError(f"this topsc does not know the step {step!r}; export the program again")
