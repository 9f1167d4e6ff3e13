import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.engine.output.stops import StopStrings
from tests.engine.output.kit import HERMES_CALL, OSLO, SAMPLES, TOOLS, Result, Speaker, speaker


def test_every_delta_holds_whole_characters():
    answer, text = speaker().start(), "a🌸 مرحبا 東京"
    deltas = [d.delta for token in speaker().tokens(text) for d in answer.accept(token)]
    assert deltas == list(text)


def test_half_a_character_at_the_limit_is_left_out():
    assert speaker().say(speaker().tokens("a🌸")[:-1], cut=True).text == "a"


def test_text_held_back_for_a_stop_string_is_delivered():
    assert speaker().say("THE EN", stop="END").text == "THE EN"
    result = speaker().say("THE END of it", stop="END")
    assert (result.text, result.stop_reason) == ("THE ", "stop")


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_text_ends_at_the_first_stop_string_to_be_completed(chunks, stops):
    text, found, passed = "".join(chunks), StopStrings(stops), ""
    for chunk in chunks:
        passed += "" if found.found else found.feed(chunk)
    expected = text
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
    assert passed + found.flush() == expected


def test_stop_strings_leave_reasoning_and_calls_alone():
    result = speaker().say(f"<think>Oslo</think>Os{HERMES_CALL}", tools=TOOLS, stop="Oslo")
    assert result == Result("Os", "Oslo", [OSLO])
    assert result.stop_reason == "tool_calls"


def test_a_limit_in_a_call_gives_the_length_and_the_calls_before_it():
    result = speaker().say(HERMES_CALL + HERMES_CALL[:-20], cut=True, tools=TOOLS)
    assert result == Result(calls=[OSLO])
    assert result.stop_reason == "length"


def test_without_parallel_calls_the_answer_ends_at_the_first():
    result = speaker().say(HERMES_CALL * 2, tools=TOOLS, parallel_tool_calls=False)
    assert (result.calls, result.stop_reason) == ([OSLO], "tool_calls")


def test_a_model_asked_for_the_general_format_may_answer_in_its_own():
    sample = SAMPLES["Mistral"]
    model = Speaker(sample.template, speaker("Mistral").vocabulary, native_tools=False)
    assert model.say(HERMES_CALL, tools=TOOLS).calls == [OSLO]
    assert model.may_say(HERMES_CALL, tools=TOOLS, tool_choice="required")
    assert model.say(sample.call, tools=TOOLS).calls == [OSLO]


def test_each_call_has_an_id_of_its_own():
    answer = speaker().start(tools=TOOLS)
    deltas = [d for token in speaker().tokens(HERMES_CALL * 2) for d in answer.accept(token)]
    assert len({delta.call.id for delta in deltas}) == 2


@pytest.mark.parametrize("fields", [{"raw": True}, {"suffix": "end"}])
def test_a_completion_is_not_parsed(fields):
    text = f"\n<think>Hm.</think>\n{HERMES_CALL}"
    assert speaker().say(text, **fields) == Result(text)


def test_control_tokens_that_are_no_markers_show_only_in_raw_output():
    assert speaker().say("a<|other|>b").text == "ab"
    assert speaker().say("a<|other|>b", raw=True).text == "a<|other|>b"


def test_a_continued_answer_keeps_its_first_whitespace():
    items = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1"}]
    assert speaker().say("\n2", input=items, prefill=True, tail="1").text == "\n2"


def test_tokens_are_counted_as_reasoning_or_as_text():
    answer, in_text = speaker().start(tools=TOOLS), b""
    for token in speaker().tokens(f"<think>abc</think>Hé{HERMES_CALL}</s>"):
        answer.accept(token)
        in_text += speaker().vocabulary.piece(token) * answer.in_text
    assert (answer.reasoning_tokens, in_text.decode(), answer.stopped) == (5, "Hé", True)
