"""Keeps an exception's text from the clients of a batch, since it may quote one client's data."""

import os

from stubd_stub.api.logger import Logger
from stubd_stub.tracebacks import model_traceback


def log_and_withhold(error: BaseException, request_count: int, prefix: str = "") -> str:
    """Logs the exception under a new id. Returns a message with its type and that id only."""
    error_id = os.urandom(4).hex()
    Logger.log_error(f"{prefix}(error {error_id}) {model_traceback(error)}")
    return (
        f"{prefix}{type(error).__name__} in a batch of {request_count} requests. Its text is "
        f"in the server's log, under error {error_id}"
    )
