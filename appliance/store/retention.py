"""When stored records expire."""

import math
import time
from dataclasses import dataclass

from appliance.store.database import Database
from appliance.store.schema import TASKS, TURNS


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
    for table in (TURNS, TASKS):
        await database.erase(table, "expires_at <= ?", time.time())
