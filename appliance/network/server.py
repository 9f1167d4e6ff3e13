"""Accepting connections, keeping their number bounded, and ending them at a stop.

Hypercorn's own loop counts nothing, cannot change a certificate, and on Python 3.12 and later
waits for every open stream before it stops.
"""

import asyncio
import logging
import resource
import socket
import ssl
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from hypercorn.typing import ASGIFramework

from appliance.network.connection import Connection, hypercorn_config
from appliance.network.peers import Peer

log = logging.getLogger(__name__)

# The admin socket, loopback and the LAN each have this many, so that none can shut out another.
CONNECTIONS = 1024
CONNECTIONS_PER_LAN_PEER = 512
# Connections kept just long enough to be told why they are refused. Any more are closed unread.
REFUSALS = 128
_REFUSAL_SECONDS = 5
_HANDSHAKE_SECONDS = 20
_GRACE_SECONDS = 2
_OPEN_FILES = 4096

# Gives the TLS context for a connection that was made to this local address.
ContextFor = Callable[[str], ssl.SSLContext]


class Server:
    def __init__(
        self, app: ASGIFramework, identify: Callable[[str | None], Peer], stall_seconds: float
    ) -> None:
        self._app = app
        self._identify = identify
        self._stall_seconds = stall_seconds
        # The client must be the one to close an idle connection, or its next request can be lost.
        # Go and Rust clients wait 90 s, and Caddy 120 s.
        self._usual = hypercorn_config(idle_seconds=stall_seconds * 1.25, requests=sys.maxsize)
        self._refusing = hypercorn_config(idle_seconds=_REFUSAL_SECONDS, requests=1)
        self._held: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: set[Connection] = set()

    async def run(
        self, listeners: Mapping[socket.socket, ContextFor | None], stop: asyncio.Event
    ) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))
        try:
            async with asyncio.TaskGroup() as group:
                accepting = [group.create_task(self._accept(*each)) for each in listeners.items()]
                await stop.wait()
                for task in accepting:
                    task.cancel()
        finally:
            for listener in listeners:
                listener.close()
            await self._end_connections()

    async def _end_connections(self) -> None:
        for connection in list(self._connections):
            await connection.close_when_idle()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_GRACE_SECONDS)
        for connection in self._connections:
            connection.writer.transport.abort()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept(self, listener: socket.socket, context_for: ContextFor | None) -> None:
        listener.setblocking(False)
        while True:
            try:
                accepted, address = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("Cannot accept a connection: %s.", error.strerror)
                await asyncio.sleep(1)
                continue
            peer = self._identify(None if listener.family == socket.AF_UNIX else address[0])
            task = asyncio.create_task(self._admit(accepted, peer, context_for))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            # A flood of connections must not keep the others from running.
            await asyncio.sleep(0)

    async def _admit(
        self, accepted: socket.socket, peer: Peer, context_for: ContextFor | None
    ) -> None:
        quotas = {peer.side: CONNECTIONS}
        if peer.side == "lan":
            quotas[str(peer.address)] = CONNECTIONS_PER_LAN_PEER
        crowded = not self._has_room(quotas)
        if crowded or not peer.allowed:
            quotas = {"refusals": REFUSALS}
            if not self._has_room(quotas):
                accepted.close()
                return
        # OSError covers a failed handshake and a peer that left, neither of which is news.
        with self._holding(quotas), suppress(OSError, TimeoutError):
            async with asyncio.timeout(_REFUSAL_SECONDS if "refusals" in quotas else None):
                await self._converse(accepted, {"peer": peer, "crowded": crowded}, context_for)

    def _has_room(self, quotas: Mapping[str, int]) -> bool:
        return all(self._held[name] < most for name, most in quotas.items())

    @contextmanager
    def _holding(self, quotas: Mapping[str, int]) -> Iterator[None]:
        places = Counter(quotas.keys())
        self._held += places
        try:
            yield
        finally:
            self._held -= places

    async def _converse(
        self, accepted: socket.socket, state: dict[str, Any], context_for: ContextFor | None
    ) -> None:
        if accepted.family != socket.AF_UNIX:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if sys.platform == "linux":
                milliseconds = min(max(int(self._stall_seconds * 1000), 1), 2**31 - 1)
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.connect_accepted_socket(
            lambda: protocol,
            accepted,
            ssl=context_for(accepted.getsockname()[0]) if context_for else None,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if context_for else None,
            ssl_shutdown_timeout=1 if context_for else None,
        )
        config = self._usual if state["peer"].allowed and not state["crowded"] else self._refusing
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        connection = Connection(self._app, config, state, reader, writer)
        self._connections.add(connection)
        try:
            await connection.run()
        finally:
            self._connections.discard(connection)
            transport.abort()
