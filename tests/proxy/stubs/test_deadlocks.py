"""A call that can never be served fails and says so; one that is only slow does not."""

import numpy as np
import pytest

from tests.support.inside import cases, run
from tests.support.models import parameter
from tests.support.waiting import wait_until

# IN names the models still to be called, in order. The last of them takes SECONDS to answer.
HOPS = """
    def onward(request):
        path = given(request)
        arrays = {name: given(request, name) for name in ("CASE", "SECONDS")}
        return path[0], arrays | {"IN": path[1:]}

    def outcome(response):
        return failure(response) if response.has_error() else json.loads(got(response, "JSON")[0])

    def arrive(request):
        threading.Event().wait(given(request, "SECONDS")[0])
        return "arrived"

    def call(name, arrays):
        return outcome(asking(name, **arrays).exec())
"""

SYNC = """
    def sync(request):
        return call(*onward(request)) if given(request).size else arrive(request)

    def thread(request):
        return in_thread(call, *onward(request)) if given(request).size else arrive(request)

    def pool(request):
        import multiprocessing
        if not given(request).size:
            return arrive(request)
        with multiprocessing.get_context("fork").Pool(1) as workers:
            return workers.apply(call, onward(request))

    def own_loop(request):
        if not given(request).size:
            return arrive(request)
        name, arrays = onward(request)
        return outcome(asyncio.run(asking(name, **arrays).async_exec()))

    results = []

    def beside_a_slow_call(request):
        arrays = {"CASE": np.array(["sync"], object), "IN": np.array([], object)}
        target = lambda: results.append(call("a", arrays | {"SECONDS": [0.0]}))
        threading.Thread(target=target).start()
        time.sleep(0.1)  # so that the other thread is the one that reads the ring
        call("b", arrays | {"SECONDS": [1.3]})

    def after_returning(request):
        arrays = {"CASE": np.array(["sync"], object), "IN": np.array([], object), "SECONDS": [1.3]}
        threading.Timer(0.1, lambda: results.append(call("a", arrays))).start()

    def take_results(request):
        return results and [results.pop()]
"""

ASYNC = """
    async def awaiting(request):
        if not given(request).size:
            return await asyncio.sleep(given(request, "SECONDS")[0], "arrived")
        name, arrays = onward(request)
        return outcome(await asking(name, **arrays).async_exec())

    async def to_thread(request):
        if not given(request).size:
            return "arrived"
        return await asyncio.to_thread(call, *onward(request))
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            "a": cases(HOPS + SYNC),
            "b": cases(HOPS + SYNC),
            "pair": cases(HOPS + SYNC, "instance_group { count: 2 }"),
            "x": cases(HOPS + ASYNC, kind="async"),
            "y": cases(HOPS + ASYNC, kind="async"),
            "two": cases(HOPS + ASYNC, parameter("MAX_CONCURRENT_EXECUTES", 2), "async"),
        }
    )


def travel(server, form, path, seconds=0.0):
    first, *rest = path.split()
    return run(server, first, form, IN=np.array(rest, object), SECONDS=[seconds])


@pytest.mark.parametrize(
    ("form", "path"),
    [
        *((form, path) for form in ("sync", "thread", "pool") for path in ("a a", "a b a")),
        ("own_loop", "a a"),
        ("sync", "pair pair pair"),
        ("awaiting", "x x"),
        ("awaiting", "x y x"),
        ("awaiting", "two two two"),
        ("to_thread", "two two two"),
    ],
)
def test_a_call_that_can_never_be_served_fails(server, form, path):
    code, message = travel(server, form, path)
    assert code == "UNAVAILABLE"
    assert message.startswith("deadlock: ")
    assert travel(server, form, path.split()[0]) == "arrived"


@pytest.mark.parametrize(
    ("form", "path"),
    [("sync", "pair a pair"), ("thread", "pair pair"), ("pool", "a b"), ("awaiting", "two x two")],
)
def test_a_slow_call_is_no_deadlock(server, form, path):
    assert travel(server, form, path, seconds=1.2) == "arrived"


@pytest.mark.parametrize("function", ["beside_a_slow_call", "after_returning"])
def test_a_thread_that_execute_does_not_wait_for_may_call_its_own_model(server, function):
    run(server, "a", function)
    assert wait_until(lambda: run(server, "a", "take_results"), "the call") == ["arrived"]
