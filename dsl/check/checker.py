"""Checks an op's body by working out its expressions, with graph nodes for tensors and symbols for sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from topsc.dsl.builtins import BUILTINS, Builtin
from topsc.dsl.check import arguments, endings, matching
from topsc.dsl.check.definition import Definition
from topsc.dsl.check.matching import Scope
from topsc.dsl.ir.graph import Input, Map, Node, Origin
from topsc.dsl.semantics import equating, hints, indexing, operators
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.promotion import DTYPE_NAMES, torch_dtype
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Mistake,
    Placed,
    RealRelation,
    Unbound,
    Undecided,
    UnknownList,
    Value,
    count,
    is_number,
    is_tensor,
    kind_of,
    plain,
    too_large,
)
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.sizes import Size, atom
from topsc.grammar import limits, syntax
from topsc.grammar.source import Span

_CONSTANTS: dict[str, Value] = {"inf": math.inf, "nan": math.nan, **DTYPE_NAMES}
_TOO_MANY_STEPS = "the size of the ops up to here, with calls inlined and comprehensions unrolled,"
_STEPS_FOR_A_CALL = 16
_ITEMS_FOR_A_STEP = 16
_LONGEST_HINT = 200


def tensors_in(values: Iterable[Value]) -> list[Node]:
    found: list[Node] = []
    pending, seen = list(values), set()
    while pending:
        value = pending.pop()
        if isinstance(value, (list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending += value
        elif is_tensor(value):
            found.append(value.node if isinstance(value, Placed) else value)
    return found


class Checker:
    """Works out the expressions of one op. Each inlined call gets a checker of its own, on the same context."""

    def __init__(
        self,
        context: Context,
        visible: Mapping[str, Definition | None],
        scope: Scope,
        depth: int = 0,
        in_prelude: bool = False,
    ) -> None:
        self.context, self.visible, self.scope, self.depth, self.in_prelude = context, visible, scope, depth, in_prelude
        self.statement: Span | None = None
        self.stored: Scope = {}
        self.is_looping = False

    def run(self, definition: Definition, mistakes: list[Mistake] | None = None) -> Value:
        """What the op returns, if anything. Its `mut` parameters' values are then in `stored`.

        With `mistakes` it goes on after one, and the statement's names are unknown.
        """
        op, signature, parameters = definition.op, definition.signature, dict(self.scope)
        value = self._block(op.body, mistakes, partial(self._check_results, definition, parameters))
        for name in signature.mutable:
            assigning = (s for s in reversed(op.body) if isinstance(s, syntax.Assign) and name in _assigned(s))
            with _reporting(next(assigning, op.name).span, mistakes):
                self.stored[name] = endings.stored(self.context, name, parameters[name], self.scope[name])
        if op.backward is None or not any(isinstance(each, syntax.Return) for each in op.backward.body):
            return value
        with _reporting(op.backward.span, mistakes):
            own = endings.OwnGradient(self.context, op.backward, value)
            self.scope |= own.scope
            self.context.names |= {x: name for name, x in own.scope.items() if isinstance(x, Node)}
            return self._block(op.backward.body, mistakes, partial(own.attached, signature, parameters))
        return value

    def _block(
        self, statements: Sequence[syntax.Statement], mistakes: list[Mistake] | None, finish: Callable[[Value], Value]
    ) -> Value:
        """`finish` checks what is returned."""
        returned = UNKNOWN if any(isinstance(statement, syntax.Return) for statement in statements) else None
        for statement in statements:
            self.statement = statement.span
            if self.depth == 0:
                self.context.statement = statement.span
            with _reporting(statement.span, mistakes):
                try:
                    value = self._execute(statement)
                except Mistake:
                    self.scope.update(dict.fromkeys(_assigned(statement), UNKNOWN))
                    raise
                try:
                    returned = finish(value) if isinstance(statement, syntax.Return) else returned
                except Mistake as mistake:
                    mistake.span = _item_span(statement.value, mistake.item)
                    raise
        return returned

    def _check_results(self, definition: Definition, scope: Scope, value: Value) -> Value:
        matching.check_results(self.context, definition.name, definition.signature, value, scope)
        return value

    # Statements

    def _execute(self, statement: syntax.Statement) -> Value:
        if isinstance(statement, syntax.Require):
            return self._require(statement.value, statement)
        if isinstance(statement, syntax.Invoke):
            self._check_effect(statement.value)
        target = statement.target if isinstance(statement, syntax.Assign) else None
        value = self.evaluate(statement.value, len(target.items) if isinstance(target, syntax.Targets) else None)
        self._claim([value])
        for name, item in self._unpack(target, value) if target else ():
            self.scope[name] = item
            if isinstance(item, Node) and self.in_prelude:
                self.context.hint(name, item)
            elif isinstance(item, Node):
                if self.depth == 0 and not isinstance(item, Input):
                    self.context.names[item] = name
                if self.context.origins[item].name is None:
                    self.context.origins[item] = Origin(name, self.context.origins[item].span)
        return value

    def _check_effect(self, call: Any) -> None:
        callee = self._callee(call.function)
        if callee is not None and not (isinstance(callee, Definition) and callee.signature.mutable):
            hint = "assign the value to a name, or put `return` before it"
            raise Mistake("expected an assignment, `require` or `return`", hint, span=call.function.span, spelling=True)

    def _claim(self, values: Iterable[Value]) -> None:
        if not self.in_prelude:
            self.context.claim(tensors_in(values), self.statement)

    def _unpack(self, target: syntax.Name | syntax.Targets, value: Value) -> list[tuple[str, Value]]:
        if isinstance(target, syntax.Name):
            return [(target.name, value)]
        names, span = target.items, target.span
        if value is UNKNOWN or isinstance(value, UnknownList):
            value = [self.context.sample(value) for _ in names]
            self._claim(value)
        if not isinstance(value, list | tuple):
            hint = "cut it with split(x, axis=...) or unbind(x, axis)" if is_tensor(value) else None
            raise Mistake(f"{kind_of(value)} cannot be unpacked into {count(len(names), 'name')}", hint, span=span)
        if len(value) != len(names):
            raise Mistake(f"{count(len(names), 'name')} on the left, but {count(len(value), 'value')}", span=span)
        return [pair for name, item in zip(names, value, strict=True) for pair in self._unpack(name, item)]

    def _require(self, node: syntax.Expression, statement: syntax.Require) -> None:
        if isinstance(node, syntax.Parentheses):
            return self._require(node.inner, statement)
        if isinstance(node, syntax.Logic) and node.operators[0].text == "and":
            for operand in node.operands:
                self._require(operand, statement)
            return None

        def explain(test: Value = None) -> Mistake:
            sides = (test.left, test.right) if isinstance(test, Relation | RealRelation) else ()
            symbols = sorted({name for side in sides if isinstance(side, Size) for name in side.symbols()})
            shown = [self.context.show(atom(name)) for name in symbols[:6]]
            shown += [self.context.show_number(side) for side in sides if not isinstance(side, int | float | Size)]
            numbers = ", ".join(text for text in shown if " = " in text)
            message = statement.message or f"the requirement {_one_line(node)} does not hold"
            return Mistake(message + (f": {numbers}" if numbers else ""), span=node.span)

        try:
            is_chain = isinstance(node, syntax.Comparison) and len(node.operators) > 1
            for test in self._comparisons(node) if is_chain else [self.evaluate(node)]:  # type: ignore[arg-type]
                reason, failure = statement.message or "required", lambda test=test: explain(test)
                if isinstance(test, Relation) and test.op == "==":
                    equating.equate(self.context, test.left, test.right, reason, failure, "required")
                elif isinstance(test, Relation | RealRelation):
                    self.context.require(test, reason, failure)
                elif is_tensor(test):
                    raise Mistake("require takes a condition on sizes, but this is a tensor", span=node.span)
                elif not operators.truth(self.context, test):
                    raise failure()
        except Undecided:
            if self.depth == 0:
                self.context.deferred.append(f"{_one_line(node)} ({statement.message or 'required'})")
        return None

    # Expressions

    def evaluate(self, node: syntax.Expression, names_on_left: int | None = None) -> Value:
        self.context.steps += 1
        if self.context.steps > limits.STEPS:
            raise too_large(_TOO_MANY_STEPS, limits.STEPS, node.span)
        if self.depth >= limits.DEPTH:
            raise too_large("the nesting of expressions and calls", limits.DEPTH, node.span)
        self.depth += 1
        try:
            rule = _RULES.get(type(node))
            value = rule(self, node) if rule else _RULES_OF_ASSIGNED[type(node)](self, node, names_on_left)
            if isinstance(value, list) and not isinstance(node, syntax.Name):
                self.context.steps += len(value) // _ITEMS_FOR_A_STEP
            return value
        except Undecided:
            return UNKNOWN
        except Mistake as mistake:
            mistake.span = mistake.span or node.span
            raise
        finally:
            self.depth -= 1

    def _parentheses(self, node: syntax.Parentheses, names_on_left: int | None) -> Value:
        return self.evaluate(node.inner, names_on_left)

    def _known_names(self) -> list[str]:
        return [*self.scope, *self.visible, *(name for name in BUILTINS if name[0] != "_"), *_CONSTANTS]

    def _name(self, node: syntax.Name) -> Value:
        name = node.name
        if name in self.scope:
            if isinstance(self.scope[name], Unbound):
                raise Mistake(f"{name} has no value at this call, since what determines it is None or empty")
            return self.scope[name]
        if name in self.visible or name in BUILTINS:
            raise Mistake(f"{name} is an op, not a value", f"call it: {name}(...)", spelling=True)
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        hint = hints.closest(name, self.scope) or hints.for_name(name, self._known_names())
        if name == "_":
            hint = "in a body, write -1 for a size that reshape should infer"
        elif name[0].isupper():
            hint = hint or f"a size must be in a parameter's shape, or be a parameter `{name}: int`"
        raise Mistake(f"unknown name {name}", hint, spelling=True)

    def _literal(self, node: syntax.Literal) -> Value:
        if node.value is ...:
            raise Mistake("... can stand only in a shape or an index", spelling=True)
        return node.value

    def _attribute(self, node: syntax.Attribute, called: bool = False) -> Value:
        if not called and (dtype := torch_dtype(node)):
            return dtype
        raise Mistake(*hints.for_attribute(node, called, self._known_names()), span=node.span, spelling=True)

    def _items(self, node: syntax.List | syntax.Tuple) -> Value:
        items = []
        for item in node.items:
            if not (isinstance(item, syntax.Literal) and item.value is ...):
                items.append(self.evaluate(item))
            elif isinstance(self.scope.get("..."), tuple):
                items += map(plain, self.scope["..."])
            else:
                raise Mistake("... has no axes here, since no tensor parameter has a ... in its shape", span=item.span)
        operators.limit_length(len(items))
        return items if isinstance(node, syntax.List) else tuple(items)

    def _unary(self, node: syntax.Unary) -> Value:
        value = self.evaluate(node.operand)
        if node.operator != "not":
            return operators.unary(self.context, node.operator, value)
        return ~value if isinstance(value, Relation | RealRelation) else not operators.truth(self.context, value)

    def _apply(self, operator: syntax.Operator, a: Value, b: Value) -> Value:
        try:
            if operator.text in ("in", "not in"):
                return operators.contains(self.context, b, a) == (operator.text == "in")
            if not operator.text.startswith("is"):
                return operators.binary(self.context, operator.text, a, b)
            if a is not None and b is not None and UNKNOWN not in (a, b):
                raise Mistake("`is` only compares with None", "write ==", spelling=True)
            if any(x is UNKNOWN or (isinstance(x, Node) and x in self.context.optional) for x in (a, b)):
                return UNKNOWN
            return (a is b) == (operator.text == "is")
        except Undecided:
            return UNKNOWN
        except Mistake as mistake:
            mistake.span = operator.span
            raise

    def _arithmetic(self, node: syntax.Arithmetic) -> Value:
        result = self.evaluate(node.operands[0])
        for operator, operand in zip(node.operators, node.operands[1:], strict=True):
            result = self._apply(operator, result, self.evaluate(operand))
        return result

    def _comparisons(self, node: syntax.Comparison) -> list[Value]:
        sides = [self.evaluate(operand) for operand in node.operands]
        return [self._apply(*step) for step in zip(node.operators, sides, sides[1:], strict=False)]

    def _comparison(self, node: syntax.Comparison) -> Value:
        tests = self._comparisons(node)
        if len(tests) > 1 and any(map(is_tensor, tests)):
            raise Mistake("comparisons of tensors cannot be chained", "write (a < x) & (x < b)")
        return tests[0] if len(tests) == 1 else all(operators.truth(self.context, test) for test in tests)

    def _logic(self, node: syntax.Logic) -> Value:
        stop_at = node.operators[0].text == "or"
        for operand in node.operands[:-1]:
            value = self.evaluate(operand)
            if operators.truth(self.context, value) == stop_at:
                return stop_at if isinstance(value, Relation | RealRelation) else value
        last = self.evaluate(node.operands[-1])
        if is_tensor(last):
            operators.truth(self.context, last)
        return last

    def _conditional(self, node: syntax.Conditional, names_on_left: int | None) -> Value:
        test = self.evaluate(node.test)
        try:
            return self.evaluate(node.then if operators.truth(self.context, test) else node.otherwise, names_on_left)
        except Undecided:
            pass
        # A fault in one branch may be why the other is there, so it waits for a call that takes it.
        a, b = (
            self._suppose(partial(self.evaluate, branch, names_on_left), isinstance(test, Relation))
            for branch in (node.then, node.otherwise)
        )
        if isinstance(a, Mistake) and isinstance(b, Mistake):
            raise a
        if isinstance(a, Node) and isinstance(b, Node) and a.shape == b.shape:
            either = self.context.placeholder(a, a.shape)
            self.context.open_dtypes[either] |= a.dtype is not b.dtype or self.context.is_open(b)
            return either
        return UNKNOWN

    def _suppose(self, work: Callable[[], Value], about_sizes: bool = False) -> Value:
        """The outcome of code that a call may not reach: its value, or its mistake."""
        with self.context.supposing(about_sizes):
            try:
                return work()
            except Mistake as mistake:
                if mistake.spelling or mistake.fatal:
                    raise
                return mistake

    def _replaced(self, node: syntax.Replaced) -> Value:
        return self._index(node.place, partial(indexing.replaced, new=self.evaluate(node.value)))

    def _index(
        self, node: syntax.Index, apply: Callable[[Context, Value, list[Value]], Value] = indexing.index
    ) -> Value:
        value = self.evaluate(node.value)
        items: list[Value] = []
        for item in node.items:
            if isinstance(item, syntax.Slice):
                items.append(slice(*[part and self.evaluate(part) for part in (item.start, item.stop, item.step)]))
            else:
                items.append(... if isinstance(item, syntax.Literal) and item.value is ... else self.evaluate(item))
        try:
            return apply(self.context, value, items)
        except Mistake as mistake:
            mistake.span = node.span if mistake.item is None else node.items[mistake.item].span
            raise

    def _comprehension(self, node: syntax.Comprehension) -> Value:
        if len(node.loops) > limits.RANK:
            raise too_large("the number of loops", limits.RANK)
        outer = self.scope, self.is_looping
        self.scope, self.is_looping = dict(self.scope), True
        try:
            return self._loop(node, 0)
        finally:
            self.scope, self.is_looping = outer

    def _loop(self, node: syntax.Comprehension, level: int) -> Value:
        if level == len(node.loops):
            return [self.evaluate(node.item)]
        loop = node.loops[level]
        items = self.evaluate(loop.items)
        if items is UNKNOWN or isinstance(items, UnknownList):
            self.scope.update(self._unpack(loop.target, self.context.sample(items)))
            made = self._turn(node, level)
            return UnknownList(made[0] if isinstance(made, list) and len(made) == 1 else UNKNOWN)
        if not isinstance(items, list | tuple):
            hint = "write range(n)" if is_number(items) else "write unbind(x, axis)" if is_tensor(items) else None
            raise Mistake(f"`for` needs a list, but this is {kind_of(items)}", hint, span=loop.items.span)
        results: Value = []
        start = self.context.steps
        for done, item in enumerate(items, 1):
            self.scope.update(self._unpack(loop.target, item))
            made = self._turn(node, level)
            if not isinstance(made, list):
                return UnknownList(UNKNOWN)
            results += made
            operators.limit_length(len(results))
            # Refusing on an estimate spares the time that reaching the limit would take.
            if loop.test is None and (self.context.steps - start) * len(items) > limits.STEPS * done:
                raise too_large(_TOO_MANY_STEPS, limits.STEPS)
        return results

    def _turn(self, node: syntax.Comprehension, level: int) -> Value:
        test = node.loops[level].test
        try:
            if test and not operators.truth(self.context, self.evaluate(test)):
                return []
        except Undecided:
            self._suppose(lambda: self._loop(node, level + 1))
            return UNKNOWN
        return self._loop(node, level + 1)

    # Calls

    def _callee(self, function: syntax.Expression) -> Builtin | Definition | None:
        if isinstance(function, syntax.Attribute):
            self._attribute(function, called=True)
        if isinstance(function, syntax.Broken):
            return None
        if not isinstance(function, syntax.Name):
            raise Mistake("only an op or a builtin can be called", "write * to multiply", spelling=True)
        name, hint = function.name, None
        if name in self.scope:
            hides = name in self.visible or name in BUILTINS
            hint = f"it hides the op {name}; give it another name" if hides else "write * to multiply, or [] to index"
            raise Mistake(f"{name} is a value here, and cannot be called", hint, spelling=True)
        if name in self.visible:
            return self.visible[name]
        if name in BUILTINS and (self.in_prelude or name[0] != "_"):
            return BUILTINS[name]
        hint = hints.for_conversion(name) if name in DTYPE_NAMES else hints.for_name(name, self._known_names())
        raise Mistake(f"unknown op {name}", hint, spelling=True)

    def _call(self, node: syntax.Call, names_on_left: int | None) -> Value:
        callee = self._callee(node.function)
        if callee is None:
            return UNKNOWN
        try:
            given = arguments.pair(node, callee)
        except Mistake as mistake:
            self._hint_at_a_list(mistake, node, callee)
            raise
        values = {name: self.evaluate(argument) for name, argument in given.items()}
        self.context.steps += _STEPS_FOR_A_CALL // (4 if isinstance(callee, Builtin) else 1)
        try:
            if isinstance(callee, Builtin):
                return self._hinted(callee.call(self.context, values, names_on_left), callee.name, values)
            if not callee.sound:
                return UNKNOWN
            scope = matching.bind_parameters(self.context, callee.name, callee.signature, values, callee.in_prelude)
        except Mistake as mistake:
            if mistake.argument in given:
                mistake.span = _item_span(given[mistake.argument], mistake.item)
            self._hint_at_a_list(mistake, node, callee)
            raise
        self._claim(values.values())
        changed = self._mut_arguments(callee, given, values)
        inner = Checker(self.context, callee.visible, scope, self.depth, callee.in_prelude)
        try:
            value = inner.run(callee)
        except Mistake as mistake:
            if callee.in_prelude:
                mistake.message = f"in {callee.name}: {mistake.message}"
            elif mistake.span and len(mistake.notes) < 8:
                mistake.notes.insert(0, (f"inside {callee.name}, which is called above", mistake.span))
            mistake.span, mistake.spelling = node.span, False
            raise
        self.scope |= {name: inner.stored[parameter] for parameter, name in changed.items()}
        return self._hinted(value, callee.name, values)

    def _hinted(self, result: Value, op: str, given: Scope) -> Value:
        """Notes the op that made a result, unless that only chooses or converts, which says nothing of the value."""
        is_telling = isinstance(result, Map) and result.op not in ("cast", "promote", "detach") and op != "where"
        if is_telling and not any(result is argument for argument in given.values()):
            self.context.hint(op.lstrip("_"), result)
        return result

    def _mut_arguments(
        self, callee: Definition, given: Mapping[str, syntax.Expression], values: Scope
    ) -> dict[str, str]:
        """The name that a call rebinds for each `mut` parameter."""
        names: dict[str, str] = {}
        for parameter in callee.signature.mutable:
            if values.get(parameter) is None:
                continue
            argument, reason = given[parameter], f"{callee.name} changes {parameter}"
            if self.is_looping:
                message, hint = f"{reason}, so it cannot be called in a comprehension", "let it return the new value"
                raise Mistake(message, hint, span=argument.span, spelling=True)
            if not isinstance(argument, syntax.Name) or argument.name in names.values():
                message, hint = f"{reason}, so this must be a name of its own", "assign it to one first"
                raise Mistake(message, hint, span=argument.span, spelling=True)
            names[parameter] = argument.name
        return names

    def _hint_at_a_list(self, mistake: Mistake, node: syntax.Call, callee: Builtin | Definition) -> None:
        """For a call that failed because its tensors are given one by one, as in `concat(x, y)`."""
        loose: list[Value] = []
        with suppress(Mistake):
            for argument in node.arguments if arguments.starts_with_a_list(callee) and not mistake.fatal else ():
                value = None if isinstance(argument, syntax.Keyword) else self.evaluate(argument)
                if not (is_tensor(value) or value is UNKNOWN):
                    break
                loose.append(value)
        if len(loose) > 1 and (is_tensor(loose[0]) or mistake.spelling):
            texts = [_one_line(argument) for argument in node.arguments]
            call = ", ".join([f"[{', '.join(texts[: len(loose)])}]", *texts[len(loose) :]])
            mistake.hint = f"put the tensors in one list: {callee.name}({call[:_LONGEST_HINT]})"


@contextmanager
def _reporting(span: Span, mistakes: list[Mistake] | None) -> Iterator[None]:
    """Gives a mistake a place, and goes on after it if there is a list to note it in."""
    try:
        yield
    except Mistake as mistake:
        mistake.span = mistake.span or span
        if mistakes is None or mistake.fatal:
            raise
        mistakes.append(mistake)


def _assigned(statement: syntax.Statement) -> list[str]:
    return [name.name for name in syntax.names_in(statement.target)] if isinstance(statement, syntax.Assign) else []


def _one_line(node: syntax.Expression) -> str:
    return " ".join(node.span.text.split())


def _item_span(node: syntax.Expression, item: int | None) -> Span:
    if item is not None and isinstance(node, syntax.List | syntax.Tuple) and item < len(node.items):
        return node.items[item].span
    return node.span


_RULES: dict[type, Callable[[Checker, Any], Value]] = {
    syntax.Name: Checker._name,
    syntax.Literal: Checker._literal,
    syntax.Broken: lambda checker, node: UNKNOWN,
    syntax.Attribute: Checker._attribute,
    syntax.List: Checker._items,
    syntax.Tuple: Checker._items,
    syntax.Unary: Checker._unary,
    syntax.Arithmetic: Checker._arithmetic,
    syntax.Comparison: Checker._comparison,
    syntax.Logic: Checker._logic,
    syntax.Index: Checker._index,
    syntax.Replaced: Checker._replaced,
    syntax.Comprehension: Checker._comprehension,
}
_RULES_OF_ASSIGNED: dict[type, Callable[[Checker, Any, int | None], Value]] = {
    syntax.Call: Checker._call,
    syntax.Parentheses: Checker._parentheses,
    syntax.Conditional: Checker._conditional,
}
"""For the expressions whose value may depend on how many names it is assigned to."""
