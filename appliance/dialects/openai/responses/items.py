"""A Responses conversation's items, to and from LMSP's."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from appliance.dialects.fields import Fields, ImageData, Many, Refusal, TextOr
from appliance.dialects.openai.responses.tools import full_name, name_fields
from appliance.dialects.openai.shared import ContentPart, RefusalPart, TextPart, content_of
from appliance.protocol import items
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem
from appliance.protocol.responses import Response

_BOOKKEEPING = frozenset({"id", "status"})
_ITEM_ID = re.compile(r"[a-z]+_([0-9A-Z]{26})_([0-9]{1,9})")


class ImagePart(ContentPart):
    IGNORED = ContentPart.IGNORED | {"detail"}
    REFUSED = {"file_id": Refusal("the appliance keeps no files; send image_url as a data URL")}

    type: Literal["input_image"]
    image_url: ImageData

    def part(self) -> items.Part:
        return items.ImagePart(data=self.image_url)


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class Message(Fields):
    IGNORED = _BOOKKEEPING | {"phase"}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOr[Part]


class Reasoning(Fields):
    # Reasoning goes out as plain text, so an encrypted one is another service's.
    IGNORED = _BOOKKEEPING | {"encrypted_content"}

    type: Literal["reasoning"]
    content: Many[TextPart] = Field(default_factory=list)
    summary: Many[TextPart] = Field(default_factory=list)


class FunctionCall(Fields):
    IGNORED = _BOOKKEEPING | {"async", "caller"}

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str


class FunctionOutput(Fields):
    IGNORED = _BOOKKEEPING | {"caller", "name", "namespace"}

    type: Literal["function_call_output"]
    call_id: str = ""
    output: TextOr[Part]


class Reference(Fields):
    """An item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str

    def place(self) -> tuple[str, int]:
        """The response's id, and the item's index in its output."""
        if match := _ITEM_ID.fullmatch(self.id):
            return f"resp_{match[1]}", int(match[2])
        raise _no_such_item()


def _item_type(item: object) -> str:
    if not isinstance(item, dict):
        return "message"
    return str(item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"))


InputItem = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Reasoning, Tag("reasoning")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionOutput, Tag("function_call_output")]
    | Annotated[Reference, Tag("item_reference")],
    Discriminator(_item_type),
]


def to_items(given: list[InputItem], stored: Mapping[str, Response]) -> Iterator[items.Item]:
    for item in given:
        match item:
            case Message():
                yield items.Message(role=item.role, content=content_of(item.content))
            case Reasoning():
                if text := "".join(part.text for part in item.content or item.summary):
                    yield items.Reasoning(text=text)
            case FunctionCall():
                name = full_name(item.namespace, item.name)
                yield items.ToolCall(id=item.call_id, name=name, arguments=item.arguments)
            case FunctionOutput():
                yield items.ToolResult(call_id=item.call_id, content=content_of(item.output))
            case Reference():
                response_id, index = item.place()
                if index >= len(stored[response_id].output):
                    raise _no_such_item()
                yield stored[response_id].output[index]


def _no_such_item() -> Problem:
    detail = "An item_reference names no item of a stored response. Send the item itself."
    return Problem("not_found", detail, param="input")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The same on every reading of a response, and enough to find the item again."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def output_item(
    item: items.Item, response_id: str, index: int, status: str, logprobs: list[JsonObject]
) -> JsonObject:
    if isinstance(item, items.ToolCall):
        return {
            "id": item_id("fc", response_id, index),
            "type": "function_call",
            "status": "completed",
            "call_id": item.id,
            "arguments": item.arguments,
            **name_fields(item.name),
        }
    if isinstance(item, items.Reasoning):
        return {
            "id": item_id("rs", response_id, index),
            "type": "reasoning",
            "status": status,
            "summary": [],
            "content": [{"type": "reasoning_text", "text": item.text}],
        }
    text = items.text_of(item.content)
    return {
        "id": item_id("msg", response_id, index),
        "type": "message",
        "status": status,
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}],
    }
