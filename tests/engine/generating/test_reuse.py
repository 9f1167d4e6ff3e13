"""Speed never changes an answer: each is checked against one plain pass over its tokens."""

import ctypes
import random

import llama_cpp
import numpy as np
import pytest

from appliance.engine import messages
from appliance.engine.cache import live
from appliance.engine.cache.contents import TAIL
from appliance.engine.prompt import ImageSpan, Prompt
from appliance.engine.scheduling import planner
from tests.engine.generating.rig import ROUNDING, SteepCosts, prose
from tests.support.tiny_models import FIRST_LETTER, WIDTH

KINDS = pytest.mark.parametrize("kind", ["llama", "gemma3", "mamba", "lfm2"])


@KINDS
@pytest.mark.parametrize("parked", [False, True])
def test_a_follow_up_reuses_its_conversation(rig, kind, parked):
    engine = rig(kind, slots=1 if parked else 4)
    first = engine.ask(prose(1, 150), 40)
    engine.ask(prose(2, 100))
    follow_up = engine.ask(prose(1, 150) + first.text + prose(3, 20))
    assert follow_up.ending.cached_tokens == 1 + 150 + 39
    assert engine.error(follow_up) < ROUNDING


def parted_near_the_end(engine):
    engine.ask(prose(1, 150) + "<think>", 60)
    engine.ask(prose(2, 100))
    return engine.ask(prose(1, 150) + prose(3, 4))


@KINDS
def test_a_follow_up_that_drops_the_answer_starts_from_a_checkpoint(rig, kind):
    engine = rig(kind, slots=1)
    follow_up = parted_near_the_end(engine)
    assert follow_up.ending.cached_tokens >= 150
    assert engine.error(follow_up) < ROUNDING


def test_trimming_past_the_window_would_be_noticed(rig, monkeypatch):
    monkeypatch.setattr(live, "rewind_floor", lambda *arguments, **options: 0)
    engine = rig("gemma3", slots=1)
    assert engine.error(parted_near_the_end(engine)) > 10 * ROUNDING


@KINDS
def test_a_system_prompt_is_reused_once_requests_have_parted_at_its_end(rig, kind):
    engine = rig(kind)
    results = [engine.ask(prose(1, 100) + mark + prose(2, 60)) for mark in "XYZ"]
    assert results[2].ending.cached_tokens == 101
    assert engine.error(results[2]) < ROUNDING


@KINDS
def test_requests_that_arrive_together_share_their_prefix(rig, kind):
    engine = rig(kind, cells=1024)
    results = [engine.submit(prose(1, 200) + mark + prose(2, 20)) for mark in "WXYZ"]
    engine.run()
    assert [each.ending.cached_tokens for each in results] == [0, 201, 201, 201]
    assert max(map(engine.error, results)) < ROUNDING


@KINDS
def test_the_choices_of_one_prompt_compute_it_once_and_differ_by_seed(rig, kind):
    engine = rig(kind)
    results = [engine.submit(prose(1, 80), temperature=1, seed=seed) for seed in range(3)]
    engine.run()
    assert all(each.ending.cached_tokens >= 81 - TAIL for each in results[1:])
    assert len({each.text for each in results}) == 3
    assert max(map(engine.error, results)) < ROUNDING


@KINDS
def test_a_repeated_request_gives_the_same_numbers_to_the_last_bit(rig, kind):
    engine = rig(kind, drafts=False)
    first, second = (engine.ask(prose(1, 15), 6, temperature=1) for _ in range(2))
    assert second.ending.cached_tokens > 0
    assert first.logprobs == second.logprobs


@KINDS
@pytest.mark.parametrize("parking", [0, 2**18, 2**24])
def test_a_crowded_cache_changes_no_answer(rig, kind, parking):
    mirror = parking if kind == "llama" else 0
    engine, chance = rig(kind, parking=parking, mirror=mirror), random.Random(parking)
    texts, results = [prose(1, 200), prose(2, 60)], []
    for number in range(18):
        earlier = chance.choice(texts)[: chance.choice([30, 120, 300, 300])]
        prompt = earlier + prose(10 + number, chance.randrange(40))
        results.append(engine.submit(prompt, chance.randrange(1, 90), owner=chance.choice("aab")))
        for _ in range(chance.choice([0, 0, 2, 30])):
            engine.step()
        if chance.random() < 0.15:
            engine.generator.handle(messages.Cancel(results.pop().generation.job))
        else:
            texts.append(prompt + results[-1].text)
    engine.run()
    assert all(each.ending for each in results)
    assert any(each.ending.cached_tokens > 20 for each in results) or not parking
    assert max(map(engine.error, results)) < ROUNDING


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_drafts_save_steps_and_keep_the_seeds_text(rig, kind, temperature):
    few_letters = {str(FIRST_LETTER + letter): 30.0 for letter in (40, 41)}
    engines = [rig(kind, drafts=drafts) for drafts in (False, True)]
    plain, drafted = (
        engine.ask(prose(1, 40), 100, temperature=temperature, logit_bias=few_letters)
        for engine in engines
    )
    assert drafted.text == plain.text
    assert engines[1].steps < 0.9 * engines[0].steps
    assert engines[1].error(drafted) < ROUNDING


@KINDS
def test_answers_that_take_turns_are_those_of_a_batch(rig, kind, monkeypatch):
    monkeypatch.setattr(planner, "_TURN_SECONDS", 0)
    batched, in_turns = rig(kind, drafts=False), rig(kind, drafts=False, costs=SteepCosts())
    for engine in (batched, in_turns):
        results = [engine.submit(prose(seed, 30), 40) for seed in range(3)]
        engine.run()
        assert max(map(engine.error, results)) < ROUNDING
    assert in_turns.steps > 2 * batched.steps


def test_a_greedy_token_that_is_not_the_best_would_be_noticed(rig):
    engine = rig()
    sampled = engine.ask(prose(1, 30), 40, temperature=2)
    assert engine.error(sampled) < ROUNDING
    sampled.is_greedy = True
    assert engine.error(sampled) > 10 * ROUNDING


def test_an_interrupted_chunk_is_computed_again(rig):
    engine = rig()
    result = engine.submit(prose(1, 300))
    engine.context.interrupt()
    engine.step()
    assert result.generation.sequence.computed == 0
    engine.run()
    assert engine.error(result) < ROUNDING


@KINDS
def test_a_conversation_comes_back_from_what_was_offered_to_the_disk(rig, kind):
    before, after = rig(kind), rig(kind)
    before.generator.handle(messages.Catalog([]))
    before.ask(prose(1, 150) + "<think>", 60, disk_cache=True)
    before.ask(prose(2, 150), disk_cache=False)
    before.generator.handle(messages.Stop(0))
    (offer,) = before.disk
    after.generator.handle(messages.Catalog([offer.entry]))
    follow_up = after.ask(prose(1, 150) + prose(3, 4))
    assert after.disk == [messages.Fetch(offer.entry.key)]
    while not follow_up.outputs:
        before.generator.handle(messages.Read(offer.entry.key))
        after.generator.handle(before.disk.pop())
        after.run()
    assert follow_up.ending.cached_tokens >= 150
    assert after.error(follow_up) < ROUNDING


def square_image(start, side, encoded):
    """Random cells on a grid, which advance an M-RoPE model's position by one side."""
    cells = np.random.default_rng(start).normal(0, 0.2, (side * side, WIDTH)).astype(np.float32)

    def evaluate(pointer, slot, position):
        encoded.append(pointer)
        batch = llama_cpp.llama_batch_ext_init(pointer)
        for index, cell in enumerate(cells):
            data = llama_cpp.llama_embd(np.ctypeslib.as_ctypes(cell), 1, WIDTH)
            llama_cpp.llama_batch_ext_add_embd(batch, slot, data)
            place = (position, position + index // side, position + index % side, 0)
            llama_cpp.llama_batch_ext_set_pos(batch, index, (ctypes.c_int32 * 4)(*place))
        assert llama_cpp.llama_process(pointer, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        llama_cpp.llama_batch_ext_free(batch)

    return ImageSpan(start, side * side, side, evaluate)


def test_an_image_with_positions_in_two_dimensions_is_encoded_once(rig, monkeypatch):
    engine, encoded = rig("qwen2vl", slots=1), []

    def build(request, *arguments):
        tokens = engine.model.vocabulary.tokenize(request.input)
        if len(tokens) < 20:
            return Prompt(tokens)
        return Prompt(
            [*tokens[:10], *[-5] * 36, *tokens[10:]], images=[square_image(10, 6, encoded)]
        )

    monkeypatch.setattr(engine.prompter, "build", build)
    first = engine.ask(prose(1, 40))
    engine.ask(prose(2, 10))
    second = engine.ask(prose(1, 30) + "X" + prose(3, 20))
    assert len(encoded) == 1
    assert second.ending.cached_tokens == 30 + 36
    assert max(engine.error(first), engine.error(second)) < ROUNDING


def test_a_resumed_answer_that_equals_another_prompt_computes_its_own_logits(rig):
    engine = rig(drafts=False)
    whole = engine.ask(prose(1, 30), 8)
    engine.ask(prose(1, 30) + whole.text[0])
    rest = engine.ask(prose(1, 30), 8, resume=whole.outputs[0].record)
    assert whole.text.endswith(rest.text)
    assert rest.ending.output_tokens == 8


def test_answers_that_ran_in_a_batch_are_parked_and_come_back_whole(rig):
    engine = rig(slots=2, drafts=False)
    first, _ = (engine.submit(prose(seed, 50), 60) for seed in (1, 2))
    engine.run()
    engine.ask(prose(3, 100))
    follow_up = engine.ask(prose(1, 50) + first.text + prose(4, 20))
    assert follow_up.ending.cached_tokens == 1 + 50 + 59
    assert engine.error(follow_up) < ROUNDING
