"""Tasks: accepted once they are on disk, run in the background, and followed from any event."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import sha256

from pydantic_core import to_json

from appliance.backends.contract import Puller
from appliance.core import feed
from appliance.core.admission import Admission
from appliance.core.errands import to_the_end
from appliance.core.generation import Generation, Runtime
from appliance.core.pull import Pull
from appliance.core.task_run import TaskRun, Work
from appliance.protocol.base import new_id, now
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem
from appliance.protocol.events import Event
from appliance.protocol.json_text import footprint
from appliance.protocol.responses import Response
from appliance.protocol.tasks import (
    PullTaskRequest,
    ResponseTaskRequest,
    Task,
    TaskList,
    TaskRequest,
    response_id_of,
)
from appliance.store.database import damaged
from appliance.store.tasks import Submission, TaskTable
from appliance.store.turns import Turn

Forget = Callable[[str, str], Awaitable[None]]

_ENTRIES_AT_ONCE = 256


class Tasks:
    def __init__(
        self,
        table: TaskTable,
        runtime: Runtime,
        puller: Puller,
        admission: Admission,
        forget: Forget,
    ) -> None:
        self._table = table
        self._runtime = runtime
        self._puller = puller
        self._admission = admission
        self._forget = forget
        self._runs: dict[str, TaskRun] = {}
        self._drivers: dict[str, asyncio.Task[None]] = {}

    async def resume_all(self) -> None:
        for owner, task_id in await self._table.unfinished():
            task = await self._table.get(owner, task_id)
            assert task, "nothing else writes to the store yet"
            submission = None
            with suppress(Problem):
                submission = await self._table.submission(owner, task_id)
            if submission is None:
                # The run fails at once. It needs some request only to know its kind of ending.
                task.error = damaged(task_id).details()
                blank = {"kind": task.kind, "request": {"model": "", "input": ""}}
                submission = Submission.model_validate({"work": blank, "seed": 0})
            self._start(owner, task, submission)

    async def submit(
        self, device: Device, work: TaskRequest, idempotency_key: str | None = None
    ) -> Task:
        if isinstance(work, PullTaskRequest):
            device.require_admin("pull a model")
        key = sha256(idempotency_key.encode()).digest() if idempotency_key else None
        if key and (earlier := await self._table.by_idempotency(device.id, key)):
            return await self._repeated(device, earlier, work)
        await self._admission.check(device.id, stores=True)
        submission = Submission(work=work, seed=secrets.randbits(31))
        task = Task(
            id=new_id("task"),
            kind=work.kind,
            status="queued",
            created_at=now(),
            model=work.request.model,
        )
        with self._admission.track(device.id, lambda _: None):
            await self._check(device.id, task, submission)
            accepted = await to_the_end(self._accept(device.id, task, submission, key))
        return task if accepted.id == task.id else await self._repeated(device, accepted, work)

    async def get(self, device: Device, task_id: str) -> Task:
        if run := self._run(device.id, task_id):
            return run.task
        if task := await self._table.get(device.id, task_id):
            return task
        raise _not_found()

    async def page(self, device: Device, after: str | None, limit: int) -> TaskList:
        page = await self._table.page(device.id, after, limit)
        page.data = [run.task if (run := self._runs.get(task.id)) else task for task in page.data]
        return page

    async def turn(self, device: Device, task_id: str) -> Turn | None:
        """A task's request, with its response as far as it has come."""
        run = self._run(device.id, task_id)
        if run and isinstance(run.work, Generation) and run.task.result is None:
            return Turn(request=run.work.request, response=run.work.response(run.task.status))
        task = await self._table.get(device.id, task_id)
        submission = await self._table.submission(device.id, task_id)
        work = submission and submission.work
        if task and isinstance(task.result, Response) and isinstance(work, ResponseTaskRequest):
            return Turn(request=work.request, response=task.result)
        return None

    async def cancel(self, device: Device, task_id: str) -> Task:
        """Returns once the end is on disk. A task that has ended stays as it is."""
        if run := self._run(device.id, task_id):
            run.cancel()
            while task_id in self._runs:
                await run.changed.wait()
                if run.task.status == "queued" and run.task.error:
                    raise Problem.from_details(run.task.error)
        task = await self.get(device, task_id)
        if not task.has_ended:
            # Its run stopped without an end, so the service is stopping or it is being erased.
            raise self._admission.barred(device.id) or _not_found()
        return task

    async def delete(self, device: Device, task_id: str) -> None:
        """Stop the task and erase it. A response that it stored stays."""

        async def erase() -> None:
            async with self.halted(device.id, task_id):
                erased = await self._table.delete(device.id, task_id)
            if not erased:
                raise _not_found()
            if not await self._runtime.turns.has(device.id, response_id_of(task_id)):
                await self._forget(device.id, response_id_of(task_id))

        await to_the_end(erase())

    @asynccontextmanager
    async def halted(self, owner: str, task_id: str) -> AsyncIterator[None]:
        """Stop a task, if it runs, for erasing it. If that fails, it carries on."""
        if run := self._run(owner, task_id):
            run.abandon()
            await asyncio.wait([self._drivers[task_id]])
        try:
            yield
        except Exception:
            if run and not run.task.has_ended and task_id not in self._runs:
                run.reinstate()
                self._drive(run)
            raise

    async def wait_for(self, owner: str | None = None) -> None:
        """Until a device's tasks, or all, have stopped running."""
        ids = [task_id for task_id, run in self._runs.items() if owner in (None, run.owner)]
        if ids:
            await asyncio.wait([self._drivers[task_id] for task_id in ids])

    async def follow(
        self, device: Device, task_id: str, after: int = 0
    ) -> AsyncGenerator[list[tuple[int, Event]], None]:
        """Yields events with their ids: at once what there is, and an empty list as a heartbeat.

        The stream ends without a last event if the service stops or the task is erased.
        """

        def has_news() -> bool:
            run = self._runs.get(task_id)
            return not run or run.last.last_event > after

        await self.get(device, task_id)
        events = await self._events_after(device.id, task_id, after)
        while True:
            yield events
            after = events[-1][0] if events else after
            if run := self._runs.get(task_id):
                await run.changed.until(has_news, feed.HEARTBEAT_SECONDS)
            running = task_id in self._runs
            events = await self._events_after(device.id, task_id, after)
            if self._admission.barred(device.id) or not (events or running):
                return

    async def _events_after(self, owner: str, task_id: str, after: int) -> list[tuple[int, Event]]:
        """A follower that lags reads the journal, so it costs the task neither time nor memory."""
        run = self._runs.get(task_id)
        if run and run.last.first_event <= after + 1:
            entries = [run.last]
        else:
            entries = await self._table.entries(
                owner, task_id, after_event=after, limit=_ENTRIES_AT_ONCE
            )
        return [
            (number, event)
            for entry in entries
            for number, event in enumerate(entry.progress.events, entry.first_event)
            if number > after
        ]

    def _run(self, owner: str, task_id: str) -> TaskRun | None:
        run = self._runs.get(task_id)
        return run if run and run.owner == owner else None

    def _work(self, owner: str, task: Task, submission: Submission) -> Work:
        if isinstance(submission.work, PullTaskRequest):
            return Pull(self._puller, task.model)
        generation = Generation(
            self._runtime,
            owner,
            submission.work.request,
            response_id=response_id_of(task.id),
            created_at=task.created_at,
            seed=submission.seed,
            is_task=True,
        )
        # An alias may come to mean another model; the task keeps to the one that it began with.
        generation.model = task.model
        return generation

    async def _check(self, owner: str, task: Task, submission: Submission) -> None:
        work = self._work(owner, task, submission)
        if isinstance(work, Pull):
            self._puller.check(task.model)
            return
        try:
            with self._runtime.memory.share() as reserve:
                await work.plan(reserve)
        except Problem as problem:
            if problem.code != "backend_unavailable":
                raise
        task.model = work.model

    async def _accept(
        self, owner: str, task: Task, submission: Submission, key: bytes | None
    ) -> Task:
        # Writes keep their order, so a revocation from here on erases this task too.
        self._admission.confirm(owner)
        accepted = await self._table.add(owner, task, submission, key)
        if accepted.id == task.id:
            self._start(owner, task, submission)
        return accepted

    async def _repeated(self, device: Device, earlier: Task, work: TaskRequest) -> Task:
        submission = await self._table.submission(device.id, earlier.id)
        if submission and submission.work.model_dump() != work.model_dump():
            raise Problem(
                "idempotency_conflict",
                "This Idempotency-Key was used for another request. Use a new key for a new one.",
            )
        return await self.get(device, earlier.id)

    def _start(self, owner: str, task: Task, submission: Submission) -> None:
        new_work = partial(self._work, owner, task, submission)
        self._drive(TaskRun(self._table, owner, task, new_work, footprint(to_json(submission))))

    def _drive(self, run: TaskRun) -> None:
        task_id = run.task.id

        async def drive() -> None:
            share = self._runtime.memory.share(accepted=True)
            try:
                with share as reserve, self._admission.track(run.owner, run.abandon):
                    reserve(run.footprint)
                    await run.run()
            finally:
                del self._runs[task_id], self._drivers[task_id]
                run.changed.notify()

        self._runs[task_id] = run
        self._drivers[task_id] = asyncio.create_task(drive())


def _not_found() -> Problem:
    return Problem("not_found", "This device has no such task. It may be deleted or expired.")
