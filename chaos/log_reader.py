"""Copies the server's output from a pipe to a file, as a log collector would."""

import os
import threading
from pathlib import Path


class LogReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.pause = threading.Lock()  # nothing is read while another thread holds it
        self._pipe, self.writing_end = os.pipe()
        path.touch()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def wait_for_end(self) -> None:
        """Call it when the server has exited."""
        self._thread.join(5)

    def _copy(self) -> None:
        with open(self._pipe, "rb", buffering=0) as pipe, self.path.open("ab", buffering=0) as file:
            while data := pipe.read(1 << 16):
                with self.pause:
                    file.write(data)
