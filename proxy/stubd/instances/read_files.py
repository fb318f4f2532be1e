"""What the stubs of one version have read, wherever it lies, to tell when two of them differ."""

from __future__ import annotations

from stubd.stubs.reads import Reads, file_time_ns
from stubd_shm.messages import WRITTEN

_MOST_FILES = 50_000


class ReadFiles:
    def __init__(self, folder: str) -> None:
        self._folder = f"{folder}/"
        self._marks: dict[str, int] = {}  # by path, as the last stub to read the file found it
        self.written: set[str] = set()  # by the model
        self._made_by_start: set[str] = set()  # changed while the stub that read it was starting
        self._read_late: list[str] = []
        self._last_start_ns = file_time_ns()

    def add_start(self, reads: Reads) -> list[str]:
        """Adds what a stub read as it started. Returns the files in which it differs from others.

        Those have changed since another stub read them, or are new, such as a later checkpoint.
        """
        differing = []
        for path, mark, changed_ns in reads.take():
            if mark == WRITTEN:
                self.written.add(path)
                continue
            known, self._marks[path] = self._marks.get(path), mark
            if changed_ns >= reads.began_ns:
                differs = known not in (None, mark) and path not in self._made_by_start
                self._made_by_start.add(path)
            else:
                differs = changed_ns > self._last_start_ns if known is None else known != mark
            if differs:
                differing.append(path)
        self._last_start_ns = file_time_ns()
        return [path for path in differing if path not in self.written]

    def add_late(self, reads: Reads) -> list[str]:
        """Adds what a serving stub has first read. Returns the files in which it differs."""
        differing = []
        for path, mark, changed_ns in reads.take():
            # A file elsewhere that is younger than the stub is likely to be a request's input.
            may_be_data = path.startswith(self._folder) or 0 < changed_ns < reads.began_ns
            if path in self._marks or (may_be_data and len(self._marks) < _MOST_FILES):
                if mark == WRITTEN:
                    self.written.add(path)
                if path not in self._marks:
                    self._marks[path] = mark
                    self._read_late.append(path)
                elif self._marks[path] != mark and path not in self.written:
                    self._marks[path] = mark
                    differing.append(path)
        return differing

    def forget_late(self) -> None:
        """Call it when every stub that has served is being replaced."""
        while self._read_late:
            del self._marks[self._read_late.pop()]
