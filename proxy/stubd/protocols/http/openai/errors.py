"""Errors in OpenAI's form."""

from __future__ import annotations

import orjson

from stubd.base.errors import ServingError
from stubd.protocols.http.head import HttpError
from stubd.protocols.status import HTTP_STATUS, shortened


class FieldError(HttpError):
    """A refusal that names a member of the request, and has one of OpenAI's codes."""

    def __init__(
        self, param: str, message: str, reason: str = "invalid_value", status: int = 400
    ) -> None:
        super().__init__(message, status)
        self.param, self.reason = param, reason


def openai_error(error: ServingError) -> bytes:
    status = error.status if isinstance(error, HttpError) else HTTP_STATUS[error.code]
    param, reason = None, "invalid_api_key" if status == 401 else None
    if isinstance(error, FieldError):
        param, reason = error.param, error.reason
    described = {
        "message": shortened(error.message).encode(errors="replace").decode(),
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": param,
        "code": reason,
    }
    return orjson.dumps({"error": described})
