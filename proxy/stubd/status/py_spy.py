"""Reads the Python stacks of a live process with py-spy, which does not pause it."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.crashes.stacks import Frame, Thread, add_source_lines

_TRIES = 5  # a process that is not paused may change a frame while it is being read
_SECONDS_TO_READ = 30
_REFUSALS = ("permission denied", "operation not permitted")


Stack = tuple[tuple[str, int, str], ...]  # each frame's file, line and function, outermost first


def live_threads(pid: int) -> list[Thread]:
    return _threads(_run(pid, ["dump", "--json"], _SECONDS_TO_READ, _TRIES))


def sample(pid: int, seconds: int, rate: int) -> Counter[Stack]:
    """Counts the stacks of all threads, waiting ones too, at `rate` samples a second."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "samples.json")
        words = ["record", "--idle", "--full-filenames", "--format=speedscope", f"--rate={rate}"]
        words += [f"--duration={seconds}", f"--output={output}"]
        _run(pid, words, 2 * seconds + _SECONDS_TO_READ, tries=1)
        document = json.loads(output.read_bytes())
    frames = [(each["file"], each["line"], each["name"]) for each in document["shared"]["frames"]]
    stacks = (stack for thread in document["profiles"] for stack in thread["samples"])
    return Counter(tuple(frames[index] for index in stack) for stack in stacks)


def _run(pid: int, words: list[str], seconds: int, tries: int) -> str:
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    program = shutil.which("py-spy", path=path)
    if program is None:
        raise ServingError("py-spy is not installed. Install it: pip install py-spy")
    command = [program, *words, "--nonblocking", f"--pid={pid}"]
    for _ in range(tries):
        try:
            result = subprocess.run(command, capture_output=True, errors="replace", timeout=seconds)
        except subprocess.TimeoutExpired:
            raise ServingError(f"py-spy did not read pid {pid} in {seconds} s") from None
        if result.returncode == 0:
            return result.stdout
        if any(words in result.stderr.lower() for words in _REFUSALS):
            raise ServingError(
                f"not allowed to read the memory of pid {pid}: that takes the right to ptrace it. "
                "In Docker, start the container with --cap-add=SYS_PTRACE; in Kubernetes, add "
                "SYS_PTRACE to securityContext.capabilities; on a host, set "
                f"kernel.yama.ptrace_scope=0, or run: sudo {program} dump --nonblocking --pid {pid}"
            )
    complaint = result.stderr.strip().partition("\n")[0].removeprefix("Error: ")
    raise ServingError(f"py-spy cannot read pid {pid}: {complaint}")


def _threads(dump: str) -> list[Thread]:
    threads = []
    for thread in json.loads(dump):
        name = thread["thread_name"] or hex(thread["thread_id"])
        frames = [
            Frame(file=each["filename"], line=each["line"], function=each["name"], source=None)
            for each in reversed(thread["frames"])
        ]
        name += " (holds the GIL)" if thread["owns_gil"] else ""
        threads.append(Thread(name=name, current=False, frames=frames))
    add_source_lines(threads)
    return threads
