"""A Chat Completions request, and the LMSP request that it becomes."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field, Tag

from appliance.dialects.fields import (
    REASONING_BY_EFFORT,
    Effort,
    Fields,
    ImageData,
    Many,
    Refusal,
    TextOr,
    converter,
)
from appliance.dialects.openai.shared import (
    ACCOUNT_FIELDS,
    NO_MODERATION,
    ByChoiceForm,
    ContentPart,
    Function,
    Generation,
    Mode,
    PlainFormat,
    RefusalPart,
    Schema,
    StreamOptions,
    TextPart,
    content_of,
    only,
)
from appliance.protocol import items
from appliance.protocol.base import Bool, Int
from appliance.protocol.requests import (
    MAX_TOOLS,
    NamedTool,
    OutputFormat,
    Positive,
    ResponseRequest,
    Tool,
    ToolChoice,
    TopLogprobs,
)

_NO_AUDIO = Refusal("the appliance answers in text only", unless=(["text"],))
_USE_TOOLS = Refusal("use tools, tool_choice and tool_calls, which replaced it", unless=([],))


class ImageUrl(Fields):
    IGNORED = frozenset({"detail"})

    url: ImageData


class ImagePart(ContentPart):
    type: Literal["image_url"]
    image_url: Annotated[
        ImageUrl, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)
    ]

    def part(self) -> items.Part:
        return items.ImagePart(data=self.image_url.url)


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class CalledFunction(Fields):
    name: str
    arguments: str = "{}"


class ToolCall(Fields):
    type: Literal["function"] = "function"
    id: str
    function: CalledFunction


class Message(Fields):
    # Chat templates have no place for a speaker's name.
    IGNORED = frozenset({"name"})
    REFUSED = {"audio": _NO_AUDIO, "function_call": _USE_TOOLS}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextOr[Part] = ""
    refusal: str = ""
    reasoning_content: str = Field(
        default="", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Fields):
    type: Literal["function"]
    function: NamedTool


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Many[NamedFunction]


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Schema

    def output_format(self) -> OutputFormat:
        return self.json_schema.output_format()


class TemplateSettings(Fields):
    """Where vLLM and llama-server take the switch for reasoning."""

    enable_thinking: Bool | None = Field(
        default=None, validation_alias=AliasChoices("enable_thinking", "thinking")
    )
    reasoning_effort: Effort | None = None

    @property
    def effort(self) -> Effort | bool | None:
        if self.enable_thinking is False:
            return False
        return self.reasoning_effort or self.enable_thinking


class ChatBody(Generation):
    IGNORED = ACCOUNT_FIELDS | {"metadata", "prediction", "verbosity"}
    REFUSED = {
        "audio": _NO_AUDIO,
        "modalities": _NO_AUDIO,
        "functions": _USE_TOOLS,
        "function_call": _USE_TOOLS,
        "moderation": NO_MODERATION,
        "web_search_options": Refusal("the appliance does not search; offer a function that does"),
    }

    messages: Many[Message] = Field(min_length=1)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Mode
        | Annotated[NamedFunction, Tag("function")]
        | Annotated[AllowedChoice, Tag("allowed_tools")],
        ByChoiceForm,
    ] = "auto"
    parallel_tool_calls: Bool = True
    response_format: PlainFormat | SchemaFormat = Field(
        default_factory=PlainFormat, discriminator="type"
    )
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateSettings = Field(default_factory=TemplateSettings)
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    n: Int = 1
    logprobs: Bool = False
    top_logprobs: TopLogprobs = 0
    store: Bool = True
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


@converter
def to_request(body: ChatBody) -> ResponseRequest:
    tools, tool_choice = _tools(body)
    effort = body.reasoning_effort or body.chat_template_kwargs.effort
    return ResponseRequest(
        **body.settings(max_output_tokens=body.max_completion_tokens or body.max_tokens),
        input=[item for message in body.messages for item in _items(message)],
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        format=body.response_format.output_format(),
        reasoning=REASONING_BY_EFFORT[effort],
        n=body.n,
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
        store=False,
        disk_cache=body.store,
    )


def _tools(body: ChatBody) -> tuple[list[Tool], ToolChoice]:
    tools: list[Tool] = [tool.function for tool in body.tools]
    match body.tool_choice:
        case NamedFunction(function=function):
            return tools, function
        case AllowedChoice(allowed_tools=allowed):
            return only(tools, {tool.function.name for tool in allowed.tools}), allowed.mode
        case mode:
            return tools, mode


def _items(message: Message) -> Iterator[items.Item]:
    content = content_of(message.content) or message.refusal
    if message.role == "tool":
        yield items.ToolResult(call_id=message.tool_call_id, content=content)
        return
    if message.reasoning_content:
        yield items.Reasoning(text=message.reasoning_content)
    if content or not message.tool_calls:
        yield items.Message(role=message.role, content=content)
    for call in message.tool_calls:
        function = call.function
        yield items.ToolCall(id=call.id, name=function.name, arguments=function.arguments)
