"""Validation and conversion of numeric arrays: `X`, `y` and `weights`."""

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from array_api_compat import is_torch_array
from numpy.typing import NDArray

from spectre.inputs.sparse import find_sparse_nonfinite, is_sparse, to_canonical_csc
from spectre.inputs.tensors import (
    detach_tensor,
    is_on_device,
    move_to_host,
    require_reverse_mode,
    tensor_to_numpy,
)
from spectre.matrix.dtype_conversion import get_working_dtype, is_kernel_compatible
from spectre.runtime.memory import fits_in_memory
from spectre.runtime.threads import split_range
from spectre.runtime.types import FloatArray
from spectre.tables.frames import (
    FeatureNames,
    is_table,
    table_to_array,
)

# Elements scanned at a time for a non-finite value, which bounds the size of the temporary mask.
_SCAN_BLOCK_SIZE = 2**20
# The sum of larger weights could overflow float64.
_MAX_WEIGHT = 1e290


def to_real_array(name: str, values: Any) -> NDArray[Any]:
    """Return `values` as a NumPy array of booleans, integers or floats, copying only if needed."""
    if is_table(values):
        values = table_to_array(name, values)
    if is_sparse(values):
        return to_real_array(name, to_canonical_csc(name, values).toarray().reshape(values.shape))
    if is_torch_array(values):
        values = tensor_to_numpy(values)
    elif isinstance(values, list | tuple) and any(
        hasattr(entry_type, "requires_grad") for entry_type in set(map(type, values))
    ):
        require_reverse_mode(*values)
    if type(values) is not np.ndarray and np.ma.is_masked(values):
        index = np.argwhere(np.ma.getmaskarray(values))[0]
        raise ValueError(f"{name} has a masked value at {format_index(name, index)}.")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "biuf":
        return array
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array of numbers, not {type(values).__name__}.")
    if array.dtype.kind == "c":
        index = np.unravel_index((array.imag != 0).argmax(), array.shape)
        raise ValueError(
            f"{name} must be real, but is complex: {format_index(name, index)} is {array[index]}."
        )
    # NumPy converts a whole list to strings if one entry is a string, so inspect the original.
    entries = array if array is values else np.array(values, dtype=object)
    for index, entry in np.ndenumerate(entries):
        if isinstance(entry, np.timedelta64) or not isinstance(entry, Real | Decimal | np.bool_):
            type_name = "text" if isinstance(entry, str | bytes) else type(entry).__name__
            raise ValueError(
                f"{name} must contain real numbers, but {format_index(name, index)} is "
                f"{type_name}: {entry.item() if isinstance(entry, np.character) else entry!r}."
            )
    return entries.astype(np.float64)


def to_matrix(X: Any) -> Any:
    """Return `X` as a C- or F-contiguous float32 or float64 array, copying only if needed.

    A memory-mapped array, an array too large to copy and a tensor on an accelerator are not
    converted. Sparse `X` becomes canonical float64 CSC.
    """
    X = table_to_array("X", X) if is_table(X) else X
    array = X if is_sparse(X) or is_on_device(X) else to_real_array("X", X)
    if array.ndim != 2:
        message = f"X must have shape (n, p), not {tuple(array.shape)}."
        if array.ndim == 1:
            message += " Use X.reshape(-1, 1) for one feature, or X.reshape(1, -1) for one row."
        raise ValueError(message)
    if not array.shape[1]:
        raise ValueError("X has no columns.")
    if is_sparse(X):
        return to_canonical_csc("X", X)
    if is_on_device(X):
        X = detach_tensor(X)
        return X.byte() if "bool" in str(X.dtype) else X
    dtype = get_working_dtype(array.dtype)
    if (
        is_kernel_compatible(array)
        or isinstance(X, np.memmap)
        or not fits_in_memory(4 * array.size * dtype.itemsize)
    ):
        return array
    return array.astype(dtype)


def validate_weights(weights: Any, row_count: int) -> FloatArray:
    array = to_real_array("weights", weights).astype(np.float64, copy=False)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"weights must have shape (n,), not {array.shape}.")
    array = array.reshape(-1)
    validate_length("weights", len(array), row_count)
    validate_finite("weights", array)
    if (is_negative := array < 0).any():
        index = is_negative.argmax()
        raise ValueError(f"weights must not be negative, but weights[{index}] is {array[index]}.")
    if array.max(initial=0.0) > _MAX_WEIGHT:
        raise ValueError(
            f"weights must be at most {_MAX_WEIGHT:g}, or their sum could overflow; rescale them."
        )
    return array


def validate_nonzero_weights(weights: Any) -> None:
    if not weights.any():
        raise ValueError("weights are all zero; at least one row needs a positive weight.")


def validate_length(name: str, length: int, row_count: int) -> None:
    if length != row_count:
        raise ValueError(f"Inconsistent lengths: X has {row_count} rows, but {name} has {length}.")


def validate_finite(name: str, array: Any, feature_names: FeatureNames | None = None) -> None:
    """Raise ValueError with the index of the first NaN or infinite value, if there is one."""
    if is_on_device(array) and array.isfinite().all():
        return
    array = move_to_host(array)
    index = find_sparse_nonfinite(array) if is_sparse(array) else _find_dense_nonfinite(array)
    if index is None:
        return
    description = "NaN" if np.isnan(array[index]) else f"an infinite value ({array[index]})"
    message = f"{name} must be finite, but has {description} at {format_index(name, index)}"
    if feature_names:
        message += f", in the column {feature_names[index[1]]!r}. Fill or drop such values"
        if np.isnan(array[index]):
            message += ', or pass a table to a fitting function with missing="mean"'
    raise ValueError(f"{message}.")


def _find_dense_nonfinite(array: NDArray[Any]) -> tuple[Any, ...] | None:
    """Return the index of the first non-finite value in row-major order, or None."""
    for row_slice in split_range(len(array), array.size // _SCAN_BLOCK_SIZE):
        if not (is_finite := np.isfinite(array[row_slice])).all():
            row, *other_indices = np.unravel_index(is_finite.argmin(), is_finite.shape)
            return row_slice.start + row, *other_indices
    return None


def format_index(name: str, index: Any) -> str:
    suffix = f" (row {index[0]}, column {index[1]})" if len(index) == 2 else ""
    return f"{name}[{', '.join(map(str, index))}]{suffix}"
