"""What steps have cost on this model and machine.

Cost is far from linear in a step's size, and its shape differs by processor and quantisation, so
every size is measured. What is unknown or long unmeasured is guessed low, and so gets tried.
"""

from dataclasses import dataclass

_OPTIMISM = 0.4
"""A step n times as large is hoped to cost n to this power times as much."""
_WEIGHT = 0.25
_OUTLIER = 1.5


@dataclass
class _Average:
    seconds: float
    seen_at: int = 0
    samples: int = 1

    def add(self, seconds: float) -> None:
        """Other programs only ever add time, so a low sample is believed at once."""
        if seconds * _OUTLIER < self.seconds:
            self.seconds = seconds
        else:
            self.seconds += _WEIGHT * (min(seconds, self.seconds * _OUTLIER) - self.seconds)
        self.samples += 1


class Costs:
    def __init__(self, one_token: float) -> None:
        """`one_token` is the time of a step of one token in an empty cache."""
        self._steps: dict[tuple[int, int], _Average] = {(0, 1): _Average(one_token)}
        self._reading = _Average(one_token)
        self._clock = 0

    @property
    def prompt_token(self) -> float:
        """Seconds for each token of a chunk, lately."""
        return self._reading.seconds

    def note_chunk(self, size: int, seconds: float) -> None:
        self._reading.add(seconds / size)

    def note_step(self, size: int, depth: int, seconds: float) -> None:
        self._clock += 1
        key = (_band(depth), size)
        if key in self._steps:
            self._steps[key].add(seconds)
        else:
            self._steps[key] = _Average(seconds)
        self._steps[key].seen_at = self._clock

    def step(self, size: int, depth: int, answers: int = 1) -> float:
        """Seconds for this many tokens of these `answers`, with `depth` cells to attend to."""
        band = _band(depth)
        known = self._nearest(size, band)
        if known is None:
            smaller = next(n for n in range(size - 1, 0, -1) if self._nearest(n, band))
            return self._hope(size, smaller, depth)
        # The more samples agree, the longer they are trusted.
        patience = min(200 * known.samples**2, 5000)
        faded = known.seconds / (1 + (self._clock - known.seen_at) / patience)
        smaller = answers if answers < size else 1
        hope = self._hope(size, smaller, depth) if size > 1 else known.seconds / 2
        return max(faded, min(known.seconds, hope))

    def _hope(self, size: int, smaller: int, depth: int) -> float:
        """No token is cheaper than a prompt's, and none can hide in a step that tokens fill."""
        token = self._reading.seconds if self._reading.samples > 1 else 0
        known = self.step(smaller, depth)
        filled = 2 * smaller * token > known
        least = known + (size - smaller) * token if filled else size * token
        return max(least, float(known * (size / smaller) ** _OPTIMISM))

    def _nearest(self, size: int, band: int) -> _Average | None:
        """At this depth or, failing that, a lesser one."""
        found = (self._steps.get((each, size)) for each in range(band, -1, -1))
        return next(filter(None, found), None)


def _band(depth: int) -> int:
    return (depth // 512).bit_length()
