"""Plain requests, which belong to their connection, and the responses that they stored."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing

from appliance.core.admission import Admission
from appliance.core.capabilities import check_embedder
from appliance.core.errands import to_the_end
from appliance.core.feed import Feed, as_problem
from appliance.core.generation import Generation, Runtime
from appliance.core.tasks import Forget, Tasks
from appliance.protocol.base import new_id, now
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem
from appliance.protocol.events import Event, ResponseEnded
from appliance.protocol.requests import EmbeddingRequest, ResponseRequest
from appliance.protocol.responses import Embeddings, Response
from appliance.protocol.tasks import task_id_of
from appliance.store.turns import Turn


class Responses:
    def __init__(
        self, runtime: Runtime, admission: Admission, tasks: Tasks, forget: Forget
    ) -> None:
        self._runtime = runtime
        self._admission = admission
        self._tasks = tasks
        self._forget = forget

    async def stream(
        self, device: Device, request: ResponseRequest
    ) -> AsyncGenerator[list[Event], None]:
        """Yields events as they come, and an empty list as a heartbeat.

        A problem before the first yield is raised; a later one is the last event. Closing the
        generator stops the work.
        """
        await self._admission.check(device.id, stores=request.store)
        generation = Generation(
            self._runtime,
            device.id,
            request,
            response_id=new_id("resp"),
            created_at=now(),
            seed=secrets.randbits(31),
        )
        feed = Feed(generation.produce)
        begun = False
        try:
            with self._admission.track(device.id, feed.interrupt):
                while not feed.drained:
                    progress = await feed.take(for_events=True)
                    generation.absorb(progress)
                    if progress.events or not feed.drained:
                        begun = True
                        yield progress.events
        finally:
            await feed.close()
        failure = feed.failure or self._admission.barred(device.id)
        if failure and not begun:
            raise failure
        yield [await self._end(device, generation, failure)]

    async def create(self, device: Device, request: ResponseRequest) -> Response:
        async with aclosing(self.stream(device, request)) as stream:
            async for events in stream:
                last = events[-1] if events else None
        assert isinstance(last, ResponseEnded)
        if last.response.error:
            raise Problem.from_details(last.response.error)
        return last.response

    async def get(self, device: Device, response_id: str) -> Turn:
        """A stored response, or the one that a task is making or left unfinished."""
        turn = await self._runtime.turns.get(device.id, response_id)
        turn = turn or await self._tasks.turn(device, task_id_of(response_id))
        if turn is None:
            raise _not_found()
        return turn

    async def delete(self, device: Device, response_id: str) -> None:
        async def erase() -> None:
            async with self._tasks.halted(device.id, task_id_of(response_id)):
                erased = await self._runtime.turns.delete(device.id, response_id)
            if not erased:
                raise _not_found()
            await self._forget(device.id, response_id)

        await to_the_end(erase())

    async def embed(self, device: Device, request: EmbeddingRequest) -> Embeddings:
        await self._admission.check(device.id, stores=False)
        results: list[Embeddings] = []

        async def produce(_: Feed) -> None:
            listing = await self._runtime.catalog.resolve(request.model)
            check_embedder(listing.model)
            own = request.model_copy(update={"model": listing.model.id})
            results.append(await listing.backend.embed(own, device.id))

        feed = Feed(produce)
        try:
            with self._admission.track(device.id, feed.interrupt):
                while not feed.drained:
                    await feed.take()
        finally:
            await feed.close()
        if feed.failure:
            raise feed.failure
        return results[0]

    async def _end(
        self, device: Device, generation: Generation, failure: Problem | None
    ) -> ResponseEnded:
        event, turn = generation.end("failed" if failure else "completed", failure)
        if turn:
            try:
                await self._runtime.turns.add(device.id, turn)
            except Exception as error:
                event, _ = generation.end("failed", as_problem(error))
        return event


def _not_found() -> Problem:
    return Problem(
        "not_found",
        "This device has no such response. It may be deleted, expired or made with store: false.",
    )
