"""The repository that `make serve` serves."""

import json
from pathlib import Path

import numpy as np
import pytest

VECTOR = np.float32([1, 2, -3, 0.5])


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(Path(__file__).parents[2] / "models")


def test_echo_gives_back_what_comes(server, protocol):
    assert server.infer("echo", protocol, ANY=VECTOR)["ANY"].tolist() == VECTOR.tolist()


def test_add_sub_adds_and_subtracts(server, protocol):
    outputs = server.infer("add_sub", protocol, INPUT0=[3 * VECTOR], INPUT1=[VECTOR])
    np.testing.assert_array_equal(outputs["OUTPUT0"], [4 * VECTOR])
    np.testing.assert_array_equal(outputs["OUTPUT1"], [2 * VECTOR])


@pytest.mark.parametrize("times", [0, 1, 8, 1001])
def test_multiply_multiplies(server, times):
    outputs = server.infer("multiply", VECTOR=VECTOR, TIMES=np.uint32([times]))
    np.testing.assert_array_equal(outputs["PRODUCT"], VECTOR * times)


@pytest.mark.parametrize(("start", "numbers"), [(3, [3, 2, 1]), (0, [])])
def test_countdown_streams_its_numbers(server, start, numbers):
    events = server.post("/v2/models/countdown/generate_stream", {"START": start}).text
    found = [json.loads(each.removeprefix("data: ")) for each in events.split("\n\n") if each]
    assert [each["NUMBER"] for each in found] == numbers


def test_bag_of_words_counts_each_rows_words(server, protocol):
    texts = np.array([["Été été, ÉTÉ!"], ["été"], [""], [b"bad \xff bytes"]], object)
    counts = server.infer("bag_of_words", protocol, TEXT=texts)["COUNTS"]
    assert counts.shape == (4, 32)
    assert counts.sum(axis=1).tolist() == [3, 1, 0, 2]
    np.testing.assert_array_equal(counts[0], 3 * counts[1])


def test_sum_of_three_sums(server, protocol):
    outputs = server.infer("sum_of_three", protocol, A=[VECTOR], B=[2 * VECTOR], C=[4 * VECTOR])
    np.testing.assert_array_equal(outputs["SUM"], [7 * VECTOR])


def test_running_total_keeps_sequences_apart(server, protocol):
    def add(sequence, value, **flags):
        options = {"sequence_id": sequence, **flags}
        return server.infer("running_total", protocol, options, VALUE=[[value]])["TOTAL"].item()

    assert add(1, 5, sequence_start=True) == 5
    assert add("other", 100, sequence_start=True) == 100
    assert add(1, 2, sequence_end=True) == 7
    assert add("other", 1, sequence_end=True) == 101
    assert add(1, 3, sequence_start=True, sequence_end=True) == 3
