"""Runs a chat model's jobs: asks the scheduler for a step, computes it, and draws the tokens."""

import time
from collections.abc import Callable

import numpy as np

from appliance.engine import messages
from appliance.engine.cache.archive import Archive
from appliance.engine.cache.live import Cache
from appliance.engine.cache.upkeep import Upkeep
from appliance.engine.generation import Generation
from appliance.engine.messages import Message
from appliance.engine.native.context import Context
from appliance.engine.pipe import failure
from appliance.engine.scheduling.planner import Piece, Planner, Step
from appliance.engine.scheduling.scheduler import Scheduler
from appliance.engine.sequence import Sequence

# Each sending wakes the gateway and a client, which take a core from the step on a small box.
_SENDING_INTERVAL, _INTERVAL_AN_ANSWER, _LONGEST_INTERVAL = 0.04, 0.015, 0.1


class Generator:
    def __init__(
        self,
        context: Context,
        planner: Planner,
        parking_bytes: int,
        send: Callable[..., None],
        forget_texts: Callable[[], None],
    ) -> None:
        self._context = context
        self._planner = planner
        self._send = send
        self._forget_texts = forget_texts
        self._cache = Cache(context, Archive(send), parking_bytes)
        self._upkeep = Upkeep(self._cache)
        self._scheduler = Scheduler(self._cache, planner)
        self._generations: dict[Sequence, Generation] = {}
        self._ended: list[Message] = []
        self._sent_at = 0.0

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence] = generation
        self._scheduler.add(generation.sequence)
        self._end_if_over(generation)

    def handle(self, message: Message) -> None:
        match message:
            case messages.Cancel(job=job):
                for generation in [each for each in self._generations.values() if each.job == job]:
                    self._remove(generation)
            case messages.Forget(owner=owner):
                self._cache.forget(owner)
                self._forget_texts()
            case messages.Stop():
                self._flush()
                for generation in list(self._generations.values()):
                    self._remove(generation)
                self._upkeep.save_all()
            case messages.Catalog(entries=entries):
                self._upkeep.open(entries)
            case messages.Read(key=key):
                self._cache.archive.read(key)
            case messages.Settled(key=key, stored=stored, dropped=dropped):
                self._cache.archive.settle(key, stored, dropped)
            case messages.Chunk(data=data):
                self._upkeep.receive(message)
                if not data:
                    self._scheduler.reconsider()

    def work(self) -> float | None:
        """Do one step. Returns how long the caller may wait for a message: None is for ever."""
        while ready := self._scheduler.admit():
            for sequence in ready:
                logits = self._cache.busy[sequence].contents.logits
                assert logits
                self._generations[sequence].advance(np.frombuffer(logits, np.float32).copy())
                self._end_if_over(self._generations[sequence])
        self._flush_if_due()
        step = self._scheduler.plan()
        if step is None or step.reads:
            self._flush()
        if step is None:
            self._context.rest()
            return self._upkeep.work()
        if step.image:
            self._read_image(step)
        else:
            self._compute(step)
        self._flush_if_due()
        return 0

    def _compute(self, step: Step) -> None:
        rows = []
        for piece in step.pieces:
            sequence = piece.sequence
            tokens = sequence.tokens[sequence.computed : sequence.computed + piece.count]
            outputs = len(piece.draft) + 1 if piece.count == sequence.pending else 0
            slot, position = self._place(sequence)
            rows.append(self._context.add(slot, position, tokens + piece.draft, outputs))
        if not self._context.compute(step.interruptible, step.in_turns):
            self._planner.note_interruption()
            return
        self._scheduler.note(step, self._context.seconds)
        for piece, last_row in zip(step.pieces, rows, strict=True):
            self._advance(piece, last_row - len(piece.draft))

    def _advance(self, piece: Piece, row: int) -> None:
        """Every token is drawn as if there were no draft. A right guess only saves its step."""
        sequence = piece.sequence
        generation, slot = self._generations[sequence], self._cache.busy[sequence]
        start = computed = sequence.computed + piece.count
        if start == len(sequence.tokens) == sequence.prompt_length:
            slot.contents.logits = self._context.logits(row).copy().view(np.uint8).data
        for guess in (*piece.draft, None):
            if computed == len(sequence.tokens):
                generation.advance(self._context.logits(row + computed - start))
            if generation.is_over or sequence.tokens[computed] != guess:
                break
            computed += 1
        if computed - start < len(piece.draft):
            self._context.trim(slot.number, sequence.position(computed))
        self._cache.advance(sequence, computed)
        self._end_if_over(generation)

    def _read_image(self, step: Step) -> None:
        sequence = step.pieces[0].sequence
        generation = self._generations[sequence]
        slot, position = self._place(sequence)
        began = time.perf_counter()
        try:
            generation.images[sequence.computed].evaluate(self._context.pointer, slot, position)
        except Exception as error:
            self._cache.discard(sequence)
            generation.failure = failure(error, generation.job)
            self._end_if_over(generation)
            return
        self._scheduler.note(step, time.perf_counter() - began)
        self._cache.advance(sequence, sequence.computed + step.size)

    def _place(self, sequence: Sequence) -> tuple[int, int]:
        return self._cache.busy[sequence].number, sequence.position(sequence.computed)

    def _end_if_over(self, generation: Generation) -> None:
        if generation.is_over:
            self._ended += filter(None, (generation.take_output(), generation.failure))
            self._remove(generation)

    def _remove(self, generation: Generation) -> None:
        del self._generations[generation.sequence]
        self._scheduler.remove(generation.sequence)

    def _flush_if_due(self) -> None:
        interval = _SENDING_INTERVAL + _INTERVAL_AN_ANSWER * (len(self._cache.busy) - 1)
        if any(self._generations[sequence].has_first_words for sequence in self._cache.busy):
            self._context.rest()  # Or the gateway would wait for a core to pass them on.
            self._flush()
        elif self._ended or time.monotonic() - self._sent_at >= min(interval, _LONGEST_INTERVAL):
            self._flush()

    def _flush(self) -> None:
        outputs = [each.take_output() for each in self._generations.values()]
        if ready := [*self._ended, *filter(None, outputs)]:
            self._send(*ready)
            self._ended, self._sent_at = [], time.monotonic()
