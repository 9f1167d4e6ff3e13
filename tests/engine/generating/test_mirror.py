"""The mirror changes which kernels run, and not what they compute."""

import random
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from appliance.engine.native import attention, cells, mirror
from appliance.engine.native import context as native_context
from appliance.engine.native.context import Context, Shape
from appliance.engine.native.model import Model
from tests.engine.generating.rig import ROUNDING, prose
from tests.support.tiny_models import FIRST_LETTER, VOCABULARY, write_tiny_model

SLOTS, CELLS = 4, 2048


@pytest.fixture
def mirrored(monkeypatch):
    """The size of each step for which a graph was rewritten."""
    rewrite, sizes = attention.rewrite, []

    def noting(graph, geometry, operands, threads):
        sizes.append(operands.size)
        rewrite(graph, geometry, operands, threads)

    monkeypatch.setattr(attention, "rewrite", noting)
    return sizes


@pytest.fixture
def copied(monkeypatch):
    """The slot of each copy from the KV cache into a lane."""
    copies, slots = cells.Cells.copies, []

    def noting(self, run, geometry):
        slots.append(run.slot)
        return copies(self, run, geometry)

    monkeypatch.setattr(cells.Cells, "copies", noting)
    return slots


class Twins:
    """Whatever is done is done to a context with a mirror and to one without."""

    def __init__(self, model, budget=2**24):
        self.contexts = [
            Context(model, Shape(CELLS, SLOTS, 512, 64, 1, mirror=size)) for size in (budget, 0)
        ]
        self.chance = random.Random(1)

    def close(self):
        self.both(Context.close)

    def both(self, action):
        return [action(context) for context in self.contexts]

    def length(self, slot):
        return self.contexts[1].positions(slot).stop

    def step(self, counts, watched=range(SLOTS)):
        """Returns how far the logits of the two lie apart, for the slots `watched`, or all."""
        rows = []
        for slot, count in counts.items():
            tokens = self.chance.choices(range(FIRST_LETTER, VOCABULARY), k=count)
            start, outputs = self.length(slot), min(count, 8)
            last, _ = [each.add(slot, start, tokens, outputs) for each in self.contexts]
            rows += range(last - outputs + 1, last + 1) if slot in watched else ()
        self.both(Context.compute)
        with_it, without = self.both(lambda context: np.array([*map(context.logits, rows)]))
        assert np.isfinite(with_it).all()
        return np.abs(with_it - without).max()


def disturb(twins, chance):
    """Rewind a sequence, branch it, or park it and bring it back into other cells."""
    source, target = chance.sample(range(SLOTS), 2)
    keep = min(max(twins.length(source) - chance.choice([1, 5, 40]), 0), 350)
    match chance.randrange(3):
        case 1:
            twins.both(lambda context: (context.trim(target, 0), context.share(source, target)))
        case 2:
            twins.both(lambda context: context.load(target, context.save(source)))
        case _:
            target = source
    twins.both(lambda context: context.trim(target, keep))


@pytest.mark.parametrize("heads", [(2, 2), (4, 2), (4, 1)])
def test_logits_stay_the_same_whatever_befalls_the_sequences(
    tmp_path, monkeypatch, mirrored, heads
):
    # So that the mirror has to grow, and is filled in several pieces.
    monkeypatch.setattr(mirror, "FIRST_BYTES", 2**14)
    monkeypatch.setattr(cells, "COPIED_BYTES", 2**15)
    chance = random.Random(str(heads))
    with (
        Model(write_tiny_model(tmp_path / "model", heads=heads)) as model,
        closing(Twins(model)) as twins,
    ):
        for slot in range(SLOTS):
            twins.step({slot: 260})
        for _ in range(60):
            disturb(twins, chance)
            slots = chance.sample(range(SLOTS), chance.choice([1, 1, 2, 3]))
            for _ in range(2):
                assert twins.step({slot: chance.choice([1, 1, 3, 17]) for slot in slots}) < ROUNDING
    assert len(mirrored) > 40
    assert {1, 2, 3, 17, 18} <= {size.tokens for size in mirrored}
    assert {1, 2, 3} == {size.lanes for size in mirrored}
    assert any(size.lanes * size.seats > size.tokens for size in mirrored)
    assert any(size.lanes == 1 and size.tokens in (2, 4, 18) for size in mirrored)


def test_arrivals_seldom_have_every_lane_filled_again(tiny, monkeypatch, copied):
    monkeypatch.setattr(mirror, "FIRST_BYTES", 2**14)
    with closing(Twins(tiny("llama"))) as twins:
        for slot in range(3):
            twins.step({slot: 200})
            assert twins.step(dict.fromkeys(range(slot + 1), 1)) < ROUNDING
    assert copied == [0, 0, 1, 2]


def test_filling_a_lane_is_not_counted_as_what_a_step_costs(tiny, monkeypatch, copied):
    monkeypatch.setattr(native_context, "time", SimpleNamespace(perf_counter=lambda: len(copied)))
    with closing(Twins(tiny("llama"))) as twins:
        twins.step({0: 200})
        twins.step({0: 1})
        assert (copied, twins.contexts[0].seconds) == ([0], 0)


def test_chats_keep_their_lanes_while_others_come_and_go(tiny, copied):
    with closing(Twins(tiny("llama"))) as twins:
        for slot in range(SLOTS):
            twins.step({slot: 200 - 10 * slot})
        for running, moved in (([0, 1, 2], [0, 1, 2]), ([1, 2, 3], [3]), ([3, 2], [2])):
            copied.clear()
            assert max(twins.step(dict.fromkeys(running, 1)) for _ in range(20)) < ROUNDING
            assert copied == moved


@pytest.mark.parametrize(("kind", "used"), [("qwen3moe", True), ("qwen2vl", True), ("lfm2", False)])
def test_only_plain_attention_in_every_layer_is_mirrored(tiny, mirrored, kind, used):
    with closing(Twins(tiny(kind))) as twins:
        assert max(twins.step({0: count}) for count in (300, 5, 1, 1)) < ROUNDING
        assert twins.contexts[0].is_mirrored == used
    assert [size.tokens for size in mirrored] == ([5, 1] if used else [])


def test_it_is_left_out_where_it_would_not_pay_or_not_fit(tiny, mirrored):
    with closing(Twins(tiny("llama"), budget=400 * 512)) as twins:
        for counts in ({0: 80}, {0: 1}, {0: 170}, {1: 250}, {2: 130}, {0: 1, 1: 1}, {1: 64}):
            twins.step(counts)
        twins.step({2: 1, 3: 20})
        assert not mirrored
        twins.step({0: 2})
        twins.step({0: 200})
        twins.step({0: 3})
    assert [size.tokens for size in mirrored] == [2]


def test_values_that_have_overflowed_do_not_reach_the_next_conversation(tiny, mirrored):
    with closing(Twins(tiny("llama"))) as twins:
        twins.step({0: 300, 1: 200})
        twins.step({0: 1})
        twins.contexts[0]._mirror._values[:] = np.inf
        assert max(twins.step({1: 1}) for _ in range(40)) < ROUNDING
    assert len(mirrored) >= 3


def test_values_that_have_overflowed_stay_in_their_lane(tiny, mirrored):
    with closing(Twins(tiny("llama"))) as twins:
        twins.step({0: 200, 1: 150})
        twins.step({0: 1, 1: 1})
        twins.contexts[0]._mirror._values[:, :, 0] = np.inf
        assert max(twins.step({0: 3, 1: count}, watched=[1]) for count in (1, 2, 3)) < ROUNDING
    assert [size.lanes for size in mirrored] == [2] * 4


def test_a_repeated_request_gives_the_same_numbers_to_the_last_bit(rig, mirrored):
    engine = rig(mirror=2**24, drafts=False)
    first = engine.ask(prose(1, 200), 40, temperature=1)
    engine.ask(prose(2, 210), 3)
    assert engine.ask(prose(1, 200), 40, temperature=1).logprobs == first.logprobs
    assert mirrored


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_graph_that_could_not_be_rewritten_fails_its_step(tiny, monkeypatch):
    monkeypatch.setattr(attention, "rewrite", None)
    with closing(Twins(tiny("llama"))) as twins:
        twins.step({0: 300})
        with pytest.raises(RuntimeError, match="another graph"):
            twins.step({0: 1})
