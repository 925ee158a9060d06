"""How each primitive is written in the language, leaving out what the language restores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from topsc.dsl.elementwise import COMPARISONS, ELEMENTWISE, operators
from topsc.dsl.ir.algebra import constant_under, kept_axes, literal
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    NOWHERE,
    Broadcast,
    Concat,
    Custom,
    Iota,
    Map,
    Node,
    Pad,
    Permute,
    Put,
    Reduce,
    Reshape,
    Rising,
    Scan,
    Scatter,
    Search,
    SegmentSum,
    Slice,
    Take,
    TopK,
)
from topsc.dsl.ir.print_numbers import NumberPrinter
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import ZERO, Shape, product
from topsc.dsl.text.precedence import ANY, ATOM, BINDING, POWER, UNARY, sides

_INFIX = {op: (sign, BINDING[sign]) for op, sign in operators().items() if op != "xor"}  # a spec calls that one
_PREFIX = {op: row.sign for op, row in ELEMENTWISE.items() if row.operands == 1 and row.sign}
_NOUNS = {"add": "total", "sub": "difference", "mul": "product", "div": "ratio", "where": "chosen", "neg": "negated"}


@dataclass(frozen=True)
class Quoted:
    """A node inside a phrase, which needs brackets if it holds together less than `strength`."""

    node: Node
    strength: int = ANY


PhraseParts = list[str | Quoted]


@dataclass(frozen=True)
class Phrase:
    """An expression, with a noun to name its value by if the user gave it no name."""

    parts: PhraseParts
    strength: int
    noun: str

    @property
    def operands(self) -> list[Quoted]:
        return [part for part in self.parts if isinstance(part, Quoted)]


class NodePrinter:
    """Writes nodes, and notes the builtins that it calls. `fresh` turns a name into one that is free in the text."""

    def __init__(self, fresh: Callable[[str], str]) -> None:
        self.builtins = {"minimum", "maximum", *(dtype.name for dtype in DType)}
        self.numbers = NumberPrinter(fresh, self.builtins)
        self.size, self.shape, self.number = self.numbers.size, self.numbers.shape, self.numbers.number

    def call(self, builtin: str, *args: str | Node | PhraseParts, noun: str = "") -> Phrase:
        self.builtins.add(builtin)
        parts = _separated([arg if isinstance(arg, list) else [_part(arg)] for arg in args])
        return Phrase([f"{builtin}(", *parts, ")"], ATOM, noun or f"{builtin}_value")

    def of(self, node: Node) -> Phrase:
        if (constant := constant_under(node)) is not None:
            return self.filled(node, constant.value)
        match node:
            case Iota(extent):
                return self.call("arange", self.size(extent), noun="positions")
            case Map():
                return self.mapped(node)
            case Reshape():
                return self.reshaped(node)
            case Permute(x, axes):
                return self.call("permute", x, str(list(axes)), noun="permuted")
            case Broadcast(x, shape):
                return self.call(
                    "broadcast", self.fitted(_without_leading_ones(x), shape), self.shape(shape), noun="repeated"
                )
            case Slice():
                return self.sliced(node)
            case Pad(x, axis, start, extent, step):
                return self.call("spread", x, *map(self.size, (start, extent, step)), f"axis={axis}", noun="padded")
            case Concat(parts, axis):
                fitted = [self.fitted(part, node.shape, but=axis) for part in parts]
                return self.call("concat", ["[", *_separated(fitted), "]"], f"axis={axis}", noun="joined")
            case Reduce():
                return self.reduced(node, "keepdims=true")
            case Take(x, index, axis, optional, unique):
                options = ["fill=0"] * optional + ["unique=true"] * unique
                table = self.fitted(x, node.shape, but=axis)
                return self.call("take_along", table, index, str(axis), *options, noun="taken")
            case Scatter(x, index, axis, extent, optional):
                arguments = x, self.fitted(index, x.shape), self.size(extent), f"axis={axis}"
                return self.call("scatter_add", *arguments, *[_named(index)] * optional, noun="scattered")
            case Put(base, x, index, axis):
                self.fitted(x, base.shape, but=axis)
                places = self.fitted(index, x.shape)
                return self.call("put_along", base, places, x, str(axis), _named(index), noun="updated")
            case Scan(x, axis, reverse):
                return self.call("cumsum", x, str(axis), *["reverse=true"] * reverse, noun="sums")
            case TopK(x, axis, count):
                return Phrase([*self.call("topk", x, str(count), str(axis)).parts, "[1]"], ATOM, "places")
            case Search(rows, x, right):
                return self.call("searchsorted", rows, x, *["right=true"] * right, noun="found")
            case SegmentSum(x, offsets, axis):
                return self.call("segment_sum", x, offsets, *[f"axis={axis}"] * bool(axis), noun="sums")
            case Rising(x) | Custom(x):
                return Phrase([Quoted(x, ATOM)], ATOM, "same")
        return Phrase([], ATOM, "input")

    def filled(self, node: Node, value: Number) -> Phrase:
        # A constant is not rounded to its dtype, as what `full` makes may be.
        dtype = node.dtype if literal(node) in (0, 1) else node.dtype.wide
        phrase = self.call("full", self.shape(node.shape), self.number(value), str(dtype), noun="filled")
        return phrase if dtype is node.dtype else self.call("promote", phrase.parts, str(node.dtype), noun="filled")

    def fitted(self, node: Node, shape: Shape, strength: int = ANY, but: int | None = None) -> PhraseParts:
        """The node, whose axes other than `but` are 1 or as in `shape`."""
        for back, (own, extent) in enumerate(zip(node.shape[::-1], shape[::-1], strict=False), 1):
            if own != 1 and len(shape) - back != but:
                self.numbers.equate(own, extent)
        return [Quoted(node, strength)]

    def mapped(self, node: Map) -> Phrase:
        shown = _implicit(node)

        def operand(index: int, strength: int = ANY) -> PhraseParts:
            item = shown[index]
            return self.fitted(item, node.shape, strength) if isinstance(item, Node) else [self.number(item, strength)]

        noun = _NOUNS.get(node.op, "mask" if node.dtype is DType.bool else f"{node.op}_value")
        if node.op in _INFIX:
            sign, strength = _INFIX[node.op]
            left, right = sides(strength)
            return Phrase([*operand(0, left), f" {sign} ", *operand(1, right)], strength, noun)
        if node.op in _PREFIX:
            return Phrase([_PREFIX[node.op], *operand(0, POWER)], UNARY, noun)
        dtype = [str(node.dtype)] if node.op in ("cast", "promote", "bitcast") else []
        return self.call(node.op, *map(operand, range(len(shown))), *dtype, noun=noun)

    def reshaped(self, node: Reshape) -> Phrase:
        x, moves = node.x, kept_axes(node)
        if isinstance(x, Reduce) and node.shape == tuple(n for axis, n in enumerate(x.shape) if axis not in x.axes):
            return self.reduced(x)
        if moves is not None and len(moves) == len(x.shape):
            return _indexed(x, ["None" if extent == 1 else ":" for extent in node.shape], "unsqueezed")
        self.numbers.equate(product(x.shape), product(node.shape))
        return self.call("reshape", x, self.shape(node.shape), noun="reshaped")

    def reduced(self, node: Reduce, *options: str) -> Phrase:
        builtin = {"max": "any", "min": "all"}.get(node.op, node.op) if node.dtype is DType.bool else node.op
        axes = str(node.axes[0] if len(node.axes) == 1 else list(node.axes))
        return self.call(builtin, node.x, axes, *options, *(["correction=0"] if node.op == "var" else []))

    def sliced(self, node: Slice) -> Phrase:
        start, extent, step, length = node.start, node.extent, node.step, node.x.shape[node.axis]
        flipped = (-step).is_nonnegative
        if flipped:
            start, step = start + (extent - 1) * step, -step
        stop = start + (extent - 1) * step + 1
        to_end = stop == length or (length - start).ceildiv(step) == extent
        window = f"{'' if start == ZERO else self.size(start)}:{'' if to_end else self.size(stop)}"
        window += "" if step == 1 else f":{self.size(step)}"
        phrase = _indexed(node.x, [window if axis == node.axis else ":" for axis in range(len(node.shape))], "part")
        if not flipped:
            return phrase
        return self.call("flip", node.x if window == ":" else phrase.parts, str(node.axis), noun="flipped")


def _named(index: Node) -> PhraseParts:
    return ["where=", Quoted(index, ATOM), f" != {NOWHERE}"]


def _part(item: str | Node) -> str | Quoted:
    return Quoted(item) if isinstance(item, Node) else item


def _separated(items: Sequence[PhraseParts]) -> PhraseParts:
    return [part for item in items for part in (", ", *item)][1:]


def _indexed(x: Node, entries: list[str], noun: str) -> Phrase:
    first = next((axis for axis, entry in enumerate(entries) if entry != ":"), 0)
    last = max((axis for axis, entry in enumerate(entries) if entry != ":"), default=0)
    shown = ["...", *entries[first:]] if first > 1 and last == len(entries) - 1 else entries[: last + 1]
    return Phrase([Quoted(x, ATOM), f"[{', '.join(shown)}]"], ATOM, noun)


def _without_leading_ones(node: Node) -> Node:
    if isinstance(node, Reshape) and node.shape == (*[1] * (len(node.shape) - len(node.x.shape)), *node.x.shape):
        return node.x
    return node


def _implicit(node: Map) -> list[Node | Number]:
    """The operands, less the broadcasts and promotions that the language would put back, and constants as numbers."""
    shown: list[Node | Number] = list(node.args)
    if len(shown) == 1 or node.op == "uniform":
        return shown

    def others(index: int, first: int = 0) -> list[Node]:
        return [item for at, item in enumerate(shown) if at != index and at >= first and isinstance(item, Node)]

    def covered(axis: int, index: int) -> bool:
        back = axis - len(node.shape)
        return any(-back <= len(x.shape) and (x.shape[back] != 1 or node.shape[axis] == 1) for x in others(index))

    def typed(index: int) -> list[Node]:
        """The other operands that settle the dtype."""
        dtype = node.args[index].dtype
        return [x for x in others(index, int(node.op == "where")) if x.dtype is dtype]

    for index, arg in enumerate(node.args):
        constant = constant_under(arg)
        whole = all(covered(axis, index) for axis in range(len(node.shape)))
        if constant is not None and whole and typed(index) and arg.dtype is not DType.bool:
            shown[index] = constant.value
    for index, item in enumerate(shown):
        if not isinstance(item, Node):
            continue
        if isinstance(item, Broadcast) and all(covered(a, index) for a, n in enumerate(item.x.shape) if n == 1):
            item = item.x
        if any(len(x.shape) == len(node.shape) for x in others(index)):
            item = _without_leading_ones(item)
        shown[index] = item
    if node.op in COMPARISONS or node.dtype.is_float:
        for index, item in enumerate(shown):
            settled = any(x.shape for x in typed(index)) and not (node.op == "where" and index == 0)
            if settled and isinstance(item, Map) and item.op == "promote" and _promotes(item.args[0].dtype, item.dtype):
                shown[index] = item.args[0]
    return shown


def _promotes(narrow: DType, wide: DType) -> bool:
    """Whether a tensor of dtype `narrow` takes the float dtype `wide` from a tensor beside it."""
    return wide.is_float and wide.itemsize > 1 and (not narrow.is_float or 1 < narrow.itemsize < wide.itemsize)
