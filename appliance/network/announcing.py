"""The DNS-SD announcement, over mDNS."""

import logging
import unicodedata
from collections.abc import Sequence

from zeroconf import (
    NonUniqueNameException,
    NotRunningException,
    RecordUpdate,
    RecordUpdateListener,
    ServiceInfo,
    Zeroconf,
)
from zeroconf._dns import DNSService
from zeroconf.asyncio import AsyncZeroconf

from appliance.network.peers import Address
from appliance.protocol.description import SERVICE_TYPE

log = logging.getLogger(__name__)
# It complains of other devices' packets, of addresses that have just gone, and of each failed try.
logging.getLogger("zeroconf").setLevel(logging.CRITICAL)

_LONGEST_LABEL = 63


def instance_name(name: str, suffix: str = "") -> str:
    """A display name as one DNS label."""
    # The library cannot escape a dot, so that becomes a character which looks like one.
    text = unicodedata.normalize("NFC", name).replace(".", "\N{ONE DOT LEADER}")
    words = "".join(" " if unicodedata.category(each) == "Cc" else each for each in text).split()
    label = " ".join(words).encode()[: _LONGEST_LABEL - len(suffix)].decode(errors="ignore")
    return (label.rstrip() or "LMSP") + suffix


class Announcer(RecordUpdateListener):
    def __init__(self, name: str, host: str, port: int, service_id: str) -> None:
        self._server = f"{host}."
        self._port = port
        self._properties = {"v": "1", "id": service_id, "path": "/", "auth": "pairing"}
        self._name = instance_name(name)
        self._unique_name = instance_name(name, f" ({service_id[-6:]})")
        self._zeroconf: AsyncZeroconf | None = None
        self._announced: tuple[str, Sequence[Address]] | None = None
        self.instance: str | None = None
        """The name that is being announced."""
        self.fault: str | None = None

    async def follow(self, addresses: Sequence[Address]) -> None:
        """Called every second. Starts afresh when the addresses change or the name is taken."""
        if self._announced == (self._name, addresses):
            return
        await self.close()
        name = self._name
        try:
            if addresses:
                await self._announce(name, addresses)
        except NonUniqueNameException:
            self._name = self._unique_name
            await self.follow(addresses)
        except (OSError, RuntimeError, NotRunningException) as error:
            # RuntimeError is the library's answer to an address that has gone in the meantime, and
            # the last its answer to sockets that did not open within nine seconds.
            fault = (
                f"Cannot announce: {str(error) or 'mDNS did not start'}. If another program holds "
                "UDP port 5353, let it share the port (for Avahi: disallow-other-stacks=no)."
            )
            if fault != self.fault:
                log.warning(fault)
            self.fault = fault
        else:
            self._announced, self.fault = (name, addresses), None

    async def _announce(self, name: str, addresses: Sequence[Address]) -> None:
        # Listening on IPv6 would answer anyone who has the machine's global address.
        senders = [each for each in addresses if each.version == 4] or addresses
        self._zeroconf = AsyncZeroconf(interfaces=[str(each) for each in senders])
        self._zeroconf.zeroconf.async_add_listener(self, None)
        info = ServiceInfo(
            SERVICE_TYPE,
            f"{name}.{SERVICE_TYPE}",
            port=self._port,
            properties=self._properties,
            server=self._server,
            addresses=[each.packed for each in addresses],
        )
        # The unique name can only clash with a cache that remembers this very box.
        sent = await self._zeroconf.async_register_service(
            info, cooperating_responders=name == self._unique_name
        )
        await sent
        self.instance = name
        log.info("Announcing %r as %s.", name, self._server.removesuffix("."))

    def async_update_records(self, zc: Zeroconf, now: float, records: list[RecordUpdate]) -> None:
        """Notice a box with the same name, which probing misses when both start at once.

        Both then give the name up: the first one's goodbye erases it from every cache.
        """
        key = f"{self._name}.{SERVICE_TYPE}".lower()
        for record in (update.new for update in records):
            is_namesake = isinstance(record, DNSService) and record.server_key != self._server
            if is_namesake and record.key == key:
                self._name = self._unique_name

    async def close(self) -> None:
        """Say goodbye."""
        self._announced = self.instance = None
        if self._zeroconf:
            await self._zeroconf.async_close()
            self._zeroconf = None
