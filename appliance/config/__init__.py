"""The settings: one TOML file named by `LMSP_CONFIG`, and environment variables over it."""

import io
import json
import os
import tomllib
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_config_path, user_data_path, user_state_path
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsError

from appliance.config.engine import EngineSettings
from appliance.config.lan import LanSettings, Networks
from appliance.config.limits import Limits
from appliance.config.models import HubSettings, MemorySettings, ModelSettings
from appliance.config.section import AsList, ConfigPath, Section, Strings
from appliance.config.upstreams import Upstreams
from appliance.protocol.description import DEFAULT_PORT
from appliance.protocol.errors import Fatal

_PREFIX = "LMSP_"
# These carry the prefix and are no settings. The last two are for the client commands.
_OTHER_VARIABLES = {"LMSP_CONFIG", "LMSP_DEFAULTS", "LMSP_URL", "LMSP_TOKEN"}
_NO_MODEL_SETTINGS = ModelSettings()


class Settings(Section):
    name: str = Field(default="LMSP Appliance", min_length=1, max_length=200)
    port: int = Field(default=DEFAULT_PORT, ge=1, le=65535)
    public_url: str | None = Field(default=None, pattern=r"^(?i:https?)://[^/?#@\s]+(/[^?#\s]*)?$")
    """The address of a proxy in front."""
    trusted_proxies: Networks = []
    """The peers whose forwarding headers count."""
    allow_origins: Strings = []
    """Web pages, other than the appliance's own, that may call it."""
    state_dir: ConfigPath = Field(default_factory=lambda: user_state_path("lmsp"))
    models_dir: ConfigPath = Field(default_factory=lambda: user_data_path("lmsp") / "models")
    extra_model_dirs: Annotated[list[ConfigPath], NoDecode, AsList] = []
    """Folders of GGUF files that are only read."""
    key_file: ConfigPath = Field(default_factory=lambda: user_config_path("lmsp") / "store.key")
    retention_days: float = Field(default=30, gt=0, le=36500)
    """How long stored responses and tasks are kept."""
    log_format: Literal["text", "json"] = "text"
    pull: Strings = []
    """Models to fetch at the start, unless they are there."""
    preload: Strings = []
    """Models to load at the start."""
    lan: LanSettings = Field(default_factory=LanSettings)
    hub: HubSettings = Field(default_factory=HubSettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    memory: MemorySettings = Field(default_factory=MemorySettings)
    limits: Limits = Field(default_factory=Limits)
    models: dict[str, ModelSettings] = {}
    upstreams: Upstreams = []

    @property
    def admin_socket(self) -> Path:
        return self.state_dir / "run" / "admin.sock"

    @property
    def cache_dir(self) -> Path:
        return self.state_dir / "cache"

    def for_model(self, names: Iterable[str]) -> ModelSettings:
        """The table headed by any of a model's names."""
        wanted = {name.lower() for name in names}
        return next(
            (table for name, table in self.models.items() if name.lower() in wanted),
            _NO_MODEL_SETTINGS,
        )


def load_settings() -> Settings:
    path = os.environ.get("LMSP_CONFIG")
    # An image brings defaults of its own in LMSP_DEFAULTS, which the owner's file overrides.
    files = [_file(Path(name)) for name in (os.environ.get("LMSP_DEFAULTS"), path) if name]
    try:
        # `sampling` shares its types with requests, in which a number may not be quoted.
        return Settings.model_validate(reduce(_merged, [*files, _variables()]), strict=False)
    except ValidationError as error:
        faults = "; ".join(
            f"{'.'.join(map(str, fault['loc'])) or 'top level'}: "
            + fault["msg"].removeprefix("Value error, ")
            for fault in error.errors()
        )
        source = f"{path} or the LMSP_ variables" if path else "the LMSP_ variables"
        raise Fatal(f"Correct {source}. {faults}") from None


def _file(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # JSON's rule for telling UTF-8 from UTF-16, which PowerShell writes, holds for TOML too.
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
    except IsADirectoryError:
        raise Fatal(
            f"{path} is a folder, not a file. A container gets one when the file that was to be "
            "mounted does not exist: check the path before the colon in -v."
        ) from None
    except OSError as error:
        raise Fatal(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except ValueError as error:
        raise Fatal(f"{path} is not TOML in UTF-8: {error}.") from None


def _variables() -> dict[str, Any]:
    class Shape(Settings, BaseSettings):
        model_config = BaseSettings.model_config

    try:
        values = EnvSettingsSource(Shape, env_prefix=_PREFIX, env_nested_delimiter="__")()
    except SettingsError as error:
        raise Fatal(f"An LMSP_ variable that holds a table must be JSON: {error}.") from None
    # The library passes over variables that it does not know. Validation is to name them.
    for variable, value in os.environ.items():
        if variable.upper().startswith(_PREFIX) and variable.upper() not in _OTHER_VARIABLES:
            values.setdefault(variable[len(_PREFIX) :].lower().partition("__")[0], value)
    return values


def _merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        spelled = next((name for name in below if name.lower() == key.lower()), key)
        both_tables = isinstance(value, dict) and isinstance(below.get(spelled), dict)
        merged[spelled] = _merged(below[spelled], value) if both_tables else value
    return merged
