"""How many threads a step gets while other programs want the same cores.

A step's threads spin for each other hundreds of times. One that has to share its core holds up all
the rest, which makes a step many times slower than it would be with a thread fewer.
"""

# This many cores may go to others all the time: the gateway's share, and the error of measuring.
_TOLERATED_CORES = 0.3
# Seconds that each thread may lose beyond that, in a burst.
_TOLERATED_SECONDS = 0.1
# Threads that rest sleep through the start of the next step, in which its graph is built.
_BUILDING_SECONDS = 0.005
# Trying all the threads again may cost this share of the time.
_TRYING = 0.05
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 60


class Threads:
    def __init__(self, most: int) -> None:
        self._most = self._count = most
        self._lost = 0.0
        self._retry_at = 0.0

    def count(self, now: float) -> int:
        if now >= self._retry_at:
            self._count = self._most
        return self._count

    def note(self, now: float, seconds: float, processor_seconds: float, rested: bool) -> None:
        """A step has ended. Since its threads spin, time that they did not use was withheld."""
        if self._count == 1:
            return
        expected = (self._count - _TOLERATED_CORES) * (seconds - rested * _BUILDING_SECONDS)
        self._lost = max(0, self._lost + expected - processor_seconds)
        if self._lost > _TOLERATED_SECONDS * self._count:
            self._count = max(1, min(self._count - 1, int(processor_seconds / seconds)))
            self._retry_at = now + min(max(self._lost / _TRYING, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._lost = 0
