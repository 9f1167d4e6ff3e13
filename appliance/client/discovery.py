"""The three ways to find a service, in LMSP's order: a given address, loopback, mDNS."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import httpx2

from appliance.client.description import Found, Way, anonymous, describe, normalise_address
from appliance.client.errors import Unreachable
from appliance.protocol.description import DEFAULT_PORT

LOOPBACK = [f"http://127.0.0.1:{DEFAULT_PORT}", f"http://[::1]:{DEFAULT_PORT}"]
BROWSE_SECONDS = 3.0
# A listing waits its whole time. This much covers a browser's first two queries.
LISTING_SECONDS = 1.3


@dataclass
class Search:
    """The caller stops at the first service that suits it, so later ways cost nothing."""

    address: str | None = None
    service_id: str | None = None
    last_seen: str | None = None
    browse_seconds: float = BROWSE_SECONDS
    faults: list[str] = field(default_factory=list)
    """Why the addresses that were expected to answer did not."""

    async def results(self) -> AsyncGenerator[Found]:
        known: dict[str, Way] = {self.address: "address"} if self.address else {}
        if self.last_seen:
            known.setdefault(self.last_seen, "last seen")
        async with anonymous() as http:
            for address, way in known.items():
                if found := await self._ask(http, address, way):
                    yield found
            for address in LOOPBACK:
                if address not in known and (found := await self._ask(http, address, "loopback")):
                    yield found
            async with aclosing(self._browse(http)) as announced:
                async for found in announced:
                    yield found

    async def _ask(self, http: httpx2.AsyncClient, address: str, way: Way) -> Found | None:
        try:
            found = await describe(http, address, way)
            if self.service_id not in {None, found.id}:
                raise Unreachable(f"{address} is another service, {found.name}.")
        except Unreachable as fault:
            if way != "loopback":
                self.faults.append(fault.detail)
            return None
        return found

    async def _browse(self, http: httpx2.AsyncClient) -> AsyncGenerator[Found]:
        from appliance.client import mdns

        confirmed: asyncio.Queue[Found] = asyncio.Queue()

        async def confirm(address: str, announced_id: str) -> None:
            if self.service_id in {None, announced_id}:
                with suppress(Unreachable):
                    found = await describe(http, address, "mdns")
                    if found.id == announced_id:
                        confirmed.put_nowait(found)

        try:
            async with mdns.browsing(confirm):
                deadline = asyncio.get_running_loop().time() + self.browse_seconds
                while found := await _next(confirmed, deadline):
                    yield found
        except OSError as error:
            self.faults.append(f"Cannot browse with mDNS: {error.strerror}.")


async def _next(queue: asyncio.Queue[Found], deadline: float) -> Found | None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            return await queue.get()
    return None


async def discover(address: str | None = None, seconds: float = LISTING_SECONDS) -> list[Found]:
    """The service at `address` if one answers there, and otherwise all that can be found.

    Ids prove nothing, so one id is listed once for each address that claims it by mDNS.
    """
    search = Search(address and normalise_address(address), browse_seconds=seconds)
    services: dict[tuple[str, str], Found] = {}
    async with aclosing(search.results()) as results:
        async for found in results:
            if found.way == "address":
                return [found]
            services.setdefault((found.id, found.address if found.way == "mdns" else ""), found)
    return list(services.values())
