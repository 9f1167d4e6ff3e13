"""When stored records expire."""

import math
import sqlite3
import time
from dataclasses import dataclass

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


async def erase_expired(database: Database) -> None:
    def erase_some(db: sqlite3.Connection) -> int:
        # A few at a time, so that running tasks get their commits in between.
        return sum(
            db.execute(
                f"DELETE FROM {table} WHERE id IN "
                f"(SELECT id FROM {table} WHERE expires_at <= ? LIMIT 200)",
                (time.time(),),
            ).rowcount
            for table in ("turns", "tasks")
        )

    while await database.write(erase_some):
        pass
