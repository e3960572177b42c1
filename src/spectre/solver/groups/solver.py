"""The solver for groups: descent, or a second-order method where descent is slow."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from spectre.penalties.bounds import clip_to_bounds
from spectre.penalties.group_kernels import GroupArrays
from spectre.penalties.kernels import GRADIENT_ROUNDOFF, PenaltyArrays
from spectre.penalties.sparse_group import SparseGroupPenalty
from spectre.runtime.memory import fits_in_memory
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import FloatArray
from spectre.solver import cost_model
from spectre.solver.certificate import MAX_REFINED_VIOLATION, has_diverged
from spectre.solver.groups import block_descent, convergence
from spectre.solver.groups.block_update import DiagonalBlocks, Workspace
from spectre.solver.groups.convergence import PathRequest
from spectre.solver.groups.hessian import ColumnHessian, GramHessian, GroupHessian
from spectre.solver.groups.norm_newton import NormNewton
from spectre.solver.groups.proximal_gradient import ProximalGradient
from spectre.solver.groups.radial_step import minimize_over_norms
from spectre.solver.groups.support_step import take_support_step
from spectre.solver.iterate import Iterate

# The eigendecomposition of a larger group would cost more than block descent saves.
_MAX_BLOCK_SIZE = 400
# Newton is restarted while that lowers the objective by this fraction, up to this many times.
_MIN_RELATIVE_DECREASE, _MAX_RESTARTS = 1e-13, 8
# The steps of descent between two restarts of Newton's method, and before a radial step.
_RESTART_STEPS, _RADIAL_SWEEPS = 12.0, 4.0
# A radial step that raises the objective by this fraction has followed round-off.
_MAX_RADIAL_INCREASE = 1e-12
# Where Newton's method costs more steps than this, or does not fit in memory, descent ends here.
_MAX_STEPS = 50_000.0
# The products of a step on the support that count as one radial step, and its initial limit.
_PRODUCT_COUNT, _MAX_PRODUCT_COUNT = 30, 300
# The memory of Newton's method for each entry of the Hessian, in bytes.
_NEWTON_BYTES = 48.0
# Columns in float32 halve the time of a sweep. They only give the change of the gradient, so they
# reach this tolerance, if their norms and the target's are within this factor of 1.
_MIN_FLOAT32_TOL, _MAX_FLOAT32_NORM = 1e-8, 1e8


def _allows_float32(arrays: GroupArrays, tol: float) -> bool:
    norms = np.append(arrays.column_norms, arrays.gradient_roundoff / GRADIENT_ROUNDOFF)
    is_in_range = 1 / _MAX_FLOAT32_NORM < norms.min() <= norms.max() < _MAX_FLOAT32_NORM
    return bool(tol >= _MIN_FLOAT32_TOL and is_in_range)


class _Costs(NamedTuple):
    """The expected cost of finishing an alpha by each method, in steps of descent."""

    newton: float
    radial: float
    """Unless the Hessian is dense, steps on the support take the role of radial steps."""

    @property
    def min_steps(self) -> float:
        return min(self)


class GroupSolver:
    """Minimizes a quadratic loss with `hessian` for each of k outputs, plus alpha times `penalty`.

    The features must be allowed and not constant. Internally they are standardized and in the
    order of their groups.
    """

    def __init__(
        self, hessian: GroupHessian, penalty: SparseGroupPenalty, arrays: PenaltyArrays, tol: float
    ) -> None:
        self._layout = layout = penalty.layout
        self._bounds, self._arrays = penalty.bounds, penalty.pack_group_arrays(arrays)
        uses_float32 = isinstance(hessian, ColumnHessian) and _allows_float32(self._arrays, tol)
        self.min_tol = _MIN_FLOAT32_TOL * uses_float32
        """A smaller tolerance needs a solver that is created with it."""
        dtype = np.float32 if uses_float32 else np.float64
        self._hessian = hessian = hessian.select_scaled(layout.order, layout.scales, dtype)
        self._costs: _Costs | None = None
        """Those of an empty support, which are lower bounds."""
        self._width, self._block_matrix = int(layout.sizes.max(initial=0)), None
        if hessian.matrix is not None and self._width <= _MAX_BLOCK_SIZE:
            is_gram = isinstance(hessian, GramHessian)
            blocks = DiagonalBlocks.from_hessian(hessian, layout.starts)
            self._block_matrix = block_descent.BlockMatrix(
                hessian.matrix, is_gram, blocks, hessian.entries, float(hessian.product_cost)
            )

    @property
    def uses_kernel(self) -> bool:
        """Whether descent is compiled, so that solves gain from threads and share no state."""
        return self._block_matrix is not None

    @cached_property
    def _proximal_gradient(self) -> ProximalGradient:
        return ProximalGradient(self._hessian.multiply_rows, self._hessian.compute_diagonal())

    def solve_path(
        self,
        start: Iterate,
        previous_coef: FloatArray,
        alphas: FloatArray,
        factors: FloatArray,
        tol: float,
        progress: Any,
        roundoff_factor: float = 1.0,
    ) -> tuple[FloatArray, FloatArray]:
        """Return the coefficients (m, k, s) at `alphas`, and the last one's negative gradient.

        Each is extrapolated by its entry of `factors` from the two fits before it. `progress`
        carries the convergence rate between calls. `roundoff_factor` scales the round-off of
        the gradient.
        """
        (order, scales), arrays = self._layout[:2], self._arrays
        arrays = arrays._replace(gradient_roundoff=roundoff_factor * arrays.gradient_roundoff)
        coefs = np.empty((len(alphas) + 2, *start.coef.shape))
        coefs[0], coefs[1] = (coef.take(order, 1) * scales for coef in (previous_coef, start.coef))
        gradient = start.negative_gradient.take(order, axis=1) / scales
        iterate = Iterate(coefs[1].copy(), gradient, start.rss.copy())
        self._solve_alphas(iterate, PathRequest(alphas, factors, tol, coefs), progress, arrays)
        coef, gradient = np.empty(coefs[2:].shape), np.empty(gradient.shape)
        coef[..., order], gradient[:, order] = (
            coefs[2:] / scales,
            iterate.negative_gradient * scales,
        )
        if len(self._bounds):  # Scaling back must not move a coefficient off its bound.
            coef, inverse_order = clip_to_bounds(coef, self._bounds), order.argsort()
            for side in (0, 1):
                is_at_bound = (coefs[2:] == arrays.bounds[:, side])[..., inverse_order]
                coef = np.where(is_at_bound, self._bounds[:, side], coef)
        return coef, gradient

    def _solve_alphas(
        self, iterate: Iterate, request: PathRequest, progress: Any, arrays: GroupArrays
    ) -> None:
        index, record, initial = 0, progress[0], iterate.copy_values()
        self._costs = costs = self._costs or self._estimate_costs(
            0 * iterate.coef, convergence.create_progress()[0]
        )
        while index < len(request.alphas):
            raise_if_cancelled()
            index = self._descend(iterate, request, index, progress, costs.min_steps, arrays)
            if not record["step_count"]:
                continue
            costs = self._estimate_costs(iterate.coef, record)
            if not convergence.is_too_slow(record, costs.min_steps):
                continue
            solve = self._solve_radially if self._hessian.is_dense else self._solve_on_support
            if costs.radial < costs.newton and solve(iterate, request, index, record, arrays):
                record["first_interval"] = _RADIAL_SWEEPS
            elif costs.newton < _MAX_STEPS:
                if not convergence.is_too_slow(record, costs.newton):  # Only radial steps failed.
                    costs = self._estimate_costs(iterate.coef, record)
                    continue
                self._solve_by_newton(iterate, request, index, arrays)
                record["has_gram"] = record["first_interval"] = 1.0
            elif record["step_count"] < _MAX_STEPS and record["remaining_steps"] < np.inf:
                continue
            if has_diverged(iterate.coef, arrays):
                last_coef = request.coefs[index + 1].copy()
                iterate.assign_values(initial.move_to(last_coef, self._hessian.multiply_rows))
            request.coefs[index + 2] = iterate.coef
            convergence.reset_progress(record)
            index += 1

    def _descend(
        self,
        iterate: Iterate,
        request: PathRequest,
        index: int,
        progress: Any,
        max_steps: float,
        arrays: GroupArrays,
    ) -> int:
        arguments = iterate, request, index, progress, max_steps
        if self._block_matrix is None:
            return self._proximal_gradient.solve_alphas(*arguments, arrays)
        workspace = Workspace.create_empty(len(iterate.coef), self._width)
        (matrix, is_gram, _, entries, _), state = self._block_matrix, iterate.negative_gradient
        if not is_gram:
            row_count = 0 if entries is None else len(entries.sqrt_weights)
            state = np.empty((len(state), row_count + matrix.shape[1]), matrix.dtype)
        return block_descent.solve_alphas(*arguments, self._block_matrix, arrays, workspace, state)

    def _run_steps(self, iterate: Iterate, alpha: float, count: float, arrays: GroupArrays) -> None:
        progress, coefs = convergence.create_progress(), np.empty((3, *iterate.coef.shape))
        progress["first_interval"] = count
        request = PathRequest(np.array([alpha]), np.zeros(1), 0.0, coefs)
        self._descend(iterate, request, 0, progress, -np.inf, arrays)

    def _estimate_costs(self, coef: FloatArray, record: Any) -> _Costs:
        (output_count, size), hessian = coef.shape, self._hessian
        support_size = int(np.count_nonzero(coef.any(axis=0)))
        groups_per_feature = len(self._layout.sizes) / max(size, 1)
        step_cost = cost_model.estimate_group_step_cost(
            hessian.product_cost, size, output_count, self.uses_kernel
        )
        newton_cost = hessian.gram_cost * (1 - record["has_gram"])
        newton_cost += cost_model.estimate_group_newton_cost(
            support_size, groups_per_feature, output_count, self._is_constrained
        )
        if hessian.is_dense:
            group_count = round(groups_per_feature * support_size)
            radial_cost = cost_model.estimate_radial_step_cost(group_count)
            radial_cost += hessian.estimate_radial_cost(support_size, group_count, output_count)
        else:
            radial_cost = _PRODUCT_COUNT * cost_model.estimate_group_step_cost(
                hessian.product_cost, size, output_count, False
            )
        radial_steps = record["radial_count"] * (radial_cost / step_cost + _RADIAL_SWEEPS)
        if hessian.is_dense and not (self.uses_kernel and (self._fits_gram or output_count == 1)):
            radial_steps = np.inf
        newton_steps = newton_cost / step_cost if self._fits_gram else np.inf
        return _Costs(min(newton_steps, _MAX_STEPS), radial_steps)

    @cached_property
    def _fits_gram(self) -> bool:
        return fits_in_memory(_NEWTON_BYTES * len(self._layout.order) ** 2)

    @cached_property
    def _is_constrained(self) -> bool:
        return len(self._bounds) > 0 or bool(self._arrays.l1_weights.any())

    def _solve_radially(
        self, iterate: Iterate, request: PathRequest, index: int, record: Any, arrays: GroupArrays
    ) -> bool:
        """Alternate radial steps with sweeps. Return False once another method seems cheaper."""
        alpha, tol, count, first_log_error = request.alphas.item(index), request.tol, 0, np.inf
        while not has_diverged(iterate.coef, arrays):
            raise_if_cancelled()
            limit = (1 + _MAX_RADIAL_INCREASE) * convergence.measure_error(
                iterate, alpha, tol, arrays
            )[1]
            candidate = minimize_over_norms(iterate, self._hessian, alpha, tol, arrays)
            error, objective, _ = convergence.measure_error(candidate, alpha, tol, arrays)
            if not objective <= limit or has_diverged(candidate.coef, arrays):
                break
            iterate.assign_values(candidate)
            count += 1
            if error <= 1.0:
                record["radial_count"] = (record["radial_count"] + count) / 2
                return True
            if not error < np.inf:
                break
            if count == 1:
                first_log_error = np.log(error)
            else:
                progress = first_log_error - np.log(error)
                remaining = cost_model.estimate_remaining_steps(count - 1, progress, np.log(error))
                record["radial_count"] = min(remaining, _MAX_STEPS)
                costs = self._estimate_costs(iterate.coef, record)
                if costs.radial >= min(costs.newton, record["remaining_steps"]):
                    record["radial_count"] += count
                    return False
            self._run_steps(iterate, alpha, _RADIAL_SWEEPS + (count > 1) * 3, arrays)
        record["radial_count"] = _MAX_STEPS
        return False

    def _solve_on_support(
        self, iterate: Iterate, request: PathRequest, index: int, record: Any, arrays: GroupArrays
    ) -> bool:
        """Alternate steps on the support with sweeps, until they cost as much as Newton's method.

        The gap varies too much for a rate to be measured, as long as the support changes.
        """
        alpha, last_count, count = request.alphas.item(index), record["radial_count"], 0.0
        max_count = _MAX_PRODUCT_COUNT
        while not has_diverged(iterate.coef, arrays):
            candidate, product_count = take_support_step(
                iterate, self._hessian, alpha, arrays, max_count
            )
            if candidate is iterate:
                break
            iterate.assign_values(candidate)
            self._run_steps(iterate, alpha, _RADIAL_SWEEPS, arrays)
            record["radial_count"] = count = count + 1 + product_count / _PRODUCT_COUNT
            if convergence.measure_error(iterate, alpha, request.tol, arrays)[0] <= 1.0:
                record["radial_count"] = (last_count + count) / 2
                return True
            costs = self._estimate_costs(iterate.coef, record)
            if costs.radial >= costs.newton:
                return False
            if product_count == max_count:
                max_count *= 2
        record["radial_count"] = _MAX_STEPS
        return False

    def _solve_by_newton(
        self, iterate: Iterate, request: PathRequest, index: int, arrays: GroupArrays
    ) -> None:
        """Alternate Newton with descent, because its model omits bounds that are nearly active."""
        alpha, last_objective = request.alphas.item(index), np.inf
        newton = NormNewton(self._hessian.gram, arrays, alpha)
        for _ in range(_MAX_RESTARTS):
            if has_diverged(iterate.coef, arrays):
                break
            iterate.assign_values(newton.minimize_objective(iterate, request.tol))
            error, objective, violation = convergence.measure_error(
                iterate, alpha, request.tol, arrays
            )
            has_stalled = objective > (1 - _MIN_RELATIVE_DECREASE) * last_objective
            if error <= 1.0 or violation <= MAX_REFINED_VIOLATION or has_stalled:
                break
            last_objective = objective
            self._run_steps(iterate, alpha, _RESTART_STEPS, arrays)
