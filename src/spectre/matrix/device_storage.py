"""How an accelerator reads `X`: from its own memory, dense or sparse, or streamed from the host."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
lazy import torch

from spectre.runtime import devices
from spectre.runtime.threads import raise_if_cancelled, split_range
from spectre.runtime.types import FloatArray

# The elements in a block: 256 MB of float64, which is enough to saturate a GPU.
_BLOCK_SIZE = 2**25
# The selected features are copied if that takes at most this fraction of the free memory.
_MAX_COPY_FRACTION = 0.5
# A sparse column with this fraction of its entries is centered explicitly, as implicit centering
# could cancel its digits.
_MIN_CENTERED_DENSITY = 0.9


def copy_to_host(tensor: Any) -> FloatArray:
    return np.ascontiguousarray(tensor.numpy(force=True))


def copy_to_device(values: Any, device: Any) -> Any:
    """Return a NumPy array as a tensor of the same dtype."""
    return torch.tensor(np.array(values, order="C", copy=None), device=device)


class RowBlock(ABC):
    """Some rows of `X − origin`, in float64."""

    @abstractmethod
    def multiply_coef(self, coef: Any) -> Any:
        """Return `block @ coef`."""

    @abstractmethod
    def multiply_transpose(self, vectors: Any) -> Any:
        """Return `block.T @ vectors`."""

    @abstractmethod
    def extract_columns(self, columns: Any) -> Any:
        """Return `block[:, columns]` as a dense tensor."""


class TensorBlock(RowBlock):
    def __init__(self, values: Any) -> None:
        self.values = values

    def multiply_coef(self, coef: Any) -> Any:
        return self.values @ coef

    def multiply_transpose(self, vectors: Any) -> Any:
        return self.values.T @ vectors

    def extract_columns(self, columns: Any) -> Any:
        return self.values[:, columns]


class RowStorage(ABC):
    shape: tuple[int, int]
    device: Any
    is_dense = True

    @property
    def entry_count(self) -> int:
        return self.shape[0] * self.shape[1]

    def select_origin(self, mean: Any) -> Any:
        """Return the `origin` (p,) of the blocks of features that have about this `mean`."""
        return mean

    @abstractmethod
    def select_features(self, feature_indices: Any) -> RowStorage:
        """Return the storage of the features at a tensor of increasing indices."""

    @abstractmethod
    def iterate_blocks(self, origin: Any, width: int | None) -> Iterator[tuple[slice, RowBlock]]:
        """Yield blocks whose rows fit in memory with `width` more columns, or with None one."""


class DenseStorage(RowStorage):
    """The `columns`, or all, of a tensor of any real dtype or of an array that is streamed."""

    def __init__(self, values: Any, device: Any, columns: Any = None) -> None:
        self._values, self._columns, self.device = values, columns, device
        self.shape = len(values), values.shape[1] if columns is None else len(columns)
        self._uploader = devices.Uploader(device) if isinstance(values, np.ndarray) else None

    @classmethod
    def from_values(cls, values: Any, device: Any) -> DenseStorage:
        """Store an array or a tensor on `device`, unless it is an array that does not fit."""
        storage = cls(values, device)
        if isinstance(values, np.ndarray) and storage._byte_count > devices.get_free_bytes(device):
            return storage
        return cls(move_to_device(values, device), device)

    @property
    def _byte_count(self) -> int:
        return max(int(self._values.itemsize), 4) * self.entry_count

    def iterate_row_slices(self, column_count: int) -> Iterator[slice]:
        """Yield the row ranges of blocks that have `column_count` columns."""
        row_count = self.shape[0]
        column_count = max(column_count, self._values.shape[1] if self._uploader else 0)
        for rows in split_range(row_count, row_count * column_count // _BLOCK_SIZE + 1):
            raise_if_cancelled()
            yield rows

    def read_all_rows(self) -> Any:
        values = self.read_rows(slice(0, 0)).new_empty(self.shape)
        for rows in self.iterate_row_slices(self.shape[1]):
            values[rows] = self.read_rows(rows)
        return values

    def read_rows(self, rows: slice) -> Any:
        values = self._values[rows]
        values = self._uploader.upload_array(values) if self._uploader else values
        return values if self._columns is None else values[:, self._columns]

    def select_features(self, feature_indices: Any) -> DenseStorage:
        columns = feature_indices if self._columns is None else self._columns[feature_indices]
        storage = DenseStorage(self._values, self.device, columns)
        if storage._byte_count > _MAX_COPY_FRACTION * devices.get_free_bytes(self.device):
            return storage
        return DenseStorage(storage.read_all_rows(), self.device)

    def iterate_blocks(self, origin: Any, width: int | None) -> Iterator[tuple[slice, RowBlock]]:
        if width is None:
            yield slice(0, self.shape[0]), _StackedBlock(self, origin)
            return
        for rows in self.iterate_row_slices(self.shape[1] + width):
            yield rows, TensorBlock(self.read_rows(rows) - origin)


def move_to_device(values: Any, device: Any) -> Any:
    """Return a matrix, which may be large, as a tensor on `device` with the same values."""
    if isinstance(values, np.ndarray):
        return DenseStorage(values, device).read_all_rows()
    return values.to(device)


class _StackedBlock(RowBlock):
    """All rows of a dense storage, which each operation reads in smaller blocks."""

    def __init__(self, storage: DenseStorage, origin: Any) -> None:
        self._storage, self._origin = storage, origin

    def _iterate_parts(self) -> Iterator[tuple[slice, RowBlock]]:
        return self._storage.iterate_blocks(self._origin, 0)

    def multiply_coef(self, coef: Any) -> Any:
        return torch.cat([part.multiply_coef(coef) for _, part in self._iterate_parts()])

    def multiply_transpose(self, vectors: Any) -> Any:
        return sum(part.multiply_transpose(vectors[rows]) for rows, part in self._iterate_parts())

    def extract_columns(self, columns: Any) -> Any:
        return torch.cat([part.extract_columns(columns) for _, part in self._iterate_parts()])


def build_sparse_tensor(indices: Any, values: Any, shape: tuple[int, int]) -> Any:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False
    ).coalesce()


def upload_sparse(matrix: Any, device: Any) -> Any:
    """Return a SciPy matrix as a sparse tensor."""
    entries = matrix.tocoo()
    indices = copy_to_device(np.array(entries.coords, np.int64), device)
    return build_sparse_tensor(indices, copy_to_device(entries.data, device), entries.shape)


class SparseStorage(RowStorage, RowBlock):
    """`X − origin` as a sparse tensor, which is its own single block."""

    is_dense = False

    def __init__(self, values: Any, origin: Any) -> None:
        self._values, self._origin = values, origin
        self.shape, self.device = (values.shape[0], values.shape[1]), values.device

    @classmethod
    def from_csc(cls, X: Any, device: Any) -> SparseStorage:
        is_centered = np.diff(X.indptr) > _MIN_CENTERED_DENSITY * X.shape[0]
        origin = X.sum(axis=0) / X.shape[0] * is_centered
        if is_centered.any():
            ones = scipy.sparse.csc_array(np.ones((X.shape[0], 1)))
            X = X - ones @ scipy.sparse.csr_array(origin[None])
        return cls(upload_sparse(X, device), copy_to_device(origin, device))

    @cached_property
    def _transposed(self) -> Any:
        return self._values.t().coalesce()

    @property
    def entry_count(self) -> int:
        return len(self._values.values())

    def select_origin(self, mean: Any) -> Any:
        return self._origin

    def select_features(self, feature_indices: Any) -> SparseStorage:
        (rows, columns), count = self._values.indices(), len(feature_indices)
        positions = columns.new_full((self.shape[1],), -1)
        positions[feature_indices] = torch.arange(count, device=self.device)
        entries = (positions[columns] >= 0).nonzero()[:, 0]
        indices = torch.stack([rows[entries], positions[columns[entries]]])
        values = build_sparse_tensor(
            indices, self._values.values()[entries], (self.shape[0], count)
        )
        return SparseStorage(values, self._origin[feature_indices])

    def iterate_blocks(self, origin: Any, width: int | None) -> Iterator[tuple[slice, RowBlock]]:
        yield slice(0, self.shape[0]), self

    def multiply_coef(self, coef: Any) -> Any:
        return torch.sparse.mm(self._values, coef.contiguous())

    def multiply_transpose(self, vectors: Any) -> Any:
        return torch.sparse.mm(self._transposed, vectors.contiguous())

    def extract_columns(self, columns: Any) -> Any:
        return self.select_features(columns)._values.to_dense()
