"""Tasks, and the journal of each one's progress."""

import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from appliance.protocol.errors import Problem
from appliance.protocol.events import Event
from appliance.protocol.responses import StopReason, Usage
from appliance.protocol.tasks import Task, TaskList, TaskRequest
from appliance.store.database import Database
from appliance.store.retention import Retention
from appliance.store.schema import JOURNAL, TASKS
from appliance.store.turns import Turn, TurnTable

_PAGE_BYTES = 4 * 2**20
_LIVE = f"{TASKS.select} WHERE owner = ? AND (expires_at IS NULL OR expires_at > ?)"


class Submission(BaseModel):
    model_config = ConfigDict(defer_build=True)

    work: TaskRequest
    seed: int
    """Used unless the request has its own, so that a resumed task draws the same numbers."""


class Progress(BaseModel):
    """What is committed together. All but the events is for resuming, and is never shown."""

    model_config = ConfigDict(defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")

    events: list[Annotated[Event, Field(discriminator="type")]] = []
    records: list[tuple[int, bytes]] = []
    """A choice and its backend's resume record."""
    finishes: list[tuple[int, StopReason, Usage]] = []

    def __bool__(self) -> bool:
        return bool(self.events or self.records or self.finishes)


@dataclass(frozen=True)
class Entry:
    number: int
    last_event: int
    """The id of the last event in this entry or, if it has none, before it."""
    progress: Progress

    @property
    def first_event(self) -> int:
        return self.last_event - len(self.progress.events) + 1

    def followed_by(self, progress: Progress) -> "Entry":
        return Entry(self.number + 1, self.last_event + len(progress.events), progress)


class TaskTable:
    def __init__(self, database: Database, retention: Retention, turns: TurnTable) -> None:
        self._database = database
        self._retention = retention
        self._turns = turns

    async def add(
        self, owner: str, task: Task, submission: Submission, idempotency: bytes | None
    ) -> Task:
        """Returns the task, or the earlier one that has this idempotency key."""

        def add(db: sqlite3.Connection) -> Task:
            db.execute(
                "DELETE FROM tasks WHERE owner = ? AND idempotency = ? AND expires_at <= ?",
                (owner, idempotency, time.time()),
            )
            if earlier := self._find(db, owner, "idempotency", idempotency):
                return earlier
            self._database.insert(db, TASKS, (task.id, owner, idempotency, None), _dump(task))
            self._database.insert(db, JOURNAL, (task.id, owner, 0, 0), _dump(submission))
            return task

        return await self._database.write(add)

    async def append(self, owner: str, task_id: str, entry: Entry) -> None:
        await self._database.write(lambda db: self._insert_entry(db, owner, task_id, entry))

    async def end(self, owner: str, task: Task, entry: Entry, turn: Turn | None) -> None:
        """Commit the last event, the result and the stored response as one."""

        def end(db: sqlite3.Connection) -> None:
            self._insert_entry(db, owner, task.id, entry)
            sealed = TASKS.seal(self._database.cipher, (task.id, owner), _dump(task))
            db.execute(
                "UPDATE tasks SET expires_at = ?, sealed = ? WHERE id = ?",
                (self._retention.deadline(), sealed, task.id),
            )
            if turn:
                self._turns.insert(db, owner, turn)

        await self._database.write(end)

    async def delete(self, owner: str, task_id: str) -> bool:
        query = "DELETE FROM tasks WHERE id = ? AND owner = ?"
        return await self._database.write(
            lambda db: db.execute(query, (task_id, owner)).rowcount > 0
        )

    async def get(self, owner: str, task_id: str) -> Task | None:
        return await self._database.read(lambda db: self._find(db, owner, "id", task_id))

    async def by_idempotency(self, owner: str, idempotency: bytes) -> Task | None:
        return await self._database.read(
            lambda db: self._find(db, owner, "idempotency", idempotency)
        )

    async def page(self, owner: str, before: str | None, limit: int) -> TaskList:
        def read(db: sqlite3.Connection) -> TaskList:
            tasks: list[Task] = []
            size = 0
            query = f"{_LIVE} AND id < ? ORDER BY id DESC"
            with closing(db.execute(query, (owner, time.time(), before or "~"))) as rows:
                for row in rows:
                    if len(tasks) == limit or size > _PAGE_BYTES:
                        return TaskList(data=tasks, next=tasks[-1].id)
                    tasks.append(self._load(row))
                    size += len(row[-1])
            return TaskList(data=tasks)

        return await self._database.read(read)

    async def unfinished(self) -> list[tuple[str, str]]:
        """The owner and id of each, oldest first."""
        query = "SELECT owner, id FROM tasks WHERE expires_at IS NULL"
        rows = await self._database.read(lambda db: db.execute(query).fetchall())
        return sorted(rows, key=lambda row: row[1])

    async def submission(self, owner: str, task_id: str) -> Submission | None:
        def get(db: sqlite3.Connection) -> Submission | None:
            row = db.execute(
                f"{JOURNAL.select} WHERE task = ? AND owner = ? AND last_event = 0 AND entry = 0",
                (task_id, owner),
            ).fetchone()
            return row and self._database.load(JOURNAL, row, Submission)

        return await self._database.read(get)

    async def entries(
        self, owner: str, task_id: str, *, after_event: int = -1, limit: int = -1
    ) -> list[Entry]:
        """In order, from the one that holds the event after `after_event`."""

        def read(db: sqlite3.Connection) -> list[Entry]:
            rows = db.execute(
                f"{JOURNAL.select} WHERE task = ? AND owner = ? AND last_event > ? AND entry > 0 "
                "ORDER BY last_event, entry LIMIT ?",
                (task_id, owner, after_event, limit),
            ).fetchall()
            return [
                Entry(row[2], row[3], self._database.load(JOURNAL, row, Progress)) for row in rows
            ]

        return await self._database.read(read)

    async def position(self, task_id: str) -> Entry | None:
        """The latest entry without its progress, which may be damaged. None if the task is gone."""
        query = (
            "SELECT coalesce(max(entry), 0), coalesce(max(last_event), 0) "
            "FROM tasks LEFT JOIN journal ON task = id WHERE id = ? GROUP BY id"
        )
        row = await self._database.read(lambda db: db.execute(query, (task_id,)).fetchone())
        return row and Entry(row[0], row[1], Progress())

    def _find(self, db: sqlite3.Connection, owner: str, column: str, value: object) -> Task | None:
        row = db.execute(f"{_LIVE} AND {column} = ?", (owner, time.time(), value)).fetchone()
        return self._load(row) if row else None

    def _load(self, row: tuple[Any, ...]) -> Task:
        """A damaged task shows as failed, so that it can be found and deleted."""
        try:
            return self._database.load(TASKS, row, Task)
        except Problem as problem:
            return Task(
                id=row[0],
                kind="response",
                status="failed",
                created_at=datetime.fromtimestamp(0, UTC),
                model="",
                error=problem.details(),
            )

    def _insert_entry(self, db: sqlite3.Connection, owner: str, task_id: str, entry: Entry) -> None:
        row = (task_id, owner, entry.number, entry.last_event)
        self._database.insert(db, JOURNAL, row, _dump(entry.progress))


def _dump(record: BaseModel) -> bytes:
    return record.model_dump_json(exclude_none=True).encode()
