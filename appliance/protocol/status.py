"""What an admin is told about the box."""

from datetime import datetime

from pydantic import Field

from appliance.protocol.base import Input, JsonObject, Output
from appliance.protocol.description import ServiceIdentity


class Load(Output):
    queued: int
    """Requests and tasks that no backend has accepted yet."""
    running: int
    tokens_per_second: float | None
    """The median over the latest answers, like the next."""
    first_token_seconds: float | None
    cached_share: float | None
    """The share of the latest prompts' tokens that came from a cache."""
    memory: int
    """Bytes resident, in the gateway and its workers."""


class ServiceStatus(Output):
    service: ServiceIdentity
    started_at: datetime
    devices: int
    load: Load
    network: JsonObject
    backends: dict[str, JsonObject]


class BackupRequest(Input):
    passphrase: str = Field(min_length=8, max_length=1024)
