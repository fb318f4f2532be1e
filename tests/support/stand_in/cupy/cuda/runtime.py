"""The calls of CUDA's runtime that the proxy and the tests' models make."""

import os
import sys

from stand_in_device import (  # noqa: F401
    CUDARuntimeError,
    deviceSynchronize,
    free,
    getDevice,
    ipcGetMemHandle,
    malloc,
    memGetInfo,
    setDevice,
)

if os.environ.get("STAND_IN_HIDES_CUPY") == "server" and "stubd_stub" not in sys.modules:
    raise ImportError("not installed")
