"""Reads the TLS files that `stubd infer` is given."""

from __future__ import annotations

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from stubd.base.errors import ServingError


class Tls(NamedTuple):
    root_cert: str | None
    client_cert: str | None
    client_key: str | None

    def credentials(self) -> Any:
        """gRPC's only word on a bad file is that it cannot connect, so `ssl` tries each first."""
        root, cert, key = (each and Path(each).expanduser() for each in self)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        pems = {}
        if root:
            with _reading(f"--root-cert {root}", "a PEM certificate"):
                context.load_verify_locations(root)
                pems["root_certificates"] = root.read_bytes()
        if cert:
            subject = f"--client-cert {cert}" + (f" with --client-key {key}" if key else "")
            with _reading(subject, "a PEM certificate and its unencrypted key"):
                context.load_cert_chain(cert, key or None, password=b"")
                pems["certificate_chain"] = cert.read_bytes()
                pems["private_key"] = (key or cert).read_bytes()
        elif key:
            raise ServingError("--client-key needs --client-cert")
        return grpc.ssl_channel_credentials(**pems)


@contextmanager
def _reading(subject: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise ServingError(f"{subject} is not {wanted}") from None
    except OSError as error:
        raise ServingError(f"cannot read {subject}: {error.strerror}") from None
