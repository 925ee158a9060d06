"""Finds out what one node of Dynamo's graph does, by running it on fake tensors and watching its ATen ops.

They are watched below autocast and below PyTorch's composite ops. So the casts that autocast adds are seen, and so is
whether this `reshape`, `to` or `contiguous` is a view or a copy.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from topsc.capture.aten import elementwise, movement, orders, reductions, scatters  # noqa: F401 (they fill the table)
from topsc.capture.aten.assignments import assigned
from topsc.capture.aten.draws import DRAWS
from topsc.capture.aten.extents import constant, depends_on_data, is_same
from topsc.capture.aten.paraphrases import PARAPHRASES
from topsc.capture.aten.rules import DECOMPOSED, RULES, AtenRule
from topsc.capture.aten.terms import FLOAT8, Full, Inexpressible, Leaf, Term, cast, spelling, stored
from topsc.capture.trace import assignments, reasons
from topsc.capture.trace.nodes import call, storage, tensors_in
from topsc.capture.trace.roles import Work
from topsc.capture.trace.seeds import Seeded

_FREE = ("_unsafe_view", "unsafe_split", "lift_fresh", "_local_scalar_dense")
_PARAPHRASES = PARAPHRASES | {assignments.setitem_: assignments.with_a_tensor}
_MOVES_OF_FLOAT8 = ("_to_copy", "clone", "_unsafe_view")
_WITH_SPARE_RESULTS = ("batch_norm", "log_sigmoid")


@dataclass
class Recording:
    """`reason` says why the node has no terms. `is_complete` is false if the run was cut short.

    It `draws` if it may use random numbers. `unread` has the ids of tensors that eager saves, but does not read for
    the gradient of its input: a norm's bias and running mean. `statistics` has a batch norm's new running ones.
    """

    work: list[Work] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    reason: str | None = None
    reason_with_gradients: str | None = None
    is_complete: bool = True
    draws: bool = False
    unread: set[int] = field(default_factory=set)
    statistics: dict[fx.Node, Term] = field(default_factory=dict)
    result: Any = None
    terms: dict[int, tuple[Tensor, Term]] = field(default_factory=dict)
    casts: dict[int, torch.dtype | None] = field(default_factory=dict)

    def term_of(self, tensor: Tensor) -> Term:
        if id(tensor) not in self.terms:
            raise Inexpressible("the language does not give this result")
        return self.terms[id(tensor)][1]

    def bind(self, tensor: Tensor, term: Term) -> None:
        self.terms[id(tensor)] = tensor, term  # holding the tensor keeps its id from being used again

    def autocast_to(self, argument: Any) -> torch.dtype | None:
        """The dtype to which autocast narrowed an argument, if nothing else read it."""
        return self.casts.get(id(argument))


class _Stop(Exception):
    """Running the op would change the fake tensors, or Dynamo's symbols."""


def record(node: fx.Node, values: dict[fx.Node, Any], fake_mode: Any) -> Recording:
    """`values` has a value for each input of the node, and no two of its tensors are one object."""
    recording = Recording()
    for source, value in values.items():
        items: Any = enumerate(value) if isinstance(value, tuple | list) else [(None, value)]
        for item, tensor in items:
            if isinstance(tensor, Tensor):
                recording.bind(tensor, Leaf(tuple(tensor.shape), tensor.dtype, (), source, item))
    paraphrase = _PARAPHRASES.get(node.target)
    seed = recording.term_of(values[node.all_input_nodes[0]]) if isinstance(node.target, Seeded) else None
    watcher = _Watcher(recording, tensors_in(list(values.values())), seed, node.target is assignments.setitem_)
    try:
        with fake_mode, enable_python_dispatcher(), watcher:
            said = call(node, values, paraphrase) if paraphrase else None
            recording.result = call(node, values) if said is None else said
    except _Stop as stop:
        recording.reason, recording.is_complete = str(stop), False
    except Exception as error:  # the node still runs in PyTorch, which raises what there is to raise
        recording.reason = f"it cannot be traced ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        recording.is_complete = False
    if recording.reason and recording.written and recording.reason != reasons.RANDOM:
        recording.reason = reasons.MUTATION
    return recording


def moves_data(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return not (_is_question(op) or op.is_view or torch.Tag.inplace_view in op.tags or name in _FREE or "empty" in name)


class _Watcher(TorchDispatchMode):
    def __init__(self, recording: Recording, inputs: list[Tensor], seed: Term | None, assigns: bool) -> None:
        super().__init__()
        self.inputs, self.assigns = inputs, assigns
        self.draws = {op: partial(rule, seed=seed) for op, rule in DRAWS.items()} if seed else {}
        self.recording, self.outside, self.depth = recording, {storage(tensor) for tensor in inputs}, 0
        self.has_gradients = torch.is_grad_enabled()
        devices = {tensor.device.type for tensor in inputs if torch.amp.is_autocast_available(tensor.device.type)}
        self.narrow = {torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if _is_question(op):
            return op(*args, **kwargs)
        if _rule_for(op) is None and op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # in inference mode, composite ops arrive whole
                return op.decompose(*args, **kwargs)
        written = _written(op, args, kwargs)
        self.recording.draws |= torch.Tag.nondeterministic_seeded in op.tags
        self.recording.written += [tensor for tensor in written if storage(tensor) in self.outside]
        if "norm" in name:
            self.recording.unread.update(id(_named(op, args, kwargs).get(key)) for key in ("bias", "running_mean"))
        if _depends_on_values(op, args):
            raise _Stop(reasons.DATA_DEPENDENT)
        if torch.Tag.inplace_view in op.tags:
            return self._restride(op, args, kwargs)
        is_in_place = name.endswith("_") and bool(written)
        if written and not is_in_place and "batch_norm" not in name:
            raise _Stop(reasons.MUTATION)
        result = args[0] if is_in_place else op(*args, **kwargs)
        is_blank = isinstance(result, Tensor) and ("empty" in name or 0 in map(constant, result.shape))
        if is_blank and not written and not (name == "slice" and 0 not in map(constant, args[0].shape)):
            return result  # it has no term, which matters only if it is read; cuDNN's batch norm makes spare ones
        if not self.depth and moves_data(op):
            self.recording.work.append(Work.of(name, tensors_in((args, kwargs, result))))
        narrowed = result.dtype if name == "_to_copy" and result.dtype in self.narrow else None
        for tensor in tensors_in((args, kwargs)):
            self.recording.casts[id(tensor)] = narrowed and self.recording.casts.get(id(tensor), narrowed)
        try:
            if op in self.draws and is_in_place:  # it may never have been filled
                self.recording.bind(result, Full(tuple(result.shape), result.dtype, (0,)))
            if op not in self.draws and (reason := reasons.by_nature(op)):
                self.recording.reason = reason
            elif self.recording.reason is None:
                self._translate(op, args, kwargs, result, is_in_place)
        except Inexpressible as refusal:
            self.recording.reason = str(refusal)
        return result

    def _restride(self, op: OpOverload, args: Any, kwargs: Any) -> Tensor:
        """A call may change the metadata of a tensor that it has made itself, as a global pool does."""
        tensor = args[0]
        if storage(tensor) in self.outside:
            raise _Stop(reasons.MUTATION)
        before = _geometry(tensor)
        op(*args, **kwargs)
        after = _geometry(tensor)
        if len(before) != len(after) or not all(map(is_same, before, after)):
            self.recording.reason = self.recording.reason or reasons.without_rule(op)
        return tensor

    def _translate(self, op: OpOverload, args: Any, kwargs: Any, result: Any, is_in_place: bool) -> None:
        recording, name, results = self.recording, op.overloadpacket.__name__, tensors_in(result)
        if self.has_gradients and not torch.is_grad_enabled():
            raise Inexpressible("it hides a step from autograd")
        rule = self.draws.get(op) or _rule_for(op)
        if rule is None and not (name in DECOMPOSED and op in decomposition_table):
            raise Inexpressible(reasons.without_rule(op))
        tensors = tensors_in((args, kwargs, result))
        has_spare = any(kind in name for kind in _WITH_SPARE_RESULTS)
        _check(tensors_in((args, kwargs)), results[:1] if has_spare else results, name)
        if any(tensor.dtype in FLOAT8 for tensor in tensors) and not (op.is_view or name in _MOVES_OF_FLOAT8):
            raise Inexpressible("8-bit floats are captured only in casts, copies and views")
        recording.reason_with_gradients = recording.reason_with_gradients or reasons.against_gradients(
            name, _named(op, args, kwargs), tensors
        )
        if "batch_norm" in name and _written(op, args, kwargs):
            self._note_statistics(_named(op, args, kwargs))
        if rule is not None:
            args, kwargs = tree_map_only(Tensor, recording.term_of, (args, kwargs))
            made = self._in_place(rule, name, result, args, kwargs) if is_in_place else rule(result, *args, **kwargs)
        else:
            self.depth += 1
            try:
                with self:
                    parts = decomposition_table[op](*args, **kwargs)
            finally:
                self.depth -= 1
            if recording.reason is not None:
                return
            made = [recording.term_of(part) for part in tensors_in(parts)]
        for tensor, term in zip(results, made if isinstance(made, list) else [made], strict=False):
            if term.dtype != tensor.dtype:
                raise Inexpressible(f"the language gives {op} another dtype")
            recording.bind(tensor, term if self.depth else stored(term))
        if is_in_place and (whole := self._input_under(result)) is not None and whole is not result:
            recording.bind(whole, assigned(args[0], recording.term_of(result))[1])

    def _input_under(self, view: Tensor) -> Tensor | None:
        return next((tensor for tensor in self.inputs if storage(tensor) == storage(view)), None)

    def _note_statistics(self, named: dict[str, Any]) -> None:
        x, *old = (
            tree_map_only(Tensor, self.recording.term_of, named[key])
            for key in ("input", "running_mean", "running_var")
        )
        if not all(isinstance(each, Leaf) and each.item is None for each in old) or old[0].node is old[1].node:
            raise Inexpressible(reasons.MUTATION)
        new = reductions.running_statistics(
            x, old[0], old[1], named.get("momentum", named.get("exponential_average_factor"))
        )
        self.recording.statistics = {each.node: term for each, term in zip(old, new, strict=True)}

    def _in_place(self, rule: AtenRule, name: str, target: Tensor, args: Any, kwargs: Any) -> Term:
        """The term is right for `target` alone, and for the one input of which an assignment has made it a view."""
        seen = (other for other, _ in self.recording.terms.values())
        sharing = [other for other in (self.inputs if self.assigns else seen) if storage(other) == storage(target)]
        if len(sharing) > 1:
            raise Inexpressible(reasons.MUTATION)
        if name in ("copy_", "fill_"):
            return rule(target, *args, **kwargs)
        others = [x for x in tree_leaves((args[1:], kwargs)) if isinstance(x, Term) and x.dtype != torch.bool]
        wide = target.dtype
        for other in [] if name.startswith(("scatter", "index")) else others:  # an index takes no part in promotion
            wide = torch.promote_types(wide, other.dtype) if other.shape or not target.ndim else wide
        term = rule(target if wide == target.dtype else target.to(wide), *args, **kwargs)
        if term.dtype != wide or (term.dtype != torch.bool and getattr(term, "name", None) == "mask"):
            raise Inexpressible(reasons.MUTATION)
        return cast(term, target.dtype)


def _is_question(op: OpOverload) -> bool:
    return op.namespace == "prim" or op.overloadpacket.__name__.startswith(("sym_", "is_"))


def _rule_for(op: OpOverload) -> AtenRule | None:
    if op.namespace != "aten":
        return None
    name = op.overloadpacket.__name__
    name = name.strip("_") if name.endswith("shift__") else name.removesuffix("_")
    return RULES.get(f"{name}.{op._overloadname}") or RULES.get(name)


def _named(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def _written(op: OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    given = _named(op, args, kwargs)
    if "batch_norm" in op.name():  # some of their schemas do not tell
        return tensors_in([given.get("running_mean"), given.get("running_var")]) if given.get("training") else []
    return tensors_in([given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write])


def _depends_on_values(op: OpOverload, args: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _geometry(tensor: Tensor) -> list[Any]:
    """All that decides where its elements lie."""
    steps = [step for step, extent in zip(tensor.stride(), tensor.shape, strict=True) if constant(extent) != 1]
    return [storage(tensor), tensor.storage_offset(), *tensor.shape, *steps]


def _check(operands: list[Tensor], results: list[Tensor], name: str) -> None:
    for tensor in (*operands, *results):
        spelling(tensor.dtype)
        if any(map(depends_on_data, tensor.shape)):
            raise Inexpressible(reasons.DATA_DEPENDENT)
    whole = (
        results if name == "cat" else operands if "split" in name or name == "slice" else operands + results
    )  # a part may be empty
    if any(constant(n) == 0 for tensor in whole for n in tensor.shape):
        raise Inexpressible("a tensor is empty")
    if len({tensor.device for tensor in (*operands, *results)}) > 1:
        raise Inexpressible("it spans devices")
