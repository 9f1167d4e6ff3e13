"""A request's items as turns, with all their text marked. No template is involved yet."""

import json
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, Literal

from appliance.engine.prompt.marks import image_mark, marked_form
from appliance.engine.prompt.tokenizer import Tokenizer
from appliance.protocol.base import JsonObject
from appliance.protocol.items import (
    Content,
    ImagePart,
    Message,
    Reasoning,
    TextPart,
    ToolCall,
    ToolResult,
    parts_of,
)
from appliance.protocol.requests import ResponseRequest, Tool

THINK, END_THINK = "<think>", "</think>"
_OPENING, _CLOSING = marked_form(THINK), marked_form(END_THINK)


@dataclass
class Call:
    id: str
    name: str
    arguments: JsonObject
    result: str | None = None


@dataclass
class Turn:
    role: Literal["system", "user", "assistant"]
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)

    @property
    def results(self) -> list[str]:
        return [call.result for call in self.calls if call.result is not None]

    @property
    def texts(self) -> list[str]:
        """All but the reasoning, which templates leave out of earlier turns."""
        return [self.text, *self.results, *(compact(call.arguments) for call in self.calls)]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def general_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


class Conversation:
    def __init__(self, request: ResponseRequest, tokenizer: Tokenizer, reasons: bool) -> None:
        """`reasons` says that a `<think>` at the start of an earlier answer is not part of it."""
        self._tokenizer = tokenizer
        self._reasons = reasons
        self._unanswered: dict[str, deque[Call]] = {}
        self._answer: Turn | None = None
        self.turns: list[Turn] = []
        self.images: list[ImagePart] = []
        """Each is in the text as the mark of its index."""
        self.answered_images = 0
        """How many of them come before the model's latest turn."""
        offered = [] if request.tool_choice == "none" else request.tools
        self.tools = [self._tool(tool) for tool in offered]

        if preamble := paragraphs(request.instructions or "", _schema_note(request)):
            self.turns.append(Turn("system", tokenizer.mark(preamble)))
        items = request.items
        for item in items[:-1] if request.prefill else items:
            self._add(item)
        self.prefill: Turn | None = None
        """The answer so far, which is not among the turns."""
        if request.prefill and isinstance(last := items[-1], Message):
            thought = self._answer and not self._answer.text and not self._answer.calls
            self.prefill = self.turns.pop() if thought else Turn("assistant")
            self.prefill.text = self._text(last.content)

    def _add(self, item: Message | Reasoning | ToolCall | ToolResult) -> None:
        mark = self._tokenizer.mark
        match item:
            case Reasoning():
                turn = self._assistant(after_text=False)
                turn.reasoning = paragraphs(turn.reasoning, mark(item.text))
            case Message(role="assistant"):
                self._add_answer(self._text(item.content))
            case Message():
                role: Literal["user", "system"] = "user" if item.role == "user" else "system"
                self._say(Turn(role, self._text(item.content)))
            case ToolCall():
                arguments = self._tokenizer.mark_json(item.shown_arguments())
                call = Call(mark(item.id), mark(item.name), arguments)
                self._assistant(after_text=True).calls.append(call)
                self._unanswered[item.id].append(call)
            case ToolResult() if self._unanswered.get(item.call_id):
                self._unanswered[item.call_id].popleft().result = self._text(item.content)
                self._answer = None
            case ToolResult():  # Templates refuse or drop a result whose call they cannot find.
                self._say(Turn("user", general_result(self._text(item.content))))

    def _add_answer(self, text: str) -> None:
        turn = self._assistant(after_text=False)
        opening = self._reasons and _OPENING.match(text, len(text) - len(text.lstrip()))
        if opening and (closing := _CLOSING.search(text)):
            thought = text[opening.end() : closing.start()].strip()
            turn.reasoning = paragraphs(turn.reasoning, thought)
            text = text[closing.end() :].lstrip()
        turn.text = text

    def _say(self, turn: Turn) -> None:
        self._answer = None
        self.turns.append(turn)

    def _assistant(self, *, after_text: bool) -> Turn:
        """The turn that the model's next item belongs to."""
        if self._answer is None or (self._answer.text and not after_text):
            if self._answer is None:
                self._unanswered = defaultdict(deque)
            self._answer = Turn("assistant")
            self.turns.append(self._answer)
            self.answered_images = len(self.images)
        return self._answer

    def _text(self, content: Content) -> str:
        pieces = []
        for part in parts_of(content):
            if isinstance(part, TextPart):
                pieces.append(self._tokenizer.mark(part.text))
            else:
                pieces.append(image_mark(len(self.images)))
                self.images.append(part)
        return "".join(pieces)

    def _tool(self, tool: Tool) -> JsonObject:
        parameters = self._tokenizer.mark_json(tool.parameters)
        # Templates take these two for granted, even for a tool with no parameters.
        parameters.setdefault("type", "object")
        parameters.setdefault("properties", {})
        function = {
            "name": self._tokenizer.mark(tool.name),
            "description": self._tokenizer.mark(tool.description),
            "parameters": parameters,
        }
        return {"type": "function", "function": function}


def _schema_note(request: ResponseRequest) -> str:
    """The grammar conveys all of a schema but its descriptions, so only they are worth telling."""
    schema = json.dumps(request.format.json_schema, ensure_ascii=False, separators=(",", ":"))
    return f"Answer in JSON of this schema: {schema}" if '"description":"' in schema else ""
