"""Products with `SparseColumns`, divided among threads."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from spectre.matrix import sparse_kernels
from spectre.matrix.sparse_kernels import SparseColumns
from spectre.runtime.threads import raise_if_cancelled, run_parallel, split_range
from spectre.runtime.types import FloatArray, IndexArray

# The costs of visiting one stored entry and one column.
ENTRY_COST, COLUMN_COST = 4, 30
# The cost of one task of a pass. Columns differ widely in length, so tasks outnumber threads.
TASK_COST = 500_000
# The vectors that one pass multiplies by.
_VECTOR_BATCH_SIZE = 8
# With fewer entries in a row, interleaving those vectors would copy more than the matrix holds.
_MIN_BATCH_ROW_LENGTH = 6


def estimate_matvec_cost(columns: SparseColumns) -> float:
    return ENTRY_COST * len(columns.data) + COLUMN_COST * len(columns.mean)


def can_share_passes(columns: SparseColumns) -> bool:
    return len(columns.data) >= _MIN_BATCH_ROW_LENGTH * len(columns.sqrt_weights)


def to_csc_array(columns: SparseColumns) -> Any:
    """Return the stored entries `S` as a SciPy array."""
    (indptr, indices, data), shape = columns[:3], (len(columns.sqrt_weights), len(columns.mean))
    if max(len(data), shape[0]) < 2**31:  # SciPy then shares the row indices.
        index_arrays = indices.view(np.int32), indptr.astype(np.int32)
        return scipy.sparse.csc_array((data, *index_arrays), shape)
    return scipy.sparse.csc_array((data, indices.astype(int), indptr.astype(int)), shape)


def select_columns(columns: SparseColumns, feature_indices: IndexArray) -> SparseColumns:
    """Return a contiguous copy of some columns."""
    entries = to_csc_array(columns)[:, feature_indices]
    return columns._replace(
        indptr=entries.indptr.astype(np.uint64),
        indices=entries.indices.astype(np.uint32),
        data=entries.data,
        mean=columns.mean[feature_indices],
    )


def multiply_coef(
    columns: SparseColumns, feature_indices: IndexArray, coef: FloatArray
) -> FloatArray:
    """Return `coef @ Z[:, feature_indices].T`."""
    out = np.empty((len(coef), len(columns.sqrt_weights)))
    sparse_kernels.multiply_coef(columns, feature_indices, np.ascontiguousarray(coef), out)
    return out


def multiply_transpose(columns: SparseColumns, vectors: FloatArray) -> FloatArray:
    """Return `vectors @ Z`."""
    feature_count, cost = len(columns.mean), estimate_matvec_cost(columns)
    out = np.empty((len(vectors), feature_count))
    parts = split_range(feature_count, int(cost // TASK_COST))

    def run_kernel(kernel: Any, arguments: tuple[Any, ...], part: slice) -> None:
        kernel(columns, part.start, part.stop, *arguments)

    if len(vectors) == 1 or not can_share_passes(columns):
        for vector, product in zip(np.ascontiguousarray(vectors), out, strict=True):
            task = partial(run_kernel, sparse_kernels.multiply_vector, (vector, product))
            run_parallel(task, parts, cost)
            product -= (vector @ columns.sqrt_weights) * columns.mean
        return out
    interleaved = np.zeros((len(columns.sqrt_weights), _VECTOR_BATCH_SIZE))
    for start in range(0, len(vectors), _VECTOR_BATCH_SIZE):
        raise_if_cancelled()
        batch = vectors[start : start + _VECTOR_BATCH_SIZE]
        interleaved[:, : len(batch)] = batch.T
        arguments = interleaved, batch @ columns.sqrt_weights, out[start : start + len(batch)]
        run_parallel(partial(run_kernel, sparse_kernels.multiply_batch, arguments), parts, cost)
    return out
