"""`GET /docs`: Swagger UI, from the package swagger-ui-py, over `/openapi.json`.

The page and its files name no model, so they need no key. The page asks for one if the server does.
"""

from __future__ import annotations

from pathlib import Path

from stubd.base.packages import package_folder
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.encoding import reply_encoded
from stubd.protocols.http.head import Body, Head, HttpError
from stubd.protocols.http.large_json import in_steps

_HERE = Path(__file__).parent
_VIEWER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
_FIELDS = (
    b"Content-Type: text/%b; charset=utf-8\r\n"
    b"Content-Security-Policy: default-src 'self'; img-src 'self' data: blob:; "
    b"style-src 'self' 'unsafe-inline'; frame-ancestors 'none'\r\n"
)
_TYPES = {".html": b"html", ".js": b"javascript", ".css": b"css"}


def docs_page(connection: HttpConnection, head: Head, body: Body) -> None:
    name = head.arguments["file"]
    if not name and head.target.partition(b"?")[0].endswith(b"/"):
        return connection.reply(308, b"Location: ../docs\r\n")  # the page's links are relative
    if name in _VIEWER_FILES:
        path = package_folder("swagger_ui") / "static" / name
    elif name in ("", "docs.js"):
        path = _HERE / (name or "docs.html")
    else:
        raise HttpError("Not Found", 404)
    fields = _FIELDS % _TYPES[path.suffix]
    return in_steps(connection, reply_encoded(connection, head, fields, path.read_bytes()))
