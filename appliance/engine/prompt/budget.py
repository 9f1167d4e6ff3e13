"""How much time and memory one rendering of a template may take."""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

# Each limit is a base, and a share for every character of the conversation.
_SECONDS, _SECONDS_PER_CHARACTER = 0.5, 4e-6
_LARGEST, _LARGEST_PER_CHARACTER = 2**20, 16
_TOTAL, _TOTAL_PER_CHARACTER = 2**26, 256
_ELEMENT = 16
_MAX_INTEGER_BITS = 1024
_STEPS_BETWEEN_CLOCK_READS = 64


class OverBudget(Exception):
    pass


class Budget:
    """Sizes are in characters. Time is this thread's own, so a busy machine fails no request."""

    def __init__(self, given: object) -> None:
        size = _weight(given, float("inf"))
        self._largest = _LARGEST + _LARGEST_PER_CHARACTER * size
        self._left = _TOTAL + _TOTAL_PER_CHARACTER * size
        self._deadline = time.thread_time() + _SECONDS + _SECONDS_PER_CHARACTER * size
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        if not self._steps % _STEPS_BETWEEN_CLOCK_READS and time.thread_time() > self._deadline:
            raise OverBudget("it takes too long")

    def spend(self, size: int) -> None:
        self._left -= size
        if size > self._largest or self._left < 0:
            raise OverBudget("it takes too much memory")
        self.step()

    def made(self, value: Any) -> Any:
        """Pay for a new value, but not for the older values that it holds."""
        if isinstance(value, str):
            self.spend(len(value))
        else:
            self.spend(_ELEMENT * len(value) if isinstance(value, list | tuple | dict) else 0)
        return value

    def printed(self, value: Any) -> Any:
        """Pay for a value and all that it holds, as if it were turned into text."""
        self.spend(len(value) if isinstance(value, str) else _weight(value, self._largest))
        return value

    def metered(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            self.step()
            yield value

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            bits = bits * right if operator == "**" else bits + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise OverBudget("it computes too large a number")
        elif operator == "%" and isinstance(left, str):
            self.before_text("format", left, list(right) if isinstance(right, tuple) else [right])
        elif operator == "*":
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(times, int) and isinstance(repeated, Collection):
                self.spend(max(times, 0) * _weight(repeated, self._largest))

    def before_text(self, operation: str, text: str, given: list[Any]) -> None:
        """Pay in advance for a string method whose result can dwarf what it is given."""
        size = _weight(given, self._largest)
        if operation == "replace":
            size += text.count(str(given[0])) * size
        elif operation == "join":
            size += len(text) * len(given[0])
        elif operation == "format":
            widths = [int(width) for width in re.findall(r"[%:][^%{}\s\d]{0,4}(\d+)", text)]
            if re.search(r"%[^%\s]{0,4}\*|:[^{}\s]{0,4}\{", text):
                widths += [int(v) for v in given if str(v).isdecimal()]
            size = (size + max(widths, default=0)) * (text.count("{") + text.count("%"))
        self.spend(size)


def _weight(value: object, limit: float) -> int:
    """About how long the value is as indented text. Counting stops past the limit."""
    total, depth, level = 0, 0, [value]
    while level:
        inner: list[object] = []
        for each in level:
            if isinstance(each, str):
                total += len(each)
            elif isinstance(each, Collection):
                inner += [*each, *each.values()] if isinstance(each, Mapping) else each
                total += len(each) * (_ELEMENT + depth)
            if total > limit:
                return total
        depth, level = depth + 4, inner
    return total
