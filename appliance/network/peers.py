"""What the settings say about the other end of a connection."""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

from appliance.config import Settings

Address = IPv4Address | IPv6Address


@dataclass(frozen=True)
class Peer:
    side: str
    """`owner` (the admin socket), `loopback` or `lan`."""
    address: Address | None = None
    allowed: bool = True
    may_use_http: bool = True
    is_proxy: bool = False


def identify(settings: Settings, host: str | None) -> Peer:
    """`host` is None for the admin socket."""
    if host is None:
        return Peer("owner")
    address = ip_address(host.partition("%")[0])
    is_proxy = within(address, settings.trusted_proxies)
    if address.is_loopback:
        return Peer("loopback", address, is_proxy=is_proxy)
    return Peer(
        "lan",
        address,
        allowed=settings.lan.enabled and within(address, settings.lan.allow_from),
        may_use_http=within(address, settings.lan.allow_http),
        is_proxy=is_proxy,
    )


def within(address: Address, networks: Iterable[IPv4Network | IPv6Network]) -> bool:
    return any(address in network for network in networks)


def as_address(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
