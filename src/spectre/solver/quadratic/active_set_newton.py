"""The active-set Newton method, which is exact in a few steps whatever the conditioning."""

import numpy as np

from spectre.linalg import cholesky
from spectre.linalg.cholesky import CholeskyFactor
from spectre.linalg.vector_kernels import add_scaled, copy_vector, dot
from spectre.penalties import kernels
from spectre.penalties.bounds import Interval, clip_to_interval, get_interval, is_at_breakpoint
from spectre.penalties.kernels import PenaltyArrays
from spectre.runtime.jit import ONE, ZERO, allocating_kernel, inner_kernel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.cost_model import KERNEL_COST_LIMIT, estimate_cholesky_cost
from spectre.solver.iterate import Iterate, update_gradient

# A round adds this fraction of the support, or this many features. More save rounds, but more of
# them must be removed again.
_ADDED_FRACTION, _MIN_ADDED_COUNT = 0.25, 4
# A gradient of this many round-offs is real, even after an ill-conditioned solve.
_SIGNIFICANT_VIOLATION = 1e5


@allocating_kernel
def synchronize_factor(
    iterate: Iterate, factor: CholeskyFactor, gram: FloatArray, arrays: PenaltyArrays
) -> float:
    """Make the factor's features those that are not at zero or a bound. Return the cost.

    A coefficient whose feature depends on the others is set to zero, and the next step compensates.
    Only descent leaves such a support. Stops early if the cost exceeds `KERNEL_COST_LIMIT`.
    """
    coef, order, bounds = iterate.coef, factor.order, arrays.bounds
    scratch, cost = np.empty(len(coef)), 0.0
    copy_vector(scratch, coef)
    for i in range(factor.size[0] - 1, -1, -1):
        if is_at_breakpoint(coef[order[i]], get_interval(bounds, order[i])):
            cholesky.remove_row(factor, i, scratch)
            cost += (factor.size[0] - i) * factor.size[0]
    old_size = factor.size[0]
    copy_vector(scratch, coef)
    for i in range(old_size):
        scratch[order[i]] = 0.0
    missing, count = np.empty(len(coef), np.int64), 0
    for j in range(len(coef)):
        is_missing = not is_at_breakpoint(scratch[j], get_interval(bounds, j))
        if is_missing and (
            count < 4 or estimate_cholesky_cost(old_size, old_size + count) <= KERNEL_COST_LIMIT
        ):
            missing[count], scratch[j] = j, -coef[j]
            count += 1
        else:
            scratch[j] = 0.0
    cholesky.append_features(factor, gram, arrays.l2_weights, missing[:count], ZERO)
    if (
        factor.size[0] < old_size + count
    ):  # `scratch` becomes the step that zeroes skipped features.
        for i in range(old_size, factor.size[0]):
            scratch[order[i]] = 0.0
        add_scaled(coef, 1.0, scratch)
        cost += update_gradient(iterate, gram, scratch)
    return cost + estimate_cholesky_cost(old_size, old_size + count)


@allocating_kernel
def add_violators(
    iterate: Iterate, factor: CholeskyFactor, gram: FloatArray, arrays: PenaltyArrays, alpha: float
) -> float:
    """Append the worst violators of the KKT conditions to the factor. Return the cost."""
    old_size = factor.size[0]
    violators = np.empty(max(_MIN_ADDED_COUNT, int(_ADDED_FRACTION * old_size)), np.int64)
    count = _find_worst_violators(iterate, gram, arrays, alpha, violators)
    required_count = ONE
    if count and arrays.inverse_min_singular_value > 0.0:
        j = violators[0]
        if arrays.l1_weights[j] + arrays.l2_weights[j] == 0.0:
            # Nothing limits a step along dependent unpenalized features, so round-off must start
            # none.
            threshold = _SIGNIFICANT_VIOLATION * arrays.gradient_roundoff * arrays.column_norms[j]
            required_count *= abs(iterate.negative_gradient[j]) > threshold
    cholesky.append_features(factor, gram, arrays.l2_weights, violators[:count], required_count)
    return estimate_cholesky_cost(old_size, old_size + count)


@allocating_kernel
def _find_worst_violators(
    iterate: Iterate, gram: FloatArray, arrays: PenaltyArrays, alpha: float, out: IndexArray
) -> int:
    """Fill `out` with the features at a breakpoint that would gain most, and return their count."""
    gains, count = np.empty(len(out)), 0
    for j in range(len(iterate.coef)):
        coef, interval = iterate.coef[j], get_interval(arrays.bounds, j)
        l1, l2 = alpha * arrays.l1_weights[j], alpha * arrays.l2_weights[j]
        gradient = kernels.project_gradient(coef, iterate.negative_gradient[j], l1, l2, interval)
        violation = kernels.compute_violation(coef, gradient, l1, l2)
        roundoff = arrays.gradient_roundoff * arrays.column_norms[j]
        if not is_at_breakpoint(coef, interval) or violation <= roundoff:
            continue
        gain = violation * violation / (gram[j, j] + l2)
        if count == len(out) and gain <= gains[count - 1]:
            continue
        count = min(count + 1, len(out))
        i = count - 1
        while i > 0 and gains[i - 1] < gain:
            gains[i], out[i] = gains[i - 1], out[i - 1]
            i -= 1
        gains[i], out[i] = gain, j
    return count


@allocating_kernel
def take_step(
    iterate: Iterate, factor: CholeskyFactor, arrays: PenaltyArrays, alpha: float
) -> float:
    """Move `iterate.coef` to the minimum over the factor's features at fixed signs.

    A coefficient that reaches zero or a bound leaves the factor, and the others continue. If the
    factor has the ridge term of another alpha, the step is inexact, and the next one corrects it.
    Returns the cost, and stops early if that exceeds `KERNEL_COST_LIMIT`.
    """
    (coef, gradient, _), order, size = iterate, factor.order, factor.size[0]
    l1_weights, l2_weights, bounds = arrays.l1_weights, arrays.l2_weights, arrays.bounds
    half_solution, direction = np.empty(size), np.empty(size)
    for i in range(size):
        j = order[i]
        sign = coef[j] if coef[j] != 0.0 else gradient[j]
        l1, l2 = alpha * l1_weights[j], alpha * l2_weights[j]
        half_solution[i] = gradient[j] - kernels.compute_derivative(coef[j], sign, l1, l2)
    cholesky.solve_lower(factor.packed, half_solution, ZERO, size)
    cost = 0.5 * size * size
    while True:
        size = factor.size[0]
        copy_vector(direction[:size], half_solution)
        cholesky.solve_upper(factor.packed, direction, size)
        cost += 0.5 * size * size
        length = 1.0
        for i in range(size):
            j = order[i]
            interval = get_interval(bounds, j)
            max_length, _ = _find_breakpoint(
                coef[j], gradient[j], direction[i], l1_weights[j], interval
            )
            length = min(length, max_length)
        for i in range(size):
            half_solution[i] *= 1.0 - length
        for i in range(size - 1, -1, -1):
            j = order[i]
            interval = get_interval(bounds, j)
            max_length, limit = _find_breakpoint(
                coef[j], gradient[j], direction[i], l1_weights[j], interval
            )
            if max_length <= length:
                coef[j] = limit
                cholesky.remove_row(factor, i, half_solution)
                cost += (size - i) * size
            else:
                coef[j] = clip_to_interval(coef[j] + length * direction[i], interval)
        if length == 1.0 or (cost > KERNEL_COST_LIMIT and length > 0.0):
            return float(cost)


@allocating_kernel
def update_gradient_implicitly(
    iterate: Iterate,
    factor: CholeskyFactor,
    gram: FloatArray,
    arrays: PenaltyArrays,
    alpha: float,
    step: FloatArray,
) -> int:
    """Apply `update_gradient` for a full Newton step, reading only Gram rows outside the factor.

    The Newton equations give the gradient of the features in the factor.
    """
    coef, gradient, rss = iterate
    initial_slope, markers = dot(step, gradient), np.empty(len(coef))
    copy_vector(markers, step)  # Infinity marks a feature in the factor.
    for i in range(factor.size[0]):
        j = factor.order[i]
        sign, l2_weight = coef[j] if coef[j] else gradient[j], arrays.l2_weights[j]
        derivative = kernels.compute_derivative(
            coef[j] - step[j], sign, alpha * arrays.l1_weights[j], alpha * l2_weight
        )
        gradient[j], markers[j] = derivative + factor.alpha[0] * l2_weight * step[j], np.inf
    for j in range(len(coef)):
        if markers[j] != np.inf:
            gradient[j] -= dot(step, gram[j])
    rss[0] -= initial_slope + dot(step, gradient)
    return (len(coef) - int(factor.size[0])) * len(coef)


@inner_kernel
def _find_breakpoint(
    coef: float, gradient: float, direction: float, l1_weight: float, interval: Interval
) -> tuple[float, float]:
    """Return the step length at which `coef` reaches a bound or the L1 kink, and that value."""
    sign = coef if coef != 0.0 else gradient
    limit = interval[1] if direction > 0.0 else interval[0]
    if l1_weight > 0.0 and (direction > 0.0) != (sign > 0.0):
        limit = 0.0
    return abs((limit - coef) / direction) if direction != 0.0 else np.inf, limit
