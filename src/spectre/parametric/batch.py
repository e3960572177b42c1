"""The batch type, and the conversion of its fields to tensors."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spectre.inputs.arrays import (
    to_matrix,
    to_real_array,
    validate_finite,
    validate_length,
    validate_weights,
)
from spectre.inputs.sparse import is_sparse, to_sparse_tensor
from spectre.parametric import private_api
from spectre.tables.frames import is_table, table_to_array


class DataBatch(NamedTuple):
    """A batch of samples. A `DataLoader` can collate it even if `weights` is None.

    Several leading dimensions, such as (batch, tokens), may replace `n_samples`.

    Attributes
    ----------
    data : array-like of shape (n_samples, in_features)
        Input data.
    weights : array-like of shape (n_samples,), optional
        Non-negative sample weights.
    target : array-like of shape (n_samples,) or (n_samples, out_features)
        Target values.

    Examples
    --------
    >>> DataBatch(torch.zeros(4, 2), target=torch.ones(4)).weights is None
    True
    """

    data: Any
    weights: Any = None
    target: Any = None


def _collate_data_batches(items: list[DataBatch], *, collate_fn_map: Any) -> DataBatch:
    """Collate `items` field by field. torch's function for named tuples rejects None."""
    data, weights, target = zip(*items, strict=True)
    if any(weight is not None for weight in weights):
        weights = tuple(_convert_weight(weight) for weight in weights)
    fields = data, weights, target
    return DataBatch(*(private_api.collate_optional(field, collate_fn_map) for field in fields))


def _convert_weight(weight: Any) -> Tensor:
    """Return an item's weight, or its weights if it has several rows, in float64."""
    return torch.as_tensor(1.0 if weight is None else weight, dtype=torch.float64).squeeze(-1)


private_api.register_collate_function(DataBatch, _collate_data_batches)


def to_tensor(name: str, values: Any) -> Tensor:
    """Convert `values` to a real tensor. A real tensor is returned as is, with its graph."""
    if isinstance(values, Tensor) and not values.is_complex():
        return values
    values = table_to_array(name, values) if is_table(values) else values
    if name == "X" and is_sparse(values):
        return to_sparse_tensor(to_matrix(values))  # type: ignore[no-any-return]
    array = to_real_array(name, values)
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def align_loss_inputs(
    target: Any, prediction: Any, weights: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Convert `target` and `prediction` to (n, k) and `weights` to (n,), to avoid broadcasting."""
    target, prediction = to_tensor("target", target), to_tensor("prediction", prediction)
    target_shape, prediction_shape = tuple(target.shape), tuple(prediction.shape)
    target = target[:, None] if target.ndim == 1 else target
    prediction = prediction[:, None] if prediction.ndim == 1 else prediction
    if target.ndim == prediction.ndim == 2:
        validate_length("the target", len(target), len(prediction))
    if target.ndim != 2 or target.shape != prediction.shape:
        raise ValueError(
            f"target has shape {target_shape}, but prediction has shape {prediction_shape}."
        )
    if not len(target):
        raise ValueError("X has no rows.")
    if weights is not None:
        validate_weights(weights.detach() if isinstance(weights, Tensor) else weights, len(target))
        weights = to_tensor("weights", weights).reshape(-1)
    return target, prediction, weights


def diagnose_non_finite(result: Tensor, **inputs: Any) -> Tensor:
    """Return `result`. If it is not finite, raise an error for any NaN or infinity in `inputs`."""
    if not result.isfinite().all():
        for name, values in inputs.items():
            array = to_matrix(values) if is_sparse(values) else to_real_array(name, values)
            validate_finite(name, array)
    return result
