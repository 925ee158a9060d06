"""Files as people save them."""

import unicodedata

import pytest

from topsc.dsl.check.module import load_file
from topsc.grammar.errors import SpecError
from topsc.grammar.reading import from_file, from_text

CLEAN = "# Größe\nop f(x: [N, 2*H]) {\n    a, b = split(x, axis=1)\n    return a * b\n}\n"
FORMS = [
    *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "latin-1")),
    *(CLEAN.replace(*swap).encode() for swap in [("\n", "\r\n"), ("\n", "\r"), ("    ", "\t"), (" ", "\xa0")]),
    *(CLEAN.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-16", "utf-16-be", "utf-32", "cp1252")),
    unicodedata.normalize("NFD", CLEAN).encode(),
    CLEAN.replace("\n", "  \n").replace("{", "{\n \n").encode() + b"\n\n",
    CLEAN.replace(" {", "\n{").replace(")", ",)").rstrip().encode(),
]


@pytest.mark.parametrize("data", FORMS, ids=range(len(FORMS)))
def test_each_form_gives_the_clean_files_op(tmp_path, data):
    (tmp_path / "my ops.tops").write_bytes(data)
    (tmp_path / "main.tops").write_text('import "my ops.tops"')
    spec = load_file(tmp_path / "main.tops").imported["f"]
    assert (spec.doc, spec.signature) == ("Größe", "f(x: [N, 2*H]) -> [N, H]")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x89PNG\0\1", "binary"),
        (b"op \xe9", "0xE9"),
        (b'import "a.tops"', "cycle"),
        (b'import "b"', "no such file"),
        (b'import "."', "folder"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, data, words):
    (tmp_path / "a.tops").write_bytes(data)
    with pytest.raises(SpecError, match=words):
        load_file(tmp_path / "a.tops")


def test_a_name_is_the_same_however_its_accents_are_encoded(tmp_path):
    composed, apart = (unicodedata.normalize(form, "größe") for form in ("NFC", "NFD"))
    (tmp_path / "a.tops").write_text(f"op f({composed}: [N]) {{ return {apart} }}", encoding="utf-8")
    assert load_file(tmp_path / "a.tops").ops["f"].signature == "f(größe: [N]) -> [N]"


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("gelu(x, \u201ctanh\u201d)", "LEFT DOUBLE QUOTATION MARK"),
        ("x \u2212 1", "MINUS SIGN"),
        ("x \u00d7 2", "MULTIPLICATION SIGN"),
        ("x[\u2026]", "HORIZONTAL ELLIPSIS"),
        ("x\u200b", "ZERO WIDTH SPACE"),
        ("x\u00b2", "SUPERSCRIPT TWO"),
    ],
)
def test_a_character_from_a_word_processor_is_named(tmp_path, expression, words):
    (tmp_path / "a.tops").write_text(f"op f(x: [N]) {{ return {expression} }}", encoding="utf-8")
    with pytest.raises(SpecError, match=words) as caught:
        load_file(tmp_path / "a.tops")
    assert len(caught.value.diagnostics) == 1


@pytest.mark.parametrize("name", ["missing.tops", ".", "binary.tops"])
def test_a_path_that_is_no_spec_gets_one_line(tmp_path, name):
    (tmp_path / "binary.tops").write_bytes(bytes(range(256)))
    with pytest.raises(SpecError) as caught:
        load_file(tmp_path / name)
    assert str(caught.value).startswith(str(tmp_path)) and "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("first", ["\u2003", "\u3000"])
def test_utf16_without_a_mark_may_start_with_a_pasted_space(first, encoding, tmp_path):
    text = first + "op f(x: [N]) { return x * 2 }\n" + "# a comment\n" * 40
    (tmp_path / "f.tops").write_bytes(text.encode(encoding))
    assert from_file(tmp_path / "f.tops").text == from_text(text, "f.tops").text
