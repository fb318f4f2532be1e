"""Lays out text for a terminal of any width, or for a pipe. Control characters are escaped."""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from stubd.base.log import printable

_UNLIMITED_WIDTH = 1_000_000
_GAP = "  "
_UNITS = (86400, "d"), (3600, "h"), (60, "m")


def text(words: object, style: str = "") -> Text:
    """The words as one styled line, with newlines and control characters escaped."""
    return Text(printable(str(words)).replace("\n", "\\n").expandtabs(4), style)


def duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def ago(then: float) -> str:
    return f"{duration(time.time() - then)} ago"


def size(count: int) -> str:
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{count >> 20} MiB"


def figure(value: float | None) -> str:
    """A measured number, to three digits or to the unit."""
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class Screen:
    """Gathers lines of output, which are wrapped for a terminal and never for a pipe."""

    def __init__(self) -> None:
        width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
        self.console = Console(width=width, highlight=False)
        self.lines: list[Text] = []

    def line(self, *parts: Text | str, indent: int = 0, hang: int = 2) -> None:
        """`hang` is how much further the rest of a long line is indented."""
        whole = Text.assemble(*(text(part) if isinstance(part, str) else part for part in parts))
        room = self.console.width - indent
        pieces = (
            [whole] if whole.cell_len <= room else whole.wrap(self.console, max(room - hang, 8))
        )
        for number, piece in enumerate(pieces):
            self.lines.append(Text(" " * (indent + hang * bool(number))) + piece)

    def verbatim(self, words: Text | str) -> None:
        """Adds a line that is never wrapped here, so that it can be copied whole."""
        self.lines.append(text(words) if isinstance(words, str) else words)

    def heading(self, words: str) -> None:
        self.line()
        self.line(text(words, "bold"))

    def table(
        self, headings: Sequence[str], rows: Iterable[Sequence[Text | str]], leading: int
    ) -> None:
        """Adds a table. If it is too wide, cells after the `leading` ones go below their row."""
        cells = [[text(each) if isinstance(each, str) else each for each in row] for row in rows]
        grid = [[text(heading, "bold") for heading in headings], *cells]
        widths = [max(cell.cell_len for cell in column) for column in zip(*grid, strict=True)]
        if sum(widths) + len(_GAP) * (len(widths) - 1) <= self.console.width:
            leading = len(headings)
        for row in grid:
            padded = (
                cell + " " * (width - cell.cell_len)
                for cell, width in zip(row[:leading], widths, strict=False)
            )
            joined = Text(_GAP).join(padded)
            joined.rstrip()
            self.line(joined)
            if row is not grid[0]:
                rest = zip(headings[leading:], row[leading:], strict=True)
                self._flow([_labelled(name, cell) for name, cell in rest if cell])

    def show(self) -> None:
        sys.stdout.write(self.render())
        sys.stdout.flush()

    def render(self) -> str:
        """Takes the lines as a string. `Console.capture` would do that, but touches stdout."""
        page = io.StringIO()
        console = Console(file=page, force_terminal=self.console.is_terminal, highlight=False)
        console.print(self.take(), soft_wrap=True)
        return page.getvalue()

    def take(self) -> Text:
        lines, self.lines = self.lines, []
        for line in lines:
            line.rstrip()
        return Text("\n").join(lines)

    def _flow(self, items: list[Text]) -> None:
        """Fills indented lines, and breaks only between the items where it can."""
        while items:
            line = Text.assemble(items.pop(0))
            while items and line.cell_len + items[0].cell_len + 2 * len(_GAP) <= self.console.width:
                line = Text.assemble(line, _GAP, items.pop(0))
            self.line(line, indent=len(_GAP))


def _labelled(name: str, cell: Text) -> Text:
    return Text.assemble(text(f"{name.lower()} ", "dim"), cell)
