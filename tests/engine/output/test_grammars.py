"""Forced calls, strict tools and formats, in every family's own syntax."""

import enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from appliance.engine.native.model import Model
from appliance.engine.output import arguments
from appliance.protocol.errors import Problem
from appliance.protocol.requests import MAX_TOOLS
from tests.engine.output.kit import (
    CLOCK,
    JSON,
    NAMES,
    OSLO,
    SAMPLES,
    TOOLS,
    WEATHER,
    Result,
    Speaker,
    schema_format,
    speaker,
)
from tests.support.llama_source import vocabulary_file

every_family = pytest.mark.parametrize("name", NAMES)
FORMAT = schema_format(WEATHER["parameters"])


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Stop(BaseModel):
    place: str = Field(max_length=5)
    then: "Stop | None" = None


class Trip(BaseModel):
    code: str = Field(pattern=r"^[A-Z]{2}/\d$")
    colour: Colour
    seats: int = Field(ge=1, le=9)
    route: list[Stop] = Field(min_length=1, max_length=2)
    pair: tuple[bool, Literal["x", 3]]
    note: str | None = Field(default=None, max_length=4)
    prices: dict[str, bool] = {}


TRIP = {"name": "book.trip", "parameters": Trip.model_json_schema()}


@every_family
def test_a_forced_call_follows_free_reasoning_and_nothing_else_may(name):
    sample, may_say = SAMPLES[name], speaker(name).may_say
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert may_say(sample.call, **required)
    assert may_say(sample.thought + sample.call, **required)
    assert not may_say(sample.thought + sample.answer_header + "Hi.", **required)
    assert not may_say(sample.thought, **required)
    assert not may_say(sample.call.replace("city", "town"), **required)
    assert not may_say(sample.call, tools=TOOLS, tool_choice={"name": "clock"})


@every_family
def test_a_strict_tool_binds_its_calls_and_leaves_text_free(name):
    sample, may_say = SAMPLES[name], speaker(name).may_say
    tools = [WEATHER | {"strict": True}, CLOCK]
    wrong = sample.call.replace("city", "town")
    assert may_say(sample.thought + sample.answer_header + "Hi <b>.", tools=tools)
    assert may_say(sample.thought + sample.call, tools=tools)
    assert not may_say(sample.thought + wrong, tools=tools)
    assert may_say(wrong, tools=[WEATHER, CLOCK | {"strict": True}])


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"Llama 4"}))
def test_with_the_choice_of_none_no_call_can_be_written(name):
    sample, fields = SAMPLES[name], {"tools": TOOLS, "tool_choice": "none"}
    assert speaker(name).may_say(sample.thought + sample.answer_header + "Hi.", **fields)
    assert not speaker(name).may_say(sample.thought + sample.call, **fields)


@every_family
def test_a_format_binds_only_the_answer_and_leaves_room_for_calls(name):
    sample, model = SAMPLES[name], speaker(name)
    answer = sample.thought + sample.answer_header + JSON
    assert model.may_say(answer, format=FORMAT, tools=TOOLS)
    assert model.may_say(sample.thought + sample.call, format=FORMAT, tools=TOOLS)
    assert not model.may_say(sample.call, format=FORMAT)
    assert not model.may_say(answer.replace("2", '"2"'), format=FORMAT)
    assert model.say(answer, format=FORMAT) == Result(JSON, "Hm." if sample.thought else "")


@every_family
def test_whatever_the_masks_allow_is_a_valid_call(name):
    fields = {"tools": [TRIP], "tool_choice": {"name": "book.trip"}, "reasoning": False}
    for seed in range(2):
        result = speaker(name).say(speaker(name).babble(seed, **fields), **fields)
        [(called, given)] = result.calls
        assert (called, result.text, result.stop_reason) == ("book.trip", "", "tool_calls")
        Trip.model_validate(given)


@pytest.mark.parametrize("name", ["Hermes", "Mistral", "Gemma 4", "GLM 4.5"])
def test_required_allows_several_calls_unless_told_otherwise(name):
    calls = ("\n" if name in ("Hermes", "GLM 4.5") else "").join([SAMPLES[name].call] * 2)
    fields = {"tools": TOOLS, "tool_choice": "required"}
    assert speaker(name).may_say(calls, **fields)
    assert not speaker(name).may_say(calls, **fields, parallel_tool_calls=False)


@pytest.mark.parametrize("name", ["Qwen XML", "Gemma 4"])
@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ({"format": "date"}, "2031-03-31", "2031-04-31"),
        ({"format": "date-time"}, "2031-03-14T09:30:00+01:00", "2031-03-14T09:30:00"),
        ({"minLength": 2, "maxLength": 2**31 - 1}, "ab", "a"),
        ({"minLength": 2, "maxLength": 256, "pattern": r"^[\w <]+$"}, "a <b", "a"),
        ({"minLength": 8, "maxLength": 256}, "a" * 8, "a" * 7),
        ({"minLength": 50, "maxLength": 200}, "a" * 200, "a" * 201),
        ({"minLength": 500, "pattern": "^a+$"}, "a" * 500, "b" * 500),
        ({"minLength": 64, "maxLength": 256, "pattern": r"^[\w ]+$"}, "a" * 64, "a" * 63),
        ({"minLength": 256, "maxLength": 256}, "a" * 256, "a" * 257),
        ({"minLength": 500, "maxLength": 900}, "a" * 500, None),
        ({"pattern": "^https?://"}, "http://a", "see http://a"),
    ],
)
def test_a_string_that_json_does_not_quote_is_held_to_its_rules(name, rule, good, bad):
    properties = {"city": {"type": "string", **rule}, "days": {"maximum": 2**70}}
    fields = {"tools": [{"name": "weather", "parameters": {"properties": properties}}]}
    for city in filter(None, (good, bad)):
        call = SAMPLES[name].call.replace("Oslo", city)
        assert speaker(name).may_say(call, **fields, tool_choice="required") == (city == good)


def test_an_answer_that_exhausts_a_grammar_does_not_fail_the_next(monkeypatch):
    monkeypatch.setattr(arguments, "MAX_SHARED_LENGTH", 10**6)
    city = {"type": "string", "minLength": 1, "maxLength": 10**6}
    tools = [{"name": "weather", "parameters": {"properties": {"city": city}}}, CLOCK]
    model, fields = speaker("Qwen XML"), {"tools": tools, "tool_choice": "required"}
    with pytest.raises(Problem, match="any further"):
        model.may_say(SAMPLES["Qwen XML"].call, **fields)
    assert model.may_say("<tool_call>\n<function=clock>\n</function>\n</tool_call>", **fields)


def test_reasoning_that_the_prompt_opens_must_close_before_the_answer():
    fields = {"format": FORMAT, "tail": "<think>\n"}
    assert speaker().may_say(f"Any {{ text.\n</think>\n\n{JSON}", **fields)
    assert not speaker().may_say(JSON, **fields)


def test_markers_inside_a_json_answer_are_text():
    text = '{"city": "<|end|><|channel|>analysis<|message|>"}'
    result = speaker("gpt-oss").say(SAMPLES["gpt-oss"].answer_header + text, format=FORMAT)
    assert result == Result(text)


def test_a_control_token_that_is_no_marker_is_never_allowed():
    assert not speaker().may_say('{"city": "<|other|>"}', format=FORMAT)


def test_a_forced_marker_is_its_own_token():
    model = speaker("Mistral")
    answer = model.start(tools=TOOLS, tool_choice={"name": "clock"}, reasoning=False)
    assert answer.forced() == model.tokens("[TOOL_CALLS]clock[ARGS]{}")


def test_the_model_chooses_between_markers_that_begin_alike():
    model = speaker("Kimi K2")
    answer = model.start(tools=TOOLS, tool_choice="required")
    *call, last = model.tokens(SAMPLES["Kimi K2"].call)
    for token in call:
        answer.accept(token)
    assert not answer.forced()
    assert model.allowed(answer)[[last, *model.tokens("<|tool_call_begin|>")]].all()


def test_the_most_tools_that_a_request_may_have_fit_in_a_grammar():
    keys = [f"a_long_name_for_parameter_{number}" for number in range(4)]
    tools = [
        {
            "name": f"f{n}",
            "parameters": {"properties": {f"{key}_{n}": {"type": "string"} for key in keys}},
        }
        for n in range(MAX_TOOLS)
    ]
    call = "<tool_call>\n<function=f500>\n</function>\n</tool_call>"
    assert speaker("Qwen XML").may_say(call, tools=tools, tool_choice="required")


def test_a_resumed_answer_goes_on_as_the_first_would_have():
    model, fields = speaker("Qwen XML"), {"tools": [TRIP], "tool_choice": "required"}
    first, tokens = model.start(**fields), model.babble(0, **fields, reasoning=False)[:80]
    for count, token in enumerate(tokens):
        if count % 10 == 0:
            resumed = model.start(**fields)
            for earlier in tokens[:count]:
                resumed.accept(earlier)
            assert resumed.forced() == first.forced()
            assert (model.allowed(resumed) == model.allowed(first)).all()
        first.accept(token)


def test_a_continued_answer_cannot_be_held_to_a_format():
    with pytest.raises(Problem, match="continued") as caught:
        speaker().start(input=[{"role": "assistant", "content": "{"}], prefill=True, format=FORMAT)
    assert (caught.value.code, caught.value.param) == ("unsupported", "prefill")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocabulary", "name"),
    [
        ("gemma-4", "Gemma 4"),
        ("qwen35", "Qwen XML"),
        ("llama-bpe", "Llama 3"),
        ("llama-spm", "Mistral"),
        ("deepseek-llm", "DeepSeek V3.1"),
    ],
)
def test_real_vocabularies_spell_a_forced_call_as_their_tokenizers_do(vocabulary, name):
    with Model(vocabulary_file(vocabulary), vocab_only=True) as loaded:
        model = Speaker(SAMPLES[name].template, loaded.vocabulary)
        fields = {"tools": TOOLS, "tool_choice": {"name": "weather"}, "reasoning": False}
        # The line break takes the space that SentencePiece puts first.
        natural = model.tokens("\n" + SAMPLES[name].call)[len(model.tokens("\n")) :]
        answer, written, forced = model.start(**fields), [], 0
        while not answer.stopped:
            forced += len(answer.forced())
            for token in answer.forced() or [natural[len(written)]]:
                assert model.allowed(answer)[token]
                answer.accept(token)
                written.append(token)
        assert written == natural
        assert forced > len(written) / 3
        assert model.say(written, **fields) == Result(calls=[OSLO])
