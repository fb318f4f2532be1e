"""Whether a process that has run other people's code can be forked into working stubs.

No thread survives a fork, and CUDA does not either. Child processes and event loops do survive, but
all the forks would then talk to the same one.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stubd_stub.native_pools import loaded_pools

_SECONDS_TO_END = 1.0  # a pool that was shut down may not have waited for its threads
_OMP_PAUSE_SOFT = 1
# The stub's own; jemalloc's, which it starts again after a fork; and those that Hugging Face's
# downloader leaves behind.
_HARMLESS_THREADS = "worker waits", "jemalloc_bg_thd", "hf-xet"


def avoid_hazards() -> None:
    """Keeps libraries from needless steps that would make a fork unsafe. Call it before imports."""
    # Or `torch.cuda.is_available()`, which many models on the CPU ask, would start CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def fork_hazard() -> str | None:
    """Ends the threads that libraries can do without. Then says why a fork is unsafe, if it is."""
    if _cuda_has_started():
        return "CUDA is in use"
    _end_idle_threads()
    deadline = time.monotonic() + _SECONDS_TO_END
    while (threads := Counter(_thread_names())) and time.monotonic() < deadline:
        time.sleep(0.01)
    if threads:
        names = (name if count == 1 else f"{count} × {name}" for name, count in threads.items())
        return f"a thread is running ({', '.join(names)})"
    if children := list(_child_commands()):
        return f"a child process is running ({', '.join(children)})"
    if "anon_inode:[eventpoll]" in open_files().values():
        return "an event loop is open"
    return None


def open_files() -> dict[int, str]:
    """What each descriptor of this process refers to."""
    files = {}
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # that of the listing itself
            files[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return files


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)  # fails before cuInit


def _end_idle_threads() -> None:
    for pool in loaded_pools():
        pool.end_threads()
        if pause := getattr(ctypes.CDLL(pool.path, os.RTLD_NOLOAD), "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)
    for thread in threading.enumerate():
        if type(thread).__module__ == "tqdm._monitor":  # any progress bar leaves one
            thread.exit()  # type: ignore[attr-defined]


def _thread_names() -> Iterator[str]:
    in_python = {thread.native_id: thread.name for thread in threading.enumerate()}
    own_name = Path("/proc/self/comm").read_text(errors="replace").strip()
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) != os.getpid():
            with suppress(OSError):  # it has just ended
                native_name = (task / "comm").read_text(errors="replace").strip()
                name = in_python.get(int(task.name), native_name)
                if not name.startswith(_HARMLESS_THREADS):
                    yield "a library's native thread" if name == own_name else repr(name)


def _child_commands() -> Iterator[str]:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if int(parent) == os.getpid() and state != b"Z":
                command = (process / "cmdline").read_text(errors="replace")
                if (
                    "resource_tracker" not in command
                ):  # multiprocessing's, which is made for sharing
                    yield "pid {}: {}".format(process.name, command.partition("\0")[0])
