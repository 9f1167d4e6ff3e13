"""What differs between the kinds of upstream."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from appliance.dialects.openai.outgoing.pieces import Piece
from appliance.protocol.base import JsonObject
from appliance.protocol.models import Model
from appliance.protocol.requests import EmbeddingRequest, ResponseRequest

# For each request of a survey.
SURVEY_SECONDS = 10.0


@dataclass(frozen=True)
class Served:
    name: str
    """What the upstream calls it."""
    model: Model
    server: str
    """Which program serves it, where that could be told."""


@dataclass(frozen=True)
class Call:
    path: str
    body: JsonObject


class Runtime(Protocol):
    forces_calls: bool
    """Whether it takes a `tool_choice`. If not, `calls` is never given one that forces a call."""

    async def survey(self) -> list[Served]:
        """Ask for the models. It is called every few seconds, and never twice at once."""

    def forget(self) -> None:
        """The upstream was away, and may come back with other settings."""

    def calls(self, served: Served, request: ResponseRequest, owner: str) -> list[Call]:
        """Ways to ask. A later one is tried if the one before did not fit the context."""

    def read_line(self, line: bytes) -> Piece | None: ...

    async def embed(
        self, served: Served, request: EmbeddingRequest
    ) -> tuple[Sequence[Sequence[float]], int]:
        """The vectors as they came, and the tokens that they took."""

    async def load(self, served: Served, keep_alive: float | None) -> None: ...

    async def unload(self, served: Served) -> None:
        """The model may still be listed as loaded for a moment."""


def listed(upstream: str, name: str, aliases: list[str], since: datetime, **facts: Any) -> Model:
    # A model may be named by its file's path, and a URL cannot hold an id with two slashes.
    model_id = f"{upstream}/{name.lstrip('/')}"
    fields = {"modified_at": since, **facts}
    return Model(
        id=model_id, aliases=list(dict.fromkeys([name, *aliases])), backend=upstream, **fields
    )
