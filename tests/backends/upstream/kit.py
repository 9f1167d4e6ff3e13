"""Short forms for driving a backend as the core does."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager

import pytest

from appliance.backends.contract import Job
from appliance.backends.upstream import upstream_backends
from appliance.config.upstreams import UpstreamSettings
from appliance.core.draft import choice_of
from appliance.protocol.base import new_id, now
from appliance.protocol.errors import Problem
from appliance.protocol.requests import ResponseRequest

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def request(text="Hello", model="m", **fields):
    defaults = {"seed": 7, "truncation": "disabled", "disk_cache": False}
    return ResponseRequest(model=model, input=text, **defaults | fields)


def job(model, text="Hello", **fields):
    return Job(new_id("resp"), "dev_1", request(text, model, **fields), now(), repeatable=True)


async def batches_of(backend, work):
    async with aclosing(backend.generate(work)) as batches:
        return [batch async for batch in batches]


async def answer(backend, model, text="Hello", **fields):
    """The choice that the core would make of it, and the usage."""
    batches = await batches_of(backend, job(model, text, **fields))
    finish = batches[-1].finish
    events = [event for batch in batches for event in batch.events]
    return choice_of(events, finish.stop_reason, logprobs="logprobs" in fields), finish.usage


async def refused(awaitable, code):
    with pytest.raises(Problem) as raised:
        await awaitable
    assert raised.value.code == code, raised.value.detail
    return raised.value


async def until(condition):
    """The limit only keeps a broken test from hanging."""
    async with asyncio.timeout(120):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


def model_of(backend, model_id):
    return next((model for model in backend.models() if model.id == model_id), None)


@asynccontextmanager
async def running(backend):
    await backend.start()
    try:
        yield backend
    finally:
        await backend.close()


def upstream(**settings):
    (backend,) = upstream_backends([UpstreamSettings(**settings)]).values()
    return running(backend)


def config(*upstreams):
    tables = ("".join(f"{k} = {json.dumps(v)}\n" for k, v in each.items()) for each in upstreams)
    return "".join(f"[[upstreams]]\n{table}" for table in tables)
