"""A model of Triton's, as a request that names no version sees it."""

from __future__ import annotations

from collections import OrderedDict, deque
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, cast

from stubd.base.errors import ServingError
from stubd.inference.envelope import SEQUENCE_END, SEQUENCE_START
from stubd.inference.model import Model
from stubd.inference.request import Request
from stubd.upstream import codec

if TYPE_CHECKING:
    from stubd.upstream.connection import Upstream
    from stubd.upstream.model import UpstreamModel
    from stubd.upstream.streams import StreamCall
    from stubd.upstream.unary import UnaryCall

_SPARE_IDLE_SECONDS = 60  # Triton ends an idle sequence late, never early


class LatestVersion(Model):
    """Lets Triton choose the version, because this server's list may be a second old.

    The newest version that is known checks and forwards the request. If the answer names another
    version, `note_version` moves the request to that one. One sequence can thus pass through
    several versions, so the order of its requests is kept here.
    """

    newest: UpstreamModel
    may_be_cached = False

    def __init__(self, upstream: Upstream, name: str) -> None:
        super().__init__(name, 0, Path())
        self._upstream = upstream
        self._revision_followed = 0
        self.requests: set[Request] = set()  # under way, and naming no version
        self.streams: dict[int | str, StreamCall] = {}  # by sequence
        self.waiting: dict[int | str, deque[UnaryCall]] = {}  # by sequence, behind one under way
        # By sequence: the version that has its state, and when it last answered. Oldest first.
        self._sequence_owners: OrderedDict[int | str, tuple[UpstreamModel, float]] = OrderedDict()

    def follow(self, newest: UpstreamModel) -> bool:
        """Takes on the newest version's config, and says whether that is a change."""
        if self._revision_followed == newest.info.revision:
            return False
        self._revision_followed = newest.info.revision
        self.newest, self.version, self.version_text = newest, newest.version, newest.version_text
        self.config, self.signature, self.labels = newest.config, newest.signature, newest.labels
        self.decoupled, self.takes_device_inputs = newest.decoupled, newest.takes_device_inputs
        self._target = codec.request_start(self.name, "", streams=self.decoupled)
        self.revise()
        return True

    def infer(self, request: Request) -> None:
        model = self._sequence_owner(request) if request.envelope.correlation_id else None
        self.requests.add(request)
        try:
            (model or self.newest).infer(request)
        except Exception:
            self.requests.discard(request)
            raise

    _run = infer

    def target_for(self, request: Request) -> bytes:
        if sequence := request.envelope.correlation_id:
            if owner := self._sequence_owner(request):
                return owner.target
            self._sequence_owners.pop(sequence, None)  # of an earlier sequence with this id
        return self._target

    def note_version(self, request: Request, version: str) -> None:
        """Notes which version has answered a request."""
        if request not in self.requests:
            return  # the request named its version, or has been cancelled
        model = cast("UpstreamModel", request.served_by)
        if version != model.version_text and version.isdecimal():
            other = self._upstream.version_of(self, int(version))
            model.hand_over(request, other)
            model = other
        sequence = request.envelope.correlation_id
        if sequence and model.config.HasField("sequence_batching"):
            now, owners = monotonic(), self._sequence_owners
            owners[sequence] = model, now
            owners.move_to_end(sequence)
            idle_seconds = self.config.sequence_batching.max_sequence_idle_microseconds / 1e6
            while next(iter(owners.values()))[1] < now - idle_seconds - _SPARE_IDLE_SECONDS:
                owners.popitem(last=False)
            if request.envelope.flags & SEQUENCE_END:
                del owners[sequence]

    def problem(self) -> str | None:
        return self.newest.problem()

    async def is_ready(self) -> bool:
        return await self._upstream.is_ready(self.name, "")

    def abort(self, error: ServingError) -> None:
        for request in list(self.requests):
            request.cancel(error)

    def _sequence_owner(self, request: Request) -> UpstreamModel | None:
        owner = self._sequence_owners.get(request.envelope.correlation_id)
        return owner[0] if owner and not request.envelope.flags & SEQUENCE_START else None
