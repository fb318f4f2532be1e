"""What a model answers, and what it gets back from another model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stubd_stub.api.errors import TritonError
from stubd_stub.api.parameters import as_json, checked_parameters
from stubd_stub.api.tensor import Tensor, checked_tensors


class InferenceResponse:
    """Output tensors, or an error. An error wins over tensors given beside it."""

    __slots__ = ("__weakref__", "_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, object] | str | None = None,
    ) -> None:
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(
                f"error must be a pb_utils.TritonError, not {type(error).__name__}; "
                "write error=pb_utils.TritonError(message)"
            )
        self._outputs = checked_tensors("output_tensors", output_tensors)
        self._error = error
        self._parameters = None if parameters is None else checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return self._outputs.copy()

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """Returns the response's parameters as the text of a JSON object."""
        return as_json(self._parameters)

    def __repr__(self) -> str:
        return f"InferenceResponse({self._error or self._outputs!r})"


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    for tensor in inference_response.output_tensors():
        if tensor.name() == name:
            return tensor
    return None
