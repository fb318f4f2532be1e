"""Response senders, over gRPC streams and server-sent events."""

import json

import pytest

from tests.support.inside import DECOUPLED, case, cases, streaming
from tests.support.waiting import wait_until

CODE = """
    waiting = []

    def three(request):
        sender = request.get_response_sender()
        for value in range(3):
            sender.send(answer(OUT=[value]))
        sender.send(flags=FINAL)

    def one(request):
        request.get_response_sender().send(answer(OUT=[7]), FINAL)

    def none(request):
        request.get_response_sender().send(flags=FINAL)

    def later(request):
        threading.Thread(target=lambda: (hold("later"), three(request))).start()

    def many_threads(request):
        sender = request.get_response_sender()
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda value: sender.send(answer(OUT=np.full(999, value))), range(500)))
        sender.send(flags=FINAL)

    def wait_for_next(request):
        waiting.append(request.get_response_sender())

    def answer_both(request):
        one(request)
        waiting.pop().send(answer(OUT=[8]), FINAL)

    def error_between(request):
        error = pb_utils.TritonError("not now", pb_utils.TritonError.UNAVAILABLE)
        request.get_response_sender().send(pb_utils.InferenceResponse(error=error))
        one(request)

    def drop(request):
        request.get_response_sender()

    def drop_in_cycle(request):
        cycle = [request.get_response_sender()]
        cycle.append(cycle)

    def ignore(request):
        pass

    def raises(request):
        waiting.append(request.get_response_sender())
        raise ValueError("broken")

    def returns(request):
        return [answer(OUT=[1])]

    def refusals(request):
        sender = request.get_response_sender()
        attempts = [(None, 0), (answer(OUT=[1]), 2), (answer(OUT=[1]), FINAL), (None, FINAL)]
        for attempt in attempts:
            try:
                sender.send(*attempt)
            except pb_utils.TritonModelException as error:
                mark("refusals", error)
        mark("refusals", "end")

    def generator(request):
        def items():
            yield {"OUT": np.array([0])}
            yield pb_utils.Tensor("OUT", np.array([1]))
            yield [pb_utils.Tensor("OUT", np.array([2]))]
            yield answer(OUT=[3])
        pb_utils.stream(request, items())

    def failing_generator(request):
        pb_utils.stream(request, ({"OUT": np.array([6 // each])} for each in (1, 0)))

    def async_generator(request):
        async def items():
            for value in range(4):
                await asyncio.sleep(0)
                yield {"OUT": np.array([value])}
        return pb_utils.stream(request, items())
"""

PLAIN = """
    def from_thread(request):
        send = lambda: request.get_response_sender().send(answer(OUT=[7]))
        threading.Thread(target=lambda: (hold("plain"), send())).start()
        return [None]

    def twice(request):
        sender = request.get_response_sender()
        sender.send(answer(OUT=[7]))
        try:
            sender.send(answer(OUT=[8]))
        except pb_utils.TritonModelException as error:
            mark("twice", error)
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {"m": cases(CODE, DECOUPLED, "bare"), "plain": cases(PLAIN, None, "bare")}
    )


@pytest.fixture
def stream(server):
    with streaming(server) as stream:
        yield stream


def events(server, function):
    response = server.post("/v2/models/m/generate_stream", {"CASE": function})
    assert response.headers["Content-Type"].startswith("text/event-stream")
    return [json.loads(each.removeprefix("data: ")) for each in response.text.split("\n\n")[:-1]]


STREAMS = [("three", 3), ("none", 0), ("generator", 4), ("async_generator", 4)]


@pytest.mark.parametrize(("function", "count"), STREAMS)
def test_responses_arrive_in_order_over_grpc(stream, function, count):
    stream.send("m", function)
    assert stream.values() == [[value] for value in range(count)]


@pytest.mark.parametrize(("function", "count"), STREAMS)
def test_responses_arrive_in_order_as_events(server, function, count):
    assert [event["OUT"] for event in events(server, function)] == list(range(count))


def test_generate_serves_a_decoupled_model_that_answers_once(server):
    assert server.post("/v2/models/m/generate", {"CASE": "one"}).json()["OUT"] == 7
    assert "exactly 1" in server.post("/v2/models/m/generate", {"CASE": "three"}).json()["error"]


def test_a_bare_final_flag_is_sent_only_to_a_client_that_asks(stream):
    stream.send("m", "none", {"enable_empty_final_response": False, "request_id": "silent"})
    stream.send("m", "none", {"request_id": "asked"})
    assert stream.next().get_response().id == "asked"


def test_a_thread_answers_after_execute_has_returned(server, stream):
    stream.send("m", "later")
    stream.send("m", "one")
    assert stream.values() == [[7]]
    server.open_gate("later")
    assert stream.values() == [[0], [1], [2]]


def test_threads_share_one_sender(stream):
    stream.send("m", "many_threads")
    assert sorted(stream.values()) == [[value] * 999 for value in range(500)]


def test_requests_are_answered_in_any_order(stream):
    stream.send("m", "wait_for_next", {"request_id": "first"})
    stream.send("m", "answer_both", {"request_id": "second"})
    assert [stream.next().get_response().id for _ in range(2)] == ["second", "first"]


def test_an_error_without_the_final_flag_ends_nothing(server, stream):
    stream.send("m", "error_between")
    assert stream.next().message() == "not now"
    assert stream.values() == [[7]]
    first, second = events(server, "error_between")
    assert (first, second["OUT"]) == ({"error": "not now"}, 7)


def test_with_triton_grpc_error_an_error_ends_the_stream_with_its_code(server):
    with streaming(server, {"triton_grpc_error": "true"}) as stream:
        stream.send("m", "error_between")
        error = stream.next()
    assert (error.status(), error.message()) == ("StatusCode.UNAVAILABLE", "not now")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("drop", "dropped its response sender"),
        ("drop_in_cycle", "dropped its response sender"),
        ("ignore", "never called request.get_response_sender()"),
        ("raises", "ValueError: broken"),
        ("returns", "must return None"),
        ("failing_generator", "ZeroDivisionError"),
    ],
)
def test_a_request_that_the_model_abandons_ends_with_an_error(server, function, words):
    assert words in events(server, function)[-1]["error"]


def test_a_sender_refuses_wrong_flags_and_anything_after_the_final_one(server, stream):
    stream.send("m", "refusals")
    stream.send("m", "none")
    assert [stream.values(), stream.values()] == [[[1]], []]
    expected = ["must be provided", "Unsupported flag", "has been closed", "end"]
    assert all(map(str.__contains__, server.marks("refusals"), expected))
    assert len(server.marks("refusals")) == len(expected)


def test_a_plain_model_answers_through_a_sender_that_it_takes_later(server, stream):
    stream.send("plain", "from_thread")
    server.wait_at_gate("plain")
    server.open_gate("plain")
    assert stream.values() == [[7]]


def test_a_plain_model_cannot_answer_twice(server, protocol):
    assert server.infer("plain", protocol, **case("twice"))["OUT"] == 7
    assert "more than one response" in wait_until(lambda: server.marks("twice"), "the refusal")[0]
