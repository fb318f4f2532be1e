"""`generate` and `generate_stream`: flat JSON in, and flat JSON or server-sent events out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import orjson

from stubd.errors import ServingError
from stubd.faults import as_serving_error
from stubd.inference.model import Model
from stubd.inference.request import Response, Tensor
from stubd.protocols.converter import HEAVY_BYTES
from stubd.protocols.http.answers import JSON, error_json
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.flat_json import Form, Members, in_parameters, read, read_large
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.infer import HttpRequest, model_of
from stubd.protocols.http.json_data import (
    check_json_size,
    expect,
    parameter_json,
    values_json,
)
from stubd.protocols.http.large_json import (
    Render,
    TooHeavy,
    answer_later,
    convert,
    light_json,
)
from stubd.protocols.status import HTTP_STATUS
from stubd.tasks import spawn

_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"


def generate(connection: HttpConnection, head: Head, body: Body) -> None:
    _Generation(connection, head).start(model_of(connection, head), body)


def generate_stream(connection: HttpConnection, head: Head, body: Body) -> None:
    _EventStream(connection, head).start(model_of(connection, head), body)


class _FlatRequest(HttpRequest):
    __slots__ = ()

    def start(self, model: Model, body: Body) -> None:
        form = Form.of(model)
        if len(body) <= HEAVY_BYTES:
            self._submit(model, *read(form, body))
        else:
            check_json_size(body)
            spawn(self._start_large(form, body))

    async def _start_large(self, form: Form, body: Body) -> None:
        def submit(connection: HttpConnection, head: Head, body: Body) -> None:
            connection.charge(sum(len(tensor[3]) for tensor in inputs))
            self._submit(model_of(connection, head), inputs, others)  # it may have been reloaded

        try:
            inputs, others = await convert(self.connection, read_large, form, body)
        except Exception as error:
            self.connection.reply_error(as_serving_error(error))
        else:
            self.connection.attempt(submit, self.head, body)

    def _submit(self, model: Model, inputs: list[Tensor], others: Members) -> None:
        for name, value in others:
            if name == "id":
                self.id = expect(str, value, "'id'")
            elif name != "parameters":
                self.take_parameters({name: value})
            else:
                with in_parameters():
                    self.take_parameters(value)
        self.inputs = inputs
        self.submit_to(model)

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
