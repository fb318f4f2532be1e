"""One request to a plain model: its arguments on the way in, and its results on the way out."""

from __future__ import annotations

import codecs
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic_core import from_json

from stubd_shm.codes import Code
from stubd_shm.datatypes import BY_NAME
from stubd_shm.plain import FORM_INPUT, HIDDEN, JSON_INPUT, TOKENS_PARAMETER
from stubd_stub.api.errors import TritonError
from stubd_stub.api.logger import Logger
from stubd_stub.api.request import InferenceRequest
from stubd_stub.api.response import InferenceResponse
from stubd_stub.api.sender import TRITONSERVER_RESPONSE_COMPLETE_FINAL
from stubd_stub.api.tensor import Array, Tensor, tensor_over
from stubd_stub.context import context
from stubd_stub.plain.layout import Layout
from stubd_stub.plain.method import Arguments, Method
from stubd_stub.plain.values import PixelBudget, fields_of, json_of
from stubd_stub.tracebacks import headline, model_traceback

_UINT8 = BY_NAME["UINT8"]
_UNDECLARED = Layout("text")
# What `chat` and `complete` may give in a dict instead of text, and the type of each.
_PIECE_FIELDS = {
    "content": str,
    "finish_reason": str,
    "index": int,
    "logprobs": dict,
    "reasoning_content": str,
    "refusal": str,
    "tool_calls": list,
    "usage": dict,
}


class WrongResult(Exception):
    """The model's fault, whatever the type of the exception that showed it."""


class Job:
    __slots__ = ("_has_rows", "_json_output", "is_over", "method", "pixels", "request", "response")

    def __init__(
        self, request: InferenceRequest, method: Method, *, has_rows: bool, most_pixels: int
    ) -> None:
        """`has_rows`: the model's tensors have a batch dimension."""
        self.request = request
        self.method = method
        self.pixels = PixelBudget(most_pixels)
        self.is_over = False
        self.response: InferenceResponse | None = None  # the last one, until it is sent
        self._has_rows = has_rows
        first = next(iter(request._requested or ()), "")
        self._json_output = first if first.startswith(HIDDEN) else ""

    def read(self) -> list[Arguments]:
        """The checked arguments of each row, or a ValueError. Each call makes them anew."""
        method, pixels, tensors = self.method, self.pixels, self.request._inputs
        pixels.used = 0
        if len(tensors) == 1 and tensors[0]._name == JSON_INPUT:
            return [method.check_json(_json_in(tensors[0]), pixels)]
        common: Arguments = {}
        arrays: dict[str, Array] = {}
        form: dict[str, list[bytes]] = {}
        for tensor in tensors:
            if tensor._name == JSON_INPUT:
                common |= dict(from_json(_json_in(tensor)))
            elif tensor._name.startswith(FORM_INPUT):
                name = tensor._name.removeprefix(FORM_INPUT).partition(".")[2]
                form.setdefault(name, []).append(tensor.as_numpy().tobytes())
            else:
                # A batch may run again, and the first call may have changed its arrays.
                arrays[tensor._name] = (
                    tensor.as_numpy().copy() if method.is_batched else tensor.as_numpy()
                )
        for name, fields in form.items():
            layout = method.inputs.get(name, _UNDECLARED)
            if name not in method.inputs and not method.takes_others:
                common[name] = None  # for pydantic to refuse
            elif any(fields) or layout.kind in ("text", "file"):  # else it was left empty
                common[name] = _naming(name, layout.from_form, fields)
        return [method.check_values(common | row, pixels) for row in self._rows_of(arrays)]

    def succeed(self, results: Sequence[Any], tokens: int | None = None) -> None:
        """Takes a result for each row."""
        try:
            self.response = self._response_to(results, tokens)
            self.is_over = True
        except WrongResult as error:
            self.fail(error)

    def emit(self, item: object) -> bool:
        """Sends one item of a stream. Returns whether anybody wants the next."""
        sender = self.request.get_response_sender()
        sender.send(self._response_to([item], None))
        return not sender.is_cancelled()

    def fail(self, error: Exception) -> None:
        if isinstance(error, ValueError):
            if context.verbose:
                Logger.log_verbose(model_traceback(error))
            return self.refuse(str(error) or type(error).__name__, Code.INVALID_ARG)
        Logger.log_error(model_traceback(error))
        message = str(error) if isinstance(error, WrongResult) else headline(error)
        return self.refuse(message, Code.INTERNAL)

    def refuse(self, message: str, code: Code) -> None:
        text = message.encode(errors="backslashreplace").decode()
        self.response, self.is_over = InferenceResponse(error=TritonError(text, code)), True

    def send_response(self) -> None:
        """Ends the request now, where `execute` would otherwise return its response."""
        if self.response is not None:
            response, self.response = self.response, None
            self.request.get_response_sender().send(response, TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _rows_of(self, arrays: dict[str, Array]) -> list[Arguments]:
        method, columns = self.method, {}
        for name, array in arrays.items():
            layout = method.inputs.get(name, _UNDECLARED)
            if method.name == "embed" and name in method.listed:  # its rows are one list
                pieces = [array.ravel() if array.dtype.hasobject else array]
            elif self._has_rows and array.ndim > len(layout.dims or ()):
                pieces = [array[index, ...] for index in range(len(array))]
            else:
                pieces = [array]
            columns[name] = [_naming(name, layout.from_tensor, piece) for piece in pieces]
            if method.name == "embed" and all(np.array_equal(x, pieces[0]) for x in pieces[1:]):
                del columns[name][1:]
        count = max(map(len, columns.values()), default=1)
        most = 1 if method.streams or method.name == "embed" or self._json_output else count
        for name, column in columns.items():
            if len(column) not in (1, most):
                raise ValueError(f"input '{name}' has {len(column)} rows, but should have {most}")
        return [
            {name: column[index % len(column)] for name, column in columns.items()}
            for index in range(count)
        ]

    def _response_to(self, results: Sequence[Any], tokens: int | None) -> InferenceResponse:
        method = self.method
        parameters: dict[str, Any] | None = None if tokens is None else {TOKENS_PARAMETER: tokens}
        try:
            if method.name in ("chat", "complete"):
                pieces = list(map(_checked_piece, results))
                if not self._json_output:
                    results = [each.get("content") or "" for each in pieces]
                    parameters = _parameters_of(pieces[0]) if len(pieces) == 1 else None
            if self._json_output:
                text = np.frombuffer(json_of(results[0]), np.uint8)
                tensors = [tensor_over(self._json_output, _UINT8, text.shape, text)]
            else:
                tensors = self._tensors_of(results)
            return InferenceResponse(tensors, None, parameters)
        except Exception as error:
            raise WrongResult(
                f"{method.attribute}() gave a result that cannot be sent: {error}"
            ) from None

    def _tensors_of(self, results: Sequence[Any]) -> list[Tensor]:
        method, tensors = self.method, []
        records = [
            (fields_of(each) if each is not None else {}) if method.returns_record else None
            for each in results
        ]
        for name, layout in method.outputs.items():
            values = [
                result if record is None else record.get(name)
                for result, record in zip(results, records, strict=True)
            ]
            if layout.kind != "json" and all(each is None for each in values):
                if name in method.never_none:
                    raise ValueError(f"output '{name}' is None")
                continue
            if method.name == "embed":
                layout = layout._replace(dims=None)
            rows = [_naming(name, layout.to_tensor, each, "output") for each in values]
            if len({row.shape for row in rows}) > 1:
                raise ValueError(f"the rows of output '{name}' differ in size. Send one row.")
            is_stacked = self._has_rows and method.name != "embed"
            tensors.append(Tensor(name, np.stack(rows) if is_stacked else rows[0]))
        return tensors


def parameters_in(request: InferenceRequest) -> set[str]:
    """The names of the arguments that a request has, as tensors or in JSON."""
    names = {tensor._name for tensor in request._inputs} - {JSON_INPUT}
    for tensor in request._inputs:
        if tensor._name == JSON_INPUT:
            with suppress(TypeError, ValueError):  # `Job.read` says what is wrong
                names.update(from_json(_json_in(tensor)))
    return names


def _json_in(tensor: Tensor) -> bytes:
    return tensor._memory.tobytes().removeprefix(codecs.BOM_UTF8)


def _naming(name: str, convert: Any, value: object, role: str = "field") -> Any:
    try:
        return convert(value)
    except ValueError as error:
        raise ValueError(f"{role} '{name}' {error}") from None


def _checked_piece(piece: object) -> dict[str, Any]:
    if isinstance(piece, str):
        return {"content": piece}
    if isinstance(piece, Iterator | AsyncIterator):
        kind = "Iterator" if isinstance(piece, Iterator) else "AsyncIterator"
        raise ValueError(f"to return a stream, give the function the hint `-> {kind}[str]`")
    if not isinstance(piece, dict):
        raise ValueError(f"expected a str or a dict, not {type(piece).__name__}")
    for key, value in piece.items():
        if key not in _PIECE_FIELDS:
            raise ValueError(f"the key {key!r} is not one of {list(_PIECE_FIELDS)}")
        if not isinstance(value, _PIECE_FIELDS[key] | None):
            raise ValueError(f"'{key}' must be of type {_PIECE_FIELDS[key].__name__}")
    if not all(isinstance(call, dict) for call in piece.get("tool_calls") or ()):
        raise ValueError("each of 'tool_calls' must be a dict")
    if not all(isinstance(each, list | None) for each in (piece.get("logprobs") or {}).values()):
        raise ValueError("each value in 'logprobs' must be a list")
    for key in ("prompt_tokens", "completion_tokens") if piece.get("usage") is not None else ():
        if not hasattr(piece["usage"].get(key), "__index__"):
            raise ValueError(f"'usage' must have the integer '{key}'")
    return piece


def _parameters_of(piece: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value if isinstance(value, str | int) else json_of(value).decode()
        for key, value in piece.items()
        if key != "content" and value is not None
    }
