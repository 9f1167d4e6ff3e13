from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.engine.cache import live, upkeep
from appliance.engine.sequence import common_prefix
from tests.engine.scheduling.simulation import Simulation, text

ARRIVALS = st.lists(
    st.tuples(
        st.sampled_from(["phone", "laptop", "agent"]),
        st.integers(1, 2),  # Which document it starts with,
        st.integers(0, 150),  # how much of it,
        st.integers(1, 40),  # how many tokens of its own follow,
        st.integers(1, 60),  # how long its answer is,
        st.integers(0, 5),  # how many steps pass after it,
        st.sampled_from(["", "", "", "cancel", "forget"]),  # and what happens then.
    ),
    max_size=14,
)


@given(ARRIVALS, st.sampled_from([200, 400, 2000]), st.integers(1, 5), st.integers(0, 4))
def test_every_request_ends_and_the_cache_never_overflows(arrivals, cells, slots, room):
    box = Simulation(cells, slots, parking=room * 2000)
    box.next_token = lambda tokens: len(tokens) % 7 + len(tokens) // 20
    expected = []
    for number, (owner, document, shared, own, answer, steps, event) in enumerate(arrivals):
        expected.append(box.add(text(document, shared) + text(10 + number, own), answer, owner))
        for _ in range(steps):
            box.step()
        if event == "forget":
            box.cache.forget(owner)
        elif event == "cancel" and expected[-1] not in box.finished:
            box.scheduler.remove(expected.pop())
    box.run()
    assert set(box.finished) == set(expected)
    assert not box.cache.busy


@given(
    st.lists(st.integers(0, 1), max_size=8),
    st.lists(st.integers(0, 1), max_size=8),
    st.integers(0, 1100),
)
def test_a_common_prefix_is_the_longest(one, other, alike):
    one, other = [5] * alike + one, [5] * alike + other
    length = common_prefix(one, other)
    assert one[:length] == other[:length]
    assert length == min(len(one), len(other)) or one[length] != other[length]


def test_a_prefix_is_computed_once_for_requests_that_arrive_together():
    box = Simulation(cells=1400)
    questions = [box.add(text(1, 1000) + text(2 + each, 10), answer=5) for each in range(4)]
    box.run()
    assert box.computed() == 1000 + 4 * (10 + 4)
    assert [each.cached for each in questions] == [0, 1000, 1000, 1000]
    assert len(box.steps[-1].pieces) > 1


def test_a_device_never_gains_from_what_another_asked():
    box = Simulation()
    first, together = box.add(text(1, 300)), box.add(text(1, 300), owner="laptop")
    box.run()
    later, own = box.add(text(1, 300), owner="agent"), box.add(text(1, 300))
    box.run()
    assert [each.cached for each in (first, together, later, own)] == [0, 0, 0, 299]


def test_conversations_that_take_turns_come_back_from_main_memory():
    box = Simulation(cells=500, slots=2)
    histories = [text(each, 300) for each in range(1, 7)]
    for turn in range(2):
        for number, history in enumerate(histories):
            sequence = box.add(history + text(20 + turn, 20), answer=5)
            box.run()
            assert sequence.cached == (len(history) - 1 if turn else 0)
            histories[number] = sequence.tokens
    assert len(box.cache.parking.snapshots) + len(box.cache.idle) == 6


def test_a_new_conversation_takes_the_oldest_ones_place_though_all_begin_alike():
    box = Simulation(slots=3)
    for name in range(2, 6):
        box.add(text(1, 20) + text(name, 20))
        box.run()
    assert [slot.contents.tokens[20:] for slot in box.cache.idle] == [
        text(name, 20) for name in (3, 4, 5)
    ]


def test_room_for_a_burst_is_made_once_the_box_is_quiet(monkeypatch):
    box = Simulation(slots=8)
    for name in range(1, 9):
        box.add(text(name, 20))
        box.run()
    chores = upkeep.Upkeep(box.cache)
    monkeypatch.setattr(upkeep, "_QUIET_SECONDS", 10)
    assert chores.work() > 0
    assert not box.cache.parking.snapshots
    monkeypatch.setattr(upkeep, "_QUIET_SECONDS", 0)
    while chores.work() == 0:
        pass
    box.memory.save = None
    for name in range(9, 13):
        box.add(text(name, 20))
    box.run()
    parked = [each.contents.tokens for each in box.cache.parking.snapshots]
    assert parked == [text(name, 20) for name in range(1, 5)]


def test_a_client_that_never_pauses_does_not_keep_others_from_being_copied_out(monkeypatch):
    box, clock = Simulation(), SimpleNamespace(monotonic=lambda: 0)
    for module in (upkeep, live):
        monkeypatch.setattr(module, "time", clock)
    chores = upkeep.Upkeep(box.cache)
    box.add(text(1, 20), owner="laptop")
    for turn in range(65):
        clock.monotonic = lambda turn=turn: turn
        box.add(text(2, 20 + turn))
        box.run()
        chores.work()
    assert [each.contents.owner for each in box.cache.parking.snapshots] == ["laptop"]


def test_a_conversation_too_large_to_park_outlives_a_small_request():
    box = Simulation(parking=1000)
    for prompt in (text(1, 2000), text(1, 30) + text(2, 30)):
        box.add(prompt)
        box.run()
    follow_up = box.add(text(1, 2010))
    box.run()
    assert follow_up.cached == 2000


def test_one_device_cannot_push_all_of_anothers_conversations_out():
    box = Simulation(cells=400, slots=1, parking=12_000)
    for number in range(1, 12):
        box.add(text(number, 300), owner="phone" if number == 1 else "agent")
        box.run()
    follow_up = box.add(text(1, 310))
    box.run()
    assert follow_up.cached == 300


def test_forgetting_leaves_nothing_of_a_device_even_of_what_still_runs():
    box = Simulation()
    for number in (1, 2):
        box.add(text(number, 300))
        box.run()
    box.add(text(3, 100), answer=20)
    box.step()
    box.cache.forget("phone")
    box.run()
    assert not any(box.memory.held.values())
    assert not box.cache.parking.snapshots


def test_requests_that_outgrow_the_cache_are_paused_and_lose_no_work():
    box = Simulation(cells=400)
    sequences = [box.add(text(each, 50), answer=300) for each in range(1, 4)]
    box.run()
    assert box.finished == sequences
    assert len(box.steps[2].pieces) == 3
    assert box.computed() == 3 * 349


def test_a_short_prompt_overtakes_long_ones():
    box = Simulation(cells=20_000)
    for each in range(1, 7):
        box.add(text(each, 2000))
    for _ in range(5):
        box.step()
    short = box.add(text(9, 30))
    box.step()
    assert box.finished == [short]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    box = Simulation()
    long = box.add(text(1, 1000))
    for number in range(2, 40):
        box.add(text(number, 30))
        box.step()
    assert long in box.finished


def test_a_large_request_is_not_kept_out_by_a_stream_of_small_ones():
    box = Simulation(cells=500)
    box.add(text(1, 100), answer=10)
    box.step()
    large = box.add(text(2, 450))
    for number in range(3, 40):
        box.add(text(number, 40), answer=10)
        box.step()
        box.step()
    assert large in box.finished


def test_a_device_with_a_hundred_requests_does_not_starve_one_with_one():
    box = Simulation(slots=4)
    for number in range(100):
        box.add(text(number, 20), answer=50, owner="agent")
    for _ in range(5):
        box.step()
    mine = box.add(text(200, 20), answer=5)
    box.run()
    assert box.finished[0] is mine
    assert len(box.finished) == 101


def test_devices_alternate_where_only_one_request_fits():
    box = Simulation(cells=300)
    for number in range(5):
        box.add(text(number, 200), owner="agent")
    mine = box.add(text(200, 200))
    box.run()
    assert box.finished[1] is mine


def test_answers_go_on_while_a_long_prompt_is_read():
    box = Simulation()
    chat = box.add(text(1, 20), answer=500)
    box.step()
    long = box.add(text(2, 2000))
    while long not in box.finished:
        before = len(chat.tokens)
        assert box.seconds(box.step().size) < 0.2
        assert len(chat.tokens) == before + 1


@pytest.mark.parametrize(("steps_before", "pieces"), [(1, 8), (2, 5)])
def test_short_prompts_are_read_at_once_unless_an_answer_flows(steps_before, pieces):
    box = Simulation()
    box.add(text(1, 3000))
    box.run()  # From which the planner learns what a chunk costs.
    box.add(text(2, 30), answer=50)
    for _ in range(steps_before):
        box.step()
    for name in range(3, 10):
        box.add(text(name, 30), answer=50)
    assert len(box.step().pieces) == pieces


def test_a_step_is_not_interrupted_twice_in_a_row():
    box = Simulation()
    box.add(text(1, 2000))
    assert box.step().interruptible
    box.planner.note_interruption()
    assert not box.step().interruptible
    assert box.step().interruptible


def test_a_short_prompt_shares_its_step_with_short_ones_only():
    box = Simulation()
    box.add(text(1, 3000))
    box.run()  # From which the planner learns that a chunk holds 256 tokens.
    box.add(text(2, 200))
    short = {box.add(text(name, 15)) for name in (3, 4)}
    assert {piece.sequence for piece in box.step().pieces} == short
