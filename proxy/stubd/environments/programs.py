"""Runs a program without blocking the event loop."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from stubd.base.errors import ServingError

_LINES_KEPT = 40
_LONGEST_LINE = 16 << 20


async def run(
    command: Sequence[str | Path],
    failure: str,
    *,
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
    inherited_fds: Sequence[int] = (),
    on_line: Callable[[str], object] | None = None,
) -> list[str]:
    """Runs a program and returns its last lines. If it fails, the error is `failure` and those.

    A lock among `inherited_fds` lasts as long as the program, even if the server is killed first.
    """
    try:
        # Not the loop's own subprocesses: uvloop would take SIGCHLD from a program that embeds us.
        process = subprocess.Popen(
            list(map(str, command)),
            env=variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=inherited_fds,
            start_new_session=True,
        )
    except OSError as error:
        raise ServingError(f"{failure}: cannot run {command[0]}: {error.strerror}") from None
    output = asyncio.StreamReader(limit=_LONGEST_LINE)
    lines: deque[str] = deque(maxlen=_LINES_KEPT)
    try:
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), process.stdout
        )
        with closing(pipe):
            async for raw in output:
                if line := raw.decode(errors="replace").rstrip():
                    lines.append(line)
                    if on_line is not None:
                        on_line(line)
        status = await asyncio.to_thread(process.wait)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        raise
    if status:
        raise ServingError(f"{failure}:\n" + ("\n".join(lines) or f"exit status {status}"))
    return list(lines)
