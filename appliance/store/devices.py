"""Paired devices."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from appliance import files
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem
from appliance.store.database import Database
from appliance.store.schema import DEVICES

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
        revoked = marked_revoked(self._state_dir)
        rows = await self._database.read(lambda db: db.execute(DEVICES.select).fetchall())
        return [
            DeviceRecord.model_validate_json(self._database.unseal(DEVICES, row))
            for row in rows
            if row[0] not in revoked
        ]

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

    async def remove(self, device_id: str) -> None:
        """Remove a device and all that it stored.

        An empty file marks it first. That takes no data block, so the revocation holds on a full
        disk, and `finish_removals` erases the rows once there is room.
        """
        mark = self._state_dir / f"{_MARK}{device_id}"
        with suppress(OSError):
            mark.touch(mode=0o600)
            files.sync(self._state_dir)

        def erase(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM devices WHERE id = ?", (device_id,))
            for table in ("turns", "tasks", "usage"):
                db.execute(f"DELETE FROM {table} WHERE owner = ?", (device_id,))

        try:
            await self._database.write(erase)
        except Problem:
            if not mark.exists():
                raise
        else:
            mark.unlink(missing_ok=True)

    async def finish_removals(self) -> None:
        for device_id in marked_revoked(self._state_dir):
            await self.remove(device_id)

    async def stored_bytes(self, device_id: str) -> int:
        query = "SELECT bytes FROM usage WHERE owner = ?"
        row = await self._database.read(lambda db: db.execute(query, (device_id,)).fetchone())
        return int(row[0]) if row else 0
