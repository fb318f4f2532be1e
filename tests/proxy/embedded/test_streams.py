import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import stubd
from tests.support.embedded import MIRROR
from tests.support.models import model

COUNTER = """
    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            sender, name = request.get_response_sender(), request.request_id()
            asked = json.loads(request.parameters())
            for number in range(asked["count"]):
                if request.is_cancelled():
                    break
                if number == asked.get("fail_at"):
                    sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("midway")))
                else:
                    sender.send(answer(OUT=np.full(asked.get("size", 1), number, np.int32)))
                if name:
                    mark(f"sent-{name}")
            while asked.get("stay") and not request.is_cancelled():
                time.sleep(0.005)
            if request.is_cancelled():
                mark(f"cancelled-{name}")
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
MODELS = {
    "counter": model(COUNTER, "model_transaction_policy { decoupled: true }"),
    "mirror": MIRROR,
}
MIB = 1 << 20


@pytest.fixture(scope="module")
def server(embed_for_module):
    return embed_for_module(MODELS, stream_buffer_bytes=MIB)


def count(server, name="", **parameters):
    return server.stream("counter", {}, parameters=parameters, request_id=name)


def numbers(results):
    return [each["OUT"][0] for each in results]


async def read_async(stream):
    return [each async for each in stream]


@pytest.fixture(params=["for", "async for"])
def read(request):
    return list if request.param == "for" else lambda stream: asyncio.run(read_async(stream))


@pytest.mark.parametrize("length", [0, 500])
def test_a_stream_gives_every_response_in_order_and_stays_ended(server, read, length):
    stream = count(server, count=length)
    assert numbers(read(stream)) == list(range(length))
    assert read(stream) == []


def test_a_stream_far_larger_than_the_buffer_arrives_whole(server, read):
    assert numbers(read(count(server, count=40, size=MIB // 4))) == list(range(40))


def test_an_ordinary_model_streams_its_one_response(server, read):
    assert [each["X"] for each in read(server.stream("mirror", {"X": 5}))] == [5]


def test_a_refused_request_raises_at_the_first_read(server, read):
    with pytest.raises(stubd.ServingError, match="unknown model"):
        read(server.stream("nothing", {}))


def test_infer_on_a_decoupled_model_points_to_stream(server):
    with pytest.raises(stubd.ServingError, match=r"Use stream\(\)"):
        server.infer("counter", {})


def test_reading_may_go_on_after_an_error_in_the_middle(server):
    stream = count(server, count=3, fail_at=1)
    assert numbers([next(stream)]) == [0]
    with pytest.raises(stubd.ServingError, match="midway"):
        next(stream)
    assert numbers(stream) == [2]


def test_leaving_the_loop_cancels_the_request(server):
    for _ in count(server, "dropped", count=1, stay=True):
        break
    server.scratch.wait_for("cancelled-dropped")


def test_closing_a_stream_cancels_it_and_ends_a_reader_that_waits(server, read):
    with ThreadPoolExecutor() as pool:
        with count(server, "closed", count=1, stay=True) as stream:
            next(stream)
            reading = pool.submit(read, stream)
        assert reading.result(30) == []
    server.scratch.wait_for("cancelled-closed")


def test_a_timeout_covers_the_whole_stream(server, read):
    with pytest.raises(stubd.ServingError, match="timeout"):
        read(server.stream("counter", {}, parameters={"count": 1, "stay": True}, timeout=0.2))


def test_a_stream_that_nobody_reads_holds_its_sender_back_and_is_given_up(embed):
    server = embed(MODELS, stream_buffer_bytes=MIB, stream_stall_seconds=0.5)
    stream = count(server, "unread", count=500, size=MIB // 4)
    server.scratch.wait_for("cancelled-unread")
    assert len(server.scratch.marks("sent-unread")) < 50
    with pytest.raises(stubd.ServingError, match="was not read"):
        list(stream)


def test_closing_the_server_ends_an_open_stream_with_an_error(embed):
    server = embed(MODELS, exit_timeout_secs=600)
    stream = count(server, count=1, stay=True)
    next(stream)
    server.close()
    with pytest.raises(stubd.ServingError, match="the server is closed"):
        next(stream)
