"""SHARE_WEIGHTS: what a parent stub leaves to its forks, and what each fork must make its own."""

from __future__ import annotations

import fcntl
import gc
import os
import socket
import stat
import sys
import weakref
from contextlib import suppress
from typing import Any

from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.logger import Logger
from stubd_stub.fork_safety import avoid_hazards, fork_hazard, open_files
from stubd_stub.sharing import keep_pages_shared
from stubd_stub.threads import thread_budget

_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"
_LEAST_SYSTEM_SEED = 1 << 64  # NumPy takes 128 bits from the system, and people choose fewer


class Inheritance:
    """Make one in the parent, before it imports the model."""

    def __init__(self) -> None:
        self._stubs_own = open_files()
        self._models_own: set[tuple[int, str]] = set()
        self._read_files: dict[int, int] = {}  # the position of each, by descriptor
        self._connections: list[int] = []
        self._generators: list[Any] = []
        thread_budget.hold()
        if _TOKENIZER_THREADS not in os.environ:
            os.putenv(_TOKENIZER_THREADS, "false")
        avoid_hazards()

    def seal(self) -> None:
        """In the parent, after `initialize`. Raises if the forks could not work."""
        gc.collect()
        if hazard := fork_hazard():
            raise TritonModelException(
                f"SHARE_WEIGHTS forks the instances after initialize(), which is unsafe here: "
                f"{hazard}. Start that in the model's after_fork(args), or remove SHARE_WEIGHTS."
            )
        self._models_own = open_files().items() - self._stubs_own.items()
        for descriptor, name in self._models_own:
            self._sort(descriptor, name)
        if random := sys.modules.get("numpy.random"):
            self._generators = [
                each
                for each in gc.get_objects()
                if issubclass(type(each), random.BitGenerator) and _has_system_seed(each)
            ]
        keep_pages_shared()

    def take(self) -> None:
        """In a new fork."""
        if _TOKENIZER_THREADS not in os.environ:
            os.unsetenv(_TOKENIZER_THREADS)
        for generator in self._generators:
            generator.state = type(generator)().state
        # What `initialize` made, such as a TemporaryDirectory, must outlast any one instance.
        weakref.finalize._registry.clear()  # type: ignore[attr-defined]
        # A library's own hook may have closed a descriptor at the fork, and freed its number.
        for descriptor, _ in open_files().items() & self._models_own:
            if descriptor in self._read_files:  # or all would share one position
                with suppress(OSError), open(f"/proc/self/fd/{descriptor}", "rb", 0) as own:
                    own.seek(self._read_files[descriptor])
                    _replace(descriptor, own.fileno())
            elif descriptor in self._connections:  # or one fork would read another's answers
                with socket.socketpair()[0] as closed:
                    closed.setblocking(os.get_blocking(descriptor))
                    _replace(descriptor, closed.fileno())

    def _sort(self, descriptor: int, name: str) -> None:
        mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if stat.S_ISREG(mode) and flags & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY:
            self._read_files[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        elif stat.S_ISREG(mode) and flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR:
            Logger.log_warn(
                f"all instances share the open file {name}. If they write to it or seek in it, "
                "open it in after_fork(args)."
            )
        elif stat.S_ISSOCK(mode) and (peer := _peer_of(descriptor)) is not None:
            self._connections.append(descriptor)
            Logger.log_warn(
                f"each instance finds the connection to {peer!r} closed. Unless its client "
                "connects again by itself, open it in after_fork(args)."
            )


def _replace(descriptor: int, new: int) -> None:
    os.dup2(new, descriptor, inheritable=os.get_inheritable(descriptor))


def _peer_of(descriptor: int) -> object:
    """The other end of a connected stream, or None."""
    is_blocking = os.get_blocking(descriptor)
    try:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            return connection.getpeername() if connection.type == socket.SOCK_STREAM else None
    except OSError:
        return None
    finally:
        os.set_blocking(descriptor, is_blocking)  # which a default timeout would have changed


def _has_system_seed(generator: Any) -> bool:
    entropy = getattr(generator._seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= _LEAST_SYSTEM_SEED
