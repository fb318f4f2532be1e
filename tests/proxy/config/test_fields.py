import pytest

from stubd.base.schemas import config_pb
from stubd.config import checks
from stubd.config.known_fields import KNOWN_FIELDS

STATE = "state { input_name: 'NAME' output_name: 'o' data_type: TYPE_FP32 dims: 1 }"
QUEUE = "dynamic_batching { priority_queue_policy { key: 1 value { FIELD } } }"


def field_names(message):
    for field in message.fields:
        if not message.GetOptions().map_entry:
            yield field.name
        if field.message_type:
            yield from field_names(field.message_type)


def test_every_field_of_the_installed_schema_has_been_looked_into():
    assert set(field_names(config_pb.ModelConfig.DESCRIPTOR)) <= KNOWN_FIELDS


def test_a_field_of_a_later_schema_fails_the_load_by_name(refusal, monkeypatch):
    monkeypatch.setattr(checks, "KNOWN_FIELDS", KNOWN_FIELDS - {"max_queue_size"})
    message = refusal("\n" + QUEUE.replace("FIELD", "max_queue_size: 1"))
    assert message.startswith("config.pbtxt:2: stubd does not implement 'max_queue_size'")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (QUEUE.replace("FIELD", "timeout_action: 7"), "It is one of REJECT, DELAY"),
        ('backend: "${triton_backend}"', "the template ${triton_backend} in 'backend' was never"),
        ("sequence_batching { oldest { max_candidate_sequences: -1 } }", "cannot be negative"),
        (
            f"sequence_batching {{ {STATE.replace('NAME', 'a')} {STATE.replace('NAME', 'b')} }}",
            "each state needs an output_name of its own",
        ),
        (
            "input { name: 'x' data_type: TYPE_FP32 dims: 1 } "
            "batch_input { target_name: 'x' source_input: 'x' data_type: TYPE_FP32 }",
            "batch input 'x' has the name of a model input",
        ),
    ],
)
def test_a_value_that_would_be_misread_is_refused_with_its_line(refusal, text, complaint):
    message = refusal("\n" + text)
    assert message.startswith("config.pbtxt:2: ")
    assert complaint in message
