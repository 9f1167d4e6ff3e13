"""The parser against what others have published: chat templates and recorded outputs."""

import pytest

from appliance.engine.output.families import family_of, has_known_calls, reasons
from appliance.engine.prompt.conversation import Call, Turn
from appliance.engine.prompt.marks import without_marks
from appliance.engine.prompt.template import ChatTemplate
from appliance.protocol.base import now
from tests.engine.output import outside_measure
from tests.engine.output.kit import HERMES_CALL, OSLO, WEATHER, Speaker, speaker
from tests.support.llama_source import template_files

pytestmark = pytest.mark.slow


def source(name):
    return template_files()[name].read_text()


def test_97_in_100_of_the_even_recorded_outputs_pass_strictly():
    rows = outside_measure.score(half=0)
    misses = outside_measure.misses(rows)
    assert len(rows) > 200
    assert len(misses) <= 0.03 * len(rows), misses


def test_every_template_that_keeps_its_own_format_writes_calls_that_are_read():
    tools = [{"type": "function", "function": WEATHER | {"description": "Tells the weather."}}]
    turns = [Turn("user", "QUESTION"), Turn("assistant", calls=[Call("a1", *OSLO, "RESULT")])]
    families = set()
    for name, path in template_files().items():
        text = path.read_text()
        if has_known_calls(text) and (template := ChatTemplate(text, "", "")).native_tools:
            rendered = without_marks(template.render(turns, tools, None, None, now()).text)
            turn = rendered.rpartition("QUESTION")[2].partition("RESULT")[0]
            # What precedes the model's own words is the prompt's, and Llama's calls need a start.
            said = turn.rpartition("assistant<|end_header_id|>")[2]
            result = Speaker(text, speaker().vocabulary).say(said, tools=[WEATHER])
            assert result.calls == [OSLO], name
            families.add(family_of(text).name)
    assert len(families) >= 13


@pytest.mark.parametrize("name", ["MiniMax-M2", "MiniMax-M3", "Cohere2MoE", "ByteDance-Seed-OSS"])
def test_a_template_with_calls_of_an_unknown_form_gets_the_general_format(name):
    assert not ChatTemplate(source(name), "", "").native_tools
    result = Speaker(source(name), speaker().vocabulary).say(HERMES_CALL, tools=[WEATHER])
    assert result.calls == [OSLO]


def test_a_template_tells_whether_the_model_reasons():
    thinkers = ("Qwen-Qwen3-0.6B", "openai-gpt-oss-120b", "Kimi-K3", "google-gemma-4-31B-it")
    others = ("Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "meta-llama-Llama-3.1-8B-Instruct")
    assert all(reasons(source(name)) for name in thinkers)
    assert not any(reasons(source(name)) for name in others)
    assert not reasons(None)
