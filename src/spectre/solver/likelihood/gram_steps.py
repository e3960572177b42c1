"""Newton steps on an explicit Hessian, by the solver that serves the squared loss."""

from typing import Any, NamedTuple

import numpy as np

from spectre.linalg.cholesky import CholeskyFactor
from spectre.linalg.vector_kernels import copy_vector
from spectre.penalties.kernels import PenaltyArrays, scale_roundoff
from spectre.runtime.jit import kernel
from spectre.runtime.memory import check_memory
from spectre.runtime.threads import (
    get_thread_count,
    is_in_parallel_task,
    raise_if_cancelled,
    run_parallel,
    split_range,
)
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver import cost_model
from spectre.solver.iterate import Iterate, update_gradient
from spectre.solver.likelihood.objective import Evaluation, WorkingSet
from spectre.solver.likelihood.steps import ReducedStepSolver, compute_reduced_hessian
from spectre.solver.quadratic import hybrid

# The certificate of a lasso is looser than the gap of a model, and accuracy costs little here.
_TOL_FRACTION = 0.01


class _BlockState(NamedTuple):
    """A Cholesky factor and counters for each fit, so that a later step costs one solve."""

    packed: FloatArray
    order: IndexArray
    sizes: IndexArray
    alphas: FloatArray
    counters: Any


class GramStepSolver(ReducedStepSolver):
    """All fits of a block share the Hessian at `reference`, as a quasi-Newton metric."""

    def __init__(self, working_set: WorkingSet, reference: Evaluation, fit_count: int) -> None:
        self.reference = reference
        self._gram, elimination = compute_reduced_hessian(working_set, reference)
        super().__init__(working_set, elimination)
        size = len(self._gram)
        check_memory(
            4.0 * fit_count * size * size,
            f"The Cholesky factors of {size:,} coefficients",
            "A larger alpha or l1_ratio selects fewer features; or set max_features.",
        )
        counters = np.zeros(fit_count, hybrid.COUNTERS_DTYPE)
        counters["min_objective"] = counters["min_violation"] = np.inf
        # The factor that Newton's method builds serves every later step and fit of a block.
        counters["expected_sweeps"] = np.inf if fit_count > 1 else 0.0
        self._state = _BlockState(
            np.empty((fit_count, size * (size + 1) // 2)),
            np.empty((fit_count, size), np.int64),
            np.zeros(fit_count, np.int64),
            np.zeros(fit_count),
            counters,
        )
        self.setup_cost = cost_model.estimate_gram_solve_cost(working_set.objective.model, size)

    def _solve_reduced(
        self,
        fit_indices: IndexArray,
        coef: FloatArray,
        negative_gradient: FloatArray,
        objectives: FloatArray,
        alphas: FloatArray,
        tol: float,
    ) -> None:
        assert self.reference is not None
        # The squared norm of the target in the least-squares form of a model.
        squared_norm = 2 * objectives.min() * self.reference.total_curvature.item()
        arrays = scale_roundoff(self._working_set.arrays, squared_norm)
        iterates = Iterate(coef, negative_gradient, objectives)

        def solve_chain(chain: slice) -> None:
            rows, count = Iterate(*(array[chain] for array in iterates)), 0
            while count < len(rows.coef):
                raise_if_cancelled()
                arguments = rows, self._gram, arrays, alphas[chain], _TOL_FRACTION * tol
                count = _solve_fits(self._state, fit_indices[chain], count, *arguments)

        # Each chain needs its own factorization, so splitting is faster only with idle threads.
        cost = len(alphas) * cost_model.estimate_gram_reuse_cost(len(self._gram))
        chain_count = 1 if is_in_parallel_task() else get_thread_count(cost)
        run_parallel(solve_chain, split_range(len(alphas), chain_count), cost)


@kernel
def _solve_fits(
    state: _BlockState,
    fit_indices: IndexArray,
    start: int,
    iterates: Iterate,
    gram: FloatArray,
    arrays: PenaltyArrays,
    alphas: FloatArray,
    tol: float,
) -> int:
    """Solve the rows of `iterates` from `start` on. Return the row at which to resume."""
    scratch, cost = np.empty((1, len(gram))), 0.0
    for i in range(start, len(alphas)):
        fit = fit_indices[i]
        iterate = Iterate(iterates.coef[i], iterates.negative_gradient[i], iterates.rss[i : i + 1])
        factor = CholeskyFactor(
            state.packed[fit],
            state.order[fit],
            state.sizes[fit : fit + 1],
            state.alphas[fit : fit + 1],
        )
        counters = state.counters[fit]
        initial_cost = counters.total_cost
        if i and initial_cost == 0.0:
            # A fit's first solve continues from the solution and factor of the fit before it.
            previous = fit_indices[i - 1]
            size = factor.size[0] = state.sizes[previous]
            factor.alpha[0], counters.total_cost = state.alphas[previous], 1.0
            counters.wasted_cost = state.counters[previous].wasted_cost
            copy_vector(factor.packed[: size * (size + 1) // 2], state.packed[previous])
            for j in range(size):
                factor.order[j] = state.order[previous, j]
            for j in range(len(gram)):
                scratch[0, j] = iterates.coef[i - 1, j] - iterate.coef[j]
                iterate.coef[j] = iterates.coef[i - 1, j]
            update_gradient(iterate, gram, scratch[0])
        iterate.rss[0] = max(iterate.rss[0], 0.0)
        solver_state = hybrid.SolverState(iterate, iterate, factor, state.counters[fit : fit + 1])
        is_solved = hybrid.solve_alphas(
            solver_state, gram, len(gram) > 0, arrays, alphas[i : i + 1], tol, scratch
        )
        counters.alpha = 0.0
        cost += counters.total_cost - initial_cost
        if not is_solved or cost > cost_model.KERNEL_COST_LIMIT:
            return i + is_solved
    return len(alphas)
