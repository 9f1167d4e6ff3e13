"""Work that belongs to no connection."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from appliance.protocol.base import Input, Output
from appliance.protocol.errors import ProblemDetails
from appliance.protocol.models import Model
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Response, Status


class PullRequest(Input):
    model: str = Field(max_length=512)


class ResponseTaskRequest(Input):
    kind: Literal["response"] = "response"
    request: ResponseRequest


class PullTaskRequest(Input):
    kind: Literal["pull"] = "pull"
    request: PullRequest


TaskRequest = Annotated[ResponseTaskRequest | PullTaskRequest, Field(discriminator="kind")]


class Task(Output):
    id: str
    kind: Literal["response", "pull"]
    status: Status
    created_at: datetime
    model: str
    result: Response | Model | None = None
    """Once the task has ended. A response that failed or was cancelled keeps what it had."""
    error: ProblemDetails | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in {"queued", "running"}


class TaskList(Output):
    data: list[Task]
    """Newest first."""
    next: str | None = None
    """Pass this as `after` for the next page. A page of large results ends early."""


def response_id_of(task_id: str) -> str:
    """A task and the response that it makes share one ULID."""
    return "resp_" + task_id.removeprefix("task_")


def task_id_of(response_id: str) -> str:
    """What is no response's id gives no task's."""
    return response_id.replace("resp_", "task_", 1) if response_id.startswith("resp_") else ""
