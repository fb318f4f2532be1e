"""A forked worker's call to its own model is a deadlock only if `execute` waits for the worker."""

import pytest

from tests.support.inside import cases, run
from tests.support.waiting import wait_until

WORKER = """
    import multiprocessing, subprocess

    forking = multiprocessing.get_context("fork")
    outcomes = forking.SimpleQueue()
    SECONDS = 1.7  # long enough for a deadlock to be reported

    def call(name):
        response = asking(name, CASE=np.array(["arrive"], object)).exec()
        outcomes.put(response.error().message() if response.has_error() else "arrived")

    def start_worker(name):
        worker = forking.Process(target=call, args=[name])
        worker.start()
        return worker

    def take_outcome():
        return None if outcomes.empty() else outcomes.get()
"""
SYNC = """
    def arrive(request): pass

    def outcome(request): return take_outcome()

    def sleeps(request):
        start_worker("sync")
        time.sleep(SECONDS)

    def computes(request):
        start_worker("sync")
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            pass

    def runs_a_program(request):
        start_worker("sync")
        subprocess.run(["sleep", str(SECONDS)], capture_output=True)

    def joins(request):
        start_worker("sync").join()

    def asks_an_executor(request):
        with concurrent.futures.ProcessPoolExecutor(1, forking) as pool:
            pool.submit(call, "sync").result()

    def polls(request):
        import stubd_stub.worker_waits as waits
        usual, waits.PATIENCE_SECONDS = waits.PATIENCE_SECONDS, 0.5
        worker = start_worker("sync")
        waits.PATIENCE_SECONDS = usual
        until(lambda: worker.exitcode is not None)
"""
ASYNC = """
    async def arrive(request): pass

    async def outcome(request): return take_outcome()

    async def sleeps(request):
        start_worker("async")
        await asyncio.sleep(SECONDS)

    async def asks_an_executor(request):
        with concurrent.futures.ProcessPoolExecutor(1, forking) as pool:
            await asyncio.get_running_loop().run_in_executor(pool, call, "async")
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {"sync": cases(WORKER + SYNC), "async": cases(WORKER + ASYNC, kind="async")}
    )


def outcome_of(server, name, function):
    run(server, name, function)
    return wait_until(lambda: run(server, name, "outcome"), "the worker's call")


@pytest.mark.parametrize(
    ("name", "function"),
    [("sync", "sleeps"), ("sync", "computes"), ("sync", "runs_a_program"), ("async", "sleeps")],
)
def test_a_worker_that_execute_does_not_wait_for_may_call_its_own_model(server, name, function):
    assert outcome_of(server, name, function) == "arrived"


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("sync", "joins"),
        ("sync", "asks_an_executor"),
        ("sync", "polls"),
        ("async", "asks_an_executor"),
    ],
)
def test_the_call_of_a_worker_that_execute_waits_for_fails(server, name, function):
    assert outcome_of(server, name, function).startswith("deadlock: ")
