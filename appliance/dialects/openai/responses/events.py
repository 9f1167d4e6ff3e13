"""An LMSP event stream as that of the Responses API.

The same events always give the same bytes. A background response is resumed by converting its
task's events again from the start, and leaving out those that the client has.
"""

from dataclasses import dataclass, field

from appliance.dialects.framing import SSE_KEEP_ALIVE, named_sse
from appliance.dialects.openai.errors import error_body
from appliance.dialects.openai.responses.answer import last_item_status, response_object, status_of
from appliance.dialects.openai.responses.items import output_item
from appliance.dialects.results import logprob_objects, why_unfinished
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem
from appliance.protocol.events import (
    Event,
    ReasoningDelta,
    ResponseCreated,
    ResponseEnded,
    TextDelta,
    ToolCalled,
)
from appliance.protocol.items import Item, Message, Reasoning, ToolCall
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Response


@dataclass
class _OpenItem:
    """A message or a reasoning item that is still being written."""

    is_message: bool
    place: JsonObject = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[JsonObject] = field(default_factory=list)

    @property
    def events(self) -> str:
        return "response.output_text" if self.is_message else "response.reasoning_text"

    def item(self) -> Item:
        text = "".join(self.pieces)
        return Message(role="assistant", content=text) if self.is_message else Reasoning(text=text)


class ResponseStream:
    def __init__(
        self, request: ResponseRequest, background: Response | None = None, after: int = -1
    ) -> None:
        """`background` is a task's response, in any state. Events up to `after` are left out."""
        self._request = request
        self._background = background is not None
        self._after = after
        self._sequence_number = -1
        self._unsent: list[bytes] = []
        self._response: JsonObject = {}
        self._done: list[JsonObject] = []
        self._open: _OpenItem | None = None
        if background:
            # The client learns the id before the model has loaded.
            queued = background.model_copy(update={"status": "queued", "output": [], "error": None})
            self._announce("response.created", queued)
            self._announce("response.queued", queued)

    def encode(self, event: Event) -> bytes:
        match event:
            case TextDelta():
                self._write(event.delta, logprob_objects(event.logprobs))
            case ReasoningDelta():
                self._write(event.delta, None)
            case ToolCalled():
                self._call(event.call)
            case ResponseCreated():
                if not self._background:
                    self._announce("response.created", event.response)
                self._announce("response.in_progress", event.response)
            case ResponseEnded():
                self._end(event.response)
        return self._flush()

    def fail(self, problem: Problem) -> bytes:
        # A fault of this connection alone, which even a client that is ahead must hear of.
        self._after = -1
        self._error(problem)
        return self._flush()

    def keep_alive(self) -> bytes:
        """Codex gives up on a stream that has only comments for minutes, so this is an event.

        Not in a background stream, where the numbers must not depend on the clock.
        """
        if self._background or not self._response:
            return self._flush() or SSE_KEEP_ALIVE
        output = self._done + ([self._snapshot(self._open, "in_progress")] if self._open else [])
        self._emit("response.in_progress", response=self._response | {"output": output})
        return self._flush()

    def _write(self, text: str, logprobs: list[JsonObject] | None) -> None:
        """Add to the answer, or with no `logprobs` to the reasoning."""
        is_message = logprobs is not None
        if self._open and self._open.is_message != is_message:
            self._close("completed")
        if not self._open:
            if not text:
                return
            self._open = self._begin(is_message)
        self._open.pieces.append(text)
        self._open.logprobs += logprobs or ()
        extra = {"logprobs": logprobs} if is_message else {}
        self._emit(f"{self._open.events}.delta", **self._open.place, delta=text, **extra)

    def _begin(self, is_message: bool) -> _OpenItem:
        begun = _OpenItem(is_message)
        item, index = self._snapshot(begun, "in_progress"), len(self._done)
        begun.place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        self._emit("response.output_item.added", output_index=index, item=item | {"content": []})
        self._emit("response.content_part.added", **begun.place, part=item["content"][0])
        return begun

    def _close(self, status: str) -> None:
        if not self._open:
            return
        closed, self._open = self._open, None
        item = self._snapshot(closed, status)
        part = item["content"][0]
        extra = {"logprobs": closed.logprobs} if closed.is_message else {}
        self._emit(f"{closed.events}.done", **closed.place, text=part["text"], **extra)
        self._emit("response.content_part.done", **closed.place, part=part)
        self._deliver(item)

    def _call(self, call: ToolCall) -> None:
        self._close("completed")
        index = len(self._done)
        item = output_item(call, self._response["id"], index, "completed", [])
        place = {"item_id": item["id"], "output_index": index}
        begun = item | {"status": "in_progress", "arguments": ""}
        self._emit("response.output_item.added", output_index=index, item=begun)
        self._emit("response.function_call_arguments.delta", **place, delta=call.arguments)
        self._emit(
            "response.function_call_arguments.done",
            **place,
            name=item["name"],
            arguments=call.arguments,
        )
        self._deliver(item)

    def _deliver(self, item: JsonObject) -> None:
        self._emit("response.output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)

    def _end(self, response: Response) -> None:
        status = status_of(response)
        # OpenAI has no event for a cancellation. Only a background response can be asked for one.
        if status == "failed" or (status == "cancelled" and not self._background):
            self._error(why_unfinished(response.error))
            self._announce("response.failed", response)
            return
        self._close(last_item_status(response))
        self._announce(
            "response.completed" if status == "completed" else "response.incomplete", response
        )

    def _error(self, problem: Problem) -> None:
        # The specification puts the fields at the top. The SDKs raise when they find `error`.
        body = error_body(problem)
        self._emit("error", code=problem.code, message=problem.detail, param=problem.param, **body)

    def _snapshot(self, begun: _OpenItem, status: str) -> JsonObject:
        index = len(self._done)
        return output_item(begun.item(), self._response["id"], index, status, begun.logprobs)

    def _announce(self, kind: str, response: Response) -> None:
        self._response = response_object(self._request, response, self._background)
        self._emit(kind, response=self._response)

    def _emit(self, kind: str, /, **fields: object) -> None:
        self._sequence_number += 1
        if self._sequence_number > self._after:
            event = {"type": kind, "sequence_number": self._sequence_number, **fields}
            self._unsent.append(named_sse(event))

    def _flush(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)
