"""One job's way from token ids to deltas."""

import codecs
import json

import numpy as np
from numpy.typing import NDArray

from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.output.calls import Call
from appliance.engine.output.constraint import Constraint
from appliance.engine.output.demands import Rulebook
from appliance.engine.output.parser import Parser
from appliance.engine.output.pieces import Piece, Thought
from appliance.engine.output.stops import StopStrings
from appliance.protocol.base import new_id
from appliance.protocol.events import Delta, ReasoningDelta, TextDelta, ToolCalled
from appliance.protocol.items import ToolCall
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import StopReason


class Answer:
    """The deltas depend only on the tokens, so a job resumes by accepting its tokens again.

    `mask`, `accept` and `finish` may raise `invalid_output`.
    """

    def __init__(
        self,
        request: ResponseRequest,
        vocabulary: Vocabulary,
        hidden: frozenset[int],
        parser: Parser,
        rulebook: Rulebook | None,
    ) -> None:
        """The `hidden` tokens have no text."""
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = parser
        self._stops = StopStrings(request.stop_strings)
        self._rulebook = rulebook
        self._constraint = Constraint(rulebook.grammar) if rulebook else None
        self._parallel = request.may_call_several
        self._text: list[str] = []
        self._called = False
        self._closed = False
        self.stopped = False
        """No token may follow: there was an end token or a stop string, or the grammar is done."""
        self.reasoning_tokens = 0
        self.in_text = False
        """Whether the last token was answer text. Its characters may come in a later delta."""

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logits of the tokens that may not come next to minus infinity."""
        if self._constraint:
            self._constraint.mask(logits)

    def forced(self) -> list[int]:
        """The tokens that must come next. Each is still to be passed to `accept`."""
        return self._constraint.forced() if self._constraint and not self.stopped else []

    def accept(self, token: int) -> list[Delta]:
        """Take the next token, an end token too."""
        self.in_text = False
        if token in self._vocabulary.end_tokens:
            self.stopped = True
            return []
        if self._constraint:
            self._constraint.accept(token)
        if token in self._hidden:
            return []
        parser = self._parser
        reasoned, marked = parser.in_reasoning, parser.in_markup
        pieces = parser.feed(self._characters.decode(self._vocabulary.piece(token)))
        reasoned |= parser.in_reasoning
        self.reasoning_tokens += reasoned
        self.in_text = not (reasoned or marked or parser.in_markup) or str in map(type, pieces)
        deltas = self._deltas(pieces)
        self.stopped = self._closed or bool(self._constraint and self._constraint.complete)
        return deltas

    def finish(self, cut: bool) -> tuple[list[Delta], StopReason]:
        """Deliver what was held back. `cut` says that a limit ended the answer."""
        cut = cut and not self.stopped
        # Half a character at a limit is left out; anywhere else it is the model's fault, and shows.
        pieces = self._parser.feed(self._characters.decode(b"", final=not cut))
        deltas = self._deltas(pieces + self._parser.finish(cut)) + self._say(self._stops.flush())
        if cut and not self._closed:
            return deltas, "length"
        if self._called:
            return deltas, "tool_calls"
        if self._rulebook:
            self._rulebook.check_answer("".join(self._text))
        return deltas, "stop"

    def _deltas(self, pieces: list[Piece]) -> list[Delta]:
        deltas: list[Delta] = []
        for piece in pieces:
            if self._closed:
                break
            if isinstance(piece, Thought):
                deltas.append(ReasoningDelta(delta=piece.text))
            elif isinstance(piece, Call):
                deltas += [*self._say(self._stops.flush()), self._call(piece)]
            else:
                deltas += self._say(self._stops.feed(piece))
                self._closed = self._stops.found
        return deltas

    def _say(self, text: str) -> list[Delta]:
        self._text.append(text)
        return [TextDelta(delta=text)] if text else []

    def _call(self, call: Call) -> ToolCalled:
        if self._rulebook:
            self._rulebook.check_call(call)
        self._called = True
        self._closed = not self._parallel
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return ToolCalled(call=ToolCall(id=new_id("call"), name=call.name, arguments=arguments))
