"""Getting the bridge a user's token of its own, and running it."""

import os
import socket
from collections.abc import Collection

from hypercorn.asyncio import serve as serve_asgi
from hypercorn.config import Config, Sockets

from appliance.cli.output import note, say
from appliance.client import Client, Keyring, Offer, Pairing, Unreachable
from appliance.client.bridge import Bridge
from appliance.client.client import choose_pairing
from appliance.client.connection import PairedConnection
from appliance.client.description import normalise_address
from appliance.client.trust import Trust
from appliance.config import load_settings
from appliance.network.listeners import bind
from appliance.protocol.errors import Problem

# Go's and Rust's clients keep an idle connection for 90 s, and must be the ones to close it.
_IDLE_SECONDS = 150


def listen(port: int) -> list[socket.socket]:
    try:
        return bind(port, beyond_loopback=False)
    except OSError as error:
        raise Problem(
            "invalid_request",
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Stop what uses it, "
            "which may be Ollama, or choose another with --port.",
        ) from None


async def pair(offer: Offer, code: str) -> Pairing:
    pairing = await offer.redeem(code, _device_name(), _keyring())
    if pairing.device.role != "admin":
        _keyring().save(pairing)
        return pairing
    async with _client(pairing) as admin:
        try:
            own = await _enrol(admin, pairing.trust, pairing.last_seen)
        finally:
            await admin.revoke()
    note("That was an admin's code. The bridge took a user's token and gave the admin's back.")
    return own


async def own_pairing(url: str | None, service: str | None) -> Pairing:
    """The one from last time, or a new one if this machine may make devices."""
    address = url and normalise_address(url)
    settings = load_settings()
    if not (url or service) and settings.admin_socket.exists():
        async with Client.local(settings.admin_socket) as owner:
            found = await owner.service()
            trust = Trust.of(found.interface("lmsp"))
            loopback = f"http://127.0.0.1:{settings.port}"
            return await _kept(found.id, None) or await _enrol(owner, trust, loopback)
    known = await _known(service, address)
    if own := await _kept(known.service_id, address):
        return own
    if known.device.role != "admin":
        raise Problem(
            "missing_token",
            "The bridge needs a token of its own. Get a link from `lmsp pair` on the box, and run "
            "`lmsp bridge LINK` once.",
        )
    async with Client(PairedConnection(known, Keyring.default(), address)) as admin:
        return await _enrol(admin, known.trust, known.last_seen)


async def serve(
    pairing: Pairing, url: str | None, listeners: list[socket.socket], origins: Collection[str]
) -> None:
    class Listening(Config):
        loglevel = "WARNING"
        keep_alive_timeout = _IDLE_SECONDS
        graceful_timeout = 1

        def create_sockets(self) -> Sockets:
            return Sockets([], listeners, [])

    root = f"http://127.0.0.1:{listeners[0].getsockname()[1]}"
    async with _client(pairing, url and normalise_address(url)) as client:
        say(f"Bridging {pairing.service_name}. Ctrl-C stops it.")
        say(f"  Ollama  {root}")
        say(f"  OpenAI  {root}/v1 (with any API key)")
        await serve_asgi(Bridge(client.connection, origins), Listening(), mode="asgi")


async def _known(service: str | None, address: str | None) -> Pairing:
    """The machine's own pairing says which service is meant, or else the bridge's does."""
    try:
        return await choose_pairing(Keyring.default(), service, address)
    except Problem as problem:
        if problem.code != "not_paired" or not _keyring().all():
            raise
    return await choose_pairing(_keyring(), service, address)


async def _kept(service_id: str, address: str | None) -> Pairing | None:
    """The bridge's pairing, unless the service says that it was revoked."""
    if pairing := _keyring().get(service_id):
        try:
            async with _client(pairing, address) as client:
                await client.device()
        except Unreachable as fault:
            # A laptop may start the bridge while it is away from home.
            note(f"{fault} The bridge looks again at each request.")
        except Problem as problem:
            if problem.code != "invalid_token":
                raise
            return None
    return pairing


async def _enrol(admin: Client, trust: Trust, last_seen: str) -> Pairing:
    _keyring().prepare()
    paired = await admin.add_device(_device_name(), "user")
    pairing = Pairing(
        service_id=paired.service_id,
        service_name=(await admin.service()).name,
        token=paired.token,
        device=paired.device,
        trust=trust,
        last_seen=last_seen,
    )
    _keyring().save(pairing)
    return pairing


def _client(pairing: Pairing, address: str | None = None) -> Client:
    return Client(PairedConnection(pairing, _keyring(), address))


def _keyring() -> Keyring:
    return Keyring.default("bridge")


def _device_name() -> str:
    return f"bridge on {socket.gethostname()}"
