"""Where a secret may be sent. A service id is public, so claiming one earns nothing."""

import asyncio
import socket
import ssl
import sys
from contextlib import suppress
from functools import cached_property
from ipaddress import ip_address
from typing import Self

import httpx2
from pydantic import BaseModel, ConfigDict

from appliance.client.description import Found
from appliance.client.errors import Untrusted, reason

if sys.platform == "darwin":
    _IDLE = socket.TCP_KEEPALIVE
else:
    _IDLE = socket.TCP_KEEPIDLE

CONNECT_SECONDS = 4
# A peer that has changed its address closes nothing. These probes notice that in ten seconds.
_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, _IDLE, 2),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4),
]
# Idle connections are dropped before a server would drop them under a request.
_LIMITS = httpx2.Limits(max_connections=None, keepalive_expiry=2)


class Trust(BaseModel):
    """What pairing established.

    With `authority`: any address whose certificate that authority signed. With `tls` alone: any
    address with an ordinary certificate for `host`. Otherwise `host` itself, which proves nothing.
    """

    model_config = ConfigDict(frozen=True)

    host: str
    tls: bool
    authority: str | None = None
    """A certificate in PEM."""

    @classmethod
    def of(cls, url: httpx2.URL) -> Self:
        return cls(host=url.raw_host.decode(), tls=url.scheme == "https")

    def check(self, url: httpx2.URL) -> None:
        """Refuse a URL that no connection could make safe."""
        host = url.raw_host.decode()
        if self.tls and url.scheme != "https":
            raise Untrusted(f"{url} is not HTTPS, and this pairing is for HTTPS only.")
        if not self.tls and url.scheme == "https":
            raise Untrusted(f"{url} is HTTPS, and this pairing has no pin for it. Pair again.")
        if not (self.tls or host == self.host or (is_loopback(self.host) and is_loopback(host))):
            raise Untrusted(
                f"{url} is not on {self.host}, and a pairing without HTTPS holds for one host only."
            )

    async def prove(self, service: Found) -> None:
        """Refuse a service that fails the TLS handshake. It is sent nothing."""
        url = service.interface("lmsp")
        self.check(url)
        if not self.tls:
            # Or any host on the network could choose the local port that gets the secret.
            if is_loopback(self.host) and not is_loopback(httpx2.URL(service.address).host):
                raise Untrusted(f"{service.address} is another machine, and points at this one.")
            return
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(
                    url.raw_host.decode(),
                    url.port or 443,
                    ssl=self._context,
                    server_hostname=self._name,
                )
        except ssl.SSLCertVerificationError as error:
            expected = "the pinned authority" if self.authority else f"the name {self.host}"
            raise Untrusted(
                f"The certificate of {url} does not verify against {expected}: "
                f"{error.verify_message.rstrip('.')}."
            ) from None
        except OSError as error:
            raise Untrusted(f"Cannot open TLS to {url}: {reason(error)}.") from None
        writer.transport.abort()

    def http(self) -> httpx2.AsyncClient:
        """A client that holds every request to this trust, and knows no proxy and no redirect."""

        async def guard(request: httpx2.Request) -> None:
            self.check(request.url)
            request.extensions["sni_hostname"] = self._name

        transport = httpx2.AsyncHTTPTransport(
            verify=self._context, limits=_LIMITS, socket_options=_KEEPALIVE
        )
        return httpx2.AsyncClient(
            transport=transport, trust_env=False, event_hooks={"request": [guard]}
        )

    @property
    def _name(self) -> str:
        """The name that a certificate must hold, whichever address shows it."""
        # An appliance's authority signs for that box alone, and for this name in every edition. So
        # the pin also holds at a forwarded port, and under a name that the box was given later.
        return "localhost" if self.authority else self.host

    @cached_property
    def _context(self) -> ssl.SSLContext:
        if self.authority:
            return ssl.create_default_context(cadata=self.authority)
        # Loading the machine's authorities is slow, and a pairing without TLS uses none.
        return httpx2.create_ssl_context() if self.tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
