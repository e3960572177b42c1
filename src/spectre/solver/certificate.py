"""The duality gap: a proven bound on how far a fit's objective is above the minimum.

It is the sum of a loss term, from the family, and a penalty term, from the penalty.
"""

from typing import Any, NamedTuple

import numpy as np

from spectre.families.gaussian import compute_squared_loss_gap
from spectre.penalties import kernels
from spectre.penalties.group_kernels import GroupArrays
from spectre.penalties.kernels import GRADIENT_ROUNDOFF, GapTerms, PenaltyArrays
from spectre.runtime.jit import inner_kernel, shared_kernel
from spectre.runtime.types import EPS, BoolArray, FloatArray, IndexArray
from spectre.solver.solution import PathProblem, SolutionBlock, flatten_block
from spectre.subproblem.base import QuadraticModel

# A gap below this fraction of the objective at zero is round-off.
GAP_ROUNDOFF = 100 * EPS
# Solvers aim at this fraction of `tol`, so that their own round-off does not fail the certificate.
TOL_MARGIN = 0.9
# A fit that is refined to round-off violates the KKT conditions by at most this many round-offs.
MAX_REFINED_VIOLATION = 100.0
# The relative gap that counts as round-off under `tol=0`.
ZERO_TOL = 1e-12
# A Gram matrix whose round-off exceeds this fraction of the objective is replaced by the rows.
MAX_GRAM_ROUNDOFF = 1e-9


class Certificate(NamedTuple):
    """A block of m × k fits, with what its evaluation on all features found."""

    block: SolutionBlock
    negative_gradient: FloatArray
    """(m, k, p)"""
    rss: FloatArray
    """(m, k)"""
    max_violation: FloatArray
    """(m, k): the largest violation of the KKT conditions, in units of its round-off."""

    def get_solved_mask(self, refine_to_roundoff: bool) -> BoolArray:
        if refine_to_roundoff:
            return self.block.certified & (self.max_violation <= MAX_REFINED_VIOLATION)
        return self.block.certified


def is_certified(gap: Any, objective: Any, y_squared_norms: Any, tol: float) -> BoolArray:
    """Return whether `gap ≤ tol * objective` plus round-off in the objective at zero."""
    limit = (tol or ZERO_TOL) * objective + GAP_ROUNDOFF / 2 * y_squared_norms
    return np.asarray(gap <= limit)


def has_diverged(coef: FloatArray, arrays: PenaltyArrays | GroupArrays) -> bool:
    """Return whether `coef` is NaN, or so large that round-off in its predictions exceeds `y`.

    Round-off can leave a Gram matrix indefinite, and a solver then follows it without limit.
    """
    y_norm = arrays.gradient_roundoff / GRADIENT_ROUNDOFF
    return not EPS * (np.abs(coef) @ arrays.column_norms).max(initial=0.0) <= y_norm


@shared_kernel
def _combine_gap_terms(terms: GapTerms, scaled_loss_gap: Any, unscaled_loss_gap: Any) -> Any:
    """Return the gap of the better of the two dual points."""
    return np.fmin(scaled_loss_gap + terms.scaled_gap, unscaled_loss_gap + terms.unscaled_gap)


def compute_certificate(
    problem: PathProblem,
    model: QuadraticModel,
    first_alpha_index: int,
    first_output_index: int,
    feature_indices: IndexArray,
    coef: FloatArray,
    dual_point: FloatArray | None = None,
) -> Certificate:
    """Certify `coef` (m, k, s) on `model`, which is the problem's model or its Gram model.

    The dual point is the residual `r`, unless `dual_point` (m k, n) gives another, `θ`. Then the
    square root of the loss term grows by at most `|r − θ| / √2`.
    """
    penalty, shape = problem.penalty, coef.shape[:2]
    fits = feature_indices, *flatten_block(first_output_index, coef)
    if dual_point is None:
        negative_gradient, rss = model.compute_negative_gradient(*fits)
    else:
        assert model.matrix is not None
        negative_gradient = model.matrix.multiply_transpose(dual_point)
        rss = np.vecdot(dual_point, dual_point)
    negative_gradient, rss = negative_gradient.reshape(*shape, -1), rss.reshape(shape)
    alphas = problem.alphas[first_alpha_index : first_alpha_index + shape[0]]
    y_squared_norms = model.statistics.y_squared_norms[first_output_index:][: shape[1]]
    terms = penalty.compute_gap_terms(
        feature_indices, coef, negative_gradient, alphas, problem.unit_arrays, y_squared_norms
    )
    deviance = penalty.share_across_outputs(rss)
    gap = _combine_gap_terms(
        terms,
        compute_squared_loss_gap(deviance, terms.dual_scale, terms.projection_norm),
        compute_squared_loss_gap(deviance, 1.0, terms.projection_norm),
    )
    if dual_point is not None:
        residuals = model.compute_residuals(*fits)
        deviance, squared_distance = (
            penalty.share_across_outputs(np.vecdot(vectors, vectors).reshape(shape))
            for vectors in (residuals, residuals - dual_point)
        )
        gap = (np.sqrt(gap) + np.sqrt(squared_distance / 2)) ** 2
    objective = deviance / 2 + terms.value
    roundoff = penalty.share_across_outputs(model.bound_loss_roundoff(*fits).reshape(shape))
    if model is not problem.model:
        # A Gram matrix's gradient has an error of `‖xⱼ‖ √(4 eps × roundoff)`. Along dependent
        # features only the ridge term resists it, so the minimum can move by more than `roundoff`.
        with np.errstate(over="ignore", invalid="ignore"):
            roundoff = roundoff * (1.0 + 4.0 * EPS * problem.ridge_sensitivity / alphas[:, None])
    gap += roundoff
    y_squared_norms = penalty.share_across_outputs(y_squared_norms)
    certified = is_certified(gap, objective, y_squared_norms, problem.tol)
    if model is not problem.model:
        certified &= roundoff <= MAX_GRAM_ROUNDOFF * objective
    block = SolutionBlock(
        first_alpha_index, first_output_index, feature_indices, coef, gap, objective, certified
    )
    return Certificate(block, negative_gradient, rss, terms.max_violation)


@inner_kernel
def add_squared_loss(terms: GapTerms, rss: float) -> tuple[float, float, float]:
    """Return the gap, the objective and the largest KKT violation."""
    rss = max(rss, 0.0)
    gap = _combine_gap_terms(
        terms,
        compute_squared_loss_gap(rss, terms.dual_scale, terms.projection_norm),
        compute_squared_loss_gap(rss, 1.0, terms.projection_norm),
    )
    return gap, 0.5 * rss + terms.value, terms.max_violation


@inner_kernel
def compute_subproblem_gap(
    coef: FloatArray, gradient: FloatArray, rss: float, alpha: float, arrays: PenaltyArrays
) -> tuple[float, float, float]:
    """Return the gap, objective and largest KKT violation on a working set: a stopping test."""
    return add_squared_loss(kernels.compute_gap_terms(coef, gradient, alpha, arrays), rss)
