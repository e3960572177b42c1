"""Coordinate descent on the rows of a quadratic model whose Hessian would be too expensive.

Sweeps find the support. Where they converge slowly, they alternate with steps on that support.
"""

import numpy as np

from spectre.linalg.vector_kernels import dot
from spectre.penalties.bounds import get_interval
from spectre.penalties.kernels import PenaltyArrays, solve_coordinate
from spectre.runtime.jit import inner_kernel, kernel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver import acceleration
from spectre.solver.certificate import compute_subproblem_gap
from spectre.solver.likelihood import conjugate_residuals, row_quadratic
from spectre.solver.likelihood.row_quadratic import RowModelArrays

# A sweep leaves a stale gradient. It is recomputed once its gap is within this factor of `tol`.
_RECOMPUTE_FACTOR = 4.0
# After this many sweeps, a step on the support follows one that leaves this fraction of the error.
_MIN_SWEEPS, _MIN_RATE = 2, 0.3
# The products of the first such step. They double while the signs stay valid.
_INITIAL_PRODUCT_COUNT = 12
# The step aims at this fraction of the tolerance, but reduces the gradient by at most this factor.
_REDUCTION_MARGIN, _MIN_REDUCTION = 0.5, 1e-3


@kernel
def run_sweeps(
    model: RowModelArrays,
    arrays: PenaltyArrays,
    alpha: float,
    objective: float,
    tol: float,
    coef: FloatArray,
    change: FloatArray,
    sweep_range: tuple[int, int],
) -> tuple[int, bool, float]:
    """Update `coef` (c,) and `δ = change` in place, to a gap of `tol × objective` or to round-off.

    Runs at most the sweeps numbered `range(*sweep_range)`. Returns the next sweep number,
    whether the model is solved, and an estimate of its gap.
    """
    size, (sweep_index, stop) = len(coef), sweep_range
    order, gradient = np.empty(size, np.int64), np.empty(size)
    scratch = np.empty((3, change.shape[1]))
    depth, max_count, error, last_error = 0, _INITIAL_PRODUCT_COUNT, np.inf, np.inf
    # With a ridge term, the gap is quadratic in the gradient.
    exponent = 0.5 if dot(arrays.l2_weights, arrays.l2_weights) > 0.0 else 1.0
    while True:
        if depth >= _MIN_SWEEPS and error > _MIN_RATE * last_error:
            reduction = max((_REDUCTION_MARGIN / error) ** exponent, _MIN_REDUCTION)
            arguments = coef, change, scratch, reduction, min(max_count, stop - sweep_index)
            count, is_full_step = conjugate_residuals.take_step(model, arrays, alpha, *arguments)
            max_count = (
                2 * max_count if is_full_step else max(max_count // 2, _INITIAL_PRODUCT_COUNT)
            )
            sweep_index, depth = sweep_index + count, 0
        if depth == 0:
            row_quadratic.sum_coupling(model, change, scratch[0])
        for output in range(len(change)):
            first, last = model.output_starts[output], model.output_starts[output + 1]
            if depth == 0:
                acceleration.shuffle_order(order[first:last], sweep_index)
            _sweep_output(
                model, arrays, alpha, output, order, coef, change, gradient, scratch, size >= 0
            )
        sweep_index, depth, last_error = sweep_index + 1, depth + 1, error
        for is_exact in (False, True):
            for output in range(len(change) * is_exact):
                state = order, coef, change, gradient, scratch
                _sweep_output(model, arrays, alpha, output, *state, size < 0)
            gap, _, violation = compute_subproblem_gap(coef, gradient, objective, alpha, arrays)
            error = min(gap / (tol * objective), violation)
            if is_exact and error <= 1.0:
                return sweep_index, True, gap
            if not error <= _RECOMPUTE_FACTOR:
                break
        if sweep_index >= stop:
            return sweep_index, False, gap


@inner_kernel
def _sweep_output(
    model: RowModelArrays,
    arrays: PenaltyArrays,
    alpha: float,
    output: int,
    order: IndexArray,
    coef: FloatArray,
    change: FloatArray,
    gradient: FloatArray,
    scratch: FloatArray,
    should_update: bool,
) -> None:
    """Compute the gradient of each coordinate of `output`, and minimize if `should_update`."""
    matrix, weights = model.matrix, model.hessian.diagonal[output]
    sums, residual, steps = scratch[0], scratch[1], scratch[2]
    row_quadratic.compute_model_residual(model, output, change, sums, 1.0, residual)
    # A centered step leaves the residual's sum unchanged. So does its constant, `shift`, which is
    # applied at the end, and which has no effect on the gradient of a centered column.
    residual_sum, weight_sum = dot(residual, matrix.sqrt_weights), dot(weights, matrix.sqrt_weights)
    shift, first = 0.0, model.output_starts[output]
    for row in range(len(steps)):
        steps[row] = 0.0
    for position in range(first, model.output_starts[output + 1]):
        i = first + order[position]
        j, old_coef, l1 = model.columns[i], coef[i], alpha * arrays.l1_weights[i]
        start, stop = matrix.indptr[j], matrix.indptr[j + 1]
        product = row_quadratic.multiply_column(matrix, j, residual)
        gradient[i] = current = product - model.means[i] * (residual_sum - shift * weight_sum)
        if not should_update or (old_coef == 0.0 and abs(current) <= l1):
            continue
        curvature, l2 = model.curvatures[i], alpha * arrays.l2_weights[i]
        interval = get_interval(arrays.bounds, i)
        coef[i] = solve_coordinate(current + curvature * old_coef, curvature, l1, l2, interval)
        step = coef[i] - old_coef
        shift += step * model.means[i]
        if row_quadratic.is_full_column(matrix, j):
            column = matrix.data[start:stop]
            for row in range(len(column)):
                steps[row] += step * column[row]
                residual[row] -= step * column[row] * weights[row]
        else:
            for entry in range(start, stop):
                index, value = matrix.indices[entry], step * matrix.data[entry]
                steps[index] += value
                residual[index] -= value * weights[index]
    if not should_update:
        return
    if model.is_centered:
        shift -= residual_sum / weight_sum
    for row in range(len(steps)):
        change[output, row] += steps[row] - shift
    for row in range(len(steps) if len(model.hessian.coupling) else 0):
        sums[row] += model.hessian.coupling[output, row] * (steps[row] - shift)
