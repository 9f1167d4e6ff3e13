"""What the two sources of certificates share."""

import os
import ssl
from collections.abc import Sequence
from typing import Protocol

from appliance.protocol.base import JsonObject


class Certificates(Protocol):
    @property
    def authority_pem(self) -> bytes | None: ...

    @property
    def fingerprint(self) -> str | None: ...

    @property
    def hosts(self) -> Sequence[str]:
        """What clients can verify, with the best host for a link first."""

    async def refresh(self, addresses: Sequence[str]) -> None:
        """Called at the start and then every second, with the machine's addresses."""

    def context_for(self, local_address: str) -> ssl.SSLContext: ...

    def notes(self) -> list[str]: ...

    def status(self) -> JsonObject: ...


def server_context(chain: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Under HTTP/2 a reader can stall without TCP noticing, and so hold its request for ever.
    context.set_alpn_protocols(["http/1.1"])
    # The ssl module loads keys only from paths. This one leads to memory, not to a disk.
    with os.fdopen(os.memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(chain + b"\n" + key)
        # With no password given, OpenSSL would ask the terminal for one.
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    return context
