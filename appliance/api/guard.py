"""Decides who a request is from before Quart reads any of its body, and logs it afterwards."""

import logging
import re
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from hypercorn.typing import (
    ASGIReceiveCallable,
    ASGIReceiveEvent,
    ASGISendCallable,
    ASGISendEvent,
    HTTPScope,
    Scope,
)
from quart import Quart

from appliance.core import Core
from appliance.core.devices import OWNER
from appliance.core.memory import Reserve
from appliance.network.network import Network
from appliance.network.visitors import Visitor
from appliance.protocol.description import DESCRIPTION_PATH
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem

log = logging.getLogger("appliance.request")
audit = logging.getLogger("appliance.audit")

# These are served even over plain HTTP to the LAN: they are how a newcomer gets to HTTPS.
_OPEN_IN_THE_CLEAR = {"/", f"/{DESCRIPTION_PATH}", "/authority.crt", "/help", "/pair", "/healthz"}
_STATIC = "/static/"
_OPEN = _OPEN_IN_THE_CLEAR | {"/lmsp/v1/pair", "/lmsp/v1/openapi.json", "/api/version"}
_OPEN_BODY_BYTES = 8192
# A request's target may be a whole URL, or anything. Quart fails on some that are no path.
_BEFORE_PATH = re.compile(r"(\w+://[^/]*)?/?")


@dataclass
class Call:
    """One request, as the routes see it."""

    core: Core
    network: Network
    visitor: Visitor
    reserve: Reserve = field(init=False)
    """Adds to the request's share of memory."""
    footprint: int = 0
    """Of its body, once that is read."""
    device: Device | None = None
    refusal: Problem | None = None
    """Raised in place of the route, or of its body if that turns out too large."""
    error_code: str | None = None
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Unwound when the request is over, however it ended."""

    def __post_init__(self) -> None:
        self.reserve = self.cleanup.enter_context(self.core.memory.share())

    def check_body(self, size: int, *, arrived: int = 0) -> None:
        """`size` is what is declared or has come so far, and `arrived` the latest part of it."""
        if self.refusal:
            return
        limit = self.core.settings.limits.body if self.device else _OPEN_BODY_BYTES
        if size > limit:
            setting = " (limits.body)" if self.device else ""
            self.refusal = Problem("too_large", f"The body is over {limit} bytes{setting}.")
            return
        try:
            self.reserve(arrived)
        except Problem as problem:
            self.refusal = problem


def call_in(scope: Any) -> Call:
    call: Call = scope["lmsp.call"]
    return call


def _limited(receive: ASGIReceiveCallable, call: Call) -> ASGIReceiveCallable:
    """Quart buffers a body whether or not a route reads it. A refused one ends here."""
    received = 0
    cut = False

    async def receive_limited() -> ASGIReceiveEvent:
        nonlocal received, cut
        while True:
            event = await receive()
            if event["type"] != "http.request":
                return event
            received += len(event["body"])
            call.check_body(received, arrived=len(event["body"]))
            if not call.refusal:
                return event
            if not cut:
                cut = True
                return {"type": "http.request", "body": b"", "more_body": False}

    return receive_limited


def _header(scope: HTTPScope, wanted: bytes) -> str:
    return next((value for name, value in scope["headers"] if name == wanted), b"").decode(
        "latin-1"
    )


class Guard:
    def __init__(self, app: Quart, core: Core, network: Network) -> None:
        self._app = app
        self._core = core
        self._network = network

    async def __call__(
        self, scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        assert scope["type"] == "http", "the listeners pass on nothing else"
        scope["path"] = _BEFORE_PATH.sub("/", scope["path"], count=1)
        began = time.monotonic()
        call = Call(self._core, self._network, self._network.visitor(scope))
        try:
            call.device = self._identify(scope, call.visitor)
        except Problem as problem:
            call.refusal = problem
        declared = _header(scope, b"content-length")
        call.check_body(int(declared) if declared.isdecimal() else 0)
        status: int | None = None

        async def note_status(event: ASGISendEvent) -> None:
            nonlocal status
            if event["type"] == "http.response.start":
                status = event["status"]
            await send(event)

        known: Any = {**scope, "lmsp.call": call}
        try:
            async with call.cleanup:
                await self._app(known, _limited(receive, call), note_status)
        finally:
            routine = scope["path"] == "/healthz" or scope["path"].startswith(_STATIC)
            if not (routine and status in {200, 304}):
                _log(scope, call, status, time.monotonic() - began)

    def _identify(self, scope: HTTPScope, visitor: Visitor) -> Device | None:
        if visitor.refusal:
            raise visitor.refusal
        if visitor.owner:
            return OWNER
        path = scope["path"]
        if path in _OPEN_IN_THE_CLEAR or path.startswith(_STATIC):
            return None
        if visitor.https_required:
            raise visitor.https_required
        if path in _OPEN or (scope["method"] == "OPTIONS" and visitor.origin):
            return None
        scheme, _, token = _header(scope, b"authorization").strip().partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise Problem(
                "missing_token",
                "Send a token, as `Authorization: Bearer lmsp_...` or as the client's API key. "
                "Get one by pairing, or with `lmsp token NAME` on the box.",
            )
        try:
            return self._core.devices.authenticate(token.strip())
        except Problem:
            audit.warning("token refused", extra={"facts": {"peer": visitor.address}})
            raise


def _log(scope: HTTPScope, call: Call, status: int | None, seconds: float) -> None:
    facts = {
        "method": scope["method"],
        "path": scope["path"][:200],
        "status": status or "left",
        "code": call.error_code,
        "ms": round(seconds * 1000),
        "device": call.device and call.device.id,
        "peer": call.visitor.address,
    }
    log.info("request", extra={"facts": facts})
