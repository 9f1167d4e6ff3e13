"""Notices a container whose network is not the one that its configuration was written for."""

import os
from pathlib import Path

from appliance.config import Settings
from appliance.network.urls import LOOPBACK_HOSTS, host_of


def reachability_hint(settings: Settings) -> str | None:
    """A guess, and so never a reason to refuse: see `_in_container_with_own_network`."""
    lan, public_url = settings.lan, settings.public_url
    if not _in_container_with_own_network():
        if lan.enabled and lan.allow_http and public_url and host_of(public_url) in LOOPBACK_HOSTS:
            return (
                "This configuration is for a container with a network of its own. On the host's "
                "network it lets the LAN send tokens in the clear: use "
                "firmware-like-config/lan.toml instead."
            )
        return None
    # With a public_url, the owner has put a proxy or a published port in front.
    if public_url or (lan.enabled and lan.hosts):
        return None
    if lan.enabled:
        return (
            "The link holds this container's own address. If phones cannot reach that, use "
            "--network=host, or publish both ports and add the host's address to lan.hosts."
        )
    return (
        "This container seems to have a network of its own. If so, nothing outside can reach its "
        "loopback, even with -p: run it with --network=host, or mount "
        "firmware-like-config/container-network.toml as its configuration."
    )


def _in_container_with_own_network() -> bool:
    """With the host's network a container sees hardware, unless the host is a container too."""
    in_container = "container" in os.environ or Path("/.dockerenv").exists()
    return in_container and not any(Path("/sys/class/net").glob("*/device"))
