"""Who may make an HTTP request: which sites' pages (--cors-origin), and with which keys."""

from __future__ import annotations

import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from stubd.base.api_keys import ApiKeys, no_valid_key
from stubd.base.origins import normal_origin
from stubd.protocols.frontend import Frontend
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Body, Handler, Head, HttpError
from stubd_shm.messages import INLINE_BYTES

_CHALLENGE = b"WWW-Authenticate: Bearer\r\n"
_ALLOWED = (
    b"Access-Control-Allow-Origin: %b\r\nAccess-Control-Expose-Headers: *\r\nVary: Origin\r\n"
)
_PREFLIGHT = (
    b"Access-Control-Allow-Methods: GET, HEAD, POST\r\nAccess-Control-Allow-Headers: %b\r\n"
    b"Access-Control-Max-Age: 600\r\n"
)


def check_origin(frontend: Frontend, head: Head) -> Handler | None:
    """For a request with an Origin header. Raises a refusal, or gives a preflight's handler.

    A browser sends any page's POST without asking first, and only hides the answer from the page.
    So leaving out the CORS headers would not keep a page from unloading a model.
    """
    origin, allowed = head.headers[b"origin"], frontend.settings.cors_origin
    text = origin.decode("latin-1")
    if "*" in allowed or normal_origin(text) in map(normal_origin, allowed):
        head.answer_fields, head.is_usual = _ALLOWED % origin, False
        return _preflight if head.method == b"OPTIONS" else None
    if head.method in (b"GET", b"HEAD") or _is_own_page(text, head):
        return None
    raise HttpError(
        f"pages of {text} may not call this server. To allow them, start it with --cors-origin.",
        403,
    )


def _is_own_page(origin: str, head: Head) -> bool:
    """Whether the request comes from a page such as /docs.

    Origin and Host also agree when a hostile site has pointed its own name at this server (DNS
    rebinding), so the name must be one that nobody else controls. Browsers send Sec-Fetch-Site
    only to localhost and over TLS, where that cannot happen.
    """
    if head.headers.get(b"sec-fetch-site") == b"same-origin":
        return True
    with suppress(ValueError):
        url = urlsplit(origin)
        if url.netloc.lower() == head.headers.get(b"host", b"").decode("latin-1").lower():
            if url.hostname not in ("localhost", socket.gethostname().lower()):
                ipaddress.ip_address(url.hostname or "")
            return True
    return False


def _preflight(connection: HttpConnection, head: Head, body: Body) -> None:
    connection.reply(200, _PREFLIGHT % head.headers.get(b"access-control-request-headers", b"*"))


def needing_key(keys: ApiKeys, handler: Handler, head: Head) -> Handler:
    """Wraps a handler. The key is checked for each request, since heads outlive keys in a cache."""
    if (head.length > INLINE_BYTES or head.is_chunked) and not _has_key(keys, head):
        raise _unauthorized()  # before a stranger's body takes any memory

    def guarded(connection: HttpConnection, head: Head, body: Body) -> None:
        if not _has_key(keys, head):
            raise _unauthorized()
        handler(connection, head, body)

    return guarded


def _has_key(keys: ApiKeys, head: Head) -> bool:
    return keys.accepts(head.headers.get(b"authorization", b""))


def _unauthorized() -> HttpError:
    return HttpError(no_valid_key().message, 401, _CHALLENGE)
