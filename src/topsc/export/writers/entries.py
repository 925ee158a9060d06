"""Writes an op's entry: it checks the arguments, solves the sizes, and finds the kind of the call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from topsc.dsl.check.signature import Axis, Parameter, solving_order
from topsc.dsl.check.spec import Spec, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics.context import Condition
from topsc.dsl.symbolic.sizes import symbol
from topsc.export.variants import ranks
from topsc.export.variants.calls import Variant, fixed_parameters, symbols_of
from topsc.export.variants.floats import ArgumentPlace, FloatGroups
from topsc.export.writers.formulas import Block
from topsc.export.writers.functions import AutogradFunction
from topsc.export.writers.python import Locals, condition, indented, quoted, tupled, without_unread
from topsc.export.writers.variables import number_variable

_MOST_SHOWN = 8


@dataclass(frozen=True)
class Served:
    """A kind of call with its function, which is None if the op returns no tensor."""

    variant: Variant
    floats: FloatGroups | None
    function: AutogradFunction | None


def declared(spec: Spec, local: Locals) -> str:
    """The op's parameters, as Python declares them."""
    texts, after_default = [], False
    for parameter in spec.parameters:
        after_default |= parameter.has_default
        texts.append(local.parameters[parameter.name] + f"={local.names.literal(parameter.default)}" * after_default)
    return ", ".join(texts)


def write_entry(name: str, spec: Spec, served: Sequence[Served], local: Locals) -> list[str]:
    names, own, lines = local.names, local.parameters, []
    for parameter in spec.parameters:
        check = f"{own[parameter.name]} = {_type_check(spec, parameter, local)}"
        if parameter.mutable:
            lines.append(f"{names.helper('writable')}({_label(spec, parameter)}, {own[parameter.name]})")
        lines += [f"if {own[parameter.name]} is not None:", f"    {check}"] if parameter.optional else [check]
    if any(each.function for each in served):
        tensors = [own[parameter.name] for parameter in spec.parameters if parameter.kind in ("tensor", "list")]
        lines.append(f"{local('own', 'device')} = {names.helper('device')}({', '.join([quoted(spec.name), *tensors])})")

    frames: dict[tuple[str, ...], list[Served]] = {}
    for each in served:
        frames.setdefault(_frame_tests(each.variant, local), []).append(each)
    always = False
    for tests, members in frames.items():
        body, always = _Frame(members[0].variant, local).write(tests, members)
        lines += body
    if not always:
        arguments = ", ".join(f"{quoted(name)}: {variable}" for name, variable in own.items())
        summary = quoted(_summary(spec, served))
        lines.append(f"raise {names.helper('not_exported')}({quoted(spec.name)}, {summary}, {{{arguments}}})")
    # Dynamo would trace into Triton's launcher, and compile each branch of the checks.
    return ["@torch.compiler.disable", f"def {name}({declared(spec, local)}):", *indented(lines)]


def _under(tests: Sequence[str], body: list[str]) -> list[str]:
    return [condition("if", tests), *indented(body)] if tests else body


def _label(spec: Spec, parameter: Parameter) -> str:
    return quoted(f"{spec.name}: {parameter.name}")


def _type_check(spec: Spec, parameter: Parameter, local: Locals) -> str:
    names, pattern, kind = local.names, parameter.pattern, parameter.kind
    arguments = [_label(spec, parameter), local.parameters[parameter.name]]
    if kind in ("bool", "str", "dtype"):
        arguments.append(f"{names.builtin('torch')}.dtype" if kind == "dtype" else names.builtin(kind))
    elif pattern:
        arguments += [f"rank={len(pattern.axes)}", *["more=True"] * (pattern.ellipsis is not None)]
    elif kind == "ints" and parameter.takes_one_int:
        arguments.append("or_one=True")
    helper = {"list": "tensors", "bool": "typed", "str": "typed", "dtype": "typed"}.get(kind, kind)
    return f"{names.helper(helper)}({', '.join(arguments)})"


def _tensors(kind: Variant) -> list[tuple[Parameter, int | None, TensorType]]:
    found: list[tuple[Parameter, int | None, TensorType]] = []
    for parameter in kind.spec.parameters:
        value = kind.arguments[parameter.name]
        if parameter.kind in ("tensor", "list") and value is not None:
            items = enumerate(value) if isinstance(value, list) else [(None, value)]
            found += [(parameter, index, item) for index, item in items]
    return found


def _item(local: Locals, place: ArgumentPlace) -> str:
    return local.parameters[place[0]] + ("" if place[1] is None else f"[{place[1]}]")


def _frame_tests(variant: Variant, local: Locals) -> tuple[str, ...]:
    """Which arguments are given, and their lengths and ranks: all that the solving of sizes depends on."""
    names, tests = local.names, []
    for parameter in variant.spec.parameters:
        name, value = local.parameters[parameter.name], variant.arguments[parameter.name]
        if parameter.optional:
            tests.append(f"{name} is {'not ' * (value is not None)}None")
        if parameter.kind == "ints" and parameter.takes_one_int and value is not None:
            form = "int" if isinstance(value, int) else "list"
            tests.append(f"{names.builtin('isinstance')}({name}, {names.builtin(form)})")
        if isinstance(value, list):
            tests.append(f"{names.builtin('len')}({name}) == {len(value)}")
    is_first = True
    for parameter, index, tensor in _tensors(variant):
        rank, pattern = f"{_item(local, (parameter.name, index))}.ndim", parameter.pattern
        if pattern and (pattern.ellipsis is None or not is_first):
            continue
        if pattern and variant.flattening:
            lengths = variant.flattening.lengths
            tests.append(f"{len(pattern.axes) + 1} <= " * lengths[0] + f"{rank} <= {len(pattern.axes) + lengths[-1]}")
        else:
            tests.append(f"{rank} == {len(tensor.shape)}")
        is_first &= pattern is None
    return tuple(tests)


class _Frame:
    """The calls that give the same arguments, with the same lengths and ranks."""

    def __init__(self, variant: Variant, local: Locals) -> None:
        self.variant, self.spec, self.local, self.names = variant, variant.spec, local, local.names
        self.block = Block(local, self._symbol)
        self.texts: dict[str, str] = {}
        self.equations: list[tuple[Axis, str]] = []
        signature = self.spec.definition.signature
        for parameter in self.spec.parameters:
            if parameter.kind == "ints" and isinstance(value := variant.arguments[parameter.name], list):
                for entry in range(len(value)):
                    self.texts[signature.item_name(parameter.name, entry)] = _item(local, (parameter.name, entry))
        for parameter, index, tensor in _tensors(variant):
            rank, pattern = len(tensor.shape), parameter.pattern
            for place, axis in enumerate(pattern.spread(rank) if pattern else [None] * rank):
                from_end = axis and pattern and pattern.ellipsis is not None and place >= pattern.ellipsis
                text = f"{_item(local, (parameter.name, index))}.shape[{place - rank if from_end else place}]"
                if axis and axis.size is not None:
                    self.equations.append((axis, text))
                else:
                    self.texts[signature.axis_name(parameter.name, index, place)] = text
        if variant.flattening:
            self.texts[variant.flattening.rows.name] = f"{self.names.helper('count')}({local('own', 'lead')})"

    def _symbol(self, name: str) -> str:
        return self.texts.get(name) or number_variable(self.variant, self.local, name)

    def write(self, frame_tests: Sequence[str], members: Sequence[Served]) -> tuple[list[str], bool]:
        """The lines, and whether they return from every call."""
        self._check_tensors(self._solve())
        tests: list[str] = []
        for each in members:
            tests, body = self._kind_tests(each), self._call(each)
            if len(members) == 1 and (lines := without_unread([*self.block.lines, *body], tests)) == body:
                return _under([*frame_tests, *tests], lines), not (frame_tests or tests)
            self.block.lines += _under(tests, body)
            if not tests:
                break
        return _under(frame_tests, without_unread(self.block.lines)), not (frame_tests or tests)

    def _solve(self) -> set[str]:
        """Gives the tensors whose shapes need no check, since each of their axes is what defines a size."""
        block, signature, lead = self.block, self.spec.definition.signature, None
        singles = {}
        for parameter, index, _ in _tensors(self.variant):
            item, pattern = _item(self.local, (parameter.name, index)), parameter.pattern
            if pattern and (start := pattern.ellipsis) is not None and lead is None:
                lead, span = item, f"[{start or ''}:{start - len(pattern.axes) or ''}]".replace("[:]", "")
                block.lines.append(f"{self.local('own', 'lead')} = {item}.shape{span}")
            if pattern and index is None and (pattern.ellipsis is None or item == lead):
                singles[item] = pattern
        known = [name for name in signature.sizes if self.variant.arguments.get(name) is not None]
        for name in known:
            self._require(block, f"{self._symbol(name)} < 0", f"{name} must not be negative, as it is a size", [name])

        order = solving_order([axis for axis, _ in self.equations], known)
        bare = {
            text: self._symbol(name)
            for place, name in order
            for axis, text in [self.equations[place]]
            if axis.size is not None and axis.size.as_symbol and not axis.or_one
        }
        own = {item: [text for _, text in self.equations if text.startswith(f"{item}.")] for item in singles}
        defining = {item for item, texts in own.items() if all(text in bare for text in texts)}
        unpacked: set[str] = set()
        for item, pattern in singles.items():
            if item in defining and pattern.ellipsis is None and len(own[item]) == len(pattern.axes) > 1:
                block.lines.append(f"{', '.join(bare[text] for text in own[item])} = {item}.shape")
                unpacked.update(own[item])
        for place, name in order:
            if self.equations[place][1] not in unpacked:
                solution = self._solution(*self.equations[place], name)
                block.lines.append(f"{self._symbol(name)} = {solution}")
        return defining

    def _solution(self, axis: Axis, text: str, name: str) -> str:
        others = [other for each, other in self.equations if each.size == axis.size]
        self.texts[""] = f"{self.names.helper('wider')}({', '.join(others)})" if axis.or_one and others[1:] else text
        slope, rest = axis.linear[name]
        excess = symbol("") - rest
        solution = self.block.size(excess) if slope == 1 else self.block.divided("floordiv", excess, slope)[0]
        return solution if rest == 0 and slope.is_nonnegative else f"{self.names.helper('max')}({solution}, 0)"

    def _check_tensors(self, defining: set[str]) -> None:
        block, own = self.block, self.local.parameters
        dtypes = {
            p.name: own[p.name] for p in self.spec.parameters if p.kind == "dtype" and self.variant.arguments[p.name]
        }
        for parameter, index, _ in _tensors(self.variant):
            if index:
                continue
            subject = f"{_label(self.spec, parameter)}, {self.local.parameters[parameter.name]}"
            if (pattern := parameter.pattern) and own[parameter.name] not in defining:
                axes = [
                    self._extent(axis) for axis in pattern.spread(len(pattern.axes) + (pattern.ellipsis is not None))
                ]
                block.lines.append(f"{self.names.helper('shape')}({subject}, {quoted(str(pattern))}, {tupled(axes)})")
            if isinstance(wanted := parameter.dtype, str) and wanted not in dtypes:
                dtypes[wanted] = f"{_item(self.local, (parameter.name, index))}.dtype"
            elif wanted is not None:
                dtype = dtypes[wanted] if isinstance(wanted, str) else self.names.literal(wanted)
                block.lines.append(f"{self.names.helper('dtype')}({subject}, {dtype})")

    def _extent(self, axis: Axis | None) -> str:
        if axis is None or axis.size is None:
            return f"*{self.local('own', 'lead')}" if axis is None else "None"
        return f"({self.block.size(axis.size)}, 1)" if axis.or_one else self.block.size(axis.size)

    def _dtype(self, place: ArgumentPlace) -> str:
        return _item(self.local, place) + ".dtype" * (not isinstance(self.variant.arguments[place[0]], DType))

    def _kind_tests(self, served: Served) -> list[str]:
        variant, names, tests = served.variant, self.names, []
        groups = served.floats.groups if served.floats else ()
        free = {place for group in groups for place in group}
        alone = [self._dtype(group[0]) for group in groups if len(group) == 1]
        if len(alone) > 2:
            tests.append(f"{names.helper('FLOATS')}.keys() >= {{{', '.join(alone)}}}")
        else:
            tests += [f"{dtype} in {names.helper('FLOATS')}" for dtype in alone]
        for group in groups:
            if len(group) > 1:
                tests.append(f"{names.helper('are_floats')}({', '.join(map(self._dtype, group))})")
        for parameter in self.spec.parameters:
            name, value = self.local.parameters[parameter.name], variant.arguments[parameter.name]
            if isinstance(value, bool):
                tests.append(name if value else f"not {name}")
            elif isinstance(value, str | DType) and (parameter.name, None) not in free:
                tests.append(f"{name} {'==' if isinstance(value, str) else 'is'} {names.literal(value)}")
            elif parameter.kind == "ints" and isinstance(value, list):
                tests += [f"{name}[{index}] {'<' if item < 0 else '>='} 0" for index, item in enumerate(value)]
        for parameter, index, tensor in _tensors(variant):
            item = _item(self.local, (parameter.name, index))
            if (parameter.name, index) not in free and not isinstance(parameter.dtype, DType):
                tests.append(f"{item}.dtype == {names.literal(tensor.dtype)}")
        if frozen := [_item(self.local, (p.name, at)) for p, at, _ in _tensors(variant) if p.name in variant.frozen]:
            tests.append(f"{names.helper('are_constants')}({', '.join(frozen)})")
        extents = [
            extent
            for parameter, _, tensor in _tensors(variant)
            if parameter.pattern
            for axis, extent in zip(parameter.pattern.spread(len(tensor.shape)), tensor.shape, strict=True)
            if axis and axis.size is not None
        ]
        for (axis, text), extent in zip(self.equations, extents, strict=True):
            if axis.or_one and axis.size is not None:
                op = "==" if axis.size.evaluate(variant.values) == extent else "!="
                tests.append(f"{text} {op} {self.block.size(axis.size)}")
        if default := variant.instance.default_float:
            tests.append(f"{names.builtin('torch')}.get_default_dtype() == {names.literal(default)}")
        return tests + [self.block.test(guard) for guard in variant.instance.guards]

    def _require(self, block: Block, failure: str, message: str, symbols: Sequence[str]) -> None:
        shown = "".join(f", {quoted(name)}: {self._symbol(name)}" for name in symbols if len(symbols) <= _MOST_SHOWN)
        error = f"{self.names.helper('broken')}({quoted(f'{self.spec.name}: {message}')}, {{{shown[2:]}}})"
        block.lines += _under([failure], [f"raise {error}"])

    def _check(self, block: Block, needed: Condition) -> None:
        text = needed.text if len(needed.text) <= 200 else needed.reason or needed.text
        self._require(block, block.test(~needed.relation), f"it needs {text}", sorted(symbols_of(needed.relation)))

    def _call(self, served: Served) -> list[str]:
        block, instance, function = self.block.nested(), served.variant.instance, served.function
        torch = self.names.builtin("torch")
        for needed in instance.conditions:
            self._check(block, needed)
        items = instance.results.items
        outputs = [self.local("tensor", output.name) for output in instance.graph.results]
        if function:
            seed = f"{torch}.randint(2**62, (), device={self.local('own', 'device')})"
            inputs = [
                seed if s.parameter is None else _item(self.local, (s.parameter, s.index)) for s in instance.sources
            ]
            carried = [self._carried(served, key) for key in function.carried]
            call = f"{function.name}.apply({', '.join([*inputs, *carried])})"
            if not items:
                return [*block.lines, f"return {call}"]
            if not outputs:
                block.lines.append(call)
            elif all(item.kind == "tensor" for item in items) and instance.results.is_tuple == (len(items) > 1):
                return [*block.lines, f"return {call}"]
            elif not instance.results.is_tuple and len(outputs) > 1:
                return [*block.lines, f"return {self.names.builtin('list')}({call})"]
            else:
                block.lines.append(f"{tupled(outputs) if outputs[1:] else outputs[0]} = {call}")
        texts = []
        for item in items:
            listed = [outputs[index] for index in item.outputs] + [block.number(number) for number in item.numbers]
            text = listed[0] if item.kind in ("tensor", "number") else f"[{', '.join(listed)}]"
            texts.append(f'{torch}.tensor({text}, dtype={torch}.int32, device="cpu")' if item.kind == "ints" else text)
        return [*block.lines, f"return {tupled(texts) if instance.results.is_tuple else texts[0] if texts else None}"]

    def _carried(self, served: Served, key: Hashable) -> str:
        match key:
            case ("dtype", tuple(numbers)) if served.floats:
                dtypes = [self._dtype(served.floats.groups[number][0]) for number in numbers]
                return f"{self.names.helper('common')}({', '.join(dtypes)})" if dtypes[1:] else dtypes[0]
            case ("order", str(name)):
                instance = served.variant.instance
                source = next(s for x, s in zip(instance.graph.inputs, instance.sources, strict=True) if x.name == name)
                return f"{self.names.helper('order')}({_item(self.local, (source.parameter or '', source.index))})"
            case (str(name),):
                return self.local("own", name)
        return self._symbol(str(key))


def _summary(spec: Spec, served: Sequence[Served]) -> str:
    """What is fixed in the variants, for the error of a call that is none of them."""
    phrases: dict[str, dict[Any, None]] = {}
    for each in served:
        variant = each.variant
        free = {place for group in (each.floats.groups if each.floats else ()) for place in group}
        found: list[tuple[str, Any]] = []
        if free:
            alike = " (all alike)" * any(group[1:] for group in (each.floats.groups if each.floats else ()))
            found.append(("dtype", f"f16, bf16 or f32{alike}"))
        for parameter, index, tensor in _tensors(variant):
            if (parameter.name, index) not in free and not isinstance(parameter.dtype, DType):
                found.append(("dtype", tensor.dtype))
            found += [(f"{parameter.name} of rank", len(tensor.shape))] * (parameter.pattern is None)
        if (axes := ranks.ellipsis(spec, variant.arguments)) is not None:
            lengths = variant.flattening and variant.flattening.lengths
            found.append(("... of length", f"{lengths[0]} to {lengths[-1]}" if lengths else len(axes[1])))
        fixed = fixed_parameters(spec, variant.instance).values()
        for name, value in variant.arguments.items():
            if name in fixed or isinstance(value, str) or (isinstance(value, DType) and (name, None) not in free):
                found.append((f"{name} =", value))
            elif isinstance(value, list):
                found.append((f"{name} of length", len(value)))
        for subject, value in found:
            phrases.setdefault(subject, {})[str(value)] = None
    return "; ".join(f"{subject} {' or '.join(values)}" for subject, values in phrases.items()) or "other arguments"
