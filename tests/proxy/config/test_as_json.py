import json

import pytest

from stubd.base.errors import ServingError
from stubd.config.as_json import config_from_json, to_dict

RICH = """
max_batch_size: 4
input { name: "x" data_type: TYPE_STRING dims: [-1] reshape { shape: [1, -1] } }
parameters { key: "k" value { string_value: "v" } }
dynamic_batching { priority_queue_policy { key: 1 value { max_queue_size: 2 } } }
"""


def test_a_tensor_shows_its_defaults_with_dims_as_numbers(load):
    assert to_dict(load(RICH).input[0]) == {
        "name": "x",
        "data_type": "TYPE_STRING",
        "format": "FORMAT_NONE",
        "dims": [-1],
        "reshape": {"shape": [1, -1]},
        "is_shape_tensor": False,
        "allow_ragged_batch": False,
        "optional": False,
        "is_non_linear_format_io": False,
    }


def test_the_keys_of_a_map_are_strings(load):
    policies = to_dict(load(RICH))["dynamic_batching"]["priority_queue_policy"]
    assert policies["1"]["max_queue_size"] == 2


def test_an_empty_message_appears_if_it_was_written(load):
    assert to_dict(load("version_policy { all {} }"))["version_policy"] == {"all": {}}


def test_a_float32_is_printed_shortest(load):
    config = load("sequence_batching { direct { minimum_slot_utilization: 0.1 } }")
    assert to_dict(config.sequence_batching.direct)["minimum_slot_utilization"] == 0.1


def test_a_config_survives_the_trip_through_json(load):
    config = load(RICH)
    assert config_from_json(json.dumps(to_dict(config))) == config


def test_dims_may_be_numbers_or_strings():
    assert config_from_json('{"input": [{"dims": [-1, "4"]}]}').input[0].dims == [-1, 4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "line 1"),
        ("[]", "expected a JSON object"),
        ('{"max_batch": 1}', 'no field named "max_batch"'),
        ('{"input": [{"data_type": "FP32"}]}', "FP32"),
        ('{"input": [3]}', "input"),
        ('{"max_batch_size": 1e999}', "max_batch_size"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
    ],
)
def test_bad_json_is_refused_with_the_cause(text, cause):
    with pytest.raises(ServingError, match=cause):
        config_from_json(text)
