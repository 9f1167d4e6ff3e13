"""Guesses a sequence's next tokens from where its last ones stood before."""

from array import array

_WIDTH = array("i").itemsize
_SEARCHED = (2, 4, 8)
# At first, the chance that a guess is right after a match of 2, 3-4, 5-8, 9-16 and more tokens.
_PRIORS = (0.3, 0.6, 0.85, 0.9, 0.98)
_WEIGHT = 1 / 32


class Drafter:
    """It scores its guess for every token, drafted or not, so learning costs no step."""

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._tokens = tokens
        self._text = bytearray(array("i", tokens))
        self._chances = list(_PRIORS)
        self._source = 0
        self._matched = 0

    def draft(self, most: int) -> list[tuple[int, float]]:
        """Tokens, each with the chance that it and all before it are right."""
        self._catch_up()
        guesses: list[tuple[int, float]] = []
        chance = 1.0
        if self._matched:
            for ahead, token in enumerate(self._tokens[self._source : self._source + most]):
                chance *= self._chances[_grade(self._matched + ahead)]
                if token < 0 or chance < 0.1:  # A negative one is a cell of an image.
                    break
                guesses.append((token, chance))
        return guesses

    def _catch_up(self) -> None:
        for token in self._tokens[len(self._text) // _WIDTH :]:
            self._text += array("i", [token])
            right = bool(self._matched) and self._tokens[self._source] == token
            if self._matched:
                grade = _grade(self._matched)
                self._chances[grade] += _WEIGHT * (right - self._chances[grade])
            if right:
                self._source += 1
                self._matched += 1
            else:
                self._search()

    def _search(self) -> None:
        self._matched = 0
        for length in _SEARCHED:
            wanted = self._text[-length * _WIDTH :]
            start = self._text.rfind(wanted, 0, -_WIDTH)
            while start > 0 and start % _WIDTH:
                start = self._text.rfind(wanted, 0, start + len(wanted) - 1)
            if start < 0:
                return
            self._source, self._matched = start // _WIDTH + length, length


def _grade(matched: int) -> int:
    return min((matched - 1).bit_length(), len(_PRIORS)) - 1
