"""Where the upstream Triton is, and what every call to it carries."""

from __future__ import annotations

import re
import ssl

from stubd.base.errors import ServingError
from stubd.base.settings import Settings
from stubd.protocols.grpc.header_blocks import Headers
from stubd_shm.codes import Code

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


def split_address(address: str, flag: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if found is None or not 0 < int(found[3]) < 1 << 16:
        raise ServingError(f"invalid value {address!r} for {flag}: expected HOST:PORT")
    return found[1] or found[2], int(found[3])


class Endpoint:
    def __init__(self, settings: Settings) -> None:
        self.address = settings.upstream
        self.host, self.port = split_address(self.address, "--upstream")
        self.tls = _tls(settings)
        self._fields = [
            (b":method", b"POST"),
            (b":scheme", b"https" if self.tls else b"http"),
            (b":authority", self.address.encode()),
            (b"content-type", b"application/grpc"),
            (b"te", b"trailers"),
            *(_header(name, value) for name, value in settings.upstream_header.items()),
        ]

    def headers(self, method: str) -> Headers:
        return (b":path", f"/inference.GRPCInferenceService/{method}".encode()), *self._fields

    def unavailable(self, reason: str) -> ServingError:
        message = f"the upstream Triton at {self.address} is unavailable: {reason}"
        return ServingError(message, Code.UNAVAILABLE)


def _header(name: str, value: str) -> tuple[bytes, bytes]:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name) or not re.fullmatch(r"[ -~]+", value):
        raise ServingError(
            "invalid value for --upstream-header: a name has letters, digits and any of _.- and "
            "a value is printable ASCII"
        )
    return name.lower().encode(), value.strip().encode()


def _tls(settings: Settings) -> ssl.SSLContext | None:
    """Naming a PEM file turns TLS on, because ignoring it would send tensors in the clear."""
    root, certificate = settings.upstream_root_cert, settings.upstream_client_cert
    key = settings.upstream_client_key
    if not (settings.upstream_use_ssl or root or certificate or key):
        return None
    if key and not certificate:
        raise ServingError("--upstream-client-key needs --upstream-client-cert")
    flag = f"--upstream-root-cert={root}"
    try:
        context = ssl.create_default_context(cafile=root)
        if certificate:
            flag = f"--upstream-client-cert={certificate} with its key"
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ServingError(f"cannot use {flag}: {error}") from None
    context.set_alpn_protocols(["h2"])
    return context
