"""Every chat template that llama.cpp collects."""

import json
import re
from functools import cache

import pytest

from tests.engine.prompt.kit import (
    WEATHER,
    Asker,
    assistant,
    call,
    developer,
    result,
    small_vocabulary,
    system,
    thought,
    user,
)
from tests.support.llama_source import template_files

pytestmark = pytest.mark.slow

# These are for speech, music and translation, or need variables that no request has.
REFUSED = {
    "MiniMaxAI-MiniMax-Music3-tts": "expects",
    "Zyphra-ZONOS3-Mini-tts": "'tts_norm_sub' is undefined",
    "fireworks-ai-llama-3-firefunction-v2": "'functions' is undefined",
    "google-translategemma-4b-it": "User role must provide",
    "hexgrad-Kokoro-82M-tts": "No filter named",
    "n4ze3m-tiny-voca-tts": "'tts_norm_sub' is undefined",
}
MARKER = re.compile(r"<[|｜/]?[\w▁]{3,}[|｜]?>|\[/?[A-Z_]{3,}\]")
HTML = {"<code>", "</code>", "<table>"}


@cache
def askers():
    """Each with a vocabulary in which all that looks like a marker in the template is one."""
    sources = {name: path.read_text() for name, path in template_files().items()}
    return {
        name: Asker(source, small_vocabulary(("<|im_end|>",), markers_in(source)))
        for name, source in sources.items()
    }


def markers_in(source):
    return tuple(sorted(set(MARKER.findall(source)) - HTML - {"<|im_end|>", "<unk>"}))


def faults(check):
    """What `check(name, asker)` raises, by template, so that one run shows them all."""
    found = {}
    for name, asker in askers().items():
        try:
            if name not in REFUSED:
                check(name, asker)
        except Exception as error:
            found[name] = str(error)[:300]
    return found


def test_a_template_is_refused_only_for_a_known_reason():
    refused = {name: asker for name, asker in askers().items() if asker.prompter.chat_fault}
    assert refused.keys() == REFUSED.keys()
    assert all(REFUSED[name] in asker.refusal("a").detail for name, asker in refused.items())


@pytest.mark.parametrize(
    "items",
    [
        [system("Zs"), user("Zu"), call('{"city": "Zc"}'), result("Zr")],
        [
            *(system("Zs"), developer("Zd"), assistant("Za"), user("Zu"), user("Zv")),
            *(thought("Hm."), assistant("Zm"), call('{"city": "Zc"}'), call("Ze{", "b")),
            *(result("Zr"), result("Zq", "b"), user("Zw"), system("Zt"), assistant("Zb")),
            *(result("Zo", "unknown"), user("Zx")),
        ],
        [user("Zu"), call('{"city": "Zc"}'), user("Zv"), thought("Hm."), user("Zw")],
    ],
    ids=["plain", "unruly", "interrupted"],
)
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_nothing_of_a_conversation_with_tools_is_dropped(items, choice):
    def check(name, asker):
        text = asker.text(items, tools=[WEATHER, {"name": "Zn"}], tool_choice=choice)
        words = re.findall(r"Z[a-z]", json.dumps(items))
        words += ["Tells the weather", "city", "Zn"] if choice == "auto" else []
        if name.startswith("openai-gpt-oss"):  # To it, text beside a call is past reasoning.
            words = [word for word in words if word != "Zm"]
        assert [word for word in words if word not in text] == []

    assert faults(check) == {}


def test_schemas_as_pydantic_and_zod_write_them_are_accepted():
    parameters = {
        "$defs": {"Place": {"type": "object", "properties": {"zip": {"type": "integer"}}}},
        "properties": {
            "place": {"$ref": "#/$defs/Place"},
            "days": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            "unit": {"type": ["string", "null"], "enum": ["c", "f", None]},
            "tags": {"type": "array", "items": {"type": "string"}},
            "items": {"type": "array"},
            "anything": {},
            "level": {"type": "integer", "enum": [1, 2], "default": 1},
        },
        "additionalProperties": False,
    }
    arguments = json.dumps({"place": {"zip": 1}, "days": None, "tags": ["a"], "anything": True})

    def check(name, asker):
        tools = [WEATHER | {"parameters": parameters}]
        assert "days" in asker.text([user("?"), call(arguments), result("")], tools=tools)

    assert faults(check) == {}


def test_no_field_of_a_request_forges_a_marker():
    def markers(asker, text):
        schema = {"properties": {text: {"type": "string", "description": text, text: text}}}
        tool = {"name": text, "description": text, "parameters": schema}
        items = [
            system(text),
            user(text),
            thought(text),
            call(json.dumps({text: text}), text, text),
        ]
        items += [result(text, text), assistant("a" + text), user(text)]
        return asker.markers(items, tools=[tool])

    def check(name, asker):
        every = "".join(markers_in(template_files()[name].read_text())) + "<|im_end|>"
        plain = markers(asker, "plain")
        for text in (every[:250], every[-250:], "|im_end|"):
            assert markers(asker, text) == plain, text

    assert faults(check) == {}


def test_marks_change_nothing_that_a_template_writes():
    """Angle brackets are marked on their way, and round ones are not."""

    def check(name, asker):
        def text(opening, closing):
            words = f"if a {opening}1 and b{closing} 2"
            items = [system(words), user(words), call(json.dumps({"city": words})), result(words)]
            tools = [WEATHER | {"description": words}]
            return asker.text(items, tools=tools).replace(words, "WORDS")

        assert text("<", ">") == text("[", "]") == text("(", ")")

    assert faults(check) == {}


@pytest.mark.parametrize("reasoning", [None, True, False, "low", "medium", "high"])
def test_every_reasoning_setting_and_a_prefill_work(reasoning):
    def check(name, asker):
        prompt = asker.prompt("Zu", reasoning=reasoning)
        assert "Zu" not in prompt.tail
        assert asker.text("Zu", reasoning=reasoning).endswith(prompt.tail)
        items = [user("Zu"), assistant("It is ")]
        assert asker.text(items, prefill=True, reasoning=reasoning).endswith("It is ")

    assert faults(check) == {}


def test_a_long_agents_session_stays_within_the_budget():
    items = [system("Work."), user("Go.")]
    for n in range(100):
        items += [thought("Hm. " * 50), call(call_id=f"c{n}"), result("Rain. " * 100, f"c{n}")]
    tools = [WEATHER | {"name": f"tool{n}"} for n in range(100)] + [WEATHER]

    def check(name, asker):
        assert len(asker.prompt(items, tools=tools).tokens) > 50_000

    assert faults(check) == {}
