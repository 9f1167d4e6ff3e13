"""A worker that does one thing and ends."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from msgspec import Struct

from appliance.backends.llama.process import Process


@asynccontextmanager
async def one_shot(
    module: str, order: Struct, environment: Mapping[str, str] = {}
) -> AsyncIterator[Process]:
    process = await Process.start(module, environment)
    try:
        process.send(order)
        yield process
    finally:
        await process.close()
