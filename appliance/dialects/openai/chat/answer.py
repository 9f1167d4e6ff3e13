"""An LMSP response as a chat completion, whole or in chunks."""

from appliance.dialects.openai.chat.request import ChatBody
from appliance.dialects.openai.chunks import ChunkStream, envelope, usage_object
from appliance.dialects.results import calls_of, logprob_objects, reasoning_of
from appliance.protocol.base import JsonObject
from appliance.protocol.events import Delta, ReasoningDelta, TextDelta
from appliance.protocol.items import ToolCall
from appliance.protocol.responses import Choice, Logprob, Response

_PREFIX = "chatcmpl-"


def chat_completion(response: Response) -> JsonObject:
    choices = [
        {
            "index": index,
            "message": _message(choice),
            "logprobs": _logprobs(choice.logprobs),
            "finish_reason": choice.stop_reason,
        }
        for index, choice in enumerate(response.choices)
    ]
    usage = usage_object(response.usage)
    return envelope(response, _PREFIX, "chat.completion") | {"choices": choices, "usage": usage}


class ChatStream(ChunkStream):
    def __init__(self, body: ChatBody) -> None:
        super().__init__(_PREFIX, "chat.completion.chunk", body.stream_options)
        self._calls_sent = [0] * body.n

    def _opening(self) -> list[JsonObject]:
        return [
            {"index": index, "delta": {"role": "assistant", "content": ""}}
            for index in range(len(self._calls_sent))
        ]

    def _piece(self, delta: Delta) -> JsonObject:
        index = delta.choice
        if isinstance(delta, TextDelta):
            logprobs = _logprobs(delta.logprobs)
            return {"index": index, "delta": {"content": delta.delta}, "logprobs": logprobs}
        if isinstance(delta, ReasoningDelta):
            return {"index": index, "delta": {"reasoning_content": delta.delta}}
        call = {"index": self._calls_sent[index]} | _call(delta.call)
        self._calls_sent[index] += 1
        return {"index": index, "delta": {"tool_calls": [call]}}

    def _closing(self, index: int) -> JsonObject:
        return {"index": index, "delta": {}}


def _message(choice: Choice) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": choice.output_text, "refusal": None}
    if reasoning := reasoning_of(choice):
        message["reasoning_content"] = reasoning
    if calls := calls_of(choice):
        message |= {"content": choice.output_text or None, "tool_calls": list(map(_call, calls))}
    return message


def _call(call: ToolCall) -> JsonObject:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _logprobs(logprobs: list[Logprob] | None) -> JsonObject | None:
    return None if logprobs is None else {"content": logprob_objects(logprobs), "refusal": None}
