"""The design matrix of a sparse `X`, which is centered implicitly and never made dense."""

from functools import cached_property
from typing import Any

import numpy as np

from spectre.linalg.gram import allocate_gram
from spectre.matrix import sparse_kernels
from spectre.matrix.base import DesignMatrix
from spectre.matrix.block import DenseBlock, FeatureBlock, SparseBlock
from spectre.matrix.centering import RowWeights, center_columns
from spectre.matrix.sparse_kernels import SparseColumns
from spectre.matrix.sparse_products import (
    COLUMN_COST,
    ENTRY_COST,
    TASK_COST,
    can_share_passes,
    estimate_matvec_cost,
    multiply_coef,
    multiply_transpose,
    select_columns,
    to_csc_array,
)
from spectre.runtime.threads import get_thread_count, raise_if_cancelled, run_parallel, split_range
from spectre.runtime.types import FloatArray, IndexArray

# The Gram elements that one pass over the rows updates. They must stay in cache.
_PANEL_SIZE = 2**18
# The entries that are sampled to estimate how many pairs of entries share a row.
_SAMPLE_SIZE = 20_000
# Beyond this density, BLAS computes a row Gram matrix faster from dense blocks.
_MAX_ROW_GRAM_DENSITY = 0.15
# A block is made dense if it has at most this many elements, plus this many for each stored entry.
# Its products then cost less than the sparse ones with their overhead.
_MAX_DENSE_SIZE, _DENSE_ENTRY_RATIO = 2**15, 2


class SparseMatrix(DesignMatrix):
    """The design matrix of an `X` in canonical float64 CSC format."""

    block_size = None

    def __init__(self, X: Any, row_weights: RowWeights, center: bool, vectors: FloatArray) -> None:
        self.shape, sqrt_weights = X.shape, row_weights.sqrt_weights
        indptr, indices = X.indptr.astype(np.uint64), X.indices.astype(np.uint32)
        raw = SparseColumns(indptr, indices, X.data, sqrt_weights, sqrt_weights)
        self.mean, self.squared_norms, counts = sparse_kernels.compute_statistics(raw, center)
        weighted_rows = np.flatnonzero(sqrt_weights)
        indptr = np.zeros(len(counts) + 1, np.uint64)
        indptr[1:] = np.cumsum(np.where(counts < 0, len(weighted_rows), counts))
        indices, data = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1])
        self.columns = SparseColumns(indptr, indices, data, self.mean.copy(), sqrt_weights)
        sparse_kernels.copy_weighted_entries(raw, counts, self.columns)
        for j in np.flatnonzero(counts < 0):  # These columns are centered explicitly.
            column, squared_norm, mean = center_columns(X[:, [j]].toarray(), row_weights, True)
            entries = slice(*indptr[j : j + 2])
            indices[entries], data[entries] = weighted_rows, column[0, weighted_rows]
            self.columns.mean[j], self.mean[j], self.squared_norms[j] = 0, mean[0], squared_norm[0]
        self.shares_passes = can_share_passes(self.columns)
        with np.errstate(invalid="ignore", over="ignore"):  # The caller reports non-finite values.
            self.initial_products = self.multiply_transpose(vectors)

    @cached_property
    def _csc_array(self) -> Any:
        return to_csc_array(self.columns)

    @cached_property
    def _pair_count(self) -> float:
        """The pairs of entries that share a row: the products in the full Gram matrix."""
        entry_count = len(self.columns.data)
        sampled = sparse_kernels.estimate_pair_count(self.columns, entry_count // _SAMPLE_SIZE + 1)
        return max(entry_count**2 / (2 * self.shape[0]), sampled)

    @property
    def matvec_cost(self) -> float:
        return estimate_matvec_cost(self.columns)

    def estimate_column_cost(self, feature_indices: IndexArray) -> float:
        return ENTRY_COST * self.columns.count_entries(feature_indices)

    def estimate_sweep_cost(self, feature_indices: IndexArray) -> float:
        """Return the cost of one coordinate descent sweep that updates the residual."""
        entry_cost = self.estimate_column_cost(feature_indices)
        return 2.0 * (entry_cost + COLUMN_COST * len(feature_indices) + self.shape[0])

    def estimate_gram_cost(self, size: int) -> float:
        fraction = size / self.shape[1]
        entry_visits = fraction * (5 * len(self.columns.data) + fraction * self._pair_count)
        return ENTRY_COST * (entry_visits + size**2)

    def extract_block(self, row_slice: slice, feature_indices: IndexArray) -> FloatArray:
        block: FloatArray = self._csc_array[:, feature_indices][row_slice].toarray()
        block -= np.outer(self.columns.sqrt_weights[row_slice], self.columns.mean[feature_indices])
        return block

    def extend_gram(
        self, gram: FloatArray, feature_indices: IndexArray, filled_count: int, dtype: type
    ) -> None:
        columns, size = self.columns, len(feature_indices)
        entry_count, new_count = columns.count_entries(feature_indices), size - filled_count
        transposed = columns._replace(
            indptr=np.zeros(self.shape[0] + 2, np.uint64),
            indices=np.empty(entry_count, np.uint32),
            data=np.empty(entry_count),
        )
        sparse_kernels.transpose_columns(columns, feature_indices, transposed)

        def fill_panel(panel: slice) -> None:
            raise_if_cancelled()
            start, stop = filled_count + panel.start, filled_count + panel.stop
            sparse_kernels.fill_gram_rows(columns, feature_indices, transposed, start, stop, gram)

        cost = self.estimate_gram_cost(size) - self.estimate_gram_cost(filled_count)
        panel_count = max(3 * get_thread_count(cost) - 2, new_count * size // _PANEL_SIZE)
        run_parallel(fill_panel, split_range(new_count, panel_count)[::-1], cost)

    def copy_columns(self, feature_indices: IndexArray) -> SparseColumns:
        return select_columns(self.columns, feature_indices)

    def compute_row_gram(self, feature_indices: IndexArray, scales: FloatArray) -> FloatArray:
        columns, size, row_count = self.columns, len(feature_indices), self.shape[0]
        entry_count = columns.count_entries(feature_indices)
        if entry_count >= _MAX_ROW_GRAM_DENSITY * row_count * size:
            return super().compute_row_gram(feature_indices, scales)
        weights, lower = scales * scales, allocate_gram(row_count)
        lower[:] = 0.0
        mean_term = -0.5 * (weights @ columns.mean[feature_indices] ** 2) * columns.sqrt_weights
        for part in split_range(size, int(entry_count**2 / size // (100 * TASK_COST))):
            raise_if_cancelled()
            arguments = feature_indices[part], weights[part], lower, mean_term
            sparse_kernels.accumulate_row_gram(columns, *arguments)
        lower.flat[:: row_count + 1] /= 2
        lower -= np.outer(mean_term, columns.sqrt_weights)
        return lower + lower.T

    def multiply_coef(self, feature_indices: IndexArray, coef: FloatArray) -> FloatArray:
        return multiply_coef(self.columns, feature_indices, coef)

    def multiply_transpose(self, vectors: FloatArray) -> FloatArray:
        return multiply_transpose(self.columns, vectors)

    def select_block(
        self, row_indices: IndexArray, feature_indices: IndexArray, center: FloatArray
    ) -> FeatureBlock:
        source, entry_count = self.columns, self.columns.count_entries(feature_indices)
        positions = np.full(self.shape[0], -1)
        positions[row_indices] = np.arange(len(row_indices))
        mean = source.mean[feature_indices] + (center - self.mean[feature_indices])
        columns = SparseColumns(
            np.zeros(len(feature_indices) + 2, np.uint64),
            np.empty(entry_count, np.uint32),
            np.empty(entry_count),
            np.append(mean, -1.0),
            np.ones(len(row_indices)),
        )
        sparse_kernels.copy_unweighted_entries(source, positions, feature_indices, columns)
        size = len(row_indices) * len(columns.mean)
        if size > _MAX_DENSE_SIZE + _DENSE_ENTRY_RATIO * entry_count:
            return SparseBlock(columns)
        return DenseBlock(to_csc_array(columns).toarray(order="F") - columns.mean)
