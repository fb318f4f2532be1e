"""`POST .../infer_stream`: the request of `infer`, answered by any number of binary responses.

    0                4                 12
    +----------------+-----------------+------+-------------+
    | JSON size: u32 | data size: u64  | JSON | binary data |    one a response; little-endian
    +----------------+-----------------+------+-------------+

The head of the answer is sent as soon as the request is queued, so a client that waits for it can
keep a sequence in order over several connections.
"""

from __future__ import annotations

import struct
from typing import Any

import orjson

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.gateway import ModelInfo
from stubd.inference.request import Response
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.infer import Inference
from stubd.protocols.http.large_json import Gaps, in_steps, stream_in_steps
from stubd.protocols.slicing import JobQueue, Steps
from stubd_shm.codes import Code

_SIZES = struct.Struct("<IQ")
_CONTENT_TYPE = b"Content-Type: application/vnd.stubd.frames\r\n"


def infer_stream(connection: HttpConnection, head: Head, body: Body) -> None:
    in_steps(connection, _FramedInference(connection, head).start_when_loaded(body))


class _FramedInference(Inference):
    __slots__ = ("_has_begun", "_outbox")
    refusal_of_streams = ""

    def __init__(self, connection: HttpConnection, head: Head) -> None:
        super().__init__(connection, head)
        self._has_begun = False
        self._outbox = JobQueue(self.frontend.slicer)

    def start(self, model: ModelInfo | None, body: Body) -> None:
        # Shims use this route. A request that went on to a shim would come back for ever.
        if model is not None and "STUBD_ADDRESS" in model.parameters:
            raise ServingError(
                f"stubd does not run model '{model.name}', and its upstream Triton has only a shim "
                "for it. Add the model to stubd's repository; a native one needs --local-backend "
                "too.",
                Code.NOT_FOUND,
            )
        super().start(model, body)

    def read(self, document: dict[str, Any], binary: Body) -> None:
        super().read(document, binary)
        if self.places:
            raise ServingError("infer_stream cannot write an output to a shared-memory region")

    def send_on(self) -> None:
        super().send_on()
        self.frontend.gateway.when_queued(self._begin_unless_ended)

    def _begin_unless_ended(self) -> None:
        if not self.ended:
            self.begin()

    def backlog(self) -> int:
        return super().backlog() + self._outbox.size

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.connection.begin_stream(200, _CONTENT_TYPE)

    def deliver(self, response: Response) -> None:
        fail = self.connection.reply_error
        if response.error is not None and not (self.was_accepted or self._has_begun):
            return fail(response.error)
        self.begin()
        return self._outbox.add(self._send(response), response.size, fail, self.is_wanted)

    def _send(self, response: Response) -> Steps[None]:
        frame: dict[str, Any] = {"final": response.final}
        error, text, binary = response.error, list[Body](), list[Body]()
        if response.outputs is not None:
            try:
                outputs, gaps = (yield from self.as_asked(response.outputs)), Gaps()
                described, data = self.encode(outputs, response, gaps.leave)
                # Shims from earlier releases look each output up in `in_region`.
                whole = frame | {"response": orjson.Fragment(described), "in_region": {}}
                text, binary = (yield from gaps.fill(self.connection, orjson.dumps(whole))), data
            except Exception as failure:
                error = as_serving_error(failure)
        if error is not None:
            message = error.message.encode(errors="replace").decode()
            frame |= {"error": message, "code": error.code.name}
        text = text or [orjson.dumps(frame)]
        sizes = _SIZES.pack(sum(map(len, text)), sum(map(len, binary)))
        yield from stream_in_steps(self.connection, [sizes, *text, *binary])
        if response.final:
            self.connection.end_stream()
