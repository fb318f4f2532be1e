"""A built-in backend that cannot run a failed batch again tells no client of another's data."""

import re

import onnx.parser
import pytest

from tests.support.scheduling import Stream

SECRET = 4111222233
PAIRS = "preferred_batch_size: 2 max_queue_delay_microseconds: 50000000"
ONE_INDEX = 'input { name: "IN" data_type: TYPE_INT64 dims: [1] }'
COUNTS = """batch_input {
    kind: BATCH_ELEMENT_COUNT target_name: "COUNTS" data_type: TYPE_INT32 source_input: "IN" }"""


def lookup(config, more_inputs=""):
    """A model whose error quotes an index that is out of range."""
    graph = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 20]>
        g (int64[N, 1] IN {more_inputs}) => (float[N, 1] OUT) <float[2] table = {{10, 20}}> {{
            OUT = Gather(table, IN) }}""")
    config = f"max_batch_size: 2 {ONE_INDEX} {config}"
    return {"1/model.onnx": graph.SerializeToString(), "config.pbtxt": config}


@pytest.fixture(scope="module")
def server(serve_for_module):
    oldest = f"sequence_batching {{ oldest {{ max_candidate_sequences: 2 {PAIRS} }} }}"
    return serve_for_module(
        {
            "sequences": lookup(oldest),
            "counted": lookup(f"dynamic_batching {{ {PAIRS} }} {COUNTS}", ", int32[N] COUNTS"),
            "slots": lookup("sequence_batching { direct {} }"),
        }
    )


def step(sequence, *, ends=True):
    return {"sequence_id": sequence, "sequence_start": True, "sequence_end": ends}


@pytest.mark.parametrize("name", ["sequences", "counted"])
def test_the_clients_of_a_failed_call_get_an_id_that_finds_the_text(server, name):
    stream = Stream(server)
    for value in 1, SECRET:
        stream.send(name, step(value) if name == "sequences" else None, IN=[[value]])
    for error in str(stream.next()), str(stream.next()):
        assert str(SECRET) not in error
        [error_id] = re.findall(r"under error (\w+)", error)
        server.wait_for_log(error_id)
        assert str(SECRET) in server.log.partition(error_id)[2]


def test_a_step_that_ran_beside_an_idle_slot_gets_the_text(server):
    stream = Stream(server)
    stream.send("slots", step(1, ends=False), IN=[[1]])
    assert stream.values(1) == [[[20]]]
    stream.send("slots", step(2), IN=[[SECRET]])
    assert str(SECRET) in str(stream.next())
