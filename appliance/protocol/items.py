"""What a conversation is made of."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from appliance.protocol.base import Input, JsonObject
from appliance.protocol.json_text import json_object


class TextPart(Input):
    type: Literal["text"] = "text"
    text: str


class ImagePart(Input):
    type: Literal["image"] = "image"
    data: str
    """The image file in base 64, bare or as a `data:` URL."""

    @field_validator("data")
    @classmethod
    def _bare_base64(cls, data: str) -> str:
        if data[:5].lower() == "data:":
            return data.partition(",")[2]
        if ":" in data[:16]:
            raise ValueError("the appliance fetches no URL; send the image as a base-64 data URL")
        return data


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Content = Annotated[
    Annotated[str, Tag("text")] | Annotated[list[Part], Field(fail_fast=True), Tag("parts")],
    Discriminator(lambda value: "parts" if isinstance(value, list) else "text"),
]


def parts_of(content: Content) -> list[Part]:
    return [TextPart(text=content)] if isinstance(content, str) else content


def text_of(content: Content) -> str:
    return "".join(part.text for part in parts_of(content) if isinstance(part, TextPart))


class Message(Input):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(Input):
    type: Literal["reasoning"] = "reasoning"
    text: str


class ToolCall(Input):
    type: Literal["tool_call"] = "tool_call"
    id: str
    name: str
    arguments: str
    """A JSON object as text. In a request's history it may be any text."""

    def shown_arguments(self) -> JsonObject:
        """Templates want an object. Other text is shown as it is, so the model can recover."""
        arguments = json_object(self.arguments.strip() or "{}")
        return {"invalid_arguments": self.arguments} if arguments is None else arguments


class ToolResult(Input):
    type: Literal["tool_result"] = "tool_result"
    call_id: str
    content: Content


def _item_type(item: object) -> object:
    """An item with no type is a message."""
    kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", "")
    return "message" if kind is None else str(kind)


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Reasoning, Tag("reasoning")]
    | Annotated[ToolCall, Tag("tool_call")]
    | Annotated[ToolResult, Tag("tool_result")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="an item's type is message, reasoning, tool_call or tool_result",
    ),
]
