"""A Hessian of sparse columns, and the kernels through which block descent reads it."""

from functools import cached_property

import numpy as np

from spectre.linalg.gram import check_gram_memory
from spectre.linalg.vector_kernels import dot
from spectre.matrix.block import SparseBlock
from spectre.matrix.sparse_kernels import SparseColumns, add_column, dot_column
from spectre.matrix.sparse_products import (
    estimate_matvec_cost,
    multiply_coef,
    multiply_transpose,
    select_columns,
)
from spectre.runtime.jit import inner_kernel, kernel
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.groups.hessian import GroupHessian


class SparseHessian(GroupHessian):
    """`H = SᵀS − matrix @ matrix.T`, for the stored entries `S` (n, s) of `entries`.

    `matrix` (s, r) is the part that centering, or other free coordinates, explain. The state of
    descent has n + r elements: the changes of the residuals, and of their projections.
    """

    matrix: FloatArray
    entries: SparseColumns
    is_dense = False

    def __init__(self, entries: SparseColumns, projections: FloatArray, gram_cost: float) -> None:
        self.entries = entries._replace(mean=np.zeros(len(projections)))
        self.matrix, self.gram_cost = np.ascontiguousarray(projections), gram_cost

    @cached_property
    def gram(self) -> FloatArray:
        check_gram_memory(size := len(self.matrix))
        scales, columns = np.ones((1, len(self.entries.sqrt_weights))), np.arange(size)
        gram = SparseBlock(self.entries).compute_gram(scales, 0 * columns, columns)
        gram -= self.matrix @ self.matrix.T.copy()
        np.fill_diagonal(gram, self.compute_diagonal())
        return gram

    @property
    def product_cost(self) -> float:
        return 2 * estimate_matvec_cost(self.entries) + len(self.entries.sqrt_weights)

    def compute_diagonal(self) -> FloatArray:
        starts = np.arange(len(self.matrix) + 1)
        return self.compute_blocks(starts, offsets=starts)

    def compute_blocks(self, starts: IndexArray, offsets: IndexArray) -> FloatArray:
        return _gather_blocks(self.entries, self.matrix, starts, offsets)

    def multiply_rows(self, vectors: FloatArray) -> FloatArray:
        changes = multiply_coef(self.entries, np.arange(len(self.matrix)), vectors)
        return multiply_transpose(self.entries, changes) - vectors @ self.matrix @ self.matrix.T

    def select_scaled(
        self, indices: IndexArray, scales: FloatArray, dtype: type = np.float64
    ) -> GroupHessian:
        entries = select_columns(self.entries, indices)
        entries.data[:] /= scales.repeat(np.ediff1d(entries.indptr).astype(np.int64))
        return SparseHessian(entries, self.matrix[indices] / scales[:, None], self.gram_cost)


@kernel
def _gather_blocks(
    entries: SparseColumns, projections: FloatArray, starts: IndexArray, offsets: IndexArray
) -> FloatArray:
    values, column = np.empty(offsets[-1]), np.zeros(len(entries.sqrt_weights))
    for group in range(len(starts) - 1):
        start, size, offset = starts[group], starts[group + 1] - starts[group], offsets[group]
        for i in range(size):
            add_column(entries, start + i, 1.0, column)
            for j in range(i + 1):
                product = dot_column(entries, start + j, column)
                value = product - dot(projections[start + i], projections[start + j])
                if i == j:  # The free coordinates may explain a column up to round-off.
                    value = max(value, 16 * EPS * product, 1e-300)
                values[offset + i * size + j] = values[offset + j * size + i] = value
            add_column(entries, start + i, -1.0, column)
    return values


@inner_kernel
def multiply_columns(
    entries: SparseColumns,
    projections: FloatArray,
    start: int,
    stop: int,
    state: FloatArray,
    base: FloatArray,
    out: FloatArray,
) -> None:
    """Compute the columns `start:stop` of the negative gradient, which is `base` at zero state."""
    row_count = len(entries.sqrt_weights)
    for i in range(len(state)):
        vector = state[i]
        for j in range(start, stop):
            total = base[i, j] + dot_column(entries, j, vector)
            for index in range(projections.shape[1]):
                total -= projections[j, index] * vector[row_count + index]
            out[i, j] = total


@inner_kernel
def subtract_columns(
    entries: SparseColumns,
    projections: FloatArray,
    start: int,
    size: int,
    steps: FloatArray,
    state: FloatArray,
) -> None:
    """Update `state` for `steps[:, :size]` in the columns from `start` on."""
    row_count = len(entries.sqrt_weights)
    for i in range(len(state)):
        vector = state[i]
        for j in range(size):
            add_column(entries, start + j, -steps[i, j], vector)
            for index in range(projections.shape[1]):
                vector[row_count + index] -= steps[i, j] * projections[start + j, index]
