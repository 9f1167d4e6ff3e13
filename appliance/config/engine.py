"""`[engine]`: how local models are run."""

from typing import Literal

from pydantic import ByteSize, Field

from appliance.config.section import Section


class EngineSettings(Section):
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`gpu` refuses to run without one; `cpu` leaves one unused."""
    threads: int | None = Field(default=None, ge=1)
    """By default, the physical cores that the cgroup allows."""
    step_seconds: float = Field(default=300, gt=0)
    """A worker whose step takes longer is taken for stuck, and killed. Loading has no limit."""
    disk_cache: ByteSize = ByteSize(4 * 2**30)
    """For idle conversations, of all models together. 0 keeps none on disk."""
    disk_cache_days: float = Field(default=7, gt=0)
    """How long one is kept after it was written, and never longer than `retention_days`."""
