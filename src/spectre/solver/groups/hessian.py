"""The forms in which the group solver can be given a Hessian `H` (s, s), shared by k outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spectre.linalg.gram import check_gram_memory, estimate_dense_gram_cost
from spectre.linalg.vector_kernels import dot
from spectre.matrix.sparse_kernels import SparseColumns
from spectre.runtime.jit import kernel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.groups.block_products import subtract_rows

# The cost of gathering an entry of a Gram matrix, and of the passes that then reduce it.
_GATHER_COST = 6.0
# Columns are padded with zeros to a multiple of this, so that no loop has a scalar remainder.
_VECTOR_LENGTH = 32


def contract_blocks(
    matrix: FloatArray, indices: IndexArray, vectors: FloatArray, starts: IndexArray
) -> FloatArray:
    """Return `Σᵢ v_g[i] matrix[g, h] v_h[i]` for `vectors` (k, s), and `matrix` at `indices`."""
    products = vectors.T @ vectors.copy()  # Without a copy, BLAS would mirror a triangle, slowly.
    _multiply_by_block(products, matrix, indices)
    if len(starts) == len(indices):
        return products
    return np.add.reduceat(np.add.reduceat(products, starts, axis=1), starts, axis=0)


class GroupHessian(ABC):
    matrix: FloatArray | None = None
    """What block descent reads, if it applies."""
    entries: SparseColumns | None = None
    """What it reads in addition, if the columns are sparse."""
    is_dense = True
    """Whether a product costs about as much as reading `gram`."""
    gram_cost: float = 0.0
    """The cost of the first use of `gram`."""

    @property
    @abstractmethod
    def gram(self) -> FloatArray:
        """`H` itself."""

    @property
    @abstractmethod
    def product_cost(self) -> float:
        """The cost of `multiply_rows` for one vector."""

    @abstractmethod
    def compute_diagonal(self) -> FloatArray:
        """Return the diagonal, or positive numbers that are roughly in proportion to it."""

    @abstractmethod
    def multiply_rows(self, vectors: FloatArray) -> FloatArray:
        """Return `vectors @ H`."""

    @abstractmethod
    def select_scaled(
        self, indices: IndexArray, scales: FloatArray, dtype: type = np.float64
    ) -> GroupHessian:
        """Return the Hessian in the variables `scales * coef[indices]`. Columns get `dtype`."""

    def compute_blocks(self, starts: IndexArray, offsets: IndexArray) -> FloatArray:
        """Return `DiagonalBlocks.values`. It needs a `matrix`."""
        assert self.matrix is not None
        return _gather_blocks(self.matrix, isinstance(self, GramHessian), starts, offsets)

    def estimate_radial_cost(self, size: int, group_count: int, output_count: int) -> float:
        """Return the cost of `compute_radial_gram` for `size` features, given `gram`."""
        return _GATHER_COST * size * size

    def compute_radial_gram(
        self, directions: FloatArray, starts: IndexArray, groups: IndexArray
    ) -> FloatArray:
        """Return the Hessian in the multiples of `directions` (k, s) of each of `groups`."""
        sizes = starts[groups + 1] - starts[groups]
        offsets = sizes.cumsum() - sizes
        indices = np.arange(sizes.sum()) + (starts[groups] - offsets).repeat(sizes)
        return contract_blocks(self.gram, indices, directions.take(indices, axis=1), offsets)


@kernel
def _gather_blocks(
    matrix: FloatArray, is_gram: bool, starts: IndexArray, offsets: IndexArray
) -> FloatArray:
    values = np.empty(offsets[-1])
    for group in range(len(starts) - 1):
        start, size, offset = starts[group], starts[group + 1] - starts[group], offsets[group]
        for i in range(size):
            for j in range(i + 1):
                row, column = start + i, start + j
                value = matrix[row, column] if is_gram else dot(matrix[row], matrix[column])
                values[offset + i * size + j] = values[offset + j * size + i] = value
    return values


@kernel
def _multiply_by_block(values: FloatArray, matrix: FloatArray, indices: IndexArray) -> None:
    for i in range(len(indices)):
        row = matrix[indices[i]]
        for j in range(len(indices)):
            values[i, j] *= row[np.uint64(indices[j])]


def _scale_gram(gram: FloatArray, indices: IndexArray, scales: FloatArray) -> FloatArray:
    gram = gram.take(indices, 0).take(indices, 1)
    if (scales != 1.0).any():
        gram /= scales
        gram /= scales[:, None]
    return gram


class GramHessian(GroupHessian):
    matrix: FloatArray

    def __init__(self, gram: FloatArray) -> None:
        self.matrix = gram

    @property
    def gram(self) -> FloatArray:
        return self.matrix

    @property
    def product_cost(self) -> float:
        return self.matrix.size

    def compute_diagonal(self) -> FloatArray:
        return self.matrix.diagonal().copy()

    def multiply_rows(self, vectors: FloatArray) -> FloatArray:
        return vectors @ self.matrix

    def select_scaled(
        self, indices: IndexArray, scales: FloatArray, dtype: type = np.float64
    ) -> GroupHessian:
        return GramHessian(_scale_gram(self.matrix, indices, scales))


class ColumnHessian(GroupHessian):
    """`H = columns @ columns.T`, for `columns` (s, n)."""

    matrix: FloatArray

    def __init__(self, columns: FloatArray) -> None:
        self.matrix, self.gram_cost = columns, estimate_dense_gram_cost(*columns.shape[::-1])

    @cached_property
    def gram(self) -> FloatArray:
        check_gram_memory(len(self.matrix))
        columns = self.matrix.astype(np.float64, copy=False)
        return columns @ columns.T

    @property
    def product_cost(self) -> float:
        return 2.0 * self.matrix.size

    def compute_diagonal(self) -> FloatArray:
        return np.asarray(np.vecdot(self.matrix, self.matrix), np.float64) + 1e-300

    def multiply_rows(self, vectors: FloatArray) -> FloatArray:
        products = vectors.astype(self.matrix.dtype, copy=False) @ self.matrix @ self.matrix.T
        return products.astype(np.float64, copy=False)

    def select_scaled(
        self, indices: IndexArray, scales: FloatArray, dtype: type = np.float64
    ) -> GroupHessian:
        row_count = self.matrix.shape[1]
        columns = np.empty((len(indices), row_count + -row_count % _VECTOR_LENGTH), dtype)
        _scale_rows(self.matrix, indices, scales, columns)
        return ColumnHessian(columns)

    def estimate_radial_cost(self, size: int, group_count: int, output_count: int) -> float:
        if output_count > 1:
            return super().estimate_radial_cost(size, group_count, output_count)
        row_count: int = self.matrix.shape[1]
        return size * row_count + estimate_dense_gram_cost(row_count, group_count)

    def compute_radial_gram(
        self, directions: FloatArray, starts: IndexArray, groups: IndexArray
    ) -> FloatArray:
        if len(directions) > 1:
            return super().compute_radial_gram(directions, starts, groups)
        columns = np.zeros((len(groups), self.matrix.shape[1]), self.matrix.dtype)
        _combine_columns(self.matrix, directions, starts, groups, columns)
        gram = (columns @ columns.T).astype(np.float64, copy=False)
        gram.flat[:: len(gram) + 1] *= 1.0 + 8 * float(
            np.finfo(columns.dtype).eps
        )  # Keeps it definite.
        return gram


@kernel
def _scale_rows(
    source: FloatArray, indices: IndexArray, scales: FloatArray, out: FloatArray
) -> None:
    for i in range(len(indices)):
        row, factor = source[indices[i]], 1.0 / scales[i]
        for j in range(len(row)):
            out[i, j] = factor * row[j]
        for j in range(len(row), out.shape[1]):
            out[i, j] = 0.0


@kernel
def _combine_columns(
    columns: FloatArray,
    directions: FloatArray,
    starts: IndexArray,
    groups: IndexArray,
    out: FloatArray,
) -> None:
    """Subtract the combination of each group's `columns` from its row of `out`."""
    for i in range(len(groups)):
        start, stop = starts[groups[i]], starts[groups[i] + 1]
        factors = directions[0, start:stop].reshape((1, stop - start))
        subtract_rows(columns, start, stop - start, factors, out[i : i + 1])


@dataclass
class OperatorHessian(GroupHessian):
    """A Hessian that is applied through rows that risk sets or many outputs couple."""

    multiply: Callable[[FloatArray], FloatArray]
    diagonal: FloatArray
    multiply_cost: float
    build_gram: Callable[[], FloatArray]
    gram_cost: float
    is_dense = False

    @cached_property
    def gram(self) -> FloatArray:
        return self.build_gram()

    @property
    def product_cost(self) -> float:
        return self.multiply_cost

    def compute_diagonal(self) -> FloatArray:
        return self.diagonal

    def multiply_rows(self, vectors: FloatArray) -> FloatArray:
        return self.multiply(vectors)

    def select_scaled(
        self, indices: IndexArray, scales: FloatArray, dtype: type = np.float64
    ) -> GroupHessian:
        def multiply_scaled(vectors: FloatArray) -> FloatArray:
            expanded = np.zeros((len(vectors), len(self.diagonal)))
            expanded[:, indices] = vectors / scales
            return self.multiply(expanded).take(indices, axis=1) / scales

        return OperatorHessian(
            multiply_scaled,
            self.diagonal[indices] / scales**2,
            self.multiply_cost,
            lambda: _scale_gram(self.gram, indices, scales),
            self.gram_cost,
        )
