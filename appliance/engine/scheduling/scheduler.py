"""Decides which sequences hold a place in the KV cache, and which wait or give theirs up."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

from appliance.engine.cache.archive import Record
from appliance.engine.cache.live import Cache, Match
from appliance.engine.scheduling.planner import Planner, Step
from appliance.engine.sequence import Sequence, common_prefix

# Cells that each running sequence must be able to grow by before another is let in.
_GROWTH = 32
# Waiting for another to compute a shared prefix has to save this many tokens.
_WORTH_WAITING = 16
# One that does not fit lets this many smaller ones pass, and then holds up the queue.
_MOST_PASSED = 8
# Looking at a waiting sequence searches the caches, so a long queue is not looked through.
_MOST_BLOCKED = 16


@dataclass
class _Ticket:
    arrival: int
    passed: int = 0
    fetching: str | None = None
    """The key that it has asked the disk for. It asks once."""


class Scheduler:
    def __init__(self, cache: Cache, planner: Planner) -> None:
        self._cache = cache
        self._planner = planner
        self._tickets: dict[Sequence, _Ticket] = {}
        self._clock = count(1)
        self._admitted_at: dict[str, int] = {}
        self._changed = False

    @property
    def running(self) -> list[Sequence]:
        """In order of arrival."""
        return sorted(self._cache.busy, key=lambda each: self._tickets[each].arrival)

    def add(self, sequence: Sequence) -> None:
        self._tickets[sequence] = _Ticket(next(self._clock))
        self._changed = True

    def remove(self, sequence: Sequence) -> None:
        """It has ended or was cancelled. What it computed stays cached."""
        del self._tickets[sequence]
        self._planner.forget(sequence)
        if sequence in self._cache.busy:
            self._cache.release(sequence)
        self._changed = True

    def reconsider(self) -> None:
        """Something that a waiting sequence may be waiting for has happened."""
        self._changed = True

    def admit(self) -> list[Sequence]:
        """Start what can start. Returns those that have nothing left to compute.

        Their logits are in the cache, and the caller must extend or remove them before `plan`.
        """
        if self._changed:
            self._changed = False
            blocked: list[_Ticket] = []
            for sequence in self._queue():
                if len(blocked) >= _MOST_BLOCKED or any(t.passed >= _MOST_PASSED for t in blocked):
                    break
                self._consider(sequence, blocked)
        return [sequence for sequence in self._cache.busy if not sequence.pending]

    def plan(self) -> Step | None:
        """The next step, for which there is room in the cache."""
        while (spare := self._spare()) < 0:
            self._preempt(self._greediest()[0])
        if not self._cache.busy:
            return None
        step = self._planner.plan(self.running, spare, self._depth())
        self._cache.make_room(step.size)
        return step

    def note(self, step: Step, seconds: float) -> None:
        """Call it when a step has run, before its sequences are advanced or removed."""
        self._planner.note(step, self._depth(), seconds)
        self._changed |= step.reads

    def _queue(self) -> list[Sequence]:
        """The waiting, devices interleaved: first the one with the fewest running."""
        places = Counter(sequence.owner for sequence in self._cache.busy)
        order = {}
        for sequence in self._tickets:
            if sequence not in self._cache.busy:
                order[sequence] = places[sequence.owner], self._admitted_at.get(sequence.owner, 0)
                places[sequence.owner] += 1
        return sorted(order, key=order.__getitem__)

    def _consider(self, sequence: Sequence, blocked: list[_Ticket]) -> None:
        cache, ticket = self._cache, self._tickets[sequence]
        while len(cache.busy) == cache.memory.slots:
            if not self._reclaim_for(sequence):
                return
        while True:
            if ticket.fetching in cache.archive.incoming:
                return
            match = cache.find(sequence, on_disk=ticket.fetching is None)
            if isinstance(match.source, Record):
                ticket.fetching = match.source.key
                cache.archive.fetch(match.source)
                return
            if self._follows_another(sequence, match):
                return
            margin = _GROWTH * (len(cache.busy) + 1)
            if not cache.busy or cache.cells_needed(sequence, match) + margin <= self._spare():
                break
            if not self._reclaim_for(sequence):
                blocked.append(ticket)
                return
        cache.occupy(sequence, match)
        if sequence.cached is None:
            sequence.cached = min(sequence.computed, sequence.prompt_length)
        self._admitted_at[sequence.owner] = next(self._clock)
        for earlier in blocked:
            earlier.passed += 1

    def _follows_another(self, sequence: Sequence, match: Match) -> bool:
        """Whether a running prompt is about to compute a prefix that this one shares."""
        for leader in self._cache.busy:
            if leader.owner == sequence.owner and leader.computed < leader.prompt_length:
                common = min(common_prefix(leader.tokens, sequence.tokens), leader.prompt_length)
                if common == len(sequence.tokens) != leader.prompt_length:
                    common -= 1
                common = sequence.boundary(common)
                if common > leader.computed and common - match.length >= _WORTH_WAITING:
                    leader.stops.add(common)
                    return True
        return False

    def _reclaim_for(self, sequence: Sequence) -> bool:
        """Take a place from a device that would still have as many as this one."""
        victim, places = self._greediest()
        if places < sum(each.owner == sequence.owner for each in self._cache.busy) + 2:
            return False
        self._preempt(victim)
        return True

    def _greediest(self) -> tuple[Sequence, int]:
        """The latest sequence of the device that runs the most, and how many it runs."""
        places = Counter(sequence.owner for sequence in self._cache.busy)
        victim = max(reversed(self.running), key=lambda each: places[each.owner])
        return victim, places[victim.owner]

    def _preempt(self, sequence: Sequence) -> None:
        """It waits again, and finds what it had computed like any other cached prefix."""
        self._planner.forget(sequence)
        self._cache.release(sequence)
        self._changed = True

    def _spare(self) -> int:
        pending = sum(sequence.pending for sequence in self._cache.busy)
        return self._cache.memory.cells - self._cache.busy_cells - pending

    def _depth(self) -> int:
        return max(sequence.computed for sequence in self._cache.busy)
