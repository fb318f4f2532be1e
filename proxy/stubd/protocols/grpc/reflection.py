"""Server reflection, with which a tool such as grpcurl needs no .proto files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from stubd.base.errors import shutting_down
from stubd.base.schemas import Message, config_pb, service_pb
from stubd.protocols.grpc.control import Fields
from stubd.protocols.grpc.messages import parse
from stubd.protocols.grpc.rpc import Bytes, Rpc
from stubd.protocols.status import GRPC_STATUS
from stubd_shm.codes import Code

_REFLECTION_SERVICES = [f"grpc.reflection.{each}.ServerReflection" for each in ("v1", "v1alpha")]
_SERVICES = ["grpc.health.v1.Health", *_REFLECTION_SERVICES, "inference.GRPCInferenceService"]


def _as_v1(v1alpha: bytes) -> bytes:
    """grpcio-reflection has only v1alpha's schema, from which v1's differs in nothing but name."""
    file = FileDescriptorProto.FromString(v1alpha)
    file.name, file.package = "grpc/reflection/v1/reflection.proto", "grpc.reflection.v1"
    file.ClearField("options")
    for message in file.message_type:
        for field in message.field:
            if field.type_name:
                field.type_name = field.type_name.replace(".v1alpha.", ".v1.")
    for method in file.service[0].method:
        method.input_type = method.input_type.replace(".v1alpha.", ".v1.")
        method.output_type = method.output_type.replace(".v1alpha.", ".v1.")
    return file.SerializeToString()


def _make_pool() -> Any:
    """A pool of our own, so that nothing else that this process has imported shows."""
    pool: Any = DescriptorPool()
    for module in config_pb, service_pb, health_pb2, reflection_pb2:
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.AddSerializedFile(_as_v1(reflection_pb2.DESCRIPTOR.serialized_pb))
    return pool


_POOL = _make_pool()


class _Reflection(Rpc):
    def on_message(self, message: Bytes) -> None:
        request = parse(reflection_pb2.ServerReflectionRequest, bytes(message))
        if self.charged:
            self._refund(len(message))
        try:
            fields = _answer(request)
        except KeyError:
            error = {"error_code": GRPC_STATUS[Code.NOT_FOUND], "error_message": "not found"}
            fields = {"error_response": error}
        response = reflection_pb2.ServerReflectionResponse(original_request=request, **fields)
        self.send([response.SerializeToString()])

    def on_half_close(self) -> None:
        self.finish()

    def wind_down(self) -> None:
        self.fail(shutting_down())


def _answer(request: Message) -> Fields:
    question = request.WhichOneof("message_request")
    if question == "list_services":
        return {"list_services_response": {"service": [{"name": name} for name in _SERVICES]}}
    if question == "all_extension_numbers_of_type":
        name = _POOL.FindMessageTypeByName(request.all_extension_numbers_of_type).full_name
        return {"all_extension_numbers_response": {"base_type_name": name}}
    if question == "file_by_filename":
        file = _POOL.FindFileByName(request.file_by_filename)
    elif question == "file_containing_symbol":
        file = _file_containing(request.file_containing_symbol)
    else:
        raise KeyError(question)  # none of the schemas has extensions
    return {"file_descriptor_response": {"file_descriptor_proto": list(_with_imports(file))}}


def _file_containing(symbol: str) -> Any:
    try:
        return _POOL.FindMethodByName(symbol).containing_service.file
    except KeyError:
        return _POOL.FindFileContainingSymbol(symbol)


def _with_imports(file: Any) -> Iterator[bytes]:
    yield file.serialized_pb
    for dependency in file.dependencies:
        yield from _with_imports(dependency)


METHODS = {f"/{service}/ServerReflectionInfo": _Reflection for service in _REFLECTION_SERVICES}
