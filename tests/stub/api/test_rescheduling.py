"""A request that comes back to `execute` until the model releases it."""

import numpy as np
import pytest

from tests.support.inside import DECOUPLED, cases, streaming

ITERATIVE = "sequence_batching { iterative_sequence: true }\n"

CODE = """
    state = {}

    def advance(request):
        \"\"\"Counts the rounds, and asks for another until there have been three.\"\"\"
        if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            state.update(round=0, kept=[])
        state["round"] += 1
        if state["round"] < 3:
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        return state["round"]

    def fresh_sender(request):
        round = advance(request)
        request.get_response_sender().send(answer(OUT=[round]), FINAL * (round == 3))

    def kept_sender(request):
        round = advance(request)
        if round == 1:
            state["sender"] = request.get_response_sender()
        state["sender"].send(answer(OUT=[round]))
        if round == 3:
            state["sender"].send(flags=FINAL)

    def answers_last(request):
        return [answer(OUT=[3]) if advance(request) == 3 else None]

    def changes_and_keeps_input(request):
        round, array = advance(request), given(request)
        array += 1
        state["kept"].append(array)
        if round == 3:
            return [answer(OUT=[each[0] for each in state.pop("kept")])]

    def answers_too(request):
        advance(request)
        return [answer(OUT=[1])]

    def always(request):
        request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    configs = {"streams": ITERATIVE + DECOUPLED, "plain": ITERATIVE, "unprepared": None}
    return serve_for_module({name: cases(CODE, each, "bare") for name, each in configs.items()})


@pytest.fixture
def stream(server):
    with streaming(server) as stream:
        yield stream


@pytest.mark.parametrize("function", ["fresh_sender", "kept_sender"])
def test_a_decoupled_model_answers_in_each_round(stream, function):
    stream.send("streams", function)
    assert stream.values() == [[1], [2], [3]]


def test_a_plain_model_answers_in_the_last_round(stream):
    stream.send("plain", "answers_last")
    assert stream.values() == [[3]]


@pytest.mark.parametrize("size", [4, 100_000])
def test_each_round_gets_the_input_as_it_was_sent(stream, size):
    stream.send("plain", "changes_and_keeps_input", IN=np.zeros(size, np.int32))
    assert stream.values() == [[1, 1, 1]]


def test_a_rescheduled_request_may_not_have_a_response(stream):
    stream.send("plain", "answers_too")
    assert "Expected a None object" in stream.next().message()


def test_rescheduling_needs_an_iterative_sequence_batcher(stream):
    stream.send("unprepared", "always")
    assert "iterative_sequence" in stream.next().message()
