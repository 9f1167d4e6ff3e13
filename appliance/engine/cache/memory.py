"""What the cache needs of a llama.cpp context, so that tests can drive it without one."""

from typing import Protocol

State = memoryview


class Memory(Protocol):
    cells: int
    slots: int
    window: int
    """How far back the sliding-window layers look, or 0 if there are none."""
    rewinds: bool
    """Whether the latest tokens can be taken back. A recurrent state cannot give them up."""
    on_gpu: bool

    def positions(self, slot: int) -> range:
        """Those that every layer still holds."""

    def share(self, source: int, target: int) -> None: ...

    def trim(self, slot: int, position: int) -> bool:
        """Drop this position and the later ones. From 0 it never fails."""

    def size(self, slot: int, partial: bool = False) -> int: ...

    def save(self, slot: int, partial: bool = False) -> State:
        """`partial` takes only what cannot be rewound: the window and the recurrent state."""

    def load(self, slot: int, state: State, partial: bool = False) -> bool: ...
