"""An LMSP request as a streamed Chat Completions or Completions request."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic_core import to_json

from appliance.dialects.fields import unsupported
from appliance.dialects.openai.outgoing.turns import (
    Turn,
    bare,
    offered_tools,
    sampling_of,
    turns_of,
)
from appliance.protocol.base import JsonObject
from appliance.protocol.items import Part, TextPart, ToolCall
from appliance.protocol.models import Model
from appliance.protocol.requests import ResponseRequest

# The settings that OpenAI lacks, each with the value at which it does nothing.
_NEUTRAL = {"top_k": 0, "min_p": 0, "typical_p": 1, "repeat_penalty": 1, "repeat_last_n": None}
# How each kind of file begins, in base 64.
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp", "Qk": "bmp"}


@dataclass(frozen=True)
class Extensions:
    """What a server takes beyond OpenAI's API."""

    sampling: Mapping[str, str] = field(default_factory=dict)
    """Its names for settings that OpenAI lacks."""
    steers_template: bool = False
    """It takes `chat_template_kwargs` and `continue_final_message`."""
    reasoning_field: str = "reasoning_content"
    strict_when_forced: bool = False
    """It holds even a forced call to its schema only if the tool is strict."""


PLAIN = Extensions()
LLAMA_SERVER = Extensions({name: name for name in _NEUTRAL}, steers_template=True)
VLLM = Extensions(
    {"top_k": "top_k", "min_p": "min_p", "repeat_penalty": "repetition_penalty"},
    steers_template=True,
    reasoning_field="reasoning",
    strict_when_forced=True,
)


def to_body(request: ResponseRequest, model: Model, extensions: Extensions) -> JsonObject:
    """All but `model`. Raises `unsupported` for what the server would pass over in silence."""
    body = _sampling(request, model, extensions) | {
        "stream": True,
        "stream_options": {"include_usage": True},
        # Null too, because Completions take its absence for 16.
        "max_tokens": request.max_output_tokens,
    }
    if request.logit_bias:
        body["logit_bias"] = request.logit_bias
    if request.format.type == "json":
        body["response_format"] = {"type": "json_object"}
    elif request.format.type == "json_schema":
        schema = {"name": "answer", "schema": request.format.json_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    # Asked for no others, llama-server reports nothing at all.
    others = None if request.logprobs is None else max(request.logprobs, 1)
    if request.raw:
        return body | {"prompt": request.input} | ({"logprobs": others} if others else {})
    if others:
        body |= {"logprobs": True, "top_logprobs": others}
    messages = [_message(turn, extensions) for turn in turns_of(request)]
    return (
        body
        | {"messages": messages}
        | _tools(request, extensions)
        | _steering(request, model, extensions)
    )


def _sampling(request: ResponseRequest, model: Model, extensions: Extensions) -> JsonObject:
    settings = sampling_of(request, model.context_length)
    for name, neutral in _NEUTRAL.items():
        value = settings.pop(name, None)
        idle_window = name == "repeat_last_n" and request.repeat_penalty in (None, 1)
        if value is not None and name in extensions.sampling:
            settings[extensions.sampling[name]] = value
        elif value not in (None, neutral) and not idle_window:
            raise unsupported(name, f"the server of {model.id} has no such setting; leave it out")
    return settings


def _tools(request: ResponseRequest, extensions: Extensions) -> JsonObject:
    if not (tools := offered_tools(request)):
        return {}
    if request.must_call and extensions.strict_when_forced:
        for tool in tools:
            tool["function"]["strict"] = True
    fields: JsonObject = {
        "tools": tools,
        "tool_choice": "required" if request.must_call else "auto",
    }
    return fields if request.may_call_several else fields | {"parallel_tool_calls": False}


def _steering(request: ResponseRequest, model: Model, extensions: Extensions) -> JsonObject:
    fields: JsonObject = {}
    if request.prefill:
        if not extensions.steers_template:
            raise unsupported("prefill", f"the server of {model.id} cannot continue a message")
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    reasoning = request.reasoning
    if reasoning is not None and extensions.steers_template:
        fields["chat_template_kwargs"] = {"enable_thinking": bool(reasoning)}
    if model.capabilities.reasoning:
        if isinstance(reasoning, str):
            fields["reasoning_effort"] = reasoning
        elif reasoning is not None and not extensions.steers_template:
            fields["reasoning_effort"] = "medium" if reasoning else "none"
    return fields


def _message(turn: Turn, extensions: Extensions) -> JsonObject:
    content = list(map(_part, turn.parts)) if turn.images else turn.text
    message: JsonObject = {"role": turn.role, "content": content}
    if turn.reasoning:
        message[extensions.reasoning_field] = "".join(turn.reasoning)
    if turn.calls:
        message["tool_calls"] = list(map(_call, turn.calls))
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    return message


def _part(part: Part) -> JsonObject:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    data = bare(part)
    kind = next((kind for start, kind in _IMAGE_TYPES.items() if data.startswith(start)), "png")
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{data}"}}


def _call(call: ToolCall) -> JsonObject:
    function = {"name": call.name, "arguments": to_json(call.shown_arguments()).decode()}
    return {"id": call.id, "type": "function", "function": function}
