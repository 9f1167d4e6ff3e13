"""A worker that does one thing and ends."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Struct

from appliance.backends.llama.process import Process


@asynccontextmanager
async def one_shot(module: str, order: Struct) -> AsyncIterator[Process]:
    process = await Process.start(module)
    try:
        process.send(order)
        yield process
    finally:
        await process.close()
