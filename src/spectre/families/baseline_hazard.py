"""The baseline hazard of a Cox model."""

from dataclasses import dataclass, replace

import numpy as np

from spectre.runtime.types import FloatArray, IndexArray


@dataclass(frozen=True)
class BaselineHazard:
    """The jumps of the cumulative hazard at `η = 0`, sorted by stratum and time.

    Indexing selects fits.
    """

    times: FloatArray
    """(e,)"""
    strata: IndexArray
    """(e,)"""
    log_hazards: FloatArray
    """(m, e), or (e,) for one fit. As logarithms, they cannot overflow for uncentered features."""

    def __getitem__(self, index: int | slice) -> BaselineHazard:
        return replace(self, log_hazards=self.log_hazards[index])

    def compute_hazards(
        self, linear_predictor: FloatArray, strata: IndexArray, times: FloatArray
    ) -> FloatArray:
        """Return the cumulative hazards (n, len(times)) of one fit."""
        hazards = np.empty((len(strata), len(times)))
        for stratum in np.unique(strata):
            jumps, rows = (
                slice(*self.strata.searchsorted([stratum, stratum + 1])),
                strata == stratum,
            )
            log_sums = np.append(-np.inf, np.logaddexp.accumulate(self.log_hazards[jumps]))
            log_hazards = log_sums[self.times[jumps].searchsorted(times, "right")]
            with np.errstate(over="ignore"):
                hazards[rows] = np.exp(linear_predictor[rows, None] + log_hazards)
        return hazards
