"""An upstream's key and authority, read once at the start."""

import ssl

from appliance.config.upstreams import UpstreamSettings
from appliance.protocol.errors import Fatal


def read_key(settings: UpstreamSettings) -> str | None:
    if not (path := settings.key_file):
        return None
    what = f"key_file of the upstream {settings.name}, {path}"
    try:
        key = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise Fatal(f"Cannot read the {what}: {error.strerror}.") from None
    if not (key and key.isascii() and key.isprintable()) or " " in key:
        raise Fatal(f"The {what}, must hold the key alone, on one line.")
    return key


def trust(settings: UpstreamSettings) -> ssl.SSLContext:
    if not settings.url.startswith("https:"):
        # Never used, and it spares the start from reading the system's certificates.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    what = f"authority_file of the upstream {settings.name}, {settings.authority_file}"
    try:
        return ssl.create_default_context(cafile=settings.authority_file)
    except ssl.SSLError:
        raise Fatal(f"The {what}, must hold certificates in PEM.") from None
    except OSError as error:
        raise Fatal(f"Cannot read the {what}: {error.strerror}.") from None
