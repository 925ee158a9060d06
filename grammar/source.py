"""Source text, and places in it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    """The text of a spec, with `\\n` line ends. `first_line` is above 1 for a spec inside a Python file."""

    name: str
    text: str = field(repr=False)
    first_line: int = 1


@dataclass(frozen=True)
class Span:
    """The characters `start` to `end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.first_line + self.source.text.count("\n", 0, self.start)

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line_text(self) -> str:
        """The whole line on which the span starts."""
        text = self.source.text
        end = text.find("\n", self.start)
        return text[text.rfind("\n", 0, self.start) + 1 : end if end >= 0 else len(text)]

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"
