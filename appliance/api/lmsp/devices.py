"""Pairing, and the devices that it admits."""

from appliance.api.context import call, caller, core
from appliance.api.lmsp.routing import route
from appliance.protocol.devices import (
    Device,
    DeviceList,
    DeviceRequest,
    Paired,
    PairingCode,
    PairingCodeRequest,
    PairRequest,
)


@route("POST /pair", status=201, access="open", problems=("invalid_code", "disk_full"))
async def pair(body: PairRequest) -> Paired:
    """Trade a pairing code for a token."""
    return _paired(
        *await core().pairing.redeem(body.code, body.device_name, call().visitor.address)
    )


@route("POST /pairing-codes", status=201, access="admin")
async def create_pairing_code(body: PairingCodeRequest) -> PairingCode:
    """Make a code that works once, for ten minutes."""
    code = core().pairing.issue(body.role, caller().id)
    link = call().network.pairing_link(code.text)
    return PairingCode(code=code.text, link=str(link), expires_at=code.expires_at)


@route("POST /devices", status=201, access="admin", problems=("disk_full",))
async def create_device(body: DeviceRequest) -> Paired:
    """Make a token for an application that cannot pair."""
    return _paired(*await core().pairing.add_without_code(body.name, body.role, by=caller().id))


@route("GET /devices", access="admin")
async def list_devices() -> DeviceList:
    """List the devices."""
    return DeviceList(data=core().devices.all())


@route("GET /devices/self")
async def get_own_device() -> Device:
    """The device that this token belongs to."""
    return caller()


@route("DELETE /devices/self", status=204)
async def revoke_own_device() -> None:
    """Revoke this token, and erase what the device stored."""
    await core().revoke(caller().id, by=caller())


@route("DELETE /devices/<device_id>", status=204, access="admin")
async def revoke_device(device_id: str) -> None:
    """Revoke a device: end its streams and tasks, and erase what it stored."""
    await core().revoke(device_id, by=caller())


def _paired(device: Device, token: str) -> Paired:
    return Paired(token=token, device=device, service_id=core().store.service_id)
