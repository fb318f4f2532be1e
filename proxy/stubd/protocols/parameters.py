"""Sorts a request's parameters into the server's own and the model's, for its envelope."""

from typing import Any

from stubd.base.errors import ServingError
from stubd.inference.envelope import SEQUENCE_END, SEQUENCE_START

Fields = dict[str, Any]  # of an Envelope that is being read

# The server's own parameters: the field of the envelope that each sets, and its types.
SERVER_PARAMETERS: dict[str, tuple[str, tuple[type, ...]]] = {
    "sequence_id": ("correlation_id", (int, str)),
    "sequence_start": ("flags", (bool,)),
    "sequence_end": ("flags", (bool,)),
    "priority": ("priority", (int,)),
    "timeout": ("timeout_us", (int,)),
    "binary_data_output": ("binary_by_default", (bool,)),
    "triton_enable_empty_final_response": ("wants_empty_final", (bool,)),
    "stubd_timings": ("wants_timings", (bool,)),
}
_FOR_THE_MODEL = "", (int, float, bool, str)
_FLAGS = {"sequence_start": SEQUENCE_START, "sequence_end": SEQUENCE_END}
_LONGEST_SEQUENCE_ID = 128


def read_parameters(parameters: dict[str, Any], fields: Fields) -> None:
    """Checks the parameters and adds them to `fields`."""
    for key, value in parameters.items():
        field, kinds = SERVER_PARAMETERS.get(key, _FOR_THE_MODEL)
        if type(value) not in kinds:
            allowed = " or ".join(kind.__name__ for kind in kinds)
            raise ServingError(f"parameter '{key}' has invalid type. It should be {allowed}.")
        if type(value) is int and not -(1 << 63) <= value < 1 << 64:
            raise ServingError(f"parameter '{key}' is an integer that does not fit in 64 bits")
        if not field and key.startswith("triton_"):
            raise ServingError(
                f"parameter '{key}': parameter keys starting with 'triton_' are reserved for "
                "Triton usage and should not be specified."
            )
        if not field:
            fields.setdefault("parameters", {}).setdefault(key, value)
        elif type(value) is int and value < 0:
            raise ServingError(f"parameter '{key}' must not be negative, but is {value}")
        elif type(value) is str and len(value) > _LONGEST_SEQUENCE_ID:
            raise ServingError(f"sequence_id is longer than {_LONGEST_SEQUENCE_ID} characters")
        else:
            fields[field] = fields.get(field, 0) | _FLAGS[key] * value if key in _FLAGS else value
