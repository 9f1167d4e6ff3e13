"""Finding out what a template needs, by trying it on small conversations.

Every text in them is a word that begins with `probe`, and a trial passes if each comes through.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import product

from appliance.engine.prompt.conversation import Call, Turn
from appliance.engine.prompt.jinja import TemplateFailure
from appliance.engine.prompt.messages import Needs, arrange
from appliance.protocol.base import JsonObject

Render = Callable[[JsonObject], str]

_SYSTEM, _LATE_SYSTEM = Turn("system", "probeSystem"), Turn("system", "probeLate")
_ASKS, _ASKS_AGAIN, _ASKS_LAST = (Turn("user", f"probeUser{n}") for n in range(3))
_ANSWERS, _ANSWERS_AGAIN = (Turn("assistant", f"probeAnswer{n}") for n in range(2))
_CALL, _OTHER_CALL = (
    Call(f"call_of_some_length_{n}", f"probeCall{n}", {"key": f"probeValue{n}"}, f"probeResult{n}")
    for n in range(2)
)
_CALLS = Turn("assistant", calls=[_CALL])
_ODD_KEYS: tuple[tuple[JsonObject, str], ...] = (
    ({"type": ["string", "null"]}, "one_type_a_parameter"),
    ({"type": "integer", "enum": [1, 2], "default": 1}, "defaults_as_text"),
)


def needs_for_chat(render: Render) -> Needs:
    """Raises `TemplateFailure` for a template that is of no use for chat."""
    chat = [_ASKS, _ANSWERS, _ASKS_AGAIN]
    needs = _remedied(render, chat, [], Needs(), "content_in_parts", "reasoning_in_every_answer")
    if fault := _fault(render, chat, [], needs):
        raise TemplateFailure(fault)
    for turns, remedy in (
        ([_SYSTEM, *chat], "system_in_user_turn"),
        ([_SYSTEM, _ASKS, _ANSWERS, _LATE_SYSTEM, _ASKS_AGAIN], "one_system_turn"),
        ([_ANSWERS, _ASKS, _ASKS_AGAIN, _ANSWERS_AGAIN, _ASKS_LAST], "alternation"),
        ([_ASKS, Turn("assistant"), _ASKS_AGAIN], "text_in_every_answer"),
    ):
        needs = _remedied(render, turns, [], needs, remedy)
    return needs


def needs_for_tools(render: Render, chat: Needs, *, offered: bool) -> Needs:
    """The needs of a conversation with calls in it, with or without tools on offer."""
    tools = _tools(type="string") if offered else []
    opening = [_SYSTEM, _ASKS, _CALLS]
    for in_user, as_text, (short, named) in product(
        (False, True), (False, True), ((False, False), (False, True), (True, False))
    ):
        needs = replace(
            chat,
            system_in_user_turn=chat.system_in_user_turn or in_user,
            arguments_as_text=as_text,
            short_call_ids=short,
            names_in_call_ids=named,
        )
        if not any(
            _fault(render, turns, tools, needs)
            for turns in (opening, [*opening, _ANSWERS, _ASKS_AGAIN])
        ):
            break
    else:
        return replace(chat, general_tools=True)
    for key, remedy in _ODD_KEYS if offered else ():
        needs = _remedied(render, opening, _tools(**key), needs, remedy)
    explains = Turn("assistant", "probeAside", "A thought.", [_CALL])
    for turns, remedy in (
        ([_ASKS, Turn("assistant", calls=[_CALL, _OTHER_CALL])], "one_call_a_turn"),
        ([_ASKS, explains], "reasoning_in_text"),
        ([_ASKS, _CALLS, _ASKS_AGAIN], "answer_after_results"),
    ):
        needs = _remedied(render, turns, tools, needs, remedy)
    if _fault(render, [_ASKS, explains], tools, needs):
        # A template that wants alternation refuses the first remedy only at the next answer.
        turns = [_ASKS, explains, _ANSWERS, _ASKS_AGAIN]
        needs = _remedied(
            render, turns, tools, needs, "text_apart_from_calls", "text_after_results"
        )
    return needs


def _tools(**key: object) -> list[JsonObject]:
    properties = {"key": key | {"description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    names = ("probeTool", _CALL.name, _OTHER_CALL.name)
    functions = ({"name": name, "description": "A.", "parameters": parameters} for name in names)
    return [{"type": "function", "function": function} for function in functions]


def _remedied(
    render: Render, turns: list[Turn], tools: list[JsonObject], needs: Needs, *remedies: str
) -> Needs:
    """`needs`, with the first remedy that helps if one is called for."""
    options = [needs, *(replace(needs, **{remedy: True}) for remedy in remedies)]
    return next((each for each in options if not _fault(render, turns, tools, each)), needs)


def _fault(render: Render, turns: list[Turn], tools: list[JsonObject], needs: Needs) -> str | None:
    try:
        text = render(arrange(turns, tools, needs))
    except TemplateFailure as failure:
        return str(failure)
    # A call's name must be there once more than the tools account for.
    words = re.findall(r"probe\w+", repr(turns)) + [tool["function"]["name"] for tool in tools]
    if any(text.count(word) < words.count(word) for word in words):
        return "it leaves messages out"
    if f"functions.{_CALL.name}:" in text and _CALL.id in text:
        return "it gives a call one id, and its result another"
    return "it garbles messages" if "'type': 'text'" in text else None
