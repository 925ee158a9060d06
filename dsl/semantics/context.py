"""All that is learnt while one op is checked: its conditions, which sizes are equal, and what things are called.

An op is checked once when it is loaded, with no numbers and with stand-ins for what a call would fix, and again for
each kind of call, with that call's numbers behind `Facts`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from topsc.dsl.elementwise import COMPARISONS
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Custom, Input, Map, Node, Origin, Put, Search, SegmentSum, Take, TopK, topological
from topsc.dsl.semantics.settings import USUAL, Settings
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Mistake,
    RealRelation,
    Test,
    Undecided,
    Unknown,
    UnknownList,
    Value,
    count,
    number_text,
)
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.facts import Facts, Relation, at_most
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import ZERO, Atom, Shape, Size, Symbol, Values, size, symbol
from topsc.grammar.source import Span


@dataclass(frozen=True)
class Condition:
    """What each call must keep, why, and the statement that needs it."""

    relation: Test
    reason: str
    span: Span | None

    @property
    def text(self) -> str:
        return f"{self.relation} ({self.reason})" if self.reason else str(self.relation)


class Context:
    def __init__(self, values: Values | None = None, settings: Settings = USUAL) -> None:
        self.settings = settings
        self.read_default_float = False
        self.facts = None if values is None else Facts(values)
        self.conditions: dict[Test, Condition] = {}
        self.real_guards: dict[RealRelation, None] = {}
        self.deferred: list[str] = []  # the text of each `require` that only a call can work out
        self.statement: Span | None = None
        self.origins: dict[Node, Origin] = {}
        self.names: dict[Node, str] = {}
        self.hints: dict[Node, str] = {}  # for the origins of nodes that are yet to be claimed
        self.mentioned: set[Symbol] = set()
        self.ellipsis: Shape = ()
        self.elastic: set[Symbol] = set()  # axes of `tensor` and `list` parameters, which broadcast when they are 1
        self.forms_are_complete = True  # until a length or a test of sizes says what their forms do not show
        self.seed = Input("seed", (), DType.i64)
        self.random_numbers: Size = ZERO
        self.steps = 0
        self.formals = 0  # the inputs that have been made for custom gradients
        self.parts: dict[Node, int] = {}  # of each concat, once those nested in it are merged
        self.weights: dict[Atom, tuple[int, int]] = {}

        self.equal_to: dict[Symbol, Size] = {}
        self.exact: dict[Atom, Size] = {}  # divisions that the conditions leave no remainder
        self.zero: set[Size] = set()
        self._resolved: dict[Size, Size] = {}
        self._atoms: dict[Atom, Size] = {}

        self.stand_ins: set[Symbol] = set()
        self.optional: set[Node] = set()
        self.open_dtypes: dict[Node, bool] = {}
        self.wanted_dtypes: dict[str, DType] = {}

    @property
    def static(self) -> bool:
        return self.facts is None

    def default_float(self) -> DType:
        """The graph of a call that asks for it serves only calls under the same default."""
        self.read_default_float = True
        return self.settings.default_float

    # Equal sizes

    def resolve(self, value: Size) -> Size:
        """The one form of all the sizes that the conditions make equal to this one."""
        if value.constant is not None or not (self.equal_to or self.exact):
            return value
        if (name := value.as_symbol) and name not in self.equal_to:
            return value
        if value not in self._resolved:
            current = value
            while (following := current.substitute(self.equal_to, self._atoms)) != current:
                current = following
            self._resolved[value] = current
        return self._resolved[value]

    def replace(self, factor: Atom, value: Size) -> None:
        if isinstance(factor, Symbol):
            self.equal_to[factor] = value
        else:
            self.exact[factor] = value
        self._resolved, self._atoms = {}, dict(self.exact)

    @contextmanager
    def supposing(self, about_sizes: bool = False) -> Iterator[None]:
        """For a branch that a call may not take: what is learnt inside is forgotten."""
        were_complete = self.forms_are_complete
        self.forms_are_complete &= not about_sizes
        kept = dict(self.conditions), dict(self.equal_to), dict(self.exact), set(self.zero)
        try:
            yield
        finally:
            self.conditions, self.equal_to, self.exact, self.zero = kept
            self.forms_are_complete = were_complete
            self._resolved, self._atoms = {}, dict(self.exact)

    # Conditions and questions

    def known(self, test: Test) -> bool | None:
        """The answer, where it is the same for every call that keeps the conditions."""
        if test in self.conditions:
            return True
        if isinstance(test, RealRelation):
            return None
        answer = test.decided()
        if answer is None and (self.equal_to or self.exact):
            return Relation(test.op, self.resolve(test.left), self.resolve(test.right)).decided()
        return answer

    def require(self, test: Test, reason: str, explain: Callable[[], Mistake]) -> None:
        """Makes the test a condition of the op. `explain` gives the error for when it fails, now or at this call."""
        answer = self.known(test)
        if answer:
            return
        if answer is False or (self.facts and not test.evaluate(self.facts.values)):
            mistake = explain()
            mistake.failed = test
            raise mistake
        self.conditions[test] = Condition(test, reason, self.statement)

    def ask(self, test: Test, guess: bool | None = None) -> bool:
        """The answer at this call, under a guard. With no call it is `guess`, and without that, undecided."""
        answer = self.known(test)
        if answer is not None:
            return answer
        if self.facts is None:
            if guess is None:
                raise Undecided
            return guess
        if isinstance(test, Relation):
            self.forms_are_complete = False
            return self.facts.holds(test)
        answer = test.evaluate(self.facts.values)
        self.real_guards[test if answer else ~test] = None
        return answer

    def fix(self, value: int | Size) -> int:
        """The number at this call, under a guard."""
        if isinstance(value, int):
            return value
        if (number := self.resolve(value).constant) is not None:
            return number
        if self.facts is None:
            raise Undecided
        self.forms_are_complete = False
        return self.facts.fix(value)

    def extent(self, value: int | Size, what: str) -> Size:
        """The value as the length of an axis, which is never negative."""
        length = size(value)
        self.require(
            at_most(0, length),
            f"{what} is not negative",
            lambda: Mistake(f"{what} must not be negative, but is {self.show(length)}"),
        )
        name = self.resolve(length).as_symbol
        if name and name.signed and name not in self.stand_ins:
            self.replace(name, symbol(name.name))
        return length

    def axis(self, axis: int, x: Node, extra: int = 0) -> int:
        """The axis, counted from 0, of `x` with `extra` more axes."""
        rank = len(x.shape) + extra
        if -rank <= axis < rank:
            return axis % rank
        if self.static and set(self.ellipsis) & set(x.shape):
            raise Undecided
        hint = f"the axis must be from {-rank} to {rank - 1}" if rank else "a 0-d tensor has no axes"
        message = (
            f"axis {axis} is out of range for {self.name(x)}, which has rank {len(x.shape)}: {self.shape(x.shape)}"
        )
        raise Mistake(message, hint, argument="axis")

    def axes(self, axes: Sequence[int], x: Node) -> tuple[int, ...]:
        found = [self.axis(axis, x) for axis in axes]
        for i, axis in enumerate(found):
            if axis in found[:i]:
                message = f"axis {axis} is repeated in {list(axes)}: {self.name(x)} has rank {len(x.shape)}"
                raise Mistake(message, argument="axis")
        return tuple(sorted(found))

    # Stand-ins, when there is no call

    def stand_in(self, signed: bool = False) -> Size:
        made = symbol(f"_{len(self.stand_ins)}?", "signed" if signed else "flexible")
        self.stand_ins |= made.symbols()
        return made

    def placeholder(self, like: Node, shape: Shape) -> Node:
        made = Input(f"?{len(self.open_dtypes)}", shape, like.dtype)
        self.open_dtypes[made] = self.is_open(like)
        return made

    def sample(self, items: UnknownList | Unknown) -> Value:
        """One item, whose unknown sizes are its own."""
        if isinstance(items, Unknown):
            return UNKNOWN
        if isinstance(items.item, Node):
            shape = tuple(self.stand_in() if n.symbols() & self.stand_ins else n for n in items.item.shape)
            return self.placeholder(items.item, shape)
        return self.stand_in(signed=True) if isinstance(items.item, Size) else UNKNOWN

    def is_open(self, root: Node) -> bool:
        """Whether the node's dtype is a stand-in, about which nothing may be concluded."""
        if not self.static:
            return False
        for node in topological([root], self.open_dtypes.__contains__):
            if node not in self.open_dtypes:
                sources = node.operands[:1] if isinstance(node, Take | Put | SegmentSum | Custom) else node.operands
                sources = () if isinstance(node, TopK | Search) else sources
                if isinstance(node, Map) and (
                    node.op in COMPARISONS or node.op in ("cast", "bitcast", "uniform", "where")
                ):
                    sources = node.args[1:] if node.op == "where" else ()
                self.open_dtypes[node] = any(self.open_dtypes[source] for source in sources)
        return self.open_dtypes[root]

    def refuse_dtype(self, nodes: Sequence[Node], mistake: Mistake, wanted: DType | None = None) -> None:
        """Raises the mistake, unless the dtype at fault is a stand-in. `wanted` is one that would do."""
        if not any(map(self.is_open, nodes)):
            raise mistake
        if wanted:
            beneath = topological(nodes, lambda node: not self.is_open(node))
            self.wanted_dtypes |= {node.name: wanted for node in beneath if isinstance(node, Input)}

    # Words for errors

    def claim(self, roots: Sequence[Node], span: Span | None) -> None:
        """Records the statement that made the nodes which have no origin yet."""
        origin, pending = Origin(None, span), list(roots)
        while pending:
            if (node := pending.pop()) not in self.origins:
                self.origins[node] = Origin(None, span, self.hints[node]) if node in self.hints else origin
                pending += node.operands

    def hint(self, word: str, node: Node) -> Node:
        """Says what a kernel may call a node, if the spec gives it no name."""
        self.hints[node] = word
        return node

    def name(self, node: Node, otherwise: str = "the tensor") -> str:
        return self.names.get(node, otherwise)

    def show(self, value: Size | int) -> str:
        """A size in the user's names, and with its number if there is a call."""
        value = size(value)
        symbols = value.symbols()
        if self.facts is None:
            return "_" if symbols & self.stand_ins else str(value)
        self.mentioned |= symbols
        number = self.facts.peek(value)
        named = 0 < len(symbols) < 6 and all(s.kind in ("named", "signed") for s in symbols)
        return f"{value} = {number}" if named and value not in self.ellipsis else str(number)

    def show_number(self, number: Number) -> str:
        text = number_text(number)
        if self.facts is None or isinstance(number, int | float):
            return text
        return f"{text} = {host_floats.evaluate(number, self.facts.values)}"

    def shape(self, shape: Sequence[Size]) -> str:
        if self.facts:
            return str([self.facts.peek(extent) for extent in shape])
        parts, run = [self.show(extent) for extent in shape], len(self.ellipsis)
        for start in range(len(shape) if run else 0):
            if tuple(shape[start : start + run]) == self.ellipsis:
                parts[start : start + run] = ["..."]
                break
        return f"[{', '.join(parts)}]"

    def axis_number(self, axis: int, shape: Shape) -> int:
        """The number to print for an axis: from the end, if it follows a `...` whose length is not known."""
        return axis - len(shape) if self.static and set(self.ellipsis) & set(shape[: axis + 1]) else axis

    def rank(self, x: Node) -> str:
        return count(len(x.shape), "axis", "axes")
