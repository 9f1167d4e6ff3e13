"""What a route needs of the request that it is serving."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json
from quart import Response, request

from appliance.api.guard import Call, call_in
from appliance.core import Core
from appliance.core.admission import revoked
from appliance.protocol.base import validate
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem
from appliance.protocol.json_text import MAX_VALUES, VALUE_BYTES, count_values, parse_json

T = TypeVar("T", bound=BaseModel)
R = TypeVar("R")

# A larger body is read in a thread, so that the others' streams go on meanwhile.
_QUICK_BYTES = 64 * 2**10


def call() -> Call:
    return call_in(request.scope)


def core() -> Core:
    return call().core


def caller() -> Device:
    device = call().device
    assert device, "the guard lets no request without a token reach a route that asks for one"
    return device


def admin(action: str = "do this") -> Device:
    device = caller()
    device.require_admin(action)
    return device


async def body(shape: type[T] | TypeAdapter[T]) -> T:
    """The body as JSON, whatever its content type says: `curl -d` calls it a form."""
    data = await request.get_data(cache=False)
    assert isinstance(data, bytes)
    if refusal := call().refusal:
        raise refusal
    values = await _on(data, count_values)
    if values > MAX_VALUES:
        raise Problem("too_large", f"The body has over {MAX_VALUES} JSON values. Send fewer.")
    call().reserve(values * VALUE_BYTES)
    given = await _on(data, lambda text: validate(shape, parse_json(text) if text.strip() else {}))
    # The token was checked before the body came, which its sender can put off for minutes.
    if (device := call().device) and not core().devices.exists(device.id):
        raise revoked()
    return given


async def _on(data: bytes, work: Callable[[bytes], R]) -> R:
    return work(data) if len(data) <= _QUICK_BYTES else await asyncio.to_thread(work, data)


def reply(content: BaseModel | object, status: int = 200) -> Response:
    return Response(to_json(content), status, content_type="application/json")
