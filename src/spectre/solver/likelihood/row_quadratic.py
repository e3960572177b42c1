"""The quadratic model of a Newton step as arrays over rows, and the kernels that evaluate it.

Within one output the Hessian is diagonal in the rows, as in weighted least squares, or a sweep uses
a diagonal bound on it. Each output's intercept is eliminated by centering with those weights.
"""

from typing import NamedTuple

import numpy as np

from spectre.families.base import RowHessian
from spectre.families.risk_flows import multiply_risk_hessian
from spectre.linalg.vector_kernels import add_scaled, dot
from spectre.matrix.sparse_kernels import SparseColumns, add_column, dot_column
from spectre.runtime.jit import inner_kernel, kernel
from spectre.runtime.types import EPS, FloatArray, IndexArray


class RowModelArrays(NamedTuple):
    """The model `−residual·δ + δᵀ H δ / 2` of a change `δ` (k, n) in the linear predictor."""

    matrix: SparseColumns
    columns: IndexArray
    """(c,): the column of `matrix` for each coordinate."""
    output_starts: IndexArray
    """(k + 1,): the first coordinate of each output."""
    residual: FloatArray
    hessian: RowHessian
    is_centered: bool
    """Whether each output has an intercept, or the loss does not depend on one."""
    means: FloatArray
    """(c,): the constant that a step subtracts from its stored column."""
    curvatures: FloatArray
    """(c,)"""


@kernel
def fill_curvatures(model: RowModelArrays) -> None:
    matrix = model.matrix
    for output in range(len(model.residual)):
        weights = model.hessian.diagonal[output]
        total = dot(weights, matrix.sqrt_weights)
        for i in range(model.output_starts[output], model.output_starts[output + 1]):
            j, linear_sum, square_sum = model.columns[i], 0.0, 0.0
            start = matrix.indptr[j]
            for entry in range(start, matrix.indptr[j + 1]):
                row = np.uint64(matrix.indices[entry]) if len(matrix.indices) else entry - start
                linear_sum += weights[row] * matrix.data[entry]
                square_sum += weights[row] * matrix.data[entry] ** 2
            mean = model.means[i] = linear_sum / total if model.is_centered else matrix.mean[j]
            curvature = square_sum - mean * (2.0 * linear_sum - mean * total)
            model.curvatures[i] = max(curvature, 16 * EPS * square_sum, 1e-300)


@inner_kernel
def is_full_column(matrix: SparseColumns, j: int) -> bool:
    """Return whether column `j` has an entry in every row. It may then have no indices."""
    return bool(np.int64(matrix.indptr[j + 1] - matrix.indptr[j]) == len(matrix.sqrt_weights))


@inner_kernel
def multiply_column(matrix: SparseColumns, j: int, vector: FloatArray) -> float:
    """Apply `dot_column` to a column that may be full."""
    if is_full_column(matrix, j):
        return dot(matrix.data[matrix.indptr[j] : matrix.indptr[j + 1]], vector)
    return dot_column(matrix, j, vector)


@inner_kernel
def multiply_step(model: RowModelArrays, step: FloatArray, out: FloatArray) -> None:
    """Write the change `δ` (k, n) that `step` (c,) causes to `out`."""
    matrix = model.matrix
    for output in range(len(out)):
        first, last, change = (
            model.output_starts[output],
            model.output_starts[output + 1],
            out[output],
        )
        shift = dot(step[first:last], model.means[first:last])
        for row in range(len(change)):
            change[row] = -shift
        for i in range(first, last):
            if step[i] == 0.0:
                continue
            j = model.columns[i]
            if is_full_column(matrix, j):
                add_scaled(change, step[i], matrix.data[matrix.indptr[j] :])
            else:
                add_column(matrix, j, step[i], change)


@inner_kernel
def sum_coupling(model: RowModelArrays, change: FloatArray, out: FloatArray) -> None:
    coupling = model.hessian.coupling
    for i in range(len(out)):
        out[i] = 0.0
    for output in range(len(coupling)):
        for i in range(len(out)):
            out[i] += coupling[output, i] * change[output, i]


@inner_kernel
def compute_model_residual(
    model: RowModelArrays,
    output: int,
    change: FloatArray,
    sums: FloatArray,
    scale: float,
    out: FloatArray,
) -> None:
    """Write `(scale × residual − H δ)[output]` to `out`, given the `sums` of `sum_coupling`."""
    diagonal, coupling, risk_sets = model.hessian
    has_product = multiply_risk_hessian(risk_sets, change[output], out)
    for i in range(len(out)):
        product = out[i] if has_product else diagonal[output, i] * change[output, i]
        out[i] = scale * model.residual[output, i] - product
    for i in range(len(out) if len(coupling) else 0):
        out[i] += coupling[output, i] * (sums[i] - coupling[output, i] * change[output, i])


@inner_kernel
def compute_decrease(
    model: RowModelArrays, change: FloatArray, extra: FloatArray, scratch: FloatArray
) -> float:
    """Return the decrease of the model from `change` to `change + extra`."""
    sums, residual, decrease = scratch[0], scratch[1], 0.0
    for point, scale, factor in ((change, 1.0, 1.0), (extra, 0.0, 0.5)):
        sum_coupling(model, point, sums)
        for output in range(len(point)):
            compute_model_residual(model, output, point, sums, scale, residual)
            decrease += factor * dot(extra[output], residual)
    return decrease
