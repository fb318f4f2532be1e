"""`POST .../predict`: JSON, a form or a file in, and plain JSON or server-sent events out."""

from __future__ import annotations

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.gateway import ModelInfo
from stubd.inference.interface import Method, json_input
from stubd.inference.request import Response
from stubd.protocols.http.answers import EVENTS, JSON, error_json
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.flat_json import ModelInputs
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.infer import HttpRequest
from stubd.protocols.http.json_data import check_json_size
from stubd.protocols.http.large_json import convert, in_steps, stream_in_steps
from stubd.protocols.http.plain import forms, tensors
from stubd.protocols.http.plain.forms import BodyKind, Fields
from stubd.protocols.slicing import LIGHT_COST, JobQueue, Steps
from stubd_shm.plain import FORM_INPUT


def predict(connection: HttpConnection, head: Head, body: Body) -> None:
    request = _Prediction(connection, head)
    if len(body) <= LIGHT_COST and b"?" not in head.target:  # a shortcut past the steps
        model = request.look_up_model()
        if model and (interface := model.signature.interface):
            method = interface.main
            if not method.streams and forms.kind_of(head, body, method.parameters) == "json":
                request.inputs, request.envelope = [json_input(body or b"{}")], method.as_json
                return request.send_on()
    return in_steps(connection, request.start(body))


class _Prediction(HttpRequest):
    _is_plain = True  # so its stub writes the JSON
    _is_one_row = False
    _streams = _has_begun = False
    _outbox: JobQueue | None = None  # if answering takes steps

    def start(self, body: Body) -> Steps[None]:
        model = yield from self.frontend.loaded_model(self.model_name, self.model_version)
        interface = model.signature.interface
        method = interface.main if interface else None
        kind = forms.kind_of(
            self.head, body, method.parameters if method else model.signature.inputs
        )
        fields = yield from self._read_form(kind, body, _target_of(kind, model, method))
        if fields is None:
            check_json_size(body := body or b"{}")
        if method is None:
            reader = tensors.from_json if fields is None else tensors.from_form
            given = body if fields is None else [(key, memoryview(each)) for key, each in fields]
            self.inputs, self._is_one_row = yield from convert(
                self.connection, len(body), reader, ModelInputs.of(model), given
            )
            self.charge(sum(len(tensor[3]) for tensor in self.inputs))
            self.has_counted_strings = True
        elif fields is None:
            self.inputs, self.envelope = [json_input(body)], method.as_json
        else:
            self.envelope = method.as_json
            self.inputs = [
                (f"{FORM_INPUT}{index}.{name}", "UINT8", (len(data),), data)
                for index, (name, data) in enumerate(fields)
            ]
        self._is_plain, self._streams = bool(method), method.streams if method else model.decoupled
        if self._streams or not method:
            self._outbox = JobQueue(self.frontend.slicer)
        self.send_on()

    def _read_form(self, kind: BodyKind, body: Body, target: str | None) -> Steps[Fields | None]:
        """The fields of the query string and of the body. None if the body is to be JSON."""
        fields = forms.urlencoded(self.head.target.partition(b"?")[2])
        if kind == "multipart":
            self.charge(len(body))  # for the copy
            return fields + (yield from forms.multipart(self.head, body))
        if kind == "urlencoded":
            yield len(body)
            return fields + forms.urlencoded(body)
        if fields and not body:
            return fields
        if kind != "json" and target is not None:
            return [*fields, (target, body)]
        if kind == "file":
            raise ServingError(
                f"model '{self.model_name}' has no single parameter that takes a file. Send a "
                "JSON object, or a multipart form that names each field."
            )
        if fields:
            raise ServingError(
                f"with a JSON body, '{fields[0][0]}' goes in that and not in the URL"
            )
        return None

    def backlog(self) -> int:
        return super().backlog() + (self._outbox.size if self._outbox else 0)

    def deliver(self, response: Response) -> None:
        connection = self.connection
        if self._outbox is not None:
            steps = self._send_event(response) if self._streams else self._reply(response)
            self._outbox.add(steps, response.size, connection.reply_error, self.is_wanted)
        elif response.error is not None:
            connection.reply_error(response.error)
        else:
            assert response.outputs
            connection.reply(200, JSON, response.outputs[0][3])

    def _json_of(self, response: Response) -> Steps[Body]:
        if response.error is not None:
            raise response.error
        outputs = [(*each[:3], memoryview(each[3])) for each in response.outputs or ()]
        if self._is_plain:
            return outputs[0][3]
        return (
            yield from convert(
                self.connection, response.size, tensors.to_json, outputs, self._is_one_row
            )
        )

    def _reply(self, response: Response) -> Steps[None]:
        self.connection.reply(200, JSON, (yield from self._json_of(response)))

    def _send_event(self, response: Response) -> Steps[None]:
        """The head waits for the first event, so that a refusal can have its own status."""
        parts: list[Body] = []
        try:
            if response.outputs is not None or response.error is not None:
                parts = [b"data: ", (yield from self._json_of(response)), b"\n\n"]
        except Exception as failure:
            if response.final and not self._has_begun:
                raise
            parts = [b"event: error\ndata: %b\n\n" % error_json(as_serving_error(failure))]
        if not self._has_begun:
            self._has_begun = True
            self.connection.begin_stream(200, EVENTS)
        yield from stream_in_steps(self.connection, parts)
        if response.final:
            self.connection.end_stream()


def _target_of(kind: BodyKind, model: ModelInfo, method: Method | None) -> str | None:
    """The parameter that a body fills if it is just a file, or just text."""
    if method is None:
        inputs = model.signature.inputs.values()
        required = [spec.name for spec in inputs if not spec.optional]
        names = [spec.name for spec in inputs if spec.datatype == "BYTES"]
    else:
        required, names = method.required, method.files
        if kind == "text" and not names:
            names = [key for key, each in method.parameters.items() if each.get("type") == "string"]
    names = [name for name in names if name in required] or names
    # BYTES may be meant for text, and then a body with no type is more likely faulty JSON.
    is_doubtful = method is None and kind == "unlabelled"
    return names[0] if len(names) == 1 and not is_doubtful else None
