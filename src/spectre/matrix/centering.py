"""Row weights, and the weighted centering of dense columns."""

from typing import NamedTuple

import numpy as np

from spectre.runtime.threads import run_parallel, split_range
from spectre.runtime.types import FloatArray

# The columns that are centered together: a few cache lines of each row.
_PANEL_SIZE = 16


class RowWeights(NamedTuple):
    """The weights `v` of n rows."""

    values: FloatArray | None
    """(n,), or None if all are 1."""
    total_weight: float
    sample_count: float
    """The number of rows, where a weight of 3 counts as three rows, and a weight of 0 as none."""
    sqrt_weights: FloatArray
    """(n,): `√(v / total_weight)`."""
    reference_index: int
    """A row of maximal weight. Sums are taken relative to it, so a constant centers to zero."""

    @classmethod
    def from_array(cls, weights: FloatArray | None, row_count: int) -> RowWeights:
        if weights is None:
            total = float(row_count)
            return cls(None, total, total, np.full(row_count, row_count**-0.5), 0)
        total, sample_count = float(weights.sum()), float(np.maximum(weights, weights > 0).sum())
        return cls(weights, total, sample_count, np.sqrt(weights / total), int(weights.argmax()))


def center_columns(
    values: FloatArray, row_weights: RowWeights, center: bool
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return `sqrt_weights * (values − mean)` transposed to (k, n), its row norms², and `mean`.

    `values` is (n, k). Unless `center` is true, `mean` is zero.
    """
    (row_count, column_count), (weights, total_weight) = values.shape, row_weights[:2]
    reference = values[row_weights.reference_index]
    mean = reference.astype(np.float64) if center else np.zeros(column_count)
    centered, squared_norms = np.empty((column_count, row_count)), np.empty(column_count)

    def center_panel(columns: slice) -> None:
        with np.errstate(invalid="ignore", over="ignore"):  # The caller reports non-finite values.
            panel = np.subtract(values.T[columns], mean[columns, None], out=centered[columns])
            if center:
                if weights is None:
                    offset = panel.sum(axis=1) / row_count
                else:
                    offset = panel @ (weights / total_weight)
                panel -= offset[:, None]
                mean[columns] += offset
            panel *= row_weights.sqrt_weights
            squared_norms[columns] = np.vecdot(panel, panel)

    panels = split_range(column_count, column_count // _PANEL_SIZE)
    run_parallel(center_panel, panels, 4 * values.size)
    return centered, squared_norms, mean
