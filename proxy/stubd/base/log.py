"""The server's log. Logging never waits for a reader, and what a client wrote stays text."""

from __future__ import annotations

import logging
import os
import re
import select
import stat
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from time import monotonic

import orjson

from stubd.base.log_backlog import Backlog
from stubd.base.settings import Settings

log = logging.getLogger("stubd")

_SLOW_WRITE_SECONDS = 0.25
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"
)
_CONTROL_CODES = [code for code in range(0x2070) if _CONTROL_CHARACTERS.match(chr(code))]
_AS_IN_PYTHON = {code: ascii(chr(code))[1:-1] for code in _CONTROL_CODES}
_AS_IN_JSON = {code: f"\\u{code:04x}" for code in _CONTROL_CODES}


def _report_loss(entries: int) -> None:
    log.warning(f"{entries} log entries were dropped, because the log was not being read")


backlog = Backlog(_report_loss)


def printable(text: str, spellings: dict[int, str] = _AS_IN_PYTHON) -> str:
    """Escapes the characters that a terminal would act on. Newlines and tabs stay."""
    return text.translate(spellings) if _CONTROL_CHARACTERS.search(text) else text


def about(instance: str) -> dict[str, str]:
    """Returns the `extra` argument that tags a log line with an instance's name."""
    return {"instance": instance}


class _Formatter(logging.Formatter):
    """Reads the settings for each line, since the logging API changes them while we run."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record).encode(errors="backslashreplace").decode()
        instance = getattr(record, "instance", None)
        time = datetime.fromtimestamp(record.created, timezone.utc)
        is_json = getattr(record, "is_printed", False) and _is_json_object(text)
        if self._settings.log_format == "json":
            line = {"time": time, "level": record.levelname.lower(), "message": text}
            written = orjson.dumps(line | ({"instance": instance} if instance else {})).decode()
            if is_json:  # nested, since on a line of its own it could pass for an entry
                written = f'{written[:-1]},"fields":{text}}}'
            # JSON allows some of them raw, but they would break the line, or drive a terminal.
            return printable(written, _AS_IN_JSON)
        if is_json:
            return printable(text, _AS_IN_JSON)
        level = "I" if record.levelno == logging.DEBUG else record.levelname[0]
        if self._settings.log_format == "ISO8601":
            stamp = f"{time:%Y-%m-%dT%H:%M:%SZ} {level}"
        else:
            stamp = f"{level}{time:%m%d %H:%M:%S.%f}"
        tagged = f"[{instance}] {text}" if instance else text
        # Further lines are indented, so that none can pass for an entry of its own.
        return f"{stamp} {os.getpid()} " + printable(tagged).replace("\n", "\n    ")


def _is_json_object(text: str) -> bool:
    with suppress(orjson.JSONDecodeError):
        return text.startswith("{") and orjson.loads(text) is not None
    return False


class LogWriter(logging.Handler):
    """Writes to a descriptor: at once if that is a file, and otherwise through a backlog."""

    def __init__(self, descriptor: int, queue: Backlog) -> None:
        super().__init__()
        self.descriptor = descriptor
        self._backlog = queue
        # A file has no reader to wait for, and an entry is then in it before the client's answer.
        self._may_block = not stat.S_ISREG(os.fstat(descriptor).st_mode)
        if self._may_block:
            queue.start()  # while there is certainly memory for a thread

    def createLock(self) -> None:
        """Makes no lock: the backlog's thread logs too, and would hold it while it waits."""
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        if not self.filter(record):
            return False
        with suppress(MemoryError):
            self.write(self.format(record) + "\n", getattr(record, "instance", ""))
        return True

    def write(self, text: str, instance: str = "", entries: int = 1) -> None:
        data = text.encode(errors="backslashreplace")
        if self._may_block or not self._backlog.is_empty:
            self._backlog.add(partial(self._write_all, data), len(data), instance, entries)
        else:
            began = monotonic()
            self._write_all(data)
            self._may_block = monotonic() - began > _SLOW_WRITE_SECONDS  # a slow disk, or NFS

    def _write_all(self, data: bytes) -> None:
        rest = memoryview(data)
        with suppress(OSError):  # the reader is gone or the disk is full: no reason not to serve
            while rest:
                try:
                    rest = rest[os.write(self.descriptor, rest) :]
                except BlockingIOError:  # another process that shares it has set O_NONBLOCK
                    _wait_for_room(self.descriptor)


def _wait_for_room(descriptor: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    poller.poll()


def write_to_stdout(text: str) -> None:
    """Prints without blocking. If the log goes to stdout too, the two stay in order."""
    for handler in log.handlers:
        if isinstance(handler, LogWriter) and os.path.sameopenfile(handler.descriptor, 1):
            handler.write(text)
            return
    LogWriter(1, Backlog(_report_loss)).write(text)


def call_handlers_in_background() -> None:
    """Moves log handlers to a thread, since those of a program that embeds stubd may block."""
    log.addFilter(_defer)


def _defer(record: logging.LogRecord) -> bool:
    # An exception's frames would keep a request's tensors for as long as the record waits.
    if record.exc_info:
        record.exc_text = logging.Formatter().formatException(record.exc_info)
    record.msg, record.args, record.exc_info = record.getMessage(), None, None
    size = len(record.msg) + len(record.exc_text or "")
    backlog.add(partial(_call_handlers, record), size, getattr(record, "instance", ""))
    return False


def _call_handlers(record: logging.LogRecord) -> None:
    # A handler that waited for its reader would hold a lock that `logging` takes at the exit.
    handlers = [*log.handlers, *(logging.root.handlers if log.propagate else ())]
    for handler in filter(None, handlers or [logging.lastResort]):
        if isinstance(handler, logging.StreamHandler) and record.levelno >= handler.level:
            with suppress(AttributeError, OSError, ValueError):  # the stream is no open file
                _wait_for_room(handler.stream.fileno())
    log.callHandlers(record)


def open_log(path: Path | None) -> int:
    """Returns a descriptor that appends to the file, or standard error if there is no path."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) if path else 2


def configure_log(settings: Settings) -> None:
    def wanted(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            return settings.log_error
        if record.levelno >= logging.WARNING:
            return settings.log_warning
        return settings.log_info if record.levelno >= logging.INFO else settings.log_verbose > 0

    handler = LogWriter(open_log(settings.log_file), backlog)
    handler.setFormatter(_Formatter(settings))
    handler.addFilter(wanted)
    take_over_logging(handler)


def take_over_logging(handler: logging.Handler) -> None:
    """Gives the handler, and no other, every entry of stubd and of the libraries that it uses."""
    log.setLevel(logging.DEBUG)
    for logger in log, logging.getLogger("asyncio"), logging.getLogger("opentelemetry"):
        logger.handlers = [handler]
        logger.propagate = False
