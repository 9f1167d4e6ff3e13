"""Stored responses. Each points to the one that it continued, so together they form trees."""

import sqlite3
import time

from pydantic import BaseModel, ConfigDict

from appliance.protocol.errors import Problem
from appliance.protocol.items import Item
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


class TurnTable:
    def __init__(self, database: Database, retention: Retention) -> None:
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
            return Turn.model_validate_json(self._database.unseal(TURNS, row)) if row else None

        return await self._database.read(get)

    async def history(self, owner: str, response_id: str) -> list[Item]:
        """The conversation up to and with this response: all of it, or a problem."""

        def walk(db: sqlite3.Connection) -> list[Item]:
            turns: list[Turn] = []
            wanted: str | None = response_id
            while wanted is not None:
                row = db.execute(_LIVE, (wanted, owner, time.time())).fetchone()
                if row is None:
                    raise _missing(wanted, is_ancestor=bool(turns))
                turns.append(Turn.model_validate_json(self._database.unseal(TURNS, row)))
                wanted = row[2]
            return [item for t in reversed(turns) for item in t.request.items + t.response.output]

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
