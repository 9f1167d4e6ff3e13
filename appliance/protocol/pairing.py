"""Pairing codes, and the link that the QR code holds."""

import re
import secrets
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qsl, urlencode

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_LOOK_ALIKES = str.maketrans("OIL", "011")
_ADDRESS = re.compile(
    r"(?P<origin>(?ai:https?)://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:(?P<port>[0-9]{1,5}))?)"
    r"(?P<path>(/[^?\x00-\x1f\x7f]*)?)/pair/?(\?.*)?"
)


def new_code() -> str:
    return normalise_code("".join(secrets.choice(_CROCKFORD) for _ in range(10)))


def normalise_code(typed: str) -> str:
    """A code as it is shown, whatever the case, spaces and hyphens that it was typed with."""
    bare = "".join(filter(str.isalnum, typed)).upper().translate(_LOOK_ALIKES)
    return f"{bare[:5]}-{bare[5:]}"


@dataclass(frozen=True)
class PairingLink:
    base: str
    code: str
    service_id: str
    fingerprint: str | None = None
    """SHA-256 of the public key of the appliance's own authority, when that is in use."""

    def __str__(self) -> str:
        fields = {"code": self.code, "id": self.service_id}
        if self.fingerprint:
            fields["fp"] = self.fingerprint
        # In the fragment, the code stays out of requests and so out of logs.
        return f"{self.base}/pair#{urlencode(fields)}"

    @classmethod
    def parse(cls, link: str) -> Self:
        """Raises `ValueError`. A terminal may have wrapped it, or a messenger added a query."""
        address, _, fragment = "".join(link.split()).partition("#")
        fields = dict(parse_qsl(fragment))
        if not (url := _ADDRESS.fullmatch(address)) or int(url["port"] or 0) >= 2**16:
            raise ValueError("a pairing link looks like https://HOST:PORT/pair#code=...&id=...")
        if not fields.keys() >= {"code", "id"}:
            raise ValueError("the pairing link is cut short: it needs its code and id after the #")
        base = url["origin"].lower() + url["path"]
        return cls(base, normalise_code(fields["code"]), fields["id"], fields.get("fp"))
