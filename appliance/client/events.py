"""Reading a stream of events."""

from collections.abc import AsyncGenerator

import httpx2
from pydantic import ValidationError

from appliance.client.errors import Unreachable, invalid_reply
from appliance.protocol.events import EVENT, Event, PullEnded, ResponseEnded
from appliance.protocol.models import Model
from appliance.protocol.responses import Response
from appliance.protocol.tasks import Task

# The last event holds the whole response.
_MAX_EVENT = 256 * 2**20


async def read_events(reply: httpx2.Response) -> AsyncGenerator[tuple[str, Event]]:
    """Each event with its id, up to the last. A stream that ends sooner counts as lost."""
    async for message in httpx2.EventSource(reply, max_event_size=_MAX_EVENT):
        if not message.data:
            continue
        try:
            event = EVENT.validate_json(message.data)
        except ValidationError as error:
            fault = error.errors()[0]
            if fault["type"] == "union_tag_invalid" and not fault["loc"]:
                continue  # A kind of event that this client does not know.
            raise invalid_reply("an event") from None
        yield message.id, event
        if isinstance(event, ResponseEnded | PullEnded):
            return
    raise Unreachable("The service closed the stream before its end.")


def ending_of(task: Task) -> ResponseEnded | PullEnded:
    """The last event of a task that has ended, for a service that has no event streams."""
    kind = f"{task.kind}.{task.status}"
    if task.kind == "pull":
        model = task.result if isinstance(task.result, Model) else None
        return PullEnded.model_validate({"type": kind, "model": model, "error": task.error})
    response = task.result or Response(
        id=task.id,
        model=task.model,
        status=task.status,
        created_at=task.created_at,
        error=task.error,
    )
    return ResponseEnded.model_validate({"type": kind, "response": response})
