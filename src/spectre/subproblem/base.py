"""The interface of a least-squares loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Any, Self

import numpy as np

from spectre.linalg.gram import allocate_gram, compute_qr_factor
from spectre.linalg.min_norm import GramEigendecomposition
from spectre.matrix.base import DesignMatrix
from spectre.runtime.types import FloatArray, IndexArray
from spectre.subproblem.device_rows import DeviceRows
from spectre.subproblem.row_gram import RowGram
from spectre.subproblem.row_shard import RowRequest, RowShard
from spectre.subproblem.statistics import SummaryStatistics


class QuadraticModel(ABC):
    """The loss `|u − Zw|² / 2` of each of k outputs.

    With row weights `v`, `Z = √(v / Σv) (X − x_mean)` and `u = √(v / Σv) (y − y_mean)`. Without an
    intercept, both means are zero.

    Methods that take `(feature_indices, coef, output_indices)` evaluate m fits at once. Fit i
    belongs to output `output_indices[i]`, and is `coef[i]` on `feature_indices` and zero elsewhere.
    """

    statistics: SummaryStatistics
    build_centered: Callable[[], QuadraticModel] | None = None
    """For a model without an intercept: builds the same model with one."""
    is_out_of_core = False
    """Whether each operation costs a pass over a stream, so that few, large ones are best."""
    matrix: DesignMatrix | None = None
    """`Z`, if its rows are in this process. Such a model also has `get_target`."""

    row_gram: RowGram | None = None
    """That of a model of the same `X`, whose rows of positive weight include this one's."""
    shard: RowShard | None = None
    """The rows with their response, if they are in this process."""
    device: str | None = None
    """The accelerator that is to solve this model."""
    device_rows: DeviceRows | None = None
    """The rows as that accelerator reads them, if they are in this process."""

    @property
    def feature_count(self) -> int:
        return len(self.statistics.x_mean)

    @property
    def output_count(self) -> int:
        return len(self.statistics.y_mean)

    @property
    def output_indices(self) -> IndexArray:
        return np.arange(self.output_count)

    @property
    def feature_std(self) -> FloatArray:
        """(p,): each feature's standard deviation about its mean, with or without an intercept."""
        centered = self.build_centered() if self.build_centered else self
        return np.sqrt(centered.statistics.x_squared_norms)

    @property
    @abstractmethod
    def matvec_cost(self) -> float:
        """The cost of `compute_negative_gradient` for one fit."""

    @abstractmethod
    def estimate_gram_cost(self, size: int) -> float:
        """Return the cost of the Gram matrix of `size` features."""

    @abstractmethod
    def extend_gram(
        self, gram: FloatArray, feature_indices: IndexArray, filled_count: int, dtype: type
    ) -> None:
        """See `DesignMatrix.extend_gram`."""

    @abstractmethod
    def compute_negative_gradient(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return `Zᵀr` (m, p) and the residual sum of squares `|r|²` (m,), for `r = u − Zw`."""

    def compute_rss(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> FloatArray:
        """Return `|u − Zw|²` (m,)."""
        return self.compute_negative_gradient(feature_indices, coef, output_indices)[1]

    def bound_loss_roundoff(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> FloatArray:
        """Bound the error (m,) of each fit's loss from cancellation in `compute_rss`."""
        return np.zeros(len(coef))

    def select_outputs(self, output_indices: IndexArray) -> Self:
        model = copy(self)
        model.statistics = self.statistics.select_outputs(output_indices)
        return model

    def compute_gram(self, feature_indices: IndexArray | None = None) -> FloatArray:
        """Return `ZᵀZ` on `feature_indices`, or on all features."""
        if feature_indices is None:
            feature_indices = np.arange(self.feature_count)
        gram = allocate_gram(len(feature_indices))
        self.extend_gram(gram, feature_indices, 0, np.float64)
        return gram

    def compute_row_gram(self, scales: FloatArray) -> FloatArray:
        """Return `A Aᵀ` (n, n) for `A = Z * scales`. Requires `matrix`."""
        raise NotImplementedError(f"{type(self).__name__} does not store the rows.")

    def compute_eigenpairs(self, symmetric: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `numpy.linalg.eigh(symmetric)`, computed on the device that holds the data."""
        if self.matrix:
            return self.matrix.compute_eigenpairs(symmetric)
        return np.linalg.eigh(symmetric)

    def decompose_gram(self, feature_indices: IndexArray) -> GramEigendecomposition:
        """Return the eigendecomposition for features whose norms are not zero."""
        norms = np.sqrt(self.statistics.x_squared_norms[feature_indices])
        gram = self.compute_gram(feature_indices) / norms / norms[:, None]
        read_rows = None
        if self.matrix:
            read_rows = self.matrix.create_row_reader(feature_indices, 1 / norms)
        return GramEigendecomposition.from_eigenpairs(
            norms, self.compute_eigenpairs(gram), read_rows, self.statistics.row_count
        )

    def compute_gram_root(self, feature_indices: IndexArray) -> FloatArray:
        """Return an `R` whose `RᵀR` is the Gram matrix of these features, standardized."""
        norms = np.sqrt(self.statistics.x_squared_norms[feature_indices])
        if self.matrix:
            read_rows = self.matrix.create_row_reader(feature_indices, 1 / norms)
            return compute_qr_factor(read_rows, self.matrix.shape[0], np.zeros((0, len(norms))))
        values, vectors = np.linalg.eigh(
            self.compute_gram(feature_indices) / norms / norms[:, None]
        )
        return np.asarray((vectors * np.sqrt(np.maximum(values, 0.0))).T)

    def sum_request(self, request: RowRequest, local_indices: IndexArray) -> Any:
        """Sum `request` over the rows, whose columns `local_indices` are its features."""
        if self.shard is None:
            raise NotImplementedError(f"{type(self).__name__} does not store the rows.")
        return request.sum_rows(self.shard, local_indices)

    def get_target(self) -> FloatArray:
        """Return `u`, transposed to (k, n). Requires `matrix`."""
        raise NotImplementedError(f"{type(self).__name__} does not store the rows.")

    def compute_residuals(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> FloatArray:
        """Return `u − Zw` (m, n). Requires `matrix`."""
        target = self.get_target()
        assert self.matrix is not None
        if not (is_used := coef.any(axis=0)).all():
            feature_indices, coef = feature_indices[is_used], coef.compress(is_used, axis=1)
        residuals = self.matrix.multiply_coef(feature_indices, coef)
        for residual, output_index in zip(residuals, output_indices, strict=True):
            np.subtract(target[output_index], residual, out=residual)
        return residuals
