"""A part of the mirror, for one sequence or for several that share most of their cells."""

import numpy as np
from numpy.typing import NDArray

from appliance.engine.native.cells import Cells, Run
from appliance.engine.native.operands import Geometry


class Lane:
    """A column holds a cell. The cells before it in its sequence are in earlier columns."""

    def __init__(
        self,
        cells: Cells,
        geometry: Geometry,
        keys: NDArray[np.float16],
        values: NDArray[np.float16],
    ) -> None:
        """`keys` is by layer, head, column and component. `values` swaps the last two."""
        self._cells, self._geometry, self._keys, self._values = cells, geometry, keys, values
        self._serials, self._positions = np.zeros((2, keys.shape[2]), np.int64)
        self.used = 0
        self._zeroed = 0
        """The unused columns before this one hold zeros."""

    def take(self, runs: list[Run], mask: NDArray[np.float32]) -> None:
        """Hold the cells before these runs and no others, and give them the next columns.

        `mask` comes shut. A token's row is opened for its sequence's cells, up to its own.
        """
        seen = None if len(runs) == 1 and self._ends_before(runs[0]) else self._catch_up(runs)
        row, first = 0, self.used
        for index, run in enumerate(runs):
            mask[row : row + run.length, :first] = 0 if seen is None else seen[index]
            for token in range(row, row + run.length):
                mask[token, first + row : first + token + 1] = 0
            row += run.length
            self._hold(run)
        mask[row:] = mask[0]
        # A masked value is multiplied by 0, so one that has overflowed would spoil the answer.
        if self._zeroed < mask.shape[1]:
            padding = slice(max(self.used, self._zeroed), mask.shape[1])
            self._keys[:, :, padding] = self._values[..., padding] = 0
            self._zeroed = mask.shape[1]

    def _ends_before(self, run: Run) -> bool:
        """Whether it holds just the cells before the run, as after the sequence's last step."""
        last = run.start - 1
        return self.used == run.start > 0 and bool(
            self._serials[last] == self._cells.serials[run.slot, last]
        )

    def _catch_up(self, runs: list[Run]) -> NDArray[np.float64]:
        """Returns a row of the mask for each run."""
        seen = self._seen_by(runs)
        unseen = np.flatnonzero(~seen.any(axis=0))
        if len(unseen):
            self.used, self._zeroed = int(unseen[0]), 0
            seen = seen[:, : self.used]
        if np.count_nonzero(seen) < sum(run.start for run in runs):
            for run in runs:
                held = int(np.count_nonzero(self._seen_by([run])))
                self._copy(Run(run.slot, held, run.start - held))
            seen = self._seen_by(runs)
        return np.where(seen, 0, -np.inf)

    def _seen_by(self, runs: list[Run]) -> NDArray[np.bool_]:
        """For each run, the columns that hold a cell from before its start."""
        held, positions = self._serials[: self.used], self._positions[: self.used]
        serials = self._cells.serials
        return np.array(
            [(serials[run.slot][positions] == held) & (positions < run.start) for run in runs]
        )

    def _copy(self, run: Run) -> None:
        for part, (keys, values) in self._cells.copies(run, self._geometry):
            columns = slice(self.used, self.used + part.length)
            self._keys[:, :, columns] = keys.transpose(0, 2, 1, 3)
            self._values[..., columns] = values.transpose(0, 2, 3, 1)
            self._hold(part)

    def _hold(self, run: Run) -> None:
        columns, end = slice(self.used, self.used + run.length), run.start + run.length
        self._serials[columns] = self._cells.serials[run.slot, run.start : end]
        self._positions[columns] = np.arange(run.start, end)
        self.used += run.length
