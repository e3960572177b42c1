"""Least squares, with the minimum norm where features are dependent.

Without a penalty, the only feasible dual point is the residual minus its projection onto the
features. The gap is half the squared norm of that projection, which is the exact suboptimality.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spectre.linalg.gram import compute_blocked_gram
from spectre.linalg.min_norm import GramEigendecomposition
from spectre.matrix.base import DesignMatrix
from spectre.penalties.kernels import GRADIENT_ROUNDOFF
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.certificate import GAP_ROUNDOFF
from spectre.solver.solution import WarmStart
from spectre.subproblem.base import QuadraticModel

# The minimum-norm projection may raise the gap by this fraction of `tol`: the solvers' margin.
_PROJECTION_TOL_FRACTION = 0.05

type _StepFunction = Callable[[FloatArray], tuple[FloatArray, FloatArray, FloatArray]]
"""Maps coefficients (k, s) to the Newton step (k, s), the gap (k,) and the objective (k,)."""


class LeastSquaresResult(NamedTuple):
    coef: FloatArray
    gap: FloatArray
    objective: FloatArray
    decomposition: GramEigendecomposition | None = None
    """That of the features, unless they outnumber the rows."""


def solve_least_squares(
    model: QuadraticModel,
    feature_indices: IndexArray,
    output_indices: IndexArray,
    tol: float,
    fixed_coef: FloatArray | None = None,
) -> LeastSquaresResult:
    """Solve for the coefficients (k, s) of non-constant features, given `fixed_coef` (k, p)."""
    statistics, coef = model.statistics, np.zeros((len(output_indices), len(feature_indices)))
    fixed_coef = np.empty((len(coef), 0)) if fixed_coef is None else fixed_coef
    fixed_indices = np.flatnonzero(fixed_coef.any(axis=0))
    all_indices = np.concatenate([feature_indices, fixed_indices])

    def build_fits(coef: FloatArray) -> tuple[IndexArray, FloatArray, IndexArray]:
        return all_indices, np.hstack([coef, fixed_coef[:, fixed_indices]]), output_indices

    if not len(feature_indices):
        rss = statistics.y_squared_norms[output_indices]
        rss = model.compute_rss(*build_fits(coef)) if len(fixed_indices) else rss
        return LeastSquaresResult(coef, np.zeros(len(coef)), rss / 2)
    if model.matrix and len(feature_indices) > statistics.row_count:
        # The user's units give the minimum norm. Standardized steps then recover what those lost.
        user_step, standardized_step = (
            _create_dual_step(
                model.matrix,
                feature_indices,
                scales,
                lambda w: model.compute_residuals(*build_fits(w)),
            )
            for scales in (
                np.ones(coef.shape[1]),
                statistics.x_squared_norms[feature_indices] ** -0.5,
            )
        )
        projected, gap, objective = _iterate_steps(
            standardized_step, _iterate_steps(user_step, coef)[0]
        )
        if (gap <= EPS * statistics.y_squared_norms[output_indices]).all():
            return LeastSquaresResult(projected, gap, objective)
        decomposition, (coef, gap, objective) = None, _iterate_steps(standardized_step, coef)
    else:
        decomposition = model.decompose_gram(feature_indices)
        whitening = decomposition.whitening_matrix

        def compute_step(coef: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
            gradient, rss = model.compute_negative_gradient(*build_fits(coef))
            whitened = gradient[:, feature_indices] @ whitening.T
            return whitened @ whitening, np.vecdot(whitened, whitened) / 2, rss / 2

        coef, gap, objective = _iterate_steps(compute_step, coef)
        # The condition number amplifies the gradient's round-off on its way into the gap.
        gap = (np.sqrt(gap) + EPS * decomposition.condition_number * np.sqrt(objective)) ** 2
        gap += model.bound_loss_roundoff(*build_fits(coef))
        if not decomposition.is_singular:
            return LeastSquaresResult(coef, gap, objective, decomposition)
        if model.matrix is None:
            fit = WarmStart(
                0.0, *build_fits(coef)[:2], *model.compute_negative_gradient(*build_fits(coef))
            )
            gap += objective * has_unresolved_signal(model, decomposition, feature_indices, fit)
        projected = decomposition.minimize_norm(coef)
    coef, gap_increase, objective_change = select_projected_fits(
        model, *build_fits(coef)[:2], build_fits(projected)[1], output_indices, tol
    )
    coef = coef[:, : len(feature_indices)]
    objective = np.maximum(objective + objective_change, 0.0)  # Round-off can exceed an exact fit.
    return LeastSquaresResult(coef, gap + gap_increase, objective, decomposition)


def has_unresolved_signal(
    model: QuadraticModel,
    decomposition: GramEigendecomposition,
    feature_indices: IndexArray,
    fit: WarmStart,
) -> bool:
    """Return whether the gradient at `fit` is nonzero along a direction that counts as null.

    This happens if a Gram matrix, without the rows, cannot resolve nearly dependent features.
    """
    if model.matrix:
        return False
    statistics, norms = model.statistics, decomposition.column_norms
    gradient = fit.negative_gradient[:, feature_indices] / norms @ decomposition.null_basis
    magnitudes = np.abs(fit.coef) @ np.sqrt(statistics.x_squared_norms[fit.feature_indices])
    magnitudes += np.sqrt(fit.rss)
    max_offset = 1 + np.abs(statistics.x_mean[feature_indices] / norms).max()
    return bool((np.abs(gradient) > GRADIENT_ROUNDOFF * max_offset * magnitudes[:, None]).any())


def select_projected_fits(
    model: QuadraticModel,
    feature_indices: IndexArray,
    coef: FloatArray,
    projected_coef: FloatArray,
    output_indices: IndexArray,
    tol: float,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Replace each of m fits by its minimum-norm projection, if the data shows that to be accurate.

    Returns the selected coefficients (m, s), the increase of each gap, and the change of each loss.
    """
    statistics = model.statistics
    fits = feature_indices, np.vstack([coef, projected_coef]), np.tile(output_indices, 2)
    loss, projected_loss = model.compute_rss(*fits).reshape(2, -1) / 2
    roundoff, projected_roundoff = model.bound_loss_roundoff(*fits).reshape(2, -1)
    error, projected_error = statistics.bound_prediction_roundoff(*fits).reshape(2, -1) ** 2
    magnitudes = np.abs(projected_coef) @ np.sqrt(statistics.x_squared_norms[feature_indices])
    change = projected_loss - loss
    increase = np.maximum(change, 0.0) + np.maximum(projected_roundoff - roundoff, 0.0)
    increase += EPS * magnitudes * np.sqrt(2 * projected_loss)  # The round-off in `change`.
    limit = GAP_ROUNDOFF / 4 * statistics.y_squared_norms[output_indices]
    limit += _PROJECTION_TOL_FRACTION * tol * loss
    is_accurate = (increase <= limit) & (projected_error <= np.maximum(100 * error, limit))
    coef = np.where(is_accurate[:, None], projected_coef, coef)
    return coef, np.where(is_accurate, increase, 0.0), np.where(is_accurate, change, 0.0)


def _iterate_steps(
    compute_step: _StepFunction, coef: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Step while that quarters some output's gap. Return the coefficients, gap and objective."""
    step, gap, objective = compute_step(coef)
    while True:
        new_step, new_gap, new_objective = compute_step(coef + step)
        if not (has_improved := new_gap < 0.25 * gap).any():
            return coef, gap, objective
        coef = np.where(has_improved[:, None], coef + step, coef)
        step = np.where(has_improved[:, None], new_step, 0.0)
        gap = np.where(has_improved, new_gap, gap)
        objective = np.where(has_improved, new_objective, objective)


def _create_dual_step(
    matrix: DesignMatrix,
    feature_indices: IndexArray,
    scales: FloatArray,
    compute_residuals: Callable[[FloatArray], FloatArray],
) -> _StepFunction:
    """Return the step of minimum norm for the features times `scales`, from the n × n system."""
    read_columns, row_count = matrix.create_column_reader(feature_indices, scales), matrix.shape[0]
    eigenpairs = matrix.compute_eigenpairs(
        compute_blocked_gram(read_columns, len(scales), row_count)
    )
    decomposition = GramEigendecomposition.from_eigenpairs(
        np.ones(row_count), eigenpairs, read_columns, len(scales)
    )

    def compute_step(coef: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        residuals, basis = compute_residuals(coef), decomposition.range_basis
        projections = residuals @ basis
        dual_step = (projections / decomposition.eigenvalues) @ basis.T
        step = matrix.multiply_transpose(dual_step)[:, feature_indices] * scales**2
        return step, np.vecdot(projections, projections) / 2, np.vecdot(residuals, residuals) / 2

    return compute_step
