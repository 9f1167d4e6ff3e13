import re
from itertools import pairwise

import pytest

from appliance.engine.prompt.jinja import Program
from appliance.engine.prompt.tokenizer import Tokenizer
from tests.engine.prompt.kit import WEATHER, Asker, assistant, call, result, system, user


def history(exchanges):
    items = [system("Rules")]
    for n in range(exchanges):
        items += [user(f"Q{n}." + " the" * 20), assistant(f"A{n}." + " the" * 20)]
    return [*items, user("Last")]


def test_a_prompt_past_the_context_is_refused_with_both_counts_and_the_setting():
    asker = Asker()
    count = len(asker.prompt(history(3)).tokens)
    problem = asker.refusal(history(3), context=count - 7)
    assert problem.code == "context_length_exceeded"
    assert all(
        words in problem.detail for words in (f" {count} ", f" {count - 7},", "`truncation`")
    )


def test_a_prompt_needs_room_for_one_token_of_answer():
    asker = Asker()
    count = len(asker.prompt("a").tokens)
    assert asker.prompt("a", context=count + 1)
    assert asker.refusal("a", context=count).code == "context_length_exceeded"


@pytest.mark.parametrize("fields", [{}, {"raw": True}])
def test_a_huge_prompt_is_refused_on_an_estimate(fields):
    problem = Asker().refusal(" the" * 2_000_000, context=4096, **fields)
    assert int(re.search(r"about (\d+) tokens", problem.detail)[1]) == pytest.approx(2e6, rel=0.01)


@pytest.mark.parametrize("truncation", ["disabled", "auto"])
def test_a_huge_message_is_refused_before_it_is_copied(monkeypatch, truncation):
    asker = Asker()
    monkeypatch.delattr(Tokenizer, "mark")
    problem = asker.refusal([user("<a>" * 200_000)], context=4096, truncation=truncation)
    assert problem.code == "context_length_exceeded"


def test_truncation_drops_a_huge_earlier_message():
    items = [user("<a>" * 200_000), assistant("Hm."), user("Last")]
    assert "Last" in Asker().text(items, context=4096, truncation="auto")


def test_truncation_leaves_a_conversation_that_fits_alone():
    assert Asker().text(history(3), truncation="auto") == Asker().text(history(3))


def test_truncation_drops_whole_exchanges_and_keeps_system_turns_and_room_to_answer():
    items = history(40)
    items[3:3] = [system("Later rule"), user("?"), call(), result("Rain")]
    fields = {"truncation": "auto", "context": 1500, "max_output_tokens": 300, "tools": [WEATHER]}
    text = Asker().text(items, **fields)
    questions, answers = (re.findall(rf"{kind}(\d+)\.", text) for kind in "QA")
    assert questions == answers == [str(n) for n in range(int(questions[0]), 40)]
    assert all(kept in text for kept in ("Rules", "Later rule", "Tells the weather", "Last"))
    assert "Rain" not in text
    assert 700 < len(Asker().prompt(items, **fields).tokens) <= 1200


def test_a_truncated_conversation_keeps_its_prefix_for_most_turns():
    asker = Asker()
    texts = [asker.text(history(n), truncation="auto", context=2000) for n in range(40, 70)]
    kept = [later.startswith(text.partition("Last")[0]) for text, later in pairwise(texts)]
    assert 0.8 < sum(kept) / len(kept) < 1


def test_truncating_a_long_history_renders_only_its_end_and_only_a_few_times(monkeypatch):
    asker, run, rendered = Asker(), Program.run, []

    def counted(program, variables):
        rendered.append(len(variables["messages"]))
        return run(program, variables)

    monkeypatch.setattr(Program, "run", counted)
    asker.prompt(history(5000), truncation="auto", context=1000)
    assert 0 < sum(rendered) < 500


def test_the_last_turn_is_never_cut():
    problem = Asker().refusal([*history(3), user(" the" * 500)], truncation="auto", context=400)
    assert problem.code == "context_length_exceeded"
    assert "the last turn" in problem.detail
