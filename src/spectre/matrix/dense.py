"""The design matrix of a dense array, which is read in place and never copied."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial, reduce
from operator import iadd
from typing import Any

import numpy as np

from spectre.linalg.gram import BLAS_SPEED, estimate_dense_gram_cost
from spectre.matrix import dense_kernels
from spectre.matrix.base import DesignMatrix
from spectre.matrix.block import DenseBlock, FeatureBlock
from spectre.matrix.centering import RowWeights
from spectre.matrix.dense_kernels import COLUMN_MAJOR_KERNELS, ROW_MAJOR_KERNELS, BlockRange
from spectre.matrix.dtype_conversion import CONVERTING_KERNELS, is_kernel_compatible
from spectre.runtime.threads import get_thread_count, raise_if_cancelled, run_parallel, split_range
from spectre.runtime.types import EPS, FloatArray, IndexArray

# The elements in a centered block, which stays in a core's cache until BLAS has read it.
_BLOCK_SIZE = 2**17
# A block that feeds a matrix product needs this many rows to amortize accumulating the result.
_MIN_PRODUCT_ROWS = 1024
# The Gram columns in one task. Each task centers its own blocks, which a wider panel amortizes.
_PANEL_SIZE = 512
# Up to this many vectors, reading `X` in place is faster than centering blocks of it for BLAS.
_MAX_IN_PLACE_VECTORS = 16
# From this many vectors, BLAS is faster than the kernels, if it need not center `X` first. That
# holds while no squared mean exceeds this multiple of its variance.
_MIN_BLAS_VECTORS, _MAX_SQUARED_MEAN_RATIO = 7, 16.0
# Features whose squared norms are within this factor of 1 can be multiplied in float32.
_FLOAT32_RANGE = 1e20
# Gathering this fraction of the features from each row touches as much memory as a full pass.
_MIN_FUSED_DENSITY = 0.03


class DenseMatrix(DesignMatrix):
    """The design matrix of an array `X` of any real dtype and memory order."""

    block_size = _BLOCK_SIZE

    def __init__(self, X: Any, row_weights: RowWeights, center: bool, vectors: FloatArray) -> None:
        if not is_kernel_compatible(X):
            self._kernels, storage = CONVERTING_KERNELS, X
        elif X.flags.c_contiguous:
            self._kernels, storage = ROW_MAJOR_KERNELS, X
        else:
            self._kernels, storage = COLUMN_MAJOR_KERNELS, X.T
        self._storage = storage.view()
        self._storage.flags.writeable = False  # One compiled signature then serves all input.
        self.shape = row_count, feature_count = X.shape
        self._sqrt_weights, weights = row_weights.sqrt_weights, row_weights.values
        # Rows of weight 0 are zero in `Z`. Products skip them, which makes a fold cheap.
        self._weighted_rows = np.arange(row_count) if weights is None else weights.nonzero()[0]

        # Sums relative to one row avoid the cancellation that a large mean would cause.
        reference_row = X[row_weights.reference_index]
        shift = reference_row.astype(np.float64) if center else np.zeros(feature_count)
        offset, squares, first_product = self._sum_over_ranges(
            lambda block_range, sums: self._kernels.accumulate_moments(
                self._storage, block_range, shift, self._sqrt_weights, vectors[0], sums
            ),
            3,
        )
        if not center:
            offset[:] = 0.0
        with np.errstate(invalid="ignore", over="ignore"):  # The caller reports non-finite values.
            self.mean = shift + offset
            self._mean_roundoff = offset - (self.mean - shift)
            self.squared_norms = np.maximum(squares - offset * offset, 0.0)
            # With `center`, the vectors are centered too, so `shift` can stand in for the mean.
            self.initial_products = (
                first_product[None] if len(vectors) == 1 else self.multiply_transpose(vectors)
            )

    def estimate_gram_cost(self, size: int) -> float:
        return estimate_dense_gram_cost(len(self._weighted_rows), size)

    def extract_block(self, row_slice: slice, feature_indices: IndexArray) -> FloatArray:
        row_indices = np.arange(row_slice.start, row_slice.stop)
        _, block = next(self._iterate_blocks(row_indices, feature_indices, row_slice.stop))
        # Round-off in a large mean is negligible in a product, but a QR factor would resolve it.
        roundoff = self._mean_roundoff[feature_indices]
        if (roundoff * roundoff > (16 * EPS) ** 2 * self.squared_norms[feature_indices]).any():
            block -= np.outer(self._sqrt_weights[row_slice], roundoff)
        return block

    def extend_gram(
        self, gram: FloatArray, feature_indices: IndexArray, filled_count: int, dtype: type
    ) -> None:
        size, squared_norms = len(feature_indices), self.squared_norms[feature_indices]
        if dtype is np.float32 and not (
            squared_norms.min() > 1 / _FLOAT32_RANGE and squared_norms.max() < _FLOAT32_RANGE
        ):
            dtype = np.float64
        cost = self.estimate_gram_cost(size) - self.estimate_gram_cost(filled_count)
        row_partitions, new_count = self._partition_rows(cost), size - filled_count

        def multiply_panel(start: int, stop: int, rows: IndexArray) -> FloatArray:
            blocks = self._iterate_blocks(rows, feature_indices[:stop], _MIN_PRODUCT_ROWS, dtype)
            return _sum_in_place(_compute_gram_rows(block, start) for _, block in blocks)

        for panel in reversed(split_range(new_count, -(-new_count // _PANEL_SIZE))):
            start, stop = filled_count + panel.start, filled_count + panel.stop
            products = run_parallel(partial(multiply_panel, start, stop), row_partitions, cost)
            gram[start:stop, :stop] = product = _sum_in_place(products)
            gram[:start, start:stop] = product[:, :start].T

    def multiply_coef(self, feature_indices: IndexArray, coef: FloatArray) -> FloatArray:
        products, size = np.zeros((len(coef), self.shape[0])), len(feature_indices)
        is_sequential = self._kernels is ROW_MAJOR_KERNELS and len(coef) <= _MAX_IN_PLACE_VECTORS

        def multiply_partition(rows: IndexArray) -> None:
            panel_size = max(_PANEL_SIZE, _BLOCK_SIZE // len(rows))
            if size <= panel_size or is_sequential:
                for index, block in self._iterate_blocks(rows, feature_indices, 4 * len(coef)):
                    products[:, index] = coef @ block.T
                return
            for panel in split_range(size, size // panel_size):
                blocks = self._iterate_blocks(rows, feature_indices[panel], _MIN_PRODUCT_ROWS)
                for index, block in blocks:
                    products[:, index] += coef[:, panel] @ block.T

        cost = len(self._weighted_rows) * size * (2 + len(coef) / BLAS_SPEED)
        run_parallel(multiply_partition, self._partition_rows(cost), cost)
        return products

    def multiply_residual(
        self, feature_indices: IndexArray, coef: FloatArray, vector: FloatArray
    ) -> tuple[FloatArray, FloatArray] | None:
        (row_count, feature_count), cost = self.shape, self.matvec_cost
        is_sparse = np.count_nonzero(coef) < _MIN_FUSED_DENSITY * feature_count
        if self._kernels is not ROW_MAJOR_KERNELS or is_sparse:
            return None
        dense_coef, residual = np.zeros(feature_count), vector.copy()
        dense_coef[feature_indices] = coef

        def multiply_partition(rows: slice) -> FloatArray:
            product, row_range = np.zeros(feature_count), (rows.start, rows.stop)
            arguments = self.mean, self._sqrt_weights, dense_coef, residual, product
            dense_kernels.multiply_residual(self._storage, row_range, *arguments)
            return product

        partitions = split_range(row_count, get_thread_count(cost))
        product = _sum_in_place(run_parallel(multiply_partition, partitions, cost))
        return product[None], np.array([residual @ residual])

    @cached_property
    def _uncentered_matrix(self) -> FloatArray | None:
        """`X`, if BLAS can read it in place and centering a product afterwards is accurate."""
        if self._kernels is CONVERTING_KERNELS or self._storage.dtype != np.float64:
            return None
        if 2 * len(self._weighted_rows) < self.shape[0]:
            return None
        if (self.mean * self.mean > _MAX_SQUARED_MEAN_RATIO * self.squared_norms).any():
            return None
        return np.asarray(self._storage if self._kernels is ROW_MAJOR_KERNELS else self._storage.T)

    def multiply_transpose(self, vectors: FloatArray) -> FloatArray:
        def accumulate_uncentered(block_range: BlockRange, out: FloatArray) -> None:
            rows, columns = slice(*block_range[:2]), slice(*block_range[2:])
            weighted = vectors[:, rows] * self._sqrt_weights[rows]
            np.matmul(weighted, self._uncentered_matrix[rows, columns], out=out[:, columns])  # type: ignore[index]
            dense_kernels.subtract_outer(
                out, columns.start, weighted.sum(axis=1), self.mean[columns]
            )

        def accumulate_in_place(block_range: BlockRange, out: FloatArray) -> None:
            self._kernels.accumulate_products(
                self._storage, block_range, self.mean, self._sqrt_weights, vectors, out
            )

        def accumulate_with_blas(block_range: BlockRange, out: FloatArray) -> None:
            top, bottom, left, right = block_range
            rows = self._weighted_rows[slice(*self._weighted_rows.searchsorted([top, bottom]))]
            for start in range(left, right if len(rows) else left, _PANEL_SIZE):
                panel = np.arange(start, min(start + _PANEL_SIZE, right))
                for index, block in self._iterate_blocks(rows, panel, _MIN_PRODUCT_ROWS):
                    out[:, start : start + len(panel)] += vectors[:, index] @ block

        is_batch = len(vectors) >= _MIN_BLAS_VECTORS
        if is_batch and self._uncentered_matrix is not None:
            return self._sum_over_ranges(accumulate_uncentered, len(vectors))
        is_few = len(vectors) <= _MAX_IN_PLACE_VECTORS
        accumulate = accumulate_in_place if is_few else accumulate_with_blas
        return self._sum_over_ranges(accumulate, len(vectors))

    def select_block(
        self, row_indices: IndexArray, feature_indices: IndexArray, center: FloatArray
    ) -> FeatureBlock:
        size, row_count = len(feature_indices), len(row_indices)
        arguments = np.arange(size), center, np.ones(row_count), np.empty(row_count * (size + 1))
        values = self._kernels.gather_block(self._storage, row_indices, feature_indices, *arguments)
        values[:, -1] = 1.0
        return DenseBlock(values)

    def _partition_rows(self, cost: float) -> list[IndexArray]:
        """Split the rows of positive weight among threads."""
        rows = self._weighted_rows
        return [rows[part] for part in split_range(len(rows), get_thread_count(cost))]

    def _iterate_blocks(
        self, rows: IndexArray, feature_indices: IndexArray, min_rows: int, dtype: type = np.float64
    ) -> Iterator[tuple[IndexArray | slice, FloatArray]]:
        """Yield row blocks of `Z[rows, feature_indices]` with their row index, in one buffer."""
        size, positions = len(feature_indices), feature_indices.argsort()
        sorted_indices = feature_indices[positions]  # Memory is read fastest in order.
        gather = partial(self._kernels.gather_block, self._storage)
        mean = self.mean[sorted_indices]
        block_count = -(-len(rows) // max(min_rows, _BLOCK_SIZE // max(1, size)))
        buffer: Any = np.empty(-(-len(rows) // block_count) * size, dtype)
        for part in split_range(len(rows), block_count):
            raise_if_cancelled()
            block_rows = rows[part]
            first, last = block_rows.item(0), block_rows.item(-1)
            index = slice(first, last + 1) if last - first < len(block_rows) else block_rows
            sqrt_weights, out = self._sqrt_weights[index], buffer[: len(block_rows) * size]
            yield index, gather(block_rows, sorted_indices, positions, mean, sqrt_weights, out)

    def _sum_over_ranges(
        self, accumulate: Callable[[BlockRange, FloatArray], None], sum_count: int
    ) -> FloatArray:
        """Return the (sum_count, p) sums of `accumulate`, splitting the longer axis by thread."""
        row_count, feature_count = self.shape
        cost = self.matvec_cost * (1 + sum_count / BLAS_SPEED)
        parts = split_range(max(self.shape), get_thread_count(cost))
        if row_count < feature_count:
            sums = [np.zeros((sum_count, feature_count))]
            tasks = [((0, row_count, part.start, part.stop), sums[0]) for part in parts]
        else:
            sums = [np.zeros((sum_count, feature_count)) for _ in parts]
            ranges = [(part.start, part.stop, 0, feature_count) for part in parts]
            tasks = list(zip(ranges, sums, strict=True))
        run_parallel(lambda task: accumulate(*task), tasks, cost)
        return _sum_in_place(sums)


def _sum_in_place(arrays: Iterator[FloatArray] | list[FloatArray]) -> FloatArray:
    return reduce(iadd, arrays)


def _compute_gram_rows(block: FloatArray, start: int) -> FloatArray:
    """Return `block[:, start:].T @ block`, with the symmetric part at half the cost."""
    old_columns, new_columns = block[:, :start], block[:, start:]
    product = np.empty((new_columns.shape[1], block.shape[1]), block.dtype)
    np.matmul(new_columns.T, new_columns, out=product[:, start:])
    if start:
        np.matmul(new_columns.T, old_columns, out=product[:, :start])
    return product
