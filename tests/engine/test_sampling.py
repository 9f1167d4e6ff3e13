import numpy as np
import pytest

from appliance.engine.sampling import Sampler, _likeliest, default_sampling
from appliance.protocol.errors import Problem
from appliance.protocol.requests import ResponseRequest, Sampling

CHANCES = np.array([0.05, 0.4, 0.02, 0.25, 0.13, 0.15])


def sampler(**settings):
    return Sampler(ResponseRequest(model="m", input="", **settings), Sampling(), len(CHANCES))


def draw(one, tokens, prompt_length=0, shift=0):
    logits = np.log(CHANCES).astype(np.float32) + shift
    return one.draw(logits, tokens, prompt_length, lambda logits: None)


def frequencies(draws=1500, **settings):
    one = sampler(seed=7, **settings)
    drawn = [draw(one, [], -place) for place in range(draws)]
    return np.bincount(drawn, minlength=len(CHANCES)) / draws


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_tokens_are_drawn_with_their_probabilities(temperature):
    expected = CHANCES ** (1 / temperature)
    assert frequencies(temperature=temperature) == pytest.approx(
        expected / expected.sum(), abs=0.035
    )


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"temperature": 0}, {1}),
        ({"top_k": 3}, {1, 3, 5}),
        ({"top_p": 0.6}, {1, 3}),
        ({"top_p": 0}, {1}),
        ({"min_p": 0.3}, {1, 3, 4, 5}),
        ({"min_p": 1}, {1}),
        ({"typical_p": 0.3}, {3, 5}),
        ({"top_k": 2, "logit_bias": {"1": -100, "2": 5}}, {2, 3}),
    ],
)
def test_each_filter_keeps_the_tokens_that_it_is_defined_to(settings, kept):
    assert set(np.flatnonzero(frequencies(150, **settings))) == kept


def test_a_draw_depends_only_on_the_seed_and_the_place():
    used = sampler(seed=1)
    forwards = [draw(used, [0] * place) for place in range(30)]
    assert forwards == [draw(sampler(seed=1), [2] * (9 + place), 9) for place in range(30)]
    assert forwards != [draw(sampler(seed=-1), [0] * place) for place in range(30)]


@pytest.mark.parametrize("shift", [0, 2])
def test_the_repeat_penalty_looks_at_the_latest_tokens_of_prompt_and_answer(shift):
    one = sampler(temperature=0, repeat_penalty=2, repeat_last_n=2)
    assert draw(one, [1, -9], 2, shift) == 3
    assert draw(one, [1, 0, 0], 2, shift) == 1


def test_presence_and_frequency_count_only_the_answer():
    assert draw(sampler(temperature=0, presence_penalty=0.5), [1, 1], 2) == 1
    assert draw(sampler(temperature=0, presence_penalty=0.5), [1, 1], 1) == 3
    assert draw(sampler(temperature=0, presence_penalty=0.3), [1, 1]) == 1
    assert draw(sampler(temperature=0, frequency_penalty=0.3), [1, 1]) == 3


def test_a_bias_for_a_token_that_the_model_lacks_is_refused():
    with pytest.raises(Problem, match="ids end at 5"):
        sampler(logit_bias={"6": 1})


def test_a_models_own_advice_is_taken_where_it_is_sensible():
    advice = {"temp": "0.600000", "top_k": "20", "top_p": "7", "min_p": "many"}
    defaults = default_sampling({f"general.sampling.{key}": text for key, text in advice.items()})
    assert (defaults.temperature, defaults.top_k) == (0.6, 20)
    assert (defaults.top_p, defaults.min_p) == (0.95, 0.05)


@pytest.mark.parametrize("size", [100, 2048, 49_153])
@pytest.mark.parametrize("top", [1, 20])
@pytest.mark.parametrize("banned", [0, 0.9, 0.9999])
def test_the_likeliest_tokens_are_those_that_sorting_all_of_them_gives(size, top, banned):
    chance = np.random.default_rng(size)
    logits = chance.normal(0, 3, size).astype(np.float32)
    logits[chance.random(size) < banned] = -np.inf
    logits[-1] = 20
    expected = [token for token in (-logits).argsort()[:top] if logits[token] > -np.inf]
    assert _likeliest(logits, top).tolist() == expected
