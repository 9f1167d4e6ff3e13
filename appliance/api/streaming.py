"""Sends a stream of events as an HTTP response."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Protocol, TypeVar

from quart import Response

from appliance.api.context import call
from appliance.core.feed import as_problem
from appliance.protocol.errors import Problem

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

SSE = "text/event-stream"
NDJSON = "application/x-ndjson"

# A write costs more than the events in it, so many streams at once send several in each.
_WRITES_A_SECOND = 2000
_FEW_STREAMS = 32
_open_streams: set[object] = set()


class Encoder(Protocol[T_contra]):
    def encode(self, event: T_contra, /) -> bytes: ...

    def keep_alive(self) -> bytes:
        """Something that the interface's clients skip."""

    def fail(self, problem: Problem, /) -> bytes:
        """A problem that came after the status was sent."""


async def stream_reply(
    batches: AsyncGenerator[list[T], None], encoder: Encoder[T], media_type: str
) -> Response:
    """Waits for the first batch, so that a problem that is known early keeps its HTTP status."""
    current = call()
    current.cleanup.push_async_callback(batches.aclose)
    first = await anext(batches)
    _open_streams.add(batches)
    current.cleanup.callback(_open_streams.discard, batches)

    def encoded(batch: list[T]) -> bytes:
        return b"".join(map(encoder.encode, batch)) if batch else encoder.keep_alive()

    async def chunks() -> AsyncGenerator[bytes, None]:
        try:
            yield encoded(first)
            async for batch in batches:
                yield encoded(batch)
                if len(_open_streams) > _FEW_STREAMS:
                    await asyncio.sleep(len(_open_streams) / _WRITES_A_SECOND)
        except Exception as error:
            problem = as_problem(error)
            current.error_code = problem.code
            yield encoder.fail(problem)

    # The header keeps nginx from holding the stream back.
    return Response(chunks(), content_type=media_type, headers={"X-Accel-Buffering": "no"})
