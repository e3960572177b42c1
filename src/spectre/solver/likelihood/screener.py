"""The choice of the coefficients that each round's working set includes."""

import numpy as np

from spectre.runtime.types import FloatArray
from spectre.solver.acceleration import compute_extrapolation_factor
from spectre.solver.likelihood.objective import Fits, Objective
from spectre.solver.screening import (
    ADD_THRESHOLD,
    GROUP_GROWTH_FACTOR,
    compute_screening_margin,
    compute_screening_scores,
)

# A working set may always grow by this many coefficients, times the root of the output count.
_MIN_GROWTH = 64
# Up to this many coefficients are all included once half of those beyond the margin are. That costs
# less than the rounds that a missed one would add.
_MAX_COMPLETE_SIZE, _COMPLETE_MARGIN = 128, 24
# The threshold falls by this fraction as the working set fills, since few features are left to add.
_DENSITY_MARGIN = 0.4
# Gradients are extrapolated by at most this many times the interval between them.
_MAX_EXTRAPOLATION = 12.0


class FeatureScreener:
    """Predicts the support at an alpha from the negative gradients (k, p) at two earlier ones."""

    def __init__(self, objective: Objective, alpha: float, negative_gradient: FloatArray) -> None:
        self._objective = objective
        self._gradients = [(alpha, negative_gradient)] * 2
        margin = compute_screening_margin(objective.penalty, len(negative_gradient))
        self._threshold = 1 - margin * (1 - ADD_THRESHOLD)
        self._growth_factor = 1 if objective.penalty.is_separable else GROUP_GROWTH_FACTOR
        self._violations: FloatArray | None = None
        self.is_included = objective.is_smooth.copy()
        """(k, p)"""

    def include_support(self, fits: Fits, should_prune: bool) -> int:
        """Include the nonzero coefficients of `fits`, and return how many are included.

        A feature of coupled outputs counts once.
        """
        if should_prune:
            self.is_included = self._objective.is_smooth.copy()
        self.is_included[:, fits.feature_indices] |= fits.coef[..., :-1].any(axis=0)
        self._complete_groups()
        is_coupled = self._objective.penalty.couples_outputs
        return int(np.count_nonzero(self.is_included[0] if is_coupled else self.is_included))

    def _complete_groups(self) -> None:
        if not (penalty := self._objective.penalty).is_separable:
            self.is_included = (
                penalty.expand_to_groups(self.is_included) & self._objective.is_allowed
            )

    def include_candidates(self, alpha: float, limit: int) -> bool:
        """Include about `limit` likely coefficients. Return whether no violator was left out."""
        (previous_alpha, previous), (current_alpha, current) = self._gradients
        factor = compute_extrapolation_factor(previous_alpha, current_alpha, alpha, np.inf)
        scale = alpha / current_alpha if factor else 1.0
        factor = min(factor, _MAX_EXTRAPOLATION)
        scores = self._compute_scores(previous, current, factor, scale, alpha)
        if self._violations is not None:
            # Violators at the first alpha have priority, so that every round makes progress.
            scores = np.where(self._violations > 1.0, 1e6 * self._violations, scores)
            self._violations = None
        density = np.count_nonzero(self.is_included) / self.is_included.size
        candidates = np.flatnonzero(scores > self._threshold * (1 - _DENSITY_MARGIN * density))
        candidate_scores, limit = (
            scores.take(candidates),
            self._growth_factor * max(limit, int(_MIN_GROWTH * len(scores) ** 0.5)),
        )
        size = self.is_included.size
        if size <= _MAX_COMPLETE_SIZE and size <= _COMPLETE_MARGIN + 2 * (
            len(candidates) + np.count_nonzero(self.is_included)
        ):
            self.is_included = self._objective.is_allowed.copy()
            return True
        if len(candidates) > limit:
            candidates = candidates[np.argpartition(candidate_scores, -limit)[-limit:]]
        self.is_included.put(candidates, True)
        self._complete_groups()
        return bool(np.count_nonzero(candidate_scores > 1.0) <= limit)

    def record_violations(self, alpha: float, negative_gradient: FloatArray) -> bool:
        """Return whether an excluded coefficient violates its KKT condition at `alpha`."""
        self._violations = self._compute_scores(
            negative_gradient, negative_gradient, 0.0, 1.0, alpha
        )
        return bool((self._violations > 1.0).any())

    def record_gradients(self, alphas: FloatArray, negative_gradients: FloatArray) -> None:
        first, last = ((alphas.item(i), negative_gradients[i]) for i in (0, -1))
        if len(alphas) == 1:
            first = self._gradients[self._gradients[1][0] > last[0]]
        self._gradients = [first, last]

    def _compute_scores(
        self, previous: FloatArray, current: FloatArray, factor: float, scale: float, alpha: float
    ) -> FloatArray:
        """Return the scores of the excluded coefficients: one row if groups span the outputs."""
        objective = self._objective
        count = 1 if objective.penalty.couples_outputs else len(current)
        norms = (objective.penalty.compute_dual_norms(g)[:count] for g in (previous, current))
        scores = [
            compute_screening_scores(first, second, factor, scale, alpha, objective.arrays)
            for first, second in zip(*norms, strict=True)
        ]
        return np.where(objective.is_allowed[:count] > self.is_included[:count], scores, 0.0)
