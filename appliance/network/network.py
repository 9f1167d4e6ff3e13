"""All that the rest of the appliance asks of the network."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from hypercorn.typing import ASGIFramework

from appliance.config import Settings
from appliance.network.listeners import listen, listen_for_owner
from appliance.network.peers import identify
from appliance.network.server import ContextFor, Server
from appliance.network.visitors import Reception, Visitor
from appliance.protocol.base import JsonObject
from appliance.protocol.pairing import PairingLink


class Network:
    def __init__(self, settings: Settings, service_id: str, secrets: Any) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._settings = settings
        self._service_id = service_id
        self._reception = Reception(settings, None)
        self._listeners: dict[socket.socket, ContextFor | None] = {}
        self.authority_pem: bytes | None = None

    async def open(self) -> None:
        self._listeners = dict.fromkeys(listen(self._settings.port, "port", beyond_loopback=False))
        self._listeners[listen_for_owner(self._settings.admin_socket)] = None

    async def serve(self, app: ASGIFramework, stop: asyncio.Event) -> None:
        server = Server(app, partial(identify, self._settings), self._settings.limits.stall_seconds)
        await server.run(self._listeners, stop)

    def visitor(self, scope: Mapping[str, Any]) -> Visitor:
        return self._reception.visitor(scope)

    def pairing_link(self, code: str) -> PairingLink:
        base = self._reception.public_url or self._reception.loopback_url
        return PairingLink(base, code, self._service_id)

    def notes(self) -> list[str]:
        return ["A phone cannot use this link. Set lan.enabled = true to turn LAN mode on."]

    def secure_url(self, visitor: Visitor) -> str | None:
        return None

    def status(self) -> JsonObject:
        return {"mode": "loopback"}
