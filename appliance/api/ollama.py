"""The Ollama interface."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from quart import Blueprint, Response

from appliance.api.bodies import body, convert, reply, vectors_reply
from appliance.api.context import admin, caller, core
from appliance.api.streaming import NDJSON, stream_reply
from appliance.api.task_events import task_events
from appliance.core import feed
from appliance.dialects.ollama import VERSION, embeddings, models
from appliance.dialects.ollama.answer import Answer, LoadStream
from appliance.dialects.ollama.options import RunBody
from appliance.dialects.ollama.request import ChatBody, GenerateBody, only_loads, to_request
from appliance.dialects.results import why_unfinished
from appliance.protocol.errors import Problem
from appliance.protocol.responses import Embeddings
from appliance.protocol.tasks import PullRequest, PullTaskRequest

blueprint = Blueprint("ollama", __name__)


@blueprint.get("/api/version")
async def version() -> Response:
    return reply({"version": VERSION})


@blueprint.get("/api/tags")
async def tags() -> Response:
    return reply(models.tag_list(await core().catalog.models()))


@blueprint.get("/api/ps")
async def running() -> Response:
    return reply(models.running_list(await core().catalog.models()))


@blueprint.post("/api/show")
async def show() -> Response:
    given = await body(models.ShowBody)
    return reply(models.shown(await core().catalog.get(given.model)))


@blueprint.post("/api/chat")
async def chat() -> Response:
    return await _answer(await body(ChatBody))


@blueprint.post("/api/generate")
async def generate() -> Response:
    return await _answer(await body(GenerateBody))


@blueprint.post("/api/embed")
async def embed() -> Response:
    given = await body(embeddings.EmbedBody)
    began = time.monotonic()
    result = await _embed(given)
    seconds = time.monotonic() - began
    return await vectors_reply(result, partial(embeddings.embed_answer, given, seconds=seconds))


@blueprint.post("/api/embeddings")
async def embed_one() -> Response:
    given = await body(embeddings.EmbeddingsBody)
    return reply(embeddings.embeddings_answer(await _embed(given.as_embed())))


@blueprint.post("/api/pull")
async def pull() -> Response:
    given = await body(models.PullBody)
    work = PullTaskRequest(request=PullRequest(model=given.model))
    task = await core().tasks.submit(caller(), work)
    events = task_events(core(), caller(), task.id)
    if given.stream:
        return await stream_reply(events, models.PullStream(given), NDJSON)
    async with aclosing(events):
        async for _ in events:
            pass
    task = await core().tasks.get(caller(), task.id)
    if task.status != "completed":
        raise why_unfinished(task.error)
    return reply(models.SUCCESS)


@blueprint.delete("/api/delete")
async def delete() -> Response:
    admin("delete a model")
    given = await body(models.ModelBody)
    await core().catalog.delete(given.model)
    return Response(b"")


@blueprint.post("/api/create")
@blueprint.post("/api/copy")
@blueprint.post("/api/push")
@blueprint.post("/api/blobs/<digest>")
async def make_model(digest: str = "") -> Response:
    raise Problem(
        "unsupported",
        "The appliance does not create, copy or push models. Pull one or put its GGUF file in the "
        "model volume; aliases and defaults go in the configuration.",
    )


async def _answer(given: ChatBody | GenerateBody) -> Response:
    answer = Answer(given)
    if only_loads(given):
        if given.stream:
            return await stream_reply(_loading(given), LoadStream(answer), NDJSON)
        return reply(answer.without_output(await _load_or_unload(given)))
    converted = await convert(to_request, given)
    if given.stream:
        return await stream_reply(core().responses.stream(caller(), converted), answer, NDJSON)
    return reply(answer.whole(await core().responses.create(caller(), converted)))


async def _embed(given: embeddings.EmbedBody) -> Embeddings:
    if given.input:
        return await core().responses.embed(caller(), embeddings.to_request(given))
    await _load_or_unload(given)
    return Embeddings(given.model, vectors=[], input_tokens=0)


async def _loading(given: RunBody) -> AsyncGenerator[list[str], None]:
    """Heartbeats, and last what was done."""
    work = asyncio.create_task(_load_or_unload(given))
    try:
        while not (await asyncio.wait([work], timeout=feed.HEARTBEAT_SECONDS))[0]:
            yield []
        yield [work.result()]
    finally:
        work.cancel()


async def _load_or_unload(given: RunBody) -> str:
    """Returns which it did, in Ollama's word."""
    if given.keep_alive == 0:
        if (await core().catalog.get(given.model)).pinned:
            admin("unload a pinned model")
        await core().catalog.unload(given.model)
        return "unload"
    await core().catalog.load(given.model, given.keep_alive)
    return "load"
