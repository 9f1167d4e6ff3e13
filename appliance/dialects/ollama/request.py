"""Ollama's chat and generate requests, and the LMSP requests that they become."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from appliance.dialects.fields import (
    REASONING_BY_EFFORT,
    Effort,
    Fields,
    ImageData,
    Many,
    Refusal,
    TextOr,
    converter,
    unsupported,
)
from appliance.dialects.ollama.options import Options, RunBody
from appliance.protocol import items
from appliance.protocol.base import Bool, JsonObject
from appliance.protocol.requests import MAX_TOOLS, OutputFormat, ResponseRequest, Tool, TopLogprobs

_NO_DEBUG = Refusal("the rendered prompt is not shown; leave it out", unless=(False,))
_NO_PICTURES = Refusal("the appliance answers in text only", unless=(0,))


class CalledFunction(Fields):
    IGNORED = frozenset({"index"})

    name: str
    arguments: JsonObject | str = Field(default_factory=dict)


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: TextOr[items.TextPart] = ""
    thinking: str = ""
    images: Many[ImageData] = Field(default_factory=list)
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_name: str = ""
    tool_call_id: str = ""


class Function(Fields):
    name: str
    description: str = ""
    parameters: JsonObject = Field(default_factory=dict)


class FunctionTool(Fields):
    IGNORED = frozenset({"items", "type"})

    function: Function


class GenerationBody(RunBody):
    # A full context ends the answer with the reason `length`, whatever `shift` says.
    IGNORED = frozenset({"runner", "shift"})
    REFUSED = {"_debug_render_only": _NO_DEBUG}

    stream: Bool = True
    options: Options = Field(default_factory=Options)
    format: Literal["", "json"] | JsonObject = ""
    think: Bool | Effort | None = None
    truncate: Bool | None = None
    logprobs: Bool = False
    top_logprobs: TopLogprobs = 0
    store: Bool = True


class ChatBody(GenerationBody):
    messages: Many[Message] = Field(default_factory=list)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)


class GenerateBody(GenerationBody):
    REFUSED = {
        **GenerationBody.REFUSED,
        "context": Refusal("send the conversation to /api/chat", unless=([],)),
        "template": Refusal("apply it yourself, and send the prompt with raw", unless=("",)),
        "width": _NO_PICTURES,
        "height": _NO_PICTURES,
        "steps": _NO_PICTURES,
    }

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: Bool = False
    images: Many[ImageData] = Field(default_factory=list)


def only_loads(body: ChatBody | GenerateBody) -> bool:
    """A request with nothing to answer loads its model, or with `keep_alive` 0 unloads it."""
    if isinstance(body, ChatBody):
        return not body.messages
    return not (body.prompt or body.suffix or body.images)


@converter
def to_request(body: ChatBody | GenerateBody) -> ResponseRequest:
    return ResponseRequest(
        **body.options.settings(),
        **(_conversation(body) if isinstance(body, ChatBody) else _prompt(body)),
        model=body.model,
        format=_format(body.format),
        reasoning=REASONING_BY_EFFORT[body.think],
        logprobs=body.top_logprobs if body.logprobs else None,
        truncation=None if body.truncate is None else "auto" if body.truncate else "disabled",
        keep_alive=body.keep_alive,
        stream=body.stream,
        store=False,
        disk_cache=body.store,
    )


def _format(given: str | JsonObject) -> OutputFormat:
    if isinstance(given, dict):
        return OutputFormat(type="json_schema", schema=given)
    return OutputFormat(type="json" if given else "text")


def _prompt(body: GenerateBody) -> dict[str, Any]:
    if not (body.raw or body.suffix):
        message = items.Message(role="user", content=_content(body.prompt, body.images))
        return {"input": [message], "instructions": body.system or None}
    for field in ("system", "images"):
        if getattr(body, field):
            raise unsupported(field, "raw and suffix bypass the template that would place it")
    return {"input": body.prompt, "raw": body.raw, "suffix": body.suffix or None}


def _conversation(body: ChatBody) -> dict[str, Any]:
    last = body.messages[-1]
    return {
        "input": list(_history(body.messages)),
        "tools": [_tool(tool.function) for tool in body.tools],
        "prefill": last.role == "assistant" and bool(last.content) and not last.tool_calls,
    }


def _tool(function: Function) -> Tool:
    # Clients written in Go send the empty keywords of their struct, which no schema allows.
    keywords = {key: value for key, value in function.parameters.items() if value not in (None, "")}
    parameters = {"type": "object", "properties": {}} | keywords
    return Tool(name=function.name, description=function.description, parameters=parameters)


def _history(messages: list[Message]) -> Iterator[items.Item]:
    unanswered: list[items.ToolCall] = []
    for position, message in enumerate(messages):
        content = _content(message.content, message.images)
        if message.role == "tool":
            yield items.ToolResult(call_id=_claim(unanswered, message), content=content)
            continue
        if message.thinking:
            yield items.Reasoning(text=message.thinking)
        if content or not message.tool_calls:
            yield items.Message(role=message.role, content=content)
        if message.tool_calls:
            # An id by position is the same on every turn, so the cached prompt stays valid.
            unanswered = [
                _call(call, f"call_{position}_{index}")
                for index, call in enumerate(message.tool_calls)
            ]
            yield from unanswered


def _call(call: ToolCall, fallback_id: str) -> items.ToolCall:
    arguments = call.function.arguments
    return items.ToolCall(
        id=call.id or fallback_id,
        name=call.function.name,
        arguments=arguments if isinstance(arguments, str) else to_json(arguments).decode(),
    )


def _claim(unanswered: list[items.ToolCall], result: Message) -> str:
    """Take the call that a result answers: by its id, else by its name, else the oldest."""
    candidates = (
        [call for call in unanswered if call.id == result.tool_call_id]
        or [call for call in unanswered if call.name == result.tool_name]
        or unanswered
    )
    if not candidates:
        return result.tool_call_id or result.tool_name
    call = candidates[0]
    unanswered[:] = [other for other in unanswered if other is not call]
    return call.id


def _content(content: str | list[items.TextPart], images: list[str]) -> items.Content:
    text = content if isinstance(content, str) else "".join(part.text for part in content)
    if not images:
        return text
    return [*(items.ImagePart(data=image) for image in images), items.TextPart(text=text)]
