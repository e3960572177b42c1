"""The rows of one process or stream chunk, on which the loss of any family is evaluated."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spectre.families.base import Family, Response, RowLoss
from spectre.matrix.base import DesignMatrix
from spectre.matrix.block import FeatureBlock
from spectre.matrix.centering import RowWeights
from spectre.runtime.memory import check_memory
from spectre.runtime.threads import get_thread_count, raise_if_cancelled, run_parallel, split_range
from spectre.runtime.types import FloatArray, IndexArray
from spectre.subproblem.statistics import SummaryStatistics

# A part needs this many rows to amortize its Python overhead and the accumulation of a Hessian.
_MIN_PART_ROWS = 1024
# The arrays over rows that a part uses for each output, which share the cache with its features.
_ARRAYS_PER_OUTPUT = 16
# A working set of at most this many elements (32 MB) is copied once, and not in every pass.
_MAX_CACHED_SIZE = 2**22
# The cost of evaluating the loss of one row for one output.
ENTRY_COST = 20.0


class WorkingColumns(NamedTuple):
    """The features and outputs of a request. Its coefficients are (m, k, s + 1), intercept last."""

    feature_indices: IndexArray
    center: FloatArray
    """(s,): the means of these features over all shards, at which the intercept is measured."""
    outputs: slice
    total_weight: float
    """That of all shards."""

    @classmethod
    def from_statistics(
        cls, statistics: SummaryStatistics, feature_indices: IndexArray, outputs: slice
    ) -> WorkingColumns:
        return cls(
            feature_indices, statistics.x_mean[feature_indices], outputs, statistics.total_weight
        )


class RowPart(NamedTuple):
    """Some rows of positive weight, with the working columns."""

    row_indices: IndexArray
    weights: FloatArray
    """Divided by the total weight."""
    offset: FloatArray | None
    """(k, n)"""
    loss: RowLoss
    block: FeatureBlock

    def multiply_coef(self, coef: FloatArray) -> FloatArray:
        """Return `coef @ B.T` (m, k, n), without the offset."""
        product = self.block.multiply_coef(coef.reshape(-1, coef.shape[2]))
        return product.reshape(*coef.shape[:2], -1)

    def compute_linear_predictor(self, coef: FloatArray) -> FloatArray:
        linear_predictor = self.multiply_coef(coef)
        if self.offset is not None:
            linear_predictor += self.offset
        return linear_predictor

    def multiply_transpose(self, vectors: FloatArray) -> FloatArray:
        """Return `vectors @ B` (m, k, s + 1)."""
        product = self.block.multiply_transpose(vectors.reshape(-1, vectors.shape[2]))
        return product.reshape(*vectors.shape[:2], -1)


@dataclass(frozen=True)
class RowRequest(ABC):
    """A sum over the rows of all shards. It holds its whole input, so that it can be sent."""

    columns: WorkingColumns

    @property
    def feature_indices(self) -> IndexArray:
        return self.columns.feature_indices

    @property
    def needs_all_features(self) -> bool:
        return not len(self.feature_indices)  # A stream cannot be read on no features.

    @abstractmethod
    def allocate_result(self) -> Any:
        """Return the empty sum: an array of zeros, or an empty list."""

    @abstractmethod
    def sum_rows(self, shard: RowShard, local_indices: IndexArray) -> Any:
        """Return the term of `shard`, in which `feature_indices` are at `local_indices`."""

    def add_shard(self, out: Any, model: Any, local_indices: IndexArray) -> None:
        out += model.sum_request(self, local_indices)


class RowShard:
    """A design matrix with its response. It is not thread-safe."""

    def __init__(
        self, matrix: DesignMatrix, row_weights: RowWeights, family: Family, response: Response
    ) -> None:
        self.matrix, self.row_weights = matrix, row_weights
        self.family, self.response = family, response
        self._parts_key: Any = None
        self._blocks_key: Any = None
        self._parts: list[tuple[Any, ...]] = []
        self._blocks: dict[int, FeatureBlock] = {}

    def split_rows(self, part_count: int) -> list[IndexArray]:
        row_indices = np.flatnonzero(self.row_weights.sqrt_weights)
        return [row_indices[part] for part in split_range(len(row_indices), part_count)]

    def count_parts(self, column_count: int, output_count: int) -> int:
        """Return a power of two, so that the count seldom changes as a working set grows."""
        row_count, block_size = self.matrix.shape[0], self.matrix.block_size
        if block_size is None:
            return 1
        width = column_count + _ARRAYS_PER_OUTPUT * output_count
        count = row_count // max(_MIN_PART_ROWS, block_size // width)
        return 1 << (max(count, get_thread_count(4.0 * row_count * width)).bit_length() - 1)

    def get_all_rows(self, columns: WorkingColumns) -> RowPart:
        """Return one part with all rows, for a model that has no other shards."""
        self._prepare_parts(columns, columns.feature_indices, 1)
        return self._get_part(0, columns, columns.feature_indices, True)

    def sum_parts(
        self, columns: WorkingColumns, local_indices: IndexArray, task: Any, row_cost: float
    ) -> FloatArray:
        """Return the sum of the arrays `task(part)`, which costs `row_cost` for each row."""
        size, output_count = len(local_indices) + 1, columns.outputs.stop - columns.outputs.start
        row_count, part_count = self.matrix.shape[0], self.count_parts(size, output_count)
        if self.family.is_survival or (
            self._parts_key
            and len(self._parts) == 1
            and self._blocks_key == local_indices.tobytes()
        ):
            part_count = 1
        self._prepare_parts(columns, local_indices, part_count)
        should_cache = part_count == 1 or row_count * size <= _MAX_CACHED_SIZE

        def sum_partition(partition: slice) -> Any:
            total: Any = None
            with np.errstate(over="ignore", invalid="ignore"):  # A trial step may overflow.
                for index in range(partition.start, partition.stop):
                    raise_if_cancelled()
                    term = task(self._get_part(index, columns, local_indices, should_cache))
                    total = term if total is None else np.add(total, term, out=total)
            return total

        if part_count == 1:
            return sum_partition(slice(0, 1))  # type: ignore[no-any-return]
        cost = row_count * row_cost
        partitions = split_range(len(self._parts), get_thread_count(cost))
        total, *others = run_parallel(sum_partition, partitions, cost)
        with np.errstate(over="ignore", invalid="ignore"):
            for term in others:
                total += term
        return total  # type: ignore[no-any-return]

    def _prepare_parts(
        self, columns: WorkingColumns, local_indices: IndexArray, part_count: int
    ) -> None:
        key = columns.outputs, columns.total_weight, part_count
        if key != self._parts_key:
            response, self._parts = self.response.select_outputs(columns.outputs), []
            for row_indices in self.split_rows(part_count):
                rows, values = response.select_rows(row_indices), self.row_weights.values
                weights = np.ones(len(row_indices)) if values is None else values[row_indices]
                weights /= columns.total_weight
                offset = None if rows.offset is None else np.array(rows.offset.T, order="C")
                loss = self.family.create_loss(
                    rows._replace(y=rows.y.astype(np.float64, copy=False)), weights
                )
                self._parts.append((row_indices, weights, offset, loss))
            self._parts_key, self._blocks_key = key, None
        if local_indices.tobytes() != self._blocks_key:
            self._blocks_key, self._blocks = local_indices.tobytes(), {}

    def _get_part(
        self, index: int, columns: WorkingColumns, local_indices: IndexArray, should_cache: bool
    ) -> RowPart:
        if (block := self._blocks.get(index)) is None:
            row_indices = self._parts[index][0]
            if self.matrix.block_size:
                check_memory(
                    16.0 * len(row_indices) * len(local_indices),
                    f"A working set of {len(local_indices):,} features",
                    "A larger alpha or l1_ratio selects fewer features; or set max_features.",
                )
            block = self.matrix.select_block(row_indices, local_indices, columns.center)
            if should_cache:
                self._blocks[index] = block = block.prepare_reuse()
        row_indices, weights, offset, loss = self._parts[index]
        return RowPart(row_indices, weights, offset, loss, block)
