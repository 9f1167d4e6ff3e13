"""Admitting and revoking devices."""

from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import print_json, relative, say, show_devices
from appliance.cli.target import AsJson, Service, Url, run

if TYPE_CHECKING:
    from appliance.client import Client
    from appliance.protocol.devices import Device

Admin = Annotated[bool, typer.Option("--admin", help="The device may also manage the box.")]


def pair(
    admin: Admin = False, as_json: AsJson = False, url: Url = None, service: Service = None
) -> None:
    """Make a pairing code for one new device."""
    invitation = run(lambda client: client.pairing_code("admin" if admin else "user"), url, service)
    if as_json:
        print_json(invitation)
        return
    from urllib.parse import urlsplit

    from appliance.network import qr
    from appliance.network.urls import LOOPBACK_HOSTS
    from appliance.protocol.pairing import PairingLink

    print(qr.render(invitation.link))
    say(f"Code: {invitation.code}")
    say(f"Link: {invitation.link}")
    if fingerprint := PairingLink.parse(invitation.link).fingerprint:
        say(f"Fingerprint: {fingerprint}")
    role = "an admin" if admin else "a user"
    say(f"It admits one device as {role}, and expires {relative(invitation.expires_at)}.")
    if urlsplit(invitation.link).hostname in LOOPBACK_HOSTS:
        say("The link works on the box only. For a phone, set enabled = true under [lan].")


def token(
    name: Annotated[str, typer.Argument(help="What to call the device or application.")],
    admin: Admin = False,
    url: Url = None,
    service: Service = None,
) -> None:
    """Add a device and print its token."""
    paired = run(lambda client: client.add_device(name, "admin" if admin else "user"), url, service)
    say(paired.token)


def devices(as_json: AsJson = False, url: Url = None, service: Service = None) -> None:
    """List the devices that may use the box."""
    listed = run(lambda client: client.devices(), url, service)
    if as_json:
        print_json(listed)
        return
    show_devices(listed)


def revoke(
    device: Annotated[str, typer.Argument(help="An id, or a name that only one device has.")],
    url: Url = None,
    service: Service = None,
) -> None:
    """Shut a device out, and erase what it stored."""

    async def work(client: "Client") -> None:
        chosen = _choose(await client.devices(), device)
        await client.revoke(chosen.id)
        say(f"Revoked {chosen.name} ({chosen.id}).")

    run(work, url, service)


def _choose(known: list["Device"], wanted: str) -> "Device":
    from appliance.protocol.errors import Problem

    # Ids come first: a device chooses its own name, and could take another's id for it.
    fitting = [device for device in known if device.id.casefold() == wanted.casefold()] or [
        device for device in known if device.name.casefold() == wanted.casefold()
    ]
    if not fitting:
        raise Problem("not_found", f"No device is called {wanted}. `lmsp devices` lists them.")
    if len(fitting) > 1:
        ids = ", ".join(device.id for device in fitting)
        raise Problem("invalid_request", f"Several devices are called {wanted}. Give an id: {ids}.")
    return fitting[0]
