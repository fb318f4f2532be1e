"""grpc.health.v1, which Kubernetes and load balancers ask.

As in Triton, the answer is the server's readiness, whichever service is named.
"""

from __future__ import annotations

import asyncio

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from stubd.base.errors import shutting_down
from stubd.base.faults import as_serving_error
from stubd.base.schemas import Message
from stubd.protocols.frontend import Frontend
from stubd.protocols.grpc.control import Fields, UnaryRpc, unary

_CHECK_SECONDS = 0.5


async def _check(frontend: Frontend, request: Message) -> Fields:
    return {"status": "SERVING" if await frontend.gateway.control("is_ready") else "NOT_SERVING"}


class _Watch(UnaryRpc):
    """A call that takes one message, and answers again whenever the status changes."""

    request_class = HealthCheckRequest
    _told: Fields | None = None

    async def answer(self, request: Message) -> None:
        frontend = self.connection.frontend
        try:
            while not self.is_finished and frontend.patience is None:
                self._tell(await _check(frontend, request))
                await asyncio.sleep(_CHECK_SECONDS)
            self.wind_down()
        except Exception as error:
            self.fail(as_serving_error(error))

    def wind_down(self) -> None:
        self._tell({"status": "NOT_SERVING"})
        self.fail(shutting_down())

    def _tell(self, status: Fields) -> None:
        if status != self._told:
            self._told = status
            self.send([HealthCheckResponse(**status).SerializeToString()])


METHODS = {
    "/grpc.health.v1.Health/Check": unary(HealthCheckRequest, HealthCheckResponse, _check),
    "/grpc.health.v1.Health/Watch": _Watch,
}
