"""The hand-over between work that runs at its own pace and a reader that may be slow."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from appliance.protocol.errors import Problem
from appliance.store.tasks import Progress

log = logging.getLogger(__name__)

# A silent stream yields an empty batch this often, for the interfaces to send as a keep-alive.
HEARTBEAT_SECONDS = 10.0


class Signal:
    """Wakes whoever is waiting now."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Wait for the condition to hold, or for the time to run out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()


class Feed:
    """Runs `produce` in the background and gathers what it makes until that is taken."""

    def __init__(self, produce: Callable[["Feed"], Awaitable[None]]) -> None:
        self.failure: Problem | None = None
        self.pending = Progress()
        """The producer adds to this, and then calls `changed.notify`."""
        self.changed = Signal()
        self._producer = asyncio.create_task(self._run(produce))
        self._producer.add_done_callback(lambda _: self.changed.notify())

    @property
    def drained(self) -> bool:
        return self._producer.done() and not self.pending

    async def take(self, *, for_events: bool = False) -> Progress:
        """All that is new: once there is anything, or an event, and after a heartbeat at most."""
        await self.changed.until(
            lambda: (self.pending.events if for_events else self.pending) or self._producer.done(),
            HEARTBEAT_SECONDS,
        )
        taken, self.pending = self.pending, Progress()
        return taken

    def interrupt(self, reason: Problem) -> None:
        if not (self._producer.done() or self.failure):
            self.failure = reason
            self._producer.cancel()

    async def close(self) -> None:
        if not self._producer.done():
            if not self._producer.cancelling():
                self._producer.cancel()
            await asyncio.wait([self._producer])

    async def _run(self, produce: Callable[["Feed"], Awaitable[None]]) -> None:
        try:
            await produce(self)
        except Exception as error:
            self.failure = self.failure or as_problem(error)


def as_problem(error: BaseException) -> Problem:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Problem):
        return error
    log.error("internal error", exc_info=error)
    return Problem("internal_error", "The appliance met a fault of its own. Its log says where.")
