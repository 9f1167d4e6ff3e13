"""A forced tool call from a runtime that can hold an answer to a schema, but cannot force a call.

The tools are told in the instructions, and the call is asked for as the answer. They are not sent
as tools: Ollama lets a model that reasons write its own form of call, outside the schema.
"""

from typing import Any

from pydantic_core import to_json

from appliance.backends.contract import Batch
from appliance.backends.upstream.answer import Answer
from appliance.dialects.openai.outgoing.pieces import CallPiece, Piece
from appliance.protocol.base import JsonObject
from appliance.protocol.json_text import json_object
from appliance.protocol.requests import OutputFormat, ResponseRequest

_INSTRUCTIONS = """Answer with a call of one of these tools:
{tools}
Write the call as {{"name": NAME, "arguments": OBJECT}}, and nothing else."""


def asking_for_call(request: ResponseRequest) -> ResponseRequest:
    tools = request.callable_tools
    listed = "\n".join(tool.model_dump_json(exclude={"strict"}) for tool in tools)
    calls, definitions = [], {}
    for number, tool in enumerate(tools):
        place = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _arguments(_moved(tool.parameters, place))
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": place}}
        calls.append({"type": "object", "properties": properties, "required": list(properties)})
    told = filter(None, (request.instructions, _INSTRUCTIONS.format(tools=listed)))
    changes = {
        "instructions": "\n\n".join(told),
        "format": OutputFormat(type="json_schema", schema={"anyOf": calls, "$defs": definitions}),
        "tools": [],
        "tool_choice": "auto",
        # Neither applies to a call.
        "stop": [],
        "logprobs": None,
    }
    return request.model_copy(update=changes)


class WrittenCall(Answer):
    """The answer to `asking_for_call`. Its text is never passed on."""

    def __init__(self, request: ResponseRequest) -> None:
        super().__init__(request)
        self._names = [tool.name for tool in request.callable_tools]
        self._written: list[str] = []

    def add(self, piece: Piece) -> None:
        self._written.append(piece.text)
        super().add(
            Piece(reasoning=piece.reasoning, stop_reason=piece.stop_reason, usage=piece.usage)
        )

    def finish(self) -> Batch:
        call = json_object("".join(self._written)) or {}
        if call.get("name") in self._names:
            arguments = to_json(call.get("arguments")).decode()
            super().add(Piece(calls=[CallPiece(None, "", call["name"], arguments)]))
        return super().finish()


def _arguments(schema: JsonObject) -> JsonObject:
    """An object, and an empty one if the tool takes nothing."""
    takes_nothing = schema.get("properties") == {} and "additionalProperties" not in schema
    return schema | {"type": "object"} | ({"additionalProperties": False} if takes_nothing else {})


def _moved(schema: Any, place: str) -> Any:
    """The schema, with its references right for its new place inside another."""
    if isinstance(schema, list):
        return [_moved(inner, place) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(inner, place) for key, inner in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = place + reference[1:]
    return moved
