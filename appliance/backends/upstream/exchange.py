"""One streamed answer, read at the upstream's pace whatever the consumer's."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import suppress

import httpx2

from appliance.backends.contract import Batch
from appliance.backends.upstream.answer import Answer
from appliance.backends.upstream.faults import Absent
from appliance.backends.upstream.lines import Lines
from appliance.backends.upstream.link import Body, Link
from appliance.backends.upstream.runtime import Call
from appliance.dialects.openai.outgoing.pieces import Piece
from appliance.protocol.errors import Problem

# Passing each token on by itself costs several times more than reading it. The first output and
# the end are passed on at once.
_MERGE_SECONDS = 0.04
# A connection can be used again only if its body was read to the end, which follows the last line.
_END_SECONDS = 0.1


class Exchange:
    def __init__(
        self, link: Link, read_line: Callable[[bytes], Piece | None], answer: Answer
    ) -> None:
        self._link = link
        self._read_line = read_line
        self._answer = answer
        self._accepted = False
        self._body: Body | None = None
        self._changed = asyncio.Event()

    async def batches(self, calls: Iterable[Call]) -> AsyncGenerator[Batch, None]:
        """Of the first call that fits the context."""
        answer = self._answer
        reader = asyncio.create_task(self._read_first_that_fits(calls))
        reader.add_done_callback(lambda _: self._changed.set())
        try:
            await self._changed.wait()
            while not reader.done():
                self._changed.clear()
                batch = answer.take()
                yield batch
                if batch.events and self._body:
                    with self._body.dozing():
                        await asyncio.wait([reader], timeout=_MERGE_SECONDS)
                await self._changed.wait()
            try:
                reader.result()
                last = answer.finish()
            except Problem as problem:
                if answer.pending:
                    yield answer.take()
                if isinstance(problem, Absent) and answer.has_output:
                    detail = f"{problem.detail} The answer ends there. Ask again when it is back."
                    raise Problem("upstream_error", detail) from None
                raise
            yield last
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _read_first_that_fits(self, calls: Iterable[Call]) -> None:
        too_long = None
        for call in calls:
            try:
                async with self._link.stream(call.path, call.body) as self._body:
                    return await self._read(self._body.chunks)
            except Problem as problem:
                if problem.code != "context_length_exceeded" or self._accepted:
                    raise
                too_long = problem
        assert too_long
        raise too_long

    async def _read(self, chunks: AsyncIterator[bytes]) -> None:
        lines = Lines()
        async for chunk in chunks:
            if any(map(self._absorb, lines.decode(chunk))):
                with suppress(TimeoutError, httpx2.TransportError):
                    async with asyncio.timeout(_END_SECONDS):
                        await anext(chunks, None)
                return
        self._absorb(lines.flush())

    def _absorb(self, line: bytes) -> bool:
        """Returns whether it was the last."""
        piece = self._read_line(line)
        if piece is None:
            return False
        if piece.failed:
            raise self._link.refusal(200, line)
        self._answer.add(piece)
        # A status of 200 is not enough: vLLM sends some refusals as the stream's first line.
        if piece.text or piece.reasoning or not self._accepted:
            self._accepted = True
            self._changed.set()
        return piece.last
