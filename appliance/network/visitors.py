"""Who sent a request, whether they may, and which URL works for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from appliance.config import Settings
from appliance.network.lan import Lan
from appliance.network.peers import Peer, as_address, within
from appliance.network.urls import LOOPBACK_HOSTS, host_in, host_of, origin_of, url_for
from appliance.protocol.errors import Problem

_HEADERS = {b"host", b"origin", b"x-forwarded-for", b"x-forwarded-proto"}


@dataclass(frozen=True)
class Visitor:
    address: str
    """For logs and rate limits."""
    owner: bool
    """It came over the admin socket."""
    base_url: str
    origin: str | None = None
    """An allowed foreign origin, for which CORS is to be answered."""
    refusal: Problem | None = None
    """Nothing is to be served."""
    https_required: Problem | None = None
    """Only what needs no token is to be served."""


class Reception:
    def __init__(self, settings: Settings, lan: Lan | None) -> None:
        self._settings = settings
        self._lan = lan
        self.loopback_url = url_for("http", "127.0.0.1", settings.port)
        self.public_url = settings.public_url and settings.public_url.rstrip("/")
        self._public_host = self.public_url and host_of(self.public_url)
        self._public_origin = self.public_url and origin_of(self.public_url)
        self._hosts = {*LOOPBACK_HOSTS, self._public_host, *settings.lan.hosts}
        self._origins = {origin_of(origin) for origin in settings.allow_origins}

    def visitor(self, scope: Mapping[str, Any]) -> Visitor:
        peer: Peer = scope["state"]["peer"]
        if peer.side == "owner":
            return Visitor("admin socket", True, self.public_url or self.loopback_url)
        headers = _headers(scope)
        address = self._address(peer, headers)
        try:
            _check_peer(peer, crowded=scope["state"]["crowded"])
            host = self._host(headers.get(b"host", ""), scope["server"][0])
            origin = self._foreign_origin(peer, scope["scheme"], headers)
        except Problem as refusal:
            return Visitor(address, False, self.loopback_url, refusal=refusal)
        base_url = f"{scope['scheme']}://{headers[b'host']}"
        https_required = None
        # A proxy on this machine may rewrite the host, so a loopback peer could be one.
        proxied = peer.side == "loopback" or peer.is_proxy or host == self._public_host
        if self._lan and scope["scheme"] == "http" and not peer.may_use_http:
            base_url = self._lan.secure_url(host)
            https_required = Problem(
                "https_required",
                f"Plain HTTP would show your token to the network. Use {base_url} instead. If "
                "this client cannot trust the appliance's certificate, admit it with the line "
                f'allow_http = ["{peer.address}"] under [lan] in the configuration.',
            )
        if self.public_url and proxied:
            base_url = self.public_url
        return Visitor(address, False, base_url, origin, https_required=https_required)

    def _address(self, peer: Peer, headers: dict[bytes, str]) -> str:
        """Each proxy appends its own peer, so the list is believed only back to a stranger."""
        address = peer.address
        if peer.is_proxy:
            for hop in reversed(headers.get(b"x-forwarded-for", "").split(",")):
                if not (forwarded := as_address(hop.strip().partition("%")[0])):
                    break
                address = forwarded
                if not within(address, self._settings.trusted_proxies):
                    break
        return str(address)

    def _host(self, header: str, local_address: str) -> str:
        host = host_in(header)
        if not host:
            raise Problem("host_not_allowed", "Send one Host header that names this appliance.")
        if (
            host in self._hosts
            or host == local_address
            or (self._lan and self._lan.answers_to(host))
        ):
            return host
        raise Problem(
            "host_not_allowed",
            f"This appliance does not answer to the name {host}. If that is its name, add it to "
            "lan.hosts; if it is the name of a proxy in front, set public_url.",
        )

    def _foreign_origin(self, peer: Peer, scheme: str, headers: dict[bytes, str]) -> str | None:
        sent = headers.get(b"origin")
        if sent is None:
            return None
        if peer.is_proxy:
            scheme = headers.get(b"x-forwarded-proto", scheme)
        if sent.lower() in (origin_of(f"{scheme}://{headers[b'host']}"), self._public_origin):
            return None
        if sent.lower() in self._origins:
            return sent
        raise Problem(
            "origin_not_allowed",
            f"Pages from {sent[:200]!a} may not call this appliance. If you trust them, add that "
            "origin to allow_origins.",
        )


def _headers(scope: Mapping[str, Any]) -> dict[bytes, str]:
    found: dict[bytes, str] = {}
    for name, value in scope["headers"]:
        if name in _HEADERS:
            text = value.decode("latin-1")
            found[name] = f"{found[name]},{text}" if name in found else text
    return found


def _check_peer(peer: Peer, *, crowded: bool) -> None:
    if not peer.allowed:
        raise Problem(
            "peer_not_allowed",
            f"This appliance does not serve {peer.address}. Connect from its own network, or add "
            "that address to lan.allow_from.",
        )
    if crowded:
        raise Problem(
            "rate_limited",
            "Too many connections are open. Close some, or send requests over fewer of them.",
            retry_after=1,
        )
