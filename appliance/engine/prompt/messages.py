"""Turns as the `messages` that one template accepts."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, groupby, takewhile
from typing import Any

from appliance.engine.prompt.conversation import Call, Turn, compact, general_result, paragraphs
from appliance.protocol.base import JsonObject

_GENERAL_TOOLS = """You can call these tools:
<tools>
{tools}
</tools>
To call one, write
<tool_call>
{{"name": NAME, "arguments": OBJECT}}
</tool_call>
Its result comes back in <tool_response> tags."""
# Stands where a template wants an answer and the conversation has none.
_NO_ANSWER = "…"


@dataclass(frozen=True)
class Needs:
    """What a template needs done for it, or it would refuse a conversation or drop part of it."""

    content_in_parts: bool = False
    reasoning_in_every_answer: bool = False
    text_in_every_answer: bool = False
    system_in_user_turn: bool = False
    one_system_turn: bool = False
    alternation: bool = False
    general_tools: bool = False
    """Tools, calls and results written as text, in the Hermes format."""
    one_type_a_parameter: bool = False
    """`"type": "string"` in place of `["string", "null"]`."""
    defaults_as_text: bool = False
    """`"default": "1"` in place of `1`, beside `enum` or `oneOf`."""
    arguments_as_text: bool = False
    short_call_ids: bool = False
    """Nine letters and digits, as Mistral has them."""
    names_in_call_ids: bool = False
    """`functions.NAME:INDEX`, as Kimi has them."""
    one_call_a_turn: bool = False
    reasoning_in_text: bool = False
    """Beside calls, a turn has text or reasoning but not both."""
    text_apart_from_calls: bool = False
    text_after_results: bool = False
    """There is no place for text beside calls or before them."""
    answer_after_results: bool = False


def arrange(turns: list[Turn], tools: list[JsonObject], needs: Needs) -> JsonObject:
    """A template's `messages`, and its `tools` if it gets any."""
    if needs.general_tools:
        turns, tools = _in_general_format(turns, tools), []
    if needs.one_type_a_parameter:
        tools = _with_each_object(tools, _single_type)
    if needs.defaults_as_text:
        tools = _with_each_object(tools, _default_as_text)
    turns = _with_system_merged(turns, needs)
    if needs.text_after_results:
        turns = list(_with_text_postponed(turns))
    turns = [part for turn in turns for part in _with_calls_split(turn, needs)]
    numbers = count()
    messages: list[JsonObject] = []
    for turn in _with_roles_in_order(turns, needs):
        if needs.answer_after_results and turn.role == "user" and _awaits_answer(messages):
            messages.append({"role": "assistant", "content": _NO_ANSWER})
        messages += _messages(turn, numbers, needs)
    if needs.content_in_parts:
        for message in messages:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _with_each_object(value: Any, change: Callable[[JsonObject], JsonObject]) -> Any:
    if isinstance(value, list):
        return [_with_each_object(inner, change) for inner in value]
    if not isinstance(value, dict):
        return value
    return {key: _with_each_object(inner, change) for key, inner in change(value).items()}


def _single_type(schema: JsonObject) -> JsonObject:
    if not isinstance(types := schema.get("type"), list):
        return schema
    return schema | {"type": next((each for each in types if each != "null"), "string")}


def _default_as_text(schema: JsonObject) -> JsonObject:
    has_choices = any(isinstance(schema.get(keyword), list) for keyword in ("enum", "oneOf"))
    if not has_choices or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": compact(schema["default"])}


def _awaits_answer(messages: list[JsonObject]) -> bool:
    """After a result, or a call that the user did not let run."""
    return bool(messages) and (messages[-1]["role"] == "tool" or "tool_calls" in messages[-1])


def _in_general_format(turns: list[Turn], tools: list[JsonObject]) -> list[Turn]:
    written = []
    for turn in turns:
        calls = [compact({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
        tagged = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        written.append(Turn(turn.role, paragraphs(turn.text, tagged), turn.reasoning))
        if turn.results:
            written.append(Turn("user", "\n".join(map(general_result, turn.results))))
    if tools:
        listed = "\n".join(compact(tool["function"]) for tool in tools)
        written.insert(_opening(turns), Turn("system", _GENERAL_TOOLS.format(tools=listed)))
    return written


def _opening(turns: list[Turn]) -> int:
    """How many system turns the conversation opens with."""
    return len(list(takewhile(lambda turn: turn.role == "system", turns)))


def _with_system_merged(turns: list[Turn], needs: Needs) -> list[Turn]:
    merged = len(turns) if needs.one_system_turn or needs.system_in_user_turn else _opening(turns)
    system = paragraphs(*(turn.text for turn in turns[:merged] if turn.role == "system"))
    rest = [turn for turn in turns[:merged] if turn.role != "system"] + turns[merged:]
    if not any(turn.role == "system" for turn in turns[:merged]):
        return rest
    if not needs.system_in_user_turn:
        return [Turn("system", system), *rest]
    if rest and rest[0].role == "user":
        return [Turn("user", paragraphs(system, rest[0].text)), *rest[1:]]
    return [Turn("user", system), *rest]


def _with_text_postponed(turns: list[Turn]) -> Iterator[Turn]:
    """What the model said beside its calls opens its next answer. Until then it is left out."""
    said: list[str] = []
    for turn in turns:
        if turn.calls:
            said.append(turn.text)
            yield replace(turn, text="")
            continue
        if turn.role == "assistant":
            yield replace(turn, text=paragraphs(*said, turn.text))
        else:
            yield from [Turn("assistant", paragraphs(*said)), turn] if any(said) else [turn]
        said = []


def _with_calls_split(turn: Turn, needs: Needs) -> Iterator[Turn]:
    if turn.calls and turn.text and needs.reasoning_in_text:
        turn = replace(turn, text=paragraphs(turn.reasoning, turn.text), reasoning="")
    if turn.calls and turn.text and needs.text_apart_from_calls:
        yield replace(turn, calls=[])
        turn = Turn("assistant", calls=turn.calls)
    if needs.one_call_a_turn:
        yield replace(turn, calls=turn.calls[:1])
        yield from (Turn("assistant", calls=[call]) for call in turn.calls[1:])
    else:
        yield turn


def _with_roles_in_order(turns: list[Turn], needs: Needs) -> list[Turn]:
    first = _opening(turns)
    roles = [turn.role for turn in turns[first:]]
    if "user" not in roles or (needs.alternation and roles[0] != "user"):
        turns = [*turns[:first], Turn("user"), *turns[first:]]
    if not needs.alternation:
        return turns
    merged = []
    for (role, calls), group in groupby(turns, lambda turn: (turn.role, bool(turn.calls))):
        run = list(group)
        text = paragraphs(*(turn.text for turn in run))
        merged += run if calls else [Turn(role, text, paragraphs(*(t.reasoning for t in run)))]
    return merged


def _messages(turn: Turn, numbers: Iterator[int], needs: Needs) -> Iterator[JsonObject]:
    message: JsonObject = {"role": turn.role, "content": turn.text}
    if needs.text_in_every_answer and turn.role == "assistant" and not (turn.text or turn.calls):
        message["content"] = _NO_ANSWER
    if turn.reasoning or (needs.reasoning_in_every_answer and turn.role == "assistant"):
        # Families differ in its name.
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    calls = [(_call_id(call, next(numbers), needs), call) for call in turn.calls]
    if calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": _function(call, needs)}
            for call_id, call in calls
        ]
    yield message
    for call_id, call in calls:
        if call.result is not None:
            yield {
                "role": "tool",
                "tool_call_id": call_id,
                "name": call.name,
                "content": call.result,
            }


def _function(call: Call, needs: Needs) -> JsonObject:
    arguments = compact(call.arguments) if needs.arguments_as_text else call.arguments
    return {"name": call.name, "arguments": arguments}


def _call_id(call: Call, number: int, needs: Needs) -> str:
    if needs.names_in_call_ids:
        return f"functions.{call.name}:{number}"
    if needs.short_call_ids:
        return hashlib.sha256(f"{number}:{call.id}".encode()).hexdigest()[:9]
    return call.id
