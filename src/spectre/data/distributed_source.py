"""The rows of all ranks as one data source. Ranks exchange sums, never rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np

from spectre.data.sources import DataSource, FoldSplit
from spectre.inputs.tensors import ArraySpec
from spectre.runtime.devices import DeviceMemoryGuard
from spectre.runtime.distributed import Communicator
from spectre.runtime.threads import limit_blas_threads
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.sharded_model import ReductionRequest, ShardedModel
from spectre.subproblem.statistics import merge_statistics

# Local models cached on each rank. The leader's threads use several fold splits at a time.
_SHARD_CACHE_SIZE = 8


class DistributedSource(DataSource):
    """The union of each rank's `local_source`, which is None on a rank without rows."""

    def __init__(
        self, communicator: Communicator, local_source: DataSource | None, array_spec: ArraySpec
    ) -> None:
        self.local_source, self._communicator = local_source, communicator
        local_description = None
        if local_source is not None:
            local_description = (
                local_source.metadata,
                local_source.feature_count,
                local_source.fold_weights,
            )
        gathered = communicator.gather_results(lambda: local_description)
        descriptions = {rank: item for rank, item in enumerate(gathered) if item is not None}
        if not descriptions:
            raise ValueError("No rank has any rows with positive weight.")
        first_rank = min(descriptions)
        metadata, self.feature_count, _ = descriptions[first_rank]
        for rank, (rank_metadata, feature_count, _) in descriptions.items():
            if feature_count != self.feature_count:
                raise ValueError(
                    f"X has {self.feature_count} columns on rank {first_rank}, "
                    f"but {feature_count} on rank {rank}."
                )
            if rank_metadata.feature_names != metadata.feature_names:
                raise ValueError(
                    f"The column names, or their order, differ on ranks {first_rank} and {rank}."
                )
            if rank_metadata.target_spec.has_offset != metadata.target_spec.has_offset:
                raise ValueError(f"Only one of the ranks {first_rank} and {rank} has an offset.")
        self.metadata = (
            local_source.metadata if local_source else replace(metadata, array_spec=array_spec)
        )
        self.fold_weights = np.sum([weights for _, _, weights in descriptions.values()], axis=0)

    def run_task[Result](self, task: Callable[[], Result]) -> Result:
        @lru_cache(_SHARD_CACHE_SIZE)
        def build_shard(split: FoldSplit) -> QuadraticModel | None:
            if self.local_source is None or not self.local_source.has_positive_weight(split):
                return None
            return self.local_source.build_model(split, True)

        def handle_request(payload: tuple[FoldSplit, ReductionRequest | None]) -> Any:
            """Return this rank's term of the sum, or its statistics if the request is None."""
            split, request = payload
            shard = build_shard(split)
            if request is None:
                return shard and (shard.statistics, shard.is_out_of_core)
            total = request.allocate_result()
            if shard:
                request.add_shard(total, shard, request.feature_indices)
            return total

        with DeviceMemoryGuard(), limit_blas_threads():
            return self._communicator.run_on_leader(task, handle_request)

    def build_model(self, split: FoldSplit, intercept: bool) -> QuadraticModel:
        responses = filter(None, self._communicator.request_gather((split, None)))
        shard_statistics, out_of_core_flags = zip(*responses, strict=True)
        output_counts = {len(statistics.y_mean) for statistics in shard_statistics}
        if len(output_counts) > 1:
            raise ValueError(
                f"y has {min(output_counts)} outputs on one rank, "
                f"but {max(output_counts)} on another."
            )
        statistics, _, _ = merge_statistics(shard_statistics, np.ones(len(shard_statistics), bool))
        reduce_shards = partial(self._reduce_shards, split)
        model = ShardedModel(statistics, intercept, reduce_shards, any(out_of_core_flags))
        model.device = self.local_source.device if self.local_source else None
        return model

    def _reduce_shards(self, split: FoldSplit, request: ReductionRequest) -> Any:
        total = request.allocate_result()
        if isinstance(total, list):
            return list(chain.from_iterable(self._communicator.request_gather((split, request))))
        return self._communicator.request_sum((split, request), total.shape)
