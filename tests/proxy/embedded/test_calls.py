import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stubd
from tests.support.embedded import MIRROR, WAITER
from tests.support.models import model, signature
from tests.support.waiting import wait_until

TELLER = """
    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            how = given(request).item()
            if how == b"raise":
                raise ValueError("as asked")
            if how == b"die":
                os._exit(3)
            told = json.loads(request.parameters()) | {"id": request.request_id()}
            outputs = [pb_utils.Tensor(name, np.ones(1)) for name in "AB"]
            return [pb_utils.InferenceResponse(outputs, parameters=told)]
"""
TOTAL = """
    class TritonPythonModel:
        totals = {}

        def execute(self, requests):
            [request] = requests
            key = request.correlation_id()
            self.totals[key] = given(request) + (0 if request.flags() & 1 else self.totals[key])
            return [answer(OUT=self.totals[key])]
"""


@pytest.fixture(scope="module")
def server(embed_for_module):
    return embed_for_module(
        {
            "mirror": MIRROR,
            "waiter": WAITER,
            "teller": model(TELLER, "version_policy { all {} }") | model(TELLER, version="2"),
            "total": model(
                TOTAL,
                signature("INT32") + "sequence_batching { oldest { max_candidate_sequences: 4 } }",
            ),
        }
    )


def test_the_latest_version_answers_unless_another_is_named(server):
    assert server.infer("teller", {"IN": ""}).version == 2
    assert server.infer("teller", {"IN": ""}, version=1).version == 1


def test_only_the_requested_outputs_come(server):
    assert list(server.infer("teller", {"IN": ""}, outputs=["B"])) == ["B"]


def test_parameters_and_the_id_reach_the_model_and_its_own_come_back(server):
    result = server.infer("teller", {"IN": ""}, parameters={"n": 3, "s": "é"}, request_id="r1")
    assert result.parameters == {"n": 3, "s": "é", "id": "r1"}


def test_a_result_can_be_pickled_whole(server):
    result = pickle.loads(pickle.dumps(server.infer("teller", {"IN": ""}, request_id="r1")))
    assert (list(result), result.version, result.parameters) == (["A", "B"], 2, {"id": "r1"})


def test_sequences_keep_their_own_state(server):
    def add(sequence, value, **flags):
        return server.infer("total", {"IN": value}, sequence_id=sequence, **flags)["OUT"].item()

    assert [add(1, 1, sequence_start=True), add(2, 10, sequence_start=True)] == [1, 10]
    assert [add(1, 2, sequence_end=True), add(2, 20, sequence_end=True)] == [3, 30]
    with pytest.raises(stubd.ServingError, match="START"):
        add(1, 1)


def test_an_unknown_model_is_not_found(server):
    with pytest.raises(stubd.ServingError, match="Did you mean 'mirror'") as caught:
        server.infer("miror", {})
    assert caught.value.code is stubd.Code.NOT_FOUND


@pytest.mark.parametrize(("how", "words"), [("raise", "as asked"), ("die", "exited with code 3")])
def test_a_failing_model_costs_one_call(server, how, words):
    with pytest.raises(stubd.ServingError, match=words):
        server.infer("teller", {"IN": how})
    assert "A" in server.infer("teller", {"IN": ""})


@pytest.mark.parametrize(
    ("inputs", "options", "error"),
    [
        ([1], {}, TypeError),
        ({1: 1}, {}, TypeError),
        ({"\ud800": 1}, {}, UnicodeError),
        ({}, {"verison": 1}, TypeError),
        ({}, {"outputs": "X"}, TypeError),
        ({}, {"outputs": [object()]}, TypeError),
        ({}, {"request_id": 5}, TypeError),
        ({}, {"timeout": -1}, ValueError),
        ({}, {"timeout": float("nan")}, ValueError),
        ({}, {"parameters": {1: 1}}, TypeError),
        ({}, {"parameters": {"a": "\ud800"}}, UnicodeError),
        ({}, {"parameters": {"a": [1]}}, stubd.ServingError),
        ({}, {"sequence_id": -1}, stubd.ServingError),
        ({}, {"version": "latest"}, stubd.ServingError),
    ],
)
def test_a_malformed_call_is_refused_and_harms_nothing(server, inputs, options, error):
    with pytest.raises(error):
        server.infer("mirror", inputs, **options)
    assert server.infer("mirror", {"X": 1}, timeout=60)["X"] == 1


def test_a_timeout_ends_the_call_and_cancels_the_request(server):
    def times_out_in_execute():
        with pytest.raises(stubd.ServingError, match=r"timeout of 0\.2 s") as caught:
            server.infer("waiter", {"IN": "timed"}, timeout=0.2)
        assert caught.value.code is stubd.Code.DEADLINE_EXCEEDED
        return server.scratch.marks("at-timed")

    wait_until(times_out_in_execute, "a call that reaches the model before its timeout")
    server.scratch.wait_for("cancelled-timed")


def test_calls_from_many_threads_get_their_own_answers(server):
    def call(number):
        array = np.full(1 + number * 50, number)
        return np.array_equal(server.infer("mirror", {"X": array})["X"], array)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(300)))


def test_async_calls_overlap_and_leave_the_loop_free(server):
    async def main():
        held = asyncio.ensure_future(server.infer_async("waiter", {"IN": "overlap"}))
        results = await asyncio.gather(*(server.infer_async("mirror", {"X": n}) for n in range(99)))
        assert [each["X"] for each in results] == list(range(99))
        assert not held.done()
        server.scratch.open_gate("overlap")
        assert "OUT" in await held

    asyncio.run(main())


def test_cancelling_a_task_cancels_its_request(server):
    async def main():
        task = asyncio.ensure_future(server.infer_async("waiter", {"IN": "task"}))
        await asyncio.to_thread(server.scratch.wait_for, "at-task")
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    server.scratch.wait_for("cancelled-task")


def test_metadata_config_and_statistics_describe_a_model(server):
    assert server.metadata("total")["inputs"] == [
        {"name": "IN", "datatype": "INT32", "shape": [-1]}
    ]
    assert server.metadata("teller")["versions"] == ["1", "2"]
    assert server.config("total")["input"][0]["data_type"] == "TYPE_INT32"
    before = server.statistics("mirror")[0]["inference_count"]
    server.infer("mirror", {"X": 1})
    assert server.statistics("mirror")[0]["inference_count"] == before + 1
