"""`[engine]`: how local models are run."""

from typing import Literal

from pydantic import Field

from appliance.config.section import Section


class EngineSettings(Section):
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`gpu` refuses to run without one; `cpu` leaves one unused."""
    threads: int | None = Field(default=None, ge=1)
    """By default, the physical cores that the cgroup allows."""
