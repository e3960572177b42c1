"""Maximum likelihood within bounds: the null model, `alpha = 0`, and the refits of `relax`."""

from dataclasses import replace

import numpy as np

from spectre.runtime.types import BoolArray, FloatArray
from spectre.solver.likelihood.certificate import Proposal, compute_certificate
from spectre.solver.likelihood.gram_steps import GramStepSolver
from spectre.solver.likelihood.newton import run_iterations
from spectre.solver.likelihood.objective import Evaluation, Fits, Objective, WorkingSet
from spectre.solver.likelihood.path import SolvedFits

# Newton's method converges quadratically, so solving to round-off costs one more step at most.
_TOL = 1e-14
# From a start that is far too high, a step lowers a linear predictor by only 1.
_MAX_ITERATIONS = 1000
# Separation is tested once a step's decrease is between these fractions of the loss's scale, where
# the loss still resolves it, by taking the step this many times.
_MAX_TEST_DECREASE, _MIN_TEST_DECREASE, _TEST_LENGTH = 1e-10, 3e-14, 50.0
# Classes are also separated if a fit leaves this fraction of the curvature: no row is in doubt.
_MIN_CURVATURE_RATIO = 1e-9
_ZERO, _ONE = np.zeros(1), np.ones(1)


class SeparationError(ValueError):
    """The loss decreases forever along some direction of the unpenalized coefficients."""


def maximize_likelihood(
    objective: Objective, is_allowed: BoolArray, start: Fits, needs_gradient: bool
) -> SolvedFits:
    """Minimize the loss over the coefficients `is_allowed` (k, p), or raise `SeparationError`.

    The certificate has the gradient of the other features only if `needs_gradient`.
    """
    working_set = _build_unpenalized_set(objective, is_allowed)
    fit = working_set.evaluate_fits(start.select_features(working_set.feature_indices), _ONE)
    if not np.isfinite(fit.objective[0]):
        raise ValueError(
            "The loss overflows at zero coefficients, because the values of offset are too far "
            "apart. An offset is added to the linear predictor: pass the logarithm of an exposure."
        )
    initial_curvature = fit.total_curvature.item()
    proposal = _run_newton(working_set, fit)
    certificate = compute_certificate(working_set, proposal, _ONE, _TOL, needs_gradient)
    is_saturated = certificate.total_curvature[0] < _MIN_CURVATURE_RATIO * initial_curvature
    if is_saturated and objective.family.is_classification:
        raise SeparationError
    return SolvedFits(Fits(working_set.feature_indices, proposal.target), certificate)


def certify_intercepts(objective: Objective, start: Fits) -> SolvedFits | None:
    """Return `start`, which has no features, with its gradient if its intercepts are optimal."""
    working_set = _build_unpenalized_set(objective, np.zeros(objective.is_allowed.shape, bool))
    proposal = Proposal(start.coef, start.coef, None, _ONE)
    certificate = compute_certificate(working_set, proposal, _ONE, _TOL, True)
    return SolvedFits(start, certificate) if certificate.certified[0] else None


def solve_intercepts(working_set: WorkingSet, coef: FloatArray) -> FloatArray:
    """Return `coef` (1, k, s + 1) with the best intercepts, or unchanged if its loss overflows."""
    fit = working_set.evaluate_fits(coef.copy(), _ZERO)
    if not np.isfinite(fit.objective[0]):
        return coef
    return _run_newton(working_set.fix_features(), fit).target


def _build_unpenalized_set(objective: Objective, is_allowed: BoolArray) -> WorkingSet:
    return WorkingSet(replace(objective.remove_penalty(), is_allowed=is_allowed), is_allowed)


def _run_newton(working_set: WorkingSet, fit: Evaluation) -> Proposal:
    """Minimize the loss from `fit` to round-off, with the exact Hessian at every step."""
    objective = working_set.objective
    proposal = Proposal(fit.coef, fit.coef, None, _ONE)
    for _ in range(_MAX_ITERATIONS if len(working_set.coordinates) else 0):
        previous = fit.select_fits(np.zeros(1, np.int64))
        solver = GramStepSolver(working_set, previous, 1)
        result = run_iterations(working_set, solver, fit, _ZERO, _TOL, is_exact=True)
        decrease, scale = result.decrement.item(), objective.roundoff_scale + fit.objective.item()
        if _MIN_TEST_DECREASE * scale < decrease < _MAX_TEST_DECREASE * scale:
            _reject_separation(working_set, previous, result.proposal.target, decrease)
        if result.finished_count and not decrease > _MIN_TEST_DECREASE * scale:
            proposal = result.proposal
            break
        if result.finished_count:  # The last step was not evaluated.
            fit = working_set.evaluate_fits(result.proposal.target, _ZERO)
        proposal = Proposal(fit.coef, fit.coef, None, _ONE)
        if not fit.objective[0] < previous.objective[0]:
            break
    return proposal


def _reject_separation(
    working_set: WorkingSet, start: Evaluation, target: FloatArray, decrease: float
) -> None:
    """Raise if the loss keeps decreasing far beyond a Newton step, as no quadratic does."""
    coef = start.coef + _TEST_LENGTH * (target - start.coef)
    working_set.clip_coef(coef)
    if working_set.evaluate_fits(coef, _ZERO).objective[0] < start.objective[0] - decrease / 2:
        raise SeparationError
