"""Newton's method on the dual, for supports that are far larger than the number of rows.

With a ridge weight on every penalized feature, the dual in the residual `θ` (n,) is smooth:

    φ(θ) = |θ|² / 2 − uᵀθ + Σⱼ g*(zⱼᵀθ),    w(θ) = clip(soft_threshold(Zᵀθ, l1) / l2).

Its Hessian is `I + Z_S diag(1 / l2) Z_Sᵀ`, where `S` is the coefficients that are not at zero or a
bound, and is n × n for any size of `S`. An unpenalized feature is the constraint `zⱼᵀθ = 0`, and
its coefficient is the Lagrange multiplier.
"""

from collections.abc import Iterator

import numpy as np

from spectre.linalg.cholesky import solve_cholesky
from spectre.linalg.gram import compute_qr_factor
from spectre.matrix.base import DesignMatrix
from spectre.penalties.bounds import is_interior, select_bounds
from spectre.runtime.jit import kernel
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.acceleration import compute_path_factors, extrapolate_linearly
from spectre.solver.certificate import compute_certificate
from spectre.solver.dual_terms import (
    MAX_TRACE_RATIO,
    ActiveRowGram,
    PrimalMap,
    create_primal_map,
    search_dual_line,
)
from spectre.solver.solution import PathProblem, SolutionBlock, WarmStart

# After this many consecutive steps that keep the active set and do not halve the gap, only
# round-off is left.
_MAX_STALLED_STEPS = 3
# After this many steps for one alpha, the active set counts as unchanged, so that nothing cycles.
_MAX_STEPS = 500


class DualNewtonSolver:
    """Solves one output along decreasing alphas, from the fit `start`."""

    def __init__(
        self, problem: PathProblem, matrix: DesignMatrix, outputs: slice, start: WarmStart
    ) -> None:
        model, penalty = problem.model, problem.penalty
        self._problem, self._matrix, self._outputs = problem, matrix, np.array([outputs.start])
        self._dual_point = model.compute_residuals(
            start.feature_indices, start.coef, self._outputs
        )[0]
        self._gradient = start.negative_gradient[0].copy()
        """`Zᵀθ`, which is updated by differences."""
        self._row_gram = ActiveRowGram(matrix, penalty.l2_weights)
        indices = penalty.unpenalized_indices
        self._unpenalized_indices = indices = indices[matrix.squared_norms[indices] > 0]
        self._multipliers = start.select_coef(indices)[0]
        # The rows of `_constraints` are an orthonormal basis of the unpenalized features.
        self._whitening = self._constraints = np.empty((0, 0))
        if len(indices):
            self._whitening = model.decompose_gram(indices).whitening_matrix
            self._constraints = matrix.multiply_coef(indices, self._whitening)
            self._dual_point -= self._constraints @ self._dual_point @ self._constraints
            self._recompute_gradient()

    def solve_path(self, first_alpha_index: int) -> Iterator[SolutionBlock]:
        """Yield the fits from `first_alpha_index` on, each from an extrapolated dual point."""
        factors = compute_path_factors(0.0, 0.0, self._problem.alphas[first_alpha_index:])
        previous = self._dual_point, self._gradient
        for alpha_index, factor in enumerate(factors, first_alpha_index):
            current = self._dual_point, self._gradient
            self._dual_point = extrapolate_linearly(previous[0], current[0], factor)
            self._gradient = extrapolate_linearly(previous[1], current[1], factor)
            block, previous = self._solve_alpha(alpha_index), current
            if not block.certified.all():
                self._recompute_gradient()  # Large first steps can leave round-off in it.
                block = min(block, self._solve_alpha(alpha_index), key=lambda fit: fit.gap.item())
                previous = self._dual_point, self._gradient
            yield block

    def _recompute_gradient(self) -> None:
        self._gradient = self._matrix.multiply_transpose(self._dual_point[None])[0]

    def _solve_alpha(self, alpha_index: int) -> SolutionBlock:
        problem, model, penalty = self._problem, self._problem.model, self._problem.penalty
        alpha, output_index = problem.alphas[alpha_index], self._outputs.item()
        best: SolutionBlock | None = None
        step_count, stalled_count, has_stalled = 0, 0, False
        factored_indices, factor = np.array([-1]), np.empty((0, 0))
        candidates = _find_candidates(
            self._gradient, self._gradient, 0.0, alpha, penalty.l1_weights
        )
        may_certify_early = not problem.refine_to_roundoff
        while True:
            raise_if_cancelled()
            coef = self._create_primal_map(candidates, alpha)(self._gradient[candidates])
            is_active = (coef != 0) & is_interior(coef, select_bounds(penalty.bounds, candidates))
            coef[candidates.searchsorted(self._unpenalized_indices)] = self._multipliers
            support, coef = candidates[coef != 0], coef[None, coef != 0]
            error = model.compute_residuals(support, coef, self._outputs)[0] - self._dual_point
            is_unchanged = has_stalled or np.array_equal(candidates[is_active], factored_indices)
            if is_unchanged or (may_certify_early and self._is_nearly_optimal(error, alpha)):
                certificate = compute_certificate(
                    problem, model, alpha_index, output_index, support, coef[None]
                )
                block, may_certify_early = certificate.block, False
                if certificate.get_solved_mask(problem.refine_to_roundoff).all():
                    return block
            if is_unchanged:
                has_halved = best is None or block.gap.item() < 0.5 * best.gap.item()
                stalled_count = 0 if has_halved else stalled_count + 1
                best = block if best is None or block.gap.item() < best.gap.item() else best
                if stalled_count >= _MAX_STALLED_STEPS:
                    return best
            else:
                factored_indices = candidates[is_active]
                factor = self._factor_hessian(factored_indices, alpha)
                solved_constraints = np.array(
                    [solve_cholesky(factor, c) for c in self._constraints]
                )
            candidates, decrease = self._take_step(factor, solved_constraints, error, alpha)
            # Once steps are round-off, they could flip a feature at its threshold indefinitely.
            roundoff, step_count = (
                EPS**2 * model.statistics.y_squared_norms[output_index],
                step_count + 1,
            )
            has_stalled = not decrease > roundoff or step_count > _MAX_STEPS

    def _take_step(
        self, factor: FloatArray, solved_constraints: FloatArray, error: FloatArray, alpha: float
    ) -> tuple[IndexArray, float]:
        """Take a Newton step for `error = −∇φ`. Return the candidate features, and the decrease."""
        direction, constraints = solve_cholesky(factor, error), self._constraints
        if len(constraints):
            infeasibility = constraints @ (self._dual_point + direction)
            change = np.linalg.solve(constraints @ solved_constraints.T, infeasibility)
            direction, error = direction - change @ solved_constraints, error - change @ constraints
            self._multipliers += change @ self._whitening
        gradient_change, slope = (
            self._matrix.multiply_transpose(direction[None])[0],
            float(direction @ error),
        )
        l1_weights = self._problem.penalty.l1_weights
        candidates = _find_candidates(self._gradient, gradient_change, 1.0, alpha, l1_weights)
        length = search_dual_line(
            self._gradient[candidates],
            gradient_change[candidates],
            self._create_primal_map(candidates, alpha),
            float(direction @ direction),
            slope,
        )
        self._dual_point += length * direction
        self._gradient += length * gradient_change
        return candidates, length * slope

    def _create_primal_map(self, indices: IndexArray, alpha: float) -> PrimalMap:
        penalty = self._problem.penalty
        l1, l2 = alpha * penalty.l1_weights[indices], alpha * self._row_gram.l2_weights[indices]
        return create_primal_map(l1, l2, select_bounds(penalty.bounds, indices))

    def _is_nearly_optimal(self, error: FloatArray, alpha: float) -> bool:
        """Return whether a fit with the residual `θ + error` is likely to be certified."""
        limit = alpha * self._problem.tol * (self._dual_point @ self._dual_point)
        gram = self._row_gram.values
        return bool(gram.size and error @ gram @ error < limit)

    def _factor_hessian(self, active_indices: IndexArray, alpha: float) -> FloatArray:
        """Return the lower Cholesky factor of the Hessian."""
        row_count, trace = self._matrix.shape[0], self._row_gram.trace_terms[active_indices].sum()
        if trace > MAX_TRACE_RATIO * alpha:
            scales = (alpha * self._row_gram.l2_weights[active_indices]) ** -0.5
            read_columns = self._matrix.create_column_reader(active_indices, scales)
            return compute_qr_factor(read_columns, len(scales), np.eye(row_count)).T
        hessian = self._row_gram.update_features(active_indices) / alpha
        hessian.flat[:: row_count + 1] += 1.0
        return np.linalg.cholesky(hessian).astype(np.float64, copy=False)


@kernel
def _find_candidates(
    gradient: FloatArray, change: FloatArray, length: float, alpha: float, l1_weights: FloatArray
) -> IndexArray:
    """Return the features that can be nonzero from `gradient` to `gradient + length * change`."""
    candidates, count = np.empty(len(gradient), np.int64), 0
    for j in range(len(gradient)):
        candidates[count] = j
        magnitude = max(abs(gradient[j]), abs(gradient[j] + length * change[j]))
        count += not magnitude < alpha * l1_weights[j]
    return candidates[:count]
