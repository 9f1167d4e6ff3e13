"""Stored responses. Each points to the one that it continued, so together they form trees."""

import sqlite3
import time

from pydantic import AliasPath, BaseModel, ByteSize, ConfigDict, Field
from pydantic_core import to_json

from appliance.protocol.errors import Problem
from appliance.protocol.items import Item, Message
from appliance.protocol.json_text import footprint
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Response
from appliance.protocol.tasks import task_id_of
from appliance.store.database import Database
from appliance.store.retention import Retention
from appliance.store.schema import TURNS

_LIVE = f"{TURNS.select} WHERE id = ? AND owner = ? AND expires_at > ?"


class Turn(BaseModel):
    model_config = ConfigDict(defer_build=True)

    request: ResponseRequest
    """As the client sent it, without the earlier turns."""
    response: Response


class _Exchange(BaseModel):
    """What a later turn needs of a `Turn`. Its tools and log-probabilities can be far larger."""

    model_config = ConfigDict(defer_build=True)

    input: str | list[Item] = Field(validation_alias=AliasPath("request", "input"))
    output: list[Item] = Field(validation_alias=AliasPath("response", "output"))

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Message(role="user", content=self.input), *self.output]
        return self.input + self.output


class TurnTable:
    def __init__(self, database: Database, retention: Retention, longest: ByteSize) -> None:
        self._longest = longest
        self._database = database
        self._retention = retention

    async def add(self, owner: str, turn: Turn) -> None:
        await self._database.write(lambda db: self.insert(db, owner, turn))

    def insert(self, db: sqlite3.Connection, owner: str, turn: Turn) -> None:
        deadline = self._retention.deadline()
        parent = turn.request.previous_response_id
        row = (turn.response.id, owner, parent, deadline)
        self._database.insert(db, TURNS, row, turn.model_dump_json(exclude_none=True).encode())
        _renew(db, owner, parent, deadline)

    async def get(self, owner: str, response_id: str) -> Turn | None:
        def get(db: sqlite3.Connection) -> Turn | None:
            row = db.execute(_LIVE, (response_id, owner, time.time())).fetchone()
            return self._database.load(TURNS, row, Turn) if row else None

        return await self._database.read(get)

    async def has(self, owner: str, response_id: str) -> bool:
        query = "SELECT 1 FROM turns WHERE id = ? AND owner = ?"
        values = (response_id, owner)
        return await self._database.read(lambda db: bool(db.execute(query, values).fetchall()))

    async def history(self, owner: str, response_id: str) -> tuple[list[Item], int]:
        """The conversation up to and with this response, and its footprint: all, or a problem."""

        def walk(db: sqlite3.Connection) -> tuple[list[Item], int]:
            turns: list[list[Item]] = []
            size = 0
            wanted: str | None = response_id
            while wanted is not None:
                row = db.execute(_LIVE, (wanted, owner, time.time())).fetchone()
                if row is None:
                    raise _missing(wanted, is_ancestor=bool(turns))
                exchange = self._database.load(TURNS, row, _Exchange)
                size += footprint(to_json(exchange))
                if size > self._longest:
                    raise _too_long(self._longest)
                turns.append(exchange.items)
                wanted = row[2]
            return [item for items in reversed(turns) for item in items], size

        return await self._database.read(walk)

    async def delete(self, owner: str, response_id: str) -> bool:
        """Erase a response, and the task that made it, whose events hold the same text."""

        def delete(db: sqlite3.Connection) -> bool:
            erased = sum(
                db.execute(f"DELETE FROM {table} WHERE id = ? AND owner = ?", (key, owner)).rowcount
                for table, key in (("turns", response_id), ("tasks", task_id_of(response_id)))
            )
            return erased > 0

        return await self._database.write(delete)


def _renew(db: sqlite3.Connection, owner: str, turn_id: str | None, deadline: int) -> None:
    # No turn expires before its children, so the walk ends at the first that needs no renewing.
    query = (
        "UPDATE turns SET expires_at = ?1 WHERE id = ?2 AND owner = ?3 AND expires_at < ?1 "
        "RETURNING parent"
    )
    while turn_id and (rows := db.execute(query, (deadline, turn_id, owner)).fetchall()):
        turn_id = rows[0][0]


def _too_long(longest: ByteSize) -> Problem:
    return Problem(
        "too_large",
        f"The earlier turns of this conversation are over {longest.human_readable()} "
        "(limits.body). Start a new conversation, with the part that you need as input.",
        param="previous_response_id",
    )


def _missing(response_id: str, *, is_ancestor: bool) -> Problem:
    if is_ancestor:
        return Problem(
            "history_incomplete",
            f"An earlier turn of this conversation ({response_id}) was deleted or has expired. "
            "Start a new conversation, or send the history that you want as input.",
            param="previous_response_id",
        )
    return Problem(
        "not_found",
        "previous_response_id names no stored response of this device. It may be unfinished, "
        "deleted, expired or made with store: false. Send the history as input instead.",
        param="previous_response_id",
    )
