"""A Pygments lexer for `.tops`. It is registered as `tops`, so Sphinx, MkDocs and `pygmentize` find it."""

from __future__ import annotations

from typing import Any, ClassVar

from pygments.lexer import Lexer, RegexLexer, bygroups, words
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text, Whitespace
from pygments.util import ClassNotFound

from topsc.dsl.ir.dtypes import DType

_NAME = r"[^\W\d][\w\u0300-\u036f]*"
_DIGITS = r"[0-9](?:_?[0-9])*"
_KINDS = ("tensor", "list", "int", "ints", "float", "dtype", "str")


class TopsLexer(RegexLexer):
    """Any name that is called is a function, since a file's own ops and its locals may hide the builtins."""

    name = "tops"
    aliases: ClassVar[list[str]] = ["tops", "topsc"]  # type: ignore[misc]
    filenames: ClassVar[list[str]] = ["*.tops"]  # type: ignore[misc]
    mimetypes: ClassVar[list[str]] = ["text/x-tops"]  # type: ignore[misc]

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (r""""[^"\n]*"|'[^'\n]*'""", String),
            (words(("return", "if", "else", "for"), suffix=r"\b"), Keyword),
            (words(("and", "or", "not", "is", "in"), suffix=r"\b"), Operator.Word),
            (rf"(op)([ \t]+)(?!(?:if|else|for|in|is|and|or)\b)({_NAME})", bygroups(Keyword, Whitespace, Name.Function)),
            (r"""import(?=\s*["'])""", Keyword.Namespace),
            (r"mut(?=[ \t]+\w+[ \t]*:)", Keyword),
            (r"(\})(\s*)(backward)\b", bygroups(Punctuation, Whitespace, Keyword)),
            (r"require\b(?![ \t]*(?:[=,:)\]]|$))", Keyword),
            (words(("true", "false", "True", "False", "None", "inf", "nan"), suffix=r"\b"), Keyword.Constant),
            (rf"{_NAME}(?=\()", Name.Function),
            (words((*_KINDS, *(dtype.name for dtype in DType)), suffix=r"\b(?!=[^=])"), Keyword.Type),
            (_NAME, Name),
            (r"\.\.\.", Keyword.Constant),
            (r"0[xX](?:_?[0-9a-fA-F])+|0[bB](?:_?[01])+", Number),
            (rf"(?:{_DIGITS}(?:\.(?!\.\.)(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?", Number),
            (r"->|(?:\*\*|//|<<|>>|[-+*/%&|^<>=])=?|!=|~", Operator),
            (r"[()\[\]{},:.;]", Punctuation),
            (r".", Text),
        ]
    }


def lexer_for(language: str) -> Lexer:
    """One that keeps every line, and that colours nothing if Pygments does not know the language."""
    try:
        return TopsLexer(stripnl=False) if language == "tops" else get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return TextLexer(stripnl=False)
