"""Copies a stub's output to the server's log, and keeps the last lines for a crash report.

A few entries are logged in one turn of the event loop. While more are waiting, or the log has no
room for this instance, the pipe is not read. It then fills up, and only that stub waits.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections import deque
from collections.abc import Iterable
from functools import partial
from time import thread_time

from stubd.base.log import about, backlog, log
from stubd.stubs.output_parser import Entry, OutputParser

_READ_BYTES, _READS_PER_TURN, _ENTRIES_PER_TURN = 4 << 10, 16, 32
_LARGEST_PIPE_BYTES = 1 << 20
_KEPT_LINES, _KEPT_LINE_LENGTH = 50, 1000
# After a turn of a flood, the pipe rests for a multiple of the time that the turn took.
_LONG_TURN_SECONDS, _REST_FACTOR, _SHORTEST_REST_SECONDS = 0.005, 3, 0.001
_WAIT_FOR_ROOM_SECONDS = 0.02
_UNFINISHED_LINE_SECONDS = 0.2


class Output:
    def __init__(self, pipe: int, instance: str) -> None:
        self.last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._pipe = pipe
        self._instance = instance
        self._parser = OutputParser()
        self._waiting: deque[Entry] = deque()
        self._has_ended = False
        self._pause: asyncio.TimerHandle | None = None
        self._line_timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe, False)
        self._loop.add_reader(pipe, self.read)

    def record(self, level: int, text: str) -> None:
        """Logs an entry about the stub, after what the stub has printed."""
        self.read()
        self._keep([(level, text)])
        if self._has_ended:
            self._log([self._waiting.pop()])
        self._log_waiting(thread_time())

    def read(self, *, ends_line: bool = False) -> None:
        """Logs what is in the pipe, unless the stub is being slowed down."""
        if self._pause is not None or self._has_ended:
            return
        began = thread_time()
        for _ in range(_READS_PER_TURN):
            if self._take(_READ_BYTES) < _READ_BYTES:
                self._keep(self._parser.finish_line() if ends_line else ())
                break
            if len(self._waiting) > _ENTRIES_PER_TURN:
                break
        self._log_waiting(began)
        if self._parser.unfinished and self._line_timer is None:
            self._line_timer = self._loop.call_later(_UNFINISHED_LINE_SECONDS, self._end_line)

    def finish(self) -> None:
        """Takes all that the stub left. The pipe may be closed after this."""
        self._take(_LARGEST_PIPE_BYTES)
        self._keep(self._parser.finish())
        self._has_ended = True
        self._loop.remove_reader(self._pipe)
        for timer in filter(None, [self._pause, self._line_timer]):
            timer.cancel()
        self._pause = None
        entries, self._waiting = self._waiting, deque()
        if len(entries) <= _ENTRIES_PER_TURN:
            self._log(entries)
        else:  # too many for one turn, and the loop may be about to stop
            size = sum(len(text) for _, text in entries)
            backlog.add(partial(self._log, entries), size, self._instance, len(entries))

    def _take(self, most_bytes: int) -> int:
        try:
            data = os.read(self._pipe, most_bytes)
        except BlockingIOError:
            return 0
        if not data:
            self._loop.remove_reader(self._pipe)
        self._keep(self._parser.feed(data))
        return len(data)

    def _keep(self, entries: Iterable[Entry]) -> None:
        new = list(entries)
        if new and self._line_timer is not None:
            self._line_timer.cancel()
            self._line_timer = None
        self._waiting += new
        self.last_lines += (text[:_KEPT_LINE_LENGTH] for _, text in new[-_KEPT_LINES:])

    def _log_waiting(self, began: float) -> None:
        """Logs one turn's entries. `began` is the thread's CPU time at the start of the turn."""
        waiting = self._waiting
        if self._pause is not None or not waiting:
            return
        if backlog.has_room_for(self._instance):
            self._log([waiting.popleft() for _ in range(min(len(waiting), _ENTRIES_PER_TURN))])
            is_flood = bool(waiting)
        elif backlog.is_stalled:  # the model must not wait for ever
            backlog.count_loss(len(waiting))
            waiting.clear()
            is_flood = True
        else:
            self._pause_for(_WAIT_FOR_ROOM_SECONDS)
            return
        spent = thread_time() - began
        if is_flood or spent > _LONG_TURN_SECONDS:
            self._pause_for(max(spent * _REST_FACTOR, _SHORTEST_REST_SECONDS))

    def _log(self, entries: Iterable[Entry]) -> None:
        for level, text in entries:
            extra = {**about(self._instance), "is_printed": level is None}
            log.log(level or logging.INFO, text, extra=extra)

    def _pause_for(self, seconds: float) -> None:
        self._loop.remove_reader(self._pipe)
        self._pause = self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._pause = None
        self._log_waiting(thread_time())
        if self._pause is None:
            self._loop.add_reader(self._pipe, self.read)
            self.read()

    def _end_line(self) -> None:
        self._line_timer = None
        self.read(ends_line=True)
