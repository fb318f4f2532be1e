"""Gets stubs forked by a template process, of which there is one for each Python in use."""

from __future__ import annotations

import asyncio
import json
import os
import re
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from stubd.base.errors import StubDied
from stubd.base.log import log
from stubd.base.packages import package_folder
from stubd.environments.choice import Environment
from stubd.stubs.blank import Blank, BlankSource
from stubd.stubs.output import Output
from stubd_shm import messages

_IDLE_SECONDS = 3.0
_MOST_KEPT = 8  # templates that stay while idle; each may hold a copy of torch
_TITLE_PADDING = " " * 100
# Before Linux 5.6 a pipe signals its readers whenever any one of them closes, so one stub's death
# would kill the others. There, each stub gets a lifeline of its own.
_CAN_SHARE_LIFELINE = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 6]


class Forker:
    def __init__(self, environment: Environment, preload: Sequence[str]) -> None:
        self.is_kept = False  # it stays while it is idle
        self._source = BlankSource(self._ask_for_fork, self._give_up)
        self._loop = asyncio.get_running_loop()
        self._idle_timer: asyncio.TimerHandle | None = None
        self.started: asyncio.Future[None] = self._loop.create_future()
        self.is_closed = False
        self._waiting = 0  # stubs that are about to be forked
        with ExitStack() as theirs, ExitStack() as ours:
            self._socket, their_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self._socket).setblocking(False)
            theirs.enter_context(their_socket).setblocking(True)
            output, their_output = os.pipe()
            ours.callback(os.close, output)
            theirs.callback(os.close, their_output)
            boot = package_folder("stubd_stub") / "boot.py"
            packages = [environment.packages] if environment.packages else []
            self._template = subprocess.Popen(
                [environment.python, boot, _TITLE_PADDING, *packages],
                env=environment.variables | {messages.PRELOAD: ",".join(preload)},
                stdin=their_socket.fileno(),
                stdout=their_output,
                stderr=their_output,
                start_new_session=True,
            )
            self._resources = ours.pop_all()
        self.output = Output(output, "stub template")
        self._loop.add_reader(self._socket.fileno(), self._on_readable)

    async def fork(self) -> Blank:
        with self.wanted():
            return await self._source.fork()

    def failure(self) -> StubDied:
        """Describes the template's death as a StubDied, so that waiting requests are not failed."""
        last_words = "".join(f": {line}" for line in list(self.output.last_lines)[-1:])
        return StubDied(f"the process that starts stubs has failed{last_words}")

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._template.kill()
        self._template.wait()
        self.output.finish()
        self._resources.close()
        if not self.started.done():
            self.started.set_result(None)

    def _on_readable(self) -> None:
        """The template sends one message unasked, to say that it is ready. Any more is EOF."""
        if self.started.done() or not (warnings := self._socket.recv(1 << 16)):
            self.close()
        else:
            for warning in json.loads(warnings):
                log.warning(warning)
            self.started.set_result(None)

    def _ask_for_fork(self, descriptor: int) -> None:
        if self.is_closed:
            raise self.failure()
        socket.send_fds(self._socket, [messages.FORK_ON], [descriptor])

    def _give_up(self) -> StubDied:
        self.close()
        return self.failure()

    @contextmanager
    def wanted(self) -> Iterator[None]:
        """Keeps the template alive in the block and a while after, as stubs come in bursts."""
        self._waiting += 1
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        try:
            yield
        finally:
            self._waiting -= 1
            if not (self._waiting or self.is_closed or self.is_kept):
                self._idle_timer = self._loop.call_later(_IDLE_SECONDS, self.close)


class Forkers:
    def __init__(self, preload: Sequence[str] = (), *, keeps_templates: bool = False) -> None:
        """A template that has preloaded modules is kept, so that later stubs share them too."""
        self._preload = preload
        self._keeps_templates = keeps_templates or bool(preload)
        self._forkers: dict[object, Forker] = {}  # the one that was wanted last comes last
        self._lifeline: int | None = None  # the writing end, which all stubs share

    async def ready_for(self, environment: Environment) -> Forker:
        """Returns an environment's forker, once its template has started."""
        variables = frozenset(environment.variables.items())
        directory = os.readlink("/proc/self/cwd")  # unlike getcwd, fine if it has been removed
        key = environment.python, environment.packages, variables, directory
        self._forkers = {each: one for each, one in self._forkers.items() if not one.is_closed}
        forker = self._forkers.pop(key, None) or Forker(environment, self._preload)
        self._forkers[key], forker.is_kept = forker, self._keeps_templates
        for older in list(self._forkers.values())[:-_MOST_KEPT]:
            if older.is_kept:
                with older.wanted():  # after which its idle time begins
                    older.is_kept = False
        with forker.wanted():
            await asyncio.wait([forker.started])
        if forker.is_closed:
            raise forker.failure()
        return forker

    def open_lifeline(self, resources: ExitStack) -> int:
        """Opens a new stub's end of the pipe whose closing kills it: see `die_with_proxy`.

        Close `resources` only once that stub is dead.
        """
        if _CAN_SHARE_LIFELINE:
            if self._lifeline is None:
                reader, self._lifeline = os.pipe()
                os.close(reader)
            # Not a duplicate: the kernel keeps one process group to signal for each open file.
            return os.open(f"/proc/self/fd/{self._lifeline}", os.O_RDONLY | os.O_NONBLOCK)
        reader, writer = os.pipe()
        resources.callback(os.close, writer)
        return reader

    def close(self) -> None:
        for forker in self._forkers.values():
            forker.close()
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None
