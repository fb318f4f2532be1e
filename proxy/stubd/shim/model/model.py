"""Written by `stubd shim`, which will overwrite it. It forwards this model's requests to stubd.

`execute` sends each request and returns; a thread then passes on the responses. So stubd sees all
the requests that are under way, and batches them by its own config.
"""

from __future__ import annotations

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote

from .connection import Connection, Endpoint, Failure
from .regions import NoRoom, Region, SharingConnection, sweep
from .tensors import decode, encode, pb_utils

MOST_REQUESTS = 512  # under way; further ones wait in Triton's queue
LARGE_BYTES = 128 << 10


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        parameters = {key: each["string_value"] for key, each in config["parameters"].items()}
        self._endpoint = Endpoint(parameters)
        self._may_share = parameters.get("STUBD_SHM") == "true"
        self._bf16 = {each["name"] for each in config["input"] if each["data_type"] == "TYPE_BF16"}
        name = quote(args["model_name"], safe="")
        self._path = f"/v2/models/{name}/versions/{args['model_version']}/infer_stream"
        self._idle: list[SharingConnection] = []
        self._seats = threading.Semaphore(MOST_REQUESTS)
        self._readers = ThreadPoolExecutor(MOST_REQUESTS)
        self._has_complained = False
        self._output_bytes = 0  # that the large outputs of the last response took

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender, connection = request.get_response_sender(), None
            self._seats.acquire()
            try:
                connection = self._connect()
                self._send(connection, request)
                connection.sender = sender
                in_sequence = bool(request.correlation_id())
                if in_sequence:
                    connection.read_head()  # now the next cannot overtake it
                self._readers.submit(self._relay, connection, sender, has_head=in_sequence)
            except Exception as error:
                self._fail(connection, sender, error)

    def finalize(self) -> None:
        self._readers.shutdown()
        while self._idle:
            self._idle.pop().close()
        with suppress(OSError, Failure), closing(Connection(self._endpoint)) as connection:
            sweep(connection)

    def _connect(self) -> SharingConnection:
        while self._idle:
            connection = self._idle.pop()
            if not connection.is_stale():
                return connection
            connection.close()
        return SharingConnection(self._endpoint)

    def _send(self, connection: SharingConnection, request: Any) -> None:
        tensors = [
            (tensor.name(), *encode(tensor, is_bf16=tensor.name() in self._bf16))
            for tensor in request.inputs()
        ]
        large = sum(room_for(len(tensor[3])) for tensor in tensors)
        region = self._region(connection, max(large, self._output_bytes))
        inputs, binary, offset = [], [], 0
        for name, datatype, shape, data in tensors:
            if region is not None and len(data) >= LARGE_BYTES:
                region.memory[offset : offset + len(data)] = data
                where = region.at(offset, len(data))
                offset += room_for(len(data))
            else:
                where = {"binary_data_size": len(data)}
                binary.append(data)
            inputs.append({"name": name, "datatype": datatype, "shape": shape, "parameters": where})
        document = {
            "id": request.request_id(),
            "inputs": inputs,
            "outputs": [{"name": name} for name in request.requested_output_names()],
            "parameters": parameters_of(request),
        }
        if region is not None:
            document["output_region"] = region.at(0, region.size)  # stubd copies the inputs first
        connection.post(self._path, document, *binary)

    def _region(self, connection: SharingConnection, size: int) -> Region | None:
        if not (size and self._may_share) or connection.was_refused:
            return None
        try:
            return connection.make_room(size)
        except NoRoom as error:
            reason = str(error)
        except Failure as refusal:
            reason = (
                f"{refusal} (stubd needs --allow-client-shm=true, and the same user and /dev/shm "
                "as Triton)"
            )
        if not self._has_complained:
            self._has_complained = True
            pb_utils.Logger.log_warn(f"large tensors go to stubd over the wire: {reason}")
        return None

    def _relay(self, connection: SharingConnection, sender: Any, has_head: bool) -> None:
        try:
            if not has_head:
                connection.read_head()
            while True:
                frame, data = connection.read_frame()
                response = self._response(connection, frame, data)
                if frame["final"]:
                    break
                sender.send(response)
            sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except Exception as error:
            return self._fail(connection, sender, error)
        connection.sender = None
        self._idle.append(connection)  # only now has Triton copied the outputs from its region
        return self._seats.release()

    def _response(self, connection: SharingConnection, frame: Any, data: memoryview) -> Any:
        if "error" in frame:
            return error_response(frame["error"], frame["code"])
        if "response" not in frame:
            return None
        tensors, large = [], 0
        for output in frame["response"]["outputs"]:
            if connection.region is not None and output["name"] in frame["in_region"]:
                offset, size = frame["in_region"][output["name"]]
                content = connection.region.memory[offset : offset + size]
            else:
                size = output["parameters"]["binary_data_size"]
                content, data = data[:size], data[size:]
            large += room_for(size)
            tensors.append(decode(output["name"], output["datatype"], output["shape"], content))
        self._output_bytes = large
        parameters = frame["response"].get("parameters")
        if parameters and hasattr(pb_utils.InferenceResponse, "parameters"):  # Triton 2.51 has none
            return pb_utils.InferenceResponse(tensors, parameters=parameters)
        return pb_utils.InferenceResponse(tensors)

    def _fail(self, connection: SharingConnection | None, sender: Any, error: Exception) -> None:
        if connection is not None:
            connection.close()  # which is also what cancels the request in stubd
        self._seats.release()
        if isinstance(error, Failure):
            response = error_response(str(error), error.code)
        elif isinstance(error, OSError):
            message = f"stubd at {self._endpoint.address} is unavailable: {error}"
            response = error_response(message, "UNAVAILABLE")
        else:
            response = error_response(f"cannot forward to stubd: {error!r}", "INTERNAL")
        sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def error_response(message: str, code: str) -> Any:
    """A code that only stubd has becomes UNAVAILABLE."""
    number = getattr(pb_utils.TritonError, code, pb_utils.TritonError.UNAVAILABLE)
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, number))


def parameters_of(request: Any) -> dict[str, Any]:
    """All that Triton tells a Python model. The request's priority is not among it."""
    told = {**json.loads(request.parameters()), "binary_data_output": True}
    if request.correlation_id():
        told["sequence_id"] = request.correlation_id()
        told["sequence_start"] = bool(request.flags() & 1)
        told["sequence_end"] = bool(request.flags() & 2)
    if request.timeout():
        told["timeout"] = request.timeout()
    return told


def room_for(size: int) -> int:
    """What a tensor takes of a region."""
    return size + -size % 64 if size >= LARGE_BYTES else 0
