"""When stored records expire."""

import math
import sqlite3
import time
from dataclasses import dataclass
from functools import partial

from appliance.store.database import Database


@dataclass(frozen=True)
class Retention:
    seconds: float

    def deadline(self) -> int:
        """When a record that is used now expires.

        Rounded up to a hundredth of the period, so that renewing a conversation that is in steady
        use rewrites none of its turns.
        """
        step = math.ceil(self.seconds / 100)
        return math.ceil((time.time() + self.seconds) / step) * step


async def erase_expired(database: Database) -> list[tuple[str, str]]:
    """Returns the owner and id of each turn that was erased."""

    def erase_some(table: str, db: sqlite3.Connection) -> list[tuple[str, str]]:
        # A few at a time, so that running tasks get their commits in between.
        query = (
            f"DELETE FROM {table} WHERE id IN "
            f"(SELECT id FROM {table} WHERE expires_at <= ? LIMIT 200) RETURNING owner, id"
        )
        return db.execute(query, (time.time(),)).fetchall()

    while await database.write(partial(erase_some, "tasks")):
        pass
    erased: list[tuple[str, str]] = []
    while some := await database.write(partial(erase_some, "turns")):
        erased += some
    return erased
