"""Poisson regression, and the log link that it shares with other families."""

from dataclasses import dataclass
from typing import Any

from array_api_compat import array_namespace

from spectre.families.base import MIN_MEAN, Family, Response, RowLoss
from spectre.families.separable import SeparableLoss, compile_row_loop, compute_x_log_x
from spectre.linalg.elementary import compute_exp
from spectre.runtime.jit import inline_kernel
from spectre.runtime.types import FloatArray


@dataclass(frozen=True)
class LogLinkFamily(Family):
    """A family whose mean is `exp(η)`."""

    target_requirement = "at least 0"

    def is_valid_target(self, target: FloatArray) -> Any:
        return target >= 0

    def explain_degenerate_target(self, target_mean: FloatArray) -> str | None:
        return "y is zero in every row" if (target_mean <= 0).any() else None

    def apply_link(self, mean: Any) -> Any:
        return array_namespace(mean).log(mean + MIN_MEAN)

    def apply_inverse_link(self, linear_predictor: Any) -> Any:
        return array_namespace(linear_predictor).exp(linear_predictor)


@inline_kernel
def evaluate_poisson(eta: float, y: float, _: float) -> tuple[float, float, float]:
    mean = compute_exp(eta)
    return mean - y * eta, y - mean, mean


_evaluate_rows = compile_row_loop(evaluate_poisson)


@dataclass(frozen=True)
class Poisson(LogLinkFamily):
    """`d / 2 = y log(y / μ) − y + μ`."""

    name = "poisson"

    def compute_deviance(self, target: Any, linear_predictor: Any) -> Any:
        mean = self.apply_inverse_link(linear_predictor)
        return 2 * abs(mean - target * linear_predictor + compute_x_log_x(target) - target)

    def compute_gradient(self, target: Any, linear_predictor: Any) -> Any:
        return self.apply_inverse_link(linear_predictor) - target

    def compute_curvature(self, target: Any, linear_predictor: Any) -> Any:
        return self.apply_inverse_link(linear_predictor)

    def compute_loss_scale(self, target: Any) -> Any:
        return abs(compute_x_log_x(target)) + target

    def create_loss(self, response: Response, weights: FloatArray) -> RowLoss:
        y, scales = response.y, self.compute_loss_scale(response.y)
        return SeparableLoss(_evaluate_rows, y, compute_x_log_x(y) - y, scales, weights)
