"""The arrays through which the mirror tells a rewritten graph what to attend to."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Geometry:
    layers: int
    heads: int
    kv_heads: int
    width: int
    """Of one head."""

    @property
    def cell_bytes(self) -> int:
        return 2 * 2 * self.layers * self.kv_heads * self.width


class Size(NamedTuple):
    """A graph serves every step of one size."""

    tokens: int
    lanes: int
    seats: int
    columns: int


class Operands:
    """What a rewritten graph reads. It keeps their addresses, so each step refills them in place.

    Each lane has the same number of seats for the step's tokens, and some may stay empty.
    """

    def __init__(
        self,
        geometry: Geometry,
        keys: NDArray[np.float16],
        values: NDArray[np.float16],
        scores: NDArray[np.float32],
        size: Size,
    ) -> None:
        """`keys` is by layer, head, lane, column and component. `values` swaps the last two.

        `scores` is scratch space that starts a line of the processor's cache, so that no threads
        share one.
        """
        self.keys, self.values, self.scores, self.size = keys, values, scores, size
        self._heads = np.arange(geometry.heads)
        # Threads share out a softmax by the rows of its mask, so a lone seat has one for each head.
        rows = size.seats if size.seats > 1 else geometry.heads
        self.mask = np.empty((size.lanes, rows, size.columns), np.float32)
        self.key_places = np.empty(size.tokens, np.int32)
        self.value_places = np.empty(size.tokens, np.int32)
        self.seating = np.zeros(size.lanes * geometry.heads * size.seats, np.int32)
        """For each lane, head and seat, a row of the step's queries."""
        self.way_back = np.empty((size.tokens, geometry.heads), np.int32)
        """For each token and head, a row of the lanes' results."""

    def place(self, tokens: list[tuple[int, int, int]]) -> None:
        """For each token, its lane, its seat there, and the column for its key and its value."""
        lanes, seats, columns = np.array(tokens).T
        span, width = self.keys.shape[-2:]
        self.key_places[:] = lanes * span + columns
        self.value_places[:] = lanes * (span * width) + columns
        heads = lanes[:, None] * len(self._heads) + self._heads
        self.way_back[:] = heads * self.size.seats + seats[:, None]
        self.seating[self.way_back.ravel()] = np.arange(self.way_back.size)
