"""Coordinate descent on the residual, for sparse features whose Gram block would be larger."""

import numpy as np

from spectre.linalg.vector_kernels import add_scaled, dot
from spectre.matrix.sparse_kernels import SparseColumns, add_column, dot_column
from spectre.penalties.bounds import get_interval
from spectre.penalties.kernels import PenaltyArrays, compute_total_value, solve_coordinate
from spectre.runtime.jit import ZERO, inner_kernel, kernel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.certificate import compute_subproblem_gap
from spectre.solver.momentum import create_momentum, extrapolate_sweep

# A sweep leaves a stale gradient. It is recomputed once its gap is within this factor of `tol`,
# which is about the factor by which one sweep reduces the gap.
_RECOMPUTE_FACTOR = 4.0
# One sweep in this many visits the inactive features. After this many, only it estimates the gap.
_CYCLE_LENGTH = 6


@kernel
def run_sweeps(
    matrix: SparseColumns,
    feature_indices: IndexArray,
    curvatures: FloatArray,
    arrays: PenaltyArrays,
    alpha: float,
    tol: float,
    coef: FloatArray,
    residual: FloatArray,
    max_count: int,
) -> tuple[int, float, float]:
    """Update `coef` and `residual` in place, to a relative gap of `tol` or to round-off.

    Returns the number of sweeps, the relative gap, and the largest KKT violation in units of its
    round-off.
    """
    size, momentum = len(feature_indices), create_momentum(coef, residual)
    gradient, active, active_count, count = np.empty(size), np.empty(size, np.int64), size, 0
    while True:
        is_complete = count % _CYCLE_LENGTH == 0
        for i in range(size if is_complete else 0):
            active[i] = i
        visited = active[: size if is_complete else active_count]
        _run_sweep(
            matrix, feature_indices, curvatures, arrays, alpha, coef, residual, visited, gradient
        )
        count, rss = count + 1, dot(residual, residual)
        if is_complete or count < _CYCLE_LENGTH or count >= max_count:
            gap, objective, violation = compute_subproblem_gap(coef, gradient, rss, alpha, arrays)
            is_close = gap < _RECOMPUTE_FACTOR * tol * objective or violation < _RECOMPUTE_FACTOR
            if is_close or count >= max_count:
                for i in range(size):
                    gradient[i] = dot_column(matrix, feature_indices[i], residual)
                gap, objective, violation = compute_subproblem_gap(
                    coef, gradient, rss, alpha, arrays
                )
                if gap < tol * objective or violation <= 1.0 or count >= max_count:
                    return count, gap / objective, violation
        if is_complete:
            active_count = ZERO
            for i in range(size):
                active[active_count] = i
                is_nonzero = (coef[i] != 0.0) | (momentum.coef[i] != 0.0)
                active_count += is_nonzero | (abs(gradient[i]) > alpha * arrays.l1_weights[i])
        objective = 0.5 * rss + alpha * compute_total_value(coef, arrays)
        extrapolate_sweep(momentum, coef, residual, objective, curvatures)


@inner_kernel
def _run_sweep(
    matrix: SparseColumns,
    feature_indices: IndexArray,
    curvatures: FloatArray,
    arrays: PenaltyArrays,
    alpha: float,
    coef: FloatArray,
    residual: FloatArray,
    order: IndexArray,
    gradient: FloatArray,
) -> None:
    # The centering of the steps, `offset * sqrt_weights`, is added to the residual at the end.
    offset = 0.0
    for i in order:
        j, old_coef, l1 = feature_indices[i], coef[i], alpha * arrays.l1_weights[i]
        gradient[i] = current = dot_column(matrix, j, residual) + offset * matrix.mean[j]
        if (
            old_coef == 0.0
            and abs(current) - l1 <= arrays.gradient_roundoff * arrays.column_norms[i]
        ):
            continue
        l2, interval = alpha * arrays.l2_weights[i], get_interval(arrays.bounds, i)
        coef[i] = solve_coordinate(
            current + curvatures[i] * old_coef, curvatures[i], l1, l2, interval
        )
        add_column(matrix, j, old_coef - coef[i], residual)
        offset += (coef[i] - old_coef) * matrix.mean[j]
    # Recomputing the offset from the residual keeps round-off from accumulating in its mean.
    if offset != 0.0:
        add_scaled(residual, -dot(residual, matrix.sqrt_weights), matrix.sqrt_weights)
