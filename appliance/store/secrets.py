"""Named values of the appliance's own: its id and its private keys."""

import sqlite3

from appliance.store.database import Database
from appliance.store.schema import SECRETS


class Secrets:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, name: str) -> bytes | None:
        query = f"{SECRETS.select} WHERE name = ?"
        row = await self._database.read(lambda db: db.execute(query, (name,)).fetchone())
        return self._database.unseal(SECRETS, row) if row else None

    async def put(self, name: str, value: bytes) -> None:
        def put(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM secrets WHERE name = ?", (name,))
            self._database.insert(db, SECRETS, (name,), value)

        await self._database.write(put)
