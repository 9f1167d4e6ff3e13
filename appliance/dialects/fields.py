"""What becomes of each field that another API defines: it is honoured, ignored or refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, ClassVar, Literal, ParamSpec, TypeVar

from pydantic import AfterValidator, Discriminator, Field, Tag, ValidationError, model_validator

from appliance.protocol.base import Input, invalid_request
from appliance.protocol.errors import Problem
from appliance.protocol.items import ImagePart
from appliance.protocol.requests import MAX_ITEMS

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Refusal:
    advice: str
    unless: tuple[object, ...] = ()
    """The values that ask for nothing, which some clients always send."""


class Fields(Input):
    """An object of another API. Its declared fields are the honoured ones."""

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """Skipped as any unknown field is, but by decision. Tests hold these against the SDKs."""
    REFUSED: ClassVar[Mapping[str, Refusal]] = {}
    """These would change the answer and cannot be honoured."""

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, data: object) -> object:
        if isinstance(data, dict):
            for name, refusal in cls.REFUSED.items():
                if data.get(name) not in (None, *refusal.unless):
                    raise unsupported(name, refusal.advice)
        return data


def unsupported(field: str, advice: str) -> Problem:
    return Problem("unsupported", f"{field} cannot be honoured: {advice}.", param=field)


def converter(convert: Callable[P, T]) -> Callable[P, T]:
    """The LMSP types check rules of their own, and a breach of one is the client's fault too."""

    @wraps(convert)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return convert(*args, **kwargs)
        except ValidationError as error:
            raise invalid_request(error) from None

    return checked


def _text_or_list(value: Any) -> str:
    return "list" if isinstance(value, list) else "text"


# The first fault or the bound ends the reading, so that a huge bad list is refused quickly.
Many = Annotated[list[T], Field(max_length=MAX_ITEMS, fail_fast=True)]
# Tagged, so that an error speaks only of the form that the client chose.
TextOr = Annotated[
    Annotated[str, Tag("text")] | Annotated[Many[T], Tag("list")], Discriminator(_text_or_list)
]
ImageData = Annotated[str, AfterValidator(lambda data: ImagePart(data=data).data)]

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Reasoning = bool | Literal["low", "medium", "high"] | None
REASONING_BY_EFFORT: Mapping[Effort | bool | None, Reasoning] = {
    None: None,
    False: False,
    True: True,
    "none": False,
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
