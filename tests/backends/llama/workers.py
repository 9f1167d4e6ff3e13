"""Real worker processes, for tests of the gateway's side of them."""

from contextlib import asynccontextmanager

from appliance.backends.contract import Job
from appliance.backends.llama.disk_cache import DiskCache
from appliance.backends.llama.worker import Worker
from appliance.config import Settings
from appliance.engine.messages import Load
from appliance.protocol.base import now
from appliance.protocol.requests import ResponseRequest
from appliance.store.cipher import Cipher


def disk_cache(folder, key=bytes(32), **engine):
    return DiskCache(Settings(state_dir=folder, engine=engine), Cipher(key))


def cache_files(folder):
    return list(folder.glob("cache/*/*"))


@asynccontextmanager
async def running(model, folder, step_seconds=300, **load):
    load = Load([str(model)], **{"context": 2048, "memory": 2**32, "threads": 1} | load)
    worker = await Worker.start(load, disk_cache(folder), step_seconds)
    try:
        yield worker
    finally:
        await worker.stop()


def job(prompt, tokens=8, owner="phone", resume=(), **settings):
    settings = {"seed": 1, "temperature": 0, "disk_cache": True} | settings
    request = ResponseRequest(model="any", input=prompt, max_output_tokens=tokens, **settings)
    return Job("resp", owner, request, now(), resume)


async def answer(worker, *arguments, **settings):
    """The text and the usage."""
    batches = [batch async for batch in worker.generate(job(*arguments, **settings))]
    return text_of(batches), batches[-1].finish.usage


def text_of(batches):
    return "".join(event.delta for batch in batches for event in batch.events)
