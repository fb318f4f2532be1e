"""The gRPC methods other than inference. Each translates one message and its answer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar

from google.protobuf.json_format import ParseDict

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.schemas import Message, config_pb
from stubd.base.tasks import spawn
from stubd.inference.gateway import Operation
from stubd.protocols.frontend import Frontend
from stubd.protocols.grpc.messages import parse, plain_parameters
from stubd.protocols.grpc.rpc import Bytes, Rpc

Fields = dict[str, Any]  # of a response
Method = Callable[[Frontend, Message], Awaitable[Fields | None]]
_LOG_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


class UnaryRpc(Rpc):
    """A call with one message each way. `unary` makes a subclass of this for each method."""

    request_class: ClassVar[Message]
    response_class: ClassVar[Message]
    method: ClassVar[Method]

    def on_message(self, message: Bytes) -> None:
        if self.was_asked:
            raise ServingError("this method takes one message")
        self.was_asked = True
        spawn(self.answer(parse(self.request_class, bytes(message))))

    def on_half_close(self) -> None:
        if not self.was_asked:
            raise ServingError("this method needs a message")

    async def answer(self, request: Message) -> None:
        try:
            fields = await type(self).method(self.connection.frontend, request)
            self.send([self.response_class(**fields or {}).SerializeToString()], last=True)
        except Exception as error:
            self.fail(as_serving_error(error))


def unary(request_class: Message, response_class: Message, method: Method) -> type[Rpc]:
    members = {"request_class": request_class, "response_class": response_class, "method": method}
    return type(request_class.__name__.removesuffix("Request"), (UnaryRpc,), members)


def _forward(operation: Operation, *arguments: str, into: str = "") -> Method:
    """A method that passes the named fields of its request to an operation of the gateway.

    The result becomes the response's field `into`, or without that the whole response.
    """

    async def method(frontend: Frontend, request: Message) -> Fields | None:
        values = [getattr(request, name) for name in arguments]
        result = await frontend.gateway.control(operation, *values)
        return {into: result} if into else result

    return method


async def _model_config(frontend: Frontend, request: Message) -> Fields:
    config = await frontend.gateway.control("model_config", request.name, request.version)
    return {"config": ParseDict(config, config_pb.ModelConfig())}


async def _change_model(operation: Operation, frontend: Frontend, request: Message) -> None:
    parameters = plain_parameters(request.parameters)
    await frontend.gateway.control(operation, request.model_name, parameters)


async def _log_settings(frontend: Frontend, request: Message) -> Fields:
    settings = await frontend.gateway.control("log_settings", plain_parameters(request.settings))
    return {"settings": {key: {_LOG_FIELDS[type(value)]: value} for key, value in settings.items()}}


async def _trace_settings(frontend: Frontend, request: Message) -> Fields:
    changes = {key: list(setting.value) for key, setting in request.settings.items()}
    settings = await frontend.gateway.control("trace_settings", request.model_name, changes)
    return {
        "settings": {
            key: {"value": [value] if isinstance(value, str) else value}
            for key, value in settings.items()
        }
    }


async def _region_status(kind: str, frontend: Frontend, request: Message) -> Fields:
    regions = await frontend.gateway.control("region_status", request.name, kind)
    return {"regions": {each["name"]: each for each in regions}}


async def _unregister_region(kind: str, frontend: Frontend, request: Message) -> None:
    await frontend.gateway.control("unregister_region", request.name, kind)


# By method: its API as --grpc-restricted-protocol names it, and what answers it.
METHODS: dict[str, tuple[str, Method]] = {
    "ServerLive": ("health", _forward("is_live", into="live")),
    "ServerReady": ("health", _forward("is_ready", into="ready")),
    "ModelReady": ("health", _forward("is_model_ready", "name", "version", into="ready")),
    "ServerMetadata": ("metadata", _forward("server_metadata")),
    "ModelMetadata": ("metadata", _forward("model_metadata", "name", "version")),
    "ModelConfig": ("model-config", _model_config),
    "ModelStatistics": ("statistics", _forward("statistics", "name", "version")),
    "RepositoryIndex": ("model-repository", _forward("index", "ready", into="models")),
    "RepositoryModelLoad": ("model-repository", partial(_change_model, "load_model")),
    "RepositoryModelUnload": ("model-repository", partial(_change_model, "unload_model")),
    "LogSettings": ("logging", _log_settings),
    "TraceSetting": ("trace", _trace_settings),
    "SystemSharedMemoryStatus": ("shared-memory", partial(_region_status, "system")),
    "SystemSharedMemoryRegister": (
        "shared-memory",
        _forward("register_region", "name", "key", "offset", "byte_size"),
    ),
    "SystemSharedMemoryUnregister": ("shared-memory", partial(_unregister_region, "system")),
    "CudaSharedMemoryStatus": ("shared-memory", partial(_region_status, "cuda")),
    "CudaSharedMemoryRegister": (
        "shared-memory",
        _forward("register_cuda_region", "name", "raw_handle", "device_id", "byte_size"),
    ),
    "CudaSharedMemoryUnregister": ("shared-memory", partial(_unregister_region, "cuda")),
}
