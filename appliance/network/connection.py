"""One connection, spoken by Hypercorn, with its ways of lingering for ever closed off."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event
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

    async def _read_data(self) -> None:
        await super()._read_data()
        # Hypercorn would hold a socket that its client has closed for the whole idle time.
        await self.close_when_idle()

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        """Run the application, and discard whatever part of the body it leaves unread.

        Hypercorn cannot end a request while its queue of body parts is full.
        """
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        body_ended = asyncio.Event()
        end_held_back = False

        async def watching_receive() -> Any:
            message = await receive()
            if not message.get("more_body"):
                body_ended.set()
            return message

        async def holding_send(message: Any) -> None:
            nonlocal end_held_back
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            end_held_back = is_last and not body_ended.is_set()
            await send({**message, "more_body": True} if end_held_back else message)

        async def discard() -> None:
            while not body_ended.is_set():
                await watching_receive()

        try:
            await self._application(scope, watching_receive, holding_send)
        finally:
            # A task group that is being cancelled takes no new task, and needs none.
            with suppress(RuntimeError):
                if not body_ended.is_set():
                    self._task_group.spawn(discard)
        if end_held_back:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    await body_ended.wait()
            await send({"type": "http.response.body"})
