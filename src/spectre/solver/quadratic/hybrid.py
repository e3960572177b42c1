"""The solver on a Gram block: active-set Newton or coordinate descent, whichever costs less."""

from typing import Any, NamedTuple

import numpy as np

from spectre.linalg.cholesky import CholeskyFactor
from spectre.linalg.vector_kernels import copy_vector
from spectre.penalties.bounds import get_interval, is_at_breakpoint
from spectre.penalties.kernels import GRADIENT_ROUNDOFF, PenaltyArrays, project_gradient
from spectre.runtime.jit import ZERO, allocating_kernel, inner_kernel, kernel
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import EPS, FloatArray
from spectre.solver import acceleration, cost_model
from spectre.solver.certificate import compute_subproblem_gap
from spectre.solver.cost_model import KERNEL_COST_LIMIT
from spectre.solver.iterate import Iterate, update_gradient
from spectre.solver.quadratic import active_set_newton, gram_descent

# After this many consecutive Newton rounds without progress, only round-off is left.
_MAX_STALLED_ROUNDS = 6
# With two more for each feature, the Newton rounds after which one alpha is abandoned.
_MAX_ROUNDS = 200
# Descent is tried only if Newton costs at least this many sweeps.
_MIN_SWEEPS = 12.0
# The approximate cost of recomputing a float32 Gram block in float64, in sweeps.
_FLOAT64_SWEEPS = 100.0
# On a smaller working set, deriving gradients from the Newton equations saves too little.
_MIN_IMPLICIT_UPDATE_SIZE = 300
# The largest ratio of alpha to the factor's alpha. Steps overshoot by it, and diverge beyond 2.
_MAX_OVERSHOOT = 1.4
# An expensive factor is computed for this fraction of alpha, to serve the next alphas as well.
_LOOKAHEAD_FRACTION = 0.8

NEEDS_FLOAT64 = -1

_COUNTER_NAMES = (
    "alpha",  # The alpha that the iterate solves, or 0 while a solve is in progress.
    "previous_alpha",  # The alpha that the previous iterate solves, or 0.
    # These four survive a restart.
    "expected_sweeps",  # The estimate from the last attempt at descent.
    "wasted_cost",  # The cost of Newton rounds that only corrected for a stale ridge term.
    "was_solved_by_descent",  # 1 if descent alone solved the last alpha.
    "total_cost",
    # The rest apply to one alpha.
    "sweep_count",  # -1 once Newton has taken over.
    "initial_log_error",
    "stalled_round_count",
    "round_count",
    "min_objective",
    "min_violation",
)
COUNTERS_DTYPE = np.dtype([(name, np.float64) for name in _COUNTER_NAMES])


class SolverState(NamedTuple):
    """Everything that the solver carries from one alpha, or one call, to the next."""

    iterate: Iterate
    previous: Iterate
    factor: CholeskyFactor
    counters: Any
    """One record of `COUNTERS_DTYPE`, which kernels can modify."""

    @classmethod
    def create_zero(cls, capacity: int) -> SolverState:
        """Return a state at zero for `capacity` features."""
        iterate, previous = Iterate.create_zero(capacity), Iterate.create_zero(capacity)
        state = cls(iterate, previous, CholeskyFactor.create_empty(), np.zeros(1, COUNTERS_DTYPE))
        return state.restart_at(iterate, 0.0, previous, 0.0) if capacity else state

    def restart_at(
        self, iterate: Iterate, alpha: float, previous: Iterate, previous_alpha: float
    ) -> SolverState:
        """Return this state at `iterate`, which solves `alpha`, or no alpha if that is 0."""
        persistent = self.counters.item()[2:6]
        self.counters[0] = (alpha, previous_alpha, *persistent, 0, 0, 0, 0, np.inf, np.inf)
        factor = self.factor.reserve_capacity(len(iterate.coef))
        return SolverState(iterate, previous, factor, self.counters)

    @property
    def was_solved_by_descent(self) -> bool:
        """Whether descent alone solved the last alpha, which indicates good conditioning."""
        return bool(self.counters[0]["was_solved_by_descent"])

    @property
    def total_cost(self) -> float:
        return float(self.counters[0]["total_cost"])


@inner_kernel
def reset_state(state: SolverState) -> None:
    """Prepare `state` for another output, after it has finished one."""
    counters = state.counters[0]
    counters.alpha = counters.previous_alpha = counters.expected_sweeps = counters.wasted_cost = 0.0
    state.factor.size[0] = 0


@kernel
def solve_alphas(
    state: SolverState,
    gram: FloatArray,
    is_float64: bool,
    arrays: PenaltyArrays,
    alphas: FloatArray,
    tol: float,
    out: FloatArray,
) -> int:
    """Solve `alphas` in order, to a relative gap of `tol` or to round-off, into the rows of `out`.

    Returns how many are solved; a call with the remaining ones resumes. A `gram` computed in
    float32 may be indefinite, which only descent tolerates. If Newton is needed on one, the result
    is `NEEDS_FLOAT64`.
    """
    iterate, counters = state.iterate, state.counters[0]
    (coef, gradient, rss), size = iterate, len(iterate.coef)
    history = acceleration.create_history(size, size, size)
    # A negative `rss` of this size shows that round-off has left `gram` indefinite.
    min_rss = -((arrays.gradient_roundoff / GRADIENT_ROUNDOFF) ** 2)
    solved_count, cost, depth = 0, 0.0, ZERO
    while solved_count < len(alphas) and cost < KERNEL_COST_LIMIT:
        alpha = alphas[solved_count]
        if counters.alpha > 0.0:
            limit = acceleration.MAX_EXTRAPOLATION_FACTOR
            factor = acceleration.compute_extrapolation_factor(
                counters.previous_alpha, counters.alpha, alpha, limit
            )
            cost += acceleration.extrapolate_iterate(
                state.previous, iterate, factor, arrays.bounds, gram
            )
            counters.previous_alpha, counters.alpha = counters.alpha, 0.0
        gap, objective, violation = compute_subproblem_gap(coef, gradient, rss[0], alpha, arrays)
        has_failed = (
            counters.stalled_round_count > _MAX_STALLED_ROUNDS
            or counters.round_count > _MAX_ROUNDS + 2 * size
            or rss[0] < min_rss
        )
        if violation <= 1.0 or gap < tol * objective or has_failed:
            copy_vector(out[solved_count], coef)
            _finish_alpha(state, alpha)
            solved_count, depth = solved_count + 1, ZERO
            continue
        log_error = np.log(min(violation, gap / (tol * objective)) if tol > 0.0 else violation)
        if _should_use_descent(state, is_float64, arrays, alpha, log_error):
            seed = int(counters.sweep_count)
            depth, decrease = acceleration.begin_sweep(
                history, depth, seed, coef, gradient, arrays, alpha
            )
            rss[0] -= decrease
            cost += gram_descent.run_sweep(iterate, gram, arrays, alpha, history.order)
            depth = acceleration.record_sweep(history, depth, coef, gradient)
            continue
        if not is_float64:
            return NEEDS_FLOAT64
        has_decreased = objective < (1.0 - 4 * EPS) * counters.min_objective
        if has_decreased or violation < 0.9 * counters.min_violation:
            counters.stalled_round_count, counters.min_violation = 0.0, violation
        counters.min_objective = min(objective, counters.min_objective)
        is_single_fit = solved_count + 1 == len(alphas) and counters.previous_alpha == 0.0
        cost += _run_newton_round(state, gram, arrays, alpha, is_single_fit)
    counters.total_cost += cost
    return solved_count


def solve_to_tolerance(
    iterate: Iterate, gram: FloatArray, arrays: PenaltyArrays, tol: float = 0.0
) -> FloatArray:
    """Return the solution at `alpha = 1`, starting from `iterate` and overwriting it."""
    size = len(iterate.coef)
    state = SolverState.create_zero(capacity=0).restart_at(
        iterate, 0.0, Iterate.create_zero(size), 0.0
    )
    while not solve_alphas(state, gram, True, arrays, np.ones(1), tol, np.empty((1, size))):
        raise_if_cancelled()
    return iterate.coef


@inner_kernel
def _finish_alpha(state: SolverState, alpha: float) -> None:
    counters = state.counters[0]
    counters.was_solved_by_descent = counters.sweep_count > 0
    if counters.sweep_count > 0:
        counters.expected_sweeps = counters.sweep_count
    counters.alpha = alpha
    counters.sweep_count = counters.stalled_round_count = counters.round_count = 0.0
    counters.min_objective = counters.min_violation = np.inf


@inner_kernel
def _should_use_descent(
    state: SolverState, is_float64: bool, arrays: PenaltyArrays, alpha: float, log_error: float
) -> bool:
    """Return whether the remaining sweeps, at the rate so far, cost less than Newton from here.

    `log_error` is the logarithm of the factor by which the error must still shrink.
    """
    (coef, gradient, _), counters = state.iterate, state.counters[0]
    sweep_count = counters.sweep_count
    if sweep_count < 0.0:
        return False
    size, support_size, violator_count = len(coef), 0, 0
    for j in range(size):
        interval = get_interval(arrays.bounds, j)
        support_size += not is_at_breakpoint(coef[j], interval)
        magnitude = abs(project_gradient(coef[j], gradient[j], 0.0, 0.0, interval))
        violator_count += coef[j] == 0.0 and magnitude > alpha * arrays.l1_weights[j]
    is_on_path = counters.previous_alpha > 0.0
    changed_count = support_size + (min(violator_count, 4) if is_on_path else violator_count)
    max_sweeps = _FLOAT64_SWEEPS
    if is_float64:
        max_sweeps = cost_model.estimate_newton_cost(
            state.factor.size[0], support_size, violator_count, size, is_on_path
        ) / cost_model.estimate_sweep_cost(size, changed_count)
    if sweep_count == 0.0:
        counters.initial_log_error = log_error
        uses_descent = not is_float64 or max_sweeps > max(_MIN_SWEEPS, counters.expected_sweeps)
    elif sweep_count <= acceleration.ANDERSON_DEPTH + 1:
        uses_descent = True  # The rate is not informative before the first Anderson step.
    else:
        progress = counters.initial_log_error - log_error
        remaining = cost_model.estimate_remaining_steps(sweep_count, progress, log_error)
        uses_descent = remaining < max_sweeps and sweep_count < 2.0 * max_sweeps
        if not uses_descent:
            counters.expected_sweeps = min(sweep_count + remaining, 4.0 * max_sweeps)
    counters.sweep_count = sweep_count + 1.0 if uses_descent else -1.0
    return uses_descent


@allocating_kernel
def _run_newton_round(
    state: SolverState, gram: FloatArray, arrays: PenaltyArrays, alpha: float, is_single_fit: bool
) -> float:
    """Add KKT violators to the factor and take one Newton step. Return the cost."""
    iterate, factor, counters = state.iterate, state.factor, state.counters[0]
    size, factor_size = len(iterate.coef), factor.size[0]
    has_ridge = False
    for j in range(size):
        has_ridge |= arrays.l2_weights[j] > 0.0
    is_stale = has_ridge and factor.alpha[0] != alpha
    round_cost = factor_size * (factor_size + size)
    refactor_cost = cost_model.estimate_cholesky_cost(ZERO, factor_size)
    # Refactor once correcting for the stale ridge term has cost as much as a new factor would.
    is_amortized = refactor_cost <= counters.wasted_cost + round_cost
    if is_stale and (is_amortized or alpha > _MAX_OVERSHOOT * factor.alpha[0]):
        uses_lookahead = not is_single_fit and refactor_cost > 4 * round_cost
        factor.alpha[0] = alpha * (_LOOKAHEAD_FRACTION if uses_lookahead else 1.0)
        factor.size[0], counters.wasted_cost = 0, 0.0
    cost = active_set_newton.synchronize_factor(iterate, factor, gram, arrays)
    if cost > KERNEL_COST_LIMIT:
        return cost
    append_cost = active_set_newton.add_violators(iterate, factor, gram, arrays, alpha)
    step = np.empty(size)
    copy_vector(step, iterate.coef)
    step_cost = active_set_newton.take_step(iterate, factor, arrays, alpha)
    for j in range(size):
        step[j] = iterate.coef[j] - step[j]
    if is_stale and append_cost == 0.0 and factor.size[0] == factor_size:
        counters.wasted_cost += round_cost
    counters.stalled_round_count += 1.0
    counters.round_count += 1.0
    cost += append_cost + step_cost
    # The implicit update inherits the factor's round-off, which a single fit must not.
    is_full_step = step_cost <= KERNEL_COST_LIMIT
    if not is_single_fit and is_full_step and 2 * factor.size[0] > size > _MIN_IMPLICIT_UPDATE_SIZE:
        return cost + active_set_newton.update_gradient_implicitly(
            iterate, factor, gram, arrays, alpha, step
        )
    return cost + update_gradient(iterate, gram, step)
