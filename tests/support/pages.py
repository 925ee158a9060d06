"""Reads the Markdown pages: their fenced blocks, shell commands, tables, links and headings."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    """`lead` is the prose between the block before and this one, and `line` is where `text` starts."""

    language: str
    text: str
    line: int
    lead: str

    def is_marked(self, words):
        """Whether the line above is a comment that starts so."""
        return self.lead.rstrip().rpartition("\n")[2].lstrip().startswith(f"<!-- {words}")

    @property
    def file_name(self):
        """That which the paragraph above gives the spec."""
        paragraph = re.sub(r"<!--.*?-->", "", self.lead).strip().rpartition("\n\n")[2]
        return next(reversed(re.findall(r"`([\w-]+\.tops)`", paragraph)), None)

    def commands(self):
        """Each shell command, with the output that a `console` block shows for it."""
        text = self.text.replace("\\\n", " ")
        if self.language != "console":
            return [(line, "") for line in text.splitlines()]
        return [part.partition("\n")[::2] for part in re.split(r"^\$ ", text, flags=re.M)[1:]]


def blocks(page):
    text, end = page.read_text(encoding="utf-8"), 0
    for fence in _FENCE.finditer(text):
        code = re.sub(rf"^{fence[1]}", "", fence[3], flags=re.M)
        yield Block(fence[2], code, text.count("\n", 0, fence.start(3)) + 1, text[end : fence.start()])
        end = fence.end()


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def rows(page):
    """The rows of every table, as dicts by column title."""
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.M):
        titles, _, *body = (
            [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()
        )
        yield from (dict(zip(titles, cells, strict=True)) for cells in body)


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'(?:src|href|srcset)="([^"]+)"', text)
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
