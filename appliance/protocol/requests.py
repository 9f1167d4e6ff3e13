"""The one request type that every interface converts to, and its twin for embeddings."""

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from appliance.protocol.base import Bool, Float, Input, JsonObject, WholeFloats
from appliance.protocol.items import ImagePart, Item, Message, ToolResult

# These stand well above what real clients send. They bound the work done before a refusal, as
# does `fail_fast`: without it, every bad member of a collection is described.
MAX_ITEMS = 20_000
MAX_TOOLS = 512
MAX_STOP_STRINGS = 64
MAX_CHOICES = 16
MAX_EMBEDDING_INPUTS = 2048

Count = Annotated[int, Field(strict=True, ge=0, le=2**31 - 1), WholeFloats]
Positive = Annotated[int, Field(strict=True, ge=1, le=2**31 - 1), WholeFloats]
Fraction = Annotated[Float, Field(ge=0, le=1)]
Penalty = Annotated[Float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=1024)]
KeepAlive = Annotated[Float, Field(ge=-1e9, le=1e9)]
TopLogprobs = Annotated[int, Field(strict=True, ge=0, le=20), WholeFloats]
Truncation = Literal["disabled", "auto"]


class Tool(Input):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: JsonObject = Field(default_factory=lambda: {"type": "object", "properties": {}})
    """The JSON Schema of the arguments."""
    strict: Bool = False
    """Hold the arguments to `parameters` even when the call is not forced."""


class NamedTool(Input):
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class OutputFormat(Input):
    type: Literal["text", "json", "json_schema"] = "text"
    json_schema: JsonObject | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _schema_matches_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('"schema" goes with the type "json_schema", and only with it')
        return self


class Sampling(Input):
    """An absent setting takes the owner's default for the model, then the backend's."""

    temperature: Annotated[Float, Field(ge=0, le=100)] | None = None
    top_p: Fraction | None = None
    top_k: Count | None = None
    """0 keeps every token."""
    min_p: Fraction | None = None
    typical_p: Fraction | None = None
    repeat_penalty: Annotated[Float, Field(gt=0, le=100)] | None = None
    repeat_last_n: Count | None = None
    """How many of the latest tokens `repeat_penalty` looks at."""
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    max_output_tokens: Positive | None = None


class ResponseRequest(Sampling):
    model: str = Field(max_length=512)
    input: Annotated[
        Annotated[str, Tag("text")]
        | Annotated[list[Item], Field(max_length=MAX_ITEMS, fail_fast=True), Tag("items")],
        Discriminator(lambda value: "items" if isinstance(value, list) else "text"),
    ]
    instructions: str | None = None
    """A system message for this response alone; a later turn does not inherit it."""
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: Bool = True
    format: OutputFormat = Field(default_factory=OutputFormat)
    reasoning: Bool | Literal["low", "medium", "high"] | None = None
    """On, off or an effort. Absent, the model does as its template has it."""
    seed: Annotated[int, Field(strict=True, ge=-(2**63), lt=2**64), WholeFloats] | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[Float, Field(ge=-100, le=100)]
    ] = Field(default={}, fail_fast=True)
    """By token id. -100 bans a token."""
    logprobs: TopLogprobs | None = None
    """Report each answer token's log-probability, with this many of the likeliest others."""
    n: Annotated[int, Field(strict=True, ge=1, le=MAX_CHOICES), WholeFloats] = 1
    """How many choices to generate."""
    raw: Bool = False
    """`input` is the whole prompt: no template, and the model's markers in it count as markers."""
    suffix: str | None = None
    """Fill in the middle between `input` and this."""
    prefill: Bool = False
    """Continue the last item, an assistant message, instead of starting a new turn."""
    truncation: Truncation | None = None
    """`auto` drops the oldest turns of a conversation that does not fit."""
    keep_alive: KeepAlive | None = None
    """Seconds that the model stays loaded afterwards; negative, until its room is needed."""
    stream: Bool = False
    store: Bool = True
    disk_cache: Bool | None = None
    """Whether the conversation may reach the encrypted cache on disk. Defaults to `store`."""
    previous_response_id: str | None = Field(default=None, max_length=128)
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = (
        Field(default={}, max_length=16, fail_fast=True)
    )

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        names = [tool.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("tools: two tools have the same name")
        if self.tool_choice == "required" and not names:
            raise ValueError('tool_choice: "required" needs at least one tool')
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.name not in names:
            raise ValueError("tool_choice: it names a tool that is not in tools")
        if self.is_completion and (
            not isinstance(self.input, str)
            or self.instructions
            or names
            or self.previous_response_id
        ):
            raise ValueError(
                "raw and suffix take a string as input, and no instructions, tools or earlier turns"
            )
        last = self.items[-1] if self.items else None
        if self.prefill and not (isinstance(last, Message) and last.role == "assistant"):
            raise ValueError("prefill: the last item must be an assistant message")
        return self

    @property
    def is_completion(self) -> bool:
        """Whether the prompt bypasses the chat template."""
        return self.raw or self.suffix is not None

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Message(role="user", content=self.input)]
        return self.input

    @property
    def images(self) -> list[ImagePart]:
        return [
            part
            for item in self.items
            if isinstance(item, Message | ToolResult) and isinstance(item.content, list)
            for part in item.content
            if isinstance(part, ImagePart)
        ]

    @property
    def callable_tools(self) -> list[Tool]:
        """Those that `tool_choice` leaves."""
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in self.tools if tool.name == self.tool_choice.name]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)

    @property
    def stop_strings(self) -> list[str]:
        return [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]


class EmbeddingRequest(Input):
    model: str = Field(max_length=512)
    input: list[str] = Field(min_length=1, max_length=MAX_EMBEDDING_INPUTS)
    dimensions: Positive | None = None
    """Keep this many leading components, and scale to unit length again."""
    truncate: Bool = False
    """Cut a text that does not fit, instead of refusing it."""
    keep_alive: KeepAlive | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value
