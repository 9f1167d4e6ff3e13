"""`[hub]`, `[memory]` and `[models."NAME"]`: where models come from and how each is kept."""

from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, model_validator

from appliance.config.section import ConfigPath, Section, Strings
from appliance.protocol.requests import Sampling, Truncation


class HubSettings(Section):
    url: Annotated[
        str,
        Field(pattern=r"^https?://[^/?#@\s]+(/[^?#\s]*)?$"),
        AfterValidator(lambda url: url.rstrip("/")),
    ] = "https://huggingface.co"
    """The only place that models are pulled from."""
    token_file: ConfigPath | None = None
    """Holds the access token for gated models."""


class MemorySettings(Section):
    limit: ByteSize | None = None
    """For all loaded models together. What the machine and the cgroup have free binds too."""
    idle_minutes: float = Field(default=30, ge=0, le=10**7)
    """An idle model is unloaded after this long."""


class SamplingDefaults(Section, Sampling):
    pass


class ModelSettings(Section):
    aliases: Strings = []
    context: int | None = Field(default=None, ge=64)
    kv_type: Literal["f16", "q8_0", "q4_0"] = "f16"
    template_file: ConfigPath | None = None
    """A Jinja chat template to use instead of the model's own."""
    sampling: SamplingDefaults = Field(default_factory=SamplingDefaults)
    truncation: Truncation = "disabled"
    """`auto` drops the oldest turns of a conversation that does not fit."""
    pin: bool = False
    """Once loaded, it is never unloaded for idling or to make room."""

    @model_validator(mode="before")
    @classmethod
    def _name_is_whole(cls, data: object) -> object:
        """TOML reads `[models.llama3.2]` as the table `2` of the model `llama3`."""
        if isinstance(data, dict) and any(str(key)[:1].isdigit() for key in data):
            raise ValueError('a name with a dot needs quotes, as in [models."llama3.2"]')
        return data
