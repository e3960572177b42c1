"""Gamma regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.families.base import Response, RowLoss
from spectre.families.poisson import LogLinkFamily
from spectre.families.separable import SeparableLoss, compile_row_loop
from spectre.linalg.elementary import compute_exp
from spectre.runtime.jit import inline_kernel
from spectre.runtime.types import FloatArray


@inline_kernel
def evaluate_gamma(eta: float, y: float, _: float) -> tuple[float, float, float]:
    ratio = y * compute_exp(-eta)
    return ratio + eta, ratio - 1.0, ratio


_evaluate_rows = compile_row_loop(evaluate_gamma)


@dataclass(frozen=True)
class Gamma(LogLinkFamily):
    """`d / 2 = y / μ − log(y / μ) − 1`."""

    name = "gamma"
    target_requirement = "positive"

    def is_valid_target(self, target: FloatArray) -> Any:
        return target > 0

    def compute_deviance(self, target: Any, linear_predictor: Any) -> Any:
        log_ratio = self.apply_link(target) - linear_predictor
        return 2 * abs(self.apply_inverse_link(log_ratio) - log_ratio - 1)

    def compute_gradient(self, target: Any, linear_predictor: Any) -> Any:
        return 1 - target * self.apply_inverse_link(-linear_predictor)

    def compute_curvature(self, target: Any, linear_predictor: Any) -> Any:
        return target * self.apply_inverse_link(-linear_predictor)

    def compute_loss_scale(self, target: Any) -> Any:
        return abs(self.apply_link(target)) + 1

    def create_loss(self, response: Response, weights: FloatArray) -> RowLoss:
        y = response.y
        return SeparableLoss(_evaluate_rows, y, -np.log(y) - 1, self.compute_loss_scale(y), weights)
