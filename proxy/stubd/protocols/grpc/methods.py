"""Which method a call is for, and all else that follows from its headers."""

from __future__ import annotations

import base64
import re
from contextlib import suppress

from stubd.base.errors import ServingError
from stubd.base.schemas import service_pb
from stubd.inference.envelope import Parameters
from stubd.protocols.frontend import Frontend, check_key, forwarded
from stubd.protocols.grpc import control
from stubd.protocols.grpc.header_blocks import Fields, Headers
from stubd.protocols.grpc.infer import StreamInfer, UnaryInfer
from stubd.protocols.grpc.rpc import Rpc
from stubd_shm.codes import Code

_SERVICE = b"/inference.GRPCInferenceService/"
# By method: its API as --grpc-restricted-protocol names it, and what answers it.
_METHODS: dict[bytes, tuple[str, type[Rpc]]] = {
    _SERVICE + b"ModelInfer": ("inference", UnaryInfer),
    _SERVICE + b"ModelStreamInfer": ("inference", StreamInfer),
}
for _name, (_api, _method) in control.METHODS.items():
    _classes = getattr(service_pb, f"{_name}Request"), getattr(service_pb, f"{_name}Response")
    _METHODS[_SERVICE + _name.encode()] = _api, control.unary(*_classes, _method)

_GRPC = b"content-type", b"application/grpc"
_CONTENT_TYPE = re.compile(rb"application/grpc(?:[+;].*)?", re.IGNORECASE)
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_NANOSECONDS = {b"H": 3600 * 10**9, b"M": 60 * 10**9, b"S": 10**9, b"m": 10**6, b"u": 1000, b"n": 1}
_COMPRESSION_LEVELS = {"none": 0, "low": 1, "medium": 6, "high": 9}


def _standard_method(path: str) -> tuple[str, type[Rpc]]:
    """Finds a method of health or reflection. Importing those on first use keeps starts short."""
    if path.startswith("/grpc."):
        from stubd.protocols.grpc import health, reflection

        if path in health.METHODS:
            return "health", health.METHODS[path]
        if path in reflection.METHODS:
            return "metadata", reflection.METHODS[path]
    return "", Rpc


class Metadata:
    """What a call's headers mean. Calls with the same block of headers share one."""

    __slots__ = (
        "compression_level",
        "forwarded",
        "headers",
        "keys",
        "refusal",
        "refusal_head",
        "rpc_class",
        "timeout_ns",
    )

    def __init__(self, frontend: Frontend, fields: Fields) -> None:
        settings = frontend.settings
        self.headers = headers = {name: value for name, value, _ in fields}
        self.forwarded: Parameters | None = None
        if pattern := settings.grpc_header_forward_pattern:
            self.forwarded = forwarded(map(_decoded, fields), pattern)
        timeout = _TIMEOUT.fullmatch(headers.get(b"grpc-timeout", b""))
        self.timeout_ns = int(timeout[1]) * _NANOSECONDS[timeout[2]] if timeout else None
        path = headers.get(b":path", b"")
        api, self.rpc_class = _METHODS.get(path) or _standard_method(path.decode("latin-1"))
        self.keys = None if api == "health" else frontend.keys  # each call checks its own
        self.compression_level = level = _COMPRESSION_LEVELS[
            settings.grpc_infer_response_compression_level
        ]
        if level and not (
            api == "inference" and b"gzip" in headers.get(b"grpc-accept-encoding", b"")
        ):
            self.compression_level = 0
        # Never one that was raised: this is remembered, and a traceback would keep a whole read.
        self.refusal: ServingError | None = None
        if not api:
            self.refusal = ServingError(
                f"unknown method {path.decode('latin-1')}", Code.UNSUPPORTED
            )
        elif api in settings.grpc_restricted_protocol:
            try:
                check_key(settings.grpc_restricted_protocol[api], headers, "triton-grpc-protocol-")
            except ServingError as error:
                # Triton's clients know a restricted protocol by this code.
                self.refusal = ServingError(error.message, Code.UNAVAILABLE)
        # With status 200, a client that does not speak gRPC would take these for a success.
        self.refusal_head: Headers | None = None
        method, content_type = headers.get(b":method"), headers.get(b"content-type", b"")
        if method and method != b"POST":  # every HTTP client sends one
            self.refusal = ServingError("a gRPC call must be a POST", Code.INTERNAL)
            self.refusal_head = (b":status", b"405"), (b"allow", b"POST"), _GRPC
        elif method and content_type != _GRPC[1] and not _CONTENT_TYPE.fullmatch(content_type):
            self.refusal = ServingError("the content-type must be application/grpc")
            self.refusal_head = (b":status", b"415"), _GRPC

    @property
    def encoding(self) -> bytes:
        return self.headers.get(b"grpc-encoding", b"identity")

    @property
    def errors_end_stream(self) -> bool:
        return self.headers.get(b"triton_grpc_error", b"").lower() == b"true"


def _decoded(field: tuple[bytes, bytes, bool]) -> tuple[bytes, bytes]:
    """Decodes binary metadata, which is base64, with or without padding, and may be a list.

    A parameter is text, so a byte that is not UTF-8 is spelled out, as in `\\xff`.
    """
    name, value, _ = field
    if name.endswith(b"-bin"):
        with suppress(ValueError):
            items = [each.strip().rstrip(b"=") for each in value.split(b",")]
            padded = (each + b"=" * (-len(each) % 4) for each in items)
            data = b",".join(base64.b64decode(each, validate=True) for each in padded)
            value = data.decode(errors="backslashreplace").encode()
    return name, value
