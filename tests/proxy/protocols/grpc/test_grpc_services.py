import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from tests.support.models import model

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
SLOW_TO_LOAD = """
class TritonPythonModel:
    def initialize(self, args):
        hold("load")
"""


@pytest.fixture(scope="module")
def channel(serve_for_module):
    with grpc.insecure_channel(serve_for_module({"m": model()}).address("grpc")) as channel:
        yield channel


def reflect(channel, *questions, version="v1"):
    call = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    return list(call((ServerReflectionRequest(**each) for each in questions), timeout=60))


@pytest.mark.parametrize("service", ["", "inference.GRPCInferenceService"])
def test_a_ready_server_is_serving(channel, service):
    assert HealthStub(channel).Check(HealthCheckRequest(service=service)).status == SERVING


def test_a_watcher_hears_of_the_start_and_of_the_stop(serve):
    server = serve({"m": model(SLOW_TO_LOAD)}, wait=False)
    with grpc.insecure_channel(server.address("grpc")) as channel:
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest()).status == NOT_SERVING
        changes = health.Watch(HealthCheckRequest(), timeout=60)
        assert next(changes).status == NOT_SERVING
        server.open_gate("load")
        assert next(changes).status == SERVING
        server.process.terminate()
        assert next(changes).status == NOT_SERVING
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_every_service_that_is_listed_can_be_described(channel, version):
    (answer,) = reflect(channel, {"list_services": ""}, version=version)
    names = [each.name for each in answer.list_services_response.service]
    assert {"inference.GRPCInferenceService", "grpc.health.v1.Health"} < set(names)
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    assert all(pool.FindServiceByName(name).methods for name in names)


def test_a_client_without_schemas_can_make_a_call(channel):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    method = pool.FindServiceByName("inference.GRPCInferenceService").methods_by_name["ModelConfig"]
    request, response = map(
        message_factory.GetMessageClass, (method.input_type, method.output_type)
    )
    call = channel.unary_unary(
        "/inference.GRPCInferenceService/ModelConfig",
        request.SerializeToString,
        response.FromString,
    )
    assert call(request(name="m")).config.backend == "python"


def test_an_unknown_symbol_is_an_answer_and_the_stream_goes_on(channel):
    unknown, method = reflect(
        channel,
        {"file_containing_symbol": "no.Such"},
        {"file_containing_symbol": "inference.GRPCInferenceService.ModelInfer"},
    )
    assert unknown.error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0]
    assert len(method.file_descriptor_response.file_descriptor_proto) == 2  # and what it imports


def test_health_and_reflection_obey_restricted_protocols(serve):
    server = serve({}, "--grpc-restricted-protocol=health,metadata:key=secret")
    with grpc.insecure_channel(server.address("grpc")) as channel:
        with pytest.raises(grpc.RpcError, match="restricted"):
            reflect(channel, {"list_services": ""})
        check = HealthStub(channel).Check
        with pytest.raises(grpc.RpcError, match="restricted"):
            check(HealthCheckRequest())
        key = [("triton-grpc-protocol-key", "secret")]
        assert check(HealthCheckRequest(), metadata=key).status == SERVING
