"""Generating, and stored responses."""

import quart

from appliance.api.bodies import reply
from appliance.api.context import caller, core
from appliance.api.lmsp.models import LOAD_PROBLEMS
from appliance.api.lmsp.routing import route
from appliance.api.lmsp.sse import CountedEvents
from appliance.api.streaming import SSE, stream_reply
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Response

REQUEST_PROBLEMS = (
    *LOAD_PROBLEMS,
    "not_found",
    "history_incomplete",
    "quota_exceeded",
    "shutting_down",
    "disk_full",
)
_PROMPT_PROBLEMS = (
    "context_length_exceeded",
    "template_error",
    "invalid_image",
    "invalid_schema",
    "invalid_output",
)


@route("POST /responses", returns=Response, media=SSE, problems=REQUEST_PROBLEMS + _PROMPT_PROBLEMS)
async def create_response(body: ResponseRequest) -> quart.Response:
    """Generate a response. The work stops when the client leaves."""
    if body.stream:
        return await stream_reply(core().responses.stream(caller(), body), CountedEvents(), SSE)
    return reply(await core().responses.create(caller(), body))


@route("GET /responses/<response_id>")
async def get_response(response_id: str) -> Response:
    """A stored response, or a task's response as far as it has come."""
    return (await core().responses.get(caller(), response_id)).response


@route("GET /responses/<response_id>/request")
async def get_response_request(response_id: str) -> ResponseRequest:
    """The request that a stored response answered, without the earlier turns."""
    return (await core().responses.get(caller(), response_id)).request


@route("DELETE /responses/<response_id>", status=204, problems=("disk_full",))
async def delete_response(response_id: str) -> None:
    """Erase a response, the task that made it, and what it left in the caches."""
    await core().responses.delete(caller(), response_id)
