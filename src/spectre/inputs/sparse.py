"""Conversion of SciPy's and torch's sparse formats to canonical float64 CSC."""

from typing import Any

import numpy as np
import scipy.sparse
from array_api_compat import is_torch_array
lazy import torch

from spectre.inputs.tensors import tensor_to_numpy


def is_sparse(values: Any) -> bool:
    if type(values) is np.ndarray:
        return False
    return scipy.sparse.issparse(values) or (
        is_torch_array(values) and "sparse" in str(values.layout)
    )


def to_canonical_csc(name: str, values: Any) -> Any:
    """Return `values` as a CSC array that may share its memory. `values` is not modified."""
    if is_torch_array(values):
        entries = values.detach().to_sparse_coo().coalesce()
        if entries.dense_dim():
            raise TypeError(f"{name} is a sparse tensor with dense dimensions; use .to_dense().")
        coordinates = tuple(tensor_to_numpy(entries.indices()))
        values = scipy.sparse.coo_array(
            (tensor_to_numpy(entries.values()), coordinates), tuple(entries.shape)
        )
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be real, but is {values.dtype}.")
    matrix = scipy.sparse.csc_array(values.reshape(-1, 1) if values.ndim == 1 else values)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    matrix.data = np.require(matrix.data, np.float64, ["C", "W"])
    return matrix


def to_sparse_tensor(matrix: Any) -> Any:
    entries = matrix.tocoo()
    coordinates = torch.tensor(np.array(entries.coords))
    return torch.sparse_coo_tensor(coordinates, entries.data, entries.shape, check_invariants=True)


def stack_sparse(matrices: list[Any]) -> Any:
    return to_canonical_csc(
        "X", scipy.sparse.vstack([scipy.sparse.coo_array(matrix) for matrix in matrices])
    )


def find_sparse_nonfinite(matrix: Any) -> tuple[int, int] | None:
    """Return the (row, column) of a CSC matrix's first non-finite value in row-major order."""
    data_indices = np.flatnonzero(~np.isfinite(matrix.data))
    if not len(data_indices):
        return None
    data_index = data_indices[matrix.indices[data_indices].argmin()]
    return int(matrix.indices[data_index]), int(matrix.indptr.searchsorted(data_index, "right") - 1)
