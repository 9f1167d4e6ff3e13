"""Paired devices."""

import asyncio
import logging
import sqlite3
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from appliance import files
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem
from appliance.store.database import Database
from appliance.store.schema import DEVICES, TASKS, TURNS

log = logging.getLogger(__name__)

_MARK = "revoked-"


class DeviceRecord(BaseModel):
    device: Device
    token_hash: str


def marked_revoked(state_dir: Path) -> set[str]:
    """The devices that are revoked though their rows may still stand."""
    return {path.name.removeprefix(_MARK) for path in state_dir.glob(f"{_MARK}*")}


class DeviceTable:
    def __init__(self, database: Database, state_dir: Path) -> None:
        self._database = database
        self._state_dir = state_dir

    async def all(self) -> list[DeviceRecord]:
        """A device whose record is damaged is left out, and has to pair again."""
        revoked = self.marked()
        records = []
        for row in await self._database.read(lambda db: db.execute(DEVICES.select).fetchall()):
            try:
                if row[0] not in revoked:
                    records.append(self._database.load(DEVICES, row, DeviceRecord))
            except Problem:
                log.error("a device's record is damaged", extra={"facts": {"device": row[0]}})
        return records

    async def add(self, record: DeviceRecord) -> None:
        plain = record.model_dump_json().encode()
        await self._database.write(
            lambda db: self._database.insert(db, DEVICES, (record.device.id,), plain)
        )

    async def update(self, records: list[DeviceRecord]) -> None:
        """A device that was removed meanwhile stays removed."""
        cipher = self._database.cipher
        rows = [
            (DEVICES.seal(cipher, (r.device.id,), r.model_dump_json().encode()), r.device.id)
            for r in records
        ]
        query = "UPDATE devices SET sealed = ? WHERE id = ?"
        await self._database.write(lambda db: db.executemany(query, rows).rowcount)

    async def mark(self, device_id: str) -> None:
        """Make a revocation last, by an empty file. That needs no block of a full disk."""

        def mark() -> None:
            with suppress(OSError):
                (self._state_dir / f"{_MARK}{device_id}").touch(mode=0o600)
                files.sync(self._state_dir)

        await asyncio.to_thread(mark)

    def marked(self) -> set[str]:
        return marked_revoked(self._state_dir)

    async def remove(self, device_id: str) -> None:
        """Erase a device, all that it stored, and its mark. On a full disk the mark stays."""
        mark = self._state_dir / f"{_MARK}{device_id}"

        def erase(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM devices WHERE id = ?", (device_id,))
            db.execute("DELETE FROM usage WHERE owner = ?", (device_id,))

        try:
            for table in (TURNS, TASKS):
                await self._database.erase(table, "owner = ?", device_id)
            await self._database.write(erase)
        except Problem:
            if not mark.exists():
                raise
        else:
            mark.unlink(missing_ok=True)

    async def stored_bytes(self, device_id: str) -> int:
        query = "SELECT bytes FROM usage WHERE owner = ?"
        row = await self._database.read(lambda db: db.execute(query, (device_id,)).fetchone())
        return int(row[0]) if row else 0
