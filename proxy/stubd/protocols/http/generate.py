"""`generate` and `generate_stream`: flat JSON in, and flat JSON or server-sent events out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import orjson

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.envelope import Envelope
from stubd.inference.request import Response, Tensor
from stubd.protocols.converter import HEAVY_BYTES
from stubd.protocols.http.answers import JSON, error_json
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.flat_json import Form, Members, in_parameters, read, read_large
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.infer import HttpRequest
from stubd.protocols.http.json_data import (
    check_json_size,
    expect,
    parameter_json,
)
from stubd.protocols.http.large_json import (
    Gaps,
    Render,
    TooHeavy,
    convert,
    in_steps,
    light_json,
    stream_in_steps,
)
from stubd.protocols.parameters import Fields, read_parameters
from stubd.protocols.slicing import LIGHT_COST, JobQueue, Steps
from stubd.protocols.status import HTTP_STATUS

_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"


def generate(connection: HttpConnection, head: Head, body: Body) -> None:
    _Generation(connection, head).start(body)


def generate_stream(connection: HttpConnection, head: Head, body: Body) -> None:
    _EventStream(connection, head).start(body)


class _FlatRequest(HttpRequest):
    __slots__ = ()

    def start(self, body: Body) -> None:
        if len(body) <= LIGHT_COST and (model := self.look_up_model()):
            self._send_read(*read(Form.of(model), body))
        else:
            in_steps(self.connection, self._start_in_steps(body))

    def _start_in_steps(self, body: Body) -> Steps[None]:
        form = Form.of((yield from self.loaded_model()))
        check_json_size(body)
        connection, is_heavy = self.connection, len(body) > HEAVY_BYTES
        reader = read_large if is_heavy else read
        inputs, others = yield from convert(connection, len(body), reader, form, body)
        if is_heavy:
            connection.charge(sum(len(tensor[3]) for tensor in inputs))
        self._send_read(inputs, others)

    def _send_read(self, inputs: list[Tensor], others: Members) -> None:
        fields: Fields = {}
        for name, value in others:
            if name == "id":
                self.id = expect(str, value, "'id'")
            elif name != "parameters":
                read_parameters({name: value}, fields)
            else:
                with in_parameters():
                    read_parameters(value, fields)
        self.inputs, self.envelope, self.has_counted_strings = inputs, Envelope(**fields), True
        self.send_on()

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
            values = render(tensor)[1:-1] if is_single else render(tensor)
            document[tensor[0]] = orjson.Fragment(values)
        return orjson.dumps(document)

    def as_json_in_steps(self, response: Response) -> Steps[list[Body]]:
        gaps = Gaps()
        text = self.as_json(response.outputs or (), response, gaps.leave)
        return (yield from gaps.fill(self.connection, text))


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
            in_steps(connection, self._reply_in_steps(answer))

    def _reply_in_steps(self, answer: Response) -> Steps[None]:
        parts = yield from self.as_json_in_steps(answer)
        self.connection.reply(200, JSON, *parts)


class _EventStream(_FlatRequest):
    __slots__ = ("_has_begun", "_outbox")

    def __init__(self, connection: HttpConnection, head: Head) -> None:
        super().__init__(connection, head)
        self._has_begun = False
        self._outbox = JobQueue(self.frontend.slicer)

    def backlog(self) -> int:
        return super().backlog() + self._outbox.size

    def deliver(self, response: Response) -> None:
        if response.error is not None and not self.was_accepted:
            return self.connection.reply_error(response.error)
        if not self._outbox.size:
            try:
                return self._send(response)
            except TooHeavy:
                pass
            except Exception as error:
                return self.connection.reply_error(as_serving_error(error))
        steps = self._send_in_steps(response)
        return self._outbox.add(steps, response.size, self.connection.reply_error, self.is_wanted)

    def _send(self, response: Response) -> None:
        error, event = response.error, b""
        try:
            if response.outputs is not None:
                event = self.as_json(response.outputs, response, light_json)
        except TooHeavy:
            raise
        except Exception as failure:
            error = as_serving_error(failure)
        if not self._has_begun:
            self._begin(HTTP_STATUS[error.code] if error else 200)
        if error or event:
            self.connection.stream(b"data: %b\n\n" % (error_json(error) if error else event))
        if response.final:
            self.connection.end_stream()

    def _send_in_steps(self, response: Response) -> Steps[None]:
        error = response.error
        if response.outputs is not None and error is None:
            try:
                parts = yield from self.as_json_in_steps(response)
            except Exception as failure:
                error = as_serving_error(failure)
            else:
                if not self._has_begun:
                    self._begin(200)
                yield from stream_in_steps(self.connection, [b"data: ", *parts, b"\n\n"])
        self._send(Response(None, error, None, response.final))

    def _begin(self, status: int) -> None:
        self._has_begun = True
        self.connection.begin_stream(status, _EVENTS)


def _not_one_response(found: str) -> ServingError:
    return ServingError(
        f"generate expects model to produce exactly 1 response, but it gave {found}."
    )
