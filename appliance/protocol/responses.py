"""What a request results in."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import Field

from appliance.protocol.base import Output
from appliance.protocol.errors import ProblemDetails
from appliance.protocol.items import Item

Ending = Literal["completed", "failed", "cancelled"]
Status = Literal["queued", "running", Ending]
StopReason = Literal["stop", "length", "tool_calls"]


class Usage(Output):
    input_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that did not have to be computed again."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """The part of `output_tokens` spent on reasoning."""


class Timings(Output):
    """In seconds."""

    start: float = 0
    """Until the backend had accepted the request, which includes loading the model."""
    prompt: float = 0
    """From then until the first output."""
    output: float = 0


class TokenLogprob(Output):
    token: str
    bytes: list[int]
    logprob: float


class Logprob(TokenLogprob):
    top_logprobs: list[TokenLogprob] = []


class Choice(Output):
    output: list[Item] = []
    output_text: str = ""
    stop_reason: StopReason | None = None
    logprobs: list[Logprob] | None = None


class Response(Choice):
    id: str
    model: str
    status: Status
    created_at: datetime
    previous_response_id: str | None = None
    alternatives: list[Choice] = []
    """The choices after the first, when `n` asked for several."""
    usage: Usage = Field(default_factory=Usage)
    timings: Timings = Field(default_factory=Timings)
    error: ProblemDetails | None = None
    metadata: dict[str, str] = {}

    @property
    def choices(self) -> list[Choice]:
        return [self, *self.alternatives]


@dataclass(frozen=True)
class Embeddings:
    model: str
    vectors: list[bytes]
    """One for each input, of unit length, as little-endian 32-bit floats."""
    input_tokens: int
