"""What the core asks of a runtime. It knows nothing else about one."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem
from appliance.protocol.events import Delta, PullProgress
from appliance.protocol.models import Model
from appliance.protocol.requests import EmbeddingRequest, ResponseRequest
from appliance.protocol.responses import Embeddings, StopReason, Usage


@dataclass(frozen=True)
class Job:
    """One choice of one response."""

    response_id: str
    owner: str
    """The device's id. Caches and fair shares go by it."""
    request: ResponseRequest
    """With the model's own id, the earlier turns in `input`, the owner's defaults and a seed.

    `disk_cache` and `truncation` are set, and `n` is 1.
    """
    created_at: datetime
    """The date that a template sees, so that a resumed job has the same prompt."""
    resume: Sequence[bytes] = ()
    """The non-empty records of the batches that were committed, in order."""
    repeatable: bool = False
    """The client chose the seed, so the same text again matters more to it than speed."""


@dataclass(frozen=True)
class Finish:
    stop_reason: StopReason
    usage: Usage


@dataclass
class Batch:
    events: list[Delta] = field(default_factory=list)
    record: bytes = b""
    """Opaque, committed with the events and never shown. Not empty when there are events."""
    finish: Finish | None = None


class Backend(Protocol):
    """Every failure is raised as a `Problem`. `model` is always one of the backend's own ids."""

    async def start(self) -> None:
        """Begin background work. Returns at once, whatever state the runtime is in."""

    async def close(self) -> None:
        """Stop within five seconds and leave no process behind."""

    def models(self) -> Sequence[Model]:
        """What is known now. It never waits, and is called for every request."""

    async def refresh(self) -> None:
        """Look for changes before a listing, or for a name that is not listed.

        Returns within two seconds, and at once if the runtime is another machine's.
        """

    def explain_missing(self, name: str) -> Problem | None:
        """Why a name that is not listed may yet be one of this backend's, if it may.

        With `backend_unavailable`, a task waits for the model instead of failing. With a
        `retry_after` of 0 as well, so does a plain request: the next `refresh` waits for it.
        """

    def generate(self, job: Job) -> AsyncGenerator[Batch, None]:
        """Load the model if need be and answer. Closing the generator cancels the work.

        The first batch, which may be empty, comes as soon as the request is known to be good; the
        last has `finish`. A slow consumer does not slow the runtime: it gets larger batches.
        With `job.resume`, the events are exactly those that follow the recorded ones.

        A task is tried again after `backend_crashed` and `backend_unavailable`. A job that cannot
        be resumed raises `not_resumable` or `model_changed`.
        """

    async def embed(self, request: EmbeddingRequest, owner: str) -> Embeddings: ...

    async def load(self, model: str, keep_alive: float | None = None) -> None: ...

    async def unload(self, model: str) -> None:
        """Unload the model, once its running requests have ended."""

    async def delete(self, model: str) -> None: ...

    async def forget(self, owner: str, response_id: str | None = None) -> None:
        """Erase what a response, or every response of a device, left in the caches."""

    def status(self) -> JsonObject:
        """Facts for `lmsp status`: short labels with plain values, and nothing secret."""


class Puller(Protocol):
    def check(self, name: str) -> None:
        """Raise `invalid_model_name` unless this names something on the hub. Makes no request."""

    def pull(self, name: str) -> AsyncGenerator[PullProgress | Model, None]:
        """Yield progress a few times a second, and last the model, by then in the catalog.

        Closing the generator stops the pull, and the next one carries on from there.
        """


class Vault(Protocol):
    """Encrypts what a backend keeps on disk. `place` names where it belongs, and is bound to it."""

    def seal(self, plain: bytes | memoryview, place: str) -> bytes: ...

    def unseal(self, sealed: bytes | memoryview, place: str) -> bytes:
        """Raises `ValueError` for data that is damaged, moved or under another key."""
