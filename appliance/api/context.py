"""What a route needs of the request that it is serving."""

from typing import TypeVar

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json
from quart import Response, request

from appliance.api.guard import Call, call_in
from appliance.core import Core
from appliance.protocol.base import parse_json, validate
from appliance.protocol.devices import Device

T = TypeVar("T", bound=BaseModel)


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
    return validate(shape, parse_json(data) if data.strip() else {})


def reply(content: BaseModel | object, status: int = 200) -> Response:
    return Response(to_json(content), status, content_type="application/json")
