"""What crosses the pipe to the process that talks to the hub. Any answer may be `Failed`."""

from typing import Literal

from appliance.engine.messages import Message
from appliance.models.names import HubName
from appliance.models.plan import Plan


class Resolve(Message):
    name: HubName
    url: str
    token: str | None


class Resolved(Message):
    plan: Plan


class Download(Message):
    """Follows `Resolved`, and is answered by `Progress` and last by `Downloaded`."""

    workspace: str


class Progress(Message):
    stage: Literal["downloading", "verifying"]
    completed: int


class Downloaded(Message):
    pass
