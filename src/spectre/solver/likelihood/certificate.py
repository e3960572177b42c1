"""The duality gap of a family's own objective.

A Newton step predicts the residual `θ = r − H δ` at its target. That `θ` satisfies the KKT
conditions of the working set as accurately as the step was solved, whatever Hessian it used. So as
a dual point it gives a gap of second order in the step, even for the lasso. All terms are computed
from the rows and `θ`, so an inaccurate step can only enlarge the gap.
"""

from typing import Any, NamedTuple

import numpy as np

from spectre.penalties.bounds import expand_bounds
from spectre.penalties.kernels import GRADIENT_ROUNDOFF
from spectre.runtime.types import EPS, BoolArray, FloatArray
from spectre.solver.certificate import is_certified
from spectre.solver.likelihood.objective import WorkingSet
from spectre.subproblem.loss_requests import DualRequest


class Proposal(NamedTuple):
    """The last Newton steps of m fits. The fields are those of `DualRequest`."""

    coef: FloatArray
    target: FloatArray
    reference: FloatArray | None
    scales: FloatArray

    def select_first(self, count: int) -> Proposal:
        return Proposal(self.coef[:count], self.target[:count], self.reference, self.scales[:count])


class LikelihoodCertificate(NamedTuple):
    """The result for the targets of a `Proposal`. Fields are (m,) unless stated."""

    gap: FloatArray
    objective: FloatArray
    certified: BoolArray
    total_curvature: FloatArray
    gradient_scale: FloatArray
    """The largest negative gradient that a feature of norm 1 could have."""
    negative_gradient: FloatArray
    """(m, k, p): the dual point's products with the features. Unless all were needed, zero outside
    the working set."""

    def select_first(self, count: int) -> LikelihoodCertificate:
        arrays: list[Any] = [array[:count] for array in self]
        return LikelihoodCertificate(*arrays)


def compute_certificate(
    working_set: WorkingSet,
    proposal: Proposal,
    alphas: FloatArray,
    tol: float,
    needs_all_features: bool,
) -> LikelihoodCertificate:
    """Certify the targets of `proposal` on all features, or else on the working set alone."""
    objective, indices = working_set.objective, working_set.feature_indices
    model, target = objective.model, proposal.target
    feature_mean = model.statistics.x_mean if needs_all_features else None
    request = DualRequest(working_set.columns, *proposal, feature_mean)
    scalars, intercept_products, gradient = request.unpack_result(
        model.sum_request(request, indices)
    )
    (loss, loss_gap, total_curvature, squared_norms), products = scalars, np.empty(target.shape)
    products[..., :-1] = gradient.take(indices, axis=2) if needs_all_features else gradient
    products[..., -1] = intercept_products
    if not needs_all_features:
        gradient = np.zeros((*target.shape[:2], model.feature_count))
        gradient[..., indices] = products[..., :-1]

    with np.errstate(over="ignore", invalid="ignore"):
        # A probability near 1 has an absolute error of eps, however small its residual is.
        scale = np.sqrt(squared_norms) + total_curvature + objective.family.couples_outputs
        penalty_value, gap = _add_penalty_gap(
            working_set, target, gradient, alphas, loss, loss_gap, np.fmin.reduce(scale)
        )
        # Each linear predictor has an error of eps times the magnitudes of its terms.
        magnitudes = (np.abs(target) @ working_set.column_norms).max(axis=1)
        tolerance = 4 * GRADIENT_ROUNDOFF * (scale + magnitudes * total_curvature)
        violations = _find_unpenalized_violations(working_set, target, products)
        is_feasible = (violations <= tolerance[:, None, None] * working_set.column_norms).all(
            (1, 2)
        )
        gap += np.vecdot(violations, np.abs(target)).sum(axis=1)
        magnitudes += (np.abs(target[..., :-1]) @ np.abs(working_set.columns.center)).max(axis=1)
        gap += total_curvature * (EPS * magnitudes) ** 2 + objective.loss_roundoff / 2
        value = loss + penalty_value
        # The minimum is at least 0, so the objective is a gap even without a feasible dual point.
        gap = np.fmin(np.where(is_feasible, gap, np.inf), value + objective.loss_roundoff)
        certified = is_certified(gap - 2 * objective.loss_roundoff, value, 0.0, tol)
    certified &= np.isfinite(value)  # The target of an unchecked step may overflow.
    return LikelihoodCertificate(gap, value, certified, total_curvature, scale, gradient)


def _add_penalty_gap(
    working_set: WorkingSet,
    target: FloatArray,
    gradient: FloatArray,
    alphas: FloatArray,
    loss: FloatArray,
    loss_gap: FloatArray,
    gradient_scale: float,
) -> tuple[FloatArray, FloatArray]:
    """Return the penalty, and the gap of the better of `θ` and its feasible multiple `t θ`."""
    penalty, arrays = working_set.objective.flat_penalty
    indices, coef = working_set.feature_indices, target[..., :-1]
    count, output_count, feature_count = gradient.shape
    if not penalty.couples_outputs:
        indices = (indices + feature_count * np.arange(output_count)[:, None]).ravel()
        coef, gradient = coef.reshape(count, 1, -1), gradient.reshape(count, 1, -1)
    squared_scales = np.full(coef.shape[1], gradient_scale**2 / coef.shape[1])
    terms = penalty.compute_gap_terms(indices, coef, gradient, alphas, arrays, squared_scales)
    dual_scale, loss_gap = terms.dual_scale[:, 0], np.abs(loss_gap)
    # The Fenchel gap is convex in the dual point, and at 0 it is the loss, whose infimum is 0.
    scaled_gap = dual_scale * loss_gap + (1 - dual_scale) * loss + terms.scaled_gap.sum(axis=1)
    return terms.value.sum(axis=1), np.minimum(
        scaled_gap, loss_gap + terms.unscaled_gap.sum(axis=1)
    )


def _find_unpenalized_violations(
    working_set: WorkingSet, target: FloatArray, products: FloatArray
) -> FloatArray:
    """Return the magnitudes of `products` that a feasible dual point needs to be zero."""
    violations = np.where(working_set.is_unpenalized, products, 0.0)
    if len(working_set.penalty.bounds):
        lower, upper = expand_bounds(working_set.penalty.bounds, 0).T
        coef, features = target[..., :-1], violations[..., :-1]
        features[np.where(features > 0, coef >= upper, coef <= lower)] = 0.0
    return np.abs(violations)
