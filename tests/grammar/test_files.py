"""Files as people save them."""

import pytest

from topsc.dsl.module import load_file
from topsc.grammar.errors import SpecError

CLEAN = "# Größe\nop f(x: [N, 2*H]) {\n    a, b = split(x, axis=1)\n    return a * b\n}\n"
FORMS = [
    *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "latin-1")),
    *(CLEAN.replace(*swap).encode() for swap in [("\n", "\r\n"), ("\n", "\r"), ("    ", "\t"), (" ", "\xa0")]),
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
