"""The Gram matrix and the QR factor of a tall matrix that is read in row blocks."""

from collections.abc import Callable, Iterator

import numpy as np

from spectre.runtime.memory import check_memory
from spectre.runtime.threads import get_thread_count, raise_if_cancelled, run_parallel, split_range
from spectre.runtime.types import FloatArray

# The unit of all cost estimates is the time to stream one number from memory. BLAS performs this
# many multiply-adds in that time.
BLAS_SPEED = 7.0
# The rows in one block: enough for BLAS to run at full speed, at a negligible memory cost.
_BLOCK_ROWS = 512
# Blocks of a narrow matrix have this many elements instead, to amortize the Python overhead.
_BLOCK_SIZE = 2**17

type RowBlockReader = Callable[[slice], FloatArray]
"""Returns a slice of the rows of a matrix `A` that is never built in full."""


def estimate_dense_gram_cost(row_count: int, feature_count: int) -> float:
    """Return the cost of gathering dense columns and forming their symmetric product."""
    return row_count * feature_count * (1 + feature_count / (2 * BLAS_SPEED))


def check_gram_memory(size: int) -> None:
    """Raise MemoryError unless a (size, size) array and its Cholesky factor fit in memory."""
    check_memory(
        12.0 * size * size,
        f"A {size:,} × {size:,} Gram matrix with its factor",
        "A larger alpha or l1_ratio selects fewer features; or pass fewer columns in X.",
    )


def allocate_gram(size: int) -> FloatArray:
    check_gram_memory(size)
    return np.empty((size, size))


def append_gram_rows(gram: FloatArray, new_rows: FloatArray) -> None:
    """Write `new_rows` as the last rows of a symmetric leading block of `gram`, and mirror them."""
    size = new_rows.shape[1]
    start = size - len(new_rows)
    gram[start:size, :size] = new_rows
    gram[:start, start:size] = new_rows[:, :start].T


def compute_blocked_gram(read_rows: RowBlockReader, row_count: int, size: int) -> FloatArray:
    """Return `AᵀA` for `A` of shape (row_count, size)."""

    def accumulate_partition(row_partition: slice) -> FloatArray:
        gram = allocate_gram(size)
        gram[:] = 0.0
        block_rows = max(_BLOCK_ROWS, _BLOCK_SIZE // size)
        for block in iterate_blocks(read_rows, row_partition, block_rows):
            gram += block.T @ block
        return gram

    cost = row_count * size * size / (2 * BLAS_SPEED)
    # Each thread needs its own result, which must not be larger than its partition of `A`.
    partitions = split_range(row_count, min(get_thread_count(cost), row_count // size))
    total, *partial_grams = run_parallel(accumulate_partition, partitions, cost)
    for partial_gram in partial_grams:
        total += partial_gram
    return total


def compute_qr_factor(
    read_rows: RowBlockReader, row_count: int, initial_rows: FloatArray
) -> FloatArray:
    """Return the triangular `R` with `RᵀR = initial_rowsᵀ initial_rows + AᵀA`.

    It has twice the correct digits of a Cholesky factor of that sum.
    """
    factor, block_rows = initial_rows, max(_BLOCK_ROWS, 2 * initial_rows.shape[1])
    for block in iterate_blocks(read_rows, slice(0, row_count), block_rows):
        factor = np.asarray(np.linalg.qr(np.concatenate([factor, block]), mode="r"))
    return factor


def iterate_blocks(read_rows: RowBlockReader, rows: slice, step: int) -> Iterator[FloatArray]:
    for start in range(rows.start, rows.stop, step):
        raise_if_cancelled()
        yield read_rows(slice(start, min(start + step, rows.stop)))
