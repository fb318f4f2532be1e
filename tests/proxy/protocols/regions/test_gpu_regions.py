"""The CUDA shared-memory extension."""

import base64
import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

from tests.support.gpu import (
    ADD_ONE,
    DESCRIBE,
    MIB,
    calls,
    gpu_model,
    on_stand_in,
    region_owner,
    wait_for_empty_pool,
)
from tests.support.models import model
from tests.support.server import PROTOCOLS

SIZE = 4 * MIB
MODELS = {
    "add_one": ADD_ONE,
    "on_gpu": gpu_model(DESCRIBE),
    "on_cpu": gpu_model(DESCRIBE, ""),
    "echo": model(config="instance_group { kind: KIND_CPU }"),
    "length": gpu_model("""
        def respond(request):
            return answer(OUT=[len(given(request)[0])])
    """),
}


@pytest.fixture(scope="module")
def server(serve_gpu_for_module):
    return serve_gpu_for_module(MODELS, "--allow-client-shm=true")


@pytest.fixture(scope="module")
def owner(server):
    with region_owner(server) as call:
        yield call


class Memory:
    def __init__(self, server, owner, protocol):
        self.client, self.module, self._owner = server.client(protocol), PROTOCOLS[protocol], owner
        self.pointer, handle = owner("create", SIZE)
        self.handle = base64.b64encode(handle)

    def register(self, name="r", size=SIZE, device=0, handle=None):
        self.client.register_cuda_shared_memory(name, handle or self.handle, device, size)

    def write(self, data):
        self._owner("write", self.pointer, bytes(data))

    def read(self, offset, count):
        return self._owner("read", self.pointer + offset, count)

    def infer(self, name, count, output=None, region="r", datatype="FP32", size=None):
        """The input is at the region's start. `output` is a size and an offset in it."""
        given = self.module.InferInput("IN", [count], datatype)
        given.set_shared_memory(region, size or 4 * count)
        wanted = self.module.InferRequestedOutput("OUT")
        if output:
            wanted.set_shared_memory(region, *output)
        return self.client.infer(name, [given], outputs=[wanted])

    def names(self):
        if self.module is PROTOCOLS["grpc"]:
            return sorted(self.client.get_cuda_shared_memory_status().regions)
        return sorted(each["name"] for each in self.client.get_cuda_shared_memory_status())


@pytest.fixture
def memory(server, owner, protocol):
    made = Memory(server, owner, protocol)
    made.write(np.float32([1, 2, 3]))
    yield made
    made.client.unregister_cuda_shared_memory()
    owner("free", made.pointer)  # which the stand-in refuses if the server still has it open
    wait_for_empty_pool(server)


def test_a_region_is_read_and_written_and_its_input_is_left_alone(memory):
    memory.register()
    memory.infer("add_one", 3, output=(12, 1024))
    assert (memory.read(0, 3), memory.read(1024, 3)) == ([1, 2, 3], [2, 3, 4])


@on_stand_in
def test_nothing_passes_through_the_host(server, memory):
    memory.register()
    before = calls(server, "download"), calls(server, "upload")
    memory.infer("add_one", 3, output=(12, 1024))
    assert (calls(server, "download"), calls(server, "upload")) == before


def test_a_model_gets_a_regions_tensor_where_it_wants_it(memory):
    memory.register()
    found = [json.loads(memory.infer(name, 3).as_numpy("OUT")[0]) for name in ("on_gpu", "on_cpu")]
    assert found == [["gpu", 1, 2, 3], ["cpu", 1, 2, 3]]


def test_a_host_output_is_written_to_a_region(memory):
    memory.register()
    memory.infer("echo", MIB // 4, output=(MIB, MIB))
    assert memory.read(MIB, 3) == [1, 2, 3]


def test_strings_from_a_region_reach_a_model_on_the_host(memory):
    packed = serialize_byte_tensor(np.array([b"x" * 3 * MIB], object)).item()
    memory.write(packed)
    memory.register()
    result = memory.infer("length", 1, datatype="BYTES", size=len(packed))
    assert result.as_numpy("OUT").tolist() == [3 * MIB]


def test_an_output_that_does_not_fit_is_refused(memory):
    memory.register()
    with pytest.raises(InferenceServerException, match="should be at least 12 bytes"):
        memory.infer("add_one", 3, output=(8, 1024))


def test_one_handle_may_have_two_names(memory):
    memory.register("r")
    memory.register("s")
    assert memory.names() == ["r", "s"]
    memory.client.unregister_cuda_shared_memory("r")
    assert memory.names() == ["s"]
    assert memory.infer("add_one", 3, region="s").as_numpy("OUT").tolist() == [2, 3, 4]


def test_system_and_cuda_regions_are_listed_and_unregistered_apart(server, memory):
    memory.register()
    memory.client.unregister_system_shared_memory()
    assert server.get("/v2/systemsharedmemory/status").json() == []
    status = server.get("/v2/cudasharedmemory/region/r/status").json()
    assert status == [{"name": "r", "device_id": 0, "byte_size": SIZE}]
    with pytest.raises(InferenceServerException, match="already in manager"):
        memory.register()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": SIZE + 1}, f"{SIZE + 1} bytes do not lie within its {SIZE}"),
        ({"device": 99}, "CUDA failed on GPU 99"),
        ({"handle": base64.b64encode(b"short")}, "of 64 bytes; this one has 5"),
        ({"handle": base64.b64encode(bytes(64))}, "failed to register shared memory region 'r'"),
    ],
)
def test_a_bad_registration_is_refused(memory, arguments, message):
    with pytest.raises(InferenceServerException, match=message):
        memory.register(**arguments)
    assert memory.names() == []


def test_registering_needs_the_flag(serve_gpu):
    client = serve_gpu({"echo": MODELS["echo"]}).client("grpc")
    with pytest.raises(InferenceServerException, match="--allow-client-shm=true"):
        client.register_cuda_shared_memory("r", base64.b64encode(bytes(64)), 0, 8)
