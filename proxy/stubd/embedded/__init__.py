"""The Python API: a server inside the caller's process, with real stubs and no ports."""

import sys

if sys.platform != "linux":
    raise ImportError("stubd.Server runs only on Linux. Use a container or VM.")

from stubd.base.errors import ServingError
from stubd.embedded.arrays import Result
from stubd.embedded.server import Server
from stubd.embedded.stream import Stream
from stubd_shm.codes import Code

__all__ = ["Code", "Result", "Server", "ServingError", "Stream"]
