"""Makes up the next step from the running sequences, by what steps have cost."""

from dataclasses import dataclass, field
from itertools import accumulate

from appliance.engine.scheduling.costs import Costs
from appliance.engine.scheduling.drafts import Drafter
from appliance.engine.sequence import Sequence, Span

MOST_ANSWER_TOKENS = 64
"""In one step. It bounds the rows of logits."""
_DRAFTED_SIZES = (2, 4, 8, 12, 16, 24, 32, 48, MOST_ANSWER_TOKENS)
_LONGEST_DRAFT = 31
# Guessing has to beat not guessing by this factor, as both are estimates.
_MARGIN = 1.1
# More pending tokens than this are read like a prompt: a resumed answer, or a long forced text.
_LONGEST_RUN = 16
# A smaller chunk would spend its time fetching weights, and miss the tiled attention kernel.
_CHUNK_UNIT = 64
_CHUNK_SECONDS = 0.5
_SHARED_CHUNK_SECONDS = 0.12
# While a long prompt is read, answers get steps of their own for this share of its time.
_ANSWERS_SHARE = 0.25
_MOST_OVERTAKEN = 3
# Answers that alternate share this much time in a round: each change builds the graph anew.
_TURN_SECONDS = 0.1


@dataclass
class Piece:
    sequence: Sequence
    count: int
    """How many of its pending tokens are computed."""
    draft: list[int] = field(default_factory=list)
    """Guesses that follow them, for the model to confirm."""

    @property
    def size(self) -> int:
        return self.count + len(self.draft)


@dataclass
class Step:
    pieces: list[Piece]
    reads: bool = False
    """Whether it holds a chunk of a prompt."""
    image: Span | None = None
    """If set, the only piece is this image."""
    interruptible: bool = False
    """Whether an arrival or a cancellation may cut it short, and so waste it."""
    in_turns: bool = False
    """Whether it serves one answer while the others wait for their turn."""

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


@dataclass
class _Turns:
    drafter: Drafter | None
    served_at: int = 0
    overtaken: int = 0


class Planner:
    def __init__(self, costs: Costs, batch: int, rows: int, drafts: bool, turns: bool) -> None:
        """`batch` is the most tokens in a step, and `rows` the most in a step of answers.

        Without `turns`, answers always share their steps.
        """
        self._costs = costs
        self._batch = batch
        self._rows = rows
        self._drafts = drafts
        self._may_take_turns = turns
        self._turns: dict[Sequence, _Turns] = {}
        self._read_at: dict[str, int] = {}
        self._clock = 0
        self._answers_credit = 0.0
        self._interrupted = False
        self._turn_left = 0.0

    def forget(self, sequence: Sequence) -> None:
        self._turns.pop(sequence, None)

    def plan(self, running: list[Sequence], spare: int, depth: int) -> Step:
        """`running` is in order of arrival. `spare` cells are free once all pending are taken."""
        readers: list[Sequence] = []
        writers: list[Sequence] = []
        for each in running:
            if each not in self._turns:
                drafts = self._drafts and not each.repeatable
                self._turns[each] = _Turns(Drafter(each.tokens) if drafts else None)
            reads = each.computed < each.prompt_length or each.pending > _LONGEST_RUN
            (readers if reads else writers).append(each)
        if readers:
            step = self._read(readers, writers)
            first = step.pieces[0]
            if not writers or self._answers_credit <= 0 or first.count == first.sequence.pending:
                return step
        return self._write(writers, spare, depth)

    def note(self, step: Step, depth: int, seconds: float) -> None:
        """A step has run to its end."""
        self._clock += 1
        self._interrupted = False
        first = step.pieces[0].sequence
        if step.reads:
            self._read_at[first.owner] = self._clock
            self._answers_credit = _ANSWERS_SHARE * seconds
            for sequence, turns in self._turns.items():
                turns.overtaken += sequence.owner == first.owner
            if step.size >= _CHUNK_UNIT // 2 and not step.image:
                self._costs.note_chunk(step.size, seconds)
        else:
            self._answers_credit -= seconds
            self._turn_left -= seconds
            self._costs.note_step(step.size, depth, seconds)
        for piece in step.pieces:
            turns = self._turns[piece.sequence]
            turns.served_at, turns.overtaken = self._clock, 0

    def note_interruption(self) -> None:
        """The next step runs to its end, so that a stream of arrivals cannot starve a prompt."""
        self._interrupted = True

    def _next_reader(self, readers: list[Sequence]) -> Sequence:
        """Devices take turns. A device's shortest prompt goes first, at times its oldest."""
        shortest = min(
            readers, key=lambda each: (self._read_at.get(each.owner, 0), _distance(each))
        )
        oldest = next(each for each in readers if each.owner == shortest.owner)
        return oldest if self._turns[oldest].overtaken >= _MOST_OVERTAKEN else shortest

    def _read(self, readers: list[Sequence], writers: list[Sequence]) -> Step:
        first = self._next_reader(readers)
        image = first.image_ahead()
        if image and image.start == first.computed:
            return Step([Piece(first, image.cells)], reads=True, image=image)
        distance = _distance(first)
        is_long = distance * self._costs.prompt_token > _SHARED_CHUNK_SECONDS
        # One token of each answer rides along, at a fraction of the cost of a step of its own.
        riders = [Piece(writer, 1) for writer in writers]
        # A pause shows in an answer that flows. Those of a burst do better to start level.
        flowing = any(writer.computed > writer.prompt_length for writer in writers)
        seconds = _SHARED_CHUNK_SECONDS if flowing or (writers and is_long) else _CHUNK_SECONDS
        units = max(1, round(seconds / self._costs.prompt_token / _CHUNK_UNIT))
        size = min(units * _CHUNK_UNIT + len(riders), self._batch)
        room = size - len(riders)
        if distance <= min(room + _CHUNK_UNIT // 2, self._batch - len(riders)):
            room = max(room, distance)  # A small remainder would cost a step of its own.
        pieces = [Piece(first, min(room, distance))]
        room -= pieces[0].count
        # A short prompt must not wait for a much longer one that would fit in its step.
        longest = max(2 * pieces[0].count, _SHARED_CHUNK_SECONDS / self._costs.prompt_token)
        for other in sorted(readers, key=_distance):
            if other is not first and 0 < _distance(other) == other.pending <= min(room, longest):
                pieces.append(Piece(other, other.pending))
                room -= other.pending
        lengthy = pieces[0].count >= _CHUNK_UNIT
        interruptible = lengthy and not writers and not self._interrupted
        return Step(pieces + riders, reads=True, interruptible=interruptible)

    def _write(self, writers: list[Sequence], spare: int, depth: int) -> Step:
        """All of them in one step, or one at a time: whichever gives more tokens a second."""
        drafts = {writer: self._draft(writer, spare) for writer in writers}
        together, tokens, seconds = self._best(drafts, spare, depth)
        if len(writers) == 1 or not self._may_take_turns:
            return together
        alone = {each: self._best({each: drafts[each]}, spare, depth) for each in writers}
        tokens_alone = sum(option[1] for option in alone.values())
        seconds_alone = sum(option[2] for option in alone.values())
        if tokens / seconds >= tokens_alone / seconds_alone:
            return together
        by_last_step = sorted(writers, key=lambda each: self._turns[each].served_at)
        writer = by_last_step[-1]
        if self._turn_left <= 0:
            writer, self._turn_left = by_last_step[0], _TURN_SECONDS / len(writers)
        return Step(alone[writer][0].pieces, in_turns=True)

    def _draft(self, writer: Sequence, spare: int) -> list[tuple[int, float]]:
        drafter = self._turns[writer].drafter
        most = min(_LONGEST_DRAFT, spare, writer.limit - len(writer.tokens) - 1)
        return drafter.draft(most) if drafter and most > 0 else []

    def _best(
        self, drafts: dict[Sequence, list[tuple[int, float]]], spare: int, depth: int
    ) -> tuple[Step, float, float]:
        """The fastest step in which each takes part, the tokens expected of it, and its seconds.

        Beyond one token each, it may take forced tokens, which are certain, and then guesses.
        """
        extras: list[tuple[float, Sequence, int | None]] = []
        for writer in drafts:
            extras += [(1.0, writer, None)] * (writer.pending - 1)
        least = len(drafts)
        pieces = {writer: Piece(writer, 1) for writer in drafts}
        if not extras and not any(drafts.values()):
            return Step(list(pieces.values())), least, self._costs.step(least, depth)
        certain = min(least + len(extras), self._rows)
        guesses = [(p, writer, token) for writer, draft in drafts.items() for token, p in draft]
        extras += sorted(guesses, key=lambda guess: -guess[0])[:spare]
        expected = list(accumulate((extra[0] for extra in extras), initial=float(least)))

        def rate(size: int) -> float:
            margin = _MARGIN if size > certain else 1
            return expected[size - least] / self._costs.step(size, depth, least) / margin

        most = min(least + len(extras), self._rows)
        sizes = [size for size in _DRAFTED_SIZES if certain < size <= most]
        if not any(writer.repeatable for writer in drafts):
            sizes.append(least)
        size = max((certain, *sizes), key=rate)
        for _, writer, token in extras[: size - least]:
            if token is None:
                pieces[writer].count += 1
            else:
                pieces[writer].draft.append(token)
        seconds = self._costs.step(size, depth, least)
        return Step(list(pieces.values())), expected[size - least], seconds


def _distance(reader: Sequence) -> int:
    """The tokens up to its next stop, its next image or its end. At an image, that image's."""
    ends = [len(reader.tokens), *(stop for stop in reader.stops if stop > reader.computed)]
    if image := reader.image_ahead():
        if image.start == reader.computed:
            return image.cells
        ends.append(image.start)
    return min(ends) - reader.computed
