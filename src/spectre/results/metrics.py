"""The fraction of deviance explained, for NumPy arrays and tensors. It is R² for the Gaussian."""

from dataclasses import dataclass
from typing import Any

from array_api_compat import array_namespace

from spectre.families.base import Family
from spectre.families.gaussian import GAUSSIAN


@dataclass(frozen=True)
class ErrorSums:
    """Weighted sums over rows for k outputs, which can be merged across batches.

    They are centered to avoid cancellation.
    """

    total_weight: Any
    """The sum of the row weights."""
    target_mean: Any
    """The mean of the target, (k,)."""
    null_deviance: Any
    """The deviance of predicting that mean, (k,)."""
    deviance: Any
    """The deviance of the predictions, (k,)."""
    family: Family = GAUSSIAN

    @classmethod
    def from_predictions(
        cls, target: Any, linear_predictor: Any, weights: Any, family: Family = GAUSSIAN
    ) -> ErrorSums:
        """Sum over float64 arrays (n, k), with `weights` (n,) that are not all zero."""
        weight = weights.sum()
        # Shifting by one of its values gives a constant target a null deviance of exactly 0.
        shift = target[weights.argmax()]
        shifted = target - shift
        mean = shift + weights @ shifted / weight
        null_deviance = weights @ family.compute_deviance(target, family.apply_link(mean))
        deviance = weights @ family.compute_deviance(target, linear_predictor)
        return cls(weight, mean, null_deviance * (weights @ abs(shifted) > 0), deviance, family)

    def __add__(self, other: ErrorSums) -> ErrorSums:
        family, weight = self.family, self.total_weight + other.total_weight
        mean_difference = other.target_mean - self.target_mean
        mean = self.target_mean + mean_difference * (other.total_weight / weight)
        null_deviance = self.null_deviance + other.null_deviance
        for sums in self, other:
            # A deviance is linear in the target, up to a term without the prediction.
            at_merged, at_own = (
                family.compute_deviance(sums.target_mean, family.apply_link(value))
                for value in (mean, sums.target_mean)
            )
            increase = sums.total_weight * (at_merged - at_own)
            null_deviance = null_deviance + increase * (mean_difference != 0)
        return ErrorSums(weight, mean, null_deviance, self.deviance + other.deviance, family)

    def compute_scores(self) -> Any:
        """Return the scores (k,), or one for all classes of a multinomial model."""
        if self.family.couples_outputs:
            return compute_explained_fraction(
                self.deviance.sum()[None], self.null_deviance.sum()[None]
            )
        return compute_explained_fraction(self.deviance, self.null_deviance)


def compute_explained_fraction(deviance: Any, null_deviance: Any) -> Any:
    """Return `1 − deviance / null_deviance`. A constant target scores 1 if exact, else 0."""
    xp, is_constant = array_namespace(deviance), null_deviance == 0
    scores = 1 - deviance / (null_deviance + is_constant)
    return xp.where(is_constant & (deviance > 0), xp.zeros_like(scores), scores)
