"""The files of one loaded version: its code, which is pinned, and its data, which is watched.

Weights are too large to keep, so a new stub reads whatever is on disk. After each start the pool
asks whether that may differ from what the other stubs read, and then replaces those too. That
covers all of the model's folder, and beyond it the files that stubs have read. A stub may also
first read a file while it serves, and is then compared with the others at once.

A model may also write to its own folder, and that must not restart it. A change is taken for the
model's own if a serving stub has opened the file to write; if a file that no stub reads grew by
whole lines, as a log does; if the place is written both by the load and by this start; or if it has
changed at three checks in a row.
"""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stubd.config.fingerprint import Fingerprint, differences, fingerprint, without_configs
from stubd.config.layout import is_version_name
from stubd.instances.read_files import ReadFiles
from stubd.stubs.pinned_code import PinnedCode
from stubd.stubs.reads import Reads

_CHECKS_IN_A_ROW = 3
_MOST_LATE_CHANGES = 3  # a model that finds more is meant to read files that change


class Review(NamedTuple):
    """What has changed on disk since the last check, as paths in the model's folder or absolute."""

    edited: list[str]  # code, which stays pinned
    replaced: list[str]  # data that somebody else changed
    written: list[str]  # by the model itself, as far as can be told
    was_during_start: bool  # so the new stub may have read the old data, or the new


class ModelFiles:
    code: PinnedCode

    def __init__(self, folder: Path, version_folder: Path) -> None:
        self._folder = folder
        self._version_folder = version_folder
        self._marks: Fingerprint = {}  # at the last check
        self._written_by_load: set[str] = set()  # places
        self._streaks: Counter[str] = Counter()  # by place: the checks in a row that saw a change
        self._read = ReadFiles(self._absolute("."))
        self._late_changes = 0

    async def read_marks(self) -> Fingerprint:
        """The fingerprint of this version's files, without folders, configs or other versions."""
        marks = without_configs(await asyncio.to_thread(fingerprint, self._folder, hidden=True))
        own = self._version_folder.name
        return {
            path: mark
            for path, mark in marks.items()
            if any(mark) and (not is_version_name(top := path.partition("/")[0]) or top == own)
        }

    async def begin_load(self) -> None:
        self._marks = await self.read_marks()
        self.code = PinnedCode(map(self._absolute, self._marks))

    async def end_load(self) -> None:
        before, self._marks = self._marks, await self.read_marks()
        for path in differences(before, self._marks):
            self._written_by_load |= {path, _place(path, before)}
        await self.code.pin_the_rest()

    def data_changed(self, marks: Fingerprint) -> list[str]:
        changed = differences(self._marks, marks)
        return sorted(path for path in changed if self._absolute(path) not in self.code.imported)

    def was_written(self, path: str) -> bool:
        """Whether a stub has opened this file to write, and not only to fetch it at its start."""
        return self._absolute(path) in self._read.written

    async def review(
        self, at_start: Fingerprint | None, reads: Reads, *, spawns_workers: bool
    ) -> Review | None:
        """Checks the files after a stub has started.

        `at_start` has the marks from just before, or is None for a stub of the load itself.
        """
        if at_start is None:
            self._read.add_start(reads)
            return None
        edited = [os.path.relpath(path, self._folder) for path in await self.code.edited()]
        marks, before = await self.read_marks(), self._marks
        changed = self.data_changed(marks)
        if spawns_workers:  # those import from the disk, so for them edited code is data
            changed += differences(before, marks).intersection(edited)
        differing = self._as_data(self._read.add_start(reads))
        changed += [path for path in differing if path not in marks]  # those have been judged
        self._marks, during = marks, differences(at_start, marks)
        places = {path: _place(path, before) for path in changed}
        self._streaks = Counter({place: self._streaks[place] + 1 for place in places.values()})
        written = [
            path
            for path, place in places.items()
            if self._streaks[place] >= _CHECKS_IN_A_ROW
            or (path in during and place in self._written_by_load)
            or self.was_written(path)
            or (path not in differing and self._grew_by_lines(path, before, marks))
        ]
        replaced = sorted(places.keys() - written)
        if replaced:
            self._read.forget_late()
        return Review(edited, replaced, written, not during.isdisjoint(replaced))

    def review_late(self, reads: Reads) -> Review | None:
        """Checks what a serving stub has just read. With a review, every stub must be replaced."""
        replaced = self._as_data(self._read.add_late(reads))
        if not replaced or self._late_changes >= _MOST_LATE_CHANGES:
            return None
        self._late_changes += 1
        self._read.forget_late()
        return Review([], replaced, [], was_during_start=False)

    def _as_data(self, paths: list[str]) -> list[str]:
        """Leaves out pinned code and configs, and shortens the paths in the model's folder."""
        data = (path for path in paths if path not in self.code.imported)
        short = (path.removeprefix(self._absolute(".") + "/") for path in data)
        return list(without_configs(dict.fromkeys(short, (0, 0, 0))))

    def _grew_by_lines(self, path: str, before: Fingerprint, after: Fingerprint) -> bool:
        inode, size, _ = after.get(path, (0, 0, 0))
        old_inode, old_size, _ = before.get(path, (inode, 0, 0))
        if inode != old_inode or size <= old_size or not (old_size or path.endswith(".log")):
            return False
        with suppress(OSError), open(self._absolute(path), "rb") as file:
            ends = (os.pread(file.fileno(), 1, end - 1) for end in (old_size, size) if end)
            return all(end == b"\n" for end in ends)
        return False

    def _absolute(self, path: str) -> str:
        return os.path.normpath(self._folder / path)


def notice_of(review: Review, model_name: str) -> str | None:
    """What the log and `stubd health` say of a review, if anything."""
    sentences = []
    if review.edited:
        sentences.append(
            f"{_listed(review.edited)} changed on disk, but every instance imports the code that "
            f"was loaded. To run the new code: stubd restart {model_name}"
        )
    if review.replaced:
        sentences.append(
            f"{_listed(review.replaced)} changed on disk after the model was loaded, so all of its "
            "instances were started again to read the same files"
        )
    return ". ".join(sentences) or None


def _place(path: str, before: Fingerprint) -> str:
    """The file, or the folder of a new file: a model may give each output a new name."""
    return path if path in before else os.path.dirname(path) + "/"


def _listed(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more files" if len(paths) > 3 else "")
