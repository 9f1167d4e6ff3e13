"""The one event stream. Every stream ends with exactly one `ResponseEnded` or `PullEnded`."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from appliance.protocol.base import Output
from appliance.protocol.errors import ProblemDetails
from appliance.protocol.items import ToolCall
from appliance.protocol.models import Model
from appliance.protocol.responses import Logprob, Response


class ResponseCreated(Output):
    """The backend has accepted the request."""

    type: Literal["response.created"] = "response.created"
    response: Response


class ReasoningDelta(Output):
    type: Literal["response.reasoning.delta"] = "response.reasoning.delta"
    choice: int = 0
    delta: str


class TextDelta(Output):
    type: Literal["response.output_text.delta"] = "response.output_text.delta"
    choice: int = 0
    delta: str
    """Whole characters."""
    logprobs: list[Logprob] | None = None


class ToolCalled(Output):
    """A call is delivered whole, so a client never acts on half of one."""

    type: Literal["response.tool_call"] = "response.tool_call"
    choice: int = 0
    call: ToolCall


class ResponseEnded(Output):
    type: Literal["response.completed", "response.failed", "response.cancelled"]
    response: Response


class PullProgress(Output):
    type: Literal["pull.progress"] = "pull.progress"
    stage: Literal["resolving", "downloading", "verifying", "converting"]
    completed: int = 0
    total: int = 0
    """Bytes, or 0 while unknown."""


class PullEnded(Output):
    type: Literal["pull.completed", "pull.failed", "pull.cancelled"]
    model: Model | None = None
    error: ProblemDetails | None = None


Delta = ReasoningDelta | TextDelta | ToolCalled
Event = ResponseCreated | Delta | ResponseEnded | PullProgress | PullEnded

EVENT: TypeAdapter[Event] = TypeAdapter(
    Annotated[Event, Field(discriminator="type")], config=ConfigDict(defer_build=True)
)
