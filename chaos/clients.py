"""One request over HTTP or gRPC, and all that came back. Neither client ever retries."""

from __future__ import annotations

import http.client
import json
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

PATIENCE_SECONDS = 60
_HEADER_LENGTH = "Inference-Header-Content-Length"
# grpcio's own words. Their code is UNAVAILABLE, which the server's errors have too.
_CONNECTION_LOST = re.compile(
    r"Socket closed|Connection reset|Broken pipe|GOAWAY|failed to connect|End of TCP stream", re.I
)
_GRPC_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # a connection for each client
    # With its retries on, grpcio 1.86 once left a refused call waiting long past its deadline.
    ("grpc.enable_retries", 0),
]


@dataclass(frozen=True)
class Question:
    model: str
    id: str
    data: bytes  # UINT32
    parameters: dict[str, int | bool] = field(default_factory=dict)

    @property
    def shape(self) -> list[int]:
        return [1, len(self.data) // 4]


@dataclass
class Reply:
    answers: list[bytes] = field(default_factory=list)
    error: str = ""
    endings: int = 1
    is_cut: bool = False  # the connection closed, and the server had not said why


class HttpClient:
    def __init__(self, port: int, read_on: threading.Event | None = None) -> None:
        """With `read_on`, it reads only the start of an answer until that is set."""
        self._read_on = read_on
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)

    def close(self) -> None:
        self._connection.close()

    def ask(self, question: Question) -> Reply:
        try:
            self._send(question)
            response = self._connection.getresponse()
            if self._read_on:
                self._read_on.wait()
            response.read(int(response.headers.get(_HEADER_LENGTH, 0)))
            body = response.read()
        except (OSError, http.client.HTTPException) as error:
            self.close()
            return Reply(error=repr(error), endings=0, is_cut=isinstance(error, ConnectionError))
        if response.status != 200:
            return Reply(error=json.loads(body)["error"])
        return Reply([body])

    def abandon(self, question: Question, seconds: float, *, midway: bool) -> None:
        """Hangs up that long after sending the request, or half of it."""
        self._send(question, unsent=len(question.data) // 2 * midway)
        time.sleep(seconds)
        self.close()

    def reload(self, model: str) -> str:
        """Gives the error, if any."""
        status, body = self.call("POST", f"/v2/repository/models/{model}/load")
        return "" if status == 200 else body.decode()

    def call(
        self, method: str, path: str, body: bytes | None = None, json_length: int | None = None
    ) -> tuple[int, bytes]:
        headers = {} if json_length is None else {_HEADER_LENGTH: str(json_length)}
        self._connection.request(method, path, body, headers)
        response = self._connection.getresponse()
        return response.status, response.read()

    def _send(self, question: Question, unsent: int = 0) -> None:
        tensor = {"name": "IN", "datatype": "UINT32", "shape": question.shape}
        request = {
            "id": question.id,
            "inputs": [tensor | {"parameters": {"binary_data_size": len(question.data)}}],
            "parameters": question.parameters | {"binary_data_output": True},
        }
        header, path = json.dumps(request).encode(), f"/v2/models/{question.model}/infer"
        size = len(question.data)
        headers = {_HEADER_LENGTH: str(len(header)), "Content-Length": str(len(header) + size)}
        self._connection.request("POST", path, [header, question.data[: size - unsent]], headers)


class GrpcClient:
    def __init__(self, port: int, read_on: threading.Event | None = None) -> None:
        """With `read_on`, it reads only the start of an answer until that is set."""
        self._read_on = read_on
        self._channel = grpc.insecure_channel(f"127.0.0.1:{port}", _GRPC_OPTIONS)
        self._service = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def ask(self, question: Question) -> Reply:
        try:
            response = self._service.ModelInfer(_message(question), timeout=PATIENCE_SECONDS)
        except grpc.RpcError as error:
            return _ended_by(error, Reply(endings=0))
        return Reply(list(response.raw_output_contents))

    def abandon(self, question: Question, seconds: float, *, midway: bool) -> None:
        """Cancels the call that long after starting it, or drops the whole connection."""
        call = self._start(question)
        time.sleep(seconds)
        if midway:
            self.close()
        else:
            call.cancel()

    def _start(self, question: Question) -> grpc.Future:
        return self._service.ModelInfer.future(_message(question))


class StreamClient(GrpcClient):
    def ask(self, question: Question) -> Reply:
        message, reply = _message(question), Reply(endings=0)
        message.parameters["triton_enable_empty_final_response"].bool_param = True
        try:
            for each in self._service.ModelStreamInfer(iter([message]), timeout=PATIENCE_SECONDS):
                response = each.infer_response
                reply.answers += response.raw_output_contents
                reply.error = reply.error or each.error_message
                reply.endings += response.parameters["triton_final_response"].bool_param
                if self._read_on:
                    self._read_on.wait()
        except grpc.RpcError as error:
            return _ended_by(error, reply)
        return reply

    def ask_many(self, question: Question, count: int) -> Iterator[str]:
        """On one stream, without waiting. Gives each response's error, or an empty string."""
        responses = self._service.ModelStreamInfer(repeat(_message(question), count))
        return (each.error_message for each in responses)

    def _start(self, question: Question) -> grpc.Future:
        return self._service.ModelStreamInfer(iter([_message(question)]))


def _ended_by(error: grpc.RpcError, reply: Reply) -> Reply:
    reply.error = error.details()
    reply.is_cut = bool(_CONNECTION_LOST.search(reply.error))
    if not reply.is_cut and error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
        reply.endings += 1
    return reply


def _message(question: Question) -> service_pb2.ModelInferRequest:
    message = service_pb2.ModelInferRequest(model_name=question.model, id=question.id)
    message.inputs.add(name="IN", datatype="UINT32", shape=question.shape)
    message.raw_input_contents.append(question.data)
    for key, value in question.parameters.items():
        setattr(
            message.parameters[key], "bool_param" if type(value) is bool else "int64_param", value
        )
    return message
