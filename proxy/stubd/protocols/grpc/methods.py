"""Which method a call is for, and all else that follows from its headers."""

from __future__ import annotations

import base64
import re
from contextlib import suppress

from stubd.base.errors import ServingError
from stubd.base.schemas import service_pb
from stubd.protocols.frontend import Frontend, check_key, forwarded
from stubd.protocols.grpc import control
from stubd.protocols.grpc.header_blocks import Headers
from stubd.protocols.grpc.infer import StreamInfer, UnaryInfer
from stubd.protocols.grpc.rpc import Rpc
from stubd_shm.codes import Code

_SERVICE = "/inference.GRPCInferenceService/"
# By method: its API as --grpc-restricted-protocol names it, and what answers it.
_METHODS: dict[str, tuple[str, type[Rpc]]] = {
    f"{_SERVICE}ModelInfer": ("inference", UnaryInfer),
    f"{_SERVICE}ModelStreamInfer": ("inference", StreamInfer),
}
for _name, (_api, _method) in control.METHODS.items():
    _classes = getattr(service_pb, f"{_name}Request"), getattr(service_pb, f"{_name}Response")
    _METHODS[_SERVICE + _name] = _api, control.unary(*_classes, _method)

_GRPC = b"content-type", b"application/grpc"
_CONTENT_TYPE = re.compile(rb"application/grpc(?:[+;].*)?", re.IGNORECASE)
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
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

    def __init__(self, frontend: Frontend, fields: Headers) -> None:
        settings = frontend.settings
        self.headers = headers = dict(fields)
        pattern = settings.grpc_header_forward_pattern
        self.forwarded = forwarded(map(_decoded, fields), pattern)
        self.encoding = headers.get(b"grpc-encoding", b"identity")
        self.errors_end_stream = headers.get(b"triton_grpc_error", b"").lower() == b"true"
        timeout = _TIMEOUT.fullmatch(headers.get(b"grpc-timeout", b""))
        self.timeout = int(timeout[1]) * _SECONDS[timeout[2]] if timeout else None
        path = headers.get(b":path", b"").decode("latin-1")
        api, self.rpc_class = _METHODS.get(path) or _standard_method(path)
        self.keys = None if api == "health" else frontend.keys  # each call checks its own
        compresses = api == "inference" and b"gzip" in headers.get(b"grpc-accept-encoding", b"")
        level = settings.grpc_infer_response_compression_level
        self.compression_level = _COMPRESSION_LEVELS[level] if compresses else 0
        # Never one that was raised: this is remembered, and a traceback would keep a whole read.
        self.refusal = None if api else ServingError(f"unknown method {path}", Code.UNSUPPORTED)
        try:
            check_key(settings.grpc_restricted_protocol.get(api), headers, "triton-grpc-protocol-")
        except ServingError as error:
            # Triton's clients know a restricted protocol by this code.
            self.refusal = ServingError(error.message, Code.UNAVAILABLE)
        # With status 200, a client that does not speak gRPC would take these for a success.
        self.refusal_head: Headers | None = None
        method = headers.get(b":method")  # every HTTP client sends one
        if method and method != b"POST":
            self.refusal = ServingError("a gRPC call must be a POST", Code.INTERNAL)
            self.refusal_head = (b":status", b"405"), (b"allow", b"POST"), _GRPC
        elif method and not _CONTENT_TYPE.fullmatch(headers.get(b"content-type", b"")):
            self.refusal = ServingError("the content-type must be application/grpc")
            self.refusal_head = (b":status", b"415"), _GRPC


def _decoded(field: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    """Decodes binary metadata, which is base64, with or without padding, and may be a list.

    A parameter is text, so a byte that is not UTF-8 is spelled out, as in `\\xff`.
    """
    name, value = field
    if name.endswith(b"-bin"):
        with suppress(ValueError):
            items = [each.strip().rstrip(b"=") for each in value.split(b",")]
            padded = (each + b"=" * (-len(each) % 4) for each in items)
            data = b",".join(base64.b64decode(each, validate=True) for each in padded)
            value = data.decode(errors="backslashreplace").encode()
    return name, value
