"""Tasks: accepted once they are on disk, run in the background, and followed from any event."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from hashlib import sha256

from appliance.backends.contract import Puller
from appliance.core import feed
from appliance.core.admission import Admission
from appliance.core.generation import Generation, Runtime
from appliance.core.pull import Pull
from appliance.core.task_run import TaskRun, Work
from appliance.protocol.base import new_id, now
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem
from appliance.protocol.events import Event
from appliance.protocol.responses import Response
from appliance.protocol.tasks import (
    PullTaskRequest,
    ResponseTaskRequest,
    Task,
    TaskList,
    TaskRequest,
    response_id_of,
)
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
        self._accepting: set[asyncio.Task[Task]] = set()

    async def resume_all(self) -> None:
        for owner, task_id in await self._table.unfinished():
            task = await self._table.get(owner, task_id)
            submission = await self._table.submission(owner, task_id)
            if task and submission:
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
        await self._check(device.id, task, submission)
        # Once the write is under way the task must start, even if the client leaves.
        accepting = asyncio.create_task(self._accept(device.id, task, submission, key))
        self._accepting.add(accepting)
        accepting.add_done_callback(self._accepting.discard)
        accepted = await asyncio.shield(accepting)
        return task if accepted.id == task.id else await self._repeated(device, accepted, work)

    async def get(self, device: Device, task_id: str) -> Task:
        if run := self._run(device.id, task_id):
            return run.task
        if task := await self._table.get(device.id, task_id):
            return task
        raise _not_found()

    async def page(self, device: Device, after: str | None, limit: int) -> TaskList:
        stored = await self._table.page(device.id, after, limit + 1)
        tasks = [run.task if (run := self._runs.get(task.id)) else task for task in stored[:limit]]
        return TaskList(data=tasks, next=tasks[-1].id if len(stored) > limit else None)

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
        return await self.get(device, task_id)

    async def delete(self, device: Device, task_id: str) -> None:
        """Stop the task and erase it. A response that it stored stays."""
        await self.abandon(device.id, task_id)
        if not await self._table.delete(device.id, task_id):
            raise _not_found()
        if not await self._runtime.turns.get(device.id, response_id_of(task_id)):
            await self._forget(device.id, response_id_of(task_id))

    async def abandon(self, owner: str, task_id: str) -> None:
        if run := self._run(owner, task_id):
            run.abandon()
            await asyncio.wait([self._drivers[task_id]])

    async def wait_for(self, owner: str | None = None) -> None:
        """Until a device's tasks, or all, have stopped running."""
        if self._accepting:
            await asyncio.wait(self._accepting)
        ids = [task_id for task_id, run in self._runs.items() if owner in (None, run.owner)]
        if ids:
            await asyncio.wait([self._drivers[task_id] for task_id in ids])

    async def follow(
        self, device: Device, task_id: str, after: int = 0
    ) -> AsyncGenerator[list[tuple[int, Event]], None]:
        """Yields events with their ids, and an empty list at once and as a heartbeat.

        A follower that lags reads the journal, so it costs the task neither time nor memory. The
        stream ends without a last event if the service stops or the task is erased.
        """
        await self.get(device, task_id)
        yield []
        while not self._admission.barred(device.id):
            run = self._runs.get(task_id)
            if run and run.last.last_event <= after:
                if not await self._news(run, after):
                    yield []
                continue
            if run and run.last.first_event <= after + 1:
                entries = [run.last]
            elif not (
                entries := await self._table.entries(
                    device.id, task_id, after_event=after, limit=_ENTRIES_AT_ONCE
                )
            ):
                return
            yield [
                (number, event)
                for entry in entries
                for number, event in enumerate(entry.progress.events, entry.first_event)
                if number > after
            ]
            after = entries[-1].last_event

    async def _news(self, run: TaskRun, after: int) -> bool:
        """False after a heartbeat's time with no new event; commits without events do not count."""
        try:
            async with asyncio.timeout(feed.HEARTBEAT_SECONDS):
                while run.task.id in self._runs and run.last.last_event <= after:
                    await run.changed.wait()
        except TimeoutError:
            return False
        return True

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
            await work.plan()
        except Problem as problem:
            if problem.code != "backend_unavailable":
                raise
        task.model = work.model

    async def _accept(
        self, owner: str, task: Task, submission: Submission, key: bytes | None
    ) -> Task:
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
        run = TaskRun(self._table, owner, task, partial(self._work, owner, task, submission))

        async def drive() -> None:
            try:
                with self._admission.track(owner, run.abandon):
                    await run.run()
            finally:
                del self._runs[task.id], self._drivers[task.id]
                run.changed.notify()

        self._runs[task.id] = run
        self._drivers[task.id] = asyncio.create_task(drive())


def _not_found() -> Problem:
    return Problem("not_found", "This device has no such task. It may be deleted or expired.")
