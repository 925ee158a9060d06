"""Says what went wrong at a token that the grammar refuses, and what was probably meant."""

from topsc.grammar.errors import Diagnostic
from topsc.grammar.lexer import CONSTANTS, KEYWORDS, Token
from topsc.grammar.source import Source, Span

_OP_FORM = "an op is written `op name(x: [N, D]) { return ... }`"
_OPERATORS = frozenset({"+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>"})
_OPERANDS = frozenset({"NAME", "NUMBER", "STRING", *CONSTANTS})
_FOREIGN_STATEMENTS = {
    "if": "there is no `if` statement; write `a if flag else b`, or where(mask, a, b)",
    "else": "there is no `if` statement; write `a if flag else b`, or where(mask, a, b)",
    "for": "there is no `for` statement; write a comprehension, [f(x) for x in xs]",
    "while": "there are no loops; write a comprehension, [f(x) for x in xs]",
    "assert": "write `require` for a condition on sizes",
    "let": "assign without a keyword: y = ...",
    "var": "assign without a keyword: y = ...",
    "const": "assign without a keyword: y = ...",
    "//": "comments start with #",
    "/": "comments start with #",
}


def explain(tokens: list[Token], start: int, at: int, in_body: bool, source: Source) -> Diagnostic:
    """`tokens` are one op's or import's, `tokens[at]` is refused, and its statement begins at `start`."""
    last = tokens[-1]
    token = tokens[at] if at < len(tokens) else Token("eof", "", last.end, last.end)
    message, hint, culprit = (_in_body if in_body else _outside_body)(tokens[start:at], token, tokens[at + 1 :])
    return Diagnostic(message, Span(source, culprit.start, culprit.end), hint)


def _unexpected(token: Token) -> str:
    if token.kind == "eof":
        return "the text ends too early"
    if token.kind == "END" and token.text not in (";", "}"):
        return "the line ends too early"
    return f"unexpected {token.text!r}"


def _in_body(before: list[Token], token: Token, after: list[Token]) -> tuple[str, str | None, Token]:
    first = before[0] if before else token
    kinds = [token.kind for token in before]
    if first.text in _FOREIGN_STATEMENTS and "=" not in kinds and token.kind != "=":
        if first.kind in KEYWORDS and after and after[0].kind == "=":
            return f"{first.text!r} is a keyword, and cannot be a name", None, first
        return f"a statement cannot start with {first.text!r}", _FOREIGN_STATEMENTS[first.text], first
    if kinds == ["NAME"] and token.kind in _OPERATORS and after and after[0].kind == "=":
        return f"{token.text}= is written with no space", None, token
    if kinds[:2] == ["NAME", "["] and "=" not in kinds and token.kind in ("[", ","):
        return "an assignment to elements has one name and one index", "write x[i, j] = ...", token
    if kinds == ["NAME"] and token.kind == ":":
        return "only parameters have types", f"write {first.text} = ...", token
    if not before and token.kind in _OPERATORS:
        hint = "to continue a statement on the next line, put it in parentheses"
        return f"a statement cannot start with {token.text!r}", hint, token
    if not {"=", "AUGMENT", "return", "require"} & set(kinds):
        if token.kind in KEYWORDS | set(CONSTANTS) and after and after[0].kind in ("=", ","):
            return f"{token.text!r} is a keyword, and cannot be a name", None, token
        hint = "assign the value to a name, or put `return` before it"
        return "expected an assignment, `require` or `return`", hint, first
    if kinds == ["return"] and token.kind == "END":
        return "`return` needs a value", "the value starts on the same line", first
    return _unexpected(token), _expression_hint(kinds, token), token


def _expression_hint(kinds: list[str], token: Token) -> str | None:
    previous = kinds[-1]
    if token.kind == "//" or (previous == "/" and token.kind == "*"):
        return "comments start with #"
    if token.kind in ("&", "|") and previous == token.kind:
        return "write `and` and `or` for flags, & and | for tensors"
    if token.kind == "*" and previous in ("(", "[", ","):
        return "there is no * unpacking; join lists with +"
    if token.kind == "=":
        return "write == to compare; a statement has one ="
    if token.kind in (")", "]") and sum(map(kinds.count, "([")) == sum(map(kinds.count, ")]")):
        return "this bracket closes nothing"
    if token.kind == "for":
        return "a comprehension needs square brackets: [f(x) for x in xs]"
    if kinds.count("if") > kinds.count("else") and "for" not in kinds:
        return "`a if flag` needs an `else b`"
    if token.kind == "END":
        return "to continue a statement on the next line, put it in parentheses"
    if token.kind == "NAME" and previous == "NUMBER":
        return "write * to multiply, as in 2*H"
    if token.kind in _OPERANDS and previous in _OPERANDS | {")", "]"}:
        return "a comma or an operator is missing before it"
    return None


def _outside_body(before: list[Token], token: Token, after: list[Token]) -> tuple[str, str | None, Token]:
    kinds = [token.kind for token in before]
    if "backward" in kinds and kinds.count("{") == 1:
        return _unexpected(token), "a gradient is written `} backward(d_y) { return ... }`", token
    if kinds[:1] == ["{"] and kinds.count("{") > kinds.count("}"):
        return "'{' is never closed", "add the missing '}' at the end of the op", before[0]
    if kinds == ["import"]:
        return "`import` needs a file name in quotes", 'write import "norms.tops"', token
    if kinds[:1] != ["op"]:
        if token.text == "op" and after and after[0].kind in KEYWORDS | set(CONSTANTS):
            return f"{after[0].text!r} is a keyword, and cannot be a name", None, after[0]
        hint = "comments start with #" if token.kind in ("/", "//") else _OP_FORM
        return f"expected `op` or `import`, but found {token.text!r}", hint, token
    depth = sum(map(kinds.count, "([")) - sum(map(kinds.count, ")]"))
    if depth == 1 and kinds[-1] in ("(", ",") and token.kind in KEYWORDS | set(CONSTANTS):
        return f"{token.text!r} is a keyword, and cannot be a name", None, token
    if depth == 1 and kinds[-1] == "NAME" and kinds[-2] in ("(", ",") and "->" not in kinds:
        name = before[-1].text
        return f"parameter {name} needs a type", f"write {name}: [N, D], {name}: tensor or {name}: int", before[-1]
    if depth == 0 and len(kinds) > 2:
        several = token.kind == "," and "->" in kinds
        hint = "put several result types in parentheses" if several else "the body goes in braces: { return ... }"
        return f"expected '{{', but {_unexpected(token).replace('unexpected', 'found')}", hint, token
    return _unexpected(token), _expression_hint(kinds, token) or _OP_FORM, token
