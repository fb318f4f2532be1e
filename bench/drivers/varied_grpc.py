"""Drives gRPC with calls that each have their own id, trace header, deadline and length.

perf_analyzer cannot vary those. The calls are encoded beforehand, with Huffman codes and a dynamic
table as grpc-go and Envoy use, so the client only sends bytes and counts the streams that end. It
reads no status: the server's statistics show a failure.
"""

import selectors
import socket
import struct
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
from jh2._hazmat import Encoder

from bench import grpc_client
from bench.drivers import Run
from bench.drivers.light_grpc import MESSAGE_HEADER, headers_for
from bench.errors import CaseFailed
from bench.servers import HOST, TIMEOUT_SECONDS, Server
from bench.traffic import varied
from bench.workload import Tensors, Workload

FRAME = struct.Struct(">IBI")  # length and type, flags, stream
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
CONNECTIONS = 4
DISTINCT_CALLS, CALLS_A_CONNECTION = 12_000, 40_000


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


GREETING = (
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    + frame(SETTINGS, 0, 0)
    + frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))
)
_encoded: dict[tuple[str, tuple[int, ...]], list[bytes]] = {}  # by model and shape


def encode_calls(workload: Workload) -> list[bytes]:
    """The frames of each call that a new connection makes, in order."""
    distinct = []
    for each in varied(workload, DISTINCT_CALLS):
        request = grpc_client.encode(each.workload)
        request.id = each.id
        message = request.SerializeToString()
        headers = [
            *headers_for(b"ModelInfer"),
            (b"user-agent", b"gateway/1.0"),
            (b"grpc-timeout", b"%dm" % each.deadline_ms),
            (b"x-request-id", each.id.encode()),
            (b"traceparent", each.traceparent.encode()),
        ]
        distinct.append((headers, MESSAGE_HEADER.pack(0, len(message)) + message))
    encoder = Encoder()
    return [
        frame(HEADERS, END_HEADERS, stream, encoder.encode([(*h, False) for h in headers], True))
        + frame(DATA, END_STREAM, stream, message)
        for stream, (headers, message) in zip(range(1, 2 * CALLS_A_CONNECTION, 2), cycle(distinct))
    ]


class Connection:
    """Its calls are small and few at a time, so it never comes near the server's windows."""

    def __init__(self, wire: socket.socket, calls: list[bytes], latencies: list[float]) -> None:
        self.wire = wire
        self._calls = iter(calls)
        self._latencies = latencies
        self._sent_at: list[float] = []  # by call
        self._unparsed = b""
        self.open = 0
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, count: int, control: bytes = b"") -> None:
        calls = list(islice(self._calls, count))
        self._sent_at += [time.perf_counter()] * len(calls)
        self.open += len(calls)
        if calls or control:
            self.wire.sendall(control + b"".join(calls))

    def read(self, goes_on: bool) -> None:
        """Reads what has come, and if the run `goes_on`, makes a new call for each that ended."""
        if not (incoming := self.wire.recv(1 << 16)):
            raise CaseFailed("the server closed the connection")
        data, now = self._unparsed + incoming, time.perf_counter()
        position, ended, control = 0, 0, b""
        while position + FRAME.size <= len(data):
            word, flags, stream = FRAME.unpack_from(data, position)
            kind, end = word & 0xFF, position + FRAME.size + (word >> 8)
            if end > len(data):
                break
            if kind == HEADERS and flags & END_STREAM:
                self._latencies.append(now - self._sent_at[stream >> 1])
                ended += 1
            elif kind in (SETTINGS, PING) and not flags & ACK:
                control += frame(kind, ACK, 0, data[end - 8 : end] if kind == PING else b"")
            elif kind == GOAWAY or (kind == RST_STREAM and any(data[end - 4 : end])):
                raise CaseFailed(f"the server gave up: {data[position:end]!r}")
            position = end
        self._unparsed = data[position:]
        self.open -= ended
        self.send(ended * goes_on, control)


@dataclass(frozen=True)
class VariedGrpc:
    client_shm = False

    def require(self) -> None:
        pass

    def ask(self, server: Server, workload: Workload) -> list[Tensors]:
        return grpc_client.ask_unary(server, workload)

    def run(self, server: Server, workload: Workload, concurrency: int, seconds: float) -> Run:
        if (key := (workload.model, workload.shape)) not in _encoded:
            _encoded[key] = encode_calls(workload)
        count, latencies = min(CONNECTIONS, concurrency), []
        with ExitStack() as stack:
            selector, connections = stack.enter_context(selectors.DefaultSelector()), []
            for _ in range(count):
                wire = stack.enter_context(socket.create_connection((HOST, server.grpc_port)))
                connections.append(Connection(wire, _encoded[key], latencies))
                selector.register(wire, selectors.EVENT_READ, connections[-1])
            began = time.perf_counter()
            for connection in connections:
                connection.send(concurrency // count, GREETING)
            # If one connection runs out of calls, the run ends early, at its full concurrency.
            while all(each.open for each in connections) and time.perf_counter() < began + seconds:
                self._read(selector, goes_on=True)
            took, done = time.perf_counter() - began, len(latencies)
            while any(each.open for each in connections):
                self._read(selector, goes_on=False)
        p50, p99 = np.percentile(latencies, [50, 99]).tolist()
        return Run(len(latencies), done / took, p50, p99)

    def _read(self, selector: selectors.BaseSelector, *, goes_on: bool) -> None:
        if not (events := selector.select(TIMEOUT_SECONDS)):
            raise CaseFailed(f"no answer came for {TIMEOUT_SECONDS} s")
        for key, _ in events:
            key.data.read(goes_on)
