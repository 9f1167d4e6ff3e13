"""A service's OpenAI and Ollama interfaces on this machine's loopback, with no token asked.

Whoever can reach the bridge uses its token. So it serves programs and turns away web pages, and it
leads nowhere but below those two interfaces.
"""

import asyncio
import json
from collections.abc import Collection, Coroutine, Mapping
from urllib.parse import quote

import httpx2
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, HTTPScope, Scope

from appliance.client.connection import Connection
from appliance.client.description import Kind
from appliance.config.limits import Limits
from appliance.dialects.ollama import errors as ollama_errors
from appliance.dialects.openai import errors as openai_errors
from appliance.network.urls import LOOPBACK_HOSTS, host_in, origin_of
from appliance.protocol.errors import Problem

# Nothing else is passed on: least of all a key that the application holds for another service.
_REQUEST_HEADERS = ("accept", "content-type", "last-event-id")
_REPLY_HEADERS = ("cache-control", "content-type", "retry-after", "x-request-id")
_ERROR_FRAMES = {"text/event-stream": b"data: %s\n\n", "application/x-ndjson": b"%s\n"}
_MAX_BODY = Limits().body


class Bridge:
    """An ASGI application."""

    def __init__(self, connection: Connection, allow_origins: Collection[str] = ()) -> None:
        self._connection = connection
        self._origins = {origin_of(origin) for origin in allow_origins}

    async def __call__(
        self, scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008, "reason": None})
        if scope["type"] != "http":
            return
        headers = httpx2.Headers(list(scope["headers"]), encoding="latin-1")
        reply = _Reply(send, "openai" if scope["path"].startswith("/v1/") else "ollama")
        try:
            reply.cors = self._admit(headers)
            path = _path_below_interface(scope)
            if reply.cors and scope["method"] == "OPTIONS":
                await reply.whole(204, _preflight(headers), b"")
            elif (body := await _read_body(receive)) is not None:
                await _until_left(receive, self._relay(scope["method"], path, headers, body, reply))
        except Problem as problem:
            await reply.fail(problem)
        await reply.end()

    def _admit(self, headers: httpx2.Headers) -> dict[str, str]:
        """Returns the CORS headers of an admitted request."""
        if host_in(headers.get("host", "")) not in LOOPBACK_HOSTS:
            raise Problem("host_not_allowed", "Call the bridge as localhost or 127.0.0.1.")
        origin = headers.get("origin")
        if origin is not None and origin.lower() in self._origins:
            return {"access-control-allow-origin": origin, "vary": "Origin"}
        # A page's plain GET has no Origin, but the browser says that a page made it.
        if origin is not None or headers.get("sec-fetch-site", "none") != "none":
            raise Problem(
                "origin_not_allowed",
                "Web pages may not use the bridge. If this is an application that you trust, "
                f"start the bridge with --allow-origin {(origin or 'ORIGIN')[:200]}.",
            )
        return {}

    async def _relay(
        self, method: str, path: str, headers: httpx2.Headers, body: bytes, reply: "_Reply"
    ) -> None:
        passed = {
            name: value for name in _REQUEST_HEADERS if _is_plain(value := headers.get(name, ""))
        }
        async with self._connection.open(reply.kind, method, path, body, passed, None) as answer:
            kept = {name: answer.headers[name] for name in _REPLY_HEADERS if name in answer.headers}
            frame = _ERROR_FRAMES.get(kept.get("content-type", "").partition(";")[0])
            if answer.status_code == 401:
                raise Problem(
                    "invalid_token", "The bridge's token was revoked. Start `lmsp bridge` again."
                )
            if frame is None:
                await reply.whole(answer.status_code, kept, await answer.aread())
                return
            await reply.start(answer.status_code, kept, frame)
            # Only whole messages go out, so that an error can follow any of them.
            separator, pending = frame.partition(b"%s")[2], bytearray()
            async for chunk in answer.aiter_bytes():
                searched = max(len(pending) - 1, 0)
                pending += chunk
                if (found := pending.rfind(separator, searched)) >= 0:
                    await reply.write(bytes(pending[: found + len(separator)]))
                    del pending[: found + len(separator)]
            await reply.write(bytes(pending))


class _Reply:
    def __init__(self, send: ASGISendCallable, kind: Kind) -> None:
        self._send = send
        self._error_frame: bytes | None = None
        self.kind = kind
        self.cors: Mapping[str, str] = {}

    async def start(self, status: int, headers: Mapping[str, str], error_frame: bytes) -> None:
        self._error_frame = error_frame
        fields = [
            (name.encode(), value.encode()) for name, value in {**headers, **self.cors}.items()
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": fields})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def whole(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        await self.start(status, headers, b"%s")
        await self.write(body)

    async def fail(self, problem: Problem) -> None:
        dialect = openai_errors if self.kind == "openai" else ollama_errors
        error = json.dumps(dialect.error_body(problem)).encode()
        if self._error_frame:
            await self.write(self._error_frame % error)
        else:
            await self.whole(problem.status, {"content-type": "application/json"}, error)

    async def end(self) -> None:
        if self._error_frame:
            await self._send({"type": "http.response.body", "body": b"", "more_body": False})


def _is_plain(value: str) -> bool:
    return bool(value) and value.isascii() and value.isprintable()


def _preflight(headers: httpx2.Headers) -> dict[str, str]:
    return {
        "access-control-allow-methods": "GET, POST, DELETE",
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
    }


def _path_below_interface(scope: HTTPScope) -> str:
    path = scope["path"]
    if ".." in path.split("/") or not (path == "/" or path.startswith(("/v1/", "/api/"))):
        raise Problem("not_found", "The bridge serves OpenAI's API at /v1 and Ollama's at /api.")
    below = quote(path.removeprefix("/v1").removeprefix("/"), safe="/:")
    query = quote(scope["query_string"], safe="%=&+")
    return f"{below}?{query}" if query else below


async def _read_body(receive: ASGIReceiveCallable) -> bytes | None:
    """All of it, so that it can be sent again to a new address. None if the caller has left."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message["body"]
        if len(body) > _MAX_BODY:
            raise Problem("too_large", f"The bridge takes bodies of up to {_MAX_BODY} bytes.")
        if not message["more_body"]:
            return bytes(body)
    return None


async def _until_left(receive: ASGIReceiveCallable, relaying: Coroutine[None, None, None]) -> None:
    """When the application leaves, the relay's connection is closed, which stops the work."""
    relay, left = asyncio.create_task(relaying), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([relay, left], return_when=asyncio.FIRST_COMPLETED)
        if relay.done():
            relay.result()
    finally:
        relay.cancel()
        left.cancel()
