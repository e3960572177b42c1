"""The weighted means and second moments that one pass over the data gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spectre.runtime.types import EPS, BoolArray, FloatArray, IndexArray


@dataclass(frozen=True)
class SummaryStatistics:
    """Statistics of n rows, p features and k outputs. `Z` and `u` are as in `QuadraticModel`."""

    row_count: int
    sample_count: float
    """The number of rows, where a weight of 3 counts as three rows, and a weight of 0 as none."""
    total_weight: float
    x_mean: FloatArray
    """(p,)"""
    y_mean: FloatArray
    """(k,)"""
    x_squared_norms: FloatArray
    """(p,): the diagonal of `ZᵀZ`, which with an intercept is each feature's variance."""
    y_squared_norms: FloatArray
    """(k,): the diagonal of `uᵀu`."""
    xy_products: FloatArray
    """(k, p): `uᵀZ`, the negative gradient at zero coefficients."""

    def select_features(self, feature_indices: IndexArray) -> SummaryStatistics:
        return replace(
            self,
            x_mean=self.x_mean[feature_indices],
            x_squared_norms=self.x_squared_norms[feature_indices],
            xy_products=self.xy_products.take(feature_indices, axis=1),
        )

    def select_outputs(self, output_indices: IndexArray) -> SummaryStatistics:
        return replace(
            self,
            y_mean=self.y_mean[output_indices],
            y_squared_norms=self.y_squared_norms[output_indices],
            xy_products=self.xy_products[output_indices],
        )

    def __add__(self, other: SummaryStatistics) -> SummaryStatistics:
        return merge_statistics([self, other], np.ones(2, bool))[0]

    def remove_centering(self) -> SummaryStatistics:
        """Convert centered statistics to those of a model without an intercept."""
        return replace(
            self,
            x_mean=np.zeros(len(self.x_mean)),
            y_mean=np.zeros(len(self.y_mean)),
            x_squared_norms=self.x_squared_norms + self.x_mean**2,
            y_squared_norms=self.y_squared_norms + self.y_mean**2,
            xy_products=self.xy_products + np.outer(self.y_mean, self.x_mean),
        )

    def compute_intercept(
        self, feature_indices: IndexArray, coef: FloatArray, outputs: IndexArray | slice
    ) -> FloatArray:
        """Return the optimal intercepts (..., k) for `coef` (..., k, s)."""
        intercept: FloatArray = self.y_mean[outputs] - coef @ self.x_mean[feature_indices]
        return intercept

    def bound_prediction_roundoff(
        self, feature_indices: IndexArray, coef: FloatArray, outputs: IndexArray | slice
    ) -> FloatArray:
        """Bound the round-off (..., k) in `intercept + X @ coef.T`, as a root mean square.

        It matters only if a feature's mean is far above its standard deviation, or if large terms
        cancel.
        """
        x_magnitudes = np.abs(self.x_mean[feature_indices])
        x_magnitudes += np.sqrt(self.x_squared_norms[feature_indices])
        y_magnitudes = np.abs(self.y_mean[outputs]) * (self.y_squared_norms[outputs] > 0)
        roundoff: FloatArray = EPS * (np.abs(coef) @ x_magnitudes + y_magnitudes)
        return roundoff


def merge_statistics(
    shards: Sequence[SummaryStatistics], is_selected: BoolArray | FloatArray
) -> tuple[SummaryStatistics, FloatArray, FloatArray]:
    """Merge the selected ones of K centered statistics (Chan, Golub and LeVeque).

    `is_selected` may also hold a factor for the weights of each.

    Returns the result, each shard's fraction of the weight (K,), and `√fraction` times the
    difference of each shard's `x_mean` from the merged one (K, p). The variance between shards is
    added to that within them. Nothing is subtracted, so a large shard causes no cancellation.
    """
    fields = map(np.array, zip(*(vars(shard).values() for shard in shards), strict=True))
    row_counts, sample_counts, weights, x_means, y_means, x_squares, y_squares, products = fields
    total_weight = weights @ is_selected
    fractions = weights * is_selected / total_weight

    def merge_means(means: FloatArray) -> tuple[FloatArray, FloatArray]:
        shift = means[fractions.argmax()]  # A constant feature then stays exactly constant.
        offset = fractions @ (means - shift)
        return shift + offset, (means - shift - offset) * np.sqrt(fractions)[:, None]

    (x_mean, x_differences), (y_mean, y_differences) = merge_means(x_means), merge_means(y_means)
    within_products = (fractions @ products.reshape(len(shards), -1)).reshape(len(y_mean), -1)
    merged = SummaryStatistics(
        int(row_counts @ is_selected),
        float(sample_counts @ is_selected),
        float(total_weight),
        x_mean,
        y_mean,
        fractions @ x_squares + (x_differences**2).sum(axis=0),
        fractions @ y_squares + (y_differences**2).sum(axis=0),
        within_products + y_differences.T @ x_differences,
    )
    return merged, fractions, x_differences
