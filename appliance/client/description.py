"""Reading a service's description, and choosing from what it offers."""

import asyncio
from dataclasses import dataclass
from typing import Literal

import httpx2
from pydantic import ValidationError

from appliance.client.errors import Unreachable, invalid_reply, reason, refusal
from appliance.protocol.description import (
    DEFAULT_PORT,
    DESCRIPTION_PATH,
    LMSP_VERSION,
    Description,
)
from appliance.protocol.errors import Problem

Way = Literal["address", "last seen", "loopback", "mdns"]
Kind = Literal["lmsp", "openai", "ollama"]

_READ_SECONDS = 4
_MAX_DOCUMENT = 64 * 1024


@dataclass(frozen=True)
class Found:
    """What an address says of itself. Nothing in it is proved: see `Trust`."""

    description: Description
    address: str
    way: Way

    @property
    def id(self) -> str:
        return self.description.service.id

    @property
    def name(self) -> str:
        return self.description.service.name

    def interface(self, kind: Kind) -> httpx2.URL:
        """The base URL of an interface, for LMSP in a version that both sides speak."""
        versions = self.description.versions
        if kind == "lmsp" and LMSP_VERSION not in versions:
            raise Problem(
                "unsupported",
                f"{self.name} speaks LMSP {', '.join(versions)}, and this client {LMSP_VERSION}. "
                "Upgrade the older of the two.",
            )
        for offered in self.description.interfaces:
            right_version = kind != "lmsp" or offered.version == LMSP_VERSION
            if offered.kind == kind and offered.transport == "http+json" and right_version:
                # Paths are appended, so with one of these an impostor could choose the route.
                if "?" in offered.url or "#" in offered.url:
                    raise invalid_reply("a URL")
                return self.resolve(offered.url.rstrip("/") + "/")
        raise Problem("unsupported", f"{self.name} offers no {kind} interface that can be used.")

    def resolve(self, url: str) -> httpx2.URL:
        try:
            resolved = httpx2.URL(f"{self.address}/{DESCRIPTION_PATH}").join(url)
        except (httpx2.InvalidURL, ValueError):
            raise invalid_reply("a URL") from None
        if not _is_web(resolved):
            raise invalid_reply("a URL")
        return resolved


def normalise_address(typed: str) -> str:
    """A service's root, from a URL or from a bare host with or without its port."""
    text = typed.strip()
    bare = "://" not in text
    if bare and text.count(":") > 1 and "[" not in text:
        text = f"[{text}]"
    try:
        url = httpx2.URL(f"http://{text}" if bare else text)
    except (httpx2.InvalidURL, ValueError):
        url = httpx2.URL()
    if not _is_web(url) or url.query or url.fragment:
        raise Problem(
            "invalid_request",
            "That is not an address. Write one like box.local, 192.168.1.20:17832 or "
            "https://llm.example.org.",
        )
    if bare and url.port is None and not text.partition("/")[0].endswith(":80"):
        url = url.copy_with(port=DEFAULT_PORT)
    return str(url).removesuffix(DESCRIPTION_PATH).rstrip("/")


def _is_web(url: httpx2.URL) -> bool:
    try:
        # The resolver does the same, and its failure is not an OSError.
        host = url.raw_host.decode().encode("idna")
    except UnicodeError:
        return False
    has_port = 0 < (url.port or 1) < 2**16
    return url.scheme in {"http", "https"} and bool(host) and has_port and not url.userinfo


def anonymous() -> httpx2.AsyncClient:
    """For public documents only: it checks no certificate."""
    return httpx2.AsyncClient(verify=False, trust_env=False)


async def read_document(http: httpx2.AsyncClient, url: httpx2.URL | str) -> bytes:
    """Anybody may be at the other end, so time and size are bounded and nothing is unpacked."""
    body = b""
    try:
        async with (
            asyncio.timeout(_READ_SECONDS),
            http.stream("GET", url, headers={"Accept-Encoding": "identity"}) as reply,
        ):
            async for chunk in reply.aiter_raw():
                body += chunk
                if len(body) > _MAX_DOCUMENT:
                    raise Unreachable(f"{url} is larger than {_MAX_DOCUMENT} bytes.")
    except (httpx2.RequestError, TimeoutError) as error:
        raise Unreachable(f"Cannot reach {url}: {reason(error)}.") from None
    if not reply.is_success:
        refused = httpx2.Response(reply.status_code, content=body, request=reply.request)
        raise Unreachable(refusal(refused).detail)
    return body


async def describe(http: httpx2.AsyncClient, address: str, way: Way) -> Found:
    document = await read_document(http, f"{address}/{DESCRIPTION_PATH}")
    try:
        return Found(Description.model_validate_json(document), address, way)
    except ValidationError:
        raise Unreachable(f"What answers at {address} is not an LMSP service.") from None
