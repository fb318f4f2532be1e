"""A stub as an operating-system process: starting it, signalling it, and learning of its end."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psutil

from stubd.stubs.blank import Blank
from stubd.stubs.forker import Forkers
from stubd.stubs.link import Link
from stubd.stubs.oom import offer_to_oom_killer
from stubd.stubs.output import Output
from stubd.stubs.process_memory import ProcessMemory
from stubd_shm import linux
from stubd_shm.launch import DUMP_SIGNAL, Launch

_SECONDS_TO_DUMP = 0.5
_SECONDS_TO_DIE = 1.0
_LAST_WORDS_BYTES = 256 << 10


class Process:
    def __init__(
        self,
        name: str,
        blank: Blank,
        forkers: Forkers,
        link: Link,
        heap: int,
        on_exit: Callable[[], None],
        *,
        shares_stdin: bool,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_exit = on_exit
        self.status: int | None = None  # the exit code, or minus the signal
        self.last_words = ""
        with ExitStack() as theirs, ExitStack() as ours:
            lifeline = forkers.open_lifeline(ours)
            theirs.callback(os.close, lifeline)
            output, their_output = os.pipe()
            ours.callback(os.close, output)
            theirs.callback(os.close, their_output)
            last_words = linux.memfd_create("stubd-last-words")
            theirs.callback(os.close, last_words)
            os.ftruncate(last_words, _LAST_WORDS_BYTES)
            self._last_words = ours.enter_context(linux.map_shared(last_words, _LAST_WORDS_BYTES))
            self.side_socket, their_side = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self.side_socket).setblocking(False)
            theirs.enter_context(their_side).setblocking(True)
            stdin = 0 if shares_stdin else theirs.enter_context(open(os.devnull)).fileno()
            inherited = stdin, their_output, heap, lifeline, last_words, their_side.fileno()
            channel = tuple(link.channel.descriptors)
            self.pid = blank.pid
            blank.launch(Launch(name, link.zone.number, *inherited, channel))
            try:
                link.channel.close_segment()  # which also leaves a descriptor free for what follows
                self._usage = psutil.Process(self.pid)
                self._pidfd = linux.pidfd_open(self.pid)
            except Exception:  # nobody would ever hear of this stub
                self.kill()
                self._take_status()
                raise
            ours.callback(os.close, self._pidfd)
            self._resources = ours.pop_all()
        self.output = Output(output, name)
        self.memory = ProcessMemory(self._usage)
        offer_to_oom_killer(self.pid)
        self._loop.add_reader(self._pidfd, self._reap)

    def cpu_seconds(self) -> float:
        times = self._usage.cpu_times()
        return float(times.user + times.system)

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped the stub. A debugger's stop is ignored."""
        return self._usage.status() == psutil.STATUS_STOPPED

    def wants_core(self) -> bool:
        with suppress(OSError, psutil.Error):
            return self._usage.status() == psutil.STATUS_RUNNING
        return False

    def kill(self) -> None:
        if self.status is None:  # until it is reaped, its pid cannot be another's
            with suppress(ProcessLookupError):  # see `_take_status`
                os.killpg(self.pid, signal.SIGKILL)

    def kill_with_stacks(self) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, DUMP_SIGNAL)
                os.kill(self.pid, signal.SIGCONT)
            self._loop.call_later(_SECONDS_TO_DUMP, self.kill)

    def _reap(self) -> None:
        self._loop.remove_reader(self._pidfd)
        self.kill()  # its workers and subprocesses
        self.status = self._take_status()
        self._loop.call_later(_SECONDS_TO_DIE, self._reap_orphans)
        self.last_words = self._last_words[:].partition(b"\0")[0].decode(errors="replace")
        self.output.finish()
        with self._resources:
            self._on_exit()

    def _take_status(self) -> int:
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # a program that embeds the server reaps every child itself
            return 0

    def _reap_orphans(self) -> None:
        """Reaps the stub's workers, which the proxy inherits if it is pid 1 or a subreaper."""
        if not psutil.pid_exists(self.pid):  # else the number is now another group's
            with suppress(ChildProcessError):
                while os.waitpid(-self.pid, os.WNOHANG)[0]:
                    pass
