"""The working-set method: solve on a few features, certify on all, and add the KKT violators."""

from collections.abc import Iterator

import numpy as np

from spectre.runtime import progress
from spectre.runtime.types import BoolArray, FloatArray
from spectre.solver.acceleration import compute_extrapolation_factor
from spectre.solver.certificate import (
    MAX_REFINED_VIOLATION,
    TOL_MARGIN,
    Certificate,
    compute_certificate,
)
from spectre.solver.quadratic.gram_set import WorkingSet
from spectre.solver.screening import ADD_THRESHOLD, compute_screening_scores
from spectre.solver.solution import PathProblem, SolutionBlock, WarmStart
from spectre.subproblem.base import QuadraticModel

# The alphas between two certificates. More share a pass, but a missed feature then wastes more.
_BLOCK_LENGTH = 8
# The length while the Gram block costs less than a round.
_LONG_BLOCK_LENGTH = 16
# The length with all features in the working set, which only bounds a certificate's memory.
_COMPLETE_BLOCK_LENGTH = 128
# The gradient elements of a block whose alphas share no pass, where more would only use memory.
_MAX_UNSHARED_SIZE = 2**18
# Features below this score are pruned, if they are this fraction of the set and this many.
_PRUNE_THRESHOLD, _MIN_PRUNED_FRACTION, _MIN_PRUNED_COUNT = 0.85, 0.15, 32
# The tolerance of a solve on a working set that is known to be too small.
_COARSE_TOL = 1e-3
# A fit that fails its certificate is solved to this fraction of `tol`, and only then to round-off.
_RETRY_TOL_FRACTION = 0.5
# After a coarse solve, a feature that only ties with selected ones can have this score.
_COARSE_TIE_SCORE = 1 + 10 * _COARSE_TOL
# On a stream, one certificate covers this many gradient elements, and scores are inflated by this
# factor, so that fewer passes are needed.
_STREAM_GRADIENT_SIZE, _STREAM_SCORE_FACTOR = 2**25, 1.1


class WorkingSetSolver:
    """Solves one output, or coupled outputs, along decreasing alphas.

    Certificates use `gram_model`, if there is one, for as long as it is accurate enough.
    """

    def __init__(
        self,
        problem: PathProblem,
        gram_model: QuadraticModel | None,
        outputs: slice,
        working_set: WorkingSet,
    ) -> None:
        self._problem, self._outputs, self._working_set = problem, outputs, working_set
        self._certificate_model = gram_model or problem.model
        self._was_pruned = np.zeros(problem.model.feature_count, bool)
        self._last_error = np.inf
        """Finite while a fit that failed its certificate is being refined."""
        self._retried_alpha = np.nan
        """The last alpha whose gap narrowly exceeded `tol`, as round-off in a solver can cause."""
        self._stream_scores: FloatArray | None = None
        """On a stream: each feature's largest score at the alphas that last failed."""
        self.current_fit = self._previous_fit = problem.warm_start.select_outputs(outputs)

    def solve_path(self, alpha_index: int, max_support: float = np.inf) -> Iterator[SolutionBlock]:
        """Yield the fits from `alpha_index` on, while the support is at most `max_support`."""
        problem, working_set, is_coarse = self._problem, self._working_set, False
        while alpha_index < len(problem.alphas):
            start = self.current_fit
            if np.count_nonzero(start.coef) > max_support:
                return
            progress.advance_progress(0)
            if not len(working_set.feature_indices) and start.coef.any():
                working_set.add_features(start.feature_indices[start.coef.any(axis=0)])
            alphas = problem.alphas[alpha_index : alpha_index + self._get_block_length()]
            threshold = _COARSE_TIE_SCORE if is_coarse else 1.0
            is_coarse = not self._is_complete and self._update_working_set(alphas, threshold)
            is_retry = self._retried_alpha == alphas[0]
            tol = TOL_MARGIN * problem.tol * (_RETRY_TOL_FRACTION if is_retry else 1.0)
            if is_coarse:
                tol = _COARSE_TOL
            elif problem.refine_to_roundoff or self._last_error < np.inf:
                tol = 0.0
            coef = working_set.solve_alphas(alphas, tol, start, self._previous_fit)
            position = alpha_index, self._outputs.start, working_set.feature_indices
            certificate = compute_certificate(problem, self._certificate_model, *position, coef)
            if solved_count := self._accept_fits(certificate, alphas, is_coarse):
                alpha_index += solved_count
                yield certificate.block.slice_alphas(0, solved_count)

    @property
    def _is_complete(self) -> bool:
        return len(self._working_set.feature_indices) == len(self._was_pruned)

    def _get_block_length(self) -> int:
        if self._certificate_model.is_out_of_core:
            gradient_size = self.current_fit.negative_gradient.size
            return max(_BLOCK_LENGTH, _STREAM_GRADIENT_SIZE // gradient_size)
        matrix, length = self._certificate_model.matrix, _MAX_UNSHARED_SIZE // len(self._was_pruned)
        if matrix and not matrix.shares_passes and length < _BLOCK_LENGTH:
            return max(length, 2)
        if self._is_complete:
            return _COMPLETE_BLOCK_LENGTH if self._problem.max_features == np.inf else _BLOCK_LENGTH
        return _LONG_BLOCK_LENGTH if self._working_set.has_cheap_gram else _BLOCK_LENGTH

    def _accept_fits(self, certificate: Certificate, alphas: FloatArray, is_coarse: bool) -> int:
        """Continue from the first unsolved fit, and return how many fits are final."""
        block, gradients, rss, _ = certificate
        count = 0
        if not self._problem.refine_to_roundoff:
            count = [*block.certified[:, 0].tolist(), False].index(False)
        for i in range(max(0, count - 2), min(count + 1, len(alphas))):
            if self.current_fit.alpha > alphas[i]:
                self._previous_fit = self.current_fit
            fit = block.feature_indices, block.coef[i], gradients[i], rss[i]
            self.current_fit = WarmStart(alphas.item(i), *fit)
        if self._certificate_model.is_out_of_core:
            self._record_stream_scores(gradients[count:], alphas[count:])
        if count:
            self._last_error = np.inf
        if count < len(alphas) and not is_coarse and self._is_final(certificate, count):
            count, self._last_error = count + 1, np.inf
        return count

    def _record_stream_scores(self, gradients: FloatArray, alphas: FloatArray) -> None:
        self._stream_scores = None
        for gradient, alpha in zip(gradients, alphas.tolist(), strict=True):
            norms, arrays = (
                self._problem.penalty.compute_dual_norms(gradient)[0],
                self._working_set.arrays,
            )
            scores = compute_screening_scores(
                norms, norms, 0.0, _STREAM_SCORE_FACTOR, alpha, arrays
            )
            if self._stream_scores is not None:
                scores = np.maximum(scores, self._stream_scores)
            self._stream_scores = scores

    def _is_final(self, certificate: Certificate, index: int) -> bool:
        """Return whether the current fit, at `index`, cannot be improved. If it can, prepare to."""
        working_set, block = self._working_set, certificate.block
        if not self._is_complete:
            scores = self._compute_screening_scores(self.current_fit.alpha)
            scores[working_set.feature_indices] = 0.0
            if scores.max() > 1.0:
                return False
        is_float64, violation = working_set.is_float64, certificate.max_violation[index, 0]
        if block.certified[index, 0] and (is_float64 or violation <= MAX_REFINED_VIOLATION):
            return True
        if not self._problem.refine_to_roundoff and self._retried_alpha != self.current_fit.alpha:
            self._retried_alpha = self.current_fit.alpha
            return False
        # Solving again is a step of iterative refinement, which continues while it converges.
        if self._certificate_model is not self._problem.model:
            self._certificate_model = self._problem.model
            return False
        error = block.gap[index, 0] if is_float64 else violation
        has_improved = error < (0.5 if is_float64 else 0.01) * self._last_error
        self._last_error = error
        if not has_improved and not is_float64:
            working_set.promote_to_float64()
            self._last_error = np.inf
            return False
        return not has_improved

    def _compute_screening_scores(self, alpha: float) -> FloatArray:
        """Return each feature's predicted gradient magnitude at `alpha`, over its L1 threshold."""
        current, previous = self.current_fit, self._previous_fit
        factor = compute_extrapolation_factor(previous.alpha, current.alpha, alpha, np.inf)
        scale = alpha / current.alpha if factor else 1.0
        compute_norms = self._problem.penalty.compute_dual_norms
        norms = (
            compute_norms(previous.negative_gradient)[0],
            compute_norms(current.negative_gradient)[0],
        )
        factor = float(min(factor, _LONG_BLOCK_LENGTH))
        return compute_screening_scores(*norms, factor, scale, alpha, self._working_set.arrays)

    def _update_working_set(self, alphas: FloatArray, threshold: float) -> bool:
        """Add the features that `alphas` are likely to need, and prune those far from entering.

        A feature is needed if its score exceeds `threshold`. Returns whether so many were left out
        that an accurate solve would be wasted.
        """
        working_set, scores = self._working_set, self._stream_scores
        if scores is None:
            scores = self._compute_screening_scores(alphas.item(-1))
        margin = working_set.screening_margin
        is_prunable = scores[working_set.feature_indices] < 1 - margin * (1 - _PRUNE_THRESHOLD)
        scores[working_set.feature_indices] = 0.0
        candidates = (scores > 1 - margin * (1 - ADD_THRESHOLD)).nonzero()[0]
        scores = scores[candidates]
        if self.current_fit.alpha == alphas[0] and len(alphas) > 1:
            # Violators at the current alpha have priority, so that every round makes progress.
            current = self._compute_screening_scores(self.current_fit.alpha)[candidates]
            scores = np.where(current > 1.0, current * scores.max(initial=1.0), scores)
        needed_count = int(np.count_nonzero(scores > threshold))
        if not needed_count and len(alphas) == 1:
            return False
        self._prune_working_set(is_prunable)
        if len(candidates) > (limit := working_set.get_growth_limit()):
            candidates = np.sort(candidates[np.argpartition(scores, -limit)[-limit:]])
        if len(candidates):
            working_set.add_features(candidates)
        return len(alphas) == 1 and needed_count > limit

    def _prune_working_set(self, is_prunable: BoolArray) -> None:
        """Remove prunable features that are zero, each at most once, so that nothing cycles."""
        indices = self._working_set.feature_indices
        is_prunable &= ~self._was_pruned[indices]
        min_count = max(_MIN_PRUNED_FRACTION * len(indices), _MIN_PRUNED_COUNT)
        if np.count_nonzero(is_prunable) > min_count:
            for fit in (self.current_fit, self._previous_fit):
                is_prunable &= ~fit.select_coef(indices).any(axis=0)
            self._was_pruned[indices[is_prunable]] = True
            self._working_set.retain_features(~is_prunable)
