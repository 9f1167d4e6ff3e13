"""Finding fixed strings in text that arrives in pieces."""

import re
from bisect import bisect_left
from collections.abc import Iterable


class Markers:
    def __init__(self, markers: Iterable[str]) -> None:
        self._sorted = sorted(set(markers) - {""})
        self.longest = max(map(len, self._sorted), default=0)
        self._first = re.compile("|".join({re.escape(m[0]) for m in self._sorted}) or "(?!)")
        self._whole = re.compile("|".join(map(re.escape, reversed(self._sorted))) or "(?!)")

    def search(self, text: str, start: int = 0) -> re.Match[str] | None:
        """The first marker; of those that begin at one place, the longest."""
        return self._whole.search(text, start)

    def match(self, text: str, start: int) -> re.Match[str] | None:
        return self._whole.match(text, start)

    def undecided(self, text: str, start: int = 0) -> int:
        """Where the end of `text` begins that more text could still turn into a marker."""
        for first in self._first.finditer(text, max(start, len(text) - self.longest + 1)):
            if self.could_grow(text[first.start() :]):
                return first.start()
        return len(text)

    def could_grow(self, text: str) -> bool:
        """Whether `text` is the start of a longer marker."""
        at = bisect_left(self._sorted, text)
        return any(m != text and m.startswith(text) for m in self._sorted[at : at + 2])
