"""`[[upstreams]]`: other runtimes whose models the appliance serves as its own."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from appliance.config.section import ConfigPath, Section


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give an address like http://127.0.0.1:11434")
    if "@" in parts.netloc or any(char in "?# " or not char.isprintable() for char in url):
        raise ValueError("give only scheme, host, port and path. A key goes in key_file")
    return parts.geturl().rstrip("/")


class UpstreamSettings(Section):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")
    """Its models are listed as `NAME/ITS-ID`."""
    kind: Literal["ollama", "openai"]
    url: Annotated[str, AfterValidator(_base_url)]
    key_file: ConfigPath | None = None
    """Holds the key that is sent as a bearer token."""
    authority_file: ConfigPath | None = None
    """The certificates to trust for it, instead of the system's."""
    context: int | None = Field(default=None, ge=64, le=2**31 - 1)
    """In tokens: what Ollama is to load models with, or what another server does not tell."""
    capabilities: list[Literal["tools", "reasoning", "vision", "embeddings"]] | None = None
    """What every model can do, beyond what an `openai` server tells."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.authority_file and not self.url.startswith("https:"):
            raise ValueError("authority_file needs an https url")
        if self.capabilities is not None and self.kind == "ollama":
            raise ValueError("Ollama tells what its models can do: leave capabilities out")
        return self


def _distinct(upstreams: list[UpstreamSettings]) -> list[UpstreamSettings]:
    taken = {"local"}
    for upstream in upstreams:
        if upstream.name.lower() in taken:
            raise ValueError(
                f"the name {upstream.name!r} is taken: give each upstream its own, and not 'local'"
            )
        taken.add(upstream.name.lower())
    return upstreams


Upstreams = Annotated[list[UpstreamSettings], AfterValidator(_distinct)]
