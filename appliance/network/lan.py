"""LAN mode: keeping the certificate and the announcement in step with the machine's addresses."""

import asyncio
import logging
import socket
from collections.abc import Callable

from appliance.config import Settings
from appliance.config.lan import HOST_NAME, PRIVATE_NETWORKS
from appliance.network.addresses import LanAddress, lan_addresses
from appliance.network.authority import OwnAuthority, Secrets
from appliance.network.mounted import MountedCertificate
from appliance.network.peers import within
from appliance.network.tls import Certificates
from appliance.network.urls import url_for
from appliance.protocol.base import JsonObject

log = logging.getLogger(__name__)

_POLL_SECONDS = 1


class Lan:
    certificates: Certificates

    def __init__(self, settings: Settings, service_id: str) -> None:
        self._settings = settings
        # Unique without asking the network, and never the name that Avahi gives the machine.
        self._label = f"lmsp-{service_id[-8:].lower()}"
        self._machine = socket.gethostname().lower()
        # The bare host name stays out of certificates: to permit `dev` is to permit all of .dev.
        machine_local = f"{self._machine.partition('.')[0]}.local"
        self._names = [f"{self._label}.local", *filter(HOST_NAME.fullmatch, [machine_local])]
        self._addresses: list[LanAddress] = []
        self._announcer = None
        if settings.lan.announce:
            from appliance.network.announcing import Announcer

            self._announcer = Announcer(settings.name, self._names[0], settings.port, service_id)

    async def open(self, secrets: Secrets) -> None:
        lan = self._settings.lan
        if lan.certificate_file and lan.key_file:
            self.certificates = MountedCertificate(lan.certificate_file, lan.key_file, lan.hosts)
        else:
            hosts = [*lan.hosts, *self._names]
            self.certificates = await OwnAuthority.open(secrets, self._label, hosts)
        await self._refresh()

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Runs until it is cancelled, and then says goodbye."""
        try:
            while True:
                before = self.secure_url(), self.notes()
                try:
                    await self._refresh()
                except Exception:
                    # A full disk, or an interface that went while it was read. Serving goes on.
                    log.exception("Cannot bring the certificate up to date.")
                if before != (self.secure_url(), self.notes()):
                    log.info("The network or the certificate changed: %s", self.secure_url())
                    on_change()
                await self._announce()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            if self._announcer:
                await self._announcer.close()

    async def _refresh(self) -> None:
        self._addresses = lan_addresses()
        await self.certificates.refresh([str(each.ip) for each in self._addresses])

    async def _announce(self) -> None:
        if self._announcer:
            # A peer that is given a global address connects from one, and is refused for it.
            served = (*PRIVATE_NETWORKS, *self._settings.lan.allow_from)
            await self._announcer.follow(
                [each.ip for each in self._addresses if each.multicast and within(each.ip, served)]
            )

    def answers_to(self, host: str) -> bool:
        return host in self.certificates.hosts or host in self._names or host == self._machine

    def secure_url(self, host: str | None = None) -> str:
        """The HTTPS address, under `host` if the certificate holds it."""
        hosts = self.certificates.hosts
        return url_for(
            "https", host if host and host in hosts else hosts[0], self._settings.lan.port
        )

    def notes(self) -> list[str]:
        offline = [] if self._addresses else ["This machine has no network yet."]
        return [*offline, *self.certificates.notes()]

    def status(self) -> JsonObject:
        return {
            "https_url": self.secure_url(),
            "addresses": [str(each.ip) for each in self._addresses],
            "certificate": self.certificates.status(),
            "announcing": self._announcer
            and {
                "name": self._announcer.instance,
                "host": self._names[0],
                "fault": self._announcer.fault,
            },
        }
