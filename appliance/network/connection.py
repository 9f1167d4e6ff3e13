"""One connection, spoken by Hypercorn, with its ways of lingering for ever closed off."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import EventWrapper, WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.typing import ASGIFramework, LifespanState

# A client that is still sending when the connection closes may never see its refusal.
_LINGER_SECONDS = 2


def hypercorn_config(*, idle_seconds: float, requests: int) -> Config:
    config = Config()
    config.errorlog = logging.getLogger(__name__)
    config.include_server_header = False
    # This runs until a request's headers are complete, so it also ends a client that trickles them.
    config.keep_alive_timeout = idle_seconds
    config.keep_alive_max_requests = requests
    # Browsers send the cookies of every other program on the same host.
    config.h11_max_incomplete_size = 64 * 1024
    return config


class Connection(TCPServer):
    """`state` reaches the application as `scope["state"]`."""

    def __init__(
        self,
        app: ASGIFramework,
        config: Config,
        state: dict[str, Any],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._application = app
        self._turn = _Turn(writer)
        super().__init__(
            ASGIWrapper(self._answer),
            asyncio.get_running_loop(),
            config,
            WorkerContext(max_requests=None),
            LifespanState(state),
            reader,
            writer,
        )

    async def close_when_idle(self) -> None:
        await self.context.terminated.set()

    async def protocol_send(self, event: Event) -> None:
        # Hypercorn expects a reset, but not a peer that timed out or became unreachable.
        try:
            await super().protocol_send(event)
        except OSError:
            await self.protocol.handle(Closed())
        if self.writer.is_closing():
            await self._turn.set()

    async def _read_data(self) -> None:
        http1 = self.protocol.protocol
        assert isinstance(http1, H11Protocol), "TLS offers nothing else"
        http1.can_read = self._turn
        http1._check_protocol = _stay_on_http1  # type: ignore[method-assign]
        try:
            await super()._read_data()
        except ConnectionAbortedError:
            await self.protocol.handle(Closed())
        # Hypercorn would hold a socket that its client has closed for the whole idle time.
        await self.close_when_idle()

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        exchange = _Exchange(receive, send, self._task_group.spawn)
        try:
            await self._application(scope, exchange.receive, exchange.send)
        except Exception:
            exchange.discard_body()
            raise


async def _stay_on_http1(event: object) -> None:
    """Hypercorn lets any client switch to HTTP/2, which escapes the limits on a connection."""


class _Turn(EventWrapper):
    """What a pipelined request waits for. Hypercorn's own goes on waiting after a disconnect."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        super().__init__()
        self._writer = writer

    async def wait(self) -> None:
        if not self._writer.is_closing():
            await super().wait()
        if self._writer.is_closing():
            raise ConnectionAbortedError


class _Exchange:
    """One request and its answer. Whatever part of the body is left unread is discarded.

    Hypercorn cannot end a request while its queue of body parts is full.
    """

    def __init__(self, receive: Any, send: Any, spawn: Callable[[Any], None]) -> None:
        self._receive = receive
        self._send = send
        self._spawn = spawn
        self._reading = asyncio.Lock()
        self._body_ended = asyncio.Event()
        self._discarding = self._disconnected = False

    async def receive(self) -> Any:
        message = await self._next()
        # Quart would keep in memory what nobody is going to read.
        while self._discarding and message["type"] == "http.request":
            message = await self._next()
        return message

    async def _next(self) -> Any:
        # The application may still be listening while the body is discarded, and it must hear of
        # the disconnect whichever of the two was handed it.
        async with self._reading:
            if self._disconnected:
                return {"type": "http.disconnect"}
            message = await self._receive()
            self._disconnected = message["type"] == "http.disconnect"
            if not message.get("more_body"):
                self._body_ended.set()
            return message

    async def send(self, message: Any) -> None:
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last and not self._body_ended.is_set():
            await self._send({**message, "more_body": True})
            self.discard_body()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    await self._body_ended.wait()
            message = {"type": "http.response.body"}
        await self._send(message)

    def discard_body(self) -> None:
        async def discard() -> None:
            while not self._body_ended.is_set():
                await self._next()

        self._discarding = True
        self._spawn(discard)
