"""Conversations that wait in main memory, outside the KV cache, within a number of bytes."""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from appliance.engine.cache.contents import Contents
from appliance.engine.cache.memory import State

_MOST_SNAPSHOTS = 256


@dataclass(eq=False)
class Snapshot:
    contents: Contents
    floor: int
    state: State
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    used_at: float = field(default_factory=time.monotonic)
    offered: bool = False
    """To the disk cache."""

    @property
    def size(self) -> int:
        return len(self.state) + self.contents.extra_bytes


class Parking:
    def __init__(self, budget: int, on_eviction: Callable[[Snapshot], None]) -> None:
        self.budget = budget
        self.snapshots: list[Snapshot] = []
        self._on_eviction = on_eviction

    def make_room(self, size: int) -> bool:
        """The device that holds the most gives up its least recently used conversation."""
        if size > self.budget:
            return False
        while True:
            held: Counter[str] = Counter()
            for snapshot in self.snapshots:
                held[snapshot.contents.owner] += snapshot.size
            if held.total() + size <= self.budget and len(self.snapshots) < _MOST_SNAPSHOTS:
                return True
            victim = min(self.snapshots, key=lambda s: (-held[s.contents.owner], s.used_at))
            self.snapshots.remove(victim)
            self._on_eviction(victim)

    def drop(self, unwanted: Callable[[Contents], bool]) -> None:
        self.snapshots = [each for each in self.snapshots if not unwanted(each.contents)]
