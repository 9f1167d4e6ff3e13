"""Browsing for announcements. They are hints, which the caller confirms."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from urllib.parse import quote

from zeroconf import BadTypeInNameException, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncZeroconf

from appliance.protocol.description import SERVICE_TYPE

# Whoever is on the network can announce without end.
_MAX_ADDRESSES = 256

Confirm = Callable[[str, str], Awaitable[None]]


@asynccontextmanager
async def browsing(confirm: Confirm) -> AsyncIterator[None]:
    """Call `confirm(address, announced id)` for every announced address, several at a time."""
    tried: set[str] = set()
    tasks: set[asyncio.Future[None]] = set()

    def start(work: Awaitable[None]) -> None:
        tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(tasks.discard)

    async def resolve(name: str) -> None:
        try:
            info = await mdns.async_get_service_info(SERVICE_TYPE, name)
        except BadTypeInNameException:
            return
        if info is None:
            return
        txt = {key.lower(): value for key, value in info.decoded_properties.items()}
        if txt.get("v") != "1" or not (announced_id := txt.get("id")):
            return
        path = quote((txt.get("path") or "").strip("/"), safe="/%")
        for host in info.parsed_addresses():
            literal = f"[{host}]" if ":" in host else host
            address = f"http://{literal}:{info.port}/{path}".rstrip("/")
            if address not in tried and len(tried) < _MAX_ADDRESSES:
                tried.add(address)
                start(confirm(address, announced_id))

    def changed(
        zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
    ) -> None:
        if state_change is not ServiceStateChange.Removed:
            start(resolve(name))

    async with AsyncZeroconf() as mdns:
        try:
            async with AsyncServiceBrowser(mdns.zeroconf, SERVICE_TYPE, handlers=[changed]):
                yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
