"""The parser's results, without the whitespace that only sets markers apart."""

from collections.abc import Iterable
from dataclasses import dataclass

from appliance.engine.output.calls import Call


@dataclass(frozen=True)
class Thought:
    text: str


Piece = str | Thought | Call


class _Trimmer:
    """Passes text on, but holds padding at its end, and whitespace at its start."""

    def __init__(self, padding: str, begun: bool) -> None:
        self._padding = padding
        self.begun = begun
        self.held: list[str] = []

    def feed(self, text: str) -> str:
        body = text.rstrip(self._padding)
        if not (body if self.begun else body.strip()):
            self.held.append(text)
            return ""
        passed = "".join(self.held) + body
        self.held = [text[len(body) :]]
        if not self.begun:
            passed = passed.lstrip(self._padding)
        self.begun = True
        return passed


class Pieces:
    def __init__(self, padding: str, begun: bool) -> None:
        """`begun`: whitespace at the start is part of the answer."""
        self._answer = _Trimmer(padding, begun)
        self._reasoning = _Trimmer("\n", False)
        self._ready: list[Piece] = []
        # The whitespace since the last call, while nothing else has followed that call.
        self._after_call: list[str] | None = None

    @property
    def answered(self) -> bool:
        return self._answer.begun

    @property
    def reasoned(self) -> bool:
        return self._reasoning.begun

    @property
    def just_called(self) -> bool:
        return self._after_call is not None

    def answer(self, text: str) -> None:
        if self._after_call is not None:
            self._after_call.append(text)
            if not text.strip():
                return
            text, self._after_call = "".join(self._after_call), None
        if text := self._answer.feed(text):
            self._ready.append(text)

    def reason(self, text: str) -> None:
        if text := self._reasoning.feed(text):
            self._ready.append(Thought(text))

    def boundary(self) -> None:
        """Reasoning begins or ends here."""
        if not self.answered:
            self._answer.held.clear()

    def call(self, calls: Iterable[Call]) -> None:
        self.boundary()
        self._ready.extend(calls)
        self._after_call = []

    def finish(self) -> None:
        if self._after_call is None and (text := "".join(self._answer.held)):
            self._ready.append(text)

    def take(self) -> list[Piece]:
        ready, self._ready = self._ready, []
        return ready
