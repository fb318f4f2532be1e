"""Models that call other models."""

import json

import numpy as np
import pytest

from tests.support.inside import DECOUPLED, cases, run, tooled
from tests.support.models import model, signature
from tests.support.waiting import wait_until

DESCRIBE = """
    class TritonPythonModel:
        def initialize(self, args):
            self.version = args["model_version"]

        def execute(self, requests):
            [r] = requests
            facts = [r.request_id(), r.correlation_id(), r.flags(), r.timeout(), r.parameters()]
            text = np.array([json.dumps(facts)], object)
            tensors = answer(OUT=text, VERSION=[int(self.version)]).output_tensors()
            return [pb_utils.InferenceResponse(tensors, parameters={"seen": True})]
"""

CALLER = """
    def double(value):
        return int(got(asking("double", IN=np.int32([value])).exec())[0])

    def loop(request):
        value = 1
        while value < 100:
            value = double(value)
        return value

    def fields(request):
        options = dict(
            request_id="r1", correlation_id=json.loads(given(request)[0]), flags=3, timeout=7,
            parameters={"a": 1, "b": "é", "c": True}, trace=request.trace(),
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU, 0),
        )
        response = asking("describe", options).exec()
        return [*json.loads(got(response)[0]), response.parameters()]

    def versions(request):
        responses = [asking("describe", {"model_version": each}).exec() for each in (1, 2, -1)]
        return [int(got(each, "VERSION")[0]) for each in responses]

    def some_outputs(request):
        response = asking("describe", {"requested_output_names": ["VERSION"]}).exec()
        return [each.name() for each in response.output_tensors()]

    def named_in_bytes(request):
        return got(asking(b"double", IN=np.int32([2])).exec()).tolist()

    def no_rows(request):
        return got(asking("echo", IN=np.zeros((0, 4), np.float32)).exec()).shape

    def strings(request):
        return answer(OUT=got(asking("echo", IN=given(request)).exec()))

    def refused(request):
        return failure(asking("refuse", IN=given(request)).exec())

    def unknown_model(request):
        return failure(asking("absent").exec())

    def unknown_version(request):
        return failure(asking("describe", {"model_version": 9}).exec())

    def wrong_datatype(request):
        return failure(asking("double", IN=np.float32([1])).exec())

    def raising(request):
        return failure(asking("refuse").exec())

    def not_decoupled(request):
        return failure(asking("count", IN=[1]).exec())

    def timed_out(request):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(asking("gated").exec)
            until((SCRATCH / "at-timeout").exists)
            response = asking("gated", {"timeout": 1000}).exec()
            mark("timeout")
        return failure(response)

    def from_threads(request):
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            return list(pool.map(double, range(500)))

    async def gather():
        calls = [asking("double", IN=np.int32([each])).async_exec() for each in range(500)]
        return [int(got(each)[0]) for each in await asyncio.gather(*calls)]

    def from_asyncio(request):
        return asyncio.run(gather())

    def from_many_loops(request):
        async def one(value):
            return int(got(await asking("double", IN=np.int32([value])).async_exec())[0])

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda value: asyncio.run(one(value)), range(500)))

    def from_workers(request):
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(3) as pool:
            return pool.map(double, range(500))

    def large_sum(value):
        return int(got(asking("echo", IN=np.full(100_000, value)).exec()).sum())

    def large_from_workers(request):
        import multiprocess
        with multiprocess.get_context("fork").Pool(2) as pool:
            return pool.map(large_sum, range(20))

    def counted(responses):
        return [int(got(each)[0]) for each in responses if each.output_tensors()]

    def iterate_twice(request):
        responses = asking("count", IN=[3]).exec(decoupled=True)
        return [counted(responses), counted(responses)]

    def iterate_plain(request):
        return counted(asking("double", IN=np.int32([4])).exec(decoupled=True))

    def iterate_async(request):
        async def read():
            responses = await asking("count", IN=[2000]).async_exec(decoupled=True)
            return counted([each async for each in responses])

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda _: asyncio.run(read()), range(3)))

    def cancel_stream(request):
        responses = asking("count", IN=[1 << 40]).exec(decoupled=True)
        responses.cancel()
        return failure(list(responses)[-1])

    def control(request):
        states = [pb_utils.is_model_ready("late")]
        pb_utils.load_model("late")
        states += [pb_utils.is_model_ready("late"), pb_utils.is_model_ready("late", "2")]
        states += got(asking("late", IN=[5]).exec()).tolist()
        pb_utils.unload_model("late")
        until(lambda: not pb_utils.is_model_ready("late"))
        return states

    def load(request):
        try:
            pb_utils.load_model("absent")
        except pb_utils.TritonModelException as error:
            return str(error)
"""

MODELS = {
    "caller": cases(CALLER),
    "echo": model(),
    "double": model(
        """
        class TritonPythonModel:
            def execute(self, requests):
                return [answer(OUT=2 * given(each)) for each in requests]
        """,
        signature("INT32"),
    ),
    "describe": model(DESCRIBE, "version_policy { all {} }") | model(DESCRIBE, version="2"),
    "refuse": model("""
        class TritonPythonModel:
            def execute(self, requests):
                code = getattr(pb_utils.TritonError, given(requests[0])[0].decode())
                return [pb_utils.InferenceResponse(error=pb_utils.TritonError("no", code))]
    """),
    "count": model(
        """
        class TritonPythonModel:
            def execute(self, requests):
                numbers = range(given(requests[0])[0])
                pb_utils.stream(requests[0], ({"OUT": np.array([each])} for each in numbers))
        """,
        DECOUPLED,
    ),
    "gated": model(
        """
        class TritonPythonModel:
            def execute(self, requests):
                hold("timeout")
                return [answer(OUT=[1]) for _ in requests]
        """,
        "dynamic_batching { default_queue_policy { allow_timeout_override: true } }",
    ),
    "background": tooled("""
        def call():
            mark("background", got(asking("double", IN=np.int32([21])).exec())[0])

        class TritonPythonModel:
            def initialize(self, args):
                threading.Thread(target=call).start()
                try:
                    call()
                except pb_utils.TritonModelException as error:
                    mark("initialize", error)
    """),
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(MODELS)


def test_a_model_calls_another_in_a_loop(server, protocol):
    assert run(server, "caller", "loop", protocol) == 128


@pytest.mark.parametrize("correlation_id", [(1 << 64) - 1, "text"])
def test_a_call_carries_its_id_sequence_timeout_and_parameters(server, correlation_id):
    seen = run(server, "caller", "fields", IN=np.array([json.dumps(correlation_id)], object))
    assert seen == ["r1", correlation_id, 3, 7, '{"a":1,"b":"é","c":true}', '{"seen":true}']


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("versions", [1, 2, 2]),
        ("some_outputs", ["VERSION"]),
        ("named_in_bytes", [4]),
        ("no_rows", [0, 4]),
        ("iterate_twice", [[0, 1, 2], [0, 1, 2]]),
        ("iterate_plain", [8]),
        ("iterate_async", [list(range(2000))] * 3),
        ("large_from_workers", [100_000 * each for each in range(20)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_form_of_call_gives_its_result(server, function, expected):
    assert run(server, "caller", function) == expected


@pytest.mark.parametrize("count", [2, 20_000])
def test_strings_pass_between_models(server, count):
    strings = np.array([b"\0\xff%d\0" % each for each in range(count)], object)
    assert np.array_equal(run(server, "caller", "strings", IN=strings)["OUT"], strings)


@pytest.mark.parametrize("source", ["threads", "asyncio", "many_loops", "workers"])
def test_many_calls_at_once_each_get_their_own_answer(server, source):
    assert run(server, "caller", f"from_{source}") == list(range(0, 1000, 2))


@pytest.mark.parametrize(
    "code",
    [
        "UNKNOWN",
        "INTERNAL",
        "NOT_FOUND",
        "INVALID_ARG",
        "UNAVAILABLE",
        "UNSUPPORTED",
        "ALREADY_EXISTS",
        "CANCELLED",
    ],
)
def test_the_callees_error_code_reaches_the_caller(server, code):
    assert run(server, "caller", "refused", IN=np.array([code], object)) == [code, "no"]


@pytest.mark.parametrize(
    ("function", "code", "words"),
    [
        ("unknown_model", "NOT_FOUND", "Model 'absent' is not ready"),
        ("unknown_version", "NOT_FOUND", "describe"),
        ("wrong_datatype", "INVALID_ARG", "INT32"),
        ("raising", "INTERNAL", "AttributeError"),
        ("not_decoupled", "UNSUPPORTED", "decoupled=True"),
        ("timed_out", "UNAVAILABLE", "timeout"),
        ("cancel_stream", "CANCELLED", "cancelled"),
    ],
)
def test_a_failed_call_says_why(server, function, code, words):
    found, message = run(server, "caller", function)
    assert found == code
    assert words in message


def test_a_thread_started_in_initialize_calls_though_its_model_gets_no_request(server):
    assert wait_until(lambda: server.marks("background"), "the call") == ["42"]


def test_initialize_itself_may_not_call(server):
    assert server.marks("initialize") == ["BLS is only supported during the 'execute' function."]


def test_a_model_loads_and_unloads_another(serve):
    flags = "--model-control-mode=explicit", "--load-model=caller"
    server = serve({"caller": MODELS["caller"], "late": model()}, *flags)
    assert run(server, "caller", "control") == [False, True, False, 5]
    assert "absent" in run(server, "caller", "load")


def test_loading_outside_explicit_mode_is_an_exception(server):
    assert "explicit" in run(server, "caller", "load")
