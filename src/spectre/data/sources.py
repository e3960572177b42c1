"""Data sources: rows in memory, per-fold moments, or a stream that is read repeatedly.

A source builds the quadratic model of all rows, and of each fold's training and test rows.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spectre.data.batches import BatchStream
from spectre.data.folds import Folds
from spectre.inputs.placement import reassign_small_rows
from spectre.inputs.quadratic_models import build_row_model, build_validated_model
from spectre.inputs.rows import InputMetadata, ValidatedRows
from spectre.runtime.devices import DeviceMemoryGuard
from spectre.runtime.types import FloatArray
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.gram_model import GramModel, GramTree
from spectre.subproblem.sharded_model import ReductionRequest, ShardedModel
from spectre.subproblem.statistics import SummaryStatistics, merge_statistics

# Elements in a chunk of an out-of-core stream: 128 MB of float32.
OUT_OF_CORE_CHUNK_SIZE = 2**25


class FoldSplit(NamedTuple):
    """The training or test rows of `fold`, or all rows if `fold` is None."""

    fold: int | None = None
    is_test: bool = False
    min_factor: float = 0.0
    """The fraction of their weights that the other rows keep."""
    adds_test: bool = False
    """Whether the training rows are joined by the test rows. Only an `ArraySource` supports it."""

    def get_weight_factors(self, fold_ids: Any) -> Any:
        """Return the factor by which this split multiplies the weights of `fold_ids`."""
        if self.fold is None:
            return np.ones(len(fold_ids))
        return np.where((fold_ids == self.fold) == self.is_test, 1.0, self.min_factor)


class DataSource(ABC):
    metadata: InputMetadata
    feature_count: int
    fold_weights: FloatArray
    """The total weight of each fold's test rows."""
    is_partition = True
    """Whether each fold trains on exactly the other folds' test rows."""
    repeat_count = 1.0
    """The weighted mean number of folds that test a row, over the rows that are tested."""
    stores_moments = False
    """Whether the source already stores the Gram matrix of each fold."""
    device: str | None = None
    """The accelerator that is to solve its models."""

    @abstractmethod
    def build_model(self, split: FoldSplit, intercept: bool) -> QuadraticModel:
        """Build the model of the rows in `split`, whose total weight must be positive."""

    def has_positive_weight(self, split: FoldSplit) -> bool:
        return bool(self.fold_weights @ split.get_weight_factors(np.arange(len(self.fold_weights))))

    def run_task[Result](self, task: Callable[[], Result]) -> Result:
        """Return `task()`. A distributed source can build and use models only inside `task`."""
        with DeviceMemoryGuard():
            return task()


class ArraySource(DataSource):
    """Rows in memory. A split gives zero weight to the other rows, so `X` is never copied."""

    def __init__(self, rows: ValidatedRows, intercept: bool, folds: Folds | None = None) -> None:
        self.rows = rows = reassign_small_rows(rows)
        self.metadata, self.feature_count, self.device = rows.metadata, rows.X.shape[1], rows.device
        self._full_model, self._intercept = build_validated_model(rows, intercept), intercept
        self.fold_weights = np.array([self._full_model.statistics.total_weight])
        if folds is not None:
            self.set_folds(folds)

    def set_folds(self, folds: Folds) -> None:
        self.folds, self.is_partition = folds, folds.train_indices is None
        self.fold_weights = np.array(
            [folds.row_weights[indices].sum() for indices in folds.test_indices]
        )
        if not self.is_partition:
            tested_weight = folds.row_weights[np.unique(np.concatenate(folds.test_indices))].sum()
            self.repeat_count = float(self.fold_weights.sum() / tested_weight)

    def build_model(self, split: FoldSplit, intercept: bool) -> QuadraticModel:
        if split.fold is None:
            if intercept == self._intercept:
                return self._full_model
            weights = self.rows.weights
        elif split.is_test:
            weights = self.folds.compute_test_weights(split.fold)
        else:
            weights = self.folds.compute_train_weights(split.fold)
            if split.adds_test:
                weights += self.folds.compute_test_weights(split.fold)
            if split.min_factor:
                weights = np.maximum(weights, split.min_factor * self.folds.row_weights)
        return build_row_model(self.rows, weights, intercept)


class MomentsSource(DataSource):
    """The Gram model of each fold's test rows. A split merges those of its folds."""

    stores_moments = True

    def __init__(
        self,
        model_by_fold: dict[int, GramModel],
        fold_count: int,
        metadata: InputMetadata,
        device: str | None = None,
    ) -> None:
        self.device = device
        self._fold_ids, models = np.array(list(model_by_fold)), list(model_by_fold.values())
        self.metadata, self.feature_count = metadata, models[0].feature_count
        self.fold_weights = np.zeros(fold_count)
        self.fold_weights[self._fold_ids] = [model.statistics.total_weight for model in models]
        self._merge_selected: Callable[[Any], GramModel] = (
            GramTree(models).merge_selected if len(models) > 1 else lambda _: models[0]
        )

    def build_model(self, split: FoldSplit, intercept: bool) -> QuadraticModel:
        merged = self._merge_selected(split.get_weight_factors(self._fold_ids) > 0)
        model = copy(merged.select_centering(intercept))
        model.device = self.device
        return model


class StreamSource(DataSource):
    """A stream whose Gram matrix, or rows, do not fit in memory. A reduction is one pass."""

    def __init__(
        self,
        stream: BatchStream,
        statistics_by_fold: dict[int, SummaryStatistics],
        metadata: InputMetadata,
    ) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._fold_ids = np.array(list(statistics_by_fold))
        self._statistics = list(statistics_by_fold.values())
        self.metadata, self.feature_count = metadata, len(self._statistics[0].x_mean)
        self.fold_weights = np.zeros(stream.fold_count)
        self.fold_weights[self._fold_ids] = [item.total_weight for item in self._statistics]

    def build_model(self, split: FoldSplit, intercept: bool) -> QuadraticModel:
        statistics, _, _ = merge_statistics(
            self._statistics, split.get_weight_factors(self._fold_ids)
        )
        reduce_shards = partial(self._reduce_shards, split)
        return ShardedModel(statistics, intercept, reduce_shards, is_out_of_core=True)

    def _reduce_shards(self, split: FoldSplit, request: ReductionRequest) -> FloatArray:
        if request.needs_all_features:
            loaded_indices, shard_indices = None, request.feature_indices
        else:
            loaded_indices = request.feature_indices
            shard_indices = np.arange(len(loaded_indices))
        total = request.allocate_result()
        with self._lock:  # A loader is not thread-safe.
            for rows, fold_ids, *_ in self._stream.iterate_chunks(
                lambda _: OUT_OF_CORE_CHUNK_SIZE, lambda _: True, loaded_indices
            ):
                if (weights := rows.row_weights * split.get_weight_factors(fold_ids)).any():
                    rows = rows.encode_classes(self.metadata.target_spec.classes)
                    request.add_shard(total, build_row_model(rows, weights, True), shard_indices)
        return total
