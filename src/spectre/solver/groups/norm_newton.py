"""Newton's method on the group norms, which is fast whatever the conditioning.

Since `‖w‖ = min (‖w‖² / η + η) / 2` over `η ≥ 0`, the objective is the minimum over `η` (G,) of

    f(η) = min_W  rss / 2 + Σ_g l1_g ‖w_g‖₁ + (l2_g + weight_g / η_g) ‖w_g‖² / 2 + weight_g η_g / 2.

The inner problem is a ridge regression, or an elastic net, and `f` is differentiable and convex.
So a step solves s × s systems for any number of outputs.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import lapack

from spectre.penalties.bounds import clip_to_bounds, compute_sign_bounds, is_interior
from spectre.penalties.group_kernels import GroupArrays
from spectre.penalties.kernels import PenaltyArrays
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import EPS, BoolArray, FloatArray, IndexArray
from spectre.solver.certificate import has_diverged
from spectre.solver.groups.convergence import measure_error
from spectre.solver.groups.hessian import contract_blocks
from spectre.solver.iterate import Iterate
from spectre.solver.quadratic.hybrid import solve_to_tolerance

# After this many consecutive steps without progress, only round-off is left.
_MAX_STALLED_STEPS = 4
# With two more for each group, the steps after which a solve is abandoned.
_MAX_STEPS = 50
# This fraction of the diagonal keeps dependent features solvable. The next step corrects for it.
_DAMPING = 1e-13
# A step adds half as many groups as the support has, or this many.
_MIN_ADDED_COUNT = 8
_STEP_LENGTHS = (0.25 ** np.arange(12)).tolist()


class _RidgeSystem:
    """The Cholesky factor of `gram + diag(ridge)` on the features `is_active`."""

    def __init__(self, gram: FloatArray, ridge: FloatArray, is_active: BoolArray) -> None:
        self.indices = indices = is_active.nonzero()[0]
        system, damping = gram.take(indices, 0).take(indices, 1), _DAMPING
        diagonal = system.diagonal() + ridge[indices]
        while True:  # Round-off can leave a Gram matrix indefinite.
            system.flat[:: len(system) + 1] = (1.0 + damping) * diagonal
            self._factor, status = lapack.dpotrf(system.T, lower=True, clean=False)
            if not status or damping > 1.0:
                break
            damping *= 30

    def solve_rows(self, vectors: FloatArray) -> FloatArray:
        """Return the solution for each row of `vectors` (m, s), on the active features."""
        right_sides = vectors.take(self.indices, axis=1).T
        if not right_sides.size:
            return right_sides.T
        return lapack.dpotrs(self._factor, right_sides, lower=True)[0].T  # type: ignore[no-any-return]

    def compute_quadratic_form(self, vectors: FloatArray) -> FloatArray:
        """Return `V A⁻¹ Vᵀ` for this system `A`, and the active columns `V` of `vectors`."""
        roots = vectors.take(self.indices, axis=1).T
        if roots.size:
            roots = lapack.dtrtrs(self._factor, roots, lower=True)[0]
        return roots.T @ roots


class _LineSearchPoint(NamedTuple):
    """`f` at `norms`, and the inner minimizer, which is zero except where `is_active`."""

    norms: FloatArray
    value: float
    iterate: Iterate
    ridge: FloatArray
    is_active: BoolArray
    system: _RidgeSystem | None


class NormNewton:
    """Solves at one `alpha`, with the Hessian `gram` for each output."""

    def __init__(self, gram: FloatArray, arrays: GroupArrays, alpha: float) -> None:
        self._gram, self._arrays, self._alpha = gram, arrays, alpha
        self._starts, self._sizes = arrays.starts[:-1], arrays.starts[1:] - arrays.starts[:-1]
        self._weights, self._l2_weights = alpha * arrays.norm_weights, alpha * arrays.l2_weights
        self._l1_weights = alpha * arrays.l1_weights.repeat(self._sizes)
        self._has_l1 = bool(self._l1_weights.any())

    def minimize_objective(self, iterate: Iterate, tol: float) -> Iterate:
        """Return the solution to a relative gap of `tol`, or to round-off."""
        point = self._evaluate_norms(np.sqrt(self._sum_squares(iterate.coef)), iterate)
        if has_diverged(point.iterate.coef, self._arrays):
            return iterate
        stalled_count, min_value, min_violation = 0, np.inf, np.inf
        for _ in range(_MAX_STEPS + 2 * len(self._sizes)):
            raise_if_cancelled()
            iterate = point.iterate
            error, objective, violation = measure_error(iterate, self._alpha, tol, self._arrays)
            roundoff = 8 * EPS * objective
            has_improved = point.value < min_value - roundoff or violation < 0.9 * min_violation
            stalled_count = 0 if has_improved else stalled_count + 1
            min_value, min_violation = min(min_value, point.value), min(min_violation, violation)
            if error <= 1.0 or stalled_count > _MAX_STALLED_STEPS:
                break
            target_norms = self._compute_target(point)
            for length in _STEP_LENGTHS:
                norms = (1 - length) * point.norms + length * target_norms
                candidate = self._evaluate_norms(norms, iterate)
                is_valid = not has_diverged(candidate.iterate.coef, self._arrays)
                if is_valid and candidate.value <= point.value + roundoff:
                    point = candidate
                    break
        return point.iterate

    def _sum_squares(self, values: FloatArray) -> FloatArray:
        return np.add.reduceat((values * values).sum(axis=0), self._starts)

    def _multiply_gram(self, step: FloatArray) -> FloatArray:
        return step @ self._gram

    def _evaluate_norms(self, norms: FloatArray, start: Iterate) -> _LineSearchPoint:
        arrays, weights, system = self._arrays, self._weights, None
        is_active = ((norms > 0) | (weights == 0)).repeat(self._sizes)
        group_ridge = self._l2_weights + weights / np.where(norms > 0, norms, np.inf)
        ridge, coef = group_ridge.repeat(self._sizes), np.where(is_active, start.coef, 0.0)
        if start.coef[:, ~is_active].any():
            start = start.move_to(coef.copy(), self._multiply_gram)
        constrained_outputs = np.arange(len(coef))
        if not self._has_l1:
            system = _RidgeSystem(self._gram, ridge, is_active)
            coef[:, system.indices] += system.solve_rows(start.negative_gradient - ridge * coef)
            constrained_outputs = (clip_to_bounds(coef, arrays.bounds) != coef).any(1).nonzero()[0]
        if len(constrained_outputs):
            indices = is_active.nonzero()[0]
            elastic_net = PenaltyArrays(self._l1_weights, ridge, *arrays[4:])
            gram = self._gram.take(indices, 0).take(indices, 1)
            for i in constrained_outputs:
                gradient = start.negative_gradient[i, indices]
                output_start = Iterate(start.coef[i, indices], gradient, start.rss.copy())
                coef[i, indices] = solve_to_tolerance(
                    output_start, gram, elastic_net.select_features(indices)
                )
        iterate, squared_norms = start.move_to(coef, self._multiply_gram), self._sum_squares(coef)
        norms = np.where(squared_norms > 0, norms, 0.0)
        value = float(iterate.rss.item() + group_ridge @ squared_norms + weights @ norms) / 2
        if self._has_l1:
            value += (np.abs(coef) @ self._l1_weights).sum()
        return _LineSearchPoint(norms, value, iterate, ridge, is_active, system)

    def _compute_target(self, point: _LineSearchPoint) -> FloatArray:
        """Return the minimizer over `η ≥ 0` of a quadratic model of `f`.

        With the directions `v = w / η`, `f` has the gradient `weight (1 − ‖v‖²) / 2`.
        """
        norms, (coef, gradient, _), sizes = point.norms, point.iterate, self._sizes
        weights, l2_weights, bounds = self._weights, self._l2_weights, self._arrays.bounds
        is_free = is_interior(coef, bounds) & point.is_active
        if self._has_l1:
            is_free &= (coef != 0) | (self._l1_weights == 0)
            gradient = np.copysign(np.maximum(np.abs(gradient) - self._l1_weights, 0.0), gradient)
        inverse_norms = 1 / np.where(norms > 0, norms, np.inf)
        inverse_divisors = 1 / np.where(weights > 0, weights + l2_weights * norms, np.inf)
        bound_squares = np.zeros(len(norms))
        if len(bounds):
            entry_gradient = clip_to_bounds(gradient, compute_sign_bounds(bounds))
            gradient = np.where(is_free, gradient, entry_gradient * (norms == 0).repeat(sizes))
            bound_squares = self._sum_squares(np.where(is_free, 0.0, coef)) * inverse_norms**2
        directions = gradient * inverse_divisors.repeat(sizes)
        free_squares, fractions = self._sum_squares(directions), weights * inverse_divisors
        squares = free_squares + bound_squares
        violators = ((norms == 0) & (squares > 1)).nonzero()[0]
        max_count = max(_MIN_ADDED_COUNT, np.count_nonzero(norms) // 2)
        is_variable = (norms > 0) & (weights > 0)
        is_variable[violators[np.argsort(-squares[violators])[:max_count]]] = True
        if not len(groups := is_variable.nonzero()[0]):
            return norms
        directions *= fractions.repeat(sizes)
        hessian = self._compute_coupling(point, directions, is_free, is_variable)
        diagonal = weights * bound_squares * inverse_norms + l2_weights * fractions * free_squares
        # The curvature of the loss along each direction, were its features uncorrelated.
        scaled_squares = self._sum_squares(directions * self._arrays.column_norms)
        column_squares = self._sum_squares(self._arrays.column_norms[None]) / sizes
        diagonal += _DAMPING * (scaled_squares + bound_squares * column_squares)
        np.fill_diagonal(hessian, np.abs(hessian.diagonal()) + diagonal[groups])
        # This scaling is 1 at the optimum, and makes the step exact for an uncorrelated feature.
        squares = np.maximum(squares[groups], EPS)
        scales = np.sqrt((1 + np.sqrt(squares)) / (2 * squares))
        hessian = np.ascontiguousarray((hessian + hessian.T) / 2 * scales * scales[:, None])

        zeros, non_negative = np.zeros(len(groups)), np.zeros((len(groups), 2))
        non_negative[:, 1] = np.inf
        column_norms = np.minimum.reduceat(self._arrays.column_norms, self._starts)[groups]
        roundoff = self._arrays.gradient_roundoff / 4
        constraints = PenaltyArrays(zeros, zeros, non_negative, column_norms, roundoff, 0.0)
        descent = weights[groups] * (squares - 1) / 2
        start, target_norms = (
            Iterate(norms[groups], descent, np.array([1e3 * point.value])),
            norms.copy(),
        )
        target_norms[groups] = solve_to_tolerance(start, hessian, constraints)
        return target_norms

    def _compute_coupling(
        self,
        point: _LineSearchPoint,
        directions: FloatArray,
        is_free: BoolArray,
        is_variable: BoolArray,
    ) -> FloatArray:
        """Return `Σᵢ v_g[i] K[g, h] v_h[i]` over the outputs i, for the groups `is_variable`.

        `K` is the Schur complement of the ridge system of the output's free coefficients.
        """
        indices, sizes = is_variable.repeat(self._sizes).nonzero()[0], self._sizes[is_variable]
        starts, gram_rows = sizes.cumsum() - sizes, self._gram.take(indices, axis=0)
        directions = directions.take(indices, axis=1)

        def compute_term(outputs: IndexArray, system: _RidgeSystem) -> FloatArray:
            vectors = directions[outputs]
            if len(outputs) * len(starts) > len(indices):
                complement = gram_rows.take(indices, axis=1) - system.compute_quadratic_form(
                    gram_rows
                )
                return contract_blocks(complement, np.arange(len(indices)), vectors, starts)
            term = np.zeros((len(starts), len(starts)))
            for vector in vectors:
                products = np.add.reduceat(vector[:, None] * gram_rows, starts)
                term += np.add.reduceat(products.take(indices, axis=1) * vector, starts, 1)
                term -= system.compute_quadratic_form(products)
            return term

        shares_system = (is_free == point.is_active).all(axis=1) & (point.system is not None)
        terms = [
            compute_term(outputs, _RidgeSystem(self._gram, point.ridge, is_free[outputs[0]]))
            for outputs in np.argwhere(~shares_system)
        ]
        if point.system and shares_system.any():
            terms.append(compute_term(shares_system.nonzero()[0], point.system))
        return sum(terms[1:], terms[0])
