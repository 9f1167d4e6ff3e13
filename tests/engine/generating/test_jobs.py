import json

import pytest

from appliance.engine import generator, messages
from appliance.engine.cache import upkeep
from appliance.protocol.errors import Problem
from tests.engine.generating.rig import ROUNDING, prose
from tests.support.tiny_models import FIRST_LETTER, VOCABULARY

RECORD = {
    "type": "json_schema",
    "schema": {
        "type": "object",
        "properties": {"temperature_outside": {"enum": [1, 2]}, "is_raining": {"type": "boolean"}},
        "required": ["temperature_outside", "is_raining"],
        "additionalProperties": False,
    },
}


@pytest.fixture(autouse=True)
def _send_after_every_step(monkeypatch):
    monkeypatch.setattr(generator, "_SENDING_INTERVAL", 0)


def held_back_by_stop_strings(engine):
    """Each letter of the answer begins a stop string that never ends."""
    text = engine.ask(prose(1, 30), 16, temperature=1).text
    return {"stop": [text[at : at + 2] + "\n" for at in range(0, 16, 3)]}


@pytest.mark.parametrize(
    "settings",
    [
        lambda engine: {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repeat_penalty": 1.3},
        lambda engine: {"format": RECORD, "logprobs": None, "tokens": 80},
        held_back_by_stop_strings,
    ],
)
def test_a_job_resumes_after_any_batch_with_exactly_the_rest(rig, settings):
    engine = rig(drafts=False)
    settings = {"tokens": 16, "temperature": 1} | settings(engine)
    whole = engine.ask(prose(1, 30), **settings)
    assert len(whole.outputs) > 2
    for cut in range(1, len(whole.outputs) + 1):
        records = b"".join(output.record for output in whole.outputs[:cut])
        rest = engine.ask(prose(1, 30), resume=records, owner=f"device {cut}", **settings)
        rest.outputs[:0] = whole.outputs[:cut]
        assert rest.text == whole.text
        assert rest.ending.stop_reason == whole.ending.stop_reason
        assert rest.ending.output_tokens == whole.ending.output_tokens
        if "logprobs" not in settings:
            assert "".join(each["token"] for each in rest.logprobs) == whole.text


def test_a_job_does_not_resume_on_another_prompt(rig):
    engine = rig()
    record = engine.ask(prose(1, 30)).outputs[0].record
    with pytest.raises(Problem) as refusal:
        engine.submit(prose(2, 30), resume=record)
    assert refusal.value.code == "model_changed"


def test_forced_tokens_take_no_step_each(rig):
    engine = rig()
    result = engine.ask(prose(1, 30), 200, format=RECORD, logprobs=None)
    assert set(json.loads(result.text)) == {"temperature_outside", "is_raining"}
    assert engine.steps < result.ending.output_tokens / 3


@pytest.mark.parametrize("seed", range(4))
def test_forced_tokens_are_those_that_would_have_been_drawn(rig, seed):
    """Each token here is one byte, so forced text has only one spelling."""
    forcing, drawing = rig(drafts=False), rig(drafts=False)
    forced = forcing.ask(prose(seed, 30), 200, format=RECORD, logprobs=None)
    drawn = drawing.ask(prose(seed, 30), 200, format=RECORD)
    assert forced.text == drawn.text
    assert forcing.steps < drawing.steps / 3
    assert drawing.error(drawn) < ROUNDING


def test_the_threads_rest_for_the_first_words_and_when_nothing_is_left(rig, monkeypatch):
    engine, rests = rig(drafts=False), []
    result = engine.submit(prose(1, 30), 12)
    monkeypatch.setattr(engine.context, "rest", lambda: rests.append(len(result.recorded)))
    engine.run()
    assert rests == [0, 13]  # The last record also marks the end.


def test_an_answer_is_cut_where_the_context_ends(rig):
    ending = rig(cells=256).ask(prose(1, 240), 100).ending
    assert (ending.stop_reason, ending.input_tokens + ending.output_tokens) == ("length", 256)


def test_a_job_that_fails_takes_no_other_with_it(rig):
    engine = rig()
    banned = dict.fromkeys(map(str, range(VOCABULARY)), -100.0)
    failing, other = engine.submit(prose(1, 30), logit_bias=banned), engine.submit(prose(2, 30))
    engine.run()
    assert failing.failure.code == "invalid_output"
    assert other.ending.output_tokens == 12


def test_a_cancelled_job_takes_no_further_step(rig):
    engine = rig()
    result = engine.submit(prose(1, 300))
    engine.step()
    engine.generator.handle(messages.Cancel(result.generation.job))
    engine.run()
    assert not result.outputs
    assert engine.steps <= 3


def test_log_probabilities_are_the_models_own_whatever_the_bias(rig):
    result = rig().ask(prose(1, 30), 1, logprobs=3, logit_bias={str(FIRST_LETTER + 33): 100.0})
    (entry,) = result.logprobs
    others = [each["logprob"] for each in entry["top_logprobs"]]
    assert (entry["token"], entry["bytes"]) == ("A", [65])
    assert len(others) == 3
    assert 0 > others[0] >= others[1] >= others[2] > entry["logprob"]


def test_a_conversation_is_offered_to_the_disk_when_it_has_rested_and_not_every_turn(
    rig, monkeypatch
):
    monkeypatch.setattr(upkeep, "_QUIET_SECONDS", 0)
    engine, history = rig(), prose(1, 100)
    engine.generator.handle(messages.Catalog([]))
    for turn in range(3):
        history += engine.ask(history, disk_cache=True).text + prose(turn, 20)
    assert not engine.disk
    assert 0 < engine.generator.work() <= 30
    monkeypatch.setattr(upkeep, "_REST_SECONDS", 0)
    engine.run()
    (offer,) = engine.disk
    engine.generator.handle(messages.Settled(offer.entry.key, stored=True, dropped=[]))
    assert engine.generator.work() is None
    engine.ask(history, disk_cache=True)
    assert [each.replaces for each in engine.disk] == [[], [offer.entry.key]]


def test_a_conversation_is_offered_to_the_disk_when_it_leaves_main_memory(rig):
    engine = rig(slots=1, parking=2**18)
    engine.generator.handle(messages.Catalog([]))
    engine.ask(prose(1, 200), disk_cache=True)
    engine.ask(prose(2, 200), disk_cache=False)
    engine.ask(prose(3, 200), disk_cache=False)
    assert [type(message) for message in engine.disk] == [messages.Offer]
