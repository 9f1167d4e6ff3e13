"""Gives each running sequence a slot that starts from the most that its device has computed."""

import time
from dataclasses import dataclass, replace

from appliance.engine.cache.archive import Archive, Record
from appliance.engine.cache.contents import TAIL, Contents, reusable, rewind_floor
from appliance.engine.cache.memory import Memory
from appliance.engine.cache.parking import Parking, Snapshot
from appliance.engine.cache.slots import Slot, cells_of
from appliance.engine.sequence import Sequence, common_prefix

_CHECKPOINTS = 4


@dataclass(frozen=True)
class Match:
    source: Slot | Snapshot | Record | None = None
    length: int = 0


class Cache:
    def __init__(self, memory: Memory, archive: Archive, budget: int) -> None:
        """`budget` is the bytes of main memory for parked conversations and checkpoints."""
        self.memory = memory
        self.archive = archive
        self.busy: dict[Sequence, Slot] = {}
        self.idle: list[Slot] = []
        # A quarter is for the checkpoints of the slots, and for what is on its way to the disk.
        self._allowance = budget // 4
        self.parking = Parking(budget - self._allowance, self._spill)
        self._checkpointed = bool(memory.window) or not memory.rewinds
        self._forgotten: set[Sequence] = set()

    @property
    def busy_cells(self) -> int:
        return cells_of(self.busy.values())

    def find(self, sequence: Sequence, on_disk: bool = True) -> Match:
        """The source that saves the most work. Copying a cell is cheap, but it is not free."""
        copying, reading = (1 / 8, 1 / 4) if self.memory.on_gpu else (1 / 128, 1 / 20)
        best, most = Match(), 0.0
        for slot in (*reversed(self.idle), *self.busy.values()):
            length = reusable(sequence, slot.contents, rewind_floor(self.memory, slot.number))
            if length > most:
                best, most = Match(slot, length), length
        stored: list[tuple[Snapshot | Record, float]] = []
        stored += ((snapshot, copying) for snapshot in self.parking.snapshots)
        if on_disk:
            records = self.archive.records.values()
            stored += ((each, reading) for each in records if each.size <= self.parking.budget)
        for source, cost in stored:
            length = reusable(sequence, source.contents, source.floor)
            if (saving := length - cost * len(source.contents.tokens)) > most:
                best, most = Match(source, length), saving
        return best

    def cells_needed(self, sequence: Sequence, match: Match) -> int:
        """Beyond `busy_cells`, to start it and compute all of its tokens."""
        if isinstance(match.source, Snapshot):
            return max(len(sequence.tokens), len(match.source.contents.tokens))
        shares = match.source in self.busy.values() and not self.memory.window
        return len(sequence.tokens) - (match.length if shares else 0)

    def occupy(self, sequence: Sequence, match: Match) -> None:
        """The caller has checked that a slot and the cells can be had."""
        contents = Contents(sequence.owner, [], sequence.prompt_length, sequence.persistent)
        source, length = match.source, match.length
        if isinstance(source, Slot):
            slot = self._branch(source, sequence, contents, length)
        else:
            slot = Slot(self._free_number(), contents)
        if isinstance(source, Snapshot):
            source.used_at = time.monotonic()
            self.make_room(len(source.contents.tokens))
            if not self.memory.load(slot.number, source.state):
                refused = source.contents
                self.parking.drop(lambda parked: parked is refused)
                source = None
        if source and self._rewind(slot, sequence, source.contents, length):
            contents.tokens = sequence.tokens[:length]
            saved = source.contents.checkpoints
            contents.checkpoints = {at: saved[at] for at in saved if at <= length}
            if length >= source.contents.prompt_length == sequence.prompt_length:
                contents.logits = source.contents.logits
        else:
            self.memory.trim(slot.number, 0)
            slot.inherited = {}
        # What no other slot shares is its own, or every turn would lengthen the list.
        shared = {run for other in self._slots for run in (*other.inherited, other.run)}
        slot.inherited = {run: count for run, count in slot.inherited.items() if run in shared}
        self.busy[sequence] = slot
        sequence.computed = len(contents.tokens)
        if self._checkpointed:
            sequence.stops |= self._branch_points(sequence)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Note that a step has brought the sequence's slot to this length."""
        slot = self.busy[sequence]
        slot.contents.tokens += sequence.tokens[sequence.computed : computed]
        sequence.computed = computed
        if self._checkpointed and computed in sequence.stops:
            self._checkpoint(slot)

    def release(self, sequence: Sequence) -> None:
        """Its slot stays, idle, until the room is wanted."""
        slot = self.busy.pop(sequence)
        sequence.computed = 0
        if sequence in self._forgotten or not slot.contents.tokens:
            self._forgotten.discard(sequence)
            self.memory.trim(slot.number, 0)
            return
        self.parking.drop(slot.contents.supersedes)
        for older in [each for each in self.idle if slot.contents.supersedes(each.contents)]:
            self._clear(older)
        slot.idle_since = time.monotonic()
        self.idle.append(slot)

    def make_room(self, cells: int) -> None:
        """Evict idle slots until this many more cells fit."""
        while cells_of(self._slots) + cells > self.memory.cells and self.idle:
            self.evict(self.idle[0])

    def park(self, slot: Slot) -> Snapshot | None:
        """Copy an idle slot to main memory, unless it is too large."""
        if copy := next((each for each in self.parking.snapshots if each.key == slot.parked), None):
            return copy
        if not self.parking.make_room(self.memory.size(slot.number) + slot.contents.extra_bytes):
            return None
        floor = rewind_floor(self.memory, slot.number, once_saved=True)
        copy = Snapshot(
            replace(slot.contents), floor, self.memory.save(slot.number), used_at=slot.idle_since
        )
        slot.parked = copy.key
        self.parking.snapshots.append(copy)
        return copy

    def evict(self, slot: Slot) -> None:
        self.park(slot)
        self._clear(slot)

    def discard(self, sequence: Sequence) -> None:
        """Keep nothing of a running sequence once it is released."""
        self._forgotten.add(sequence)

    def forget(self, owner: str) -> None:
        self._forgotten |= {sequence for sequence in self.busy if sequence.owner == owner}
        for slot in [each for each in self.idle if each.contents.owner == owner]:
            self._clear(slot)
        self.parking.drop(lambda contents: contents.owner == owner)
        self.archive.forget(owner)

    @property
    def _slots(self) -> list[Slot]:
        return [*self.busy.values(), *self.idle]

    def _branch(self, source: Slot, sequence: Sequence, contents: Contents, length: int) -> Slot:
        """A slot with all of the source's cells: the source's own, if it is idle and not needed."""
        continues = replace(contents, tokens=sequence.tokens).supersedes(source.contents)
        # A window is copied, not shared (see `_rewind`), so it counts as cells of its own.
        inherited = {} if self.memory.window else source.runs(length)
        if source in self.idle:
            copied = length if self.memory.window else 0
            tight = cells_of(self._slots) + copied > self.memory.cells
            next_to_go = len(self._slots) == self.memory.slots and source is self.idle[0]
            if continues or tight or next_to_go:
                if not continues:
                    self.park(source)
                self.idle.remove(source)
                return Slot(source.number, contents, inherited)
        elif self.memory.window:
            self.make_room(length)
        slot = Slot(self._free_number(), contents, inherited)
        self.memory.share(source.number, slot.number)
        return slot

    def _rewind(self, slot: Slot, sequence: Sequence, source: Contents, length: int) -> bool:
        position = sequence.position(length)
        if position < rewind_floor(self.memory, slot.number):
            state = source.checkpoints.get(length)
            if state is None or not self.memory.load(slot.number, state, partial=True):
                return False
        if not self.memory.trim(slot.number, position):
            return False
        if self.memory.window:
            # The window's cells are a ring, in which llama.cpp never recycles a shared one.
            state = self.memory.save(slot.number, partial=True)
            return self.memory.load(slot.number, state, partial=True)
        return True

    def _branch_points(self, sequence: Sequence) -> set[int]:
        """Where a later prompt may part from this one: near its end, or where earlier ones did."""
        earlier = [slot.contents for slot in self._slots]
        earlier += (snapshot.contents for snapshot in self.parking.snapshots)
        shared = max(
            common_prefix(sequence.tokens, contents.tokens)
            for contents in earlier
            if contents.owner == sequence.owner
        )
        points = {sequence.prompt_length - TAIL}
        if sequence.computed + TAIL < shared < sequence.prompt_length - 2 * TAIL:
            points.add(shared)
        return set(map(sequence.boundary, points))

    def _checkpoint(self, slot: Slot) -> None:
        checkpoints = slot.contents.checkpoints
        size = self.memory.size(slot.number, partial=True)

        def full() -> bool:
            return size + sum(each.contents.extra_bytes for each in self._slots) > self._allowance

        while self.idle and full():
            self.evict(self.idle[0])
        while len(checkpoints) >= _CHECKPOINTS or (checkpoints and full()):
            # The first is kept longest: it is the likeliest to end a system prompt.
            del checkpoints[sorted(checkpoints)[:2][-1]]
        if not full():
            checkpoints[len(slot.contents.tokens)] = self.memory.save(slot.number, partial=True)

    def _free_number(self) -> int:
        if len(self._slots) == self.memory.slots:
            self.evict(self.idle[0])
        return min(set(range(self.memory.slots)) - {slot.number for slot in self._slots})

    def _clear(self, slot: Slot) -> None:
        self.idle.remove(slot)
        self.memory.trim(slot.number, 0)

    def _spill(self, snapshot: Snapshot) -> None:
        leaving = sum(each.record.size for each in self.archive.outgoing.values())
        if leaving <= self._allowance:
            self.archive.offer(snapshot)
