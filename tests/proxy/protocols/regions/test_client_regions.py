"""The system shared-memory extension."""

import os
import random
import secrets
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import model
from tests.support.server import PROTOCOLS
from tests.support.wire import GATED, MIRROR, http_request, raw_http

SIZES = [12, 100_000, 3 << 20]


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"mirror": MIRROR, "gated": GATED}, "--allow-client-shm=true")


@pytest.fixture
def memory():
    path = Path("/dev/shm", f"stubd-test-{secrets.token_hex(6)}")
    path.touch()
    yield path
    path.unlink()


@pytest.fixture
def client(server, protocol):
    client = server.client(protocol)
    yield client
    client.unregister_system_shared_memory()


def register(client, memory, content, offset=0):
    memory.write_bytes(content)
    client.register_system_shared_memory("r", f"/{memory.name}", len(content) - offset, offset)


def copy(client, protocol, size, source=0, target=0, room=None):
    """Has the model copy bytes from one place in the region to another."""
    tensor = PROTOCOLS[protocol].InferInput("IN", [size], "UINT8")
    tensor.set_shared_memory("r", size, source)
    output = PROTOCOLS[protocol].InferRequestedOutput("IN")
    output.set_shared_memory("r", size if room is None else room, target)
    return client.infer("mirror", [tensor], outputs=[output])


@pytest.mark.parametrize("size", SIZES)
def test_tensors_are_read_and_written_at_their_offsets_only(client, protocol, memory, size):
    data = random.Random(6).randbytes(size)
    register(client, memory, b"before" + b"<" + data + b"|" + bytes(size) + b">", offset=6)
    copy(client, protocol, size, source=1, target=size + 2, room=size + 1)
    assert memory.read_bytes() == b"before<" + data + b"|" + data + b">"


def test_a_model_that_changes_its_input_leaves_the_region_alone(serve, memory):
    code = """
    class TritonPythonModel:
        def execute(self, requests):
            given(requests[0])[:] = 1
            return [answer(IN=np.uint8([]))]
    """
    client = serve({"mirror": model(code)}, "--allow-client-shm=true").client("grpc")
    register(client, memory, bytes(SIZES[-1]))
    copy(client, "grpc", SIZES[-1])
    assert not any(memory.read_bytes())


def test_status_lists_a_region_until_it_is_unregistered(server, client, memory):
    register(client, memory, bytes(10), offset=2)
    assert server.get("/v2/systemsharedmemory/status").json() == [
        {"name": "r", "key": f"/{memory.name}", "offset": 2, "byte_size": 8}
    ]
    assert memory.name in str(client.get_system_shared_memory_status("r"))
    client.unregister_system_shared_memory("r")
    assert server.get("/v2/systemsharedmemory/status").json() == []


def test_a_name_cannot_be_registered_twice(client, memory):
    register(client, memory, bytes(8))
    with pytest.raises(InferenceServerException, match="already in manager"):
        register(client, memory, bytes(8))


@pytest.mark.parametrize(("size", "offset"), [(9, 0), (8, 1), (2, 2**64 - 1), (2**64 - 1, 2)])
def test_a_region_must_lie_within_its_object(client, memory, size, offset):
    memory.write_bytes(bytes(8))
    with pytest.raises(InferenceServerException, match="do not lie within the 8 bytes"):
        client.register_system_shared_memory("r", memory.name, size, offset)


def test_an_unregistered_region_is_an_error(client, protocol):
    with pytest.raises(InferenceServerException, match=r"Unable to find .* region: 'r'"):
        copy(client, protocol, 4)


@pytest.mark.parametrize("offset", [-1, -(2**63), 5, 9, 2**63 - 1])
@pytest.mark.parametrize("which", ["source", "target"])
def test_an_offset_cannot_leave_the_region(client, protocol, memory, which, offset):
    register(client, memory, b"outside!12345678", offset=8)
    with pytest.raises(InferenceServerException, match="Invalid offset"):
        copy(client, protocol, 4, **{which: offset})
    assert memory.read_bytes() == b"outside!12345678"


def test_an_output_that_does_not_fit_writes_nothing(client, protocol, memory):
    register(client, memory, b"12345678")
    with pytest.raises(InferenceServerException, match="should be at least 4 bytes"):
        copy(client, protocol, 4, target=4, room=3)
    assert memory.read_bytes() == b"12345678"


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("left", [0, 1], ids=["input", "output"])
def test_a_region_that_has_shrunk_fails_only_its_request(client, protocol, memory, size, left):
    register(client, memory, bytes(2 * size))
    os.truncate(memory, left * size)
    with pytest.raises(InferenceServerException, match="'r' has shrunk"):
        copy(client, protocol, size, target=size)
    assert memory.stat().st_size == left * size
    os.truncate(memory, 2 * size)
    copy(client, protocol, size, target=size)


def test_nothing_is_written_to_a_region_that_was_unregistered_meanwhile(server, memory):
    client = server.client("http")
    register(client, memory, bytes(4))
    place = {"shared_memory_region": "r", "shared_memory_byte_size": 4}
    inputs = [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [-1]}]
    request = {"id": "late", "inputs": inputs, "outputs": [{"name": "IN", "parameters": place}]}
    with raw_http(server) as waiting:
        waiting.send(http_request(request, model="gated"))
        server.wait_at_gate("late")
        client.unregister_system_shared_memory("r")
        server.open_gate("late")
        assert b"unregistered while in use" in waiting.reply().body
    assert memory.read_bytes() == bytes(4)


def test_the_servers_own_segments_cannot_be_named(server, client):
    name = server.segments()[0].name
    for key in name, f"/{name}", f"//{name}":
        with pytest.raises(InferenceServerException, match="the server's own segments"):
            client.register_system_shared_memory("r", key, 8)


def test_a_key_cannot_lead_to_an_ordinary_file(client, memory, tmp_path):
    (file := tmp_path / "private").write_bytes(bytes(8))
    memory.unlink()
    memory.symlink_to(file)
    for key in f"/../..{file}", str(file), memory.name:
        with pytest.raises(InferenceServerException, match="Unable to open"):
            client.register_system_shared_memory("r", key, 8)


def test_it_is_off_by_default_and_the_refusal_names_the_flag(serve, memory):
    server = serve({"mirror": MIRROR})
    for protocol in PROTOCOLS:
        with pytest.raises(InferenceServerException, match="--allow-client-shm=true"):
            register(server.client(protocol), memory, bytes(8))
        with pytest.raises(InferenceServerException, match="--allow-client-shm=true"):
            copy(server.client(protocol), protocol, 4)
