"""The quadratic model of rows that are in the chunks of a stream or on other ranks.

Each shard is a model that is centered on its own means. A request is a sum over the shards, in
which each adds its own result and a term for the difference between its means and the global ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from spectre.linalg.gram import append_gram_rows, estimate_dense_gram_cost
from spectre.runtime.types import FloatArray, IndexArray
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.row_shard import RowRequest
from spectre.subproblem.statistics import SummaryStatistics

# The Gram rows that are updated at a time, which bounds the size of temporary arrays.
_PANEL_SIZE = 256


@dataclass(frozen=True)
class GramRequest:
    """A request for the rows from `filled_count` on of the Gram matrix of `feature_indices`."""

    feature_indices: IndexArray
    filled_count: int
    x_mean: FloatArray
    """The global mean of `feature_indices`."""
    total_weight: float
    needs_all_features = False

    def allocate_result(self) -> FloatArray:
        return np.zeros((len(self.feature_indices) - self.filled_count, len(self.feature_indices)))

    def add_shard(self, out: FloatArray, shard: QuadraticModel, local_indices: IndexArray) -> None:
        """Add the term of `shard`, in which `feature_indices` are at `local_indices`."""
        gram = np.empty((len(local_indices), len(local_indices)))
        shard.extend_gram(gram, local_indices, self.filled_count, np.float64)
        mean_difference = shard.statistics.x_mean[local_indices] - self.x_mean
        fraction = shard.statistics.total_weight / self.total_weight
        for start in range(0, len(out), _PANEL_SIZE):
            rows = slice(self.filled_count + start, self.filled_count + start + _PANEL_SIZE)
            between_shards = np.outer(mean_difference[rows], mean_difference)
            out[start : start + _PANEL_SIZE] += fraction * (gram[rows] + between_shards)


@dataclass(frozen=True)
class ResidualRequest:
    """A request for each fit's `|r|²`, followed by `Zᵀr` if it `needs_all_features`."""

    feature_indices: IndexArray
    coef: FloatArray
    output_indices: IndexArray
    x_mean: FloatArray
    """The global mean of all features if it `needs_all_features`, else of `feature_indices`."""
    y_mean: FloatArray
    """The global mean of each fit's output."""
    total_weight: float
    needs_all_features: bool

    def allocate_result(self) -> FloatArray:
        return np.zeros((len(self.coef), 1 + self.needs_all_features * len(self.x_mean)))

    def add_shard(self, out: FloatArray, shard: QuadraticModel, local_indices: IndexArray) -> None:
        """Add the term of `shard`, in which `feature_indices` are at `local_indices`."""
        statistics, fits = shard.statistics, (local_indices, self.coef, self.output_indices)
        fraction = statistics.total_weight / self.total_weight
        residual_means = statistics.y_mean[self.output_indices] - self.y_mean
        if self.needs_all_features:
            mean_difference = statistics.x_mean - self.x_mean
            residual_means -= self.coef @ mean_difference[local_indices]
            gradients, rss = shard.compute_negative_gradient(*fits)
            for row, gradient, residual_mean in zip(out, gradients, residual_means, strict=True):
                row[1:] += fraction * (gradient + residual_mean * mean_difference)
        else:
            residual_means -= self.coef @ (statistics.x_mean[local_indices] - self.x_mean)
            rss = shard.compute_rss(*fits)
        out[:, 0] += fraction * (rss + residual_means**2)


type ReductionRequest = GramRequest | ResidualRequest | RowRequest


class ShardedModel(QuadraticModel):
    """The model with the centered `statistics`, whose `reduce_shards` sums a request's terms."""

    def __init__(
        self,
        statistics: SummaryStatistics,
        intercept: bool,
        reduce_shards: Callable[[ReductionRequest], FloatArray],
        is_out_of_core: bool,
    ) -> None:
        self.statistics = statistics if intercept else statistics.remove_centering()
        if not intercept:
            arguments = statistics, True, reduce_shards, is_out_of_core
            self.build_centered = partial(ShardedModel, *arguments)
        self.is_out_of_core, self._reduce_shards = is_out_of_core, reduce_shards
        self._shard_output_indices = self.output_indices

    def select_outputs(self, output_indices: IndexArray) -> Self:
        model = super().select_outputs(output_indices)
        model._shard_output_indices = self._shard_output_indices[output_indices]
        return model

    @property
    def matvec_cost(self) -> float:
        return self.statistics.row_count * self.feature_count

    def estimate_gram_cost(self, size: int) -> float:
        return estimate_dense_gram_cost(self.statistics.row_count, size)

    def extend_gram(
        self, gram: FloatArray, feature_indices: IndexArray, filled_count: int, dtype: type
    ) -> None:
        mean, total_weight = self.statistics.x_mean[feature_indices], self.statistics.total_weight
        request = GramRequest(feature_indices, filled_count, mean, total_weight)
        append_gram_rows(gram, self._reduce_shards(request))

    def compute_negative_gradient(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> tuple[FloatArray, FloatArray]:
        sums = self._reduce_residuals(feature_indices, coef, output_indices, True)
        return np.ascontiguousarray(sums[:, 1:]), sums[:, 0].copy()

    def compute_rss(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> FloatArray:
        # A stream cannot be read on no features.
        sums = self._reduce_residuals(feature_indices, coef, output_indices, not coef.shape[1])
        return sums[:, 0].copy()

    def sum_request(self, request: RowRequest, local_indices: IndexArray) -> Any:
        return self._reduce_shards(request)

    def _reduce_residuals(
        self,
        feature_indices: IndexArray,
        coef: FloatArray,
        output_indices: IndexArray,
        needs_all_features: bool,
    ) -> FloatArray:
        statistics = self.statistics
        request = ResidualRequest(
            feature_indices,
            coef,
            self._shard_output_indices[output_indices],
            statistics.x_mean if needs_all_features else statistics.x_mean[feature_indices],
            statistics.y_mean[output_indices],
            statistics.total_weight,
            needs_all_features,
        )
        return self._reduce_shards(request)
