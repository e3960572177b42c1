"""The squared loss."""

from dataclasses import dataclass
from typing import Any

from spectre.families.base import Family
from spectre.runtime.jit import shared_kernel


@shared_kernel
def compute_squared_loss_gap(rss: Any, dual_scale: Any, projection_norm: Any) -> Any:
    """Bound `|r − θ|² / 2` for the residual `r` and the dual point `θ`, given `rss = |r|²`.

    `θ` is `dual_scale` times `r`, after a projection of length at most `projection_norm` has made
    it orthogonal to the unpenalized features.
    """
    distance = (1.0 - dual_scale) * rss**0.5 + projection_norm
    return 0.5 * distance * distance


@dataclass(frozen=True)
class Gaussian(Family):
    """`d(y, η) = (y − η)²`, with the identity link."""

    name = "gaussian"
    is_quadratic = True

    def compute_deviance(self, target: Any, linear_predictor: Any) -> Any:
        return (target - linear_predictor) ** 2

    def compute_gradient(self, target: Any, linear_predictor: Any) -> Any:
        return linear_predictor - target

    def compute_curvature(self, target: Any, linear_predictor: Any) -> Any:
        return 0 * linear_predictor + 1

    def apply_link(self, mean: Any) -> Any:
        return mean

    def apply_inverse_link(self, linear_predictor: Any) -> Any:
        return linear_predictor


GAUSSIAN = Gaussian()
