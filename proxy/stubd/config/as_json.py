"""Protobuf messages as the JSON that Triton writes, which differs from protobuf's own."""

import base64
import json
from typing import Any

import numpy as np
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from stubd.base.errors import ServingError
from stubd.base.schemas import Message, ModelConfig, config_pb


def to_dict(message: Message) -> dict[str, Any]:
    """Return every field that is set or has a default, with 64-bit integers as numbers."""
    return {
        field.name: _field_value(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def config_from_json(text: str) -> ModelConfig:
    try:
        members = json.loads(text)
        if not isinstance(members, dict):
            raise ValueError("expected a JSON object")
        return json_format.ParseDict(members, config_pb.ModelConfig())
    except (json_format.ParseError, ValueError, TypeError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ServingError(f"failed to parse the model config's JSON: {cause}") from None


def _field_value(field: Any, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        entry = field.message_type.fields_by_name["value"]
        # A protobuf map's order differs from one process to the next.
        return {str(key): _element(entry, value[key]) for key in sorted(value)}
    # Newer protobuf releases have only `is_repeated`, and older ones only `label`.
    if field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED:
        return [_element(field, element) for element in value]
    return _element(field, value)


def _element(field: Any, value: Any) -> Any:
    if field.message_type:
        return to_dict(value)
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else value
    if field.type == FieldDescriptor.TYPE_FLOAT:
        return float(str(np.float32(value)))  # 0.1, not 0.10000000149011612
    if field.type == FieldDescriptor.TYPE_BYTES:
        return base64.b64encode(value).decode()
    return value
