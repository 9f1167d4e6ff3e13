"""Pairing codes, and the link that the QR code holds."""

import secrets
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qsl, urlencode, urlsplit

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_LOOK_ALIKES = str.maketrans("OIL", "011")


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
        address, _, fragment = link.strip().partition("#")
        fields = dict(parse_qsl(fragment))
        url = urlsplit(address)
        if not (url.scheme in {"http", "https"} and url.hostname and url.path.endswith("/pair")):
            raise ValueError("a pairing link looks like https://HOST:PORT/pair#code=...&id=...")
        if not fields.keys() >= {"code", "id"}:
            raise ValueError("the pairing link is cut short: it needs its code and id after the #")
        code = normalise_code(fields["code"])
        return cls(address.removesuffix("/pair"), code, fields["id"], fields.get("fp"))
