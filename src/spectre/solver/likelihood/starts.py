"""The points from which the fits of a window start."""

from typing import NamedTuple

import numpy as np

from spectre.runtime.types import FloatArray
from spectre.solver.likelihood.objective import Evaluation, Fits, WorkingSet

# Fits are extrapolated along the secant over about this many of them.
_SECANT_LENGTH = 4
# The extrapolation reaches at most this many times the secant's length.
_MAX_EXTRAPOLATION = 4.0


class KnownFits(NamedTuple):
    """The latest fits of a path, of which the last `open_count` are not final."""

    alphas: FloatArray
    fits: Fits
    open_count: int = 0
    last_objective: float = np.inf

    def evaluate_starts(self, working_set: WorkingSet, window: FloatArray) -> Evaluation:
        """Evaluate the open fits, followed by extrapolations of the last fits in log alpha."""
        known, alphas = self.fits.select_features(working_set.feature_indices), self.alphas
        open_coef = known[len(known) - self.open_count :][: len(window)]
        new_alphas, last = window[len(open_coef) :], known[-1]
        new_coef = last[None].repeat(len(new_alphas), axis=0)
        if not (len(new_alphas) and alphas[0] > alphas[-1]):
            return working_set.evaluate_fits(np.concatenate([open_coef, new_coef]), window)
        factors = np.log(new_alphas / alphas[-1]) / np.log(alphas[-1] / alphas[0])
        new_coef += np.minimum(factors, _MAX_EXTRAPOLATION)[:, None, None] * (last - known[0])
        is_aligned = working_set.penalty.find_aligned_coef(new_coef[..., :-1], last[:, :-1])
        new_coef[..., :-1] *= is_aligned | working_set.is_unpenalized[:, :-1]
        working_set.clip_coef(new_coef)
        fits = working_set.evaluate_fits(np.concatenate([open_coef, new_coef]), window)
        # The objective of a fixed fit decreases with alpha, so the last fit is a better start.
        worse = np.flatnonzero(~(fits.objective <= self.last_objective))
        if len(worse := worse[worse >= len(open_coef)]):
            coef = last[None].repeat(len(worse), axis=0)
            fits.assign_fits(worse, working_set.evaluate_fits(coef, window[worse]))
        return fits

    def advance_window(
        self, window: FloatArray, fits: Fits, final_count: int, last_objective: float
    ) -> KnownFits:
        """Return the state after a round that found `fits`, of which `final_count` are final."""
        first = max(min(final_count - 1, len(window) - _SECANT_LENGTH), 0)
        alphas, (indices, coef) = window[first:], fits
        coef = coef[first:]
        if len(window) == 1 and len(earlier := np.flatnonzero(self.alphas > window[0])):
            alphas = np.append(self.alphas[earlier[-1]], alphas)
            coef = np.concatenate([self.fits.select_features(indices)[earlier[-1:]], coef])
        return KnownFits(alphas, Fits(indices, coef), len(window) - final_count, last_objective)
