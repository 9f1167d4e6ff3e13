"""Notices a container that cannot be reached the way its owner expects."""

import os
from pathlib import Path

from appliance.config import Settings


def reachability_hint(settings: Settings) -> str | None:
    if not _in_container_with_own_network():
        return None
    if not settings.lan.enabled:
        return (
            "This container has a network of its own, and nothing outside can reach its "
            "loopback, even with -p. Run it with --network=host, or mount "
            "firmware-like-config/container-network.toml as its configuration."
        )
    if settings.public_url or settings.lan.hosts:
        return None
    return (
        "The link holds this container's own address. If phones cannot reach that, use "
        "--network=host, or publish both ports and add the host's address to lan.hosts."
    )


def _in_container_with_own_network() -> bool:
    """With the host's network, a container sees at least one interface that is hardware."""
    in_container = "container" in os.environ or Path("/.dockerenv").exists()
    return in_container and not any(Path("/sys/class/net").glob("*/device"))
