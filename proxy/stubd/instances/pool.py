"""The stubs of one model, and the one loop that moves them toward what is wanted.

Every event only changes an `Instance` and then calls `_reconcile`. That holds for a crash, a
worn-out stub, a changed instance count, scaling and `stubd restart`. `_reconcile` alone starts
stubs and gives them seats at the dispatcher. A model that scales has all the instances that it may
need, and those that it does not need now are cold.

    a start ends well ──▶ _adopt: the new stub serves, and its predecessor retires
    a start fails ──────▶ the order's owner hears of it, or the restart policy sets a delay
    a stub retires ─────▶ it finishes its requests and sequences, runs `finalize`, and exits
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING

from stubd.base.errors import ServingError, StubDied
from stubd.base.faults import as_serving_error
from stubd.base.log import about, log
from stubd.base.tasks import once_a_turn, spawn
from stubd.instances.instance import HEALTHY, Instance, Order, State
from stubd.instances.instance_diff import Plan, changes, traits
from stubd.instances.launcher import import_model, initialize
from stubd.instances.model_files import ModelFiles, Review, notice_of
from stubd.instances.parents import Parents, lineage_of
from stubd.instances.restart_policy import RestartPolicy
from stubd.instances.retirement import Retirements
from stubd.scheduling.dispatcher import Dispatcher
from stubd.stubs.crashes import Crash
from stubd.stubs.stub import Stage, Stub
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.instances.stub_model import StubModel

# Requests wait this long for the successor of a stub that has reached MAX_REQUESTS. After that,
# and at once if the model is known to start slowly, the old stub serves them.
_PAUSE_SECONDS = 1.0
_SPARE_DELAY_SECONDS = 0.02  # a spare's first answer should not wait for a fork
_LONGEST_SHORTAGE_SECONDS = 0.5  # between tries, while the proxy lacks descriptors or memory


class InstancePool:
    def __init__(self, model: StubModel, files: ModelFiles) -> None:
        self.instances: list[Instance] = []
        self.files = files  # that every serving stub has loaded
        supervisor = model.supervisor
        self.dispatcher = Dispatcher(
            model, supervisor.settings, supervisor.limiter, supervisor.alarms, self._expects_stub
        )
        self.needs_attention = False  # call `admit` before each request
        self._model = model
        self._loop = asyncio.get_running_loop()
        self._arriving: list[Instance] = []  # they join `instances` once all of them are ready
        self._leaving: set[Instance] = set()  # and these are removed then
        self._retirements = Retirements(model, self.dispatcher)
        self._parents = Parents(model, self._retirements)
        self._reconcile_soon = once_a_turn(self._loop, self._reconcile)
        self._timer: asyncio.TimerHandle | None = None
        self._start_seconds = 0.0  # from the last fork until that stub was ready
        self._is_closed = False

    # What is wanted.

    async def resize(self, plan: Plan, count: int, imported: Stub | None = None) -> None:
        """Adds and removes instances, of which `count` serve and the others stay cold.

        If a new one cannot start, nothing changes.
        """
        leaving, places = changes(self.instances, plan)
        self._arriving = arriving = [Instance(*place) for place in places]
        self._leaving = gone = set(leaving)
        lacking = max(count - len(set(self.awake) - gone), 0)
        for instance in [each for each in arriving if each.serves][lacking:]:
            instance.absence = State.COLD
        try:
            for instance in arriving:
                if instance.serves:
                    instance.reservation = self.dispatcher.reserve(instance.placement)
            await self._order(_not_cold(arriving), imported=imported)
        except BaseException:
            self._arriving, self._leaving = [], set()
            await self._remove(arriving)
            raise
        self._arriving, self._leaving = [], set()
        self.instances = [each for each in self.instances if each not in gone] + arriving
        self.scale_to(count)
        await self._remove(leaving)

    async def restart(self, files: ModelFiles) -> Collection[int | str]:
        """Replaces every stub with one that loads `files`. Returns the sequences that it ended.

        With the files that are loaded, it goes one instance at a time. With others, every old stub
        stops taking requests when the first new one is ready, so that their answers never mix.
        """
        old = {instance: instance.stub for instance in _not_cold(self.instances)}
        old = old or {
            next(each for each in self.instances if each.serves): None
        }  # to try the files
        ended: list[int | str] = []
        for instance, stub in old.items():
            is_gone = instance not in self.instances or (stub and instance.state is State.COLD)
            if not is_gone and instance.stub is stub:
                await self._order([instance], files)
            elif others := [each for each in _not_cold(self.instances) if each.stub is None]:
                await self._order(others, keep_starts=True)
            if stub is not None:
                ended += await self._retirements.wait_for(stub)
        return ended

    def scale_to(self, count: int) -> None:
        """Wakes or retires instances until `count` serve. A retiring one finishes its sequences.

        At 0 every stub goes. The model stays healthy, and its next request starts one again.
        """
        serving = [instance for instance in self.instances if instance.serves]
        serving.sort(key=self._worth, reverse=True)
        unwanted = set(self.instances if serving and not count else serving[count:])
        for instance in self.instances:
            if instance in unwanted and instance.state is not State.COLD:
                self._cancel_start(instance)
                self._vacate(instance, State.COLD)
                instance.worn_out = instance.failure = None
                instance.policy = RestartPolicy()
            elif instance not in unwanted and instance.state is State.COLD:
                instance.absence, instance.changed_ns = State.STARTING, time.monotonic_ns()
        self._model.share_cores(count)
        self._reconcile()

    def renew_fixed_threads(self) -> None:
        """Replaces one stub whose ONNX Runtime or TensorFlow has another count's threads."""
        if any(instance.needs_stub for instance in self.instances):
            return
        for instance in self.instances:
            threads = instance.stub and instance.stub.facts["fixed_threads"]
            if threads not in (None, self._model.thread_count) and instance.placement.kind != "GPU":
                instance.worn_out = "scaled"
                self._reconcile()
                return

    def _worth(self, instance: Instance) -> tuple[bool, bool, int]:
        """Scaling keeps the instances for which this is highest."""
        seat = instance.stub and instance.stub.seat
        sequences = len(self.dispatcher.sequences_in(seat)) if seat else 0
        return instance.state is State.READY, instance.state is not State.COLD, sequences

    def admit(self) -> None:
        """Wakes a cold pool for a request, and refuses the request if no instance can start."""
        if self._is_cold:
            self.scale_to(1)
        if refusal := self._refusal():
            raise refusal

    def close(self) -> None:
        """Starts no further stub."""
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()
        for instance in *self.instances, *self._arriving:
            self._cancel_start(instance)
            self.dispatcher.cancel_reservation(instance.reservation)
            if instance.order is not None and not instance.order.outcome.done():
                instance.order.outcome.set_exception(self._gone())
        self._parents.keep_only()

    # What there is.

    @property
    def awake(self) -> list[Instance]:
        """The instances that get requests, or will once they have a stub."""
        return [instance for instance in _not_cold(self.instances) if instance.serves]

    @property
    def has_orders(self) -> bool:
        """Whether a load or a restart is waiting for stubs."""
        return bool(self._arriving) or any(instance.order for instance in self.instances)

    @property
    def _is_cold(self) -> bool:
        return not self.awake and any(instance.serves for instance in self.instances)

    def problem(self) -> str | None:
        serving = self.awake
        states = {instance.state for instance in serving}
        if states & HEALTHY or self._is_cold:
            return None
        if State.FAILED in states:
            return f"it cannot start: {next(each.failure for each in serving if each.failure)}"
        if State.UNRESPONSIVE in states:
            return "its stub does not answer"
        return "its stub is restarting" if serving else "all of its instances are passive"

    def _refusal(self) -> ServingError | None:
        if self._is_cold or any(each.state is not State.FAILED for each in self.awake):
            return None
        message = f"model '{self._model.name}' is unavailable: {self.problem()}"
        return ServingError(message, Code.UNAVAILABLE)

    def _gone(self) -> ServingError:
        message = f"model '{self._model.name}' was unloaded or reloaded meanwhile"
        return ServingError(message, Code.UNAVAILABLE)

    def _expects_stub(self) -> bool:
        may_grow = all(each.state is State.READY for each in self.awake)
        return any(
            may_grow if each.state is State.COLD else each.needs_stub
            for each in self.instances
            if each.serves and each.state is not State.FAILED
        )

    # The loop.

    def _reconcile(self) -> None:
        if self._is_closed:
            return
        now = self._loop.time()
        self._promote_spares(now)
        alarms = []
        for instance in self.instances:
            if instance.stub is not None and instance.serves:
                self._seat(instance, instance.stub, now)
                alarms.append(instance.paused_until)
        for instance in *self.instances, *self._arriving:
            if instance.needs_stub and instance.starting is None:
                if now >= instance.next_start or instance.order is not None:
                    instance.starting = spawn(self._start(instance))
                    instance.starting.add_done_callback(partial(self._on_start_ended, instance))
                else:
                    alarms.append(instance.next_start)
        refusal = self._refusal() if self.instances else None
        self._retire_needless_parents()
        self.needs_attention = self._is_cold or refusal is not None
        if refusal is not None:
            self.dispatcher.fail_waiting(refusal)
        if self._timer is not None:
            self._timer.cancel()
        if due := min((each for each in alarms if now < each < math.inf), default=None):
            self._timer = self._loop.call_later(max(due - now, 0.001), self._reconcile)

    def _retire_needless_parents(self) -> None:
        lineages = set()
        for instance in *self.instances, *self._arriving:
            if instance.state is not State.COLD:
                lineages.add(lineage_of(self.files, instance.placement))
            if instance.order is not None:
                lineages.add(lineage_of(instance.order.files or self.files, instance.placement))
        self._parents.keep_only(lineages)

    def _seat(self, instance: Instance, stub: Stub, now: float) -> None:
        if stub.seat is None:
            stub.take_seat(self.dispatcher, self.dispatcher.add_seat(instance.placement, stub))
        assert stub.seat is not None
        if stub.seat.is_open != (is_open := now >= instance.paused_until):
            self.dispatcher.set_open(stub.seat, is_open)

    def _promote_spares(self, now: float) -> None:
        """A ready spare takes over from an instance that cannot serve, which becomes the spare."""
        staying = [each for each in _not_cold(self.instances) if each not in self._leaving]
        spares = [each for each in staying if each.is_spare and each.state is State.READY]
        for instance in staying if spares else ():
            if spares and instance.serves and (instance.stub is None or instance.worn_out):
                place = traits(instance.placement)
                spares.remove(spare := min(spares, key=lambda s: traits(s.placement) != place))
                spare.is_spare, instance.is_spare = False, True
                instance.next_start = max(instance.next_start, now + _SPARE_DELAY_SECONDS)
                if instance.stub is not None:
                    self._vacate(instance, State.STARTING)

    # Starting.

    async def _order(
        self,
        instances: list[Instance],
        files: ModelFiles | None = None,
        imported: Stub | None = None,
        *,
        keep_starts: bool = False,
    ) -> None:
        """Waits until each instance has a new stub, and raises as soon as one cannot start."""
        if self._is_closed:
            raise self._gone()
        outcomes = []
        for instance in instances:
            if not keep_starts:
                self._cancel_start(instance)
            instance.order, imported = Order(self._loop.create_future(), files, imported), None
            outcomes.append(instance.order.outcome)
        self._reconcile()
        try:
            await asyncio.gather(*outcomes)
        finally:
            for instance in instances:
                if instance.order is not None and instance.order.files not in (None, self.files):
                    self._cancel_start(instance)
                instance.order = None

    def _cancel_start(self, instance: Instance) -> None:
        if instance.starting is not None and instance.starting is not asyncio.current_task():
            instance.starting.cancel()

    def _on_start_ended(self, instance: Instance, _task: asyncio.Task[None]) -> None:
        instance.starting = None
        self._reconcile_soon()

    async def _start(self, instance: Instance) -> None:
        order, began = instance.order, self._loop.time()

        def on_fork() -> None:
            nonlocal began
            began = self._loop.time()
            if instance.worn_out == "max_requests" and instance.paused_until:
                instance.paused_until = began + _PAUSE_SECONDS
                self._reconcile_soon()

        files, stub = (order.files or self.files, order.imported) if order else (self.files, None)
        predecessor = instance.stub or instance.previous
        may_be_in_the_way = predecessor is not None and predecessor.stage is not Stage.DEAD
        try:
            # The first load and a restart have just read the files, and there is nothing to check.
            # Nor is there for a fork of a parent that has been checked, which reads none of them.
            parent = self._parents.living(files, instance.placement)
            is_known = not self.instances or (parent is not None and parent.has_proven_fork)
            marks = None if is_known or files is not self.files else await files.read_marks()
            if marks is not None and instance.stub is not None and files.data_changed(marks):
                may_be_in_the_way = False  # a failure is then more likely the files' fault
            if self._model.limits.shares_weights:
                imported, stub = stub, None
                parent = await self._parents.ready(files, instance.placement, imported)
            if stub is None:
                stub, _ = await import_model(
                    self._model, instance.name, files.code, None, on_fork, parent
                )
            await initialize(stub, instance.placement)
            self._start_seconds = self._loop.time() - began
            spawns = stub.facts["spawns_workers"]
            reads = parent.reads if parent and not parent.has_proven_fork else stub.reads
            review = await files.review(marks, reads, spawns_workers=spawns)
        except BaseException as error:
            if stub is not None and stub.stage is Stage.READY:
                self._retirements.begin(stub)
            if not isinstance(error, Exception):
                raise
            rival = predecessor if may_be_in_the_way else None
            return await self._on_failed_start(instance, as_serving_error(error), rival)
        if review is not None:
            self._report(review)
        if files is not self.files or (review and review.replaced):
            self._replace_others(instance, files)
            self._parents.keep_only(parent=None if review and review.was_during_start else parent)
        if review and review.was_during_start:
            return self._retirements.begin(stub)  # and the loop starts another
        return self._adopt(instance, stub)

    def _report(self, review: Review) -> None:
        model = self._model
        if review.written:
            model.forget_answers()  # in case it was not the model that wrote them
        notice = notice_of(review, model.name)
        if notice and notice not in (model.notice or ""):
            model.notice = notice
            log.warning(f"model '{model.name}': {notice}")

    def _on_read(self, instance: Instance, stub: Stub) -> None:
        if stub is instance.stub and (review := self.files.review_late(stub.reads)):
            self._report(review)
            self._replace_others(None, self.files)  # this stub may have old files beside the new
            self._parents.keep_only()
            self._reconcile_soon()

    def _replace_others(self, first: Instance | None, files: ModelFiles) -> None:
        """A stub has read other files, so only that of `first` may go on taking requests."""
        cause = "files_changed" if files is self.files else "requested"
        if files is not self.files:
            self.files, self._model.notice = files, None
        for instance in *self.instances, *self._arriving:
            if instance is not first and instance.state is not State.COLD:
                self._cancel_start(instance)
                if instance.stub is not None:
                    self._vacate(instance, State.STARTING, is_hurried=cause == "requested")
                    instance.worn_out = cause
        self._model.forget_answers()

    def _adopt(self, instance: Instance, stub: Stub) -> None:
        order, instance.order = instance.order, None
        if cause := instance.worn_out or (order and instance.stub and "requested"):
            instance.restarts[cause] += 1
            instance.policy.died(worked=True, ready_seconds=0)
        self._vacate(instance, State.STARTING, is_hurried=order is not None)
        if instance.previous is not None and stub.stage is Stage.READY:
            log.info(f"ready again, as pid {stub.process.pid}", extra=about(instance.name))
        instance.stub, instance.failure, instance.worn_out = stub, None, None
        instance.paused_until, instance.changed_ns = 0.0, time.monotonic_ns()
        stub.on_crash = partial(self._on_crash, instance)
        stub.on_worn_out = partial(self._on_worn_out, instance, stub)
        stub.on_responsive = self._reconcile_soon
        stub.reads.on_added = partial(self._on_read, instance, stub)
        if stub.parent is not None and not stub.parent.has_proven_fork:
            stub.parent.has_proven_fork = True
            self._replace_orphans()
        if order is not None and not order.outcome.done():
            order.outcome.set_result(None)
        if stub.crash is not None:
            self._on_crash(instance, stub, stub.crash)
        else:
            self._reconcile()

    def _replace_orphans(self) -> None:
        """The forks of a parent that has died keep a second copy of the weights alive."""
        for instance in self.instances:
            parent = instance.stub and instance.stub.parent
            if parent and self._parents.living(self.files, instance.placement) not in (
                None,
                parent,
            ):
                instance.worn_out = instance.worn_out or "parent_lost"

    async def _on_failed_start(
        self, instance: Instance, error: ServingError, predecessor: Stub | None
    ) -> None:
        order, instance.order = instance.order, None
        if order is not None and not order.outcome.done():
            order.outcome.set_exception(error)
            instance.next_start = math.inf if instance in self._arriving else instance.next_start
            return
        is_shortage = error.code is Code.OVERLOADED
        if predecessor is not None and not is_shortage:
            # The old stub may hold a port, a lock or the memory that the new one needs.
            log.info(f"waiting for the old stub to end: {error}", extra=about(instance.name))
            if instance.stub is predecessor:
                self._vacate(instance, State.STARTING)
            await asyncio.wait([predecessor.exited])
            return
        instance.policy.failed_to_start(raised=not is_shortage and not isinstance(error, StubDied))
        delay = min(
            instance.policy.delay_seconds, _LONGEST_SHORTAGE_SECONDS if is_shortage else math.inf
        )
        log.error(f"cannot start: {error}; next try in {delay:g} s", extra=about(instance.name))
        instance.next_start, instance.paused_until = self._loop.time() + delay, 0.0
        self._note_failure(instance, error.message)

    # Losing a stub.

    def _on_crash(self, instance: Instance, stub: Stub, crash: Crash) -> None:
        instance.last_crash = crash
        if stub.seat is not None:
            self.dispatcher.remove_seat(stub.seat, crash.summary)
        if stub is instance.stub:
            ready_seconds = (time.monotonic_ns() - instance.changed_ns) / 1e9
            instance.policy.died(worked=stub.has_worked, ready_seconds=ready_seconds)
            instance.restarts[crash.cause.kind] += 1
            instance.next_start = self._loop.time() + instance.policy.delay_seconds
            instance.worn_out = None
            self._vacate(instance, State.RESTARTING)
            self._note_failure(instance, crash.summary)
            self._reconcile()

    def _on_worn_out(self, instance: Instance, stub: Stub, cause: str, reason: str) -> None:
        if stub is not instance.stub:
            return
        log.info(f"replacing the stub: {reason}", extra=about(instance.name))
        instance.worn_out = cause
        # More work would only make a stub that is too large grow, so that one never resumes.
        if stub.seat and (cause == "max_memory" or self._start_seconds < _PAUSE_SECONDS):
            instance.paused_until = math.inf
            self.dispatcher.set_open(stub.seat, False)  # at once: the dispatcher may be in mid-turn
        self._reconcile_soon()

    def _note_failure(self, instance: Instance, reason: str) -> None:
        if instance.policy.is_broken:
            instance.failure, instance.absence = reason, State.FAILED
        else:
            instance.absence = State.RESTARTING

    def _vacate(self, instance: Instance, absence: State, *, is_hurried: bool = False) -> None:
        """Leaves the instance with no stub. A living one retires."""
        instance.absence = absence
        if (stub := instance.stub) is not None:
            instance.stub, instance.previous, instance.changed_ns = None, stub, time.monotonic_ns()
            if stub.stage is not Stage.DEAD:
                self._retirements.begin(stub, is_hurried=is_hurried)

    async def _remove(self, instances: list[Instance]) -> None:
        stubs = [instance.stub for instance in instances if instance.stub is not None]
        starts = [instance.starting for instance in instances if instance.starting is not None]
        for instance in instances:
            self._cancel_start(instance)
            self._vacate(instance, State.COLD, is_hurried=True)
            if instance.order is not None and not instance.order.outcome.done():
                instance.order.outcome.set_result(None)  # a restart need not wait for this one
            self.dispatcher.cancel_reservation(instance.reservation)
        if pending := [*starts, *(stub.exited for stub in stubs)]:
            await asyncio.wait(pending)


def _not_cold(instances: list[Instance]) -> list[Instance]:
    return [instance for instance in instances if instance.state is not State.COLD]
