"""The scheduler and the cache over a simulated KV cache, which checks every step."""

import json
from collections import defaultdict

from appliance.engine.cache.archive import Archive
from appliance.engine.cache.live import Cache
from appliance.engine.scheduling.costs import Costs
from appliance.engine.scheduling.planner import Planner
from appliance.engine.scheduling.scheduler import Scheduler
from appliance.engine.sequence import Sequence


class Cell:
    def __init__(self, token):
        self.token = token


class SimulatedMemory:
    """A cache of plain attention, in which sequences share cells as they do in llama.cpp."""

    window, rewinds, on_gpu = 0, True, False

    def __init__(self, cells, slots):
        self.cells, self.slots = cells, slots
        self.held = defaultdict(list)

    def tokens(self, slot):
        return [cell.token for cell in self.held[slot]]

    def append(self, slot, tokens):
        assert 0 <= slot < self.slots
        self.held[slot] += map(Cell, tokens)
        assert len(set().union(*self.held.values())) <= self.cells

    def positions(self, slot):
        return range(len(self.held[slot]))

    def share(self, source, target):
        assert not self.held[target]
        self.held[target] = list(self.held[source])

    def trim(self, slot, position):
        del self.held[slot][position:]
        return True

    def size(self, slot, partial=False):
        return len(self.save(slot))

    def save(self, slot, partial=False):
        return memoryview(json.dumps(self.tokens(slot)).encode())

    def load(self, slot, state, partial=False):
        self.held[slot] = []
        self.append(slot, json.loads(bytes(state)))
        return True


def batching_pays(size):
    return 0.01 + 0.001 * size


class Simulation:
    def __init__(self, cells=4096, slots=8, parking=10**6, seconds=batching_pays, turns=True):
        self.memory = SimulatedMemory(cells, slots)
        self.cache = Cache(self.memory, Archive(send=None), parking)
        self.planner = Planner(Costs(seconds(1)), batch=256, rows=64, drafts=True, turns=turns)
        self.scheduler = Scheduler(self.cache, self.planner)
        self.seconds = seconds
        self.next_token = len  # Of the tokens so far. It never repeats, so nothing is drafted.
        self.steps, self.finished = [], []

    def add(self, prompt, answer=1, owner="phone"):
        limit = min(len(prompt) + answer, self.memory.cells)
        sequence = Sequence(owner, list(prompt), len(prompt), limit)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        assert not self.scheduler.admit()
        step = self.scheduler.plan()
        if step:
            assert 0 < step.size <= 256
            self.steps.append(step)
            self.scheduler.note(step, self.seconds(step.size))
            for piece in step.pieces:
                sequence, slot = piece.sequence, self.cache.busy[piece.sequence].number
                done = sequence.computed
                assert self.memory.tokens(slot) == sequence.tokens[:done]
                self.memory.append(slot, sequence.tokens[done : done + piece.count] + piece.draft)
            for piece in step.pieces:
                self._advance(piece)
        assert sum(each.size for each in self.cache.parking.snapshots) <= self.cache.parking.budget
        return step

    def run(self):
        while self.step():
            assert len(self.steps) < 20_000

    def computed(self):
        return sum(step.size for step in self.steps)

    def _advance(self, piece):
        sequence = piece.sequence
        computed = sequence.computed + piece.count
        if computed == len(sequence.tokens):
            for guess in (*piece.draft, None):
                sequence.tokens.append(self.next_token(sequence.tokens))
                if sequence.tokens[-1] != guess:
                    break
                computed += 1
        self.memory.trim(self.cache.busy[sequence].number, computed)
        self.cache.advance(sequence, computed)
        assert len(sequence.tokens) <= sequence.limit
        if len(sequence.tokens) == sequence.limit:
            self.scheduler.remove(sequence)
            self.finished.append(sequence)


def text(name, length):
    """Tokens that no other name gives."""
    return [name * 10_000 + index for index in range(length)]
