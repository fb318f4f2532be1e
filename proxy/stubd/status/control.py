"""The control socket, both ends: a line of JSON asks, and a line of JSON and any bytes answer.

The address is abstract, so it vanishes with the server however that ends. Such an address has no
permissions, so each end asks the kernel who the other is and talks only to its own user.
"""

from __future__ import annotations

import asyncio
import json
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO

from stubd.base.errors import ServingError

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_SECONDS_TO_ASK = 10

Answer = tuple[Any, Sequence[bytes | memoryview]]
UNKNOWN_REQUEST = "the server does not know this request; is it another version?"


def _is_ours(connection: Any) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


async def listen(name: str, run: Callable[[str, str], Awaitable[Answer]]) -> asyncio.Server:
    """Serves the socket. `run` takes a command and its argument, and may raise ServingError."""

    async def answer(reader: asyncio.StreamReader) -> Answer:
        try:
            word, argument = json.loads(await asyncio.wait_for(reader.readline(), _SECONDS_TO_ASK))
        except (ValueError, TypeError, asyncio.TimeoutError):
            return {"error": UNKNOWN_REQUEST}, ()
        try:
            value, parts = await run(word, str(argument))
        except ServingError as error:
            return {"error": error.message}, ()
        return {"value": value}, parts

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The cancellation at the server's exit would be logged as a fault.
        with closing(writer), suppress(ConnectionError, asyncio.CancelledError):
            if _is_ours(writer.get_extra_info("socket")):
                reply, parts = await answer(reader)
                if not writer.is_closing():
                    writer.writelines([json.dumps(reply).encode() + b"\n", *parts])

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{name}")
    return await asyncio.start_unix_server(serve, sock=listener)


@contextmanager
def ask(
    name: str, command: str, argument: str, seconds: float | None
) -> Iterator[tuple[Any, BinaryIO]]:
    """Yields the answer's value and the stream after it. Raises OSError if no answer comes."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(seconds)
        connection.connect(f"\0{name}")
        if not _is_ours(connection):
            raise PermissionError("its control socket is another user's")
        connection.sendall(json.dumps([command, argument]).encode() + b"\n")
        with connection.makefile("rb") as stream:
            line = stream.readline()
            if not line.endswith(b"\n"):
                raise ConnectionError("it closed the connection")
            reply = json.loads(line)
            if "error" in reply:
                raise ServingError(reply["error"])
            yield reply["value"], stream
