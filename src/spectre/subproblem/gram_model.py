"""The quadratic model that stores only second moments: O(p²) memory for any number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from spectre.linalg.gram import append_gram_rows
from spectre.runtime.memory import check_memory
from spectre.runtime.types import EPS, BoolArray, FloatArray, IndexArray
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.statistics import SummaryStatistics, merge_statistics

# The sets of rows that one node of a `GramTree` merges.
_FANOUT = 32


@dataclass
class GramModel(QuadraticModel):
    statistics: SummaryStatistics
    gram_matrix: FloatArray
    """(p, p): `ZᵀZ`."""
    build_centered: Callable[[], QuadraticModel] | None = None

    @classmethod
    def from_model(
        cls, model: QuadraticModel, feature_indices: IndexArray | None = None
    ) -> GramModel:
        """Compute the moments of `model` on `feature_indices`, or on all features."""
        statistics = model.statistics
        if feature_indices is not None:
            statistics = statistics.select_features(feature_indices)
        return cls(statistics, model.compute_gram(feature_indices))

    def select_centering(self, intercept: bool) -> GramModel:
        """Return this centered model if `intercept` is true, and otherwise the uncentered one."""
        if intercept:
            return self
        gram = self.gram_matrix + np.outer(self.statistics.x_mean, self.statistics.x_mean)
        return GramModel(self.statistics.remove_centering(), gram, lambda: self)

    def __add__(self, other: GramModel) -> GramModel:
        return GramStack([self, other]).merge_selected(np.ones(2, bool))

    @property
    def matvec_cost(self) -> float:
        return self.gram_matrix.size

    def estimate_gram_cost(self, size: int) -> float:
        return 0.0

    def compute_gram(self, feature_indices: IndexArray | None = None) -> FloatArray:
        if feature_indices is None:
            return self.gram_matrix
        return self.gram_matrix.take(feature_indices, 0).take(feature_indices, 1)

    def extend_gram(
        self, gram: FloatArray, feature_indices: IndexArray, filled_count: int, dtype: type
    ) -> None:
        new_indices = feature_indices[filled_count:]
        append_gram_rows(gram, self.gram_matrix[np.ix_(new_indices, feature_indices)])

    def compute_negative_gradient(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> tuple[FloatArray, FloatArray]:
        dense_coef = np.zeros((len(coef), self.feature_count))
        dense_coef[:, feature_indices] = coef
        xy_products = self.statistics.xy_products[output_indices]
        negative_gradient = xy_products - dense_coef @ self.gram_matrix
        explained = np.vecdot(dense_coef, xy_products + negative_gradient)
        rss = np.maximum(self.statistics.y_squared_norms[output_indices] - explained, 0.0)
        return negative_gradient, rss

    def bound_loss_roundoff(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> FloatArray:
        # Each moment has an error of a few eps of its own scale, and these errors are independent.
        x_terms = (coef * coef) @ self.statistics.x_squared_norms[feature_indices]
        return 4.0 * EPS * (self.statistics.y_squared_norms[output_indices] + x_terms)


class GramStack:
    """The centered moments of K disjoint sets of rows, any selection of which can be merged."""

    def __init__(self, shards: Sequence[GramModel]) -> None:
        feature_count = shards[0].feature_count
        check_memory(
            8.0 * (len(shards) + 3) * feature_count**2,
            f"Merging moments of {feature_count:,} features",
            "Pass X as an array, which may be memory-mapped.",
        )
        self._statistics = [shard.statistics for shard in shards]
        self._grams = np.array([shard.gram_matrix for shard in shards])

    def merge_selected(self, is_selected: BoolArray) -> GramModel:
        if np.count_nonzero(is_selected) == 1:
            index = is_selected.argmax()
            return GramModel(self._statistics[index], self._grams[index])
        statistics, fractions, mean_differences = merge_statistics(self._statistics, is_selected)
        gram = mean_differences.T @ mean_differences.copy()
        gram += (fractions @ self._grams.reshape(len(fractions), -1)).reshape(gram.shape)
        return GramModel(statistics, gram)


class GramTree:
    """A `GramStack` that merges all but a few of K sets in a time that is logarithmic in K."""

    def __init__(self, shards: Sequence[GramModel]) -> None:
        self._stacks = [
            GramStack(shards[start : start + _FANOUT]) for start in range(0, len(shards), _FANOUT)
        ]
        self._starts, self._totals = np.arange(0, len(shards), _FANOUT), None
        if len(self._stacks) > 1:
            masks = np.split(np.ones(len(shards), bool), self._starts[1:])
            self._totals = GramTree(
                list(map(GramStack.merge_selected, self._stacks, masks, strict=True))
            )

    def merge_selected(self, is_selected: BoolArray) -> GramModel:
        if self._totals is None:
            return self._stacks[0].merge_selected(is_selected)
        is_complete = np.logical_and.reduceat(is_selected, self._starts)
        is_partial = np.logical_or.reduceat(is_selected, self._starts) & ~is_complete
        models = [
            self._stacks[index].merge_selected(is_selected[_FANOUT * index :][:_FANOUT])
            for index in np.flatnonzero(is_partial)
        ]
        if is_complete.any():
            models.append(self._totals.merge_selected(is_complete))
        return reduce(add, models)
