"""Which gradients each part of a backward pass serves, so that a call leaves out what only unwanted ones need.

The host passes None for a tensor that no wanted gradient needs. Triton compiles a kernel apart for that, without the
statements under `if d_w_ptr is not None`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from topsc.codegen.kernel import ir
from topsc.codegen.kernel.ir import Assignment, Comment, Expr, Function, If, Invocation, Loop, Statement, Statements
from topsc.codegen.kernel.parameters import Pointer, PointerTable
from topsc.codegen.kernel.passes import variables
from topsc.codegen.kernel.tiles import name
from topsc.codegen.plan import Launch

Names = frozenset[str]
_NONE: Names = frozenset()
_ALWAYS = ""  # stands for a pointer that is never None


class Needs:
    """A need names the inputs whose gradients something serves. What all of them need is never left out."""

    def __init__(self, launches: Iterable[Launch], results: Mapping[str, Names], wanted: Iterable[str]) -> None:
        """`results` has the need of each buffer that becomes a gradient, by its name."""
        self.everything = frozenset(wanted)
        self._flows = {launch: _KernelFlow(launch.kernel) for launch in launches if len(self.everything) > 1}
        self._keys = {launch: _keys(launch) for launch in self._flows}
        self._needs: dict[Hashable, Names] = defaultdict(frozenset, {_ALWAYS: self.everything})
        self._needs.update(results.items())
        edges = [edge for launch in reversed(self._flows) for edge in self._edges(launch)]
        self._spread(edges)
        self._needs.update({key: self.everything for key, need in self._needs.items() if not need})
        self._spread(edges)

    def _spread(self, edges: Sequence[tuple[Hashable, Hashable]]) -> None:
        while missing := [(a, b) for a, b in edges if not self._needs[b] <= self._needs[a]]:
            for feeder, fed in missing:
                self._needs[feeder] |= self._needs[fed]

    def of_buffer(self, buffer: str) -> Names:
        return self._needs.get(buffer, self.everything)

    def of_launch(self, launch: Launch) -> Names:
        if launch not in self._flows:
            return self.everything
        return self._of_pointers(launch, self._flows[launch].entry.stored)

    def guarded(self, launch: Launch) -> Launch:
        """The launch with a kernel that touches no tensor that may be None."""
        if launch not in self._flows:
            return launch
        kernel = self._flows[launch].guarded(lambda pointers: self._of_pointers(launch, pointers))
        return replace(launch, kernel=kernel)

    def _of_pointers(self, launch: Launch, pointers: Iterable[str]) -> Names:
        keys = self._keys[launch]
        return _NONE.union(*(self._needs[keys[pointer]] for pointer in pointers))

    def _edges(self, launch: Launch) -> Iterator[tuple[Hashable, Hashable]]:
        """Pairs of which the first is needed whenever the second is. A table's tensors are there or not as one."""
        keys, entry = self._keys[launch], self._flows[launch].entry
        for pointer, fed in entry.feeds.items():
            yield from ((keys[pointer], keys[each]) for each in fed if pointer in keys)
        for table in launch.parameters:
            if isinstance(table, PointerTable):
                written = {view.base for view in (*launch.step.written.values(), *launch.step.partials.values())}
                for buffer in table.buffers:
                    yield buffer.name, keys[table.name]
                    if table.name in entry.stored and buffer in written:
                        yield keys[table.name], buffer.name


def _keys(launch: Launch) -> dict[str, Hashable]:
    keys: dict[str, Hashable] = {_ALWAYS: _ALWAYS}
    for each in launch.parameters:
        if isinstance(each, Pointer | PointerTable):
            keys[each.name] = each.buffer.name if isinstance(each, Pointer) else (launch, each.name)
    return keys


class _KernelFlow:
    def __init__(self, kernel: ir.Kernel) -> None:
        *pieces, entry = kernel.functions
        self.kernel = kernel
        self.pieces = {function.name: _Flow(function, {}) for function in pieces}
        self.entry = _Flow(entry, self.pieces)

    def guarded(self, need: Callable[[Iterable[str]], Names]) -> ir.Kernel:
        calls = [each for each in ir.nested(self.entry.function.body) if isinstance(each, Invocation)]
        functions = []
        for flow in self.pieces.values():
            sites = [self.entry.passed(call) for call in calls if call.function == flow.function.name]

            def at_sites(pointers: Iterable[str], sites: Sequence[Mapping[str, str]] = sites) -> frozenset[Hashable]:
                pairs = ((number, site[pointer]) for pointer in pointers for number, site in enumerate(sites))
                return frozenset((number, wanted) for number, given in pairs for wanted in need([given]))

            functions.append(flow.guarded(at_sites))
        return replace(self.kernel, functions=(*functions, self.entry.guarded(need)))


class _Flow:
    """Liveness in one function, where a variable is live for some of the pointers that are `stored` through.

    `feeds` has those for each parameter. A pointer that is loaded from a table counts as the table.
    """

    def __init__(self, function: Function, callees: Mapping[str, _Flow]) -> None:
        self.function, self.callees = function, callees
        statements = list(ir.nested(function.body))
        self.tables = {
            each.targets[0]: next(x.attribute for x in each.value.walk() if x.op == "load")
            for each in statements
            if isinstance(each, Assignment) and any(x.attribute == "pointer_type" for x in each.value.walk())
        }
        self.stored = _NONE.union(*map(self._stores, statements)) or frozenset([_ALWAYS])
        self._serves: dict[int, Names] = defaultdict(frozenset)
        self._at_heads: dict[int, dict[str, Names]] = defaultdict(dict)
        before = None
        while before != (now := (dict(self._serves), dict(self._at_heads))):
            before, self.feeds = now, self._through(function.body, {})

    def passed(self, call: Invocation) -> dict[str, str]:
        pairs = zip(self.callees[call.function].function.parameters, call.args, strict=True)
        names = {each.name: x.attribute for each, x in pairs if x.op == "name"}
        return {_ALWAYS: _ALWAYS} | {own: self.tables.get(given, given) for own, given in names.items()}

    def _stores(self, statement: Statement) -> Names:
        if isinstance(statement, Invocation):
            passed = self.passed(statement)
            return frozenset(passed[each] for each in self.callees[statement.function].stored)
        return frozenset([statement.tensor] if isinstance(statement, ir.Store) else [])

    def _through(self, body: Statements, after: Mapping[str, Names]) -> dict[str, Names]:
        """What is live before these statements."""
        live = dict(after)
        for statement in reversed(body):
            serves = self._serves[id(statement)] | self._stores(statement)
            read = dict.fromkeys(_read(statement), _NONE)
            match statement:
                case Assignment(targets, _, operator):
                    serves = serves.union(*((live.get if operator else live.pop)(each, _NONE) for each in targets))
                case Loop():
                    head = self._through(statement.body, _merged([live, self._at_heads[id(statement)]]))
                    live = self._at_heads[id(statement)] = _merged([live, head])
                    serves = serves.union(*(self._serves[id(inner)] for inner in statement.body))
                case If(_, bodies):
                    live = _merged([self._through(each, live) for each in bodies])
                    serves = serves.union(*(self._serves[id(inner)] for each in bodies for inner in each))
                case Invocation():
                    read = self._read_by(statement, read)
                case ir.Assert() | ir.Barrier():
                    serves = self.stored
            self._serves[id(statement)] = serves
            live = _merged([live, {each: own or serves for each, own in read.items()}])
        return live

    def _read_by(self, call: Invocation, read: dict[str, Names]) -> dict[str, Names]:
        """A parameter that is only handed on may be None, for as long as the callee does not use it."""
        callee, passed = self.callees[call.function], self.passed(call)
        parameters = {each.name for each in self.function.parameters}
        for each, x in zip(callee.function.parameters, call.args, strict=True):
            if x.op == "name" and x.attribute in parameters:
                read[x.attribute] |= {passed[pointer] for pointer in callee.feeds.get(each.name, ())}
        return read

    def guarded(self, need: Callable[[Iterable[str]], frozenset[Hashable]]) -> Function:
        """The function runs only if one of the pointers that it stores through is needed."""
        order = {each.name: place for place, each in enumerate(self.function.parameters)}

        def test(pointers: Names) -> Expr:
            kept = sorted(pointers, key=order.__getitem__)
            for pointer in reversed(kept[:]):
                if need(rest := [other for other in kept if other != pointer]) == need(kept):
                    kept = rest
            return Expr("any_given", tuple(map(name, kept)))

        def visit(body: Statements, around: frozenset[Hashable]) -> Statements:
            runs: list[_Run] = []
            comments: list[Statement] = []
            for statement in body:
                if isinstance(statement, Comment):
                    comments.append(statement)
                elif serves := self._serves[id(statement)]:
                    own = need(serves)
                    if isinstance(statement, Loop):
                        statement = replace(statement, body=visit(statement.body, own))
                    elif isinstance(statement, If):
                        statement = replace(statement, bodies=tuple(visit(each, own) for each in statement.bodies))
                    is_free = own == around or (isinstance(statement, Assignment) and self._is_constant(statement))
                    _add(runs, _Run(None if is_free else test(serves), [*comments, statement]))
                    comments = []
            blocks = ([If((run.test,), (tuple(run.body),))] if run.test else run.body for run in runs)
            return tuple(statement for block in blocks for statement in block)

        return replace(self.function, body=visit(self.function.body, need(self.stored)))

    def _is_constant(self, statement: Assignment) -> bool:
        """As the start of a running total is, which costs nothing where it is not used."""
        return (
            _read(statement) <= {each.name for each in self.function.parameters if each.is_constexpr}
            and not statement.operator
        )


@dataclass
class _Run:
    """Statements under one test."""

    test: Expr | None
    body: list[Statement]


def _add(runs: list[_Run], new: _Run) -> None:
    """Plain arithmetic under the same test moves down to it, for the sake of fewer tests."""
    place = next((at for at in reversed(range(len(runs))) if runs[at].test == new.test), None)
    if place is not None and (place == len(runs) - 1 or (new.test and _may_pass(runs[place], runs[place + 1 :]))):
        new.body[:0] = runs.pop(place).body
        if 0 < place < len(runs) and runs[place - 1].test == runs[place].test:
            runs[place - 1].body += runs.pop(place).body
    runs.append(new)


def _may_pass(run: _Run, later: Sequence[_Run]) -> bool:
    others = [statement for each in later for statement in each.body]
    loads = any(x.op == "load" for each in run.body for root in ir.operands(each) for x in root.walk())
    if loads or not all(isinstance(each, Assignment | Comment) for each in run.body):
        return False
    mine, theirs = (variables(Function("", (), "", tuple(body))) for body in (run.body, others))
    return mine.isdisjoint(theirs | ir.names_read(others)) and theirs.isdisjoint(ir.names_read(run.body))


def _read(statement: Statement) -> set[str]:
    return {x.attribute for root in ir.operands(statement) for x in root.walk() if x.op == "name"}


def _merged(tables: Sequence[Mapping[str, Names]]) -> dict[str, Names]:
    merged = dict(tables[0])
    for table in tables[1:]:
        merged |= {each: merged.get(each, _NONE) | serves for each, serves in table.items()}
    return merged
