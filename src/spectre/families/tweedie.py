"""Tweedie regression: the compound Poisson-gamma distributions."""

from dataclasses import dataclass
from typing import Any

from spectre.families.base import Response, RowLoss
from spectre.families.gamma import Gamma
from spectre.families.poisson import LogLinkFamily, Poisson
from spectre.families.separable import SeparableLoss, compile_row_loop
from spectre.linalg.elementary import compute_exp
from spectre.runtime.jit import inline_kernel
from spectre.runtime.types import FloatArray


@inline_kernel
def evaluate_tweedie(eta: float, y: float, power: float) -> tuple[float, float, float]:
    decay_rate, growth_rate = power - 1.0, 2.0 - power
    # Where `y` is 0, `eta` can be so low that the first exponential would overflow.
    decay, growth = y * compute_exp(-decay_rate * eta * (y > 0.0)), compute_exp(growth_rate * eta)
    loss = decay * (1.0 / decay_rate) + growth * (1.0 / growth_rate)
    return loss, decay - growth, decay_rate * decay + growth_rate * growth


_evaluate_rows = compile_row_loop(evaluate_tweedie)


@dataclass(frozen=True)
class Tweedie(LogLinkFamily):
    """`d / 2 = y μ¹⁻ᵖ / (p − 1) + μ²⁻ᵖ / (2 − p) − y²⁻ᵖ / ((p − 1)(2 − p))`, for `1 < p < 2`."""

    name = "tweedie"
    tweedie_power: float

    def _compute_terms(self, target: Any, linear_predictor: Any) -> tuple[Any, Any]:
        exponent = (1 - self.tweedie_power) * linear_predictor * (target > 0)
        decay = target * self.apply_inverse_link(exponent)
        return decay, self.apply_inverse_link((2 - self.tweedie_power) * linear_predictor)

    def _compute_constants(self, target: Any) -> Any:
        return target ** (2 - self.tweedie_power) / (
            (1 - self.tweedie_power) * (2 - self.tweedie_power)
        )

    def compute_deviance(self, target: Any, linear_predictor: Any) -> Any:
        decay, growth = self._compute_terms(target, linear_predictor)
        loss = decay / (self.tweedie_power - 1) + growth / (2 - self.tweedie_power)
        return 2 * abs(loss + self._compute_constants(target))

    def compute_gradient(self, target: Any, linear_predictor: Any) -> Any:
        decay, growth = self._compute_terms(target, linear_predictor)
        return growth - decay

    def compute_curvature(self, target: Any, linear_predictor: Any) -> Any:
        decay, growth = self._compute_terms(target, linear_predictor)
        return (self.tweedie_power - 1) * decay + (2 - self.tweedie_power) * growth

    def compute_loss_scale(self, target: Any) -> Any:
        return -self._compute_constants(target)

    def create_loss(self, response: Response, weights: FloatArray) -> RowLoss:
        constants = self._compute_constants(response.y)
        return SeparableLoss(
            _evaluate_rows, response.y, constants, -constants, weights, self.tweedie_power
        )


@dataclass(frozen=True)
class PoissonTweedie(Poisson):
    """The limit at the power 1."""

    name = "tweedie"
    tweedie_power: float = 1.0


@dataclass(frozen=True)
class GammaTweedie(Gamma):
    """The limit at the power 2."""

    name = "tweedie"
    tweedie_power: float = 2.0
