"""Getting a request to a service, wherever it is by now."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Self

import httpx2

from appliance.client.description import Found, Kind, describe
from appliance.client.discovery import Search
from appliance.client.errors import Unreachable, losing_connection
from appliance.client.keyring import Keyring, Pairing
from appliance.client.trust import CONNECT_SECONDS, Trust
from appliance.protocol.errors import Problem

_REREAD_SECONDS = 60
_WRITE_SECONDS = 60
_NOTHING_WAS_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout)


class Connection(ABC):
    """Reads the description again every minute, and after any failure."""

    def __init__(self, http: httpx2.AsyncClient, token: str | None) -> None:
        self._http = http
        if token:
            http.headers["Authorization"] = f"Bearer {token}"
        self._found: Found | None = None
        self._fresh_until = 0.0
        self._search: asyncio.Task[Found] | None = None

    @abstractmethod
    async def _locate(self) -> Found: ...

    def _base(self, found: Found, kind: Kind) -> httpx2.URL:
        return found.interface(kind)

    async def service(self) -> Found:
        if self._found is None or time.monotonic() >= self._fresh_until:
            # Requests that arrive together share one search, and its failure.
            if self._search is None or self._search.done():
                self._search = asyncio.create_task(self._locate())
            return self._keep(await asyncio.shield(self._search))
        return self._found

    def _keep(self, found: Found) -> Found:
        self._found, self._fresh_until = found, time.monotonic() + _REREAD_SECONDS
        return found

    @asynccontextmanager
    async def open(
        self,
        kind: Kind,
        method: str,
        path: str,
        content: bytes,
        headers: Mapping[str, str],
        silence: float | None,
    ) -> AsyncIterator[httpx2.Response]:
        """A reply of any status, not yet read. `path` is encoded, and relative to the interface."""
        timeout = httpx2.Timeout(silence, connect=CONNECT_SECONDS, write=_WRITE_SECONDS)

        async def send() -> httpx2.Response:
            url = f"{self._base(await self.service(), kind)}{path}"
            request = self._http.build_request(
                method, url, content=content, headers=headers, timeout=timeout
            )
            return await self._http.send(request, stream=True)

        try:
            with losing_connection():
                try:
                    reply = await send()
                except httpx2.TransportError as error:
                    repeatable = method == "GET" or "Idempotency-Key" in headers
                    if not (repeatable or isinstance(error, _NOTHING_WAS_SENT)):
                        raise
                    self._fresh_until = 0
                    reply = await send()
                async with aclosing(reply):
                    if not reply.is_success:
                        self._fresh_until = 0
                    yield reply
        except Problem:
            self._fresh_until = 0
            raise

    async def aclose(self) -> None:
        if self._search:
            self._search.cancel()
            await asyncio.gather(self._search, return_exceptions=True)
        await self._http.aclose()


class PairedConnection(Connection):
    """Finds the service by its id, and takes the first address that proves to be it."""

    def __init__(self, pairing: Pairing, keyring: Keyring, address: str | None = None) -> None:
        super().__init__(pairing.trust.http(), pairing.token)
        self._pairing = pairing
        self._keyring = keyring
        self._address = address

    async def _locate(self) -> Found:
        pairing = self._pairing
        last_seen = self._found.address if self._found else pairing.last_seen
        search = Search(self._address, pairing.service_id, last_seen)
        async with aclosing(search.results()) as results:
            async for found in results:
                try:
                    await pairing.trust.prove(found)
                except Problem as fault:
                    search.faults.append(fault.detail)
                    continue
                # The hint only saves time, so a read-only home folder need not stop the work.
                with suppress(OSError):
                    self._keyring.note_address(found.id, found.address)
                return found
        faults = " ".join(dict.fromkeys(search.faults))
        raise Unreachable(f"Cannot find {pairing.service_name}. {faults}")


class TokenConnection(Connection):
    """A token that came with an address goes where that says, but in the clear only to its host."""

    def __init__(self, address: str, token: str, trust: Trust) -> None:
        super().__init__(trust.http(), token)
        self._address = address

    @classmethod
    async def to(cls, address: str, token: str) -> Self:
        found = await _verified_description(address)
        interface = found.interface("lmsp")
        if address.startswith("https:") or interface.scheme == "http":
            Trust.of(httpx2.URL(address)).check(interface)
        connection = cls(address, token, Trust.of(interface))
        connection._keep(found)
        return connection

    async def _locate(self) -> Found:
        return await _verified_description(self._address)


async def _verified_description(address: str) -> Found:
    async with Trust.of(httpx2.URL(address)).http() as http:
        return await describe(http, address, "address")


class SocketConnection(Connection):
    """The appliance's owner-only socket, where being able to connect makes one an admin."""

    _ROOT = "http://localhost"

    def __init__(self, socket: Path) -> None:
        transport = httpx2.AsyncHTTPTransport(uds=str(socket), verify=False)
        super().__init__(httpx2.AsyncClient(transport=transport, trust_env=False), None)
        self._socket = socket

    async def _locate(self) -> Found:
        try:
            return await describe(self._http, self._ROOT, "address")
        except Unreachable as fault:
            cause = fault.detail.rpartition(": ")[2]
            raise Unreachable(
                f"No service answers at {self._socket}: {cause} Start it, or run this command as "
                "its user and with its LMSP_CONFIG."
            ) from None

    def _base(self, found: Found, kind: Kind) -> httpx2.URL:
        # The description's URLs are for the network.
        return httpx2.URL(f"{self._ROOT}/lmsp/v1/")
