"""What Chat Completions and the older Completions share: the envelope and its stream of chunks."""

from abc import ABC, abstractmethod

from appliance.dialects.framing import SSE_KEEP_ALIVE, sse
from appliance.dialects.openai.errors import error_body
from appliance.dialects.openai.shared import StreamOptions
from appliance.dialects.results import why_unfinished
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem
from appliance.protocol.events import (
    Delta,
    Event,
    ResponseCreated,
    ResponseEnded,
)
from appliance.protocol.responses import Response, Usage


def envelope(response: Response, prefix: str, kind: str) -> JsonObject:
    return {
        "id": prefix + response.id.removeprefix("resp_"),
        "object": kind,
        "created": int(response.created_at.timestamp()),
        "model": response.model,
    }


def usage_object(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class ChunkStream(ABC):
    """Turns one response's events into chunks. A subclass says what goes in a chunk's choice."""

    def __init__(self, prefix: str, kind: str, options: StreamOptions) -> None:
        self._prefix = prefix
        self._kind = kind
        self._include_usage = options.include_usage
        self._envelope: JsonObject = {}

    @abstractmethod
    def _opening(self) -> list[JsonObject]: ...

    @abstractmethod
    def _piece(self, delta: Delta) -> JsonObject: ...

    @abstractmethod
    def _closing(self, index: int) -> JsonObject: ...

    def encode(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return self._chunk(self._piece(event))
        if isinstance(event, ResponseCreated):
            self._envelope = envelope(event.response, self._prefix, self._kind)
            if self._include_usage:
                self._envelope["usage"] = None
            return b"".join(map(self._chunk, self._opening()))
        assert isinstance(event, ResponseEnded)
        return self._end(event.response)

    def fail(self, problem: Problem) -> bytes:
        return sse(error_body(problem))

    def keep_alive(self) -> bytes:
        return SSE_KEEP_ALIVE

    def _end(self, response: Response) -> bytes:
        if response.status != "completed":
            return self.fail(why_unfinished(response.error))
        chunks = [
            self._chunk(self._closing(index), choice.stop_reason)
            for index, choice in enumerate(response.choices)
        ]
        if self._include_usage:
            usage = usage_object(response.usage)
            chunks.append(sse(self._envelope | {"choices": [], "usage": usage}))
        return b"".join(chunks) + b"data: [DONE]\n\n"

    def _chunk(self, choice: JsonObject, finish_reason: str | None = None) -> bytes:
        return sse(self._envelope | {"choices": [choice | {"finish_reason": finish_reason}]})
