"""Which models are loaded: who waits for room, who makes it, and when an idle one goes.

Every event ends in `_settle`, which never waits, so each decision sees one consistent state.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Generic, Protocol, TypeVar

from appliance.backends.llama.fitting import Capacity, Demand, Grant, fewest_to_free, grant_for
from appliance.protocol.base import now
from appliance.protocol.errors import Problem

log = logging.getLogger(__name__)


class Runner(Protocol):
    ended: asyncio.Event

    async def stop(self) -> None: ...


R = TypeVar("R", bound=Runner)
Start = Callable[[Grant], Awaitable[R]]


@dataclass(eq=False)
class Slot(Generic[R]):
    """A model from the start of its load until its memory is free again."""

    demand: Demand
    size: int
    context: int
    keep_alive: float
    runner: R | None = None
    fault: Problem | None = None
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once there is a runner or a fault."""
    users: int = 0
    asked_for: bool = False
    last_use: int = 0
    leaving: str | None = None
    """Why it takes no more requests."""
    expires_at: datetime | None = None
    timer: asyncio.TimerHandle | None = None
    life: asyncio.Task[None] = field(init=False)


@dataclass(eq=False)
class _Waiter(Generic[R]):
    demand: Demand
    start: Start[R]
    is_request: bool = True
    """False for the return of a pinned model, which nobody waits for."""
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    slot: Slot[R] | None = None
    refusal: Problem | None = None
    awaits: list[Slot[R]] = field(default_factory=list)
    """The models whose room it is waiting for. They take no new requests meanwhile."""


class Residency(Generic[R]):
    def __init__(self, capacity: Callable[[], Capacity], idle_seconds: float) -> None:
        self.slots: dict[str, Slot[R]] = {}
        self._capacity = capacity
        self._idle_seconds = idle_seconds
        self._queue: list[_Waiter[R]] = []
        self._uses = itertools.count(1)
        self._closed = False

    @asynccontextmanager
    async def lease(
        self, demand: Demand, start: Start[R], keep_alive: float | None = None
    ) -> AsyncIterator[R]:
        """The loaded model, which stays loaded until the block ends."""
        waiter = _Waiter(demand, start)
        self._queue.append(waiter)
        try:
            self._settle()
            await waiter.answered.wait()
            if not (slot := waiter.slot):
                raise waiter.refusal or _shutting_down()
            if keep_alive is not None:
                slot.keep_alive = keep_alive
            await slot.ready.wait()
            if not slot.runner:
                raise Problem.from_details((slot.fault or _shutting_down()).details())
            yield slot.runner
        finally:
            if waiter.slot:
                waiter.slot.users -= 1
                self._rest(waiter.slot)
            elif waiter in self._queue:
                self._queue.remove(waiter)
            self._settle()

    def is_wanted(self, model: str) -> bool:
        """Whether a request is using the model or waiting for it."""
        slot = self.slots.get(model)
        return bool(slot and slot.users) or any(w.demand.model == model for w in self._queue)

    def dismiss(self, slot: Slot[R], reason: str) -> None:
        """Have a model unloaded once its running requests have ended."""
        slot.leaving = slot.leaving or reason
        self._settle()

    async def unload(self, model: str) -> None:
        if slot := self.slots.get(model):
            self.dismiss(slot, "asked to")
            await asyncio.wait([slot.life])

    async def close(self) -> None:
        self._closed = True
        self._settle()
        if lives := [slot.life for slot in self.slots.values()]:
            await asyncio.wait(lives)

    def _settle(self) -> None:
        held: list[Slot[R]] = []
        blocked = False  # Loads go in order, so that a large model is not overtaken for ever.
        for waiter in list(self._queue):
            slot = self.slots.get(waiter.demand.model)
            if waiter.answered.is_set():
                continue
            if self._closed:
                self._answer(waiter)
            elif slot:
                self._join(waiter, slot, held)
            elif not blocked:
                blocked = not self._find_room(waiter)
                held = waiter.awaits if blocked else []
        for slot in self.slots.values():
            if self._closed:
                slot.leaving = "the service stops"
            if slot.leaving and (self._closed or not slot.users) and not slot.life.cancelling():
                slot.life.cancel()

    def _join(self, waiter: _Waiter[R], slot: Slot[R], held: list[Slot[R]]) -> None:
        if slot.demand != waiter.demand:
            slot.leaving = slot.leaving or "its files changed"
        crashed = slot.runner is not None and slot.runner.ended.is_set()
        if not (slot.leaving or crashed or slot in held):
            self._admit(waiter, slot)

    def _find_room(self, waiter: _Waiter[R]) -> bool:
        """Start the load or refuse it. Failing both, arrange for room and return False."""
        staying = [slot for slot in self.slots.values() if not slot.leaving]
        capacity = self._capacity()
        try:
            grant = grant_for(waiter.demand, capacity, staying)
        except Problem as problem:
            self._answer(waiter, problem)
            return True
        waiter.awaits = self._victims(grant.shortfall, staying, waiter.awaits)
        if not any(slot.users for slot in waiter.awaits):
            for slot in waiter.awaits:
                slot.leaving = f"{waiter.demand.model} needs the room"
        if grant.shortfall or not (meanwhile := self._meanwhile(waiter.demand, capacity, grant)):
            return False
        self._open(waiter, meanwhile)
        return True

    def _meanwhile(self, demand: Demand, capacity: Capacity, grant: Grant) -> Grant | None:
        """A grant of the same context that need not wait for the models on their way out."""
        try:
            beside = grant_for(demand, capacity, list(self.slots.values()))
        except Problem:
            return None
        return beside if beside.context == grant.context and not beside.shortfall else None

    @staticmethod
    def _victims(shortfall: int, slots: list[Slot[R]], earlier: list[Slot[R]]) -> list[Slot[R]]:
        movable = sorted((s for s in slots if not s.demand.pinned), key=lambda s: s.last_use)
        idle = [slot for slot in movable if not slot.users]
        if sum(slot.size for slot in idle) >= shortfall:
            return fewest_to_free(shortfall, idle)
        # Keeping to the earlier choice lets those models drain.
        movable.sort(key=lambda slot: (slot not in earlier, slot.users > 0))
        return fewest_to_free(shortfall, movable)

    def _open(self, first: _Waiter[R], grant: Grant) -> None:
        slot: Slot[R] = Slot(first.demand, grant.size, grant.context, self._idle_seconds)
        self.slots[first.demand.model] = slot
        slot.life = asyncio.create_task(self._live(slot, first.start, grant))
        slot.life.add_done_callback(lambda _: self._vacate(slot, first.start))
        # All who wait for it share this load, so two models do not swap for every request.
        for waiter in [w for w in self._queue if w.demand == first.demand]:
            self._admit(waiter, slot)

    async def _live(self, slot: Slot[R], start: Start[R], grant: Grant) -> None:
        try:
            slot.runner = await start(grant)
        except Problem as problem:
            slot.fault, slot.leaving = problem, "it failed to load"
            return
        slot.ready.set()
        self._rest(slot)
        self._settle()
        try:
            await slot.runner.ended.wait()
        except asyncio.CancelledError:
            await slot.runner.stop()

    def _vacate(self, slot: Slot[R], start: Start[R]) -> None:
        del self.slots[slot.demand.model]
        crashed = slot.runner is not None and not slot.leaving
        # Once for each crash that follows a request, so that a model cannot crash in a loop.
        returns = crashed and slot.demand.pinned and slot.asked_for
        if returns and not self.is_wanted(slot.demand.model):
            self._queue.append(_Waiter(slot.demand, start, is_request=False))
        slot.leaving = slot.leaving or "its worker ended"
        if not slot.life.cancelled() and (error := slot.life.exception()):
            log.error("a model's load or stop failed", exc_info=error)
            slot.fault = Problem("load_failed", "The model's worker could not start. See the log.")
        _stay(slot)
        slot.ready.set()
        log.info("unloaded", extra={"facts": {"model": slot.demand.model, "why": slot.leaving}})
        self._settle()

    def _admit(self, waiter: _Waiter[R], slot: Slot[R]) -> None:
        if waiter.is_request:
            slot.users += 1
            slot.asked_for = True
        slot.last_use = next(self._uses)
        _stay(slot)
        waiter.slot = slot
        self._answer(waiter)

    def _answer(self, waiter: _Waiter[R], refusal: Problem | None = None) -> None:
        self._queue.remove(waiter)
        waiter.refusal = refusal
        waiter.answered.set()

    def _rest(self, slot: Slot[R]) -> None:
        """Start the wait after which an idle model goes."""
        if slot.users or slot.leaving or slot.demand.pinned or not slot.runner:
            return
        if slot.keep_alive == 0:
            slot.leaving = "idle"
        elif slot.keep_alive > 0:
            slot.expires_at = now() + timedelta(seconds=slot.keep_alive)
            loop = asyncio.get_running_loop()
            slot.timer = loop.call_later(slot.keep_alive, self.dismiss, slot, "idle")


def _stay(slot: Slot[R]) -> None:
    if slot.timer:
        slot.timer.cancel()
    slot.timer = slot.expires_at = None


def _shutting_down() -> Problem:
    return Problem("shutting_down", "The service is stopping. Try again when it is back.")
