"""Who may use the box. Devices are few, so all are held in memory."""

import logging
import secrets
from hashlib import sha256

from appliance.protocol.base import new_id, now
from appliance.protocol.devices import Device, Role
from appliance.protocol.errors import Problem
from appliance.store.devices import DeviceRecord, DeviceTable

audit = logging.getLogger("appliance.audit")

# Whoever reaches the owner-only socket. It has no token and cannot be revoked.
OWNER = Device(id="dev_" + "0" * 26, name="owner", role="admin", created_at=now())


class Devices:
    def __init__(self, table: DeviceTable) -> None:
        self._table = table
        self._by_id: dict[str, DeviceRecord] = {}
        self._by_hash: dict[str, DeviceRecord] = {}
        self._seen: set[str] = set()

    async def load(self) -> None:
        for record in await self._table.all():
            self._remember(record)

    def all(self) -> list[Device]:
        return [record.device for _, record in sorted(self._by_id.items())]

    def exists(self, device_id: str) -> bool:
        return device_id in self._by_id or device_id == OWNER.id

    def authenticate(self, token: str) -> Device:
        record = self._by_hash.get(_hash(token))
        if record is None:
            raise Problem(
                "invalid_token",
                "The token is wrong or was revoked. Pair again, or run `lmsp token NAME` on the "
                "box.",
            )
        record.device.last_seen_at = now()
        self._seen.add(record.device.id)
        return record.device

    async def add(self, name: str, role: Role, *, via: str) -> tuple[Device, str]:
        """Returns the device and its token, which is known nowhere else afterwards."""
        token = "lmsp_" + secrets.token_urlsafe(32)
        device = Device(id=new_id("dev"), name=name, role=role, created_at=now())
        record = DeviceRecord(device=device, token_hash=_hash(token))
        await self._table.add(record)
        self._remember(record)
        audit.info("paired", extra={"facts": {"device": device.id, "role": role, "via": via}})
        return device, token

    def disown(self, device_id: str, *, by: str) -> None:
        """Stop taking the device's token. Erasing it from the store comes after."""
        record = self._by_id.pop(device_id, None)
        if record is None:
            raise Problem("not_found", "There is no such device. `lmsp devices` lists them.")
        del self._by_hash[record.token_hash]
        audit.info("revoked", extra={"facts": {"device": device_id, "by": by}})

    async def save_last_seen(self) -> None:
        seen, self._seen = self._seen, set()
        if records := [self._by_id[device_id] for device_id in seen & self._by_id.keys()]:
            await self._table.update(records)

    def _remember(self, record: DeviceRecord) -> None:
        self._by_id[record.device.id] = self._by_hash[record.token_hash] = record


def _hash(token: str) -> str:
    # A token has 256 random bits, so a slow or salted hash would add nothing.
    return sha256(token.encode()).hexdigest()
