"""The one way into a model, for HTTP, gRPC, `stubd.Server`, BLS calls and ensemble steps.

Models are named by text and described by values that can be pickled, and no method takes or returns
a model. server/gateway.py has the gateway of the process that has the models, and
front_ends/remote_gateway.py has a front end's. A gateway notes on a request where it is: callers
must not read `served_by` or `holder`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from stubd.inference.budget import Budget
from stubd.inference.parcel import Parcel
from stubd.inference.request import Request
from stubd.inference.signature import Signature

# Each is a method of `Controls`, in server/controls.py, which gives its arguments.
Operation = Literal[
    "index",
    "is_live",
    "is_model_ready",
    "is_ready",
    "load_model",
    "log_settings",
    "metrics",
    "model_config",
    "model_metadata",
    "region_status",
    "register_cuda_region",
    "register_region",
    "server_metadata",
    "statistics",
    "trace_settings",
    "unload_model",
    "unregister_region",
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
    takes_packed: bool  # a front end may check and pack its requests; see `Request.packed`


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

    def when_queued(self, action: Callable[[], object]) -> None:
        """Calls `action` once no later request can overtake those submitted so far."""

    async def control(self, operation: Operation, *arguments: Any) -> Any:
        """Runs anything but inference. The arguments and the result are plain values."""


class CoreGateway(Gateway, Protocol):
    """The gateway of the process that has the models, as its front ends see it."""

    def submit_parcel(self, parcel: Parcel, name: str, version: str) -> int:
        """Says how many of its first requests the model has taken. The rest are for `submit`."""

    def lendable(self, name: str, version: str) -> object:
        """The loaded model, unless the server is one in which no front end may copy an ensemble."""
