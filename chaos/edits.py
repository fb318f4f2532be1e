"""Edits the models' code on disk, with no reload. Any edit that ran would spoil the answers."""

import random
import time

from chaos.checks import Row
from chaos.server import Server

_PAUSE_SECONDS = 0.2
_EDITS = [
    "\nUNIT = 2\n",
    "\nUNIT = 3  # of another length, so that no cached bytecode hides the edit\n",
    "\ndef unfinished(:\n",
    None,  # the file is deleted
]


class Edits:
    def __init__(self, server: Server, seed: int) -> None:
        self._random = random.Random(seed)
        self._originals = {path: path.read_text() for path in sorted(server.models.rglob("*.py"))}
        self._count = 0

    def disturb(self) -> None:
        for path, original in self._originals.items():
            # A broken file would hide the edits of the others, so most of them stay sound.
            (edit,) = self._random.choices(["", *_EDITS], weights=[4, 3, 3, 1, 1])
            if edit is None:
                path.unlink(missing_ok=True)
            else:
                path.write_text(original + edit)
            self._count += edit != ""
        time.sleep(_PAUSE_SECONDS)

    def end(self) -> None:
        for path, original in self._originals.items():
            path.write_text(original)

    def rows(self) -> list[Row]:
        return [Row("files edited", str(self._count), "1 or more", not self._count)]
