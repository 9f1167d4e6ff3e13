import json
import re
from functools import cache

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from appliance.engine.output.cursor import Cursor
from appliance.engine.output.families import family_of
from tests.engine.output.kit import HERMES_CALL, JSON, NAMES, OSLO, SAMPLES, Result, parse
from tests.fuzz.damage import CHANCE, cases

every_family = pytest.mark.parametrize("name", NAMES)


@cache
def fragments(name):
    sample = SAMPLES[name]
    parts = re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", sample.call + sample.thought, re.DOTALL)
    halves = [sample.call[: len(sample.call) // 2], sample.call[len(sample.call) // 2 :]]
    return [sample.call, sample.thought, *halves, *sorted(set(parts)), "\\", "'", "é", " ", "\n"]


@every_family
def test_reasoning_text_and_calls_are_told_apart(name):
    sample = SAMPLES[name]
    assert family_of(sample.template).name == name
    reasoning = "Hm." if sample.thought else ""
    assert parse(name, *sample.thought, *sample.call) == Result("", reasoning, [OSLO])
    assert parse(name, sample.thought + sample.answer_header + "Hi.") == Result("Hi.", reasoning)


@every_family
@cases(0.3)
@given(chance=CHANCE, cut=st.booleans())
def test_any_text_gives_one_result_however_it_is_cut(name, chance, cut):
    # Fragments in any order, or a good turn with a few of them in place of some of its own text.
    text = chance.choice(["", SAMPLES[name].thought + SAMPLES[name].call * 2])
    for fragment in chance.choices(fragments(name), k=chance.randrange(4 if text else 13)):
        at = chance.randint(0, len(text))
        text = text[:at] + fragment + text[at + chance.choice([0, 0, 1, 9]) :]
    note(text)
    size = chance.randint(2, 9)
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    whole = parse(name, text, cut=cut)
    assert parse(name, *text, cut=cut) == whole
    assert parse(name, *chunks, cut=cut) == whole
    assert json.dumps(whole.calls, ensure_ascii=False, allow_nan=False).encode()


@every_family
def test_a_call_that_a_limit_cuts_is_whole_or_absent(name):
    call = SAMPLES[name].call
    for length in range(call.index("Oslo"), len(call)):
        result = parse(name, call[:length], cut=True)
        assert result == Result() or (result == Result(calls=[OSLO]) and "2" in call[:length])


@every_family
def test_a_call_of_an_unknown_tool_is_delivered_as_text(name):
    result = parse(name, SAMPLES[name].call.replace("weather", "launch"))
    assert not result.calls
    assert "Oslo" in result.text


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"gpt-oss", "Kimi K3"}))
def test_without_tools_their_markers_are_text(name):
    text = "Like so: " + SAMPLES[name].call
    assert parse(name, text, tools=[]) == Result(text)


@given(st.lists(st.sampled_from(fragments("Hermes")[2:]), max_size=15))
def test_text_that_holds_no_call_is_never_lost(parts):
    text = "So " + "".join(parts)
    result = parse("Hermes", text)
    assert result.calls or result == Result(text)


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("Hermes", '<tool_call>{"name": "'),
        ("Hermes", "<think>" + HERMES_CALL),
        ("Qwen XML", "<tool_call><function=weather><parameter=city></parameter> x"),
        ("GLM 4.7", "<tool_call>weather<arg_key>city</arg_key><arg_value>"),
        ("Gemma 4", '<|channel>thought<|tool_call>call:weather{city:"<channel|>'),
        ("gpt-oss", "<|start|><|channel|>"),
        ("Llama 3", "{["),
    ],
)
def test_work_grows_in_step_with_broken_output(name, unit, monkeypatch):
    read = []
    step = Cursor._step
    monkeypatch.setattr(Cursor, "_step", lambda *a: read.append(step(*a)) or read[-1])

    def work(count):
        read.clear()
        parse(name, *[unit] * count)
        return sum(map(len, read))

    assert work(200) < 2.5 * work(100)


def test_reasoning_that_the_prompt_opens_is_separated():
    result = parse("Hermes", "Hm.\n</think>\n\nHi.", tail="assistant\n<think>\n")
    assert result == Result("Hi.", "Hm.")
    assert parse("Hermes", "Hi.", tail="<think>\n\n</think>\n\n") == Result("Hi.")


def test_an_answer_may_mention_the_markers_of_reasoning():
    text = "Write <think> and </think>."
    assert parse("Hermes", text) == Result(text)


def test_a_call_in_reasoning_counts_only_if_the_output_ends_with_it():
    assert parse("Hermes", f"<think>So {HERMES_CALL}") == Result("", "So ", [OSLO])
    draft = f"Perhaps {HERMES_CALL}"
    assert parse("Hermes", f"<think>{draft}</think>No.") == Result("No.", draft)


def test_a_broken_call_does_not_hide_the_next():
    broken = '<tool_call>{"name": "clock"</tool_call>'
    assert parse("Hermes", broken + HERMES_CALL) == Result(broken, "", [OSLO])
    draft = '<tool_call>{"name": "clo'
    assert parse("Hermes", f"<think>{draft}</think>{HERMES_CALL}") == Result("", draft, [OSLO])


def test_text_around_calls_is_kept_and_padding_is_not():
    assert parse("Hermes", f"One.\n{HERMES_CALL}\n{HERMES_CALL}\n") == Result(
        "One.", "", [OSLO] * 2
    )
    assert parse("Hermes", f"One.\n{HERMES_CALL}Two.\n").text == "One.\nTwo.\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Hermes", HERMES_CALL.removesuffix("</tool_call>")),
        ("Hermes", f'<tool_call>[{{"name": "weather", "arguments": {JSON}}}]</tool_call>'),
        ("Hermes", f'<tool_call>{{"arguments": {json.dumps(JSON)}, "name": "weather"}}'),
        ("Llama 3", f'{{"type": "function", "name": "weather", "parameters": {JSON}}}'),
        ("Llama 3", f"<function=weather>{JSON}</function>"),
        ("Llama 3", '<|python_tag|>weather.call(city="Oslo", days=2)'),
        ("Llama 4", "<|python_start|>[weather(city='Oslo',days=2)]<|python_end|>"),
        ("Mistral", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{JSON}"),
        (
            "Qwen XML",
            "<function=weather><parameter=city>\nOslo\n<parameter=days>2</function></tool_call>",
        ),
        ("Gemma 4", "<|tool_call>call:weather{city: Oslo, days: 2}<tool_call|>"),
        ("gpt-oss", f" to=functions.weather<|channel|>commentary json<|message|>{JSON}"),
    ],
)
def test_the_usual_slips_and_variants_are_read(name, text):
    assert parse(name, text) == Result(calls=[OSLO])


@pytest.mark.parametrize("text", ['{"name": "weather"}', "[weather](a link)", '{"a": 1} and so on'])
def test_an_unmarked_answer_that_looks_like_a_call_stays_text(text):
    assert parse("Llama 3", text) == Result(text)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        (
            {"type": "string"},
            " a </parameter> b <parameter=b>\n",
            " a </parameter> b <parameter=b>\n",
        ),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/list"}, "[1]", [1]),
        ({"type": "integer"}, "many", "many"),
        ({"type": [{}], "anyOf": 3, "$ref": "#/properties/a"}, "1", 1),
    ],
)
def test_a_value_between_tags_takes_the_type_of_its_schema(schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"list": {"type": "array"}}}
    text = f"<tool_call><function=f><parameter=a>\n{written}\n</parameter></function></tool_call>"
    result = parse("Qwen XML", text, tools=[{"name": "f", "parameters": parameters}])
    assert result.calls == [("f", {"a": value})]


@every_family
@pytest.mark.parametrize("key", ["ids[]", "xml:lang", "first name", "day>"])
def test_a_key_that_the_schema_declares_may_hold_any_sign(name, key):
    tool = {"name": "weather", "parameters": {"properties": {key: {"type": "string"}, "day": {}}}}
    call = SAMPLES[name].call.replace("city", key).replace("days", "day")
    assert parse(name, *call, tools=[tool]).calls == [("weather", {key: "Oslo", "day": 2})]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(VALUES)
def test_any_value_is_read_back_from_json_and_from_python(value):
    expected = [("clock", {"a": value})]
    assert (
        parse("Mistral", f'[TOOL_CALLS]clock[ARGS]{{"a": {json.dumps(value)}}}').calls == expected
    )
    assert parse("Llama 4", f"[clock(a={value!r})]").calls == expected


@pytest.mark.parametrize("value", ["[" * 5000, "9" * 5000, "1e999", "NaN"])
def test_a_value_that_clients_could_not_read_makes_no_call(value):
    text = f'[TOOL_CALLS]clock[ARGS]{{"a": {value}}}'
    assert parse("Mistral", text) == Result(text)
