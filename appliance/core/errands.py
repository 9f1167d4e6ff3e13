"""Changes that must not be left half made when the client that asked for them leaves."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_under_way: set[asyncio.Task[Any]] = set()


async def to_the_end(change: Coroutine[Any, Any, T]) -> T:
    """Await `change`. It goes on if the caller is cancelled."""
    task = asyncio.create_task(change)
    _under_way.add(task)
    task.add_done_callback(_under_way.discard)
    return await asyncio.shield(task)


async def all_ended() -> None:
    if _under_way:
        await asyncio.wait(_under_way)
