"""Request fields that several of OpenAI's endpoints have alike."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from appliance.dialects.fields import Fields, Refusal, TextOr, unsupported
from appliance.protocol import items
from appliance.protocol.base import Bool, Int, JsonObject
from appliance.protocol.requests import OutputFormat, Sampling, Tool

# They steer billing, abuse tracking and caching at OpenAI.
ACCOUNT_FIELDS = frozenset(
    {
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    }
)
NO_MODERATION = Refusal("the appliance has no moderation model; leave it out")


class Generation(Fields, Sampling):
    """Settings that pass to LMSP under their own names, which is where their ranges are checked.

    Those that OpenAI lacks, such as `top_k`, are named as other local servers name them.
    """

    model: str
    stream: Bool = False
    seed: Int | None = None
    stop: TextOr[str] = Field(default_factory=list)
    logit_bias: JsonObject = Field(default_factory=dict)

    def settings(self, **instead: object) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in Generation.model_fields}
        return values | {name: value for name, value in instead.items() if value is not None}


class StreamOptions(Fields):
    IGNORED = frozenset({"include_obfuscation"})

    include_usage: Bool = False


class ContentPart(Fields):
    IGNORED = frozenset({"prompt_cache_breakpoint"})

    @abstractmethod
    def part(self) -> items.Part: ...


class TextPart(ContentPart):
    IGNORED = ContentPart.IGNORED | {"annotations", "logprobs"}

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> items.Part:
        return items.TextPart(text=self.text)


class RefusalPart(ContentPart):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> items.Part:
        return items.TextPart(text=self.refusal)


def content_of(content: str | Sequence[ContentPart]) -> items.Content:
    return content if isinstance(content, str) else [given.part() for given in content]


class Function(Fields, Tool):
    pass


class Schema(Fields):
    # The schema is always enforced.
    IGNORED = frozenset({"name", "strict"})

    json_schema: JsonObject = Field(default_factory=dict, alias="schema")
    description: str = ""

    def output_format(self) -> OutputFormat:
        described = {"description": self.description} if self.description else {}
        return OutputFormat(type="json_schema", schema=described | self.json_schema)


class PlainFormat(Fields):
    type: Literal["text", "json_object"] = "text"

    def output_format(self) -> OutputFormat:
        return OutputFormat(type="text" if self.type == "text" else "json")


def _choice_form(choice: object) -> object:
    return str(choice.get("type")) if isinstance(choice, dict) else "mode"


ByChoiceForm = Discriminator(
    _choice_form,
    custom_error_type="tool_choice",
    custom_error_message="only auto, none, required, a function or allowed_tools is supported",
)
Mode = Annotated[Literal["auto", "none", "required"], Tag("mode")]


def only(tools: list[Tool], allowed: set[str]) -> list[Tool]:
    """The tools that an `allowed_tools` choice leaves."""
    if not allowed <= {tool.name for tool in tools}:
        raise unsupported("tool_choice", "it allows a function that is not in tools")
    return [tool for tool in tools if tool.name in allowed]


def texts_only(field: str, value: object, advice: str) -> object:
    """OpenAI takes token ids in place of text, but the ids are those of its own vocabulary."""
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise unsupported(
            field, f"it holds token ids, which would be other words to this model. {advice}"
        )
    return [value] if isinstance(value, str) else value
