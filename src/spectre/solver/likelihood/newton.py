"""Proximal Newton iterations for a block of alphas on one working set."""

from typing import NamedTuple

import numpy as np

from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.likelihood.certificate import Proposal
from spectre.solver.likelihood.objective import Evaluation, WorkingSet
from spectre.solver.likelihood.steps import StepSolver
from spectre.subproblem.loss_requests import estimate_row_cost

# The fraction of the tolerance that an inexact step may use.
_STEP_TOL_FRACTION = 0.3
# A step must achieve this fraction of its model's decrease, or it is shortened by this factor.
_ARMIJO_FRACTION, _BACKTRACKING_FACTOR = 1e-4, 0.3
_MAX_BACKTRACKS = 30
# A rejected step is shortened to change a typical linear predictor by at most this much.
_MAX_TRUSTED_STEP = 30.0
# The assumed reduction of the error by the first step with another fit's Hessian.
_INITIAL_RATE = 0.2
# Even an exact Hessian changes along a step, by this multiple of its typical length in `η`.
# That is ignored above this tolerance, where it would only cost new Hessians.
_LENGTH_FACTOR, _MAX_FINE_TOL = 4.0, 1e-3
# The secant's correction of a Hessian's scale is limited to this factor in each step.
_MAX_SCALE_CHANGE = 2.0
_MAX_ITERATIONS = 25
# The Python overhead of an iteration.
_ITERATION_OVERHEAD = 5e5


class NewtonResult(NamedTuple):
    proposal: Proposal
    """The last step of each fit."""
    fits: Evaluation
    """The best point of each fit, at which a finished fit's last step starts."""
    finished_count: int
    """The leading fits whose targets are predicted to be within the tolerance."""
    iteration_count: int
    decrement: FloatArray
    """(m,): the decrease of each last step's quadratic model, at least."""


def run_iterations(
    working_set: WorkingSet,
    solver: StepSolver,
    fits: Evaluation,
    alphas: FloatArray,
    tol: float,
    is_exact: bool = False,
    must_search: bool = False,
    noise_tol: float = 0.0,
) -> NewtonResult:
    """Improve `fits` in place, until they reach `tol` or a new Hessian would be cheaper.

    With `is_exact`, every step needs a new Hessian, so this takes one step. With `must_search`,
    the first step is line-searched however small its model's decrease is. A step whose error is
    within `noise_tol` finishes its fit too, but is still solved to `tol`.
    """
    count, reference, model = len(alphas), solver.reference, working_set.objective.model
    roundoff = working_set.objective.loss_roundoff
    step_tol = 0.0 if working_set.needs_exact_steps else _STEP_TOL_FRACTION * tol
    length_factor = _LENGTH_FACTOR * (tol <= _MAX_FINE_TOL)
    scales, rates = np.ones(count), np.zeros(count)
    if reference is not None:
        # Fits with a smaller loss have proportionally less curvature.
        scales = fits.total_curvature / reference.total_curvature
        rates[fits.objective != reference.objective] = _INITIAL_RATE
    target, decrement, active = fits.coef.copy(), np.full(count, np.inf), np.arange(count)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        raise_if_cancelled()
        current, active_scales = fits.select_fits(active), scales[active]
        steps = solver.solve_models(active, current, alphas[active], active_scales, step_tol)
        decreases = 0.5 * active_scales * steps.energy
        limits = max(tol, noise_tol) * (current.objective + roundoff)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            rate = np.fmax(decreases / decrement[active], 4 * decreases / current.objective)
            rate = np.fmax(rate, length_factor * np.sqrt(decreases / current.total_curvature))
            rate = np.fmin(np.maximum(rate, rates[active]), 1.0)
            errors = 3 * rate * decreases / limits
        errors = np.maximum(errors, 2.0 * (steps.is_truncated | (must_search and iteration == 1)))
        target[active], decrement[active], rates[active] = steps.target, decreases, 0.0
        if not (is_open := ~(errors <= 1.0)).all():
            active, active_scales, rate, errors = (
                array[is_open] for array in (active, active_scales, rate, errors)
            )
            if not len(active):
                break
            current, decreases = current.select_fits(is_open), decreases[is_open]
        trial = _search_line(working_set, current, target[active], alphas[active], decreases)
        fits.assign_fits(active, trial)
        if is_exact or (iteration > 1 and rate[0] == 1.0 and decreases[0] < roundoff):
            break
        if reference is not None:
            scales[active] *= _measure_scale_change(current, trial, target[active], decreases)
            row_cost = estimate_row_cost(trial.coef.shape)
            iteration_cost = model.statistics.row_count * row_cost + _ITERATION_OVERHEAD
            with np.errstate(invalid="ignore", divide="ignore"):
                remaining = np.log(errors[0]) / -np.log(rate[0] * (1 - 1e-9))
            if iteration > 1 and not (remaining - 2) * iteration_cost < solver.setup_cost:
                break
    proposal = Proposal(fits.coef, target, None if reference is None else reference.coef, scales)
    return NewtonResult(
        proposal, fits, int(active[0]) if len(active) else count, iteration, decrement
    )


def _search_line(
    working_set: WorkingSet,
    start: Evaluation,
    target: FloatArray,
    alphas: FloatArray,
    decreases: FloatArray,
) -> Evaluation:
    """Return the first of ever shorter steps to `target` that lowers each objective enough."""
    trial, length = working_set.evaluate_fits(target, alphas), np.ones(len(alphas))
    limits = start.objective * (1 + 16 * EPS) + working_set.objective.loss_roundoff
    for attempt in range(_MAX_BACKTRACKS + 1):
        is_accepted = trial.objective <= limits - _ARMIJO_FRACTION * length * decreases
        if is_accepted.all():
            break
        failed: IndexArray = np.flatnonzero(~is_accepted)
        if not attempt:
            with np.errstate(over="ignore", invalid="ignore"):
                step = np.nan_to_num(target - start.coef, posinf=0.0, neginf=0.0)
                sizes = (np.abs(step) @ working_set.column_norms).max(axis=1)
            max_length = _MAX_TRUSTED_STEP / np.maximum(sizes, _MAX_TRUSTED_STEP)
        elif attempt == _MAX_BACKTRACKS:
            trial.assign_fits(failed, start.select_fits(failed))
            break
        length[failed] = np.minimum(_BACKTRACKING_FACTOR * length, max_length)[failed]
        coef = start.coef[failed] + length[failed, None, None] * step[failed]
        working_set.clip_coef(coef)
        trial.assign_fits(failed, working_set.evaluate_fits(coef, alphas[failed]))
    return trial


def _measure_scale_change(
    start: Evaluation, trial: Evaluation, target: FloatArray, decreases: FloatArray
) -> FloatArray:
    """Return the true curvature along each step over its model's (Barzilai and Borwein)."""
    shape = len(target), -1
    step, direction = (trial.coef - start.coef).reshape(shape), (target - start.coef).reshape(shape)
    change = (start.negative_gradient - trial.negative_gradient).reshape(shape)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        length = np.vecdot(step, direction) / np.vecdot(direction, direction)
        ratio = np.vecdot(direction, change) / (2 * length * decreases)
    return np.asarray(np.fmin(np.fmax(ratio, 1 / _MAX_SCALE_CHANGE), _MAX_SCALE_CHANGE))
