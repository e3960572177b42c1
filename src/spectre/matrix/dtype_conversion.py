"""Passes over an array that the kernels cannot read in place, such as a memory map of int8.

Each converts one block at a time, and passes it to the row-major kernel.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from spectre.matrix.dense_kernels import ROW_MAJOR_KERNELS, BlockRange, DenseKernels, Matrix
from spectre.runtime.threads import split_range
from spectre.runtime.types import FloatArray, IndexArray

# The elements that are converted at a time, so that they stay in a core's cache.
_BLOCK_SIZE = 2**17


def get_working_dtype(dtype: Any) -> Any:
    """Return float32 if it holds every value of `dtype`, and otherwise float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def is_kernel_compatible(X: Any) -> bool:
    """Return whether the kernels can read `X` in place."""
    return bool(X.dtype == get_working_dtype(X.dtype) and X.flags.forc and X.flags.aligned)


def _convert_block(values: Any) -> Matrix:
    block: Matrix = values.astype(get_working_dtype(values.dtype), order="C")
    block.flags.writeable = False
    return block


def _iterate_blocks(
    X: Any, block_range: BlockRange, out: FloatArray
) -> Iterator[tuple[Matrix, BlockRange, slice, slice, FloatArray]]:
    """Yield each block, its full range, its rows and columns in `X`, and its sums for `out`."""
    top, bottom, left, right = block_range
    for panel in split_range(right - left, (right - left) * 16 // _BLOCK_SIZE):
        columns, panel_size = slice(left + panel.start, left + panel.stop), panel.stop - panel.start
        sums = np.zeros((len(out), panel_size))
        for part in split_range(bottom - top, (bottom - top) * panel_size // _BLOCK_SIZE):
            rows = slice(top + part.start, top + part.stop)
            block = _convert_block(X[rows, columns])
            yield block, (0, len(block), 0, panel_size), rows, columns, sums
        out[:, columns] += sums


def _accumulate_moments(
    X: Any,
    block_range: BlockRange,
    shift: FloatArray,
    sqrt_weights: FloatArray,
    vector: FloatArray,
    out: FloatArray,
) -> None:
    for block, full_range, rows, columns, sums in _iterate_blocks(X, block_range, out):
        ROW_MAJOR_KERNELS.accumulate_moments(
            block, full_range, shift[columns], sqrt_weights[rows], vector[rows], sums
        )


def _accumulate_products(
    X: Any,
    block_range: BlockRange,
    mean: FloatArray,
    sqrt_weights: FloatArray,
    vectors: FloatArray,
    out: FloatArray,
) -> None:
    for block, full_range, rows, columns, sums in _iterate_blocks(X, block_range, out):
        ROW_MAJOR_KERNELS.accumulate_products(
            block, full_range, mean[columns], sqrt_weights[rows], vectors[:, rows].copy(), sums
        )


def _gather_block(X: Any, rows: IndexArray, columns: IndexArray, *arguments: Any) -> Any:
    block = _convert_block(X[np.ix_(rows, columns)])
    all_rows, all_columns = np.arange(len(rows)), np.arange(len(columns))
    return ROW_MAJOR_KERNELS.gather_block(block, all_rows, all_columns, *arguments)


CONVERTING_KERNELS = DenseKernels(_accumulate_moments, _gather_block, _accumulate_products)
