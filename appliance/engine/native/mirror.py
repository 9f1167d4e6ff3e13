"""A second copy of the cells that small steps attend to, laid out for ggml's matrix kernel.

On a CPU, flash attention takes the cells one by one unless a step has 64 tokens. Deep in a
conversation that is most of the step, and two products of matrices take less than half as long.
They need the values transposed, which would slow prompts and unrelated chats if the KV cache itself
were so. Hence a copy: the KV cache stays complete, and the mirror can be dropped at any time.
"""

import mmap
import platform
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from appliance.engine.native import attention
from appliance.engine.native.attention import Geometry, Operands
from appliance.engine.native.graph import Graph, Tensor

_TILED_FLASH = 64
# Nearer the start, threads would wait for each other as long as the products save them.
_LEAST_DEPTH_A_THREAD = 96
_PADDING = 32
FIRST_BYTES = 2**26
_COPIED_BYTES = 2**22
_HEADERS_BYTES, _CELL_RECORD_BYTES = 2**12, 64  # Of a saved state, at most.
_SCORES_BYTES = 2**25
SUITS_THE_PROCESSOR = platform.machine() == "x86_64"
"""On Arm, the matrix kernel sums in 16 bits, which loses several percent in a long context."""
SCRATCH_BYTES = _COPIED_BYTES + _SCORES_BYTES


class Run(NamedTuple):
    """Tokens of a step that follow each other in one sequence."""

    slot: int
    start: int
    length: int


class Mirror:
    def __init__(
        self,
        layers: int,
        slots: int,
        cells: int,
        threads: int,
        budget: int,
        read: Callable[[Run, memoryview], int],
    ) -> None:
        """`read` saves the state of a run into a buffer, and returns its size."""
        self._layers, self._budget, self._read = layers, budget, read
        self._least_depth = _LEAST_DEPTH_A_THREAD * threads
        self._geometry: Geometry | None = None
        self._surveyed = False
        # Each cell gets a serial number, which it keeps when slots share it.
        self._serials = np.zeros((slots, cells), np.int64)
        self._next_serial = 1
        # What each column of the mirror holds. A slot's columns come in order of position.
        self._held = self._positions = np.zeros(0, np.int64)
        self._keys = self._values = np.zeros((0, 0, 0, 0), np.float16)
        self._copied = np.empty(_COPIED_BYTES, np.uint8)
        self._scores = np.frombuffer(mmap.mmap(-1, _SCORES_BYTES, mmap.MAP_PRIVATE), np.float32)
        self._wanted: Operands | None = None
        self._built: Operands | None = None
        self._graph_mask: Tensor | None = None

    @property
    def suits_the_model(self) -> bool:
        """Known after the first step."""
        return self._geometry is not None

    def share(self, source: int, target: int) -> None:
        self._serials[target] = self._serials[source]

    def renew(self, run: Run) -> None:
        """These positions get other contents."""
        first, self._next_serial = self._next_serial, self._next_serial + run.length
        self._serials[run.slot, run.start :][: run.length] = np.arange(first, self._next_serial)

    def prepare(self, runs: list[Run], allowed: bool) -> None:
        """Call it before every step. One that uses the mirror must not be interrupted."""
        for run in runs:
            self.renew(run)
        geometry = self._geometry
        columns = self._columns_if_worthwhile(geometry, runs) if geometry and allowed else 0
        self._wanted = self._operands(geometry, runs, columns) if geometry and columns else None
        if self._wanted is not self._built and self._graph_mask:
            self._graph_mask.shape[0] = 0  # llama.cpp reuses no graph whose mask does not fit.

    def on_graph(self, graph: Graph) -> None:
        if not self._surveyed:
            self._geometry, self._surveyed = attention.survey(graph, self._layers), True
            if self._geometry:  # Now, while the model loads: fresh memory is slow to come.
                self._grow(self._geometry, FIRST_BYTES // self._geometry.cell_bytes)
        if self._geometry:
            self._graph_mask = attention.mask_of(graph)
            if self._wanted:
                attention.rewrite(graph, self._geometry, self._wanted)
            self._built = self._wanted

    def check(self) -> None:
        """Call it after every step: ctypes swallows what `on_graph` raises."""
        if self._built is not self._wanted:
            raise RuntimeError("a step ran on another graph than was prepared")

    def _columns_if_worthwhile(self, geometry: Geometry, runs: list[Run]) -> int:
        """Every token pays for every column, so it must see half of them on average.

        Sequences that share no cell may be different devices', and are never mixed: a masked value
        is multiplied by 0, so one that has overflowed would spoil every answer in the step.
        """
        tokens = sum(run.length for run in runs)
        deepest = max(runs, key=lambda run: run.start)
        if tokens >= _TILED_FLASH or deepest.start < self._least_depth:
            return 0
        columns = deepest.start + tokens
        for slot, start, _ in runs:
            if self._serials[slot, 0] != self._serials[deepest.slot, 0]:
                return 0
            if slot != deepest.slot:
                own = self._serials[slot, :start] != self._serials[deepest.slot, :start]
                columns += int(np.count_nonzero(own))
        attended = sum(run.length * (run.start + run.length) for run in runs)
        scores = _padded(columns) * tokens * geometry.heads
        fits = columns <= self._most_columns(geometry) and scores <= len(self._scores)
        return columns if fits and 2 * attended >= tokens * columns else 0

    def _operands(self, geometry: Geometry, runs: list[Run], most_columns: int) -> Operands:
        if most_columns > self._values.shape[-1]:
            self._grow(geometry, most_columns + most_columns // 2)
        seen = self._seen_by(runs)
        dropped = self._drop_unseen(seen)
        seen = self._catch_up(geometry, runs, seen[:, : len(self._held)])
        first = len(self._held)
        for run in runs:
            self._hold(run)
        tokens = len(self._held) - first
        shape = (tokens if tokens > 1 else geometry.heads, _padded(len(self._held)))
        operands = self._built
        if not operands or (len(operands.columns), operands.mask.shape) != (tokens, shape):
            columns, mask = np.empty(tokens, np.int32), np.empty(shape, np.float32)
            operands = Operands(self._keys, self._values, columns, mask, self._scores)
        if dropped or operands is not self._built:  # Padding must hold no overflowed value either.
            padding = slice(len(self._held), shape[1])
            self._keys[:, :, padding] = self._values[..., padding] = 0
        operands.columns[:] = range(first, first + tokens)
        _write_mask(operands.mask, runs, seen)
        return operands

    def _drop_unseen(self, seen: NDArray[np.bool_]) -> bool:
        """Drop the first column that none of the runs sees, and all after it, if there is one."""
        unseen = np.flatnonzero(~seen.any(axis=0))
        kept = unseen[0] if len(unseen) else None
        self._held, self._positions = self._held[:kept], self._positions[:kept]
        return kept is not None

    def _catch_up(
        self, geometry: Geometry, runs: list[Run], seen: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Copy the cells from before these runs that are missing. Returns `seen`, up to date."""
        if np.count_nonzero(seen) == sum(run.start for run in runs):
            return seen
        stride = (_COPIED_BYTES - _HEADERS_BYTES) // (geometry.cell_bytes + _CELL_RECORD_BYTES)
        for run in runs:
            for start in range(np.count_nonzero(self._seen_by([run])), run.start, stride):
                self._copy(geometry, Run(run.slot, start, min(stride, run.start - start)))
        return self._seen_by(runs)

    def _seen_by(self, runs: list[Run]) -> NDArray[np.bool_]:
        """For each run, the columns that hold a cell from before its start."""
        held, positions = self._held, self._positions
        return np.array(
            [(self._serials[run.slot][positions] == held) & (positions < run.start) for run in runs]
        )

    def _hold(self, run: Run) -> None:
        positions = np.arange(run.start, run.start + run.length)
        self._held = np.concatenate((self._held, self._serials[run.slot][positions]))
        self._positions = np.concatenate((self._positions, positions))

    def _most_columns(self, geometry: Geometry) -> int:
        return self._budget // geometry.cell_bytes // _PADDING * _PADDING

    def _grow(self, geometry: Geometry, columns: int) -> None:
        capacity = min(_padded(columns), self._most_columns(geometry))
        heads = (geometry.layers, geometry.kv_heads)
        self._built = self._wanted = None
        self._held = self._positions = self._held[:0]
        self._keys = np.zeros((*heads, capacity, geometry.width), np.float16)
        self._values = np.zeros((*heads, geometry.width, capacity), np.float16)
        for array in (self._keys, self._values):  # Only now that the old ones are freed.
            array.fill(0)

    def _copy(self, geometry: Geometry, run: Run) -> None:
        size = self._read(run, self._copied.data)
        keys, values = _unpack(self._copied[:size], geometry, run)
        columns = slice(len(self._held), len(self._held) + run.length)
        self._keys[:, :, columns] = keys.transpose(0, 2, 1, 3)
        self._values[..., columns] = values.transpose(0, 2, 3, 1)
        self._hold(run)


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


def _write_mask(mask: NDArray[np.float32], runs: list[Run], seen: NDArray[np.bool_]) -> None:
    """A token sees its sequence's earlier cells, and its own run up to itself."""
    mask.fill(-np.inf)
    row, first = 0, seen.shape[1]
    for run, columns in zip(runs, seen, strict=True):
        mask[row : row + run.length, :first] = np.where(columns, 0, -np.inf)
        for token in range(row, row + run.length):
            mask[token, first + row : first + token + 1] = 0
        row += run.length
    mask[row:] = mask[0]


def _padded(columns: int) -> int:
    """A graph serves this many, so it is not built anew for every token."""
    return -(-columns // _PADDING) * _PADDING
