"""Forwards this model's requests to stubd. `stubd shim` wrote this file, and will overwrite it.

`execute` sends each request and returns; a thread then passes on the responses. So stubd sees all
the requests that are under way, and batches them by its own config.
"""

from __future__ import annotations

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

from .connection import Failure, StubdAddress, StubdConnection
from .tensors import decode, encode, pb_utils

MOST_REQUESTS = 512  # under way; further ones wait in Triton's queue


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        parameters = {key: each["string_value"] for key, each in config["parameters"].items()}
        self._address = StubdAddress(parameters)
        self._bf16 = {each["name"] for each in config["input"] if each["data_type"] == "TYPE_BF16"}
        name = quote(args["model_name"], safe="")
        self._path = f"/v2/models/{name}/versions/{args['model_version']}/infer_stream"
        self._idle: list[StubdConnection] = []
        self._capacity = threading.Semaphore(MOST_REQUESTS)
        self._readers = ThreadPoolExecutor(MOST_REQUESTS)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender, connection = request.get_response_sender(), None
            self._capacity.acquire()
            try:
                connection = self._connect()
                self._send(connection, request)
                connection.sender = sender
                in_sequence = bool(request.correlation_id())
                if in_sequence:
                    connection.read_head()  # so that the next request cannot overtake this one
                self._readers.submit(self._relay, connection, sender, has_head=in_sequence)
            except Exception as error:
                self._fail(connection, sender, error)

    def finalize(self) -> None:
        self._readers.shutdown()
        while self._idle:
            self._idle.pop().close()

    def _connect(self) -> StubdConnection:
        while self._idle:
            connection = self._idle.pop()
            if not connection.is_stale():
                return connection
            connection.close()
        return StubdConnection(self._address)

    def _send(self, connection: StubdConnection, request: Any) -> None:
        inputs, binary = [], []
        for tensor in request.inputs():
            name = tensor.name()
            datatype, shape, data = encode(tensor, is_bf16=name in self._bf16)
            size = {"binary_data_size": len(data)}
            inputs.append({"name": name, "datatype": datatype, "shape": shape, "parameters": size})
            binary.append(data)
        document = {
            "id": request.request_id(),
            "inputs": inputs,
            "outputs": [{"name": name} for name in request.requested_output_names()],
            "parameters": parameters_of(request),
        }
        connection.post(self._path, document, *binary)

    def _relay(self, connection: StubdConnection, sender: Any, has_head: bool) -> None:
        try:
            if not has_head:
                connection.read_head()
            while True:
                frame, data = connection.read_frame()
                response = response_of(frame, data)
                if frame["final"]:
                    break
                sender.send(response)
            sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except Exception as error:
            return self._fail(connection, sender, error)
        connection.sender = None
        self._idle.append(connection)
        return self._capacity.release()

    def _fail(self, connection: StubdConnection | None, sender: Any, error: Exception) -> None:
        if connection is not None:
            connection.close()  # which is also what cancels the request in stubd
        self._capacity.release()
        if isinstance(error, Failure):
            response = error_response(str(error), error.code)
        elif isinstance(error, OSError):
            message = f"stubd at {self._address.text} is unavailable: {error}"
            response = error_response(message, "UNAVAILABLE")
        else:
            response = error_response(f"cannot forward to stubd: {error!r}", "INTERNAL")
        sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def response_of(frame: Any, data: memoryview) -> Any:
    """Returns Triton's response for a frame, or None for a final flag that comes by itself."""
    if "error" in frame:
        return error_response(frame["error"], frame["code"])
    if "response" not in frame:
        return None
    tensors = []
    for output in frame["response"]["outputs"]:
        size = output["parameters"]["binary_data_size"]
        tensors.append(decode(output["name"], output["datatype"], output["shape"], data[:size]))
        data = data[size:]
    parameters = frame["response"].get("parameters")
    if parameters and hasattr(pb_utils.InferenceResponse, "parameters"):  # Triton 2.51 has none
        return pb_utils.InferenceResponse(tensors, parameters=parameters)
    return pb_utils.InferenceResponse(tensors)


def error_response(message: str, code: str) -> Any:
    """A code that only stubd has becomes UNAVAILABLE."""
    number = getattr(pb_utils.TritonError, code, pb_utils.TritonError.UNAVAILABLE)
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, number))


def parameters_of(request: Any) -> dict[str, Any]:
    """Returns the request's parameters. Triton does not tell a Python model the priority."""
    parameters = {**json.loads(request.parameters()), "binary_data_output": True}
    if request.correlation_id():
        parameters["sequence_id"] = request.correlation_id()
        parameters["sequence_start"] = bool(request.flags() & 1)
        parameters["sequence_end"] = bool(request.flags() & 2)
    if request.timeout():
        parameters["timeout"] = request.timeout()
    return parameters
