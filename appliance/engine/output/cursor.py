"""Reading text that is still being written.

A reading is a generator that yields when it needs more text. It never decides on what more text
could change, so whatever is built from readings gives one result however the text is cut.
"""

import re
from collections.abc import Generator
from functools import lru_cache
from typing import TypeVar

from appliance.engine.output.markers import Markers

T = TypeVar("T")
Reading = Generator[None, None, T]

SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what it began like."""


class CutShort(Exception):
    """A limit ended the text before the reading could decide."""


@lru_cache(maxsize=512)
def markers(*texts: str) -> Markers:
    """For the fixed markers of families. A request's own words do not belong in this cache."""
    return Markers(texts)


class Cursor:
    def __init__(self) -> None:
        # Text that was read moves to `_past`, so that adding a piece never copies much.
        self._past: list[str] = []
        self._base = 0
        self._text = ""
        self._at = 0
        self._ended = False
        self._cut = False

    def add(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
        self._base += self._at
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self, cut: bool) -> None:
        self._ended = True
        self._cut = cut

    @property
    def position(self) -> int:
        return self._base + self._at

    def move(self, position: int) -> None:
        """Go to a position that was reached before."""
        pieces = [self._text]
        while position < self._base:
            pieces.append(self._past.pop())
            self._base -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._at = position - self._base

    def rest(self) -> str:
        """Take all the text that there is."""
        return self._step(len(self._text))

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text):
            if not (yield from self._more()):
                return True
        return False

    def character(self) -> Reading[str]:
        """The next one, or an empty string at the end."""
        return "" if (yield from self.at_end()) else self._step(self._at + 1)

    def take(self, choices: Markers) -> Reading[str]:
        """The longest of `choices` that stands here, or an empty string."""
        while choices.could_grow(self._text[self._at : self._at + choices.longest]):
            if not (yield from self._more()):
                break
        found = choices.match(self._text, self._at)
        return self._step(found.end()) if found else ""

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The run of characters that stands here. The pattern is a class with a star."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            pieces.append(self._step(found.end() if found else self._at))
            if self._at < len(self._text) or not (yield from self._more()):
                return "".join(pieces)

    def advance(self, stops: Markers) -> Reading[tuple[str, str]]:
        """Some text, or else the one of `stops` that stands here. Both are empty at the end."""
        while True:
            whole = self._ended and not self._cut
            sure = len(self._text) if whole else stops.undecided(self._text, self._at)
            found = stops.search(self._text, self._at)
            if found and found.start() == self._at < sure:
                return "", self._step(found.end())
            if self._at < sure:
                return self._step(min(sure, found.start()) if found else sure), ""
            if not (yield from self._more()):
                return "", ""

    def until(self, stops: Markers) -> Reading[tuple[str, str]]:
        """The text up to the next of `stops`, and that one, which must come."""
        pieces: list[str] = []
        while True:
            text, stop = yield from self.advance(stops)
            if stop:
                return "".join(pieces), stop
            if not text:
                raise Malformed
            pieces.append(text)

    def skip(self, word: str) -> Reading[bool]:
        """Pass whitespace and `word`, or else stay."""
        start = self.position
        yield from self.run(SPACE)
        if (yield from self.take(markers(word))):
            return True
        self.move(start)
        return False

    def expect(self, word: str) -> Reading[None]:
        if not (yield from self.skip(word)):
            raise Malformed

    def _step(self, to: int) -> str:
        text = self._text[self._at : to]
        self._at = to
        return text

    def _more(self) -> Reading[bool]:
        """Wait for a change. False if none can come."""
        if self._cut:
            raise CutShort
        if self._ended:
            return False
        yield
        return True
