"""The page of `topsc explain --html`, in a real browser, and the colours of a spec."""

import html
import json
import re
from pathlib import Path

import pytest
import torch
from browser import CHROMIUM, browsing
from command_line import SPEC, topsc
from pygments.lexers import get_lexer_for_filename
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from topsc import loads

ROOT = Path(__file__).parent.parent.parent
MARKUP = '</code></script><img src="x" onerror="document.title = 1"> & <b>bold</b>'


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    spec = folder / "<b>&.tops"
    spec.write_text(SPEC.replace("The gated", MARKUP).replace("* up", f"* up  # {MARKUP}"))
    assert topsc("explain", spec, "swiglu", "H=512", "...=64", "--html", folder / "page.html").status == 0
    return folder / "page.html"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("needs chromium on PATH")
    with browsing(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def test_the_page_fetches_nothing_and_reports_no_error(tab, page):
    tab.open(page)
    urls = [event["request"]["url"] for event in tab.reported("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [page.as_uri()]
    assert tab.reported("Runtime.exceptionThrown", "Log.entryAdded") == []


def test_markup_in_comments_and_file_names_stays_text(tab, page):
    tab.open(page)
    assert tab.texts("img, b") == []
    assert tab.texts("h1") == ["<b>&.tops"]
    assert sum(MARKUP in line for line in tab.texts(".spec .line")) == 2


def test_a_spec_line_and_its_kernel_lines_light_up_together(tab, page):
    tab.open(page)
    assert tab.texts(".lit") == []
    tab.point_at(".spec .line", "active = silu")
    assert tab.texts(".spec .lit") == ["    active = silu(gate)"]
    lit = tab.texts(".kernels .lit")
    assert any("# active = silu(gate)" in line for line in lit)
    assert not any("out_ptr" in line for line in lit)
    tab.point_at(".kernels .line", "tl.store(out_ptr")
    assert [line.split("#")[0].strip() for line in tab.texts(".spec .lit")] == ["return active * up"]


def test_a_click_keeps_lines_lit(tab, page):
    tab.open(page)
    tab.point_at(".spec .line", "active = silu", click=True)
    tab.point_at("h2")
    assert tab.texts(".spec .lit") == ["    active = silu(gate)"]


def test_pointing_at_a_region_dims_those_that_it_is_not_linked_to(tab, page):
    tab.open(page)
    assert tab.texts(".region title") == ["x[:, :512]", "x[:, 512:]", "out"]
    tab.point_at("[data-region=i0] rect")
    assert tab.texts(".region.dim title") == ["x[:, 512:]"]


def test_bars_are_as_long_as_their_bytes(tab, page):
    tab.open(page)
    widths = tab.evaluate("[...document.querySelectorAll('.bar')].map((e) => e.getBoundingClientRect().width)")
    floor, ours, eager, backward_floor = widths[:4]
    assert [ours / floor, eager / floor, backward_floor / floor] == pytest.approx([1, 8 / 3, 5 / 3], rel=0.02)


@pytest.mark.parametrize("width", [1300, 400])
def test_the_page_fits_the_window(tab, page, width):
    tab.open(page, width)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_code_is_legible_in_either_scheme_also_when_lit(tab, page, scheme):
    tab.open(page, scheme=scheme)
    tab.point_at(".spec .line", "active = silu")
    styles = "[...document.querySelectorAll('{}')].map((e) => getComputedStyle(e).{})"
    inks = set(tab.evaluate(styles.format(".line code, .line span", "color")))
    papers = set(tab.evaluate(styles.format(".card, .lit", "backgroundColor")))
    assert {luminance(paper) > 0.5 for paper in papers} == {scheme == "light"}
    for ink in inks:
        for paper in papers:
            darker, lighter = sorted(map(luminance, (ink, paper)))
            assert (lighter + 0.05) / (darker + 0.05) >= 4, (ink, paper)


def test_a_page_replaces_an_earlier_one_and_is_the_same_each_time(page, tmp_path):
    words = ("explain", "-", "join", "--html", tmp_path / "page.html")
    assert topsc(*words, stdin=SPEC).status == 0
    first = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert topsc(*words, stdin=SPEC).status == 0
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == first == topsc(*words[:-1], "-", stdin=SPEC).out


def test_a_notebook_shows_ops_as_their_source_and_an_inspection_as_the_page():
    ops = loads(SPEC.replace("The gated", MARKUP))
    shown = ops.swiglu._repr_html_()
    assert "<img" not in shown and shown in ops._repr_html_()
    assert SPEC.replace("The gated", MARKUP).startswith(html.unescape(re.sub(r"<.*?>", "", shown)))
    frame = ops.swiglu.inspect(torch.empty(64, 1024, device="meta", requires_grad=True))._repr_html_()
    (inner,) = re.fullmatch(r'<iframe [^>]*sandbox="allow-scripts"[^>]* srcdoc="([^"]*)"></iframe>', frame).groups()
    assert "swiglu_backward" in html.unescape(inner) and "<img" not in html.unescape(inner)


SAMPLE = 'import "a.tops"\nop f(op: bf16[..., N]) { require N > 1e-3; return sum(op, dtype=0xF) if true else 1} # end\n'
EXPECTED = {
    "import": (Keyword, "keyword"),
    '"a.tops"': (String, "string"),
    "f": (Name.Function, "entity.name.function"),
    "bf16": (Keyword.Type, "support.type"),
    "N": (Name, "variable"),
    "require": (Keyword, "keyword"),
    ">": (Operator, "keyword.operator"),
    "1e-3": (Number, "constant.numeric"),
    "0xF": (Number, "constant.numeric"),
    ";": (Punctuation, "punctuation"),
    "sum": (Name.Function, "support.function"),
    "dtype": (Name, "variable"),
    "true": (Keyword.Constant, "constant.language"),
    "op": (Name, "variable"),
    "# end": (Comment, "comment"),
}


def test_pygments_finds_the_lexer_by_the_files_name():
    lexer = get_lexer_for_filename("mlp.tops")
    kinds = {text: kind for kind, text in lexer.get_tokens(SAMPLE)}
    assert [text for text, (kind, _) in EXPECTED.items() if kinds[text] not in kind] == []
    known = (Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace)
    examples = "".join(path.read_text() for path in (ROOT / "examples").glob("*.tops"))
    assert [text for kind, text in lexer.get_tokens(examples) if not any(kind in other for other in known)] == []


def test_the_textmate_grammar_gives_the_same_kinds():
    rules = json.loads((ROOT / "editors/vscode/tops.tmLanguage.json").read_text())["patterns"]
    scopes, at = {}, 0
    while found := [(m, rule) for rule in rules if (m := re.compile(rule["match"]).search(SAMPLE, at))]:
        match, rule = min(found, key=lambda pair: pair[0].start())
        scopes |= {match[int(group)]: named["name"] for group, named in rule.get("captures", {"0": rule}).items()}
        at = match.end()
    assert [text for text, (_, scope) in EXPECTED.items() if not scopes[text].startswith(scope)] == []
