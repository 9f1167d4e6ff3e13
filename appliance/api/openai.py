"""The OpenAI interface."""

from functools import partial

from pydantic_core import to_json
from quart import Blueprint, Response, request

from appliance.api.bodies import body, convert, reply, vectors_reply
from appliance.api.context import call, caller, core
from appliance.api.streaming import SSE, stream_reply
from appliance.api.task_events import task_events
from appliance.dialects.fields import unsupported
from appliance.dialects.openai import completions, embeddings, models
from appliance.dialects.openai.chat import answer as chat_answer
from appliance.dialects.openai.chat import request as chat_request
from appliance.dialects.openai.responses.answer import deletion, response_object
from appliance.dialects.openai.responses.events import ResponseStream
from appliance.dialects.openai.responses.request import ResponseBody, RetrieveQuery, to_request
from appliance.protocol import responses
from appliance.protocol.base import validate
from appliance.protocol.errors import Problem
from appliance.protocol.json_text import footprint
from appliance.protocol.tasks import ResponseTaskRequest, response_id_of, task_id_of

blueprint = Blueprint("openai", __name__)


@blueprint.get("/v1/models")
async def list_models() -> Response:
    return reply(models.model_list(await core().catalog.models()))


@blueprint.get("/v1/models/<path:name>")
async def get_model(name: str) -> Response:
    return reply(models.model_object(await core().catalog.get(name)))


@blueprint.post("/v1/chat/completions")
async def create_chat_completion() -> Response:
    given = await body(chat_request.ChatBody)
    converted = await convert(chat_request.to_request, given)
    if given.stream:
        events = core().responses.stream(caller(), converted)
        return await stream_reply(events, chat_answer.ChatStream(given), SSE)
    return reply(chat_answer.chat_completion(await core().responses.create(caller(), converted)))


@blueprint.post("/v1/completions")
async def create_completion() -> Response:
    given = await body(completions.CompletionBody)
    converted = await convert(completions.to_request, given)
    if given.stream:
        events = core().responses.stream(caller(), converted)
        return await stream_reply(events, completions.CompletionStream(given), SSE)
    return reply(completions.completion(given, await core().responses.create(caller(), converted)))


@blueprint.post("/v1/embeddings")
async def create_embeddings() -> Response:
    given = await body(embeddings.EmbeddingsBody)
    result = await core().responses.embed(caller(), embeddings.to_request(given))
    return await vectors_reply(result, partial(embeddings.embedding_list, given))


@blueprint.post("/v1/responses")
async def create_response() -> Response:
    given = await body(ResponseBody)
    converted = await convert(to_request, given, await _referenced(given))
    if given.background:
        task = await core().tasks.submit(caller(), ResponseTaskRequest(request=converted))
        response_id = response_id_of(task.id)
        return await (_follow(response_id) if given.stream else _show(response_id, background=True))
    if given.stream:
        events = core().responses.stream(caller(), converted)
        return await stream_reply(events, ResponseStream(converted), SSE)
    response = await core().responses.create(caller(), converted)
    return reply(response_object(converted, response, background=False))


@blueprint.get("/v1/responses/<response_id>")
async def get_response(response_id: str) -> Response:
    query = validate(RetrieveQuery, request.args.to_dict())
    if not query.stream:
        return await _show(response_id, background=await _is_task(response_id))
    await _require_task(response_id, "stream")
    return await _follow(response_id, query.starting_after)


@blueprint.post("/v1/responses/<response_id>/cancel")
async def cancel_response(response_id: str) -> Response:
    await _require_task(response_id, "cancel")
    await core().tasks.cancel(caller(), task_id_of(response_id))
    return await _show(response_id, background=True)


@blueprint.delete("/v1/responses/<response_id>")
async def delete_response(response_id: str) -> Response:
    await core().responses.delete(caller(), response_id)
    return reply(deletion(response_id))


async def _referenced(given: ResponseBody) -> dict[str, responses.Response]:
    """They count as a part of the body, or a short one could stand for all that is stored."""
    stored, size = {}, call().footprint
    for response_id in given.referenced_responses():
        stored[response_id] = (await core().responses.get(caller(), response_id)).response
        added = footprint(to_json(stored[response_id]))
        size += added
        call().check_body(size, arrived=added)
        if refusal := call().refusal:
            raise refusal
    return stored


async def _show(response_id: str, *, background: bool) -> Response:
    turn = await core().responses.get(caller(), response_id)
    return reply(response_object(turn.request, turn.response, background))


async def _follow(response_id: str, after: int = -1) -> Response:
    turn = await core().responses.get(caller(), response_id)
    events = task_events(core(), caller(), task_id_of(response_id))
    return await stream_reply(events, ResponseStream(turn.request, turn.response, after), SSE)


async def _is_task(response_id: str) -> bool:
    try:
        await core().tasks.get(caller(), task_id_of(response_id))
    except Problem as problem:
        if problem.code != "not_found":
            raise
        return False
    return True


async def _require_task(response_id: str, action: str) -> None:
    # A response that does not exist is a 404 first.
    await core().responses.get(caller(), response_id)
    if not await _is_task(response_id):
        raise unsupported(action, "it is for a response that was created with background: true")
