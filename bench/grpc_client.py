"""KServe v2 inference over gRPC, for checking answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import grpc
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from bench.errors import CaseFailed
from bench.servers import HOST, TIMEOUT_SECONDS, Server
from bench.workload import Tensors, Workload


def ask_unary(server: Server, workload: Workload) -> list[Tensors]:
    with connect(server) as service:
        return [decode(service.ModelInfer(encode(workload), timeout=TIMEOUT_SECONDS))]


def ask_stream(server: Server, workload: Workload) -> list[Tensors]:
    with connect(server) as service:
        messages = list(service.ModelStreamInfer(iter([encode(workload)]), timeout=TIMEOUT_SECONDS))
    for message in messages:
        if message.error_message:
            raise CaseFailed(f"the stream failed: {message.error_message}")
    return [decode(message.infer_response) for message in messages]


def ask_through_shared_memory(server: Server, workload: Workload) -> list[Tensors]:
    """The model must have one input, and an output of the same size."""
    request = encode(workload)
    raw = request.raw_input_contents.pop()
    with (
        connect(server) as service,
        _region(service, request.inputs[0], len(raw)) as source,
        _region(service, request.outputs[0], len(raw)) as target,
    ):
        source[:] = raw
        response = service.ModelInfer(request, timeout=TIMEOUT_SECONDS)
        response.raw_output_contents[:] = [bytes(target)]
    return [decode(response)]


def encode(workload: Workload) -> service_pb2.ModelInferRequest:
    request = service_pb2.ModelInferRequest(model_name=workload.model)
    for name, values in workload.inputs().items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(values.dtype), shape=values.shape)
        raw = serialize_byte_tensor(values).item() if values.dtype == object else values.tobytes()
        request.raw_input_contents.append(raw)
    request.outputs.add(name=workload.output_name)
    return request


def decode(response: service_pb2.ModelInferResponse) -> Tensors:
    result = triton.InferResult(response)
    return {output.name: result.as_numpy(output.name) for output in response.outputs}


@contextmanager
def connect(server: Server) -> Iterator[service_pb2_grpc.GRPCInferenceServiceStub]:
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"{HOST}:{server.grpc_port}", options) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@contextmanager
def _region(
    service: service_pb2_grpc.GRPCInferenceServiceStub, tensor: Any, size: int
) -> Iterator[memoryview]:
    """Registers a new region and points the request's tensor at it."""
    memory = SharedMemory(create=True, size=size)
    tensor.parameters["shared_memory_region"].string_param = memory.name
    tensor.parameters["shared_memory_byte_size"].int64_param = size
    try:
        service.SystemSharedMemoryRegister(
            service_pb2.SystemSharedMemoryRegisterRequest(
                name=memory.name, key=f"/{memory.name}", byte_size=size
            )
        )
        assert memory.buf is not None
        yield memory.buf
        service.SystemSharedMemoryUnregister(
            service_pb2.SystemSharedMemoryUnregisterRequest(name=memory.name)
        )
    finally:
        memory.close()
        memory.unlink()
