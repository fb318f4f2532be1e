"""Calls one model of a running server, over gRPC."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from stubd.base.errors import ServingError
from stubd.base.schemas import Message, service_pb
from stubd.cli.client.tls import Tls
from stubd.cli.client.values import Tell
from stubd.embedded.arrays import Result, as_result
from stubd.inference.envelope import Parameters
from stubd.inference.request import Tensor
from stubd.inference.signature import TensorSpec
from stubd.protocols.grpc.messages import plain_parameters, set_parameter
from stubd.status.servers import find_servers, reachable, server_with_model
from stubd.tracing.timings import PARAMETER as TIMINGS

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
_HEADER = re.compile(r"[0-9a-z_.-]+=[ -~]*")


@dataclass
class Answer:
    outputs: Result
    datatypes: dict[str, str]
    parameters: dict[str, Any]
    error: str | None
    timings: list[dict[str, Any]] | None


def local_address(model: str, pid: int | None, tell: Tell) -> str:
    """The gRPC address of the only server on this host, or else of the one that has the model."""
    servers = find_servers(pid)
    server = servers[0] if len(servers) == 1 else server_with_model(model, pid)
    server.check_not_hung()
    address = server.snapshot["urls"].get("grpc")
    if address is None:
        raise ServingError(f"server {server.pid} does not serve gRPC, which this command needs")
    rows = server.models_named(model)
    if {row["state"] for row in rows} == {"loading"}:
        raise ServingError(f"model '{model}' is still loading. The server's log shows how far.")
    for row in rows:
        if row["state"] == "failed":
            raise ServingError(f"model '{model}' failed to load: {row['reason']}")
        if row["state"] == "ready" and row["reason"]:
            tell(row["reason"])  # that older code is serving
    return reachable(address)


class RemoteModel:
    """A context manager, which turns gRPC's errors into ServingErrors."""

    def __init__(
        self, url: str, name: str, version: str, headers: dict[str, str], tls: Tls
    ) -> None:
        scheme, _, self._address = url.rstrip("/").rpartition("://")
        if scheme not in ("", "grpc", "grpcs"):
            raise ServingError("--url is the server's gRPC address, such as localhost:8001")
        self._name, self._version = name, version
        self._headers = [(key.lower(), value) for key, value in headers.items()]
        if not all(_HEADER.fullmatch("=".join(header)) for header in self._headers):
            raise ServingError("a header must be ASCII, and its name letters, digits, _ . or -")
        options = list(_OPTIONS)
        if self._address.startswith(("127.", "localhost:", "[::1]")):
            options.append(("grpc.enable_http_proxy", 0))
        if scheme == "grpcs" or any(tls):
            self._channel = grpc.secure_channel(self._address, tls.credentials(), options)
        else:
            self._channel = grpc.insecure_channel(self._address, options)
        self._service = GRPCInferenceServiceStub(self._channel)

    def __enter__(self) -> RemoteModel:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._channel.close()
        if isinstance(error, UnicodeEncodeError):
            raise ServingError("names and parameters must be UTF-8") from None
        if isinstance(error, grpc.RpcError):
            message = error.details()
            if "failed to connect" in message:
                message = (
                    f"cannot reach {self._address}. Is that the gRPC port, and does it need TLS "
                    f"(--root-cert, --client-cert)? {message.rpartition('last error: ')[2]}"
                )
            raise ServingError(message) from None

    def inputs(self) -> dict[str, TensorSpec]:
        question = service_pb.ModelConfigRequest(name=self._name, version=self._version)
        config = self._service.ModelConfig(question, metadata=self._headers).config
        return {each.name: TensorSpec.of(each, config.max_batch_size > 0) for each in config.input}

    def infer(
        self, inputs: Sequence[Tensor], outputs: Sequence[str], parameters: Parameters
    ) -> Iterator[Answer]:
        """Sends the request on a gRPC stream, since decoupled models need one."""
        request = service_pb.ModelInferRequest(model_name=self._name, model_version=self._version)
        for name, datatype, shape, data in inputs:
            request.inputs.add(name=name, datatype=datatype, shape=shape)
            request.raw_input_contents.append(bytes(data))
        for name in outputs:
            request.outputs.add(name=name)
        for key, value in {**parameters, "triton_enable_empty_final_response": True}.items():
            set_parameter(request.parameters[key], value)
        return map(_answer, self._service.ModelStreamInfer(iter([request]), metadata=self._headers))


def _answer(message: Message) -> Answer:
    response = message.infer_response
    tensors = [
        (each.name, each.datatype, tuple(each.shape), data)
        for each, data in zip(response.outputs, response.raw_output_contents, strict=True)
    ]
    parameters = plain_parameters(response.parameters)
    parameters.pop("triton_final_response", None)
    if not parameters.get("sequence_id"):  # an ensemble sets these on every response
        for key in "sequence_id", "sequence_start", "sequence_end":
            parameters.pop(key, None)
    timings = parameters.pop(TIMINGS, None)
    return Answer(
        as_result(tensors),
        {each.name: each.datatype for each in response.outputs},
        parameters,
        message.error_message or None,
        timings and json.loads(timings),
    )
