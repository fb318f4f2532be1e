"""Splits the bytes of a stub's stdout into printed lines and `Logger` records. There is no I/O."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from itertools import groupby
from select import PIPE_BUF

from stubd_shm.log_records import ANNOUNCEMENT, NEWLINE

Entry = tuple[int | None, str]  # the level, which a printed line lacks, and the text

_LONGEST_ENTRY_BYTES = 256 << 10  # a longer one becomes several
_MOST_WRITERS = 64  # with half a record each: a worker may die between two pieces
_MOST_UPDATES = 10  # a longer run of look-alike texts in one line is a progress bar
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_PIECE = re.compile(rb" (\d{1,10}) (\d\d) ([01]) (.*)", re.DOTALL)


class OutputParser:
    def __init__(self) -> None:
        self.unfinished = bytearray()  # what follows the last newline
        self._secret = b""
        self._records: dict[bytes, tuple[int, bytearray]] = {}  # those begun, by writer

    def feed(self, data: bytes) -> Iterator[Entry]:
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = bytes(self.unfinished) + lines[0]
            self.unfinished.clear()
        self.unfinished += rest
        for line in filter(None, lines):
            printed, found, after = line.partition(self._secret or ANNOUNCEMENT)
            yield from _printed(_decode(printed))
            if found and not self._secret:
                self._secret = after
            elif found and (piece := _PIECE.fullmatch(after)):
                yield from self._add_piece(*piece.groups())
        if len(self.unfinished) > _LONGEST_ENTRY_BYTES + PIPE_BUF:
            # The end may be the start of a piece.
            yield from _printed(_take_text(self.unfinished, keep=PIPE_BUF))

    def finish_line(self) -> Iterator[Entry]:
        """Ends the unfinished line. The pipe must be empty, so that no record is half read."""
        return _printed(_take_text(self.unfinished))

    def finish(self) -> Iterator[Entry]:
        yield from _printed(_decode(self.unfinished))
        for writer in list(self._records):
            yield self._end_record(writer)

    def _add_piece(self, writer: bytes, level: bytes, last: bytes, text: bytes) -> Iterator[Entry]:
        _, record = self._records.setdefault(writer, (int(level), bytearray()))
        record += text.replace(NEWLINE, b"\n")
        if last == b"1":
            yield self._end_record(writer)
        elif len(record) > _LONGEST_ENTRY_BYTES:
            yield int(level), _take_text(record)
        elif len(self._records) > _MOST_WRITERS:
            yield self._end_record(next(iter(self._records)))

    def _end_record(self, writer: bytes) -> Entry:
        level, record = self._records.pop(writer)
        return level, _decode(record)


def _decode(data: bytes | bytearray) -> str:
    return data.decode(errors="backslashreplace")


def _take_text(data: bytearray, keep: int = 0) -> str:
    """Removes the text from `data`, but leaves half a character and the last `keep` bytes."""
    text, used = codecs.utf_8_decode(data[: len(data) - keep], "backslashreplace", False)
    del data[:used]
    return text


def _printed(line: str) -> Iterator[Entry]:
    if line := line.strip("\r"):
        yield None, "\r".join(_without_redraws(line)) if "\r" in line else line


def _without_redraws(line: str) -> Iterator[str]:
    """Splits at carriage returns. A progress bar's updates differ only in numbers and symbols."""
    for _, group in groupby(
        filter(None, line.split("\r")), lambda text: _NOT_LETTERS.sub("", text)
    ):
        run = list(group)
        if len(run) > _MOST_UPDATES:
            run[1:-1] = [f"[{len(run) - 2} updates left out]"]
        yield from run
