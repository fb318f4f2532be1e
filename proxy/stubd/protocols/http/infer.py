"""`POST .../infer`: JSON, the binary tensor extension, and raw binary requests."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from time import monotonic_ns
from typing import Any

import orjson

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.envelope import Envelope
from stubd.inference.gateway import ModelInfo
from stubd.inference.request import Response, Tensor
from stubd.inference.signature import shape_text
from stubd.protocols.client_request import ClientRequest
from stubd.protocols.decode_cache import LONGEST_KEY_BYTES, Decoded
from stubd.protocols.http.answers import JSON
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.encoding import reply_encoded
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.json_data import (
    described_input,
    expect,
    input_data,
    parameters_json,
    parse_object,
    parse_request,
    refuse_outputs,
)
from stubd.protocols.http.large_json import Gaps, Render, TooHeavy, in_steps, light_json
from stubd.protocols.parameters import Fields, read_parameters
from stubd.protocols.slicing import Steps
from stubd_shm.datatypes import BY_NAME
from stubd_shm.messages import INLINE_BYTES

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_LEADING_ID = re.compile(rb'\{"id": ?"([ !#-\[\]-~]*)",')  # with nothing to unescape
_BINARY_ANSWER = Envelope(binary_by_default=True)


class HttpRequest(ClientRequest):
    __slots__ = ("connection", "head")

    def __init__(self, connection: HttpConnection, head: Head) -> None:
        name, version = head.arguments["name"], head.arguments["version"]
        ClientRequest.__init__(self, connection.frontend, name, version)
        self.connection = connection
        self.head = head
        if head.timeout_ns:
            self.deadline_ns = monotonic_ns() + head.timeout_ns
        if access_log := self.frontend.access_log:
            connection.log_entry = access_log.begin("http", connection, self)

    def backlog(self) -> int:
        return self.connection.backlog()

    def headers(self) -> Mapping[bytes, bytes]:
        return self.head.headers

    def charge(self, size: int) -> None:
        self.connection.charge(size)

    def is_wanted(self) -> bool:
        return not self.connection.is_lost

    def send_on(self) -> None:
        self.connection.request = self
        if self.head.forwarded:
            self.submit(self.head.forwarded)
        else:  # the same, with one call less
            self.frontend.gateway.submit(self, self.model_name, self.model_version)


def infer(connection: HttpConnection, head: Head, body: Body) -> None:
    request = Inference(connection, head)
    if len(body) > INLINE_BYTES or head.json_length == 0:
        return request.start(request.look_up_model(), body)
    # The gateway refuses a wrong model too, and a small body costs little to read before that.
    connection.frontend.check_open()
    try:
        return request.start(None, body)
    except ServingError:
        request.look_up_model()  # whose error comes first, as in Triton
        raise


class Inference(HttpRequest):
    __slots__ = ()
    refusal_of_streams = (
        "HTTP end point doesn't support models with decoupled transaction policy. Use "
        "generate_stream, or a gRPC stream."
    )

    def start(self, model: ModelInfo | None, body: Body) -> None:
        json_length = self.head.json_length
        if json_length is None:
            self.has_counted_strings = True  # they are packed here
            self.read(parse_request(body), b"")
        elif json_length == 0:
            if model is None:
                return in_steps(self.connection, self.start_when_loaded(body))
            self.inputs, self.envelope = [_raw_input(model, body)], _BINARY_ANSWER
        elif json_length <= len(body):
            self._read_binary(body[:json_length], body[json_length:])
        else:
            raise ServingError(
                f"Inference-Header-Content-Length is {json_length}, but the whole body has only "
                f"{len(body)} bytes"
            )
        if self.unread or (len(body) > INLINE_BYTES and self.has_strings_to_count()):
            return in_steps(self.connection, self._submit_in_steps())
        return self.send_on()

    def start_when_loaded(self, body: Body) -> Steps[None]:
        model = yield from self.frontend.loaded_model(self.model_name, self.model_version)
        self.start(model, body)

    def _submit_in_steps(self) -> Steps[None]:
        yield from self.prepare_inputs()
        self.send_on()

    def _read_binary(self, text: Body, binary: Body) -> None:
        if len(text) > LONGEST_KEY_BYTES:
            return self.read(parse_request(text), binary)
        if found := _LEADING_ID.match(text):
            request_id, key = found[1].decode(), b"{" + text[found.end() :]
        else:
            request_id, key = "", text if type(text) is bytes else bytes(text)
        cache = self.frontend.http_decoded
        if (decoded := cache.get(key)) and decoded.extent == len(binary):
            self.id = request_id
            return decoded.fill(self, binary)
        self.read(parse_request(text), binary)
        if self.id == request_id and cache.is_worth_keeping(key, self):
            bounds = [0, *accumulate([len(tensor[3]) for tensor in self.inputs])]
            # None of its data was in the JSON or in a region, and the key hides no second id.
            if bounds[-1] == len(binary) and not (request_id and parse_object(key).get("id")):
                cache[key] = Decoded.of(self, starmap(slice, pairwise(bounds)), len(binary))
        return None

    def read(self, document: dict[str, Any], binary: Body) -> None:
        self.id = document.get("id", "")
        parameters, entries = document.get("parameters"), document.get("inputs")
        model, inputs, position = self.model_name, [], 0
        if type(self.id) is not str:
            self.id, given = "", self.id
            expect(str, given, "'id'")
        fields: Fields = {}
        if parameters:
            read_parameters(expect(dict, parameters, "'parameters'"), fields)
        if type(entries) is not list:
            entries = expect(list, entries, f"'inputs' for model '{model}'")
        for entry in entries:
            name, datatype, shape, parameters = described_input(model, entry)
            size = parameters.get("binary_data_size") if parameters else None
            if size is None:
                data = (
                    self._other_data(entry, shape)
                    if parameters
                    else input_data(model, entry, shape)
                )
            elif type(size) is int and 0 <= size <= len(binary) - position and "data" not in entry:
                data = binary[position : position + size]
                position += size
            else:
                expect(int, size, f"'binary_data_size' of input '{name}' for model '{model}'")
                raise ServingError(
                    f"unexpected size for input '{name}' for model '{model}': it has "
                    f"binary_data_size {size}{' and also data' * ('data' in entry)}, and "
                    f"{len(binary) - position} bytes of binary data are left for it"
                )
            inputs.append((name, datatype, shape, data))
        if position != len(binary):
            raise ServingError(
                f"unexpected additional input data for model '{model}': the inputs account "
                f"for {position} of {len(binary)} bytes of binary data"
            )
        self.inputs = inputs
        if outputs := document.get("outputs"):
            self._read_outputs(outputs, fields)
        elif fields:
            self.envelope = Envelope(**fields)

    def _other_data(self, entry: dict[str, Any], shape: tuple[int, ...]) -> Body:
        name = entry["name"]
        if "data" in entry and "shared_memory_region" in entry["parameters"]:
            subject = f"input '{name}' for model '{self.model_name}'"
            raise ServingError(f"{subject} has both 'data' and 'shared_memory_region'")
        if (data := self.input_from_region(name, entry["parameters"])) is not None:
            return data
        return input_data(self.model_name, entry, shape)

    def _read_outputs(self, entries: Any, fields: Fields) -> None:
        """Makes the envelope, from the entries of "outputs" and the `fields` read so far."""
        choices, by_default = {}, fields.get("binary_by_default", False)
        try:
            for entry in entries:
                name, parameters, binary = entry["name"], entry.get("parameters"), by_default
                if parameters:
                    binary = parameters.get("binary_data", binary)
                if type(name) is not str or type(binary) is not bool:
                    raise TypeError
                if parameters and len(parameters) > ("binary_data" in parameters):
                    self.read_output_parameters(name, parameters, fields)
                choices[name] = binary
        except (KeyError, TypeError, AttributeError):
            refuse_outputs(entries)
            raise
        self.envelope = Envelope(tuple(choices), binary=choices, **fields)

    def deliver(self, response: Response) -> None:
        connection = self.connection
        if response.error is not None:
            return connection.reply_error(response.error)
        if self.envelope.classes or self.places or self.head.accepted_encoding:
            return in_steps(connection, self._reply_in_steps(response))
        try:
            text, binary = self.encode(response.outputs or (), response, light_json)
            return connection.reply(200, _BINARY % len(text) if binary else JSON, text, *binary)
        except TooHeavy:
            return in_steps(connection, self._reply_in_steps(response))
        except Exception as error:
            return connection.reply_error(as_serving_error(error))

    def _reply_in_steps(self, response: Response) -> Steps[None]:
        outputs, gaps = (yield from self.as_asked(response.outputs or ())), Gaps()
        text, binary = self.encode(outputs, response, gaps.leave)
        parts = yield from gaps.fill(self.connection, text)
        fields = _BINARY % sum(map(len, parts)) if binary else JSON
        yield from reply_encoded(self.connection, self.head, fields, *parts, *binary)

    def encode(
        self, outputs: Sequence[Tensor], response: Response, render: Render
    ) -> tuple[bytes, list[Body]]:
        """The answer's JSON, and the data of its binary outputs."""
        model = self.model
        choices, by_default = self.envelope.binary, self.envelope.binary_by_default
        assert model is not None
        entries, binary = [], []
        for tensor in outputs:
            name, datatype, shape, data = tensor
            entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": shape}
            entries.append(entry)
            if self.places and name in self.places:
                continue
            if choices.get(name, by_default) if choices else by_default:
                entry["parameters"] = {"binary_data_size": len(data)}
                binary.append(data)
            else:
                entry["data"] = orjson.Fragment(render(tensor))
        answer: dict[str, Any] = {"id": self.id} if self.id else {}
        answer["model_name"], answer["model_version"] = model.name, model.version_text
        if response.parameters:
            answer["parameters"] = orjson.Fragment(parameters_json(response.parameters))
        answer["outputs"] = entries
        return orjson.dumps(answer), binary


def _raw_input(model: ModelInfo, body: Body) -> Tensor:
    """The whole body as the model's only input."""
    signature = model.signature
    if len(signature.inputs) != 1:
        raise ServingError(
            "Raw request must only have 1 input (found 1) to be deduced but got "
            f"{len(signature.inputs)} inputs in '{model.name}' model configuration"
        )
    (spec,) = signature.inputs.values()
    batch = (1,) if signature.max_rows else ()
    dims = spec.shape[len(batch) :]
    if dims.count(-1) > 1:
        raise ServingError(
            f"The shape of the raw input '{spec.name}' can not be deduced because there are more "
            f"than one variable-sized dimension in {shape_text(dims)}"
        )
    if spec.datatype == "BYTES":
        if dims != (1,):
            raise ServingError(
                f"For BYTE datatype raw input '{spec.name}', the model must have input shape [1]"
            )
        return spec.name, "BYTES", (*batch, 1), struct.pack("<I", len(body)) + body
    free = len(body) // (BY_NAME[spec.datatype].size * abs(math.prod(dims)))
    return spec.name, spec.datatype, (*batch, *(free if size < 0 else size for size in dims)), body
