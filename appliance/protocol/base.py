"""What all wire types share: ids, times, and how forgiving a request is read."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Strict,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from ulid import ULID

from appliance.protocol.errors import Problem

T = TypeVar("T", bound=BaseModel)
JsonObject = dict[str, Any]


def new_id(prefix: Literal["svc", "dev", "resp", "task", "call"]) -> str:
    return f"{prefix}_{ULID()}"


def now() -> datetime:
    return datetime.now(UTC)


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


# JSON has one kind of number, so 8192.0 is an integer. A string or a boolean is not.
WholeFloats = BeforeValidator(_whole)
Int = Annotated[int, Strict(), WholeFloats]
Float = Annotated[float, Strict()]
Bool = Annotated[bool, Strict()]


class Input(BaseModel):
    """An object that a client sends. Unknown fields are skipped, and null means absent."""

    model_config = ConfigDict(
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class Output(BaseModel):
    """An object that the service sends. Clients skip the fields that they do not know."""

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)


def validate(shape: type[T] | TypeAdapter[T], data: object) -> T:
    """Read a client's data as `shape`, or raise a problem that names the faulty fields."""
    try:
        if isinstance(shape, TypeAdapter):
            return shape.validate_python(data)
        return shape.model_validate(data)
    except ValidationError as error:
        raise invalid_request(error) from None


def invalid_request(error: ValidationError) -> Problem:
    faults = error.errors(include_url=False, include_input=False)[:3]
    # Both may quote a key or a tag of the client's, of any length.
    fields = [".".join(map(str, fault["loc"]))[:200] or "body" for fault in faults]
    reasons = [fault["msg"].removeprefix("Value error, ")[:400] for fault in faults]
    detail = "; ".join(f"{field}: {reason}" for field, reason in zip(fields, reasons, strict=True))
    return Problem("invalid_request", f"Correct the request. {detail}", param=fields[0])
