"""The addresses at which the LAN can reach this machine."""

import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address
from pathlib import Path

import psutil

from appliance.network.peers import Address

# Only the containers and virtual machines on this host can reach these.
_BRIDGES = re.compile(
    r"docker|podman|cni|br-[0-9a-f]{12}$|virbr|lx[cd]br|incusbr|flannel|cilium|kube-|vmnet|vboxnet"
)
# In /proc/net/if_inet6: temporary, a duplicate, deprecated, or still being checked for one.
_FLEETING = 0x01 | 0x08 | 0x20 | 0x40


@dataclass(frozen=True)
class LanAddress:
    ip: Address
    multicast: bool
    """False on a tunnel, such as a VPN's, whose peers mDNS does not reach."""


def lan_addresses() -> list[LanAddress]:
    """The likeliest to work from a phone comes first."""
    routed = {row[0] for row in _table("route") if row[1] == row[7] == "00000000"}
    fleeting = {
        IPv6Address(int(row[0], 16)) for row in _table("if_inet6") if int(row[4], 16) & _FLEETING
    }
    links = psutil.net_if_stats()
    ranked = []
    for label, entries in psutil.net_if_addrs().items():
        name = label.partition(":")[0]
        link = links.get(name)
        if not link or not link.isup or (_BRIDGES.match(name) and name not in routed):
            continue
        multicast = "multicast" in link.flags and "pointopoint" not in link.flags
        for entry in entries:
            # A link-local IPv6 address comes with a zone, and no browser takes that in a URL.
            if entry.family not in {socket.AF_INET, socket.AF_INET6} or "%" in entry.address:
                continue
            ip = ip_address(entry.address)
            if not ip.is_loopback and ip not in fleeting:
                rank = (not multicast, ip.is_link_local, ip.version, name not in routed)
                ranked.append((rank, LanAddress(ip, multicast)))
    return [address for _, address in sorted(ranked, key=lambda pair: pair[0])]


def _table(name: str) -> list[list[str]]:
    """The kernel leaves a table out when its protocol is off."""
    with suppress(FileNotFoundError):
        return [line.split() for line in Path("/proc/net", name).read_text().splitlines()]
    return []
