"""Some rows and features of a design matrix, for losses whose row weights change at each step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.linalg.gram import estimate_dense_gram_cost
from spectre.linalg.thin_products import MIN_CONTIGUOUS_LENGTH, multiply_thin
from spectre.matrix.sparse_kernels import SparseColumns
from spectre.matrix.sparse_products import multiply_coef, multiply_transpose, to_csc_array
from spectre.runtime.types import FloatArray, IndexArray

# The cost of multiplying two entries of a row in a product of sparse matrices.
PAIR_COST = 8.0
# Where BLAS is faster than that, dense panels have this many elements, or as many as the result.
_PANEL_SIZE = 2**20


class FeatureBlock(ABC):
    """`B = [X[rows, features] − center, 1]` of shape (n, s + 1), without row weights."""

    def prepare_reuse(self) -> FeatureBlock:
        """Return this block in the layout that is fastest for many products."""
        return self

    @abstractmethod
    def multiply_coef(self, coef: FloatArray) -> FloatArray:
        """Return `coef @ B.T`, of shape (m, n)."""

    @abstractmethod
    def multiply_transpose(self, vectors: FloatArray) -> FloatArray:
        """Return `vectors @ B`, of shape (m, s + 1)."""

    @abstractmethod
    def extract_columns(self, columns: IndexArray) -> FloatArray:
        """Return `B[:, columns].T`."""

    @abstractmethod
    def compute_gram(
        self, scales: FloatArray, outputs: IndexArray, columns: IndexArray
    ) -> FloatArray:
        """Return `AᵀA` for `A = B[:, columns] * scales[outputs].T`, with `scales` (k, n)."""

    @abstractmethod
    def to_sparse_columns(self) -> SparseColumns:
        """Return `B` in the format that coordinate descent reads."""


@dataclass(frozen=True)
class DenseBlock(FeatureBlock):
    """A block that is stored as an array, or as a tensor with conversions to and from NumPy."""

    values: Any
    to_storage: Callable[[Any], Any] = np.asarray
    to_host: Callable[[Any], FloatArray] = np.asarray
    multiply: Callable[[Any, Any], Any] = multiply_thin

    def prepare_reuse(self) -> FeatureBlock:
        row_count, width = self.values.shape
        if self.multiply is multiply_thin and width < MIN_CONTIGUOUS_LENGTH <= row_count:
            return DenseBlock(np.asfortranarray(self.values))
        return self

    def multiply_coef(self, coef: FloatArray) -> FloatArray:
        return self.to_host(self.multiply(self.to_storage(coef), self.values.T))

    def multiply_transpose(self, vectors: FloatArray) -> FloatArray:
        return self.to_host(self.multiply(self.to_storage(vectors), self.values))

    def extract_columns(self, columns: IndexArray) -> FloatArray:
        return self.to_host(self.values.T[self.to_storage(columns)])

    def compute_gram(
        self, scales: FloatArray, outputs: IndexArray, columns: IndexArray
    ) -> FloatArray:
        if len(scales) == 1 and len(columns) == self.values.shape[1]:
            scaled = self.values.T * self.to_storage(scales)
        else:
            scaled = self.values.T[self.to_storage(columns)]
            scaled *= self.to_storage(scales if len(scales) == 1 else scales[outputs])
        return self.to_host(scaled @ scaled.T)

    def to_sparse_columns(self) -> SparseColumns:
        row_count, width = self.values.shape
        data = np.ascontiguousarray(self.to_host(self.values.T)).reshape(-1)
        indptr = np.arange(0, len(data) + 1, row_count, dtype=np.uint64)
        # A column with an entry in every row is read without its indices.
        no_indices = np.empty(0, np.uint32)
        return SparseColumns(indptr, no_indices, data, np.zeros(width), np.ones(row_count))


@dataclass(frozen=True)
class SparseBlock(FeatureBlock):
    """A block whose `sqrt_weights` are 1. Its last column has no entries, and the mean −1."""

    columns: SparseColumns

    def multiply_coef(self, coef: FloatArray) -> FloatArray:
        return multiply_coef(self.columns, np.arange(coef.shape[1]), coef)

    def multiply_transpose(self, vectors: FloatArray) -> FloatArray:
        return multiply_transpose(self.columns, vectors)

    def extract_columns(self, columns: IndexArray) -> FloatArray:
        return multiply_coef(self.columns, columns, np.eye(len(columns)))

    def compute_gram(
        self, scales: FloatArray, outputs: IndexArray, columns: IndexArray
    ) -> FloatArray:
        entries = to_csc_array(self.columns)[:, columns]
        entries.data *= scales[outputs.repeat(np.diff(entries.indptr)), entries.indices]
        means = self.columns.mean[columns]
        # `A` is `entries − scales[outputs].T * means`.
        mean_terms = (scales @ entries)[outputs] * means[:, None]
        gram: FloatArray = (scales @ scales.T)[outputs][:, outputs] * np.outer(means, means)
        gram -= mean_terms + mean_terms.T
        row_lengths = np.bincount(entries.indices).astype(np.float64)
        if PAIR_COST * (row_lengths @ row_lengths) < estimate_dense_gram_cost(*entries.shape):
            return gram + (entries.T @ entries).toarray()  # type: ignore[no-any-return]
        rows, height = entries.tocsr(), max(_PANEL_SIZE // (len(columns) + 1), len(columns))
        for start in range(0, rows.shape[0], height):
            panel = rows[start : start + height].toarray()
            gram += panel.T @ panel
        return gram

    def to_sparse_columns(self) -> SparseColumns:
        return self.columns
