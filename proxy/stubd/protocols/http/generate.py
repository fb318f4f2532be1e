"""`generate` and `generate_stream`: flat JSON in, and flat JSON or server-sent events out."""

from __future__ import annotations

import math
from typing import Any

import orjson

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.envelope import Envelope
from stubd.inference.request import Response, Tensor
from stubd.protocols.converter import HEAVY_BYTES
from stubd.protocols.http.answers import EVENTS, JSON, error_json
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.flat_json import Members, ModelInputs, in_parameters, read, read_large
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.infer import HttpRequest
from stubd.protocols.http.json_data import check_json_size, expect, parameter_json
from stubd.protocols.http.large_json import Gaps, convert, in_steps, stream_in_steps
from stubd.protocols.parameters import Fields, read_parameters
from stubd.protocols.slicing import LIGHT_COST, JobQueue, Steps
from stubd.protocols.status import HTTP_STATUS


def generate(connection: HttpConnection, head: Head, body: Body) -> None:
    _Generation(connection, head).start(body)


def generate_stream(connection: HttpConnection, head: Head, body: Body) -> None:
    _EventStream(connection, head).start(body)


class _FlatRequest(HttpRequest):
    __slots__ = ()

    def start(self, body: Body) -> None:
        if len(body) <= LIGHT_COST and (model := self.look_up_model()):
            self._send_read(*read(ModelInputs.of(model), body))
        else:
            in_steps(self.connection, self._start_in_steps(body))

    def _start_in_steps(self, body: Body) -> Steps[None]:
        model = yield from self.frontend.loaded_model(self.model_name, self.model_version)
        check_json_size(body)
        connection, is_heavy = self.connection, len(body) > HEAVY_BYTES
        reader = read_large if is_heavy else read
        inputs, others = yield from convert(
            connection, len(body), reader, ModelInputs.of(model), body
        )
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
        self.inputs, self.has_counted_strings = inputs, True
        if fields:
            self.envelope = Envelope(**fields)
        self.send_on()

    def as_json(self, response: Response, gaps: Gaps) -> bytes:
        assert self.model is not None
        document: dict[str, Any] = {
            "model_name": self.model.name,
            "model_version": self.model.version_text,
        }
        if self.id:
            document["id"] = self.id
        for key, value in (response.parameters or {}).items():
            document[key] = parameter_json(value)
        for tensor in response.outputs or ():
            array, is_single = gaps.leave(tensor), math.prod(tensor[2]) == 1
            document[tensor[0]] = orjson.Fragment(array[1:-1] if is_single else array)
        return orjson.dumps(document)


class _Generation(_FlatRequest):
    _answer: Response | None = None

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
        gaps = Gaps()
        text = self.as_json(answer, gaps)
        if gaps:
            in_steps(self.connection, self._reply_in_steps(text, gaps))
        else:
            self.connection.reply(200, JSON, text)

    def _reply_in_steps(self, text: bytes, gaps: Gaps) -> Steps[None]:
        self.connection.reply(200, JSON, *(yield from gaps.fill(self.connection, text)))


class _EventStream(_FlatRequest):
    __slots__ = ("_has_begun", "_outbox")

    def __init__(self, connection: HttpConnection, head: Head) -> None:
        super().__init__(connection, head)
        self._has_begun = False
        self._outbox = JobQueue(self.frontend.slicer)

    def backlog(self) -> int:
        return super().backlog() + self._outbox.size

    def deliver(self, response: Response) -> None:
        fail = self.connection.reply_error
        if response.error is not None and not self.was_accepted:
            return fail(response.error)
        event, gaps, error = b"", Gaps(), response.error
        try:
            if response.outputs is not None and error is None:
                event = self.as_json(response, gaps)
        except Exception as failure:
            error = as_serving_error(failure)
        if gaps or self._outbox.size:
            steps = self._send_in_steps(event, gaps, error, response.final)
            return self._outbox.add(steps, response.size, fail, self.is_wanted)
        try:
            return self._send(event, error, response.final)
        except Exception as failure:
            return fail(as_serving_error(failure))

    def _send(self, event: bytes, error: ServingError | None, final: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.connection.begin_stream(HTTP_STATUS[error.code] if error else 200, EVENTS)
        if error or event:
            self.connection.stream(b"data: %b\n\n" % (error_json(error) if error else event))
        if final:
            self.connection.end_stream()

    def _send_in_steps(
        self, event: bytes, gaps: Gaps, error: ServingError | None, final: bool
    ) -> Steps[None]:
        if gaps and error is None:
            try:
                parts = yield from gaps.fill(self.connection, event)
            except Exception as failure:
                error = as_serving_error(failure)
            else:
                event = b""
                self._send(event, None, final=False)  # for the head of the answer
                yield from stream_in_steps(self.connection, [b"data: ", *parts, b"\n\n"])
        self._send(event, error, final)


def _not_one_response(found: str) -> ServingError:
    return ServingError(
        f"generate expects model to produce exactly 1 response, but it gave {found}."
    )
