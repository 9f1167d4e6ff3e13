"""What a route needs of the request that it is serving."""

from quart import request

from appliance.api.guard import Call, call_in
from appliance.core import Core
from appliance.protocol.devices import Device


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
