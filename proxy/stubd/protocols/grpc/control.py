"""The gRPC methods other than inference. Each gives its response's fields as a dict."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, ClassVar

from google.protobuf.json_format import ParseDict

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.schemas import Message, config_pb
from stubd.base.tasks import spawn
from stubd.protocols.frontend import Frontend
from stubd.protocols.grpc.messages import parse, plain_parameters
from stubd.protocols.grpc.rpc import Bytes, Rpc

if TYPE_CHECKING:
    from stubd.protocols.grpc.connection import GrpcConnection
    from stubd.protocols.grpc.methods import Metadata

Fields = dict[str, Any]
Method = Callable[[Frontend, Message], Awaitable[Fields | None]]
_LOG_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


class UnaryRpc(Rpc):
    """`unary` makes a subclass of this for each method."""

    __slots__ = ("_was_asked",)
    request_class: ClassVar[Message]
    response_class: ClassVar[Message]
    method: ClassVar[Method]

    def __init__(self, connection: GrpcConnection, stream: int, metadata: Metadata) -> None:
        super().__init__(connection, stream, metadata)
        self._was_asked = False

    def on_message(self, message: Bytes) -> None:
        if self._was_asked:
            raise ServingError("this method takes one message")
        self._was_asked = True
        spawn(self.answer(parse(self.request_class, bytes(message))))

    def on_half_close(self) -> None:
        if not self._was_asked:
            raise ServingError("this method needs a message")

    async def answer(self, request: Message) -> None:
        try:
            fields = await type(self).method(self.connection.frontend, request)
            self.send([self.response_class(**fields or {}).SerializeToString()], last=True)
        except Exception as error:
            self.fail(as_serving_error(error))


def unary(request_class: Message, response_class: Message, method: Method) -> type[Rpc]:
    members = {"request_class": request_class, "response_class": response_class, "method": method}
    return type(method.__name__, (UnaryRpc,), {"__slots__": (), **members})


async def live(frontend: Frontend, request: Message) -> Fields:
    return {"live": True}


async def ready(frontend: Frontend, request: Message) -> Fields:
    return {"ready": await frontend.gateway.control("is_ready")}


async def model_ready(frontend: Frontend, request: Message) -> Fields:
    return {
        "ready": await frontend.gateway.control("is_model_ready", request.name, request.version)
    }


async def server_metadata(frontend: Frontend, request: Message) -> Fields:
    return dict(await frontend.gateway.control("server_metadata"))


async def model_metadata(frontend: Frontend, request: Message) -> Fields:
    return dict(await frontend.gateway.control("model_metadata", request.name, request.version))


async def model_config(frontend: Frontend, request: Message) -> Fields:
    config = await frontend.gateway.control("model_config", request.name, request.version)
    return {"config": ParseDict(config, config_pb.ModelConfig())}


async def statistics(frontend: Frontend, request: Message) -> Fields:
    return dict(await frontend.gateway.control("statistics", request.name, request.version))


async def index(frontend: Frontend, request: Message) -> Fields:
    return {"models": await frontend.gateway.control("index", request.ready)}


async def load(frontend: Frontend, request: Message) -> None:
    await frontend.gateway.control(
        "load_model", request.model_name, plain_parameters(request.parameters)
    )


async def unload(frontend: Frontend, request: Message) -> None:
    await frontend.gateway.control(
        "unload_model", request.model_name, plain_parameters(request.parameters)
    )


async def log_settings(frontend: Frontend, request: Message) -> Fields:
    settings = await frontend.gateway.control("log_settings", plain_parameters(request.settings))
    return {"settings": {key: {_LOG_FIELDS[type(value)]: value} for key, value in settings.items()}}


async def trace_settings(frontend: Frontend, request: Message) -> Fields:
    changes = {key: list(setting.value) for key, setting in request.settings.items()}
    settings = await frontend.gateway.control("trace_settings", request.model_name, changes)
    return {
        "settings": {
            key: {"value": [value] if isinstance(value, str) else value}
            for key, value in settings.items()
        }
    }


async def region_status(frontend: Frontend, request: Message) -> Fields:
    return {"regions": {region["name"]: region for region in frontend.regions.status(request.name)}}


async def register_region(frontend: Frontend, request: Message) -> None:
    frontend.regions.register(request.name, request.key, request.offset, request.byte_size)


async def unregister_region(frontend: Frontend, request: Message) -> None:
    frontend.regions.unregister(request.name)


async def cuda_region_status(frontend: Frontend, request: Message) -> Fields:
    regions = frontend.regions.status(request.name, "cuda")
    return {"regions": {region["name"]: region for region in regions}}


async def register_cuda_region(frontend: Frontend, request: Message) -> None:
    await frontend.regions.register_cuda(
        request.name, request.raw_handle, request.device_id, request.byte_size
    )


async def unregister_cuda_region(frontend: Frontend, request: Message) -> None:
    frontend.regions.unregister(request.name, "cuda")
