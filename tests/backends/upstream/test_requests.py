"""What an upstream is sent."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.backends.upstream.truncation import ever_shorter
from appliance.dialects.ollama import request as ollama_in
from appliance.dialects.ollama.outgoing import request as ollama
from appliance.dialects.openai.chat import request as openai_in
from appliance.dialects.openai.outgoing import request as openai
from appliance.protocol.base import now
from appliance.protocol.errors import Problem
from appliance.protocol.models import Model
from tests.backends.upstream.kit import WEATHER, request

MODEL = Model(
    id="up/m", backend="up", modified_at=now(), context_length=512, capabilities={"reasoning": True}
)
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [{"type": "image", "data": "/9j/AA=="}, {"type": "text", "text": "?"}],
    },
    {"type": "reasoning", "text": "Two cities."},
    {"role": "assistant", "content": "Looking."},
    {"type": "tool_call", "id": "a", "name": "weather", "arguments": '{"city":"Oslo"}'},
    {"type": "tool_call", "id": "b", "name": "weather", "arguments": '{"city":"Lima"}'},
    {"type": "tool_result", "call_id": "b", "content": "warm"},
    {"type": "tool_result", "call_id": "a", "content": "cold"},
]


def to_ollama(asked):
    return ollama.to_body(asked, MODEL)


def to_llama(asked):
    return openai.to_body(asked, MODEL, openai.LLAMA_SERVER)


def to_vllm(asked):
    return openai.to_body(asked, MODEL, openai.VLLM)


def to_plain(asked):
    return openai.to_body(asked, MODEL, openai.PLAIN)


@pytest.mark.parametrize(
    ("write", "shape", "read"),
    [
        (to_ollama, ollama_in.ChatBody, ollama_in.to_request),
        (to_llama, openai_in.ChatBody, openai_in.to_request),
    ],
)
def test_a_request_read_back_by_the_appliances_own_interface_is_the_same(write, shape, read):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 0, "min_p": 0.1, "typical_p": 0.8}
    sampling |= {"repeat_penalty": 1.2, "repeat_last_n": 9, "max_output_tokens": 5}
    sampling |= {"presence_penalty": 0.1, "frequency_penalty": -0.1, "stop": ["x"], "logprobs": 2}
    schema = {"type": "json_schema", "schema": {"type": "integer"}}
    asked = request(CONVERSATION, tools=[WEATHER], format=schema, reasoning=False, **sampling)
    back = read(shape.model_validate(write(asked) | {"model": "m"}))
    own = {"stream", "store", "disk_cache", "truncation"}
    assert back.model_dump(exclude=own) == asked.model_dump(exclude=own)


@pytest.mark.parametrize("write", [to_ollama, to_plain])
def test_all_system_text_becomes_one_opening_turn(write):
    items = [{"role": "user", "content": "a"}, {"role": "developer", "content": "b"}]
    assert write(request(items, instructions="c"))["messages"] == [
        {"role": "system", "content": "c\n\nb"},
        {"role": "user", "content": "a"},
    ]


def test_arguments_that_are_not_json_stay_in_the_history():
    asked = request([{"type": "tool_call", "id": "a", "name": "f", "arguments": "{oops"}])
    calls = (write(asked)["messages"][0]["tool_calls"] for write in (to_ollama, to_plain))
    assert [call["function"]["arguments"] for (call,) in calls] == [
        {"invalid_arguments": "{oops"},
        '{"invalid_arguments":"{oops"}',
    ]


def test_a_call_with_blank_arguments_has_none():
    asked = request([{"type": "tool_call", "id": "a", "name": "f", "arguments": ""}])
    assert to_ollama(asked)["messages"][0]["tool_calls"][0]["function"]["arguments"] == {}


def test_an_image_is_sent_as_data_of_its_type_in_one_line():
    asked = request([{"role": "user", "content": [{"type": "image", "data": "/9j/\r\nAA=="}]}])
    (part,) = to_plain(asked)["messages"][0]["content"]
    assert part["image_url"]["url"] == "data:image/jpeg;base64,/9j/AA=="


@pytest.mark.parametrize(
    ("write", "fields", "param"),
    [
        (to_ollama, {"tools": [WEATHER | {"strict": True}]}, "tools"),
        (to_ollama, {"logit_bias": {"1": 1}}, "logit_bias"),
        (to_ollama, {"text": "", "raw": True}, "input"),
        (to_vllm, {"typical_p": 0.5}, "typical_p"),
        (to_vllm, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (to_plain, {"top_k": 40}, "top_k"),
        (to_plain, {"text": [{"role": "assistant", "content": "a"}], "prefill": True}, "prefill"),
    ],
)
def test_what_a_runtime_would_pass_over_is_refused_by_name(write, fields, param):
    with pytest.raises(Problem) as raised:
        write(request(**fields))
    assert (raised.value.code, raised.value.param) == ("unsupported", param)


def test_a_setting_that_does_nothing_is_neither_sent_nor_refused():
    idle = request(top_k=0, min_p=0, typical_p=1, repeat_penalty=1, repeat_last_n=64)
    assert to_plain(idle) == to_plain(request())
    assert to_vllm(request(repeat_penalty=1.1))["repetition_penalty"] == 1.1


def test_a_seed_and_a_window_are_brought_into_range():
    body = to_llama(request(seed=-1, repeat_last_n=2**31 - 1))
    assert (body["seed"], body["repeat_last_n"]) == (2**31 - 1, 512)


def test_tools_that_may_not_be_called_are_not_offered():
    asked = request(tools=[WEATHER | {"strict": True}], tool_choice="none")
    assert "tools" not in to_ollama(asked) | to_plain(asked)


def test_an_effort_reaches_each_runtime_in_the_form_that_it_takes():
    asked = request(reasoning="high")
    assert to_ollama(asked)["think"] is True
    graded = MODEL.model_copy(update={"architecture": "gptoss"})
    assert ollama.to_body(asked, graded)["think"] == "high"
    assert to_vllm(asked)["reasoning_effort"] == "high"
    assert to_vllm(asked)["chat_template_kwargs"] == {"enable_thinking": True}
    assert to_plain(request(reasoning=False))["reasoning_effort"] == "none"


def test_a_gap_goes_through_ollamas_template_and_a_raw_prompt_past_it():
    gap, raw = to_ollama(request("a", suffix="b")), to_ollama(request("a", raw=True))
    assert (gap["suffix"], "raw" in gap, raw["raw"]) == ("b", False, True)


@given(
    st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), st.integers(0, 300))),
    st.sampled_from([None, 64, 512]),
)
def test_cuts_are_few_and_keep_the_system_text_and_the_last_question(turns, context):
    said = [{"role": role, "content": f"{n} " + "x" * size} for n, (role, size) in enumerate(turns)]
    asked = request([*said, {"role": "user", "content": "Now?"}], truncation="auto")
    tries = list(ever_shorter(asked, context))
    assert tries[0] is asked
    assert len(tries) <= 11
    lengths = [len(each.input) for each in tries]
    assert lengths == sorted(set(lengths), reverse=True)
    system = [item for item in asked.input if item.role == "system"]
    for each in tries[1:]:
        assert [item for item in each.input if item.role == "system"] == system
        assert next(item.role for item in each.input if item.role != "system") == "user"
    assert tries[-1].input == [*system, asked.input[-1]]
    assert len(list(ever_shorter(asked.model_copy(update={"truncation": "disabled"}), 64))) == 1
