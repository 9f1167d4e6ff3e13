"""Pairing codes. They live in memory only: a restart voids them."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from appliance.core.devices import Devices
from appliance.core.errands import to_the_end
from appliance.core.feed import Signal
from appliance.protocol.base import now
from appliance.protocol.devices import Device, Role
from appliance.protocol.errors import Problem
from appliance.protocol.pairing import new_code, normalise_code

audit = logging.getLogger("appliance.audit")

LIFETIME = timedelta(minutes=10)
# The log gets its next code while the last one still has this long to live.
_OVERLAP = timedelta(minutes=1)
_MAX_PEERS = 4096


@dataclass(frozen=True)
class Code:
    text: str
    role: Role
    expires_at: datetime
    issuer: str | None
    """A device's id, or None for the code that the log shows while there is no device."""


@dataclass
class _Allowance:
    """A token bucket of wrong guesses."""

    burst: float
    per_second: float
    used: float = 0
    updated: float = field(default_factory=time.monotonic)

    def wait(self) -> float:
        moment = time.monotonic()
        self.used = max(0, self.used - (moment - self.updated) * self.per_second)
        self.updated = moment
        return max(0, (self.used + 1 - self.burst) / self.per_second)


class Pairing:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._codes: dict[str, Code] = {}
        self._everyone = _Allowance(burst=200, per_second=20)
        self._peers: dict[str, _Allowance] = {}
        self._changed = Signal()
        # Held while a device is stored, so that a code is spent once, and only if that succeeds.
        self._adding = asyncio.Lock()

    def issue(self, role: Role, issuer: str | None) -> Code:
        self._keep(lambda code: code.expires_at > now())
        code = Code(new_code(), role, now() + LIFETIME, issuer)
        self._codes[code.text] = code
        return code

    async def redeem(self, typed: str, name: str, peer: str) -> tuple[Device, str]:
        return await to_the_end(self._redeem(typed, name, peer))

    async def add_without_code(self, name: str, role: Role, *, by: str) -> tuple[Device, str]:
        async def add() -> tuple[Device, str]:
            async with self._adding:
                return await self._add(name, role, via=by)

        return await to_the_end(add())

    def device_revoked(self, device_id: str) -> None:
        self._keep(lambda code: code.issuer != device_id)
        self._changed.notify()

    def show_again(self) -> None:
        self._changed.notify()

    async def keep_first_code(self, show: Callable[[Code], None]) -> None:
        """While there is no device, keep a live admin code on show."""
        while True:
            if self._devices.all():
                await self._changed.wait()
            else:
                show(self.issue("admin", None))
                await self._changed.wait((LIFETIME - _OVERLAP).total_seconds())

    async def _redeem(self, typed: str, name: str, peer: str) -> tuple[Device, str]:
        async with self._adding:
            allowances = self._allowances(peer)
            # The limit holds for a right code too, or it would not slow a guesser at all.
            if wait := math.ceil(max(allowance.wait() for allowance in allowances)):
                raise Problem(
                    "rate_limited",
                    f"Too many wrong codes. Try again in {wait} s; your code is not cancelled.",
                    retry_after=wait,
                )
            code = self._codes.get(normalise_code(typed))
            if code and code.expires_at > now():
                paired = await self._add(name, code.role, via=peer)
                self._codes.pop(code.text, None)
                return paired
        for allowance in allowances:
            allowance.used += 1
        audit.warning("code refused", extra={"facts": {"peer": peer}})
        raise Problem(
            "invalid_code",
            "The pairing code is wrong, used or older than ten minutes. Get another with "
            "`lmsp pair` on the box, or from an admin's device.",
            param="code",
        )

    async def _add(self, name: str, role: Role, *, via: str) -> tuple[Device, str]:
        paired = await self._devices.add(name, role, via=via)
        self._keep(lambda code: code.issuer is not None)
        return paired

    def _keep(self, wanted: Callable[[Code], bool]) -> None:
        self._codes = {text: code for text, code in self._codes.items() if wanted(code)}

    def _allowances(self, peer: str) -> tuple[_Allowance, _Allowance]:
        own = self._peers.pop(peer, None) or _Allowance(burst=10, per_second=0.2)
        self._peers[peer] = own
        if len(self._peers) > _MAX_PEERS:
            del self._peers[next(iter(self._peers))]
        return own, self._everyone
