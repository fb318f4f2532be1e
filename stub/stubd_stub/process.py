"""Ties a stub's life to the proxy's, and records its stacks when it dies."""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import fcntl
import os
import select
import signal
import sys
import threading
import time
import traceback
from typing import NoReturn

from stubd_shm.launch import DUMP_SIGNAL
from stubd_shm.linux import libc
from stubd_stub.context import context

_F_SETSIG = 10  # fcntl has the name only from Python 3.11 on
_SET_PTRACER = 0x59616D61
_SECONDS_FOR_CHILDREN = 2.0
_real_exit = os._exit
_last_words = -1


def die_with_proxy(lifeline: int) -> None:
    """Has the kernel kill this process group when the pipe's other end closes.

    That needs no Python to run, so it works while C code holds the GIL. PR_SET_PDEATHSIG would
    fire when the proxy's spawning thread ends, and would spare our children.
    """
    fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline)
    if poller.poll(0):
        _real_exit(1)


def let_proxy_read_stacks() -> None:
    """Lets the py-spy that the proxy starts for a stalled stub read this process.

    With Yama's `ptrace_scope` at 1, as on Ubuntu, only an ancestor may do so, and py-spy is a
    sibling. This admits the proxy's descendants. Without Yama the call fails, and is not needed.
    """
    libc.prctl(_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)


def reset_signals() -> None:
    """Undoes what `exec` passes on from a program that embeds the server."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.SIGCHLD, DUMP_SIGNAL:
        signal.signal(number, signal.SIG_DFL)


def leave_stopping_to_proxy() -> None:
    """Ignores stop signals: systemd signals every process, but requests must drain first.

    A handler rather than SIG_IGN, which programs that the model starts would inherit.
    """
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, ignore_signal)
        signal.siginterrupt(number, False)


def ignore_signal(_number: int, _frame: object) -> None:
    pass


def record_last_words(descriptor: int) -> None:
    """Has every way of dying that can do so write the stack of each thread to `descriptor`."""
    global _last_words
    _last_words = descriptor
    faulthandler.enable(descriptor)
    faulthandler.register(DUMP_SIGNAL, descriptor, chain=True)
    os._exit = _exit_with_stacks


def forget_last_words() -> None:
    """Stops recording stacks in a forked child, whose death is not the stub's."""
    os._exit = _real_exit
    faulthandler.unregister(DUMP_SIGNAL)
    faulthandler.enable(sys.__stderr__ or 2)


def _exit_with_stacks(status: int) -> NoReturn:
    faulthandler.dump_traceback(_last_words)
    _real_exit(status)


def end_children_after_threads() -> None:
    """Keeps the interpreter's exit from waiting for child processes that never end.

    The exit first waits for the model's non-daemon threads, which may need those children. If the
    threads outlast the exit timeout, the proxy kills the stub.
    """
    threads_have_ended = threading.Event()
    atexit.register(threads_have_ended.set)  # the last registered is the first to run

    def end_children() -> None:
        threads_have_ended.wait()
        time.sleep(_SECONDS_FOR_CHILDREN)
        # The model's atexit handlers may take their time, but multiprocessing's joins children.
        os.killpg(0, signal.SIGTERM)

    threading.Thread(target=end_children, name="end children", daemon=True).start()


def exit_now(error: SystemExit) -> NoReturn:
    """Carries out a `sys.exit` at once. An orderly exit would wait for the model's threads."""
    if not isinstance(error.code, int | None):
        print(error.code, file=sys.stderr)
    if not context.forked:
        # In faulthandler's layout, which has only the frames that are still running.
        frames = reversed(traceback.extract_tb(error.__traceback__))
        lines = [
            f'  File "{each.filename}", line {each.lineno} in {each.name}\n' for each in frames
        ]
        text = "".join(["Current thread called sys.exit (most recent call first):\n", *lines])
        os.write(_last_words, text.encode(errors="backslashreplace"))
    _real_exit(error.code if isinstance(error.code, int) else int(error.code is not None))
