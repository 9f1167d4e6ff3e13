"""Hosts and origins, as they are written in URLs and headers."""

import re
from urllib.parse import urlsplit

from appliance.config.lan import canonical_host

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_HOST_HEADER = re.compile(r"(\[[0-9a-fA-F:.]{2,45}\]|[\w.-]{1,254})(?::\d{1,5})?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def url_for(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def host_in(header: str) -> str | None:
    """The host that a `Host` header names, or None if it is malformed."""
    match = _HOST_HEADER.fullmatch(header)
    try:
        return match and canonical_host(match[1])
    except UnicodeError:
        return None


def host_of(url: str) -> str:
    return canonical_host(urlsplit(url).hostname or "")


def origin_of(url: str) -> str:
    """The origin as a browser would send it."""
    scheme, separator, rest = url.lower().partition("://")
    return scheme + separator + rest.partition("/")[0].removesuffix(_DEFAULT_PORTS.get(scheme, ""))
