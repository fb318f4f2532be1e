"""An HTTP connection to stubd, and the frames of `infer_stream`."""

from __future__ import annotations

import json
import os
import select
import socket
import ssl
import struct
import time
from contextlib import suppress
from typing import Any

CANCEL_SECONDS = 0.05  # between checks of whether Triton has cancelled the request
CONNECT_SECONDS = 10.0
JOINED_BYTES = 128 << 10  # a request up to this size is sent in one piece
FRAME_SIZES = struct.Struct("<IQ")
CODES = {404: "NOT_FOUND", 500: "INTERNAL", 501: "UNSUPPORTED", 503: "UNAVAILABLE"}


class Failure(Exception):
    """An error for Triton's client. `code` is a name such as NOT_FOUND."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class StubdAddress:
    """Where stubd listens, from the parameters in the shim's config."""

    def __init__(self, parameters: dict[str, str]) -> None:
        self.text = parameters["STUBD_ADDRESS"]
        self._tls: ssl.SSLContext | None = None
        if parameters.get("STUBD_USE_SSL") == "true":
            try:
                self._tls = ssl.create_default_context(cafile=parameters.get("STUBD_ROOT_CERT"))
                if certificate := parameters.get("STUBD_CLIENT_CERT"):
                    key = parameters.get("STUBD_CLIENT_KEY")
                    self._tls.load_cert_chain(certificate, key, password="")
            except OSError as error:
                raise OSError(f"cannot use the PEM files in {parameters}: {error}") from None

    def open(self) -> socket.socket:
        if self.text.startswith("/"):
            opened = socket.socket(socket.AF_UNIX)
            try:
                opened.connect(self.text)
            except OSError:
                opened.close()
                raise
            return opened
        host, _, port = self.text.rpartition(":")
        host = host.strip("[]")
        opened = socket.create_connection((host, int(port)), CONNECT_SECONDS)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls.wrap_socket(opened, server_hostname=host) if self._tls else opened


class StubdConnection:
    """Carries one request at a time. Close the connection after any failure."""

    def __init__(self, address: StubdAddress) -> None:
        self.socket = address.open()
        self.sender: Any = None  # of the request that is under way
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)
        self._buffer = bytearray()
        self._chunk_left = 0
        self._checked = time.monotonic()

    def is_stale(self) -> bool:
        return bool(self._poll.poll(0))

    def close(self) -> None:
        self.socket.close()

    def post(self, path: str, document: Any, *binary: Any) -> None:
        text = json.dumps(document).encode()
        size = len(text) + sum(map(len, binary))
        head = f"POST {path} HTTP/1.1\r\nHost: stubd\r\nContent-Length: {size}\r\n"
        # From Triton's environment, since its clients can read the shim's config.
        if key := os.environ.get("STUBD_API_KEY", "").strip():
            head += f"Authorization: Bearer {key}\r\n"
        head += f"Inference-Header-Content-Length: {len(text)}\r\n\r\n"
        parts = [head.encode() + text, *binary]
        self._checked = time.monotonic()
        self.socket.settimeout(None)
        for part in parts if size > JOINED_BYTES else [b"".join(parts)]:
            self.socket.sendall(part)
        self.socket.settimeout(CANCEL_SECONDS)

    def read_head(self) -> None:
        """Reads the head of the answer, and raises a Failure unless its status is 200."""
        head = self._read_until(b"\r\n\r\n").lower()
        if not head.startswith(b"http/1.1 "):
            raise ConnectionError("what answers there is not stubd's HTTP port")
        status = int(head[9:12])
        if status != 200:
            size = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            text = self._read(size).decode(errors="replace")
            with suppress(ValueError, KeyError):
                text = json.loads(text)["error"]
            raise Failure(text, CODES.get(status, "INVALID_ARG"))

    def read_frame(self) -> tuple[Any, memoryview]:
        text_size, data_size = FRAME_SIZES.unpack(self._read_body(FRAME_SIZES.size))
        frame, data = json.loads(self._read_body(text_size)), self._read_body(data_size)
        if frame["final"]:
            self._read_until(b"0\r\n\r\n")
        return frame, memoryview(data)

    def _read_body(self, size: int) -> bytearray:
        body = bytearray()
        while len(body) < size:
            while not self._chunk_left:
                self._chunk_left = int(self._read_until(b"\r\n") or b"0", 16)
            piece = self._read(min(size - len(body), self._chunk_left))
            self._chunk_left -= len(piece)
            body = body + piece if body else piece
        return body

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        filled = min(size, len(self._buffer))
        data[:filled] = self._buffer[:filled]
        del self._buffer[:filled]
        while filled < size:
            filled += self._receive(memoryview(data)[filled:])
        return data

    def _read_until(self, end: bytes) -> bytes:
        while (position := self._buffer.find(end)) < 0:
            piece = memoryview(bytearray(16 << 10))
            self._buffer += piece[: self._receive(piece)]
        return bytes(self._read(position + len(end))[:position])

    def _receive(self, target: memoryview) -> int:
        while True:
            if (now := time.monotonic()) - self._checked > CANCEL_SECONDS:
                self._checked = now
                if self.sender.is_cancelled():
                    raise Failure("Request was cancelled", "CANCELLED")
            try:
                count = self.socket.recv_into(target)
            except TimeoutError as error:
                if error.errno:  # the kernel has given up on the connection
                    raise
                continue
            if not count:
                raise ConnectionError("it closed the connection")
            return count
