"""One client or model does not hold up the others, or take more than the server allows."""

import resource
import time
from contextlib import contextmanager

import grpc
import numpy as np
import psutil
import requests
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.faults import in_background
from tests.support.models import model, signature
from tests.support.scheduling import Stream, adding, declare, ensemble, send
from tests.support.waiting import wait_until
from tests.support.wire import bytes_in_flight

MIB = 1 << 20
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
GATHERS = """
import asyncio

def call(name, value):
    tensor = pb_utils.Tensor("IN", value)
    return pb_utils.InferenceRequest(model_name=name, inputs=[tensor], requested_output_names=[])

async def succeeds(request):
    if failed := (await request.async_exec()).has_error():
        mark("refused")
    return not failed

class TritonPythonModel:
    async def execute(self, requests):
        count, size = given(requests[0])
        calls = [succeeds(call("step", np.full(size, -1))) for _ in range(count)]
        return [answer(OUT=[sum(await asyncio.gather(*calls))])]
"""


def cpu_seconds(server):
    return sum(psutil.Process(server.pid).cpu_times()[:2])


def test_a_thousand_waiting_calls_cost_the_proxy_little(serve):
    server = serve({"gathers": model(GATHERS), "step": adding(1)})
    result = send(server.client("grpc"), "gathers", IN=[1000, 1])
    server.wait_at_gate("step")
    before = cpu_seconds(server)
    time.sleep(1.5)  # each call is reported as a possible deadlock twice a second
    assert cpu_seconds(server) - before < 0.4
    server.open_gate("step")
    assert result.result(30)["OUT"] == 1000


def test_waiting_calls_count_against_the_bytes_in_flight(serve):
    room = 4 * MIB
    server = serve({"gathers": model(GATHERS), "step": adding(1)}, f"--max-bytes-in-flight={room}")
    result = send(server.client("grpc"), "gathers", IN=[20, MIB // 8])
    server.wait_at_gate("step")
    wait_until(lambda: server.marks("refused"), "a call that finds no room")
    assert bytes_in_flight(server, room) > 3 * MIB
    server.open_gate("step")
    assert 3 <= result.result(30)["OUT"] < 20
    wait_until(lambda: bytes_in_flight(server, room) == 0, "all bytes to be given back")


FLOODS = """
class TritonPythonModel:
    def execute(self, requests):
        sender, count = requests[0].get_response_sender(), int(requests[0].request_id())
        mark("began")
        for index in range(count):
            if sender.is_cancelled():
                return mark("cancelled")
            sender.send(answer(OUT=np.full(1 << 15, index)))
        sender.send(flags=1)
"""


@contextmanager
def unread_stream(server, count):
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address("grpc"), options) as channel:
        request = service_pb2.ModelInferRequest(model_name="floods", id=str(count))
        responses = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            iter([request])
        )
        wait_until(lambda: server.marks("began"), "the stream to begin")
        yield responses


def next_client_is_served(server):
    stream = Stream(server)
    stream.send("floods", {"request_id": "1"})
    return in_background(stream.values, 1).result(10)


def test_a_stream_that_is_not_read_is_buffered_for_the_sake_of_the_next_client(serve):
    server = serve({"floods": model(FLOODS, DECOUPLED)}, "--stream-buffer-bytes=100000")
    with unread_stream(server, 200) as responses:
        assert next_client_is_served(server)
        contents = [each.infer_response.raw_output_contents[0] for each in responses]
    assert [np.frombuffer(each, np.int64)[-1] for each in contents] == list(range(200))


def test_a_stream_that_is_not_read_is_cancelled_when_there_is_no_room_to_buffer_it(serve):
    flags = "--stream-buffer-bytes=100000", f"--max-bytes-in-flight={32 * MIB}"
    server = serve({"floods": model(FLOODS, DECOUPLED)}, *flags)
    with unread_stream(server, 10**9) as responses:
        assert next_client_is_served(server)
        assert "--max-bytes-in-flight" in list(responses)[-1].error_message


GROWS = """
class TritonPythonModel:
    def execute(self, requests):
        mark("grown")
        return [answer(OUT=np.full(given(requests[0])[0], -1))]
"""


def test_the_tensors_between_steps_count_against_the_bytes_in_flight(serve):
    room = 4 * MIB
    models = {"grows": model(GROWS, signature("INT64")), "step": adding(1)}
    models["pipeline"] = ensemble("grows IN large", "step large OUT")
    server = serve(models, f"--max-bytes-in-flight={room}")
    stream = Stream(server)
    for _ in range(20):
        stream.send("pipeline", IN=[MIB // 8])
    assert all("--max-bytes-in-flight" in str(stream.next()) for _ in range(17))
    server.open_gate("step")
    assert len(stream.values(3)) == 3
    wait_until(lambda: bytes_in_flight(server, room) < 10_000, "all bytes to be given back")


def test_max_inflight_requests_limits_each_step_over_all_requests(serve):
    pipeline = ensemble("first IN x", "step x OUT")
    pipeline["config.pbtxt"] = pipeline["config.pbtxt"].replace(
        "ensemble_scheduling {", "ensemble_scheduling { max_inflight_requests: 2"
    )
    step = adding(1, "instance_group { count: 4 }")
    server = serve({"first": adding(-100), "step": step, "pipeline": pipeline})
    client = server.client("grpc")
    results = [send(client, "pipeline", IN=[value]) for value in range(6)]
    wait_until(lambda: len(server.marks("ran-first")) == 6, "the first step of each")
    server.wait_at_gate("step", 2)
    assert server.infer("step", IN=[0])["OUT"] == 1 and len(server.marks("at-step")) == 2
    results[-1].call.cancel()
    server.open_gate("step")
    assert [each.result(30)["OUT"] for each in results[:-1]] == list(range(-99, -94))


def test_an_output_that_the_proxy_cannot_map_fails_its_request_and_spares_the_stub(serve):
    server = serve({"grows": model(GROWS)})
    client, proxy, [stub] = server.client("grpc"), psutil.Process(server.pid), server.stubs()
    assert send(client, "grows", IN=[1]).result()
    usual = proxy.rlimit(resource.RLIMIT_AS)
    proxy.rlimit(resource.RLIMIT_AS, (proxy.memory_info().vms + 16 * MIB, usual[1]))
    error = send(client, "grows", IN=[MIB]).exception(30)
    proxy.rlimit(resource.RLIMIT_AS, usual)
    assert "Cannot allocate memory" in str(error)
    assert send(client, "grows", IN=[100_000]).result()["OUT"].sum() == -100_000
    assert server.stubs() == [stub]


def test_an_input_that_the_proxy_cannot_copy_fails_alone(serve):
    config = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 200000 }"
    config += declare("input", "IN", more="allow_ragged_batch: true") + declare("output", "OUT")
    server = serve({"echo": model(config=config)})

    def post(size):
        tensor = {"name": "IN", "datatype": "INT64", "shape": [1, size], "data": [1] * size}
        return server.post("/v2/models/echo/infer", {"inputs": [tensor]})

    assert post(1).ok
    usual = resource.prlimit(server.pid, resource.RLIMIT_AS)
    for process in server.socket_owners():
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 16 * MIB, usual[1]))
    large, small = (each.result() for each in [in_background(post, 2049), in_background(post, 1)])
    for process in server.socket_owners():
        process.rlimit(resource.RLIMIT_AS, usual)
    assert small.ok and "memory" in large.json()["error"]
    assert post(2049).ok


def test_an_event_stream_that_is_not_read_counts_against_the_bytes_in_flight(serve):
    room = 256 * MIB
    server = serve({"floods": model(FLOODS, DECOUPLED)}, f"--max-bytes-in-flight={room}")
    with server.post("/v2/models/floods/generate_stream", {"id": "1000"}, stream=True):
        wait_until(lambda: bytes_in_flight(server, room) > 8 * MIB, "the events to be counted", 10)
    wait_until(lambda: bytes_in_flight(server, room) == 0, "all bytes to be given back")


def test_max_inflight_requests_does_not_keep_a_sequence_from_its_end(serve):
    pipeline = ensemble("m IN OUT")
    pipeline["config.pbtxt"] = pipeline["config.pbtxt"].replace(
        "ensemble_scheduling {", "ensemble_scheduling { max_inflight_requests: 1"
    )
    sequences = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    server = serve({"m": adding(1, sequences), "e": pipeline}, "--exit-timeout-secs=1")
    client = server.client("grpc")
    assert send(client, "e", {"sequence_id": 1, "sequence_start": True}, IN=[1]).result(5)
    second = send(client, "e", {"sequence_id": 2, "sequence_start": True}, IN=[1])
    wait_until(
        lambda: 'stubd_queue_depth{model="m",version="1"} 1' in metrics(server),
        "it to be in the backlog",
    )
    try:
        assert send(client, "e", {"sequence_id": 1, "sequence_end": True}, IN=[1]).result(5)
        assert second.result(5)
    finally:
        second.call.cancel()


def metrics(server):
    return requests.get(server.url("/metrics", "metrics"), timeout=30).text
