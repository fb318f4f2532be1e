"""The inputs that the sequence batcher adds to a request: control tensors and implicit state."""

from __future__ import annotations

from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.schemas import Message, ModelConfig, config_pb
from stubd.inference.envelope import SEQUENCE_END, SEQUENCE_START
from stubd.inference.request import Request, Tensor
from stubd.inference.tensors import from_file, from_values, zeros
from stubd_shm.datatypes import BY_NUMBER

_Control = config_pb.ModelSequenceBatching.Control
_FLAGS = SEQUENCE_START | SEQUENCE_END
_READY = 4  # beside those
_BITS = {
    _Control.CONTROL_SEQUENCE_START: SEQUENCE_START,
    _Control.CONTROL_SEQUENCE_END: SEQUENCE_END,
    _Control.CONTROL_SEQUENCE_READY: _READY,
}


class ControlInputs:
    def __init__(self, config: ModelConfig) -> None:
        self._model = config.name
        self._shape = (1, 1) if config.max_batch_size else (1,)
        self.id_inputs: list[tuple[str, str]] = []
        switches: list[tuple[int, list[Tensor]]] = []
        for control_input in config.sequence_batching.control_input:
            for control in control_input.control:
                if control.kind == _Control.CONTROL_SEQUENCE_CORRID:
                    self.id_inputs.append((control_input.name, BY_NUMBER[control.data_type].name))
                else:
                    switches.append(
                        (_BITS[control.kind], self._off_on(control_input.name, control))
                    )
        self._by_bits = [[pair[bool(bits & bit)] for bit, pair in switches] for bits in range(8)]

    def check(self, correlation_id: int | str) -> None:
        for name, datatype in self.id_inputs:
            bits = 0 if datatype == "BYTES" else int(datatype[-2:]) - datatype.startswith("I")
            if bits and (isinstance(correlation_id, str) or correlation_id >> bits):
                raise ServingError(
                    f"sequence id {correlation_id!r} does not fit control input '{name}' of model "
                    f"'{self._model}', which is {datatype}"
                )

    def of(self, request: Request) -> list[Tensor]:
        """A request's control tensors, in a shared list. A request with no id is a filler."""
        key = request.envelope.correlation_id
        switches = self._by_bits[request.envelope.flags & _FLAGS | (_READY if key else 0)]
        if not self.id_inputs:
            return switches
        return switches + [
            from_values(name, datatype, self._shape, [key])
            if key
            else zeros(name, datatype, self._shape)
            for name, datatype in self.id_inputs
        ]

    def _off_on(self, name: str, control: Message) -> list[Tensor]:
        choices = {
            "INT32": control.int32_false_true,
            "FP32": control.fp32_false_true,
            "BOOL": control.bool_false_true,
        }
        return [
            from_values(name, datatype, self._shape, [value])
            for datatype, values in choices.items()
            for value in values
        ]


def initial_states(config: ModelConfig, folder: Path) -> dict[str, Tensor]:
    """The state with which a sequence starts, by the name of the output that replaces it."""
    batch = (1,) if config.max_batch_size else ()
    states = {}
    for state in config.sequence_batching.state:
        initial = state.initial_state[0] if state.initial_state else None
        shape = (*batch, *(abs(size) for size in (initial or state).dims))
        tensor = zeros(state.input_name, BY_NUMBER[state.data_type].name, shape)
        if initial and initial.data_file:
            tensor = from_file(*tensor[:3], folder / "initial_state" / initial.data_file)
        states[state.output_name] = tensor
    return states
