"""Build the quadratic model of validated rows."""

from collections.abc import Callable

import numpy as np

from spectre.inputs.rows import ValidatedRows
from spectre.inputs.sparse import is_sparse
from spectre.matrix.dense import DenseMatrix
from spectre.matrix.device import DeviceMatrix
from spectre.matrix.sparse import SparseMatrix
from spectre.runtime.memory import check_memory
from spectre.runtime.threads import limit_blas_threads
from spectre.runtime.types import FloatArray
from spectre.subproblem.device_model import DeviceModel
from spectre.subproblem.gram_model import GramModel
from spectre.subproblem.row_model import RowModel
from spectre.subproblem.row_shard import RowShard

# The solver multiplies squared norms, and the products must stay within the range of float64.
_MIN_SQUARED_NORM, _MAX_SQUARED_NORM = 1e-130, 1e130
# Every fit allocates this many vectors of length n and of length p.
_VECTOR_COUNT = 3


def build_row_model(rows: ValidatedRows, weights: FloatArray | None, intercept: bool) -> RowModel:
    """Return the model of `rows` under other `weights`.

    For a family other than the Gaussian it supplies the statistics of `X` and `y`, and its shard
    evaluates the loss.
    """
    X, response = rows.X, rows.response
    model: RowModel
    if rows.device and not is_sparse(X):
        storage, target, _ = rows.device_rows
        model = DeviceModel(DeviceMatrix, storage, target, weights, intercept)
    else:
        y = rows.y
        if response.offset is not None and rows.family.is_quadratic:
            y = y - response.offset
        model = RowModel(SparseMatrix if is_sparse(X) else DenseMatrix, X, y, weights, intercept)
    if rows.device:
        model.device, model.device_rows = rows.device, rows.device_rows
    model.shard = RowShard(model.matrix, model.row_weights, rows.family, response)
    return model


@limit_blas_threads()
def build_gram_model(rows: ValidatedRows) -> GramModel:
    return GramModel.from_model(build_validated_model(rows, True))


def build_validated_model(rows: ValidatedRows, intercept: bool) -> RowModel:
    """Return the model of `rows`, or raise an error that names the first unusable value."""
    rows.validate_total_weight()
    (row_count, feature_count), output_count = rows.X.shape, rows.y.shape[1]
    is_host_target = rows.device is None or is_sparse(rows.X)
    output_size = output_count * (row_count * is_host_target + 2 * feature_count)
    check_memory(
        8.0 * (output_size + _VECTOR_COUNT * (row_count + feature_count)),
        f"A fit of {output_count:,} output(s) on {row_count:,} × {feature_count:,} data",
        "Fit fewer outputs or features at a time, or pass the rows in batches.",
    )
    if rows.weights is not None and not rows.weights.all():
        rows.validate_finite()  # The model does not read rows of weight 0.
    with limit_blas_threads():
        model = build_row_model(rows, rows.weights, intercept)
    statistics = model.statistics
    _validate_range(rows, "X", statistics.x_squared_norms, lambda: statistics.xy_products[0])
    _validate_range(rows, "y", statistics.y_squared_norms, lambda: model.get_target()[:, 0])
    return model


def _validate_range(
    rows: ValidatedRows,
    name: str,
    squared_norms: FloatArray,
    get_linear_statistic: Callable[[], FloatArray],
) -> None:
    """Raise if a squared norm is not finite, or is too large or too small for float64.

    `get_linear_statistic()` is zero for a constant column, but not for one whose square
    underflowed.
    """
    if squared_norms.min() >= _MIN_SQUARED_NORM and squared_norms.max() <= _MAX_SQUARED_NORM:
        return
    is_too_large = ~(squared_norms <= _MAX_SQUARED_NORM)
    is_too_small = (squared_norms < _MIN_SQUARED_NORM) & (get_linear_statistic() != 0.0)
    if (is_invalid := is_too_large | is_too_small).any():
        rows.validate_finite()
        index = int(np.argmax(is_invalid))
        raise ValueError(
            f"The values in column {index} of {name} are too "
            f"{'large' if is_too_large[index] else 'small'} to be squared in float64; rescale them."
        )
