"""`entry_order` for one output on data so small that Python overhead would dominate.

The whole path runs in one kernel, which releases the GIL, and each alpha is solved to round-off. A
feature's gradient is recomputed only once the residual has moved enough for it to enter.
"""

import numpy as np

from spectre.linalg.vector_kernels import add_scaled, copy_vector, dot
from spectre.penalties.bounds import get_interval
from spectre.penalties.kernels import PenaltyArrays, project_gradient, scale_roundoff
from spectre.runtime.jit import kernel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.entry_order import TIE_TOLERANCE
from spectre.solver.iterate import Iterate
from spectre.solver.problem import PenalizedProblem
from spectre.solver.quadratic.hybrid import SolverState, solve_alphas


def find_first_entries(
    problem: PenalizedProblem,
    XT: FloatArray,
    mean: FloatArray,
    sqrt_weights: FloatArray,
    target: FloatArray,
    alphas: FloatArray,
    count: int,
) -> IndexArray | None:
    """Return the first `count` features or fewer; or None if the working set overflows.

    The model of `problem` must be that of `sqrt_weights * (XT.T − mean)` and `target`.
    """
    statistics = problem.model.statistics
    arrays = problem.penalty.pack_kernel_arrays(statistics.x_squared_norms, 0.0)
    arrays = scale_roundoff(arrays, statistics.y_squared_norms.item())
    state = SolverState.create_zero(capacity=min(len(XT), 8 * count + 64))
    entries, gradient_bounds = np.empty(count, np.int64), np.abs(statistics.xy_products[0])
    count = _trace_path(
        state, XT, mean, sqrt_weights, target, gradient_bounds, arrays, alphas, entries
    )
    return entries[:count] if count >= 0 else None


@kernel
def _trace_path(
    state: SolverState,
    XT: FloatArray,
    mean: FloatArray,
    sqrt_weights: FloatArray,
    target: FloatArray,
    gradient_bounds: FloatArray,
    arrays: PenaltyArrays,
    alphas: FloatArray,
    entries: IndexArray,
) -> int:
    """Fill `entries`, and return their count, or -1 if the working set overflows.

    `gradient_bounds` bounds the gradient's magnitude for each feature outside the working set.
    """
    (coef, gradient, rss), row_count = state.iterate, len(sqrt_weights)
    capacity, roundoff = len(coef), arrays.gradient_roundoff
    features, has_entered = np.empty(capacity, np.int64), np.empty(capacity, np.bool_)
    columns, gram = np.empty((capacity, row_count)), np.empty((capacity, capacity))
    l1_weights, l2_weights, norms = np.empty(capacity), np.empty(capacity), np.empty(capacity)
    bounds, out, alpha = np.empty((capacity, 2)), np.empty(capacity), np.empty(1)
    residual, change, weighted = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    copy_vector(residual, target)
    # `upper_alpha` is the last alpha that is complete. At `lower_alpha`, if not 0, too many
    # entered.
    size, count, alpha_index = 0, 0, 0
    upper_alpha, lower_alpha, alpha[0] = alphas[0], 0.0, alphas[0]
    while True:
        if size:
            iterate = Iterate(coef[:size], gradient[:size], rss)
            subset = PenaltyArrays(
                l1_weights[:size], l2_weights[:size], bounds[:size], norms[:size], roundoff, 0.0
            )
            state.counters[0].alpha = 0.0
            substate = SolverState(iterate, state.previous, state.factor, state.counters)
            # `size > 0` is true, but a literal would compile `solve_alphas` a second time.
            while not solve_alphas(
                substate, gram, size > 0, subset, alpha, 0.0, out[:size].reshape(1, size)
            ):
                pass
        copy_vector(change, residual)
        copy_vector(residual, target)
        for i in range(size):
            add_scaled(residual, -coef[i], columns[i])
        add_scaled(change, -1.0, residual)
        distance, rss[0], old_size = np.sqrt(dot(change, change)), dot(residual, residual), size
        for i in range(row_count):
            weighted[i] = sqrt_weights[i] * residual[i]
        weighted_sum = dot(sqrt_weights, residual)
        for j in range(len(gradient_bounds)):
            norm, threshold = arrays.column_norms[j], alpha[0] * arrays.l1_weights[j]
            gradient_bounds[j] += distance * norm
            if gradient_bounds[j] <= threshold:
                continue
            value = dot(weighted, XT[j]) - mean[j] * weighted_sum
            interval = get_interval(arrays.bounds, j)
            gradient_bounds[j] = abs(project_gradient(0.0, value, 0.0, 0.0, interval))
            if gradient_bounds[j] <= threshold + roundoff * norm or not norm:
                continue
            if size == capacity:
                return -1
            features[size], has_entered[size], gradient[size] = j, False, value
            l1_weights[size], l2_weights[size] = arrays.l1_weights[j], arrays.l2_weights[j]
            bounds[size, 0], bounds[size, 1] = interval
            norms[size], gradient_bounds[j] = norm, -np.inf
            for i in range(row_count):
                columns[size, i] = sqrt_weights[i] * (XT[j, i] - mean[j])
            for i in range(size + 1):
                gram[size, i] = gram[i, size] = dot(columns[size], columns[i])
            size += 1
        if size > old_size:
            continue
        new_count = 0
        for i in range(size):
            new_count += coef[i] != 0.0 and not has_entered[i]
        if count + new_count > len(entries) and alpha[0] < (1.0 - TIE_TOLERANCE) * upper_alpha:
            lower_alpha = alpha[0]
        else:
            upper_alpha = alpha[0]
            for i in range(size):
                if coef[i] != 0.0 and not has_entered[i] and count < len(entries):
                    entries[count], has_entered[i] = features[i], True
                    count += 1
            if upper_alpha == alphas[alpha_index]:
                alpha_index, lower_alpha = alpha_index + 1, 0.0
            elif lower_alpha >= upper_alpha:
                lower_alpha = 0.0
            if count == len(entries) or alpha_index == len(alphas):
                return count
        if lower_alpha == 0.0:
            alpha[0] = alphas[alpha_index]
        elif lower_alpha < (1.0 - TIE_TOLERANCE) * upper_alpha:
            alpha[0] = (upper_alpha + lower_alpha) / 2
        else:
            alpha[0] = lower_alpha
