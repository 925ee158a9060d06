"""The tensor graph: some twenty primitives, interned so that equal subexpressions are one object.

Each primitive's shape rule is here, and its other rules are in `dsl/primitives/`. Its index map is in
`codegen/lower/lowering.py`, and its meaning in PyTorch in `runtime/launch/evaluate.py`.

Constructors check nothing: two shapes that a condition of the op makes equal may differ in form. A node's `dtype` is
the one that PyTorch would give it, but a float value is carried in `dtype.wide`, and is rounded only by `cast` and
when it is stored.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, dataclass_transform
from weakref import WeakValueDictionary

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import ONE, Shape, Size, running_sums, size
from topsc.grammar.source import Span

REDUCTIONS = frozenset(["sum", "prod", "max", "min", "var", "sumexp"])
"""`max` and `min` keep NaN, and are `any` and `all` on bools, where nothing gives false and true. `var` divides by the
count. `sumexp` is `sum(exp(x - peak))`, where `peak` is the maximum if that is finite, else 0, and has no gradient.
"""

NOWHERE = 2 - 2**63
"""An index that names no element, where a primitive allows that."""


@dataclass_transform(frozen_default=True, eq_default=False)
class Interned(type):
    """Makes a class a frozen dataclass with one instance for each set of (positional) field values."""

    _lock = threading.Lock()

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        dataclass(frozen=True, eq=False, repr=False)(cls)  # type: ignore[arg-type]
        cls._instances: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        types = [str(each.type) for each in dataclasses.fields(cls)]  # type: ignore[arg-type]
        cls._defaults = tuple(each.default for each in dataclasses.fields(cls))  # type: ignore[arg-type]
        cls._holds_a_number = any(word in text for text in types for word in ("Number", "float", "bool", "Any"))

    def __call__(cls, *fields: Any) -> Any:
        fields += cls._defaults[len(fields) :]
        # 0.0 and -0.0, or 1 and True, are equal keys but different values, and NaN equals nothing.
        key = tuple([repr(f) if type(f) in (float, bool) else f for f in fields]) if cls._holds_a_number else fields
        instance = cls._instances.get(key)
        if instance is None:
            made = type.__call__(cls, *fields)
            with Interned._lock:
                instance = cls._instances.setdefault(key, made)
        return instance


class Node(metaclass=Interned):
    """A tensor value. Equality is identity."""

    __match_args__: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        self.shape: Shape
        self.dtype: DType
        self.operands: tuple[Node, ...]
        own = self.__dict__
        own["operands"], own["shape"], own["dtype"] = self._infer()

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        raise NotImplementedError

    @property
    def fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.__match_args__)

    def with_operands(self, replace: Callable[[Node], Node]) -> Node:
        """The same primitive on other operands."""

        def swap(value: Any) -> Any:
            if isinstance(value, tuple) and value and isinstance(value[0], Node):
                return tuple(map(replace, value))
            return replace(value) if isinstance(value, Node) else value

        return type(self)(*map(swap, self.fields))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields

    def __repr__(self) -> str:
        return f"<{getattr(self, 'op', type(self).__name__)} {self.dtype}{list(self.shape)}>"


def with_extent(shape: Shape, axis: int, *extents: Size) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def reduced_shape(shape: Shape, axes: Iterable[int]) -> Shape:
    gone = set(axes)
    return tuple(ONE if axis in gone else extent for axis, extent in enumerate(shape))


class Input(Node):
    name: str
    shape: Shape
    dtype: DType

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (), self.shape, self.dtype


class Constant(Node):
    """A 0-d value that the host knows. It is not rounded to `dtype`."""

    value: Number
    dtype: DType

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (), (), self.dtype


class Iota(Node):
    """0, 1, ..., `extent` - 1."""

    extent: Size

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (), (self.extent,), DType.i64


class Map(Node):
    """An element-wise `op` of operands that all have one shape: a row of `dsl/elementwise.py`, or one of these.

    `where(bool, a, b)` and `detach`. `cast` rounds to the node's dtype. `promote` changes the dtype and keeps the
    carried value, as far as the new `dtype.wide` holds it. `bitcast` rounds its operand, and reads the bits as the
    node's dtype. `uniform(seed, counter)` hashes two i64 values to an f32 in [0, 1).
    """

    op: str
    args: tuple[Node, ...]
    dtype: DType

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return self.args, self.args[0].shape, self.dtype


class Reshape(Node):
    x: Node
    shape: Shape

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), self.shape, self.x.dtype


class Permute(Node):
    """Axis `i` of the result is axis `axes[i]` of `x`."""

    x: Node
    axes: tuple[int, ...]

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), tuple(self.x.shape[axis] for axis in self.axes), self.x.dtype


class Broadcast(Node):
    """Repeats `x` along its axes of literal size 1. The rank stays."""

    x: Node
    shape: Shape

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), self.shape, self.x.dtype


class Slice(Node):
    """Element `i` along `axis` is `x`'s element `start + i * step`, for `i < extent`. A flip has step -1."""

    x: Node
    axis: int
    start: Size
    extent: Size
    step: Size

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), with_extent(self.x.shape, self.axis, self.extent), self.x.dtype


class Pad(Node):
    """The transpose of a slice: `extent` zeros along `axis`, with `x`'s element `i` at `start + i * step`; step > 0."""

    x: Node
    axis: int
    start: Size
    extent: Size
    step: Size

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), with_extent(self.x.shape, self.axis, self.extent), self.x.dtype


class Concat(Node):
    """Joins parts of one dtype. `offsets` has where each starts, and then the end."""

    parts: tuple[Node, ...]
    axis: int

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        self.offsets: list[Size]
        self.__dict__["offsets"] = running_sums(part.shape[self.axis] for part in self.parts)
        return self.parts, with_extent(self.parts[0].shape, self.axis, self.offsets[-1]), self.parts[0].dtype


class Reduce(Node):
    """One of `REDUCTIONS` over `axes` (ascending), which stay with size 1."""

    op: str
    x: Node
    axes: tuple[int, ...]

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), reduced_shape(self.x.shape, self.axes), self.x.dtype


class Take(Node):
    """`torch.gather`: `index` has `x`'s shape off `axis`. A negative index counts from the end.

    If it is `optional`, an index may be `NOWHERE`, which gives 0. `unique` promises that no element is named twice.
    """

    x: Node
    index: Node
    axis: int
    optional: bool = False
    unique: bool = False

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x, self.index), self.index.shape, self.x.dtype


class Scatter(Node):
    """The transpose of a take: adds each element of `x` into `extent` zeros along `axis`, where `index` says."""

    x: Node
    index: Node
    axis: int
    extent: Size
    optional: bool = False
    unique: bool = False

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x, self.index), with_extent(self.x.shape, self.axis, self.extent), self.x.dtype


class Put(Node):
    """`torch.scatter`: `base` with each element of `x` where `index` says, which may be `NOWHERE`."""

    base: Node
    x: Node
    index: Node
    axis: int

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.base, self.x, self.index), self.base.shape, self.base.dtype


class Scan(Node):
    """The running sums along `axis`, each with its own element; from the end if `reverse`."""

    x: Node
    axis: int
    reverse: bool

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), self.x.shape, self.x.dtype


class TopK(Node):
    """Where the `count` largest along `axis` are: the largest first, NaN before all, and of equals the earliest."""

    x: Node
    axis: int
    count: int

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), with_extent(self.x.shape, self.axis, size(self.count)), DType.i64


class Search(Node):
    """How many of a sorted row lie before each of `x`'s, and with `right` also equal it. Rows are the last axis."""

    sorted: Node
    x: Node
    right: bool

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.sorted, self.x), self.x.shape, DType.i64


class SegmentSum(Node):
    """The sums of `x` along `axis` from each offset to the next. `offsets` has the axes before it, and then its own."""

    x: Node
    offsets: Node
    axis: int

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x, self.offsets), with_extent(self.x.shape, self.axis, self.offsets.shape[-1] - 1), self.x.dtype


class Rising(Node):
    """The offsets `x`. It is an index error if, along the last axis, they start below 0, decrease or pass `end`."""

    x: Node
    end: Size

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x,), self.x.shape, self.x.dtype


class Custom(Node):
    """The value `x`, which is result `number` of a function of `args` that has a gradient of its own.

    `rule` takes the `args` and then each result's cotangent. Each of its outputs is the gradient of the input that it
    is `like`.
    """

    x: Node
    args: tuple[Node, ...]
    rule: Graph
    number: int

    def _infer(self) -> tuple[tuple[Node, ...], Shape, DType]:
        return (self.x, *self.args), self.x.shape, self.x.dtype


def topological(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The nodes under `roots`, each after its operands, without looking beneath those that `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack += [(operand, False) for operand in node.operands[::-1] if operand not in seen]
    return order


@dataclass(frozen=True)
class Origin:
    """What the user called a value, if anything, and the statement that it comes from.

    `hint` is what a kernel may call a value that has no name: the op whose result it is, or `d_` and that.
    """

    name: str | None
    span: Span | None
    hint: str | None = None

    def merged(self, other: Origin) -> Origin:
        """That of a value with both origins: the first name wins, and else the first hint."""
        if self.name or not (other.name or (other.hint and not self.hint)):
            return self
        return other if other.name else Origin(None, self.span, other.hint)


class Rounding(Enum):
    """How near to its text a float value is worked out. `dsl/ir/rounding.py` chooses."""

    EXACT = "rounded as in PyTorch"
    FAST = "may be a last bit or two away"
    FUSED = "a product that is not rounded before its only reader, a sum"
    RECIPROCAL = "a quotient that is a product with its divisor's reciprocal"


@dataclass(frozen=True)
class Output:
    """A value that a graph hands back, and how it lies in memory.

    `order` lists the axes, outermost first; `like` names an input whose order to take. With neither, it is
    channels-last where its inputs are, else contiguous. `alias` says whether it may share memory with an input or
    another output: `"never"` for a result, `"must"` for `view(v)`, `"may"` for a gradient. One that may alias is a view
    only of inputs that are in `Graph.viewable`, and is the same tensor as an equal output. One that goes `"into"` the
    input that it is `like` is stored there, and has no gradient; such outputs follow the op's results. An `exact` one
    is rounded as a value that reaches a comparison is.
    """

    name: str
    node: Node
    order: tuple[int, ...] | None = None
    like: str | None = None
    alias: str = "never"
    exact: bool = False


@dataclass(frozen=True, eq=False)
class Graph:
    """One pass of one op. `name` becomes the kernels' name, and `title` their docstring.

    Inputs and outputs all have distinct names. `inputs` may hold some that nothing reads. `rounding` has the
    choices that are made already: a backward pass works a value out again just as its forward pass did.
    """

    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    origins: Mapping[Node, Origin] = field(default_factory=dict)
    title: str = ""
    viewable: frozenset[str] = frozenset()
    rounding: Mapping[Node, Rounding] = field(default_factory=dict)

    def nodes(self) -> list[Node]:
        return topological(output.node for output in self.outputs)

    @property
    def results(self) -> list[Output]:
        """The outputs that it hands back."""
        return [output for output in self.outputs if output.alias != "into"]

    @property
    def updates(self) -> dict[Input, Output]:
        """The inputs that it writes in place, each with its new value."""
        inputs = {node.name: node for node in self.inputs}
        return {inputs[output.like or ""]: output for output in self.outputs if output.alias == "into"}
