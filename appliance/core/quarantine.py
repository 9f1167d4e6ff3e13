"""After a crash, lets each suspect have the model to itself, so that a second crash is its own."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from appliance.core.feed import Signal


@dataclass
class _Room:
    inside: int = 0
    suspects: int = 0
    """Inside or waiting."""
    changed: Signal = field(default_factory=Signal)


class Quarantine:
    def __init__(self) -> None:
        self._rooms: dict[str, _Room] = {}

    @asynccontextmanager
    async def enter(self, model: str, *, suspect: bool) -> AsyncIterator[None]:
        room = self._rooms.setdefault(model, _Room())
        room.suspects += suspect
        try:
            await room.changed.until(lambda: not (room.inside if suspect else room.suspects))
            room.inside += 1
            try:
                yield
            finally:
                room.inside -= 1
        finally:
            room.suspects -= suspect
            room.changed.notify()
