"""Keeps track of each device's unfinished work, to limit it and to end it at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from appliance.config.limits import Limits
from appliance.core.devices import Devices
from appliance.protocol.errors import Problem
from appliance.store.devices import DeviceTable

Interrupt = Callable[[Problem], None]


def shutting_down() -> Problem:
    return Problem(
        "shutting_down",
        "The appliance is stopping. Ask again when it is back; a task would have carried on.",
        retry_after=5,
    )


class Admission:
    def __init__(self, limits: Limits, devices: Devices, table: DeviceTable) -> None:
        self._limits = limits
        self._devices = devices
        self._table = table
        self._work: dict[str, set[Interrupt]] = {}
        self._closed = False

    async def check(self, owner: str, *, stores: bool) -> None:
        """Raise unless the device may begin one more request."""
        if stores and await self._table.stored_bytes(owner) >= self._limits.storage_per_device:
            raise Problem(
                "quota_exceeded",
                f"This device has stored {self._limits.storage_per_device.human_readable()}, which "
                "is its limit (limits.storage_per_device). Delete responses and tasks that it no "
                "longer needs, or send store: false.",
            )
        self.confirm(owner)
        if len(self._work.get(owner, ())) >= self._limits.requests_per_device:
            raise Problem(
                "rate_limited",
                f"This device has {self._limits.requests_per_device} unfinished requests and "
                "tasks, which is its limit (limits.requests_per_device). Wait for some to end.",
                retry_after=2,
            )

    def confirm(self, owner: str) -> None:
        if reason := self.barred(owner):
            raise reason

    def barred(self, owner: str) -> Problem | None:
        """A token is checked when its request begins, and may be revoked at any later await."""
        if self._closed:
            return shutting_down()
        return None if self._devices.exists(owner) else revoked()

    @contextmanager
    def track(self, owner: str, interrupt: Interrupt) -> Iterator[None]:
        """Take one of the device's places. No await may lie between `check` and this."""
        work = self._work.setdefault(owner, set())
        work.add(interrupt)
        if reason := self.barred(owner):
            interrupt(reason)
        try:
            yield
        finally:
            work.discard(interrupt)
            if not work:
                del self._work[owner]

    def interrupt(self, owner: str, reason: Problem) -> None:
        for interrupt in list(self._work.get(owner, ())):
            interrupt(reason)

    def close(self) -> None:
        self._closed = True
        for owner in list(self._work):
            self.interrupt(owner, shutting_down())


def revoked() -> Problem:
    return Problem("invalid_token", "This device was revoked. Pair again to get a new token.")
