"""All that the rest of the appliance asks of the network."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from hypercorn.typing import ASGIFramework

from appliance.config import Settings
from appliance.network.authority import Secrets
from appliance.network.container import reachability_hint
from appliance.network.lan import Lan
from appliance.network.listeners import listen, listen_for_owner
from appliance.network.peers import identify
from appliance.network.server import ContextFor, Server
from appliance.network.urls import LOOPBACK_HOSTS, host_of
from appliance.network.visitors import Reception, Visitor
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Fatal
from appliance.protocol.pairing import PairingLink


class Network:
    def __init__(self, settings: Settings, service_id: str, secrets: Secrets) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called when pairing links or the notes beside them have changed."""
        self._settings = settings
        self._service_id = service_id
        self._secrets = secrets
        self._lan = Lan(settings, service_id) if settings.lan.enabled else None
        self._reception = Reception(settings, self._lan)
        self._listeners: dict[socket.socket, ContextFor | None] = {}

    async def open(self) -> None:
        settings = self._settings
        if self._lan and settings.lan.port == settings.port:
            raise Fatal(f"port (HTTP) and lan.port (HTTPS) are both {settings.port}: change one.")
        with ExitStack() as bound:
            for each in listen(settings.port, "port", beyond_loopback=settings.lan.enabled):
                self._listeners[bound.enter_context(each)] = None
            if self._lan:
                await self._lan.open(self._secrets)
                for each in listen(settings.lan.port, "lan.port", beyond_loopback=True):
                    self._listeners[bound.enter_context(each)] = self._lan.certificates.context_for
            self._listeners[listen_for_owner(settings.admin_socket)] = None
            bound.pop_all()

    async def serve(self, app: ASGIFramework, stop: asyncio.Event) -> None:
        server = Server(app, partial(identify, self._settings), self._settings.limits.stall_seconds)
        async with asyncio.TaskGroup() as group:
            group.create_task(server.run(self._listeners, stop))
            if self._lan:
                following = group.create_task(self._lan.follow(lambda: self.on_change()))
                await stop.wait()
                following.cancel()
        # While it exists, commands take it that the service to use is the one on this machine.
        self._settings.admin_socket.unlink(missing_ok=True)

    def visitor(self, scope: Mapping[str, Any]) -> Visitor:
        return self._reception.visitor(scope)

    @property
    def authority_pem(self) -> bytes | None:
        return self._lan.certificates.authority_pem if self._lan else None

    def pairing_link(self, code: str) -> PairingLink:
        direct = self._direct_lan
        fingerprint = direct.certificates.fingerprint if direct else None
        return PairingLink(self._link_base(), code, self._service_id, fingerprint)

    @property
    def _direct_lan(self) -> Lan | None:
        """Behind a proxy, clients see its address and its certificate."""
        return None if self._reception.public_url else self._lan

    def _link_base(self) -> str:
        if self._direct_lan:
            return self._direct_lan.secure_url()
        return self._reception.public_url or self._reception.loopback_url

    def notes(self) -> list[str]:
        """Lines to print beside a pairing code."""
        notes = self._direct_lan.notes() if self._direct_lan else []
        if host_of(self._link_base()) in LOOPBACK_HOSTS:
            notes.append(
                "A phone cannot use this link: it works on this machine only. For LAN mode, start "
                "with `scripts/run --lan`, or set LMSP_CONFIG to firmware-like-config/lan.toml."
            )
        if hint := reachability_hint(self._settings):
            notes.append(hint)
        return notes

    def status(self) -> JsonObject:
        return {
            "mode": "lan" if self._lan else "loopback",
            "url": self._link_base(),
            "http_url": self._reception.loopback_url,
            **(self._lan.status() if self._lan else {}),
        }
