"""Multinomial logistic regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from spectre.families.base import MIN_MEAN, Derivatives, Family, Response, RowHessian, RowLoss
from spectre.families.separable import SeparableLoss, clip_to_curvature
from spectre.linalg.elementary import compute_exp
from spectre.runtime.jit import kernel
from spectre.runtime.types import FloatArray


@kernel
def _evaluate_rows(
    derivatives: Derivatives, target: FloatArray, _: FloatArray, weights: FloatArray, __: float
) -> None:
    row_count = len(weights)
    maxima, other_sums, losses = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    for fit in range(len(derivatives.loss)):
        values, curvatures = derivatives.residual[fit], derivatives.curvature[fit]
        for i in range(row_count):
            maxima[i], other_sums[i], losses[i] = values[0, i], 0.0, 0.0
        for output in range(1, len(target)):
            for i in range(row_count):
                maxima[i] = max(maxima[i], values[output, i])
        for output in range(len(target)):
            for i in range(row_count):
                shifted = values[output, i] - maxima[i]
                curvatures[output, i] = compute_exp(shifted)
                losses[i] -= target[output, i] * shifted
                # Without the observed class's 1, a tiny loss keeps its relative accuracy.
                other_sums[i] += curvatures[output, i] - target[output, i]
        total_loss = total_curvature = 0.0
        for i in range(row_count):
            total_loss += weights[i] * (losses[i] + np.log1p(max(other_sums[i], 0.0)))
            other_sums[i] = 1.0 / (1.0 + other_sums[i])
        for output in range(len(target)):
            for i in range(row_count):
                probability = curvatures[output, i] * other_sums[i]
                values[output, i] = weights[i] * (target[output, i] - probability)
                curvatures[output, i] = weights[i] * probability
                total_curvature += weights[i] * probability * abs(1.0 - probability)
        derivatives.loss[fit], derivatives.total_curvature[fit] = total_loss, total_curvature


class MultinomialLoss(SeparableLoss):
    """Row i has the Hessian `weightsᵢ (diag(p) − p pᵀ)`, and the curvature `weightsᵢ p`."""

    def __init__(self, target: FloatArray, weights: FloatArray) -> None:
        super().__init__(_evaluate_rows, target, target[:, :0], target, weights)

    def multiply_hessian(self, curvature: FloatArray, vectors: FloatArray) -> FloatArray:
        product = curvature * vectors
        self._remove_row_sums(product, curvature)
        return product

    def get_row_hessian(self, curvature: FloatArray) -> RowHessian:
        # `1 − p` would cancel for the most probable class, so sum the other classes instead.
        masses, others = curvature[0], self._weights - curvature[0]
        largest = masses.argmax(axis=0), np.arange(masses.shape[1])
        remainder = masses.copy()
        remainder[largest] = 0.0
        others[largest] = remainder.sum(axis=0)
        return RowHessian(masses * others / self._weights, masses / np.sqrt(self._weights))

    def _clip_change(self, change: FloatArray, curvature: FloatArray) -> None:
        clip_to_curvature(change.reshape(1, -1), curvature.reshape(1, -1), False)
        self._remove_row_sums(change, curvature)

    def _remove_row_sums(self, values: FloatArray, curvature: FloatArray) -> None:
        values -= curvature * (values.sum(axis=1, keepdims=True) / self._weights)


def _compute_log_softmax(values: Any) -> Any:
    xp = array_namespace(values)
    shifted = values - xp.max(values, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


@dataclass(frozen=True)
class Multinomial(Family):
    """`d / 2 = −log softmax(η)[class]`. The target has one indicator for each class."""

    name = "multinomial"
    is_classification = couples_outputs = True

    def explain_degenerate_target(self, target_mean: FloatArray) -> str | None:
        if np.count_nonzero(target_mean > 0) < 2:
            return "y has only one class"
        is_absent = target_mean <= 0
        return f"y has no row of class {is_absent.argmax()}" if is_absent.any() else None

    def compute_deviance(self, target: Any, linear_predictor: Any) -> Any:
        return -2 * target * _compute_log_softmax(linear_predictor)

    def compute_gradient(self, target: Any, linear_predictor: Any) -> Any:
        return self.apply_inverse_link(linear_predictor) - target

    def apply_link(self, mean: Any) -> Any:
        return array_namespace(mean).log(mean + MIN_MEAN)

    def apply_inverse_link(self, linear_predictor: Any) -> Any:
        return array_namespace(linear_predictor).exp(_compute_log_softmax(linear_predictor))

    def compute_probabilities(self, linear_predictor: Any) -> Any:
        return self.apply_inverse_link(linear_predictor)

    def compute_curvature(self, target: Any, linear_predictor: Any) -> Any:
        return self.apply_inverse_link(linear_predictor)

    def create_loss(self, response: Response, weights: FloatArray) -> RowLoss:
        return MultinomialLoss(response.y, weights)
