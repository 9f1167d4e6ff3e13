"""The planner learns from the times of its own steps, on machines of different kinds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.engine.scheduling.costs import Costs
from appliance.engine.scheduling.drafts import Drafter
from tests.engine.scheduling.simulation import Simulation, batching_pays, text


def small_batches_lose(size):
    return 0.006 if size == 1 else 0.016 + 0.0015 * size


def batches_never_pay(size):
    return 0.006 * size**1.1


def share_batched(box, chats):
    for number in range(chats):
        box.add(text(len(box.steps) + number, 10), answer=200)
    before = len(box.steps)
    box.run()
    steps = box.steps[before:]
    return sum(step.size for step in steps if len(step.pieces) > 1) / sum(s.size for s in steps)


def test_chats_alternate_only_where_a_batch_would_be_slower():
    assert share_batched(Simulation(seconds=batching_pays), chats=2) > 0.95
    assert share_batched(Simulation(seconds=small_batches_lose), chats=2) < 0.1
    assert share_batched(Simulation(seconds=small_batches_lose), chats=8) > 0.95
    assert share_batched(Simulation(seconds=small_batches_lose, turns=False), chats=2) > 0.95


def test_an_option_that_was_measured_at_a_bad_moment_is_tried_again():
    box = Simulation(seconds=batches_never_pay)
    box.seconds = lambda size: 0.006 if size == 1 else 0.02
    assert share_batched(box, chats=2) < 0.1
    box.seconds = lambda size: 0.006
    assert max(share_batched(box, chats=2) for _ in range(8)) > 0.95


def copying(seconds):
    box = Simulation(seconds=seconds)
    box.next_token = lambda tokens: tokens[-300]
    box.add(text(1, 300), answer=900)
    box.run()
    return [step for step in box.steps if not step.reads]


def test_a_copied_text_is_drafted_where_that_pays():
    steps = copying(small_batches_lose)
    assert sum(small_batches_lose(step.size) for step in steps) < 0.5 * 900 * 0.006


def test_drafts_are_given_up_where_they_do_not_pay():
    steps = copying(batches_never_pay)
    assert sum(batches_never_pay(step.size) for step in steps) < 1.15 * 900 * 0.006


def test_drafts_that_keep_missing_are_given_up():
    box = Simulation(seconds=small_batches_lose)
    box.next_token = lambda tokens: [1, 2, 3, len(tokens) + 10][len(tokens) % 4]
    box.add(text(1, 20), answer=600)
    box.run()
    assert sum(step.size > 1 for step in box.steps[-400:]) < 5


def test_a_draft_is_not_hoped_to_be_cheap_in_a_step_that_its_answers_fill():
    costs = Costs(one_token=0.007)
    costs.note_chunk(100, 0.2)
    costs.note_step(8, 0, 0.026)
    assert costs.step(4, 0) < 0.007 + 3 * 0.002
    assert costs.step(16, 0, answers=8) == pytest.approx(0.026 + 8 * 0.002)
    costs.note_step(16, 0, 0.06)
    for _ in range(1000):
        costs.note_step(8, 0, 0.026)
    assert costs.step(16, 0, answers=8) == pytest.approx(0.026 + 8 * 0.002)


def test_chunks_shrink_on_a_slow_machine():
    sizes = []
    for per_token in (0.0001, 0.05):
        box = Simulation(seconds=lambda size, per_token=per_token: per_token * size)
        box.add(text(1, 2000))
        box.run()
        sizes.append(box.steps[3].size)
    assert sizes == [256, 64]


@given(
    st.lists(st.sampled_from([0, 1, 256, 65536, -7]), min_size=1, max_size=60), st.integers(1, 9)
)
def test_a_draft_continues_an_earlier_occurrence_of_the_last_tokens(tokens, most):
    growing = tokens[:1]
    drafter = Drafter(growing)
    for token in tokens[1:]:
        growing.append(token)
        if draft := [guess for guess, _ in drafter.draft(most)]:
            wanted = growing[-2:] + draft
            assert len(draft) <= most
            assert min(draft) >= 0
            assert any(growing[at : at + len(wanted)] == wanted for at in range(len(growing)))


def test_a_seeded_answer_takes_the_same_steps_whatever_they_cost():
    sizes = []
    for seconds in (batching_pays, batches_never_pay):
        box = Simulation(seconds=seconds)
        box.next_token = lambda tokens: tokens[-30]
        box.add(text(1, 30), answer=90).repeatable = True
        box.run()
        sizes.append([step.size for step in box.steps])
    assert sizes[0] == sizes[1] == [30] + [1] * 89
