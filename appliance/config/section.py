"""What every table of the configuration shares."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import NoDecode


def _as_list(value: object) -> object:
    """Read one string, which is all that a variable can hold, as `a,b` or as `["a", "b"]`."""
    if isinstance(value, str):
        return [entry for part in value.split(",") if (entry := part.strip("[]\"' "))]
    return value


def _absolute(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} has no home folder; give the whole path") from None


def _not_blank(value: object) -> object:
    """An unset shell variable leaves an empty path, which would mean the working folder."""
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty; give a path, or leave the setting out")
    return value


ConfigPath = Annotated[Path, BeforeValidator(_not_blank), AfterValidator(_absolute)]
AsList = BeforeValidator(_as_list)
Strings = Annotated[list[str], NoDecode, AsList]


class Section(BaseModel):
    """An unknown key is an error: a typo must never quietly change who can connect."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        lowered = {str(key).lower(): value for key, value in data.items()}
        if len(lowered) < len(data):
            raise ValueError("a key is given twice, in different letter cases")
        for key in lowered.keys() - cls.model_fields.keys():
            nearest = get_close_matches(key, cls.model_fields, n=1, cutoff=0)[0]
            raise ValueError(f"unknown key {key!r}; the nearest known one is {nearest!r}")
        return lowered

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[info.field_name or ""].annotation
        # Pydantic would read it as 0 or 1, and `idle_minutes = false` as "unload at once".
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("it is no switch; give a value, or leave the setting out")
        return value.lower() if isinstance(value, str) and get_origin(kind) is Literal else value
