"""A client that cancels or goes away cancels its request, and the calls under it."""

import http.client
import json
import uuid
from contextlib import closing, contextmanager

import numpy as np
import pytest

from tests.support.inside import DECOUPLED, case, cases, streaming
from tests.support.server import tensors
from tests.support.waiting import wait_until

# IN is a name under which the models leave their marks.
CODE = """
    import queue

    def name_of(request):
        return given(request)[0].decode()

    def watch(request):
        mark(name_of(request) + "-started")
        until(request.is_cancelled)
        mark(name_of(request) + "-cancelled")

    def note(request):
        mark(name_of(request) + "-noted")

    def call(request, function="watch", **options):
        return asking("callee", options, CASE=np.array([function], object), IN=given(request))

    def direct(request):
        call(request).exec()

    def threaded(request):
        in_thread(call(request).exec)

    def own_loop(request):
        asyncio.run(call(request).async_exec())

    def forked(request):
        import multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=direct, args=(request,))
        worker.start()
        worker.join()

    def cleans_up(request):
        mark(name_of(request) + "-first", failure(call(request).exec())[0])
        mark(name_of(request) + "-second", call(request, "note").exec().has_error())

    def calls_late(request):
        hold(name_of(request))
        mark(name_of(request) + "-late", failure(call(request).exec())[0])
"""

STREAMING = """
    jobs = queue.Queue()

    def relay(request):
        direct(request)
        request.get_response_sender().send(flags=FINAL)

    def work():
        while True:
            relay(jobs.get())

    threading.Thread(target=work, daemon=True).start()

    def new_thread(request):
        threading.Thread(target=relay, args=(request,)).start()

    def standing_thread(request):
        jobs.put(request)

    def traced(request):
        threading.Thread(target=call(request, trace=request.trace()).exec).start()
        kept.append(request)

    kept = []

    async def relay_async(request):
        await call(request).async_exec()
        request.get_response_sender().send(flags=FINAL)

    async def task(request):
        async def after_execute():
            await asyncio.sleep(0.01)
            await relay_async(request)
        kept.append(asyncio.create_task(after_execute()))

    def stay_open(request):
        kept.append(request)
        request.get_response_sender().send(answer(OUT=[1]))

    def generator(request):
        def items():
            try:
                mark(name_of(request) + "-started")
                while True:
                    time.sleep(0.005)
                    yield {"OUT": np.array([1])}
            finally:
                mark(name_of(request) + "-cancelled")
        pb_utils.stream(request, items())
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    streams = cases(CODE + STREAMING, DECOUPLED, "bare")
    return serve_for_module({"caller": cases(CODE), "callee": cases(CODE), "streams": streams})


@pytest.fixture
def name():
    return uuid.uuid4().hex


@contextmanager
def pending(server, protocol, model, function, name):
    """A request that is abandoned when the block ends."""
    inputs = np.array([name], object)
    if protocol == "http":
        with closing(http.client.HTTPConnection(server.address("http"))) as connection:
            path = f"/v2/models/{model}/" + (
                "generate_stream" if model == "streams" else "generate"
            )
            connection.request("POST", path, json.dumps({"CASE": function, "IN": name}))
            yield
    elif model == "streams":
        with streaming(server) as stream:
            stream.send(model, function, IN=inputs)
            yield
    else:
        arguments = model, tensors("grpc", **case(function, IN=inputs)), lambda result, error: None
        call = server.client("grpc").async_infer(*arguments)
        yield
        call.cancel()


def marked(server, name):
    return wait_until(lambda: server.marks(name), name)


def check_cancels(server, protocol, model, function, name):
    with pending(server, protocol, model, function, name):
        marked(server, f"{name}-started")
        assert not server.marks(f"{name}-cancelled")
    marked(server, f"{name}-cancelled")


def test_is_cancelled_turns_true_when_the_client_goes(server, protocol, name):
    check_cancels(server, protocol, "caller", "watch", name)


def test_a_generator_is_closed_when_the_client_goes(server, protocol, name):
    check_cancels(server, protocol, "streams", "generator", name)


@pytest.mark.parametrize("function", ["direct", "threaded", "own_loop", "forked"])
def test_a_call_from_execute_is_cancelled_with_its_request(server, protocol, function, name):
    check_cancels(server, protocol, "caller", function, name)


@pytest.mark.parametrize("function", ["new_thread", "standing_thread", "traced", "task"])
def test_a_later_call_is_cancelled_with_its_own_stream_while_another_stays_open(
    server, protocol, function, name
):
    with streaming(server) as other:
        other.send("streams", "stay_open")
        other.next()
        check_cancels(server, protocol, "streams", function, name)


def test_a_call_made_in_ignorance_of_a_cancellation_is_cancelled(server, protocol, name):
    def failures():
        return server.statistics("caller")["inference_stats"]["fail"]["count"]

    before = failures()
    with pending(server, protocol, "caller", "calls_late", name):
        server.wait_at_gate(name)
    wait_until(lambda: failures() > before, "the server to notice")
    server.open_gate(name)
    assert marked(server, f"{name}-late") == ["CANCELLED"]


def test_a_model_that_knows_of_a_cancellation_may_still_call_to_clean_up(server, name):
    check_cancels(server, "grpc", "caller", "cleans_up", name)
    assert marked(server, f"{name}-second") == ["False"]
    assert server.marks(f"{name}-first") == ["CANCELLED"]
    assert server.marks(f"{name}-noted")
