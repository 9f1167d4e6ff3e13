"""From logits to a token. The draw depends only on the seed and the token's place in the answer."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from appliance.protocol.errors import Problem
from appliance.protocol.requests import ResponseRequest, Sampling

Logits = NDArray[np.float32]
Ids = NDArray[np.intp]

_DEFAULTS = Sampling(
    temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, typical_p=1.0, repeat_last_n=64
)
_METADATA_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}
_LEAST_GROUPS = 2048
_LEAST_FLOAT = np.finfo(np.float32).min
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
# Arrays, because numpy converts a Python number anew for each operation.
_STRIDE = np.array(0x9E3779B97F4A7C15, np.uint64)
_ROUNDS = [
    (np.array(shift, np.uint64), np.array(factor, np.uint64))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
]
_TO_FRACTION = np.array(math.nextafter(2**-64, 0))


def default_sampling(metadata: dict[str, str]) -> Sampling:
    """What the model's makers advise, where its file says so and the value is a sensible one."""
    values = _DEFAULTS.model_dump()
    for setting, name in _METADATA_NAMES.items():
        with suppress(KeyError, ValueError):
            advised = Sampling.model_validate(
                {setting: float(metadata[f"general.sampling.{name}"])}
            )
            values[setting] = getattr(advised, setting)
    return Sampling.model_validate(values)


class Sampler:
    """The order is bias, penalties, grammar, top-k, typical, top-p, min-p, temperature."""

    def __init__(self, request: ResponseRequest, defaults: Sampling, vocabulary_size: int) -> None:
        def setting(name: str, neutral: float) -> float:
            values = (getattr(request, name), getattr(defaults, name), neutral)
            return float(next(value for value in values if value is not None))

        self._temperature = setting("temperature", 1)
        self._top_k = int(setting("top_k", 0))
        self._top_p = setting("top_p", 1)
        self._min_p = setting("min_p", 0)
        self._typical_p = setting("typical_p", 1)
        self._repeat_penalty = setting("repeat_penalty", 1)
        self._repeat_last_n = int(setting("repeat_last_n", 0))
        self._presence = setting("presence_penalty", 0)
        self._frequency = setting("frequency_penalty", 0)
        self._seed = request.seed or 0
        self._biased = np.array([int(token) for token in request.logit_bias], np.intp)
        if (self._biased >= vocabulary_size).any():
            raise Problem(
                "invalid_request",
                f"logit_bias names the token {self._biased.max()}, and this model's ids end at "
                f"{vocabulary_size - 1}. Use the ids of this model's own tokenizer.",
                param="logit_bias",
            )
        biases = [bias if bias > -100 else -math.inf for bias in request.logit_bias.values()]
        self._biases = np.array(biases, np.float32)
        self._answered: Counter[int] = Counter()

    def draw(
        self, logits: Logits, tokens: list[int], prompt_length: int, mask: Callable[[Logits], None]
    ) -> int:
        """The token after `tokens`. It overwrites `logits`."""
        if len(self._biased):
            logits[self._biased] += self._biases
        self._penalise(logits, tokens, prompt_length)
        mask(logits)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise Problem(
                "invalid_output",
                "No token can come next: logit_bias bans all that the format allows, or the "
                "model's weights are damaged.",
            )
        if self._temperature == 0 or self._top_k == 1:
            return best
        ids, scores = self._candidates(logits, float(logits[best]))
        if len(ids) == 1:
            return int(ids[0])
        noise = _gumbel(self._seed, len(tokens) - prompt_length, ids)
        return int(ids[(scores + self._temperature * noise).argmax()])

    def _penalise(self, logits: Logits, tokens: list[int], prompt_length: int) -> None:
        if self._repeat_penalty != 1 and self._repeat_last_n:
            recent = [token for token in set(tokens[-self._repeat_last_n :]) if token >= 0]
            values = logits[recent]
            logits[recent] = values * self._repeat_penalty ** -np.sign(values)
        if self._presence or self._frequency:
            self._answered.update(tokens[prompt_length + self._answered.total() :])
            counts = np.fromiter(self._answered.values(), np.float32)
            logits[list(self._answered)] -= self._presence + self._frequency * counts

    def _candidates(self, logits: Logits, best: float) -> tuple[Ids, NDArray[np.float64]]:
        """The tokens that pass the filters, and their logits less the best one."""
        ids = _likeliest(logits, self._top_k or len(logits))
        scores = np.subtract(logits[ids], best, dtype=np.float64)
        if self._typical_p < 1:
            surprise = np.abs(scores - np.average(scores, weights=np.exp(scores)))
            order = surprise.argsort(kind="stable")
            kept = np.sort(order[: _enough(scores[order], self._typical_p)])
            ids, scores = ids[kept], scores[kept]
        count = _enough(scores, self._top_p) if self._top_p < 1 else len(ids)
        if self._min_p:
            count = min(count, int(np.count_nonzero(scores >= scores[0] + math.log(self._min_p))))
        return ids[:count], scores[:count]


def log_probabilities(logits: Logits, top: int) -> tuple[Logits, Ids]:
    """The model's own, before any setting has changed them, and the `top` likeliest tokens."""
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    np.maximum(shifted, _LEAST_LOGPROB, out=shifted)
    return shifted, _likeliest(shifted, top) if top else np.array([], np.intp)


def _likeliest(logits: Logits, count: int) -> Ids:
    """At most `count` of the possible tokens, the likeliest first."""
    least = _LEAST_FLOAT
    groups = max(_LEAST_GROUPS, 2 * count)
    if groups <= len(logits):
        # The best of that many groups reach this, and few others do, so few need sorting.
        bests = np.maximum.reduce(logits[: len(logits) - len(logits) % groups].reshape(-1, groups))
        bests.partition(-count)
        least = max(least, bests[-count])
    (ids,) = (logits >= least).nonzero()
    return ids[(-logits[ids]).argsort()[:count]]


def _enough(scores: NDArray[np.float64], share: float) -> int:
    """How many of the first tokens it takes to reach this share of their probability."""
    masses = np.add.accumulate(np.exp(scores))
    return int(masses.searchsorted(share * masses[-1])) + 1


def _gumbel(seed: int, place: int, ids: Ids) -> NDArray[np.float64]:
    """Noise whose sum with the logits peaks at each token with that token's probability.

    A token's noise does not depend on the other candidates, so the rounding in which batches of
    different sizes differ changes a draw only at a near-tie. The mixer is SplitMix64's.
    """
    key = int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, place), digest_size=8).digest())
    bits = ids.view(np.uint64) * _STRIDE + key
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    noise: NDArray[np.float64] = -np.log(-np.log(bits * _TO_FRACTION))
    return noise
