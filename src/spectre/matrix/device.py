"""The design matrix of dense rows that an accelerator reads.

Every product is of blocks that are centered and converted to float64, so TF32 has no effect.
"""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
lazy import torch

from spectre.linalg.gram import append_gram_rows, estimate_dense_gram_cost
from spectre.matrix.base import DesignMatrix
from spectre.matrix.block import DenseBlock, FeatureBlock
from spectre.matrix.centering import RowWeights
from spectre.matrix.device_storage import DenseStorage, copy_to_device, copy_to_host
from spectre.runtime.types import FloatArray, IndexArray

# The elements in a block of `select_block`, which is enough to saturate a GPU.
_BLOCK_SIZE = 2**25


class DeviceMatrix(DesignMatrix):
    """The design matrix of a dense storage.

    `vectors` are the columns of another `DeviceMatrix`, or None.
    """

    block_size = _BLOCK_SIZE

    def __init__(
        self, X: DenseStorage, row_weights: RowWeights, center: bool, vectors: DeviceMatrix | None
    ) -> None:
        self._storage, self.shape = X, X.shape
        self._sqrt_weights = self.copy_to_device(row_weights.sqrt_weights)
        self._mean = self._sqrt_weights.new_zeros(X.shape[1])
        if center:
            index = row_weights.reference_index
            shift = X.read_rows(slice(index, index + 1))[0].double()
            self._mean = shift + sum(
                self._sqrt_weights[rows] ** 2 @ (X.read_rows(rows) - shift)
                for rows in self.iterate_row_slices(X.shape[1])
            )
        vector_count = vectors.shape[1] if vectors else 0
        squared_norms, products = 0, self._mean.new_zeros((vector_count, X.shape[1]))
        for rows in self.iterate_row_slices(X.shape[1] + vector_count):
            block = self.get_device_block(rows)
            if vectors:
                products += vectors.get_device_block(rows).T @ block
            squared_norms += block.square_().sum(0)
        host_arrays = map(copy_to_host, (self._mean, squared_norms, products))
        self.mean, self.squared_norms, self.initial_products = host_arrays

    @cached_property
    def host_transpose(self) -> FloatArray:
        """`Zᵀ` as a NumPy array."""
        return copy_to_host(self.get_device_block(slice(None)).T)

    def select_columns(self, indices: IndexArray) -> DeviceMatrix:
        matrix, columns = copy(self), self.copy_to_device(indices)
        vars(matrix).pop("host_transpose", None)
        matrix._storage, matrix._mean = self._storage.select_features(columns), self._mean[columns]
        matrix.mean, matrix.squared_norms = self.mean[indices], self.squared_norms[indices]
        matrix.shape = self.shape[0], len(indices)
        return matrix

    def copy_to_device(self, values: Any) -> Any:
        """Return a NumPy array as a tensor of the same dtype on the device of `X`."""
        return copy_to_device(values, self._storage.device)

    def iterate_row_slices(self, column_count: int) -> Iterator[slice]:
        """Yield the row ranges of blocks that have `column_count` columns."""
        return self._storage.iterate_row_slices(column_count)

    def get_device_block(self, rows: slice, columns: Any = slice(None)) -> Any:
        """Return `Z[rows, columns]` as a float64 tensor."""
        return (self._storage.read_rows(rows)[:, columns] - self._mean[columns]).mul_(
            self._sqrt_weights[rows, None]
        )

    def estimate_gram_cost(self, size: int) -> float:
        return estimate_dense_gram_cost(self.shape[0], size)

    def compute_eigenpairs(self, symmetric: FloatArray) -> tuple[FloatArray, FloatArray]:
        values, vectors = torch.linalg.eigh(self.copy_to_device(symmetric))
        return copy_to_host(values), copy_to_host(vectors)

    def extract_block(self, row_slice: slice, feature_indices: IndexArray) -> FloatArray:
        return copy_to_host(self.get_device_block(row_slice, self.copy_to_device(feature_indices)))

    def extend_gram(
        self, gram: FloatArray, feature_indices: IndexArray, filled_count: int, dtype: type
    ) -> None:
        size, columns = len(feature_indices), self.copy_to_device(feature_indices)
        new_rows = self._mean.new_zeros((size - filled_count, size))
        for rows in self.iterate_row_slices(size):
            block = self.get_device_block(rows, columns)
            new_rows.addmm_(block[:, filled_count:].T, block)
        append_gram_rows(gram, copy_to_host(new_rows))

    def multiply_coef(self, feature_indices: IndexArray, coef: FloatArray) -> FloatArray:
        columns, device_coef = self.copy_to_device(feature_indices), self.copy_to_device(coef)
        row_slices = self.iterate_row_slices(len(columns) + len(coef))
        products = (device_coef @ self.get_device_block(rows, columns).T for rows in row_slices)
        return np.hstack([copy_to_host(product) for product in products])

    def multiply_transpose(self, vectors: FloatArray) -> FloatArray:
        tensor, row_slices = self.copy_to_device(vectors), self.iterate_row_slices(self.shape[1])
        return copy_to_host(
            sum(tensor[:, rows] @ self.get_device_block(rows) for rows in row_slices)
        )

    def select_block(
        self, row_indices: IndexArray, feature_indices: IndexArray, center: FloatArray
    ) -> FeatureBlock:
        columns, shift = map(self.copy_to_device, (feature_indices, center))
        values = self._mean.new_ones((len(row_indices), len(columns) + 1))
        for rows in self.iterate_row_slices(len(columns)):
            start, stop = row_indices.searchsorted([rows.start, rows.stop])
            if start < stop:
                positions = self.copy_to_device(row_indices[start:stop, None] - rows.start)
                values[start:stop, :-1] = self._storage.read_rows(rows)[positions, columns] - shift
        return DenseBlock(values, self.copy_to_device, copy_to_host, torch.matmul)
