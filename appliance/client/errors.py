"""Everything that goes wrong in the client is a `Problem`, the service's own or one of these."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from appliance.protocol.errors import Problem, ProblemDetails

Shape = TypeVar("Shape", bound=BaseModel)


class Unreachable(Problem):
    """The service was not found, or the connection to it was lost. Trying later may help."""

    def __init__(self, detail: str) -> None:
        super().__init__("unreachable", detail, status=503)


class Untrusted(Unreachable):
    """Something answered that could not prove to be the service. It was sent no secret."""


def not_paired(detail: str) -> Problem:
    return Problem("not_paired", detail, status=401)


def invalid_reply(what: str) -> Problem:
    return Problem("invalid_reply", f"The service sent {what} that is not LMSP 1.0.", status=502)


def reason(error: Exception) -> str:
    """Timeouts and broken connections come without a text."""
    if isinstance(error, TimeoutError | httpx2.TimeoutException):
        return "no answer in time"
    return str(error).rstrip(".") or "the connection broke"


@contextmanager
def losing_connection() -> Iterator[None]:
    try:
        yield
    except httpx2.RequestError as error:
        raise Unreachable(f"Lost the connection to the service: {reason(error)}.") from None


def parsed(shape: type[Shape], reply: httpx2.Response) -> Shape:
    try:
        return shape.model_validate_json(reply.content)
    except ValidationError:
        raise invalid_reply(f"a {shape.__name__}") from None


def refusal(reply: httpx2.Response) -> Problem:
    """The problem in an error reply. A proxy's error page has none."""
    try:
        problem = Problem.from_details(ProblemDetails.model_validate_json(reply.content))
    except ValidationError:
        problem = Problem(
            "http_error",
            f"{reply.url} answered {reply.status_code} {reply.reason_phrase}.",
            status=reply.status_code,
        )
    if (delay := reply.headers.get("retry-after", "")).isdecimal():
        problem.retry_after = int(delay)
    return problem
