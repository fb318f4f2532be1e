"""Writing to the server's log."""

from __future__ import annotations

import enum
import os
import select
import sys
import threading
from typing import Final, TypeAlias

from stubd_shm import log_records, messages
from stubd_stub.api.errors import text_argument
from stubd_stub.context import context


class LogLevel(enum.Enum):
    INFO = 20  # the numbers of Python's logging
    WARNING = 30
    ERROR = 40
    VERBOSE = 10


_Level: TypeAlias = LogLevel
_pipe = -1
_secret = b""


def log_to_stdout_pipe() -> None:
    """Sends `Logger`'s records to the proxy. Call this in a new stub, before model code runs."""
    global _pipe, _secret
    _pipe = os.dup(1)  # the model may redirect its stdout, to silence a library
    _secret = os.urandom(12).hex().encode()
    _write(log_records.ANNOUNCEMENT + _secret + b"\n")


def _write(piece: bytes) -> None:
    while True:
        try:
            os.write(_pipe, piece)
            return
        except BlockingIOError:  # the model, or a program that it ran, has set O_NONBLOCK
            poller = select.poll()
            poller.register(_pipe, select.POLLOUT)
            poller.poll()


class Logger:
    """Lines go to the server's log, tagged with the instance; with no server, to stderr."""

    LogLevel: Final = _Level
    INFO: Final = _Level.INFO
    WARNING: Final = _Level.WARNING
    ERROR: Final = _Level.ERROR
    VERBOSE: Final = _Level.VERBOSE

    @staticmethod
    def log(message: str, level: _Level = _Level.INFO) -> None:
        text = text_argument("message", message)
        if not isinstance(level, _Level):
            raise TypeError(f"level must be a constant such as Logger.INFO, not {level!r}")
        if level is _Level.VERBOSE and not context.verbose:
            return
        if context.connect is None:
            print(text, file=sys.stderr)
            return
        for piece in log_records.pieces(_secret, threading.get_native_id(), level.value, text):
            _write(piece)
        if not context.forked:
            context.connect().link.send((messages.LOGGED,))

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, _Level.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, _Level.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, _Level.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, _Level.VERBOSE)
