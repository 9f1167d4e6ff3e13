"""One response, from a request to a backend's jobs and from their batches to the result.

A plain request and a task both run through this.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime

from pydantic_core import to_json

from appliance.backends.contract import Batch, Job
from appliance.core.capabilities import check_request
from appliance.core.catalog import Catalog, Listing
from appliance.core.draft import choice_of, total_usage
from appliance.core.feed import Feed
from appliance.core.memory import RequestMemory, Reserve
from appliance.core.metrics import Metrics
from appliance.core.quarantine import Quarantine
from appliance.protocol.errors import Problem
from appliance.protocol.events import Delta, ResponseCreated, ResponseEnded
from appliance.protocol.json_text import footprint
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Ending, Response, Status, StopReason, Timings, Usage
from appliance.store.tasks import Progress
from appliance.store.turns import Turn, TurnTable

# A backend copies the request for each choice. Past this much in all, the choices take turns.
_COPIED_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Runtime:
    """What every generation shares."""

    catalog: Catalog
    turns: TurnTable
    quarantine: Quarantine
    metrics: Metrics
    memory: RequestMemory


class Generation:
    def __init__(
        self,
        runtime: Runtime,
        owner: str,
        request: ResponseRequest,
        *,
        response_id: str,
        created_at: datetime,
        seed: int,
        is_task: bool = False,
    ) -> None:
        self.request = request
        self.model = request.model
        self._runtime = runtime
        self._owner = owner
        self._is_task = is_task
        self._id = response_id
        self._created_at = created_at
        self._seed = seed if request.seed is None else request.seed
        self._timings = Timings()
        self._announced = False
        self._deltas: defaultdict[int, list[Delta]] = defaultdict(list)
        self._records: defaultdict[int, list[bytes]] = defaultdict(list)
        self._stop_reasons: dict[int, StopReason] = {}
        self._usages: list[Usage] = []

    async def plan(self, reserve: Reserve) -> tuple[Listing, ResponseRequest]:
        """The model and the request as a backend gets it, or the problem that stands in the way."""
        request = self.request
        listing = await self._runtime.catalog.resolve(self.model)
        self.model = listing.model.id
        defaults = listing.settings.sampling.model_dump(exclude_none=True)
        update = {key: value for key, value in defaults.items() if getattr(request, key) is None}
        update |= {
            "model": listing.model.id,
            "n": 1,
            "truncation": request.truncation or listing.settings.truncation,
            "disk_cache": request.store if request.disk_cache is None else request.disk_cache,
        }
        if (previous := request.previous_response_id) is not None:
            earlier, size = await self._runtime.turns.history(self._owner, previous)
            reserve(size)
            update["input"] = earlier + request.items
        whole = request.model_copy(update=update)
        check_request(listing.model, whole)
        return listing, whole

    async def produce(self, feed: Feed, *, suspect: bool = False) -> None:
        """Generate what has not been absorbed yet."""
        began = time.monotonic()
        unfinished = set(range(self.request.n)) - self._stop_reasons.keys()
        if not unfinished:
            return
        share = self._runtime.memory.share(accepted=self._is_task)
        with share as reserve, self._runtime.metrics.waiting() as accept:
            listing, whole = await self.plan(reserve)
            repeatable = self.request.seed is not None
            turns = asyncio.Semaphore(_choices_at_once(whole) if len(unfinished) > 1 else 1)

            async def collect(choice: int) -> None:
                seeded = whole.model_copy(update={"seed": _nth_seed(self._seed, choice)})
                resume = tuple(self._records[choice])
                job = Job(self._id, self._owner, seeded, self._created_at, resume, repeatable)
                async with turns, aclosing(listing.backend.generate(job)) as batches:
                    async for batch in batches:
                        accept()
                        self._time(time.monotonic() - began, has_output=bool(batch.events))
                        self._hand_over(feed.pending, choice, batch)
                        if batch.finish:
                            unfinished.discard(choice)
                        if feed.pending:
                            feed.changed.notify()

            quarantine = self._runtime.quarantine.enter(self.model, suspect=suspect)
            async with quarantine, asyncio.TaskGroup() as group:
                for choice in sorted(unfinished):
                    group.create_task(collect(choice))
        if unfinished:
            # A task group passes over a job that was cancelled from inside its backend.
            raise RuntimeError("a backend's job stopped without finishing")

    def absorb(self, progress: Progress) -> None:
        """Count this as delivered. A task calls it only for what is on disk."""
        for event in progress.events:
            if isinstance(event, ResponseCreated):
                self._announced = True
            elif isinstance(event, Delta):
                self._deltas[event.choice].append(event)
        for choice, record in progress.records:
            self._records[choice].append(record)
        for choice, stop_reason, usage in progress.finishes:
            self._stop_reasons[choice] = stop_reason
            self._usages.append(usage)

    def response(self, status: Status, problem: Problem | None = None) -> Response:
        logprobs = self.request.logprobs is not None
        first, *others = (
            choice_of(self._deltas[choice], self._stop_reasons.get(choice), logprobs=logprobs)
            for choice in range(self.request.n)
        )
        return Response(
            **dict(first),
            id=self._id,
            model=self.model,
            status=status,
            created_at=self._created_at,
            previous_response_id=self.request.previous_response_id,
            alternatives=others,
            usage=total_usage(self._usages),
            timings=self._timings.model_copy(),
            error=problem.details() if problem else None,
            metadata=self.request.metadata,
        )

    def end(self, ending: Ending, problem: Problem | None) -> tuple[ResponseEnded, Turn | None]:
        """The last event, and the turn to store before it is shown."""
        response = self.response(ending, problem)
        event = ResponseEnded.model_validate({"type": f"response.{ending}", "response": response})
        keep = ending == "completed" and self.request.store
        return event, Turn(request=self.request, response=response) if keep else None

    def _hand_over(self, pending: Progress, choice: int, batch: Batch) -> None:
        if not self._announced:
            self._announced = True
            pending.events.append(ResponseCreated(response=self.response("running")))
        for event in batch.events:
            pending.events.append(event.model_copy(update={"choice": choice}) if choice else event)
        if batch.record:
            pending.records.append((choice, batch.record))
        if batch.finish:
            pending.finishes.append((choice, batch.finish.stop_reason, batch.finish.usage))
            self._runtime.metrics.observe(self.model, batch.finish.usage, self._timings)

    def _time(self, elapsed: float, *, has_output: bool) -> None:
        timings = self._timings
        if timings.prompt:
            timings.output = elapsed - timings.start - timings.prompt
        elif not timings.start:
            timings.start = elapsed
        if has_output and not timings.prompt:
            timings.prompt = max(elapsed - timings.start, 1e-9)


def _choices_at_once(request: ResponseRequest) -> int:
    return max(1, _COPIED_BYTES // footprint(to_json(request)))


def _nth_seed(seed: int, choice: int) -> int:
    return (seed + choice) % 2**63 if choice else seed
