"""A gRPC client with which a test decides the order of requests, and sees the order of answers."""

import socket
import threading
from contextlib import suppress

import ngh2
from tritonclient.grpc import service_pb2

from tests.support.wire import RawGrpc, framed


class Calls:
    """Sends each request as a ModelStreamInfer call of its own, all on one connection.

    The connection keeps the requests in order. On a single call, the answers would keep that order
    too, whichever ended first. `on_response` gets each message, in a thread.
    """

    def __init__(self, server, on_response):
        self._on_response = on_response
        self._grpc = RawGrpc(server)
        self._changed = threading.Condition()
        self._unread = {}  # bytes, by open call
        self._failures = []
        self._is_dismissed = False
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, request):
        with self._changed:
            call = self._grpc.open("ModelStreamInfer")
            self._unread[call] = b""
            self._grpc.send(call, framed(request), end=True)

    def wait_until_ended(self):
        with self._changed:
            assert self._changed.wait_for(lambda: not self._unread, 30), "a call has not ended"
        assert not self._failures

    def close(self):
        with suppress(OSError):
            self._grpc.socket.shutdown(socket.SHUT_RDWR)

    def _read(self):
        self._grpc.socket.settimeout(None)
        with self._grpc, suppress(OSError, ngh2.ConnectionStateError):  # after a GOAWAY
            while data := self._grpc.socket.recv(1 << 20):
                with self._changed:
                    for event in self._grpc.events_in(data):
                        self._handle(event)
                    self._changed.notify_all()
                    if self._is_dismissed and not self._unread:
                        return  # or a stopping server would wait for this client

    def _handle(self, event):
        headers = dict(getattr(event, "headers", ()))
        if b"grpc-status" in headers:
            del self._unread[event.stream_id]
            if headers[b"grpc-status"] != b"0":
                self._failures.append(headers)
        elif isinstance(event, ngh2.GoAwayReceived):
            self._is_dismissed = True
        elif isinstance(event, ngh2.DataReceived):
            unread = self._unread[event.stream_id] + event.data
            while len(unread) >= (end := 5 + int.from_bytes(unread[1:5], "big")):
                self._on_response(service_pb2.ModelStreamInferResponse.FromString(unread[5:end]))
                unread = unread[end:]
            self._unread[event.stream_id] = unread
