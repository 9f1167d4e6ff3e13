"""An LMSP response as Ollama's chat or generate answer, whole or in lines."""

from collections.abc import Sequence

from pydantic_core import from_json

from appliance.dialects.framing import LINE_KEEP_ALIVE, line
from appliance.dialects.ollama.errors import error_body
from appliance.dialects.ollama.request import ChatBody, GenerateBody
from appliance.dialects.results import calls_of, logprob_objects, reasoning_of, why_unfinished
from appliance.protocol.base import JsonObject, now
from appliance.protocol.errors import Problem
from appliance.protocol.events import Event, ReasoningDelta, ResponseEnded, TextDelta, ToolCalled
from appliance.protocol.items import ToolCall
from appliance.protocol.responses import Logprob, Response


class LineStream:
    """What every stream of Ollama's has in common."""

    def fail(self, problem: Problem) -> bytes:
        return line(error_body(problem))

    def keep_alive(self) -> bytes:
        return LINE_KEEP_ALIVE


class Answer(LineStream):
    """The answer to one request. Whole or in pieces, it has the same form."""

    def __init__(self, body: ChatBody | GenerateBody) -> None:
        self._model = body.model
        self._is_chat = isinstance(body, ChatBody)
        self._calls_sent = 0

    def whole(self, response: Response) -> JsonObject:
        thinking, calls = reasoning_of(response), calls_of(response)
        piece = self._piece(response.output_text, thinking, calls, response.logprobs)
        return piece | _summary(response)

    def without_output(self, reason: str) -> JsonObject:
        return self._piece() | {"done": True, "done_reason": reason}

    def encode(self, event: Event) -> bytes:
        match event:
            case TextDelta():
                return line(self._piece(event.delta, logprobs=event.logprobs))
            case ReasoningDelta():
                return line(self._piece(thinking=event.delta))
            case ToolCalled():
                return line(self._piece(calls=[event.call]))
            case ResponseEnded(type="response.completed"):
                return line(self._piece() | _summary(event.response))
            case ResponseEnded():
                return self.fail(why_unfinished(event.response.error))
        return b""

    def _piece(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[ToolCall] = (),
        logprobs: list[Logprob] | None = None,
    ) -> JsonObject:
        content: JsonObject = {"content" if self._is_chat else "response": text}
        if thinking:
            content["thinking"] = thinking
        if calls:
            content["tool_calls"] = [self._call(call) for call in calls]
        if self._is_chat:
            content = {"message": {"role": "assistant", **content}}
        if logprobs:
            content["logprobs"] = logprob_objects(logprobs)
        return {"model": self._model, "created_at": now().isoformat(), **content, "done": False}

    def _call(self, call: ToolCall) -> JsonObject:
        arguments = from_json(call.arguments)
        function = {"index": self._calls_sent, "name": call.name, "arguments": arguments}
        self._calls_sent += 1
        return {"id": call.id, "function": function}


class LoadStream(LineStream):
    """The one line that answers a request with nothing to generate."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def encode(self, reason: str) -> bytes:
        return line(self._answer.without_output(reason))


def nanoseconds(seconds: float) -> int:
    """At least 1, since clients divide by these to show a speed."""
    return max(1, round(seconds * 1e9))


def _summary(response: Response) -> JsonObject:
    usage, timings = response.usage, response.timings
    return {
        "done": True,
        "done_reason": "length" if response.stop_reason == "length" else "stop",
        "total_duration": nanoseconds(timings.start + timings.prompt + timings.output),
        "load_duration": nanoseconds(timings.start),
        "prompt_eval_count": usage.input_tokens,
        "prompt_eval_cached_count": usage.cached_tokens,
        "prompt_eval_duration": nanoseconds(timings.prompt),
        "eval_count": usage.output_tokens,
        "eval_duration": nanoseconds(timings.output),
    }
