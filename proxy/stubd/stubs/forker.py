"""Gets stubs forked by a template process, of which there is one for each Python in use."""

from __future__ import annotations

import asyncio
import ctypes
import os
import re
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stubd.base.errors import StubDied
from stubd.base.packages import package_folder
from stubd.environments.choice import Environment
from stubd.stubs.output import Output
from stubd_shm import linux
from stubd_shm.launch import Launch

_IDLE_SECONDS = 3.0
_SECONDS_TO_FORK = 10.0
_TITLE_PADDING = " " * 100
_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
# Before Linux 5.6 a pipe signals its readers whenever any one of them closes, so one stub's death
# would kill the others. There, each stub gets a lifeline of its own.
_CAN_SHARE_LIFELINE = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 6]

_adoption = threading.Lock()  # a program may run several servers, each on its own thread


class Forker:
    def __init__(self, environment: Environment, lifeline: int) -> None:
        self._lifeline = lifeline
        self._loop = asyncio.get_running_loop()
        self._idle_timer: asyncio.TimerHandle | None = None
        self.started: asyncio.Future[None] = self._loop.create_future()
        self.is_closed = False
        self._waiting = 0  # stubs that are about to be forked
        with ExitStack() as theirs, ExitStack() as ours:
            self._socket, their_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self._socket).settimeout(_SECONDS_TO_FORK)
            theirs.enter_context(their_socket).setblocking(True)
            output, their_output = os.pipe()
            ours.callback(os.close, output)
            theirs.callback(os.close, their_output)
            boot = package_folder("stubd_stub") / "boot.py"
            packages = [environment.packages] if environment.packages else []
            self._template = subprocess.Popen(
                [environment.python, boot, _TITLE_PADDING, *packages],
                env=environment.variables,
                stdin=their_socket.fileno(),
                stdout=their_output,
                stderr=their_output,
                start_new_session=True,
            )
            self._resources = ours.pop_all()
        self.output = Output(output, "stub template")
        self._loop.add_reader(self._socket.fileno(), self._on_readable)

    def open_lifeline(self, resources: ExitStack) -> int:
        """Opens a new stub's end of the pipe whose closing kills it: see `die_with_proxy`.

        Close `resources` only once that stub is dead.
        """
        if _CAN_SHARE_LIFELINE:
            # Not a duplicate: the kernel keeps one process group to signal for each open file.
            return os.open(f"/proc/self/fd/{self._lifeline}", os.O_RDONLY | os.O_NONBLOCK)
        reader, writer = os.pipe()
        resources.callback(os.close, writer)
        return reader

    def fork(self, launch: Launch) -> int:
        """Forks a stub as a child of the proxy, and returns its pid. Blocks for a few ms."""
        try:
            with _adopting_orphans():
                launch.send(self._socket)
                pid = int(self._socket.recv(16) or 0)
        except (ConnectionError, TimeoutError):
            pid = 0
        if not pid:
            self.close()
            raise self.failure()
        return pid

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
        if self.started.done() or not self._socket.recv(16):
            self.close()
        else:
            self.started.set_result(None)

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
            if not self._waiting and not self.is_closed:
                self._idle_timer = self._loop.call_later(_IDLE_SECONDS, self.close)


class Forkers:
    def __init__(self) -> None:
        self._forkers: dict[object, Forker] = {}
        self._turn = asyncio.Lock()
        self._lifeline: int | None = None  # the writing end, which all stubs share

    async def ready_for(self, environment: Environment) -> Forker:
        """Returns an environment's forker. Call its `fork` before the next `await`."""
        variables = frozenset(environment.variables.items())
        directory = os.readlink("/proc/self/cwd")  # unlike getcwd, fine if it has been removed
        key = environment.python, environment.packages, variables, directory
        self._forkers = {each: one for each, one in self._forkers.items() if not one.is_closed}
        if self._lifeline is None:
            reader, self._lifeline = os.pipe()
            os.close(reader)
        if (forker := self._forkers.get(key)) is None:
            forker = self._forkers[key] = Forker(environment, self._lifeline)
        with forker.wanted():
            await asyncio.wait([forker.started])
            async with self._turn:
                await asyncio.sleep(0)  # one fork in a turn of the loop, however many are wanted
        if forker.is_closed:
            raise forker.failure()
        return forker

    def close(self) -> None:
        for forker in self._forkers.values():
            forker.close()
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Makes the proxy a subreaper briefly. A lasting one would have to reap models' orphans."""
    with _adoption:
        before = ctypes.c_int()
        linux.libc.prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
        linux.libc.prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        try:
            yield
        finally:
            linux.libc.prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(before.value), 0, 0, 0)
