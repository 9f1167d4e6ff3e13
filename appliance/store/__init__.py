"""The appliance's state: SQLite, with every record encrypted under a key that is kept apart."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from appliance import files
from appliance.config import Settings
from appliance.protocol.base import new_id
from appliance.protocol.errors import Fatal
from appliance.store.database import Database
from appliance.store.devices import DeviceTable
from appliance.store.folder import database_path, locked, preflight, settle_key, write_database
from appliance.store.retention import Retention
from appliance.store.schema import SECRETS, SERVICE_ID
from appliance.store.secrets import Secrets
from appliance.store.tasks import TaskTable
from appliance.store.turns import TurnTable

__all__ = ["Store", "open_store", "preflight"]


class Store:
    def __init__(self, settings: Settings, database: Database, service_id: str) -> None:
        retention = Retention(settings.retention_days * 24 * 3600)
        self.service_id = service_id
        self.database = database
        self.secrets = Secrets(database)
        self.devices = DeviceTable(database, settings.state_dir)
        self.turns = TurnTable(database, retention, settings.limits.body)
        self.tasks = TaskTable(database, retention, self.turns)


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store]:
    """Open the store, or create it and its key on a first start."""
    if not settings.state_dir.exists():
        preflight(settings)
    with locked(settings):
        database = _open_database(settings)
        try:
            service_id = await Secrets(database).get(SERVICE_ID)
            assert service_id, "the key was proved on this record"
            yield Store(settings, database, service_id.decode())
        finally:
            await database.close()


def _open_database(settings: Settings) -> Database:
    cipher = settle_key(settings)
    path = database_path(settings)
    if not path.exists():
        write_database(settings, cipher, [(SECRETS.name, [SERVICE_ID], new_id("svc").encode())])
    try:
        # What a killed restore or rotation left would outlast every deletion.
        files.draft_of(path).unlink(missing_ok=True)
        return Database(path, cipher)
    except (sqlite3.Error, OSError) as error:
        raise Fatal(
            f"Cannot write the store {path}: {error}. Check that its volume has free space."
        ) from None
