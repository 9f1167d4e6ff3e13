"""Tasks and their events."""

from pydantic import Field
from quart import Response

from appliance.api.bodies import reply
from appliance.api.context import call, caller, core
from appliance.api.lmsp.responses import REQUEST_PROBLEMS
from appliance.api.lmsp.routing import PREFIX, route
from appliance.api.lmsp.sse import NumberedEvents
from appliance.api.streaming import SSE, stream_reply
from appliance.protocol.base import Input
from appliance.protocol.tasks import Task, TaskList, TaskRequest

_MAX_EVENT_ID = 2**53


class SubmitHeaders(Input):
    key: str | None = Field(default=None, alias="idempotency-key", max_length=255)
    """The same key with the same body gives the same task, for as long as that is stored."""


class Page(Input):
    after: str | None = Field(default=None, max_length=64)
    limit: int = Field(default=50, ge=1, le=200)


class EventsQuery(Input):
    after: int = Field(default=0, ge=0, le=_MAX_EVENT_ID)


class EventsHeaders(Input):
    last: int | None = Field(default=None, alias="last-event-id", ge=0, le=_MAX_EVENT_ID)
    """Outranks `after`, since a browser reconnects with its first URL."""


@route(
    "POST /tasks",
    status=202,
    returns=Task,
    problems=(*REQUEST_PROBLEMS, "admin_required", "invalid_model_name", "idempotency_conflict"),
)
async def create_task(body: TaskRequest, headers: SubmitHeaders) -> Response:
    """Start work that survives a lost connection and a restart."""
    task = await core().tasks.submit(caller(), body, headers.key)
    response = reply(task, 202)
    response.headers["Location"] = f"{call().visitor.base_url}{PREFIX}/tasks/{task.id}"
    return response


@route("GET /tasks")
async def list_tasks(query: Page) -> TaskList:
    """List this device's tasks, newest first."""
    return await core().tasks.page(caller(), query.after, query.limit)


@route("GET /tasks/<task_id>")
async def get_task(task_id: str) -> Task:
    """One task."""
    return await core().tasks.get(caller(), task_id)


@route("DELETE /tasks/<task_id>", status=204, problems=("disk_full",))
async def delete_task(task_id: str) -> None:
    """Stop a task and erase it. A response that it stored stays."""
    await core().tasks.delete(caller(), task_id)


@route("POST /tasks/<task_id>/cancel", problems=("disk_full", "shutting_down"))
async def cancel_task(task_id: str) -> Task:
    """Cancel a task, which keeps what it had. One that has ended stays as it is."""
    return await core().tasks.cancel(caller(), task_id)


@route("GET /tasks/<task_id>/events", media=SSE)
async def follow_task(task_id: str, query: EventsQuery, headers: EventsHeaders) -> Response:
    """A task's events. If the stream stops short of the last one, ask again from where it did."""
    after = query.after if headers.last is None else headers.last
    return await stream_reply(core().tasks.follow(caller(), task_id, after), NumberedEvents(), SSE)
