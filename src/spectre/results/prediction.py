"""Predictions in float64, for dense or sparse `X`, without a full copy of `X`."""

from typing import Any

import numpy as np
from array_api_compat import is_torch_array
lazy import torch

from spectre.inputs.arrays import validate_finite
from spectre.inputs.sparse import is_sparse, to_sparse_tensor
from spectre.inputs.tensors import is_on_device
from spectre.runtime.threads import get_thread_count, run_parallel, split_range
from spectre.runtime.types import FloatArray
from spectre.tables.frames import FeatureNames

# Elements of `X` per block: few enough to stay in cache between the cast and the product.
_BLOCK_SIZE = 2**17


def compute_linear_predictor(
    X: Any, coef: FloatArray, intercept: FloatArray, names: FeatureNames | None = None
) -> FloatArray:
    """Return `X @ coef.T + intercept`, for `X` from `to_matrix` and `coef` (p,) or (k, p)."""
    if X.shape[1] != coef.shape[-1]:
        raise ValueError(f"X has {X.shape[1]} columns, but the fit has {coef.shape[-1]}.")
    if is_sparse(X):
        prediction: FloatArray = X @ coef.T
    elif is_on_device(X):
        transposed_coef = X[:0].double().new_tensor(coef.T.copy())
        row_slices = split_range(len(X), X.numel() // (256 * _BLOCK_SIZE))
        prediction = np.concatenate(
            [
                (X[row_slice].double() @ transposed_coef).numpy(force=True)
                for row_slice in row_slices
            ]
        )
    else:
        prediction, transposed_coef = (
            np.empty((len(X), *coef.shape[:-1])),
            np.ascontiguousarray(coef.T),
        )

        def multiply_block(row_slice: slice) -> None:
            with np.errstate(invalid="ignore"):
                np.matmul(X[row_slice], transposed_coef, out=prediction[row_slice])

        is_blas_matvec = coef.size == X.shape[1] and X.dtype == np.float64 and X.flags.forc
        if is_blas_matvec:
            block_count = get_thread_count(X.size)
        else:
            block_count = X.size // max(_BLOCK_SIZE, 4 * coef.size)
        run_parallel(multiply_block, split_range(len(X), block_count), X.size)
    if not np.isfinite(prediction).all():
        validate_finite("X", X, names)
    prediction += intercept
    return prediction


def predict_with_gradients(X: Any, matrix: Any, coef: Any, intercept: Any) -> Any:
    """Compute the linear predictor as a differentiable tensor. `matrix` is `to_matrix(X)`."""
    coef, intercept = (
        values if is_torch_array(values) else torch.tensor(values) for values in (coef, intercept)
    )
    if not is_torch_array(X):
        X = (
            to_sparse_tensor(matrix)
            if is_sparse(matrix)
            else torch.tensor(np.asarray(matrix, float))
        )
        X = X.to(coef.device)
    product = X.double() @ coef.reshape(-1, coef.shape[-1]).T.to(X.device)
    return (product if coef.ndim == 2 else product[:, 0]) + intercept.to(X.device)
