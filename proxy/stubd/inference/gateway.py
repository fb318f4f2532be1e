"""The one way into a model, for HTTP, gRPC, `stubd.Server`, BLS calls and ensemble steps.

Models are named by text and described by values that can be pickled, and no method takes or returns
a model. So a gateway may stand for models that run in another process. server/gateway.py has the
one for this process, which notes on a request where it is: callers must not read `served_by` or
`holder`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from stubd.inference.budget import Budget
from stubd.inference.request import Request
from stubd.inference.signature import Signature

# Each is a method of `Controls`, in server/controls.py, which gives its arguments.
Operation = Literal[
    "index",
    "is_model_ready",
    "is_ready",
    "load_model",
    "log_settings",
    "metrics",
    "model_config",
    "model_metadata",
    "server_metadata",
    "statistics",
    "trace_settings",
    "unload_model",
    "wait_for_model",
]


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a caller may know of one loaded version of a model."""

    name: str
    version: int
    version_text: str
    revision: int  # unique in the server; a new one means that the model's answers may differ
    signature: Signature
    decoupled: bool  # it may give any number of responses to a request
    labels: dict[str, list[str]]  # the class names of each output that has them
    parameters: dict[str, str]  # of its config
    may_be_cached: bool  # False if its answers can change with no new revision
    takes_device_inputs: bool  # inputs that are on a GPU stay there


class Gateway(Protocol):
    """An empty `version` means the highest. A model in the caller's `namespace` comes first."""

    budget: Budget

    def describe(self, name: str, version: str = "", namespace: str = "") -> ModelInfo | None:
        """Returns None while the model is still loading, and raises if there is no such model.

        `control("wait_for_model", name, version)` waits for the description instead.
        """

    def problem(self, name: str, version: str = "", namespace: str = "") -> str | None:
        """Why a model cannot run a request right now, or None if it can."""

    def submit(self, request: Request, name: str, version: str = "", namespace: str = "") -> None:
        """Sends a request to a model, as soon as that has loaded.

        This never raises. The request gets exactly one final response, which may be a refusal and
        may come before this returns. `request.cancel()` ends it early, wherever it then is.
        """

    async def control(self, operation: Operation, *arguments: Any) -> Any:
        """Runs anything but inference. The arguments and the result are plain values."""
