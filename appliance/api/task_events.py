"""A task's events for the compatible interfaces, which have no event ids."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from appliance.core import Core
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem
from appliance.protocol.events import Event, PullEnded, ResponseEnded


async def task_events(
    core: Core, device: Device, task_id: str
) -> AsyncGenerator[list[Event], None]:
    """From the start. A stream that stops short raises: clients take a quiet end for success."""
    last = None
    async with aclosing(core.tasks.follow(device, task_id)) as batches:
        async for batch in batches:
            last = batch[-1][1] if batch else last
            yield [event for _, event in batch]
    if not isinstance(last, ResponseEnded | PullEnded):
        raise Problem(
            "shutting_down",
            "The stream broke off: the appliance is stopping, or the work was deleted. Ask again.",
        )
