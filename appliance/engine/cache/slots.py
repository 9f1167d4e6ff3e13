"""The sequences in the unified KV cache, and the cells that they take."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from appliance.engine.cache.contents import Contents


@dataclass(eq=False)
class Slot:
    number: int
    """llama.cpp's sequence id."""
    contents: Contents
    inherited: dict[object, int] = field(default_factory=dict)
    """The cells that it started with: how many from the start of each earlier slot's run."""
    run: object = field(default_factory=object)
    """Stands for the cells that it has added itself."""
    idle_since: float = field(default_factory=time.monotonic)
    parked: str | None = None
    """The key of its copy, which may have left main memory since."""

    def runs(self, length: int) -> dict[object, int]:
        """The runs that make up its first `length` cells."""
        runs = {}
        for run, count in (*self.inherited.items(), (self.run, length)):
            if length > 0:
                runs[run] = min(count, length)
                length -= count
        return runs


def cells_of(slots: Iterable[Slot]) -> int:
    """A shared cell counts once."""
    longest: dict[object, int] = {}
    for slot in slots:
        for run, count in slot.runs(len(slot.contents.tokens)).items():
            longest[run] = max(count, longest.get(run, 0))
    return sum(longest.values())
