import pytest

from appliance.dialects.openai import completions
from appliance.dialects.openai.chat import request as chat_request
from appliance.dialects.openai.responses import request as responses_request
from appliance.protocol.base import validate
from appliance.protocol.errors import Problem
from appliance.protocol.items import ImagePart, Message, Reasoning, TextPart, ToolCall, ToolResult
from appliance.protocol.requests import NamedTool

HELLO = [{"role": "user", "content": "Hello"}]
PICTURE = "data:image/png;base64,AAAA"


def chat(messages=HELLO, **fields):
    body = validate(chat_request.ChatBody, {"model": "m", "messages": messages, **fields})
    return chat_request.to_request(body)


def respond(**fields):
    body = validate(responses_request.ResponseBody, {"model": "m", "input": "Hello", **fields})
    return responses_request.to_request(body, {})


def complete(**fields):
    body = validate(completions.CompletionBody, {"model": "m", "prompt": "a", **fields})
    return completions.to_request(body)


def function(name):
    return {"type": "function", "function": {"name": name}}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_loose_json_is_accepted():
    request = chat(max_tokens=8192.0, temperature=None, stop="END", tools=None, unheard_of=[1])
    assert (request.max_output_tokens, request.stop_strings) == (8192, ["END"])


@pytest.mark.parametrize("convert", [chat, complete, respond])
def test_every_sampling_setting_reaches_the_core(convert):
    settings = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "seed": 0,
        "stop": ["a", "b"],
        "logit_bias": {"42": -100},
        "max_output_tokens": 9,
    }
    assert convert(**settings).model_dump(include=set(settings)) == settings


def test_the_newer_limit_outranks_the_older():
    assert chat(max_tokens=5, max_completion_tokens=9).max_output_tokens == 9


def test_a_chat_history_keeps_reasoning_calls_and_results():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{not json"}}
    history = [
        *user(
            {"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": PICTURE}}
        ),
        {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "No"},
        {"role": "assistant", "refusal": "I cannot"},
    ]
    assert chat(history).items == [
        Message(role="user", content=[TextPart(text="See"), ImagePart(data="AAAA")]),
        Reasoning(text="Hm"),
        ToolCall(id="c", name="f", arguments="{not json"),
        ToolResult(call_id="c", content="No"),
        Message(role="assistant", content="I cannot"),
    ]


def test_allowed_tools_leave_only_those():
    allowed = {"mode": "required", "tools": [function("b")]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    request = chat(tools=[function("a"), function("b")], tool_choice=choice)
    assert ([tool.name for tool in request.tools], request.tool_choice) == (["b"], "required")

    tools = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [tools[0], {"type": "web_search"}]}
    assert [tool.name for tool in respond(tools=tools, tool_choice=choice).tools] == ["a"]


def test_functions_in_a_namespace_are_offered_under_its_name():
    inner = [{"type": "function", "name": name, "description": name.upper()} for name in "ab"]
    namespace = {"type": "namespace", "name": "files", "description": "On disk.", "tools": inner}
    choice = {"type": "function", "name": "b", "namespace": "files"}
    request = respond(tools=[namespace], tool_choice=choice)
    described = {tool.name: tool.description for tool in request.tools}
    assert described == {"files.a": "On disk.\n\nA", "files.b": "B"}
    assert request.tool_choice == NamedTool(name="files.b")


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({}, None),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"chat_template_kwargs": {"thinking": True}}, True),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, "high"),
        ({"chat_template_kwargs": {"reasoning_effort": "high", "enable_thinking": False}}, False),
    ],
)
def test_reasoning_is_switched_either_way(fields, reasoning):
    assert chat(**fields).reasoning == reasoning


def test_a_schemas_description_stays_with_it():
    schema = {"name": "n", "description": "A city", "schema": {"type": "string"}}
    expected = {"description": "A city", "type": "string"}
    in_chat = chat(response_format={"type": "json_schema", "json_schema": schema})
    assert in_chat.format.json_schema == expected
    assert respond(text={"format": {"type": "json_schema", **schema}}).format == in_chat.format


@pytest.mark.parametrize("convert", [chat, complete])
def test_nothing_is_stored_and_only_store_false_keeps_the_prompt_off_the_disk(convert):
    assert (convert().store, convert().disk_cache) == (False, True)
    assert (convert(store=True).store, convert(store=False).disk_cache) == (False, False)


def test_a_completion_is_raw_unless_it_fills_a_gap():
    assert (complete().raw, complete().max_output_tokens, complete(prompt=["b"]).input) == (
        True,
        16,
        "b",
    )
    assert (complete(suffix="z").raw, complete(suffix="z").suffix) == (False, "z")


@pytest.mark.parametrize(
    ("convert", "fields", "named"),
    [
        (chat, {"messages": user({"type": "input_audio"})}, "input_audio"),
        (chat, {"messages": user({"type": "file"})}, "file"),
        (
            chat,
            {"messages": user({"type": "image_url", "image_url": "https://a.example"})},
            "fetches no URL",
        ),
        (chat, {"messages": [{"role": "function", "content": ""}]}, "role"),
        (chat, {"messages": []}, "messages"),
        (chat, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type"),
        (chat, {"tool_choice": function("absent")}, "tool_choice"),
        (chat, {"tool_choice": "any"}, "tool_choice"),
        (chat, {"modalities": ["text", "audio"]}, "modalities"),
        (chat, {"max_tokens": 0}, "max_tokens"),
        (chat, {"n": 1000}, "n: "),
        (chat, {"logit_bias": {"word": 1}}, "logit_bias"),
        (complete, {"prompt": [1, 2]}, "token ids"),
        (complete, {"prompt": ["a", "b"]}, "prompt"),
        (respond, {"input": user({"type": "input_file"})}, "input_file"),
        (respond, {"input": [{"type": "compaction"}]}, "compaction"),
        (respond, {"tools": [{"type": "custom", "name": "a"}]}, "custom"),
        (respond, {"tools": [{"type": "function", "name": "a.b"}]}, "name"),
        (respond, {"tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        (respond, {"background": True, "store": False}, "store"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(convert, fields, named):
    with pytest.raises(Problem, match=named) as caught:
        convert(**fields)
    assert caught.value.status == 400
