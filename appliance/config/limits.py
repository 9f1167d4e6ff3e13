"""`[limits]`: what one request, one device and the box as a whole may take."""

from pydantic import ByteSize, Field

from appliance.config.section import Section


class Limits(Section):
    body: ByteSize = Field(default=ByteSize(64 * 2**20), gt=0)
    """One request's body, and the earlier turns that it continues."""
    request_memory: ByteSize = Field(default=ByteSize(256 * 2**20), gt=0)
    """The bodies and earlier turns of all unfinished work. Past it, large requests are refused."""
    requests_per_device: int = Field(default=1024, ge=1)
    """Requests and tasks that have not ended."""
    storage_per_device: ByteSize = ByteSize(2 * 2**30)
    """Stored responses and tasks."""
    stall_seconds: float = Field(default=120, gt=0)
    """How long a client may take to send its body, or leave a stream unread."""
