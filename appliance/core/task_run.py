"""Drives one task to its end, through crashes, absent upstreams and a full disk."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from appliance.core.feed import Feed, Signal, as_problem
from appliance.core.generation import Generation
from appliance.core.pull import Pull
from appliance.protocol.errors import Problem
from appliance.protocol.events import PullEnded
from appliance.protocol.responses import Ending
from appliance.protocol.tasks import Task
from appliance.store.tasks import Entry, Progress, TaskTable

log = logging.getLogger(__name__)

Work = Generation | Pull

# An fsync for every token would take the processor from the engine.
_COMMIT_SECONDS = 0.04
# Each try reads the journal again, so the pause between two grows.
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 10.0
_WAITED_OUT = {"backend_unavailable", "disk_full"}
# A suspect is cleared by getting this many commits past the point of the crash. It fails when it
# has crashed the worker this often on its own without getting any further.
_COMMITS_TO_CLEAR = 4
_CRASHES_TO_FAIL = 3

# Marks an attempt that was stopped from here. No client sees it.
_STOPPED = Problem("internal_error", "The attempt was stopped.")


class TaskRun:
    def __init__(
        self, table: TaskTable, owner: str, task: Task, new_work: Callable[[], Work], footprint: int
    ) -> None:
        self.owner = owner
        self.task = task
        self.footprint = footprint
        """The bytes of memory that its request takes."""
        self.work = new_work()
        self.last = Entry(0, 0, Progress())
        """The latest entry that is known to be on disk."""
        self.changed = Signal()
        self._table = table
        self._new_work = new_work
        self._feed: Feed | None = None
        self._stopped = Signal()
        self._cancelled = False
        self._abandoned = False
        self._suspect = False
        self._crashes = 0
        self._pause = _FIRST_PAUSE_SECONDS
        # An unfinished task comes with an error only when its record is damaged.
        self._fault = Problem.from_details(task.error) if task.error else None

    def cancel(self) -> None:
        self._cancelled = True
        self.task = self.task.model_copy(update={"error": None})
        self._interrupt(_STOPPED)

    def abandon(self, reason: Problem = _STOPPED) -> None:
        """Stop without ending the task: it is to be erased, or to carry on after a restart."""
        self._abandoned = True
        self._interrupt(reason)

    def reinstate(self) -> None:
        """Undo `abandon`, so that it can be run again."""
        self._abandoned = False

    async def run(self) -> None:
        while not self._abandoned:
            try:
                if await (self._give_up(self._fault) if self._fault else self._attempt()):
                    return
            except Exception as error:
                problem = as_problem(error)
                if self._fault or problem.code == "disk_full":
                    # Not even a failure can be recorded. What was recorded still stands.
                    await self._wait_out(problem)
                else:
                    self._fault = problem

    async def _give_up(self, fault: Problem) -> bool:
        """End after a fault that another try would meet again, such as a damaged journal."""
        with suppress(Exception):
            await self._recall()
        if position := await self._table.position(self.task.id):
            self.last = position
            await self._end("failed", fault)
        return True

    async def _attempt(self) -> bool:
        """Carry on from what is on disk. Returns whether the task has ended."""
        await self._recall()
        before = self.last.number
        failure = None if self._cancelled or self._abandoned else await self._generate()
        if self._abandoned:
            return False
        if self._cancelled:
            return await self._end("cancelled")
        if failure is None:
            return await self._end("completed")
        if failure is _STOPPED:
            return False
        if failure.code in _WAITED_OUT and isinstance(self.work, Generation):
            await self._wait_out(failure)
            return False
        if failure.code == "backend_crashed" and isinstance(self.work, Generation):
            stuck = self._suspect and self.last.number == before
            self._crashes = self._crashes + 1 if stuck else 0
            self._suspect = True
            if self._crashes < _CRASHES_TO_FAIL:
                return False
            detail = f"This task crashes the model even when it runs alone. {failure.detail}"
            failure = Problem(failure.code, detail)
        return await self._end("failed", failure)

    async def _recall(self) -> None:
        work = self._new_work()
        entries = await self._table.entries(self.owner, self.task.id)
        for entry in entries:
            work.absorb(entry.progress)
        self.work = work
        if entries:
            self.last = entries[-1]
            self.changed.notify()

    async def _generate(self) -> Problem | None:
        self._feed = feed = Feed(partial(self.work.produce, suspect=self._suspect))
        commits = 0
        try:
            while not feed.drained:
                if progress := await feed.take():
                    entry = self.last.followed_by(progress)
                    await self._table.append(self.owner, self.task.id, entry)
                    self.work.absorb(progress)
                    self._publish(entry, status="running", error=None)
                    self._pause = _FIRST_PAUSE_SECONDS
                    commits += bool(progress.records)
                    if self._suspect and commits >= _COMMITS_TO_CLEAR:
                        # It leaves the model to the next suspect, and then rejoins the others.
                        self._suspect, self._crashes = False, 0
                        feed.interrupt(_STOPPED)
                    if commits and not progress.finishes:
                        await asyncio.sleep(_COMMIT_SECONDS)
        finally:
            await feed.close()
        return feed.failure

    async def _end(self, ending: Ending, problem: Problem | None = None) -> bool:
        event, turn = self.work.end(ending, problem)
        outcome = {
            "status": ending,
            "result": event.model if isinstance(event, PullEnded) else event.response,
            "error": problem.details() if problem else None,
        }
        entry = self.last.followed_by(Progress(events=[event]))
        await self._table.end(self.owner, self.task.model_copy(update=outcome), entry, turn)
        self._publish(entry, **outcome)
        facts = {"task": self.task.id, "device": self.owner, "code": problem and problem.code}
        log.info(f"task {ending}", extra={"facts": facts})
        return True

    async def _wait_out(self, problem: Problem) -> None:
        self._publish(self.last, status="queued", error=problem.details())
        if not self._abandoned:
            await self._stopped.wait(self._pause)
            self._pause = min(self._pause * 1.25, _LONGEST_PAUSE_SECONDS)

    def _publish(self, entry: Entry, **fields: object) -> None:
        self.last = entry
        self.task = self.task.model_copy(update=fields)
        self.changed.notify()

    def _interrupt(self, reason: Problem) -> None:
        self._stopped.notify()
        if self._feed:
            self._feed.interrupt(reason)
