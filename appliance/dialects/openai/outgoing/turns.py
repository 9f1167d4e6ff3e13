"""A request's items as the messages of a chat API, and its tools."""

from dataclasses import dataclass, field

from appliance.protocol.base import JsonObject
from appliance.protocol.items import (
    ImagePart,
    Item,
    Message,
    Part,
    Reasoning,
    TextPart,
    ToolCall,
    ToolResult,
    parts_of,
)
from appliance.protocol.requests import ResponseRequest


@dataclass
class Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""
    """The call that a `tool` turn answers."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, TextPart))

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


def turns_of(request: ResponseRequest) -> list[Turn]:
    """All system text comes first and as one turn, since many templates take it nowhere else."""
    system: list[Part] = [TextPart(text=request.instructions)] if request.instructions else []
    turns: list[Turn] = []
    for item in request.items:
        if isinstance(item, ToolResult):
            turns.append(Turn("tool", parts_of(item.content), call_id=item.call_id))
        elif isinstance(item, Message) and item.role == "user":
            turns.append(Turn("user", parts_of(item.content)))
        elif isinstance(item, Message) and item.role != "assistant":
            system += [TextPart(text="\n\n")] if system else []
            system += parts_of(item.content)
        else:
            if not (turns and _continues(turns[-1], item)):
                turns.append(Turn("assistant"))
            _add(turns[-1], item)
    return [Turn("system", system), *turns] if system else turns


def _continues(turn: Turn, item: Item) -> bool:
    """One answer is reasoning, a message and calls. A second message begins another."""
    return turn.role == "assistant" and bool(
        turn.calls or not turn.parts or not isinstance(item, Message)
    )


def _add(turn: Turn, item: Message | Reasoning | ToolCall) -> None:
    if isinstance(item, Reasoning):
        turn.reasoning.append(item.text)
    elif isinstance(item, ToolCall):
        turn.calls.append(item)
    else:
        turn.parts += parts_of(item.content)


def bare(image: ImagePart) -> str:
    """llama-server takes a line break for the end of the data."""
    return "".join(image.data.split())


def offered_tools(request: ResponseRequest) -> list[JsonObject]:
    """Only those that `tool_choice` leaves, since not every server reads that field in full."""
    return [
        {
            "type": "function",
            "function": tool.model_dump(exclude=None if tool.strict else {"strict"}),
        }
        for tool in request.callable_tools
    ]


def sampling_of(request: ResponseRequest, context_length: int | None) -> JsonObject:
    """The settings that are given, under LMSP's names and in ranges that every server takes."""
    names = {"temperature", "top_p", "top_k", "min_p", "typical_p", "repeat_penalty"}
    names |= {"presence_penalty", "frequency_penalty"}
    settings = {name: value for name in names if (value := getattr(request, name)) is not None}
    if request.repeat_last_n is not None:
        # llama.cpp sets aside memory for the whole window, however long.
        settings["repeat_last_n"] = min(request.repeat_last_n, context_length or 2**17)
    if request.seed is not None:
        # Servers keep 32 bits of a seed, and take all ones for "any".
        settings["seed"] = request.seed % 2**31
    if request.stop_strings:
        settings["stop"] = request.stop_strings
    return settings
