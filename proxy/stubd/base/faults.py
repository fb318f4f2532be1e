"""Turns the proxy's own trouble into an error for the one request that met it."""

import errno
import os

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd_shm.codes import Code

_SHORTAGES = dict.fromkeys([errno.EMFILE, errno.ENFILE], "file descriptors")
_SHORTAGES |= {errno.ENOMEM: "memory", errno.ENOSPC: "space"}


def as_serving_error(error: Exception) -> ServingError:
    """Returns the error to give a client for an exception. A bug's details go to the log only."""
    if isinstance(error, ServingError):
        return error
    if isinstance(error, MemoryError):
        return ServingError("the server is out of memory", Code.OVERLOADED)
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        lacking, reason = _SHORTAGES[error.errno], os.strerror(error.errno)
        return ServingError(f"the server is short of {lacking}: {reason}", Code.OVERLOADED)
    if isinstance(error, RuntimeError) and error.args == ("can't start new thread",):
        return ServingError("the server is short of memory or threads", Code.OVERLOADED)
    log.error("internal error while handling a request", exc_info=error)
    return ServingError("internal error; the server's log has the details", Code.INTERNAL)
