"""The path of coupled outputs: a window of alphas, solved together on one working set.

Each round screens features, runs Newton iterations for the window, and certifies its fits in one
pass over all features. The certified fits leave the window, and the next alphas enter it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spectre.runtime import progress
from spectre.runtime.types import FloatArray
from spectre.solver.likelihood.certificate import (
    LikelihoodCertificate,
    compute_certificate,
)
from spectre.solver.likelihood.dispatch import StepSelector
from spectre.solver.likelihood.newton import NewtonResult, run_iterations
from spectre.solver.likelihood.objective import Evaluation, Fits, Objective, WorkingSet
from spectre.solver.likelihood.screener import FeatureScreener
from spectre.solver.likelihood.starts import KnownFits
from spectre.solver.likelihood.steps import StepTooSlowError

# The alphas in a window. More share a Hessian and each pass, but need more iterations.
_INITIAL_LENGTH, _LENGTH_INCREMENT = 12, 4
# A window shrinks after a round of more iterations than the first, and grows below the second.
_SLOW_ITERATION_COUNT, _FAST_ITERATION_COUNT = 7, 4
# The smallest ratio of a window's last alpha to its first.
_MIN_ALPHA_RATIO = 0.3
# The elements of a window's arrays over all rows or features.
_MAX_WINDOW_SIZE = 2**23
# The tolerance of a round whose working set is known to be too small.
_COARSE_TOL = 2e-2
# The tolerance of a last step, when round-off in the objective stops the line search.
_NOISE_TOL = 1e-9
# The damping that is tried when a nearly singular Hessian gives no direction of descent.
_MIN_DAMPING, _MAX_DAMPING = 1e-12, 1e-2
_MIN_STRICTNESS = 1e-12
# A fit is abandoned after this many rounds without progress, or this many in all.
_MAX_STALLED_ROUNDS, _MAX_ROUNDS = 4, 300


class PathStart(NamedTuple):
    """One fit that a path continues from."""

    alpha: float
    """The alpha that it solves, or 0 if none."""
    fits: Fits
    negative_gradient: FloatArray
    """(k, p)"""


class SolvedFits(NamedTuple):
    fits: Fits
    certificate: LikelihoodCertificate


@dataclass
class _Attempts:
    """The rounds that have been spent on the first fit of a window."""

    round_count: int = 0
    stalled_count: int = 0
    min_gap: float = np.inf
    min_objective: float = np.inf

    def record_failure(self, gap: float, objective: float, roundoff: float) -> None:
        has_improved = gap < 0.5 * self.min_gap or objective < self.min_objective - roundoff
        self.stalled_count = 0 if has_improved else self.stalled_count + 1
        self.min_gap, self.min_objective = (
            min(gap, self.min_gap),
            min(objective, self.min_objective),
        )

    @property
    def is_exhausted(self) -> bool:
        return self.stalled_count > _MAX_STALLED_ROUNDS or self.round_count > _MAX_ROUNDS


class PathSolver:
    """Solves `objective` at decreasing alphas, to `step_tol`, and certifies them to `tol`."""

    def __init__(self, objective: Objective, start: PathStart, tol: float, step_tol: float) -> None:
        self._objective, self._tol, self._step_tol = objective, tol, step_tol
        self._selector = StepSelector(objective)
        self._screener = FeatureScreener(objective, start.alpha, start.negative_gradient)
        self._known = KnownFits(np.array([start.alpha]), start.fits)
        self._attempts, self._length = _Attempts(), _INITIAL_LENGTH
        self._strictness = 1.0
        """A factor of `step_tol`, which falls when a finished fit fails its certificate."""

    def solve_path(self, alphas: FloatArray) -> Iterator[SolvedFits]:
        """Yield the fits at `alphas`, in blocks."""
        while len(alphas):
            progress.advance_progress(0)
            solved = self._run_round(alphas[: self._get_length(alphas)])
            if count := len(solved.fits.coef):
                yield solved
                alphas, self._attempts = alphas[count:], _Attempts()
                self._strictness = min(1.0, 2 * self._strictness)
            else:
                self._attempts.round_count += 1

    def _get_length(self, alphas: FloatArray) -> int:
        model, known_alphas = self._objective.model, self._known.alphas
        if len(known_alphas) == 1 and alphas[0] < _MIN_ALPHA_RATIO * known_alphas[0]:
            return 1  # From a distant start, the other fits would only repeat the first one's work.
        size = len(self._objective.is_allowed) * max(
            model.statistics.row_count, model.feature_count
        )
        length = min(self._length, self._selector.max_length, max(1, _MAX_WINDOW_SIZE // size))
        return int(np.count_nonzero(alphas[:length] >= _MIN_ALPHA_RATIO * alphas[0]))

    def _run_round(self, window: FloatArray) -> SolvedFits:
        """Return the leading fits of `window` that are final after one round."""
        screener = self._screener
        # Pruning only between alphas rules out cycles.
        size = screener.include_support(self._known.fits, not self._attempts.round_count)
        is_complete = screener.include_candidates(
            window.item(-1), self._selector.get_growth_limit(size)
        )
        is_coarse = not is_complete and len(window) == 1
        working_set = WorkingSet(self._objective, screener.is_included)
        if working_set.needs_exact_steps and self._objective.family.couples_outputs:
            # An unpenalized feature can move in all classes at once, at no cost and without limit.
            working_set.damping = _MIN_DAMPING
        starts = self._known.evaluate_starts(working_set, window)
        tol = max(self._step_tol * self._strictness, _COARSE_TOL * is_coarse)
        result, window = self._solve_window(working_set, starts, window, tol)

        alphas = window[: max(result.finished_count, 1)]
        proposal = result.proposal.select_first(len(alphas))
        certificate = compute_certificate(working_set, proposal, alphas, self._tol, True)
        count = 0 if is_coarse else [*certificate.certified, False].index(False)
        # Continue from the better end of each checked step.
        coef, objectives = result.fits.coef.copy(), result.fits.objective.copy()
        is_target = certificate.objective <= objectives[: len(alphas)]
        is_target[:count] = True
        indices = np.flatnonzero(is_target)
        coef[indices], objectives[indices] = (
            proposal.target[indices],
            certificate.objective[indices],
        )

        gradients = certificate.negative_gradient
        is_explained = count == len(alphas) or screener.record_violations(
            alphas.item(count), gradients[count]
        )
        if not (is_explained or is_coarse):
            factor = 0.1 ** (1 + 2 * self._attempts.stalled_count)
            self._strictness = max(factor * self._strictness, _MIN_STRICTNESS)
            if not count and self._should_abandon(certificate.gap.item(0), objectives.item(0)):
                # The gap of a worse point also bounds the error of this one.
                count, certificate.objective[0] = 1, objectives[0]
                certificate.gap[0] = np.fmin(certificate.gap[0], objectives[0])
        if np.isfinite(certificate.objective[-1]):
            screener.record_gradients(alphas, gradients)
        fits = Fits(working_set.feature_indices, coef)
        self._known = self._known.advance_window(window, fits, count, objectives[-1])
        return SolvedFits(fits._replace(coef=coef[:count]), certificate.select_first(count))

    def _solve_window(
        self, working_set: WorkingSet, fits: Evaluation, window: FloatArray, tol: float
    ) -> tuple[NewtonResult, FloatArray]:
        """Iterate until the first fit is finished, halving the window at each new Hessian."""
        last_objective, attempt_count, noise_tol = np.inf, 0, 0.0
        # Where the curvature is near zero, a model can predict a small decrease for a long step.
        is_retry = self._attempts.min_gap < np.inf
        while True:
            solver = self._selector.create_solver(working_set, fits, tol >= _COARSE_TOL)
            try:
                result = run_iterations(
                    working_set,
                    solver,
                    fits,
                    window,
                    tol,
                    must_search=is_retry,
                    noise_tol=noise_tol,
                )
            except StepTooSlowError:
                self._selector.record_slow_solver()
                continue
            self._selector.record_solver(solver, len(window))
            is_slow = result.finished_count < len(window)
            if len(window) > 1 and (is_slow or result.iteration_count > _SLOW_ITERATION_COUNT):
                self._length = max(2 * len(window) // 3, result.finished_count, 2)
            elif result.iteration_count <= _FAST_ITERATION_COUNT:
                self._length = min(self._length + _LENGTH_INCREMENT, self._selector.max_length)
            if result.finished_count:
                return result, window
            attempt_count += 1
            if not fits.objective[0] < last_objective or attempt_count >= _MAX_ROUNDS:
                is_noise = result.decrement[0] < _NOISE_TOL * fits.objective[0]
                if not is_noise and working_set.damping < _MAX_DAMPING:
                    working_set.damping = max(_MIN_DAMPING, 1e3 * working_set.damping)
                    continue
                if not noise_tol:
                    noise_tol, is_retry, last_objective = _NOISE_TOL, False, np.inf
                    continue
                # A step of length zero is a proposal too, whose dual point is the residual.
                result.proposal.target[:] = fits.coef
                return result, window
            working_set.damping *= 0.1
            last_objective, window = fits.objective.item(0), window[: (len(window) + 1) // 2]
            fits = fits.select_fits(slice(len(window)))

    def _should_abandon(self, gap: float, objective: float) -> bool:
        """Record a failure of the first fit, and return whether to stop trying."""
        roundoff = self._objective.loss_roundoff + 1e-3 * self._tol * objective
        self._attempts.record_failure(gap, objective, roundoff)
        if self._attempts.stalled_count:
            self._selector.record_slow_solver()
        if self._attempts.is_exhausted:
            self._strictness = 1.0
        self._length = 1
        return self._attempts.is_exhausted
