"""The quadratic model of a design matrix and a target."""

from functools import partial
from math import ceil
from typing import Any, Self

import numpy as np

from spectre.matrix.base import DesignMatrix
from spectre.matrix.centering import RowWeights, center_columns
from spectre.runtime.threads import split_range
from spectre.runtime.types import FloatArray, IndexArray
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.row_gram import RowGram
from spectre.subproblem.statistics import SummaryStatistics

# The elements of the residuals that are computed at a time, unless the matrix is far larger.
_MAX_RESIDUAL_SIZE = 2**20


class RowModel(QuadraticModel):
    """The model of `X` (n, p), stored as `matrix_class`; `y` (n, k); and `weights` (n,) or None."""

    matrix: DesignMatrix

    def __init__(
        self, matrix_class: Any, X: Any, y: Any, weights: FloatArray | None, intercept: bool
    ) -> None:
        if not intercept:
            self.build_centered = partial(type(self), matrix_class, X, y, weights, True)
        self.row_weights = row_weights = RowWeights.from_array(weights, len(y))
        self._target, y_squared_norms, y_mean = self._center_target(y, row_weights, intercept)
        self.matrix = matrix_class(X, row_weights, intercept, self._target)
        self.statistics = SummaryStatistics(
            len(y),
            row_weights.sample_count,
            row_weights.total_weight,
            self.matrix.mean,
            y_mean,
            self.matrix.squared_norms,
            y_squared_norms,
            self.matrix.initial_products,
        )

    def _center_target(
        self, y: Any, row_weights: RowWeights, center: bool
    ) -> tuple[Any, FloatArray, FloatArray]:
        return center_columns(y, row_weights, center)

    def get_target(self) -> FloatArray:
        target: FloatArray = self._target
        return target

    def select_outputs(self, output_indices: IndexArray) -> Self:
        model = super().select_outputs(output_indices)
        model._target = self._select_target(output_indices)
        return model

    def _select_target(self, output_indices: IndexArray) -> Any:
        return self._target[output_indices]

    @property
    def matvec_cost(self) -> float:
        return self.matrix.matvec_cost

    def estimate_gram_cost(self, size: int) -> float:
        return self.matrix.estimate_gram_cost(size)

    def extend_gram(
        self, gram: FloatArray, feature_indices: IndexArray, filled_count: int, dtype: type
    ) -> None:
        self.matrix.extend_gram(gram, feature_indices, filled_count, dtype)

    def compute_row_gram(self, scales: FloatArray) -> FloatArray:
        if self.row_gram and np.array_equal(scales, self.row_gram.scales):
            return self.row_gram.apply_weights(self.row_weights.sqrt_weights)
        return self.matrix.compute_row_gram(np.arange(self.feature_count), scales)

    def share_row_gram(self, scales: FloatArray) -> None:
        """Compute `row_gram`, for this model and for those of its folds."""
        gram, is_centered = self.compute_row_gram(scales), self.build_centered is None
        self.row_gram = RowGram(gram, scales, self.row_weights.sqrt_weights, is_centered)

    def compute_negative_gradient(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> tuple[FloatArray, FloatArray]:
        if len(coef) == 1:
            target = self._target[output_indices[0]]
            if fused_result := self.matrix.multiply_residual(feature_indices, coef[0], target):
                return fused_result
        if len(parts := self._split_fits(len(coef))) > 1:
            gradients, rss = zip(
                *(
                    self.compute_negative_gradient(
                        feature_indices, coef[part], output_indices[part]
                    )
                    for part in parts
                ),
                strict=True,
            )
            return np.concatenate(gradients), np.concatenate(rss)
        residuals = self.compute_residuals(feature_indices, coef, output_indices)
        return self.matrix.multiply_transpose(residuals), np.vecdot(residuals, residuals)

    def compute_rss(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> FloatArray:
        blocks = (
            self.compute_residuals(feature_indices, coef[part], output_indices[part])
            for part in self._split_fits(len(coef))
        )
        return np.concatenate([np.vecdot(residuals, residuals) for residuals in blocks])

    def _split_fits(self, fit_count: int) -> list[slice]:
        """Split fits so that their residuals are small, or take less memory than the matrix."""
        max_size = max(_MAX_RESIDUAL_SIZE, self.matvec_cost / 4)
        return split_range(fit_count, ceil(fit_count / max(1, max_size // self.matrix.shape[0])))
