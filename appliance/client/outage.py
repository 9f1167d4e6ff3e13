"""Waiting for a service that was lost while a task was being followed."""

import asyncio
import time
from collections.abc import Callable

from appliance.protocol.errors import Problem

_PASSING = {429, 502, 503, 504}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
# A stream that lasts this long is sound even with no event in it. One that closes at once is not.
_SOUND_SECONDS = 15


class Outage:
    def __init__(self, patience: float, on_lost: Callable[[Problem], None]) -> None:
        self._patience = patience
        self._on_lost = on_lost
        self._connected_at: float | None = None
        self._give_up_at: float | None = None
        self._pause = _FIRST_PAUSE

    def connected(self) -> None:
        self._connected_at = time.monotonic()

    def end(self) -> None:
        self._give_up_at, self._pause = None, _FIRST_PAUSE

    async def wait(self, problem: Problem) -> None:
        """Pause before the next attempt, or raise the problem if there is to be none."""
        if problem.status not in _PASSING or problem.code == "invalid_reply":
            raise problem
        now = time.monotonic()
        if self._connected_at is not None and now - self._connected_at > _SOUND_SECONDS:
            self.end()
        self._connected_at = None
        if self._give_up_at is None:
            self._give_up_at = now + self._patience
            self._on_lost(problem)
        if now >= self._give_up_at:
            raise problem
        await asyncio.sleep(min(problem.retry_after or self._pause, self._give_up_at - now))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
