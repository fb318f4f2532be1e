"""A program at a terminal of its own."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios
from contextlib import suppress

from tests.support.waiting import wait_until


class Terminal:
    def __init__(self, *command, **options):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        self._process = subprocess.Popen(["setsid", "--ctty", *command], **streams, **options)
        os.close(theirs)
        self.shown = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._ours)

    def type(self, keys):
        self.shown = ""
        os.write(self._ours, keys.encode())

    def wait_for(self, text):
        """Until it has been shown, since the last keys."""

        def is_shown():
            with suppress(OSError):  # EIO is the end
                while select.select([self._ours], [], [], 0)[0]:
                    self.shown += os.read(self._ours, 65536).decode(errors="replace")
            assert text in self.shown or self._process.poll() is None, self.shown
            return text in self.shown

        wait_until(is_shown, f"{text!r} on the terminal", seen=lambda: repr(self.shown))
