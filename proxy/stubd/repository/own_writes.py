"""Tells the files that a model writes as it loads from a user's edits, for --watch and poll mode.

A change during a load may be an edit, so it causes another load. If nothing changes between the
two, and files change during the second load as well, those are taken for the model's own.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from stubd.base.log import log
from stubd.config.fingerprint import Fingerprint, differences, fingerprint


class OwnWrites:
    def __init__(self) -> None:
        self._paths: set[str] = set()  # that the model is known to write
        self._after_last_load: Fingerprint | None = None
        self._code: dict[str, bytes] = {}  # the code and configs that changed during the last load

    def accept(self, folder: Path, before: Fingerprint) -> Fingerprint:
        """Adds the model's own writes to the fingerprint that was taken before a load."""
        after = fingerprint(folder)
        changed = differences(before, after)
        code = _read_code(folder, changed)
        # A user may well save a model.py during two loads in a row, but not with the same text.
        edited = {path for path in code if code[path] != self._code.get(path)}
        if before == self._after_last_load and (found := changed - edited - self._paths):
            self._paths |= found
            log.warning(
                f"model '{folder.name}' writes to its own folder as it loads, so it is not "
                f"reloaded for: {', '.join(sorted(found))}. If you changed one, save it again."
            )
        self._after_last_load, self._code = after, code
        own = (changed & self._paths) - edited
        others = {path: mark for path, mark in before.items() if path not in own}
        return others | {path: after[path] for path in own & after.keys()}


def _read_code(folder: Path, paths: set[str]) -> dict[str, bytes]:
    code = {}
    for path in paths:
        if path.endswith((".py", ".pbtxt")):
            with suppress(OSError):
                code[path] = (folder / path).read_bytes()
    return code
