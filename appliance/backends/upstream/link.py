"""HTTP to one upstream.

It uses the library's transport and not its client, so there are no proxies, redirects or cookies,
and a request has only the headers written here. Nothing is decompressed.
"""

import asyncio
import re
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass

import httpx2
import msgspec

from appliance import __version__
from appliance.backends.upstream import faults
from appliance.backends.upstream.credentials import read_key, trust
from appliance.config.upstreams import UpstreamSettings
from appliance.dialects.openai.outgoing.pieces import unreadable
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem

MAX_BODY = 64 * 2**20
MAX_STREAM = 512 * 2**20
_MAX_ERROR = 2**16
# Only connecting has a limit of its own: loading a model or reading a prompt may take minutes.
_TIMEOUTS = {"connect": 4.0}
# llama-server and vLLM close a connection after five idle seconds. Ours are dropped before that.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=3)
# A connection that was closed already fails at once. After this long the upstream had the request,
# and sending it again might never end, as other requests keep leaving used connections.
_RESEND_SECONDS = 2.0
# An upstream that is back soon after a reset, or a router that forgot a connection, passes every
# survey and leaves that connection open for ever. Only the kernel's probes find it.
KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
_THIS_MACHINE = re.compile(r"http://(localhost|127\.[0-9.]+|\[::1])([:/]|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Body:
    chunks: AsyncIterator[bytes]
    closing_socket: socket.socket | None
    """The connection, if the upstream was asked to close it after the body."""

    @contextmanager
    def dozing(self) -> Iterator[None]:
        """Meanwhile a few tokens wake nobody. The end does, because it closes the connection."""
        self._wake_at(2**14)
        try:
            yield
        finally:
            self._wake_at(1)

    def _wake_at(self, count: int) -> None:
        # It may be closed by now, which each event loop reports in its own way.
        with suppress(OSError, ValueError):
            if self.closing_socket:
                self.closing_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)


class Link:
    def __init__(self, settings: UpstreamSettings) -> None:
        self.name = settings.name
        self.heard_at = time.monotonic()
        """When it last sent anything, on any connection."""
        # Servers show their address with /v1 as often as without.
        self._root = settings.url.removesuffix("/v1")
        self._key = read_key(settings)
        self._headers = {
            "User-Agent": f"lmsp-appliance/{__version__}",
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            **({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        self._transport = httpx2.AsyncHTTPTransport(
            verify=trust(settings),
            limits=_LIMITS,
            socket_options=[
                (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
                *((socket.IPPROTO_TCP, option, value) for option, value in KEEP_ALIVE.items()),
            ],
        )
        self._deadlines: set[asyncio.Timeout] = set()

    async def close(self) -> None:
        await self._transport.aclose()

    def hang_up(self) -> None:
        """End every open request. An upstream that froze or lost its power closes none."""
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def refusal(self, status: int, body: bytes) -> Problem:
        return faults.refusal(self.name, status, body, self._key)

    async def fetch(
        self, path: str, body: JsonObject | None = None, *, seconds: float | None = None
    ) -> bytes:
        """A GET, or with a body a POST."""
        async with self._open(path, body, seconds, MAX_BODY, close=False) as reply:
            return b"".join([chunk async for chunk in reply.chunks])

    def stream(self, path: str, body: JsonObject) -> AbstractAsyncContextManager[Body]:
        """Leaving early closes the connection, which cancels the work."""
        # On this machine a connection is cheap, and each waking takes a core from the upstream.
        return self._open(path, body, None, MAX_STREAM, close=bool(_THIS_MACHINE.match(self._root)))

    @asynccontextmanager
    async def _open(
        self, path: str, body: JsonObject | None, seconds: float | None, limit: int, *, close: bool
    ) -> AsyncIterator[Body]:
        request = httpx2.Request(
            "GET" if body is None else "POST",
            self._root + path,
            headers=self._headers | ({"Connection": "close"} if close else {}),
            content=None if body is None else msgspec.json.encode(body),
        )
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                reply = await self._send(request)
                async with aclosing(reply), aclosing(self._chunks(reply, limit)) as chunks:
                    self.heard_at = time.monotonic()
                    if not reply.is_success:
                        raise self.refusal(reply.status_code, await _start_of(chunks))
                    connection = reply.extensions["network_stream"]
                    yield Body(chunks, connection.get_extra_info("socket") if close else None)
        except httpx2.TransportError as error:
            raise faults.broken(self.name, error) from None
        except TimeoutError:
            raise faults.Silent(self.name, "does not answer") from None
        finally:
            self._deadlines.discard(deadline)

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        """llama-server closes a connection after a stream unannounced, so a used one may fail."""
        steps: set[str] = set()

        async def trace(step: str, _: object) -> None:
            steps.add(step)

        request.extensions = {"timeout": _TIMEOUTS, "trace": trace}
        first = None
        too_late = time.monotonic() + _RESEND_SECONDS
        while True:
            try:
                return await self._transport.handle_async_request(request)
            except httpx2.TransportError as error:
                first = first or error
                was_used = steps and "connection.connect_tcp.started" not in steps
                if not was_used or time.monotonic() > too_late:
                    raise first from first.__cause__

    async def _chunks(self, reply: httpx2.Response, limit: int) -> AsyncGenerator[bytes, None]:
        async with aclosing(reply.aiter_raw()) as chunks:
            async for chunk in chunks:
                self.heard_at = time.monotonic()
                if reply.num_bytes_downloaded > limit:
                    raise unreadable(f"an answer of more than {limit // 2**20} MiB")
                yield chunk


async def _start_of(chunks: AsyncIterator[bytes]) -> bytes:
    start = b""
    while len(start) < _MAX_ERROR and (chunk := await anext(chunks, None)):
        start += chunk
    return start
