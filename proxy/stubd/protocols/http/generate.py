"""`generate` and `generate_stream`: flat JSON in, and flat JSON or server-sent events out."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from stubd.errors import ServingError
from stubd.faults import as_serving_error
from stubd.inference.model import Model
from stubd.inference.request import Response, Tensor
from stubd.inference.signature import TensorSpec, shape_text
from stubd.protocols.converter import HEAVY_BYTES
from stubd.protocols.http.answers import JSON, error_json
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.infer import HttpRequest, model_of
from stubd.protocols.http.json_data import (
    check_json_size,
    expect,
    flattened,
    pack_values,
    parameter_json,
    values_json,
)
from stubd.protocols.http.large_json import (
    Render,
    TooHeavy,
    answer_later,
    check_few_values,
    convert,
    light_json,
)
from stubd.protocols.status import HTTP_STATUS
from stubd.tasks import spawn

_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"
_GUESSED_DATATYPES = {str: "BYTES", float: "FP32", int: "INT64", bool: "BOOL"}


class _Members(tuple[tuple[str, Any], ...]):
    """A JSON object with its repeated names kept, which are an error here and not a choice."""

    __slots__ = ()


class _Form(NamedTuple):
    """As much of a model as it takes to read a request for it."""

    name: str
    inputs: dict[str, TensorSpec]
    is_open: bool
    is_batched: bool


def generate(connection: HttpConnection, head: Head, body: Body) -> None:
    _Generation(connection, head).start(model_of(connection, head), body)


def generate_stream(connection: HttpConnection, head: Head, body: Body) -> None:
    _EventStream(connection, head).start(model_of(connection, head), body)


class _FlatRequest(HttpRequest):
    __slots__ = ()

    def start(self, model: Model, body: Body) -> None:
        signature = model.signature
        form = _Form(model.name, signature.inputs, signature.is_open, signature.max_rows > 0)
        if len(body) <= HEAVY_BYTES:
            self._submit(model, *_read(form, body))
        else:
            check_json_size(body)
            spawn(self._start_large(form, body))

    async def _start_large(self, form: _Form, body: Body) -> None:
        def submit(connection: HttpConnection, head: Head, body: Body) -> None:
            connection.charge(sum(len(tensor[3]) for tensor in inputs))
            self._submit(model_of(connection, head), inputs, others)  # it may have been reloaded

        try:
            inputs, others = await convert(self.connection, _read_large, form, body)
        except Exception as error:
            self.connection.reply_error(as_serving_error(error))
        else:
            self.connection.attempt(submit, self.head, body)

    def _submit(self, model: Model, inputs: list[Tensor], others: list[tuple[str, Any]]) -> None:
        for name, value in others:
            if name == "id":
                self.id = expect(str, value, "'id'")
            elif name != "parameters":
                self.take_parameters({name: value})
            elif isinstance(value, _Members):
                self._take_nested(value)
            else:
                raise ServingError("Expected JSON object for keyword: 'parameters'")
        self.inputs = inputs
        self.submit_to(model)

    def _take_nested(self, members: _Members) -> None:
        try:
            self.take_parameters(dict(members))
        except ServingError as error:
            raise ServingError(f"Converting keyword: 'parameters': {error}") from None

    def as_json(self, outputs: Sequence[Tensor], response: Response, render: Render) -> bytes:
        assert self.model is not None
        document: dict[str, Any] = {
            "model_name": self.model.name,
            "model_version": self.model.version_text,
        }
        if self.id:
            document["id"] = self.id
        for key, value in (response.parameters or {}).items():
            document[key] = parameter_json(value)
        for tensor in outputs:
            is_single = math.prod(tensor[2]) == 1
            values = values_json(tensor)[1:-1] if is_single else render(tensor)
            document[tensor[0]] = orjson.Fragment(values)
        return orjson.dumps(document)


class _Generation(_FlatRequest):
    __slots__ = ("_answer",)

    def __init__(self, connection: HttpConnection, head: Head) -> None:
        super().__init__(connection, head)
        self._answer: Response | None = None

    def deliver(self, response: Response) -> None:
        try:
            if response.error is not None:
                raise response.error
            if response.outputs is not None:
                if self._answer is not None:
                    raise _not_one_response("more. Use generate_stream")
                self._answer = response
            if response.final:
                if self._answer is None:
                    raise _not_one_response("none")
                self._reply(self._answer)
        except Exception as error:
            if response.final:
                self.connection.reply_error(as_serving_error(error))
            else:
                self.cancel(as_serving_error(error))

    def _reply(self, answer: Response) -> None:
        connection, outputs = self.connection, answer.outputs or ()
        try:
            connection.reply(200, JSON, self.as_json(outputs, answer, light_json))
        except TooHeavy:
            answer_later(
                connection,
                lambda render: (self.as_json(outputs, answer, render), []),
                lambda text, _: connection.reply(200, JSON, *text),
            )


class _EventStream(_FlatRequest):
    __slots__ = ("_has_begun",)

    def __init__(self, connection: HttpConnection, head: Head) -> None:
        super().__init__(connection, head)
        self._has_begun = False

    def deliver(self, response: Response) -> None:
        connection, error, event = self.connection, response.error, b""
        try:
            if response.outputs is not None:
                event = self.as_json(response.outputs, response, values_json)
        except Exception as failure:
            error = as_serving_error(failure)
        if not self._has_begun:
            self._has_begun = True
            connection.begin_stream(HTTP_STATUS[error.code] if error else 200, _EVENTS)
        if error or event:
            connection.stream(b"data: %b\n\n" % (error_json(error) if error else event))
        if response.final:
            connection.end_stream()


def _not_one_response(found: str) -> ServingError:
    return ServingError(
        f"generate expects model to produce exactly 1 response, but it gave {found}."
    )


def _read(form: _Form, body: Body) -> tuple[list[Tensor], list[tuple[str, Any]]]:
    """The inputs, and the other members."""
    inputs, others = [], []
    for name, value in _parse(body):
        if name in form.inputs or (form.is_open and name not in ("id", "parameters")):
            inputs.append(_tensor(form, name, value))
        else:
            others.append((name, value))
    return inputs, others


def _read_large(form: _Form, body: Body) -> tuple[list[Tensor], list[tuple[str, Any]]]:
    inputs, others = _read(form, body)
    check_few_values([inputs, others])
    return [(*tensor[:3], memoryview(tensor[3])) for tensor in inputs], others


def _parse(body: Body) -> _Members:
    try:
        text = str(body, "utf-8-sig")
        document = json.loads(text, object_pairs_hook=_Members, parse_int=_integer)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(document, ensure_ascii=False).encode()  # refuses half a surrogate pair
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ServingError(f"failed to parse the request JSON buffer: {reason}") from None
    if not isinstance(document, _Members):
        raise ServingError("the request must be a JSON object")
    return document


def _integer(text: str) -> int | float:
    """Beyond 64 bits a number is a float, as it is to orjson."""
    number = int(text)
    return number if -(1 << 63) <= number < 1 << 64 else float(text)


def _tensor(form: _Form, name: str, value: Any) -> Tensor:
    values, kinds = flattened(value if type(value) is list else [value])
    spec, batch = form.inputs.get(name), (1,) if form.is_batched else ()
    if spec is None:
        datatype = next(
            (each for kind, each in _GUESSED_DATATYPES.items() if kind in kinds), "FP32"
        )
        dims = [-1]
    else:
        datatype, dims = spec.datatype, list(spec.shape[len(batch) :])
    subject = f"input '{name}' for model '{form.name}'"
    data = pack_values(subject, datatype, values, kinds)
    # The last free dimension takes what the others leave.
    shape = [abs(size) for size in dims]
    if -1 in dims:
        shape[len(dims) - 1 - dims[::-1].index(-1)] = len(values) // math.prod(shape)
    if math.prod(shape) != len(values):
        raise ServingError(
            f"{subject} has {len(values)} element(s), which do not fill {shape_text(dims)}"
        )
    return name, datatype, (*batch, *shape), data
