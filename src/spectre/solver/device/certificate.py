"""The duality gap of a batch of fits, with the residual as the dual point.

That point is feasible only if the unpenalized coefficients are optimal to round-off, which
`newton.solve_unpenalized` ensures.
"""

from typing import NamedTuple

lazy import torch

from spectre.families.gaussian import compute_squared_loss_gap
from spectre.penalties.kernels import GRADIENT_ROUNDOFF
from spectre.runtime.types import EPS
from spectre.solver.certificate import (
    GAP_ROUNDOFF,
    MAX_GRAM_ROUNDOFF,
    MAX_REFINED_VIOLATION,
    ZERO_TOL,
)
from spectre.solver.device.loss import LossScales, Point, Tensor, find_fit_maxima, sum_fits
from spectre.solver.device.penalty import BatchPenalty


class Accuracy(NamedTuple):
    tol: float
    refine_to_roundoff: bool


class BatchCertificate(NamedTuple):
    """Each field has a value for each fit."""

    gap: Tensor
    objective: Tensor
    error: Tensor
    """At most 1 if the penalized coefficients are accurate enough."""
    is_feasible: Tensor
    """Whether the unpenalized coefficients are optimal, without which `gap` is no bound."""
    is_resolved: Tensor
    """Whether round-off in the loss is negligible."""

    @property
    def is_solved(self) -> Tensor:
        return (self.error <= 1) & self.is_feasible & self.is_resolved


def compute_certificate(
    point: Point, penalty: BatchPenalty, scales: LossScales, is_quadratic: bool, accuracy: Accuracy
) -> BatchCertificate:
    coef, loss, norms = point.coef, point.value.clamp(min=0), penalty.column_norms
    tolerances = GRADIENT_ROUNDOFF * scales.gradient_scale * norms
    terms = penalty.compute_gap(coef, point.negative_gradient, tolerances)
    objective, free_tolerances = loss + terms.value, tolerances
    free_violations = terms.violations * ~penalty.is_penalized
    # Each linear predictor has an error of eps times the magnitudes of its terms.
    magnitudes = find_fit_maxima((coef.abs() * norms).sum(dim=3, keepdim=True))
    errors = tolerances + GRADIENT_ROUNDOFF * magnitudes * scales.total_curvature * norms
    roundoff = scales.roundoff
    if is_quadratic:
        loss_gap = compute_squared_loss_gap(2 * loss, terms.dual_scale, 0.0)
        slack = GAP_ROUNDOFF / 2 * scales.gradient_scale**2
        # The error of a Gram matrix's gradient moves the minimum along dependent features.
        sensitivities = torch.where(penalty.l2_weights > 0, norms**2 / penalty.l2_weights, 0.0)
        roundoff = roundoff * (1 + 2 * EPS * sum_fits(sensitivities) / penalty.alphas)
    else:
        loss_gap, slack = (1 - terms.dual_scale) * loss, 2 * roundoff
        errors = free_tolerances = 4 * errors
        roundoff = roundoff / 2
    gap = torch.fmin(loss_gap + terms.scaled_gap, terms.unscaled_gap)
    free_terms = torch.minimum(free_violations, free_tolerances) * coef.abs()
    gap = gap + sum_fits(free_terms) + roundoff
    max_gap = (accuracy.tol or ZERO_TOL) * objective + slack + 1e-300
    error = gap / max_gap
    if accuracy.refine_to_roundoff:
        violation = find_fit_maxima(terms.violations / (errors + 1e-300))
        error = torch.maximum(error, violation / MAX_REFINED_VIOLATION)
    is_feasible = sum_fits(~(free_violations <= free_tolerances)) == 0
    is_resolved = objective.isfinite() & (
        roundoff <= (MAX_GRAM_ROUNDOFF * objective).fmin(max_gap / 2)
    )
    return BatchCertificate(gap, objective, error, is_feasible, is_resolved)
