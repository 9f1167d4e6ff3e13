"""`[lan]`: the only table that opens anything beyond loopback."""

import re
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_settings import NoDecode

from appliance.config.section import AsList, ConfigPath, Section

PRIVATE_NETWORKS = tuple(
    ip_network(network)
    for network in (
        "10.0.0.0/8",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "169.254.0.0/16",
        "100.64.0.0/10",
        "fc00::/7",
        "fe80::/10",
    )
)
# The last label starts with a letter, or a mistyped address would pass for a name.
HOST_NAME = re.compile(r"((?!-)[a-z0-9-]{1,63}(?<!-)\.)*[a-z][a-z0-9-]{0,62}(?<!-)")


def canonical_host(host: str) -> str:
    """The one spelling in which hosts are compared: lower case, ASCII, and no brackets."""
    with suppress(ValueError):
        return str(ip_address(host.strip("[]")))
    return host.removesuffix(".").encode("idna").decode().lower()


def _host(written: str) -> str:
    with suppress(ValueError):
        host = canonical_host(written)
        if HOST_NAME.fullmatch(host) or (ip_address(host) and "%" not in host):
            return host
    raise ValueError(
        f"{written!r} is not a host name or an address. Give it with no scheme, port or "
        "wildcard, like box.home.arpa"
    )


def _network(written: object) -> IPv4Network | IPv6Network:
    try:
        return ip_network(str(written))
    except ValueError as error:
        raise ValueError(
            f"{error}. Give an address like 192.168.1.20, or a network like 192.168.1.0/24"
        ) from None


Networks = Annotated[
    list[Annotated[IPv4Network | IPv6Network, BeforeValidator(_network)]], NoDecode, AsList
]


class LanSettings(Section):
    enabled: bool = False
    announce: bool = False
    port: int = Field(default=17833, ge=1, le=65535)
    """For HTTPS."""
    hosts: Annotated[list[Annotated[str, AfterValidator(_host)]], NoDecode, AsList] = []
    """Names and addresses that lead to the box, beyond those that it can find by itself."""
    allow_from: Networks = list(PRIVATE_NETWORKS)
    allow_http: Networks = []
    """Peers that may send tokens in the clear."""
    certificate_file: ConfigPath | None = None
    """The owner's certificate and its chain, used instead of the appliance's own authority."""
    key_file: ConfigPath | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.announce and not self.enabled:
            raise ValueError(
                "lan.announce needs LAN mode: set lan.enabled = true, or turn announcing off"
            )
        if (self.certificate_file is None) != (self.key_file is None):
            raise ValueError("give both lan.certificate_file and lan.key_file, or neither")
        return self
