import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.dialects.ollama.request import ChatBody, GenerateBody, only_loads, to_request
from appliance.protocol.base import validate
from appliance.protocol.errors import Problem
from appliance.protocol.items import ImagePart, Message, Reasoning, TextPart, ToolCall, ToolResult

HELLO = [{"role": "user", "content": "Hello"}]


def chat(messages=HELLO, **fields):
    return to_request(validate(ChatBody, {"model": "m", "messages": messages, **fields}))


def generate(**fields):
    return to_request(validate(GenerateBody, {"model": "m", "prompt": "a", **fields}))


def calling(*names):
    calls = [{"function": {"name": name, "arguments": {"city": "Köln"}}} for name in names]
    return {"role": "assistant", "tool_calls": calls}


def answered(request):
    """For each result, the position of the call that it answers."""
    ids = [item.id for item in request.items if isinstance(item, ToolCall)]
    return [ids.index(item.call_id) for item in request.items if isinstance(item, ToolResult)]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (300, 300),
        (0, 0),
        ("0", 0),
        ("0s", 0),
        ("300", 300),
        ("5m", 300),
        ("1h30m0.5s", 5400.5),
        ("250ms", 0.25),
        (-1, -1),
        ("-1", -1),
        ("-1s", -1),
        ("-1.0s", -1),
        ("2562047h47m16.854775807s", -1),
        (None, None),
    ],
)
def test_keep_alive_is_read_in_every_spelling(given, seconds):
    assert chat(keep_alive=given).keep_alive == seconds


@pytest.mark.parametrize("given", ["soon", "", "5 m", "1d", True, [1], "1" * 200 + "x"])
def test_a_keep_alive_that_is_no_duration_is_refused_by_name(given):
    with pytest.raises(Problem, match="keep_alive"):
        chat(keep_alive=given)


@given(st.integers(0, 999), st.integers(0, 59), st.integers(0, 59))
def test_a_duration_adds_up_its_terms(hours, minutes, seconds):
    request = chat(keep_alive=f"{hours}h{minutes}m{seconds}s")
    assert request.keep_alive == hours * 3600 + minutes * 60 + seconds


def test_options_pass_under_their_lmsp_names():
    options = {"num_predict": 20.0, "seed": 0, "top_k": 5, "temperature": 0, "stop": ["x"]}
    request = chat(options=options | {"num_ctx": 8192.0, "unheard_of": 1, "top_p": None})
    assert (request.max_output_tokens, request.seed, request.top_k) == (20, 0, 5)
    assert (request.temperature, request.stop_strings, request.top_p) == (0, ["x"], None)


def test_negative_options_mean_no_limit():
    request = chat(options={"num_predict": -2, "seed": -1, "top_k": -1, "repeat_last_n": -1})
    assert (request.max_output_tokens, request.seed, request.top_k) == (None, None, 0)
    assert request.repeat_last_n > 10**9


def test_an_option_out_of_range_is_refused_by_name():
    with pytest.raises(Problem, match="top_p") as caught:
        chat(options={"top_p": 2})
    assert caught.value.status == 400


def test_results_without_id_or_name_answer_the_calls_in_order():
    result = {"role": "tool", "content": "ok"}
    request = chat([*HELLO, calling("a", "b"), result, result, calling("a"), result])
    assert answered(request) == [0, 1, 2]
    assert request.items[1].arguments == '{"city":"Köln"}'


def test_a_result_finds_its_call_by_id_before_name_and_by_name_before_order():
    calls = calling("a", "a", "b")
    calls["tool_calls"][1]["id"] = "second"
    results = [{"tool_name": "b"}, {"tool_name": "a", "tool_call_id": "second"}, {}]
    request = chat([*HELLO, calls, *({"role": "tool", **result} for result in results)])
    assert answered(request) == [2, 1, 0]


def test_earlier_turns_convert_alike_however_the_conversation_goes_on():
    history = [*HELLO, calling("a"), {"role": "tool", "content": "ok"}]
    assert chat(history + HELLO).items[:3] == chat(history).items


def test_a_last_assistant_message_is_continued():
    request = chat([*HELLO, {"role": "Assistant", "thinking": "Hm", "content": "Well,"}])
    assert request.prefill
    assert request.items[1:] == [Reasoning(text="Hm"), Message(role="assistant", content="Well,")]
    assert not chat([*HELLO, calling("a")]).prefill


def test_images_stand_before_their_text():
    expected = [ImagePart(data="AAAA"), TextPart(text="a")]
    assert generate(images=["AAAA"]).items[0].content == expected
    assert chat([{"role": "user", "content": "a", "images": ["AAAA"]}]).items[0].content == expected


def test_the_empty_fields_that_go_clients_send_ask_for_nothing():
    empty = {"suffix": "", "system": "", "template": "", "format": "", "options": None}
    assert generate(**empty) == generate()
    assert not generate().is_completion
    function = {"name": "f", "parameters": {"type": "", "properties": None}}
    request = chat(tools=[{"type": "function", "function": function}])
    assert request.tools[0].parameters == {"type": "object", "properties": {}}


@pytest.mark.parametrize("bypass", [{"raw": True}, {"suffix": "b"}])
@pytest.mark.parametrize("lost", [{"system": "Be brief"}, {"images": ["AAAA"]}])
def test_what_only_a_template_could_place_is_refused_without_one(bypass, lost):
    with pytest.raises(Problem) as caught:
        generate(**bypass, **lost)
    assert [caught.value.param] == list(lost)


def test_a_gap_at_the_start_of_a_file_is_filled_and_not_taken_for_a_load():
    assert only_loads(GenerateBody(model="m"))
    assert not only_loads(GenerateBody(model="m", suffix="print(x)"))


def test_history_is_cut_only_on_request():
    assert chat().truncation is None
    assert chat(truncate=True).truncation == "auto"
    assert chat(truncate=False).truncation == "disabled"


@pytest.mark.parametrize(("think", "reasoning"), [(True, True), (False, False), ("max", "high")])
def test_think_switches_reasoning(think, reasoning):
    assert chat(think=think).reasoning == reasoning


def test_nothing_is_stored_but_the_prompt_may_be_cached():
    assert (chat().store, chat().disk_cache) == (False, True)
    assert (generate(store=False).store, generate(store=False).disk_cache) == (False, False)
