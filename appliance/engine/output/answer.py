"""One job's way from token ids to deltas."""

import codecs

import numpy as np
from numpy.typing import NDArray

from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.output.stops import StopStrings
from appliance.protocol.events import Delta, TextDelta
from appliance.protocol.responses import StopReason


class Answer:
    """The deltas depend only on the tokens, so a job resumes by accepting its tokens again."""

    def __init__(self, vocabulary: Vocabulary, stops: list[str]) -> None:
        self._vocabulary = vocabulary
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(stops)
        self.stopped = False
        """No token may follow: there was an end token or a stop string, or the grammar is done."""
        self.reasoning_tokens = 0
        self.in_text = False
        """Whether the last token was answer text. Its characters may come in a later delta."""

    @property
    def constrained(self) -> bool:
        """Whether `mask` and `forced` have any effect on the next token."""
        return False

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logits of the tokens that may not come next to minus infinity."""

    def forced(self) -> list[int]:
        """The tokens that must come next. Each is still to be passed to `accept`."""
        return []

    def accept(self, token: int) -> list[Delta]:
        """Take the next token, an end token too."""
        self.in_text = token not in self._vocabulary.end_tokens
        if not self.in_text:
            self.stopped = True
            return []
        text = self._stops.feed(self._characters.decode(self._vocabulary.piece(token)))
        self.stopped = self._stops.found
        return [TextDelta(delta=text)] if text else []

    def finish(self, cut: bool) -> tuple[list[Delta], StopReason]:
        """Deliver what was held back. `cut` says that a limit ended the answer."""
        text = self._stops.flush()
        return [TextDelta(delta=text)] if text else [], "length" if cut else "stop"
