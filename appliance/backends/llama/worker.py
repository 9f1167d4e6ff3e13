"""The gateway's side of one loaded model."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Self, TypeVar

from msgspec.msgpack import Decoder
from msgspec.structs import asdict
from pydantic import ConfigDict, TypeAdapter
from pydantic_core import to_json

from appliance.backends.contract import Batch, Finish, Job
from appliance.backends.llama.disk_cache import DiskCache
from appliance.backends.llama.process import Process, crashed
from appliance.backends.llama.spill import Spill
from appliance.engine import messages
from appliance.engine.messages import Chunk, Failed, Fetch, FromWorker, Load, Loaded, Offer, Output
from appliance.protocol.errors import Problem
from appliance.protocol.events import Delta
from appliance.protocol.models import Placement
from appliance.protocol.requests import EmbeddingRequest
from appliance.protocol.responses import Embeddings, Usage

log = logging.getLogger(__name__)
T = TypeVar("T")

_SAVING_SECONDS = 3
_DELTAS = TypeAdapter(list[Delta], config=ConfigDict(defer_build=True))
_Replies = asyncio.Queue[FromWorker]


class Worker:
    def __init__(
        self, process: Process, facts: Loaded, disk: DiskCache, step_seconds: float
    ) -> None:
        self.pid = process.pid
        self.context = facts.context
        self.threads = facts.threads
        self.protections = facts.protections
        self.placement = Placement.model_validate(asdict(facts))
        """Its `memory` is the most that the worker will take, idle conversations included."""
        self.ended = asyncio.Event()
        """Set once the process is gone, by a crash or by `stop`."""
        self._process = process
        self._spill = Spill(process, disk, facts.cache_format)
        self._numbers = itertools.count(1)
        self._replies: dict[int, _Replies] = {}
        self._fault: Problem | None = None
        self._listening = asyncio.create_task(self._listen())
        self._watching = asyncio.create_task(self._watch(step_seconds))

    @classmethod
    async def start(cls, load: Load, disk: DiskCache, step_seconds: float) -> Self:
        """Takes as long as the load does, and leaves no process if it is cancelled.

        Raises `load_failed`, `insufficient_memory` or `backend_crashed`.
        """
        process = await Process.start("appliance.engine")
        try:
            process.send(load)
            facts: Loaded | Failed = await process.receive(Decoder(Loaded | Failed))
            if isinstance(facts, Failed):
                raise facts.problem()
            worker = cls(process, facts, disk, step_seconds)
            await worker._spill.announce()
        except BaseException:
            await process.close()
            raise
        return worker

    async def generate(self, job: Job) -> AsyncGenerator[Batch, None]:
        with self._exchange() as (number, replies):
            self._process.send(_order(number, job))
            while True:
                batch = Batch()
                _extend(batch, await self._next(replies, Output))
                # A failure is queued last, so it cannot cost the text that came before it.
                while replies.qsize() > 1 and not batch.finish:
                    _extend(batch, await self._next(replies, Output))
                yield batch
                if batch.finish:
                    return

    async def embed(self, request: EmbeddingRequest, owner: str) -> Embeddings:
        with self._exchange() as (number, replies):
            self._process.send(
                messages.Embed(number, owner, request.input, request.dimensions, request.truncate)
            )
            reply = await self._next(replies, messages.Embedded)
        return Embeddings(request.model, reply.vectors, reply.input_tokens)

    async def forget(self, owner: str) -> None:
        """Erase a device's conversations from memory. Call `DiskCache.forget` after it."""
        self._process.send(messages.Forget(owner))
        with suppress(Problem):
            await self._echo(messages.Ping)
        self._spill.withdraw(owner)

    async def stop(self) -> None:
        """Save what can be saved in three seconds, and end. Running jobs raise `shutting_down`."""
        try:
            with suppress(Problem, TimeoutError):
                async with asyncio.timeout(_SAVING_SECONDS):
                    await self._echo(messages.Stop)
                    await self._spill.finish()
        finally:
            self._fault = self._fault or Problem("shutting_down", "The model stopped. Try again.")
            self._process.kill()
            await self.ended.wait()

    @contextmanager
    def _exchange(self) -> Iterator[tuple[int, _Replies]]:
        if self._fault:
            raise Failed.of(self._fault).problem()
        number = next(self._numbers)
        replies = self._replies[number] = _Replies()
        try:
            yield number, replies
        finally:
            if self._replies.pop(number, None):
                self._process.send(messages.Cancel(number))

    async def _next(self, replies: _Replies, kind: type[T]) -> T:
        reply = await replies.get()
        if isinstance(reply, Failed):
            raise reply.problem()
        assert isinstance(reply, kind)
        return reply

    async def _echo(self, kind: type[messages.Ping | messages.Stop]) -> None:
        with self._exchange() as (number, replies):
            self._process.send(kind(number))
            await self._next(replies, kind)

    async def _listen(self) -> None:
        decoder: Decoder[FromWorker] = Decoder(FromWorker)
        try:
            while True:
                message = await self._process.receive(decoder)
                if isinstance(message, Offer | Fetch | Chunk):
                    self._spill.handle(message)
                elif replies := self._replies.get(message.job):
                    replies.put_nowait(message)
                    if not isinstance(message, Output) or message.ending:
                        del self._replies[message.job]
        except Problem as problem:
            self._fault = self._fault or problem
        finally:
            self._fault = self._fault or crashed("it broke the protocol")
            if self._fault.code == "backend_crashed":
                log.error("%s", self._fault.detail)
            self._process.kill()
            self._watching.cancel()
            self._spill.abandon()
            self.ended.set()
            for replies in self._replies.values():
                replies.put_nowait(Failed.of(self._fault))

    async def _watch(self, step_seconds: float) -> None:
        with suppress(Problem):
            while True:
                await asyncio.sleep(step_seconds / 10)
                try:
                    async with asyncio.timeout(step_seconds):
                        await self._echo(messages.Ping)
                except TimeoutError:
                    self._fault = crashed(f"a step took over engine.step_seconds, {step_seconds:g}")
                    self._process.kill()
                    return


def _order(number: int, job: Job) -> messages.Generate:
    request, resume = to_json(job.request, exclude_none=True), b"".join(job.resume)
    return messages.Generate(number, job.owner, request, job.created_at, resume, job.repeatable)


def _extend(batch: Batch, output: Output) -> None:
    batch.events += _DELTAS.validate_json(output.deltas)
    batch.record += output.record
    if ending := output.ending:
        batch.finish = Finish(ending.stop_reason, Usage.model_validate(asdict(ending)))
