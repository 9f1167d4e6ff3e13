"""What the KV cache holds: which cells sequences share, and copies of their keys and values."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from appliance.engine.native.operands import Geometry

COPIED_BYTES = 2**21
_HEADERS_BYTES, _CELL_RECORD_BYTES = 2**12, 64  # Of a saved state, at most.


class Run(NamedTuple):
    """Tokens of a step that follow each other in one sequence."""

    slot: int
    start: int
    length: int


class Cells:
    def __init__(self, slots: int, cells: int, read: Callable[[Run, memoryview], int]) -> None:
        """`read` saves the state of a run into a buffer, and returns its size."""
        self.serials = np.zeros((slots, cells), np.int64)
        """By slot and position. A cell keeps its number when slots share it."""
        self._next_serial = 1
        self._read = read
        self._copied = np.empty(COPIED_BYTES, np.uint8)

    def share(self, source: int, target: int) -> None:
        self.serials[target] = self.serials[source]

    def renew(self, run: Run) -> None:
        """These positions get other contents."""
        first, self._next_serial = self._next_serial, self._next_serial + run.length
        self.serials[run.slot, run.start :][: run.length] = np.arange(first, self._next_serial)

    def copies(self, run: Run, geometry: Geometry) -> Iterator[tuple[Run, NDArray[np.float16]]]:
        """Its parts, each with its keys and its values, which are good until the next."""
        most = (COPIED_BYTES - _HEADERS_BYTES) // (geometry.cell_bytes + _CELL_RECORD_BYTES)
        end = run.start + run.length
        for start in range(run.start, end, most):
            part = Run(run.slot, start, min(most, end - start))
            size = self._read(part, self._copied.data)
            yield part, _unpack(self._copied[:size], geometry, part)


def _unpack(state: NDArray[np.uint8], geometry: Geometry, run: Run) -> NDArray[np.float16]:
    """The keys and the values of a saved run, by layer, position, head and component.

    A state has a header, a record for each cell that begins with its position, a second header, and
    then a block of keys for each layer and one of values, each with a header of its own.
    """
    header, block_header = 16, 12
    blocks = 2 * geometry.layers * block_header + run.length * geometry.cell_bytes
    positions = state[header : -blocks - header].view(np.int32).reshape(run.length, -1)[:, 0]
    order = positions.argsort()
    if not np.array_equal(positions[order], np.arange(run.start, run.start + run.length)):
        raise RuntimeError("llama.cpp saved a state in an unknown form")
    cells = state[-blocks:].reshape(2, geometry.layers, -1)[..., block_header:].view(np.float16)
    cells = cells.reshape(2, geometry.layers, run.length, geometry.kv_heads, geometry.width)
    return cells[:, :, order] if (np.diff(order) < 0).any() else cells
