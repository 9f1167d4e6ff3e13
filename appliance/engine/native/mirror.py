"""A second copy of the cells that small steps attend to, laid out for ggml's matrix kernels.

On a CPU, flash attention takes the cells one by one unless a step has 64 tokens. Deep in a
conversation that is most of the step, and two products of matrices take less than half as long.
They need the values transposed and each chat's cells side by side, in a lane. That would slow
prompts and end all sharing if the KV cache itself were so. Hence a copy: the KV cache stays
complete, and the mirror can be dropped at any time.
"""

import mmap
import platform

import numpy as np

from appliance.engine.native import attention
from appliance.engine.native.cells import COPIED_BYTES, Cells, Run
from appliance.engine.native.graph import Graph, Tensor
from appliance.engine.native.lane import Lane
from appliance.engine.native.operands import Geometry, Operands, Size

_TILED_FLASH = 64
# What the extra operations cost, in the cells of depth that make up for it.
_DEPTH_A_THREAD, _DEPTH_A_SEQUENCE = 80, 32
_PADDING = 32
FIRST_BYTES = 2**26
_SCORES_BYTES = 2**25
SUITS_THE_PROCESSOR = platform.machine() == "x86_64"
"""On Arm, the matrix kernel sums in 16 bits, which loses several percent in a long context."""
SCRATCH_BYTES = COPIED_BYTES + _SCORES_BYTES


class Mirror:
    def __init__(self, cells: Cells, layers: int, threads: int, budget: int) -> None:
        self.cells = cells
        self._layers, self._threads, self._budget = layers, threads, budget
        self._geometry: Geometry | None = None
        self._surveyed = False
        self._memory = np.zeros(0, np.uint8)
        self._keys = self._values = np.zeros((0,) * 5, np.float16)
        self._lanes: list[Lane] = []
        self._slots: list[int] = []
        """Whom the lanes served last."""
        self._scores = np.frombuffer(mmap.mmap(-1, _SCORES_BYTES, mmap.MAP_PRIVATE), np.float32)
        self._wanted: Operands | None = None
        self._built: Operands | None = None
        self._graph_mask: Tensor | None = None

    @property
    def suits_the_model(self) -> bool:
        """Known after the first step."""
        return self._geometry is not None

    def prepare(self, runs: list[Run], allowed: bool) -> None:
        """Call it before every step. One that uses the mirror must not be interrupted."""
        for run in runs:
            self.cells.renew(run)
        geometry = self._geometry
        self._wanted = None
        if geometry and allowed and (arranged := self._arrange(geometry, runs)):
            self._wanted = self._operands(geometry, *arranged)
        if self._wanted is not self._built and self._graph_mask:
            self._graph_mask.shape[0] = 0  # llama.cpp reuses no graph whose mask does not fit.

    def on_graph(self, graph: Graph) -> None:
        if not self._surveyed:
            self._geometry, self._surveyed = attention.survey(graph, self._layers), True
            if self._geometry:  # Now, while the model loads: fresh memory is slow to come.
                self._reserve(min(FIRST_BYTES, self._budget))
        if self._geometry:
            self._graph_mask = attention.mask_of(graph)
            if self._wanted:
                attention.rewrite(graph, self._geometry, self._wanted, self._threads)
            self._built = self._wanted

    def check(self) -> None:
        """Call it after every step: ctypes swallows what `on_graph` raises."""
        if self._built is not self._wanted:
            raise RuntimeError("a step ran on another graph than was prepared")

    def _arrange(self, geometry: Geometry, runs: list[Run]) -> tuple[list[list[Run]], Size] | None:
        """The runs of each lane, or None where flash attention is quicker or they do not fit.

        Every seat of every lane pays for every column, so half of that must be of use.
        """
        tokens = sum(run.length for run in runs)
        depth = sum(run.start - _DEPTH_A_SEQUENCE for run in runs)
        if tokens >= _TILED_FLASH or depth < _DEPTH_A_THREAD * self._threads:
            return None
        deepest = max(runs, key=lambda run: run.start)
        longest = max(run.start + run.length for run in runs)
        groups = [[run] for run in runs]
        size = Size(tokens, len(runs), max(run.length for run in runs), _padded(longest))
        # The choice leaves out the runs' lengths, which drafts change from step to step.
        shared = self._columns_if_related(deepest, runs)
        if shared and (2 * shared <= 3 * deepest.start or not self._fits(geometry, size)):
            groups, longest = [runs], shared + tokens
            size = Size(tokens, 1, tokens, _padded(longest))
        attended = sum(run.length * (run.start + run.length) for run in runs)
        pays = 2 * attended >= size.lanes * size.seats * longest
        return (groups, size) if pays and self._fits(geometry, size) else None

    def _columns_if_related(self, deepest: Run, runs: list[Run]) -> int:
        """For their earlier cells, in one lane. It is 0 if they share none.

        Those may be different devices', and one's overflowed value would spoil the whole lane.
        """
        serials, columns = self.cells.serials, deepest.start
        for slot, start, _ in runs:
            if serials[slot, 0] != serials[deepest.slot, 0]:
                return 0
            if slot != deepest.slot:
                own = serials[slot, :start] != serials[deepest.slot, :start]
                columns += int(np.count_nonzero(own))
        return columns

    def _fits(self, geometry: Geometry, size: Size) -> bool:
        columns = size.lanes * size.columns
        return (
            columns * geometry.cell_bytes <= self._budget
            and columns * size.seats * geometry.heads <= len(self._scores)
        )

    def _operands(self, geometry: Geometry, groups: list[list[Run]], size: Size) -> Operands:
        if size.lanes > len(self._lanes) or size.columns > self._keys.shape[3]:
            self._divide(geometry, size)
        operands = self._built
        if not operands or operands.size != size:
            operands = Operands(geometry, self._keys, self._values, self._scores, size)
        operands.mask.fill(-np.inf)
        places = []
        for number, group in zip(self._assign(groups), groups, strict=True):
            lane, count = self._lanes[number], sum(run.length for run in group)
            lane.take(group, operands.mask[number])
            places += [(number, seat, lane.used - count + seat) for seat in range(count)]
        operands.place(places)
        return operands

    def _assign(self, groups: list[list[Run]]) -> list[int]:
        """A graph takes the first lanes. A sequence that has one of them keeps it."""
        slots = [group[0].slot for group in groups]
        kept = {slot: at for at, slot in enumerate(self._slots[: len(slots)]) if slot in slots}
        free = (number for number in range(len(slots)) if number not in kept.values())
        numbers = [kept[slot] if slot in kept else next(free) for slot in slots]
        self._slots = [slot for _, slot in sorted(zip(numbers, slots, strict=True))]
        return numbers

    def _divide(self, geometry: Geometry, size: Size) -> None:
        """Into empty lanes, with room to grow by half."""
        most = self._budget // geometry.cell_bytes // size.lanes // _PADDING * _PADDING
        span = min(_padded(size.columns * 3 // 2), most)
        lane_bytes = span * geometry.cell_bytes
        self._built, self._lanes = None, []
        if size.lanes * lane_bytes > len(self._memory):
            # With lanes to spare, or each arrival would have every lane filled again.
            self._reserve(min((2 * size.lanes - 1) * lane_bytes, self._budget))
        count = min(len(self._memory) // lane_bytes, len(self.cells.serials))
        keys, values = self._memory[: count * lane_bytes].view(np.float16).reshape(2, -1)
        outer = (geometry.layers, geometry.kv_heads, count)
        self._keys = keys.reshape(*outer, span, geometry.width)
        self._values = values.reshape(*outer, geometry.width, span)
        self._lanes = [
            Lane(self.cells, geometry, self._keys[:, :, number], self._values[:, :, number])
            for number in range(count)
        ]

    def _reserve(self, size: int) -> None:
        self._keys = self._values = np.zeros((0,) * 5, np.float16)
        self._memory = np.empty(size, np.uint8)
        self._memory.fill(0)  # Only now that the old one is freed.


def _padded(columns: int) -> int:
    """A graph serves this many, so it is not built anew for every token."""
    return -(-columns // _PADDING) * _PADDING
