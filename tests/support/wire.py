"""Clients that choose every byte, for what tritonclient will not send."""

import http.client
import json
import re
import socket
import struct
from typing import NamedTuple
from urllib.parse import unquote

import grpc
import ngh2
from tritonclient.grpc import service_pb2

from tests.support.models import model

SERVICE = "/inference.GRPCInferenceService/"

# It has no config, so it takes any inputs. It returns each under its own name.
MIRROR = model("""
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
""")

# It answers with its request's parameters, as JSON.
PARAMETERS_CODE = """
class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=np.array([each.parameters()], object)) for each in requests]
"""

# It waits at the gate that its request's id names, and marks a cancellation meanwhile.
GATED = model("""
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        gate = request.request_id()
        mark(f"at-{gate}", os.getpid())
        while gate and not (SCRATCH / gate).exists():
            if request.is_cancelled():
                mark("cancelled", gate)
                break
            time.sleep(0.005)
        return [pb_utils.InferenceResponse(request.inputs())]
""")


def connect(server, protocol):
    host, _, port = server.address(protocol).rpartition(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def document(data=(1,), datatype="INT32", shape=None, name="IN", **members):
    shape = [len(data)] if shape is None else shape
    return {
        "inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}],
        **members,
    }


def binary_body(data, datatype="UINT8", shape=None, **members):
    """The keywords with which `server.post` sends one input in the binary extension."""
    entry = {"name": "IN", "datatype": datatype, "shape": [len(data)] if shape is None else shape}
    entry["parameters"] = {"binary_data_size": len(data)}
    text = json.dumps({"inputs": [entry], **members}).encode()
    return {"data": text + data, "headers": {"Inference-Header-Content-Length": str(len(text))}}


def http_head(*fields, model="mirror", version="1.1"):
    lines = [f"POST /v2/models/{model}/infer HTTP/{version}", "Host: test", *fields, "", ""]
    return "\r\n".join(lines).encode()


def http_request(value, *fields, **keywords):
    body = json.dumps(value).encode()
    return http_head(f"Content-Length: {len(body)}", *fields, **keywords) + body


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def data(self):
        assert self.status == 200, self.body
        return json.loads(self.body)["outputs"][0]["data"]


class RawHttp:
    def __init__(self, connection):
        self.socket, self._file = connection, connection.makefile("rb")
        self.send = connection.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def reply(self, *, has_body=True):
        status = int(self._file.readline().split()[1])
        headers = http.client.parse_headers(self._file)
        size = int(headers.get("Content-Length", 0)) if has_body else 0
        return Reply(status, headers, self._file.read(size))

    def is_closed(self):
        return self._file.read(1) == b""


def raw_http(server):
    return RawHttp(connect(server, "http"))


def bytes_in_flight(server, limit):
    """As the server says when it refuses a body above --max-bytes-in-flight, which is `limit`."""
    with raw_http(server) as client:
        client.send(http_head(f"Content-Length: {limit + 1}"))
        return int(re.search(rb"hold (-?\d+) of", client.reply().body)[1])


def infer_message(data=b"\1", datatype="UINT8", shape=None, model="mirror", **fields):
    entry = {"name": "IN", "datatype": datatype, "shape": [len(data)] if shape is None else shape}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[entry], raw_input_contents=[data], **fields
    )


def _channel(server):
    return grpc.insecure_channel(server.address("grpc"), [("grpc.max_receive_message_length", -1)])


def _serialized(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


def call(server, message, method="ModelInfer", **keywords):
    """One unary call through grpcio. The message may be given as bytes."""
    with _channel(server) as channel:
        reply = channel.unary_unary(SERVICE + method, _serialized)(message, **keywords)
    return service_pb2.ModelInferResponse.FromString(reply)


def stream(server, messages, **keywords):
    """Every response to one ModelStreamInfer that is half-closed after its messages."""
    with _channel(server) as channel:
        method = channel.stream_stream(
            SERVICE + "ModelStreamInfer",
            _serialized,
            service_pb2.ModelStreamInferResponse.FromString,
        )
        return list(method(iter(messages), timeout=60, **keywords))


def framed(message, *, compressed=False):
    data = _serialized(message)
    return struct.pack(">?I", compressed, len(data)) + data


class Outcome(NamedTuple):
    status: int
    message: str
    replies: list[bytes]


class RawGrpc:
    """Each `send` is at least one DATA frame of its own."""

    def __init__(self, server):
        self.socket = connect(server, "grpc")
        self._h2 = ngh2.Connection(ngh2.Role.CLIENT)
        self._h2.initiate_connection()
        self._events = []
        self._flush()
        self._receive()  # the server's settings, with its windows

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, method="ModelInfer", *fields):
        headers = {":method": "POST", ":scheme": "http", ":authority": "test"}
        headers |= {":path": SERVICE + method, "content-type": "application/grpc", **dict(fields)}
        return self._h2.send_request(
            [(key.encode(), text.encode()) for key, text in headers.items()]
        )

    def send(self, stream, data, *, end=False):
        self._h2.send_data(stream, data, end_stream=end)
        self._flush()

    def reset(self, stream):
        self._h2.reset_stream(stream)
        self._flush()

    def outcome(self, stream):
        body = b""
        while True:
            events = [each for each in self._events if getattr(each, "stream_id", 0) == stream]
            self._events = [each for each in self._events if each not in events]
            for event in events:
                body += getattr(event, "data", b"")
                headers = dict(getattr(event, "headers", ()))
                if b"grpc-status" in headers:
                    message = unquote(headers.get(b"grpc-message", b""))
                    return Outcome(int(headers[b"grpc-status"]), message, _messages(body))
            self._receive()

    def events_in(self, data):
        self._h2.receive_data(data)
        events = self._h2.events()
        self._flush()
        return events

    def _receive(self):
        data = self.socket.recv(1 << 20)
        assert data, "the server closed the connection"
        self._events += self.events_in(data)

    def _flush(self):
        while data := self._h2.data_to_send():
            self.socket.sendall(data)


def _messages(body):
    messages = []
    while body:
        end = 5 + int.from_bytes(body[1:5], "big")
        messages.append(body[5:end])
        body = body[end:]
    return messages
