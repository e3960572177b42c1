"""Logistic regression."""

from dataclasses import dataclass
from typing import Any

from array_api_compat import array_namespace

from spectre.families.base import MIN_MEAN, Family, Response, RowLoss
from spectre.families.separable import SeparableLoss, compile_row_loop, compute_x_log_x
from spectre.linalg.elementary import compute_exp, compute_log1p
from spectre.runtime.jit import inline_kernel
from spectre.runtime.types import FloatArray


@inline_kernel
def evaluate_binomial(eta: float, y: float, _: float) -> tuple[float, float, float]:
    odds = compute_exp(-abs(eta))  # Those of the less probable class, which cannot overflow.
    probability = odds / (1.0 + odds)
    share = 1.0 - y if eta > 0.0 else y  # The observed proportion of that class.
    residual = probability - share if eta > 0.0 else share - probability
    return share * abs(eta) + compute_log1p(odds), residual, probability * (1.0 - probability)


_evaluate_rows = compile_row_loop(evaluate_binomial)


def _compute_softplus(values: Any) -> Any:
    xp = array_namespace(values)
    return xp.logaddexp(values, xp.zeros_like(values))


def _compute_constants(target: Any) -> Any:
    return compute_x_log_x(target) + compute_x_log_x(1 - target)


@dataclass(frozen=True)
class Binomial(Family):
    """`d / 2 = y log(y / μ) + (1 − y) log((1 − y) / (1 − μ))`, with the logit link."""

    name = "binomial"
    is_classification = True
    target_requirement = "between 0 and 1"

    def is_valid_target(self, target: FloatArray) -> Any:
        return (target >= 0) & (target <= 1)

    def explain_degenerate_target(self, target_mean: FloatArray) -> str | None:
        is_constant = (target_mean <= 0) | (target_mean >= 1)
        return "y has only one class" if is_constant.any() else None

    def compute_deviance(self, target: Any, linear_predictor: Any) -> Any:
        positive_term = target * _compute_softplus(-linear_predictor)
        negative_term = (1 - target) * _compute_softplus(linear_predictor)
        return 2 * abs(positive_term + negative_term + _compute_constants(target))

    def compute_gradient(self, target: Any, linear_predictor: Any) -> Any:
        return self.apply_inverse_link(linear_predictor) - target

    def apply_link(self, mean: Any) -> Any:
        xp = array_namespace(mean)
        return xp.log(mean + MIN_MEAN) - xp.log(1 - mean + MIN_MEAN)

    def apply_inverse_link(self, linear_predictor: Any) -> Any:
        return array_namespace(linear_predictor).exp(-_compute_softplus(-linear_predictor))

    def compute_probabilities(self, linear_predictor: Any) -> Any:
        xp = array_namespace(linear_predictor)
        return self.apply_inverse_link(xp.stack([-linear_predictor, linear_predictor], axis=-1))

    def compute_curvature(self, target: Any, linear_predictor: Any) -> Any:
        return self.apply_inverse_link(linear_predictor) * self.apply_inverse_link(
            -linear_predictor
        )

    def compute_loss_scale(self, target: Any) -> Any:
        return target**0.5

    def create_loss(self, response: Response, weights: FloatArray) -> RowLoss:
        y = response.y
        return SeparableLoss(
            _evaluate_rows, y, _compute_constants(y), self.compute_loss_scale(y), weights
        )
