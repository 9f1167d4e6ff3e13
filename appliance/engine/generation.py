"""One job: its tokens, how the next is drawn, and what is still to be sent.

The records of a job, joined, are a fingerprint and then its token ids. Text is no record, because
tokenising it again may give other ids.
"""

import hashlib
from array import array

from pydantic_core import to_json

from appliance.engine.messages import Ending, Failed, Output
from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.output import Answer
from appliance.engine.pipe import failure
from appliance.engine.prompt import Prompt
from appliance.engine.sampling import Logits, Sampler, log_probabilities
from appliance.engine.sequence import Sequence
from appliance.protocol.errors import Problem
from appliance.protocol.events import Delta, TextDelta, ToolCalled
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Logprob, StopReason, TokenLogprob

# In a record, it says that the answer's last deltas have been sent too.
_ENDED = -1


class Generation:
    def __init__(
        self,
        job: int,
        sequence: Sequence,
        request: ResponseRequest,
        prompt: Prompt,
        answer: Answer,
        sampler: Sampler,
        vocabulary: Vocabulary,
    ) -> None:
        self.job = job
        self.sequence = sequence
        self.images = {image.start: image for image in prompt.images}
        self.stop_reason: StopReason | None = None
        self.failure: Failed | None = None
        self._has_spoken = False
        self._top_logprobs = request.logprobs
        self._answer = answer
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._deltas: list[Delta] = []
        self._logprobs: list[Logprob] = []
        self._header = b""
        self._recorded = self._recordable = sequence.prompt_length

    def start(self, model: bytes, records: bytes) -> None:
        """Replay the records, if any. `model` stands for the weights."""
        fingerprint = hashlib.blake2b(
            model + array("i", self.sequence.tokens).tobytes(), digest_size=16
        ).digest()
        if not records:
            self._header = fingerprint
        elif records.startswith(fingerprint):
            self._replay(array("i", records[len(fingerprint) :]).tolist())
        else:
            raise Problem(
                "model_changed",
                "The model's file or template has changed since this answer began, so it cannot "
                "be continued. Send the request again.",
            )
        self._go_on()

    def advance(self, logits: Logits) -> None:
        """Draw a token from `logits`, which it overwrites, and take those forced after it."""
        try:
            self._advance(logits)
        except Exception as error:  # What one answer's parser or grammar does must harm no other.
            self.failure = failure(error, self.job)

    def _advance(self, logits: Logits) -> None:
        top = self._top_logprobs
        reported = None if top is None else log_probabilities(logits, top)
        sequence = self.sequence
        token = self._sampler.draw(
            logits, sequence.tokens, sequence.prompt_length, self._answer.mask
        )
        deltas = self._accept(token)
        if reported and self._answer.in_text:
            values, likeliest = reported
            others = [self._logprob(int(each), values) for each in likeliest]
            self._logprobs.append(
                Logprob(**vars(self._logprob(token, values)), top_logprobs=others)
            )
        self._collect(deltas)
        self._go_on()

    @property
    def is_over(self) -> bool:
        return bool(self.stop_reason or self.failure)

    @property
    def has_first_words(self) -> bool:
        return bool(self._deltas) and not self._has_spoken

    def take_output(self) -> Output | None:
        sequence = self.sequence
        tokens = sequence.tokens[self._recorded : self._recordable]
        ending = None
        if self.stop_reason:
            tokens = [*sequence.tokens[self._recorded :], _ENDED]
            ending = Ending(
                self.stop_reason,
                input_tokens=sequence.prompt_length,
                cached_tokens=sequence.cached or 0,
                output_tokens=len(sequence.tokens) - sequence.prompt_length,
                reasoning_tokens=self._answer.reasoning_tokens,
            )
        elif not tokens:
            return None
        record = self._header + array("i", tokens).tobytes()
        output = Output(self.job, to_json(self._deltas), record, ending)
        self._has_spoken |= bool(self._deltas)
        self._header, self._deltas, self._recorded = b"", [], self._recordable
        return output

    def _replay(self, tokens: list[int]) -> None:
        for token in tokens:
            if token != _ENDED:
                self._accept(token)
        self._recorded = self._recordable = len(self.sequence.tokens)
        if _ENDED in tokens:
            self.stop_reason = self._answer.finish(cut=not self._answer.stopped)[1]

    def _go_on(self) -> None:
        """Take the tokens that the grammar forces, and end the answer if it is over."""
        # A forced token has no logits, and so no log-probability.
        while (
            self._top_logprobs is None
            and not self._is_complete
            and (forced := self._answer.forced())
        ):
            for token in forced:
                if not self._is_complete:
                    self._collect(self._accept(token))
        if self._is_complete and not self.stop_reason:
            deltas, self.stop_reason = self._answer.finish(cut=not self._answer.stopped)
            self._collect(deltas)

    @property
    def _is_complete(self) -> bool:
        full = len(self.sequence.tokens) >= self.sequence.limit
        return full or self._answer.stopped or self.stop_reason is not None

    def _accept(self, token: int) -> list[Delta]:
        self.sequence.tokens.append(token)
        return self._answer.accept(token)

    def _collect(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if isinstance(delta, TextDelta) and self._top_logprobs is not None:
                delta.logprobs = self._logprobs
            self._logprobs = []
            if not (self._deltas and _join(self._deltas[-1], delta)):
                self._deltas.append(delta)
        # Replay gives no log-probabilities, so a token is recorded only once its own has gone out.
        if not self._logprobs:
            self._recordable = len(self.sequence.tokens)

    def _logprob(self, token: int, values: Logits) -> TokenLogprob:
        piece = self._vocabulary.piece(token)
        return TokenLogprob(
            token=piece.decode(errors="replace"), bytes=list(piece), logprob=float(values[token])
        )


def _join(last: Delta, delta: Delta) -> bool:
    """Extend `last` if both are text of one kind: every event costs the gateway and the client."""
    if isinstance(last, ToolCalled) or isinstance(delta, ToolCalled) or last.type != delta.type:
        return False
    last.delta += delta.delta
    if isinstance(last, TextDelta) and isinstance(delta, TextDelta) and delta.logprobs:
        last.logprobs = [*(last.logprobs or []), *delta.logprobs]
    return True
