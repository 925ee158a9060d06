"""Makes the syntax tree, with one method for each rule of `tops.lark`."""

from __future__ import annotations

import builtins
from typing import Any, NamedTuple

from lark import Transformer

from topsc.grammar import limits, syntax
from topsc.grammar.errors import Diagnostic, SpecError
from topsc.grammar.lexer import CONSTANTS
from topsc.grammar.source import Span


class Word(NamedTuple):
    """What the parser carries for a token."""

    kind: str
    text: str
    span: Span


Parts = list[Any]
_BASES = {"0x": 16, "0b": 2}


def _span(first: Any, last: Any) -> Span:
    return Span(first.span.source, first.span.start, last.span.end)


def _nodes(parts: Parts) -> tuple[Any, ...]:
    return tuple([part for part in parts if not isinstance(part, Word)])


def _name(token: Word) -> syntax.Name:
    return syntax.Name(token.span, token.text)


def _run(kind: type[syntax.Run]) -> Any:
    def build(self: Builder, parts: Parts) -> syntax.Run:
        operators = tuple(syntax.Operator(token.span, token.text) for token in parts[1::2])
        return kind(_span(parts[0], parts[-1]), tuple(parts[::2]), operators)

    return build


def _number(word: Word) -> int | float:
    base = _BASES.get(word.text[:2].lower(), 10)
    if base == 10 and not word.text.replace("_", "").isdigit():
        return float(word.text)
    if len(word.text) > 200 or int(word.text, base) > limits.INTEGER:
        raise SpecError(Diagnostic("this integer does not fit in 64 bits", word.span, "write it as a float"))
    return int(word.text, base)


class Builder(Transformer):
    """Each method gets all of its rule's parts: nodes and words."""

    disjunction = conjunction = _run(syntax.Logic)
    comparison = _run(syntax.Comparison)
    bit_or = bit_xor = bit_and = shift = sum = product = power = _run(syntax.Arithmetic)

    def file(self, parts: Parts) -> tuple[Any, ...]:
        return _nodes(parts)

    def import_(self, parts: Parts) -> syntax.Import:
        return syntax.Import(_span(*parts), parts[1].text[1:-1])

    def op(self, parts: Parts) -> syntax.Op:
        return syntax.Op(
            _span(parts[0], parts[-1]),
            _name(parts[1]),
            tuple(part for part in parts if isinstance(part, syntax.Parameter)),
            next((part for part in parts if isinstance(part, syntax.Expression)), None),
            tuple(part for part in parts if isinstance(part, syntax.Statement)),
            backward=parts[-1] if isinstance(parts[-1], syntax.Backward) else None,
        )

    def backward(self, parts: Parts) -> syntax.Backward:
        words = [part for part in parts if isinstance(part, Word)]
        names = tuple(_name(word) for word in words if word.kind == "NAME")
        body = tuple(part for part in parts if isinstance(part, syntax.Statement))
        return syntax.Backward(_span(parts[0], next(word for word in words if word.text == ")")), names, body)

    def parameter(self, parts: Parts) -> syntax.Parameter:
        mutable = parts[1].text != ":"
        name, _, kind, *default = parts[mutable:]
        return syntax.Parameter(_span(parts[0], parts[-1]), name.text, kind, default[1] if default else None, mutable)

    def update(self, parts: Parts) -> syntax.Assign:
        """`x[i] += e` is `x[i] = x[i] + (e)`, which assigns to `x`."""
        *left, sign, value = parts
        name, span = _name(left[0]), _span(parts[0], value)
        place = self.index([name, *left[1:]]) if left[1:] else None
        if sign.text != "=":
            value = syntax.Arithmetic(span, (place or name, value), (syntax.Operator(sign.span, sign.text[:-1]),))
        return syntax.Assign(span, syntax.Replaced(span, place, value) if place else value, name)

    def invoke(self, parts: Parts) -> syntax.Invoke:
        call = self.call([_name(parts[0]), *parts[1:]])
        return syntax.Invoke(call.span, call)

    def assign(self, parts: Parts) -> syntax.Assign:
        return syntax.Assign(_span(parts[0], parts[-1]), parts[-1], parts[0])

    def targets(self, parts: Parts) -> syntax.Name | syntax.Targets:
        return parts[0] if len(parts) == 1 else syntax.Targets(_span(parts[0], parts[-1]), _nodes(parts))

    def grouped_targets(self, parts: Parts) -> syntax.Name | syntax.Targets:
        return parts[1]

    def listed_targets(self, parts: Parts) -> syntax.Targets:
        return syntax.Targets(_span(parts[0], parts[-1]), _nodes(parts))

    def require(self, parts: Parts) -> syntax.Require:
        message = parts[3].text[1:-1] if len(parts) > 2 else None
        return syntax.Require(_span(parts[0], parts[-1]), parts[1], message)

    def return_(self, parts: Parts) -> syntax.Return:
        return syntax.Return(_span(*parts), parts[1])

    def values(self, parts: Parts) -> syntax.Expression:
        return parts[0] if len(parts) == 1 else syntax.Tuple(_span(parts[0], parts[-1]), _nodes(parts))

    def conditional(self, parts: Parts) -> syntax.Conditional:
        return syntax.Conditional(_span(parts[0], parts[-1]), *parts[::2])

    def unary(self, parts: Parts) -> syntax.Unary:
        return syntax.Unary(_span(*parts), parts[0].text, parts[1])

    def call(self, parts: Parts) -> syntax.Call:
        return syntax.Call(_span(parts[0], parts[-1]), parts[0], _nodes(parts[1:]))

    def index(self, parts: Parts) -> syntax.Index:
        return syntax.Index(_span(parts[0], parts[-1]), parts[0], _nodes(parts[1:]))

    def attribute(self, parts: Parts) -> syntax.Attribute:
        return syntax.Attribute(_span(parts[0], parts[-1]), parts[0], parts[2].text)

    def keyword(self, parts: Parts) -> syntax.Keyword:
        return syntax.Keyword(_span(parts[0], parts[-1]), parts[0].text, parts[2])

    def slice(self, parts: Parts) -> syntax.Slice:
        bounds: builtins.list[Any] = [None, None, None]
        colons = 0
        for part in parts:
            if isinstance(part, Word):
                colons += 1
            else:
                bounds[colons] = part
        return syntax.Slice(_span(parts[0], parts[-1]), *bounds)

    def name(self, parts: Parts) -> syntax.Name:
        return _name(parts[0])

    def literal(self, parts: Parts) -> syntax.Literal:
        word = parts[0]
        if word.kind == "NUMBER":
            return syntax.Literal(word.span, _number(word))
        return syntax.Literal(word.span, word.text[1:-1] if word.kind == "STRING" else CONSTANTS.get(word.text, ...))

    def broken(self, parts: Parts) -> syntax.Broken:
        return syntax.Broken(parts[0].span)

    def parentheses(self, parts: Parts) -> syntax.Expression:
        span = _span(parts[0], parts[-1])
        return syntax.Parentheses(span, parts[1]) if len(parts) == 3 else syntax.Tuple(span, _nodes(parts))

    def list(self, parts: Parts) -> syntax.List:
        return syntax.List(_span(parts[0], parts[-1]), _nodes(parts))

    def comprehension(self, parts: Parts) -> syntax.Comprehension:
        return syntax.Comprehension(_span(parts[0], parts[-1]), parts[1], tuple(parts[2:-1]))

    def loop(self, parts: Parts) -> syntax.Loop:
        return syntax.Loop(_span(parts[0], parts[-1]), parts[1], parts[3], parts[5] if len(parts) > 4 else None)
