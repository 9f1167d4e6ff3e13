"""A Responses request, and the LMSP request that it becomes."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from appliance.dialects.fields import (
    REASONING_BY_EFFORT,
    Effort,
    Fields,
    Many,
    Refusal,
    TextOr,
    converter,
    unsupported,
)
from appliance.dialects.openai.responses.items import InputItem, Reference, to_items
from appliance.dialects.openai.responses.tools import AnyChoice, AnyTool, offered
from appliance.dialects.openai.shared import (
    ACCOUNT_FIELDS,
    NO_MODERATION,
    Generation,
    PlainFormat,
    Schema,
)
from appliance.protocol.base import Bool, JsonObject
from appliance.protocol.requests import MAX_TOOLS, ResponseRequest, TopLogprobs, Truncation
from appliance.protocol.responses import Response


class SchemaFormat(Schema):
    type: Literal["json_schema"]


class TextSettings(Fields):
    IGNORED = frozenset({"verbosity"})

    format: PlainFormat | SchemaFormat = Field(default_factory=PlainFormat, discriminator="type")


class ReasoningSettings(Fields):
    # The reasoning is given in full, and the template decides which earlier turns keep theirs.
    IGNORED = frozenset({"context", "experimental", "generate_summary", "mode", "summary"})

    effort: Effort | None = None


class ResponseBody(Generation):
    # `max_tool_calls` counts only the calls of hosted tools.
    IGNORED = ACCOUNT_FIELDS | {
        "access_programs",
        "background_options",
        "image",
        "max_tool_calls",
        "storage_routing",
        "stream_options",
    }
    REFUSED = {
        "context_management": Refusal('nothing is compacted; use truncation "auto"', unless=([],)),
        "conversation": Refusal("continue a conversation with previous_response_id"),
        "moderation": NO_MODERATION,
        "prompt": Refusal("the appliance keeps no prompt templates; send instructions and input"),
    }

    input: TextOr[InputItem] = Field(default_factory=list)
    instructions: str | None = None
    tools: list[AnyTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: AnyChoice = "auto"
    parallel_tool_calls: Bool = True
    text: TextSettings = Field(default_factory=TextSettings)
    reasoning: ReasoningSettings = Field(default_factory=ReasoningSettings)
    include: Many[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: Truncation | None = None
    store: Bool = True
    background: Bool = False
    previous_response_id: str | None = None
    metadata: JsonObject = Field(default_factory=dict)

    def referenced_responses(self) -> set[str]:
        items = [] if isinstance(self.input, str) else self.input
        places = [item.place() for item in items if isinstance(item, Reference)]
        # Else a short request could stand for a prompt of any size.
        if len(set(places)) < len(places):
            raise unsupported("input", "it refers to one item twice; remove the repeat")
        return {response_id for response_id, _ in places}


class RetrieveQuery(Fields):
    IGNORED = frozenset({"include", "include_obfuscation"})

    stream: bool = False
    starting_after: int = -1


@converter
def to_request(body: ResponseBody, stored: Mapping[str, Response]) -> ResponseRequest:
    """`stored` holds the body's `referenced_responses`."""
    if body.background and not body.store:
        raise unsupported("background", "a background response is stored, so store must be true")
    tools, tool_choice = offered(body.tools, body.tool_choice)
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    return ResponseRequest(
        **body.settings(),
        input=body.input if isinstance(body.input, str) else list(to_items(body.input, stored)),
        instructions=body.instructions,
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        format=body.text.format.output_format(),
        reasoning=REASONING_BY_EFFORT[body.reasoning.effort],
        logprobs=body.top_logprobs if wants_logprobs else None,
        truncation=body.truncation,
        store=body.store,
        previous_response_id=body.previous_response_id,
        metadata=body.metadata,
    )
