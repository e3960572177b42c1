"""The interface of a design matrix."""

from abc import ABC, abstractmethod

import numpy as np

from spectre.linalg.gram import RowBlockReader, compute_blocked_gram
from spectre.matrix.block import FeatureBlock
from spectre.runtime.types import FloatArray, IndexArray


class DesignMatrix(ABC):
    """`Z = sqrt_weights * (X − mean)` of shape (n, p), which is never built.

    A subclass is constructed from `(X, row_weights, center, vectors)`. Its first pass over `X`
    finds `mean` and `squared_norms`, and also multiplies by `vectors`, which saves callers a second
    pass.
    """

    block_size: int | None
    """The elements in a block of `select_block` that is fastest, or None if it takes all rows."""
    shape: tuple[int, int]
    mean: FloatArray
    """(p,): zero if the matrix is not centered."""
    squared_norms: FloatArray
    """(p,): the diagonal of `ZᵀZ`."""
    initial_products: FloatArray
    """(k, p): `vectors @ Z` for the constructor's `vectors`."""
    shares_passes = True
    """Whether `multiply_transpose` costs less for several vectors together than for each alone."""

    @property
    def matvec_cost(self) -> float:
        """The cost of `multiply_transpose` on one vector."""
        return self.shape[0] * self.shape[1]

    def estimate_column_cost(self, feature_indices: IndexArray) -> float:
        """Return the cost of reading the entries of these features once."""
        return self.shape[0] * len(feature_indices)

    @abstractmethod
    def estimate_gram_cost(self, size: int) -> float:
        """Return the cost of the Gram matrix of `size` features."""

    @abstractmethod
    def extend_gram(
        self, gram: FloatArray, feature_indices: IndexArray, filled_count: int, dtype: type
    ) -> None:
        """Extend `gram[:filled_count, :filled_count]` to `ZᵀZ` on `feature_indices`, in place.

        The products may be computed with the precision of `dtype`.
        """

    @abstractmethod
    def extract_block(self, row_slice: slice, feature_indices: IndexArray) -> FloatArray:
        """Return `Z[row_slice, feature_indices]` as a new array."""

    @abstractmethod
    def multiply_coef(self, feature_indices: IndexArray, coef: FloatArray) -> FloatArray:
        """Return `coef @ Z[:, feature_indices].T`, of shape (m, n)."""

    @abstractmethod
    def multiply_transpose(self, vectors: FloatArray) -> FloatArray:
        """Return `vectors @ Z`, of shape (m, p)."""

    @abstractmethod
    def select_block(
        self, row_indices: IndexArray, feature_indices: IndexArray, center: FloatArray
    ) -> FeatureBlock:
        """Return `X[row_indices, feature_indices] − center` with a column of ones.

        Both indices are sorted. Without a `block_size`, the rows are all of positive weight.
        """

    def multiply_residual(
        self, feature_indices: IndexArray, coef: FloatArray, vector: FloatArray
    ) -> tuple[FloatArray, FloatArray] | None:
        """Return `r @ Z` (1, p) and `r @ r` (1,) for `r = vector − Z coef`, in a single pass.

        Returns None if `multiply_coef` followed by `multiply_transpose` is at least as fast.
        """
        return None

    def compute_row_gram(self, feature_indices: IndexArray, scales: FloatArray) -> FloatArray:
        """Return `A Aᵀ` (n, n) for `A = Z[:, feature_indices] * scales`."""
        read_columns = self.create_column_reader(feature_indices, scales)
        return compute_blocked_gram(read_columns, len(feature_indices), self.shape[0])

    def compute_eigenpairs(self, symmetric: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `numpy.linalg.eigh(symmetric)`, computed on the device that holds `X`."""
        return np.linalg.eigh(symmetric)

    def create_row_reader(self, feature_indices: IndexArray, scales: FloatArray) -> RowBlockReader:
        """Return a reader of `Z[:, feature_indices] * scales`."""
        return lambda row_slice: self.extract_block(row_slice, feature_indices) * scales

    def create_column_reader(
        self, feature_indices: IndexArray, scales: FloatArray
    ) -> RowBlockReader:
        """Return a reader of the transpose of `Z[:, feature_indices] * scales`."""
        all_rows = slice(0, self.shape[0])
        return lambda part: (self.extract_block(all_rows, feature_indices[part]) * scales[part]).T
