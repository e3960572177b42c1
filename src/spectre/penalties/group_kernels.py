"""The sparse-group penalty, for compiled solvers.

A group has the penalty `g(w) = weight ‖w‖₂ + l1 ‖w‖₁ + l2 ‖w‖₂² / 2` within its bounds. Arrays have
the shape (k, s) and are in standardized units, and a group is a range of their columns. As in
`kernels`, `gradient` is the negative gradient of the loss.
"""

from math import copysign
from typing import NamedTuple

import numpy as np

from spectre.penalties.bounds import clip_to_interval, get_interval
from spectre.penalties.kernels import (
    GapTerms,
    compute_change,
    compute_fenchel_gap,
    compute_projection_norm,
    compute_violation,
    project_gradient,
)
from spectre.runtime.jit import ZERO, allocating_kernel, inner_kernel, kernel
from spectre.runtime.types import EPS, FloatArray, IndexArray

# Newton's method for one scalar converges monotonically, in far fewer iterations than this.
_MAX_ITERATIONS = 100


class GroupArrays(NamedTuple):
    """The penalty of G groups at `alpha = 1`. The last four fields are as in `PenaltyArrays`."""

    starts: IndexArray
    """(G + 1,): the first column of each group."""
    norm_weights: FloatArray
    """(G,), as are the next two. It is zero only for an unpenalized feature."""
    l1_weights: FloatArray
    l2_weights: FloatArray
    bounds: FloatArray
    column_norms: FloatArray
    gradient_roundoff: float
    inverse_min_singular_value: float


@inner_kernel
def get_weights(arrays: GroupArrays, group: int, alpha: float) -> tuple[float, float, float]:
    weight, l1 = alpha * arrays.norm_weights[group], alpha * arrays.l1_weights[group]
    return weight, l1, alpha * arrays.l2_weights[group]


@inner_kernel
def compute_squared_norm(values: FloatArray, start: int, stop: int) -> float:
    total = 0.0
    for i in range(len(values)):
        for j in range(start, stop):
            total += values[i, np.uint64(j)] ** 2
    return total


@inner_kernel
def threshold_gradient(gradient: float, l1: float, bounds: FloatArray, j: int) -> float:
    """Return the part of `gradient` that the L1 term and the bounds leave at a zero coefficient."""
    gradient = project_gradient(0.0, gradient, 0.0, 0.0, get_interval(bounds, j))
    return copysign(max(abs(gradient) - l1, 0.0), gradient)


@inner_kernel
def can_leave_zero(gradient: FloatArray, group: int, alpha: float, arrays: GroupArrays) -> bool:
    """Return whether `group`, at zero, violates its KKT condition by more than round-off."""
    (weight, l1, _), total = get_weights(arrays, group, alpha), 0.0
    for j in range(arrays.starts[group], arrays.starts[group + 1]):
        threshold = l1 + arrays.gradient_roundoff * arrays.column_norms[j]
        for i in range(len(gradient)):
            total += threshold_gradient(gradient[i, j], threshold, arrays.bounds, j) ** 2
    return total > weight * weight


@inner_kernel
def _compute_entry_alpha(magnitudes: FloatArray, count: int, weight: float, l1: float) -> float:
    """Solve `‖max(magnitudes[:count] − alpha l1, 0)‖ = alpha weight` for alpha: the dual norm."""
    alpha = 0.0
    for _ in range(_MAX_ITERATIONS):
        total = squared_norm = 0.0
        for i in range(count):
            excess = max(magnitudes[i] - alpha * l1, 0.0)
            total, squared_norm = total + excess, squared_norm + excess * excess
        if not squared_norm > 0.0:
            return alpha + squared_norm
        norm = np.sqrt(squared_norm)
        step = (norm - alpha * weight) / (weight + l1 * total / norm)
        alpha += step
        if l1 == 0.0 or step <= EPS * alpha:
            break
    return alpha


@kernel
def compute_entry_alphas(
    gradients: FloatArray, starts: IndexArray, norm_weights: FloatArray, l1_weights: FloatArray
) -> FloatArray:
    """Return the alpha (m, G) at which each group leaves zero, for `gradients` (m, k, s).

    An unpenalized feature gets the norm of its gradient.
    """
    alphas = np.empty((len(gradients), len(norm_weights)))
    magnitudes = np.empty(gradients.shape[1] * gradients.shape[2])
    for fit in range(len(gradients)):
        for group in range(len(norm_weights)):
            count, weight = 0, norm_weights[group] if norm_weights[group] > 0.0 else 1.0
            for j in range(starts[group], starts[group + 1]):
                for i in range(gradients.shape[1]):
                    magnitudes[count] = abs(gradients[fit, i, j])
                    count += 1
            alphas[fit, group] = _compute_entry_alpha(magnitudes, count, weight, l1_weights[group])
    return alphas


@inner_kernel
def solve_ridge_weight(
    linear: FloatArray,
    curvatures: FloatArray,
    size: int,
    weight: float,
    l2: float,
    norm: float,
) -> float:
    """Minimize `Σ curvatures w² / 2 − linear w + weight ‖w‖ + l2 ‖w‖² / 2` over `size` columns.

    The solution is `linear / (curvatures + ridge)`, and this returns that `ridge`, which is
    `l2 + weight / ‖w‖`. It solves `1 / ‖w(η) / η‖ = 1`, which is concave in the norm `η`, by
    Newton's method from `norm`.
    """
    if weight == 0.0:
        return l2
    max_curvature = 0.0
    for j in range(size):
        max_curvature = max(max_curvature, curvatures[j])
    min_norm = (np.sqrt(compute_squared_norm(linear, ZERO, size)) - weight) / (max_curvature + l2)
    if not min_norm > 0.0:
        return np.inf
    norm = max(norm, min_norm) if size > 1 else min_norm
    for _ in range(_MAX_ITERATIONS if size > 1 else 0):
        total = slope = 0.0
        for j in range(size):
            inverse, square = 1.0 / ((curvatures[j] + l2) * norm + weight), 0.0
            for i in range(len(linear)):
                square += (linear[i, j] * inverse) ** 2
            total, slope = total + square, slope + square * inverse * (curvatures[j] + l2)
        step = total * (np.sqrt(total) - 1.0) / slope
        norm = max(norm + step, min_norm)
        if abs(step) <= 1e-8 * norm or abs(total - 1.0) <= 4 * EPS:  # The error is its square.
            break
    return l2 + weight / norm


@inner_kernel
def solve_diagonal_group(
    linear: FloatArray, curvatures: FloatArray, group: int, alpha: float, arrays: GroupArrays
) -> None:
    """Replace the first columns of `linear` by the minimizer of `Σ curvatures w²/2 − linear w + g`.

    It is `clip(threshold(linear) / (curvatures + l2 + weight / η))`, where `η` is its own norm.
    Bisection finds `η` if a bound is active.
    """
    start, size = arrays.starts[group], arrays.starts[group + 1] - arrays.starts[group]
    (weight, l1, l2), bounds = get_weights(arrays, group, alpha), arrays.bounds
    for j in range(size if l1 > 0.0 or len(bounds) else 0):
        for i in range(len(linear)):
            linear[i, j] = threshold_gradient(linear[i, j], l1, bounds, start + j)
    ridge = solve_ridge_weight(linear, curvatures, size, weight, l2, 0.0)
    low, high = 0.0, weight / (ridge - l2) if len(bounds) else 0.0
    norm = high
    while low < norm <= high < np.inf:
        squared_norm, is_clipped = 0.0, False
        for j in range(size):
            for i in range(len(linear)):
                unclipped = linear[i, j] / (curvatures[j] + ridge)
                coef = clip_to_interval(unclipped, get_interval(bounds, start + j))
                squared_norm, is_clipped = squared_norm + coef**2, is_clipped or coef != unclipped
        if (norm == high and not is_clipped) or high - low < 1e-15 * high:
            break
        low, high = (norm, high) if squared_norm > norm * norm else (low, norm)
        norm = (low + high) / 2
        ridge = l2 + weight / norm
    for j in range(size):
        divisor, interval = curvatures[j] + ridge, get_interval(bounds, start + j)
        inverse = 1.0 / divisor
        for i in range(len(linear)):
            coef = linear[i, j] * inverse
            linear[i, j] = clip_to_interval(coef, interval) if coef != 0.0 else 0.0


@inner_kernel
def compute_penalty_change(
    coef: FloatArray, step: FloatArray, alpha: float, arrays: GroupArrays
) -> float:
    """Return the penalty at `coef + step` minus that at `coef`, without cancellation."""
    change = 0.0
    for group in range(len(arrays.norm_weights)):
        (weight, l1, l2), squared_norm, growth = get_weights(arrays, group, alpha), 0.0, 0.0
        for j in range(arrays.starts[group], arrays.starts[group + 1]):
            lower, upper = get_interval(arrays.bounds, j)
            for i in range(len(coef)):
                old, new = coef[i, j], coef[i, j] + step[i, j]
                if not lower <= new <= upper:
                    return np.inf
                squared_norm, growth = squared_norm + old * old, growth + step[i, j] * (old + new)
                if l1 > 0.0:
                    change += compute_change(old, step[i, j], l1, 0.0)
        if growth != 0.0:
            norm_sum = np.sqrt(squared_norm) + np.sqrt(max(squared_norm + growth, 0.0))
            change += growth * (weight / norm_sum + 0.5 * l2)
    return change


@allocating_kernel
def compute_gap_terms(
    coef: FloatArray, gradient: FloatArray, alpha: float, arrays: GroupArrays
) -> GapTerms:
    """Evaluate `kernels.compute_gap_terms` for groups.

    The gradient `c` is the sum of a part within the L1 weight and an excess `z`. A group's gap is
    that of the L1 term, that of the two norms `‖w‖` and `‖z‖`, and `‖z‖ ‖w‖ − z·w` for their angle.
    """
    starts, bounds, column_norms = arrays.starts, arrays.bounds, arrays.column_norms
    roundoff, squared_projection = arrays.gradient_roundoff, 0.0
    for group in range(len(starts) - 1 if arrays.inverse_min_singular_value > 0.0 else 0):
        j = starts[group]
        for i in range(len(coef) if arrays.norm_weights[group] == 0.0 else 0):
            interval = get_interval(bounds, j)
            squared_projection += (
                compute_projection_norm(
                    coef[i, j], gradient[i, j], interval, column_norms[j], roundoff
                )
                ** 2
            )
    projection_norm = arrays.inverse_min_singular_value * np.sqrt(squared_projection)
    dual_scale, unscaled_gap, value, inner_product = 1.0, 0.0, 0.0, 0.0
    projection_gap, max_violation = 0.0, 0.0
    magnitudes, excesses = np.empty(coef.size), np.empty(coef.size)
    for group in range(len(starts) - 1):
        start, stop, (weight, l1, l2) = (
            starts[group],
            starts[group + 1],
            get_weights(arrays, group, alpha),
        )
        norm = np.sqrt(compute_squared_norm(coef, start, stop))
        is_plain_zero = norm == 0.0 and projection_norm == 0.0
        if is_plain_zero and compute_squared_norm(gradient, start, stop) <= (weight + l1) ** 2:
            continue
        ridge = l2 + weight / norm if norm > 0.0 else 0.0
        count, gap, roundoff_gap, squared_excess, squared_resolved = 0, 0.0, 0.0, 0.0, 0.0
        is_roundoff = True
        for j in range(start, stop):
            tolerance, shift = roundoff * column_norms[j], projection_norm * column_norms[j]
            interval = get_interval(bounds, j)
            for i in range(len(coef)):
                w = coef[i, j]
                c = project_gradient(w, gradient[i, j], l1, ridge, interval)
                if norm > 0.0 or weight == 0.0:
                    violation = compute_violation(w, c, l1, ridge)
                    if violation > max_violation * tolerance:
                        max_violation = violation / tolerance
                    is_roundoff &= violation + shift <= tolerance
                    roundoff_gap += abs(w) * (violation + shift)
                if weight == 0.0:
                    continue
                c += copysign(shift, c)
                excess = max(abs(c) - l1, 0.0)
                magnitudes[count], excesses[count] = abs(c) - tolerance, copysign(excess, c)
                count, squared_excess = count + 1, squared_excess + excess * excess
                squared_resolved += max(excess - tolerance, 0.0) ** 2
                gap += abs(l1 * abs(w) - min(max(c, -l1), l1) * w)
                value, inner_product = value + l1 * abs(w), inner_product + c * w
                projection_gap += 2.0 * shift * abs(w)
        excess_norm, resolved_norm = np.sqrt(squared_excess), np.sqrt(squared_resolved)
        if norm == 0.0 and excess_norm > weight:
            violation = (excess_norm - weight) / (excess_norm - resolved_norm)
            max_violation, is_roundoff = max(max_violation, violation), resolved_norm <= weight
        value += weight * norm + 0.5 * l2 * norm * norm
        gap += compute_fenchel_gap(norm, excess_norm, weight, l2)
        if norm > 0.0 and excess_norm > 0.0:
            index, squared_distance, ratio = 0, 0.0, excess_norm / norm
            for j in range(start, stop):
                for i in range(len(coef)):
                    squared_distance += (excesses[index] - ratio * coef[i, j]) ** 2
                    index += 1
            gap += 0.5 * squared_distance / ratio
        unscaled_gap += min(gap, roundoff_gap) if is_roundoff else gap
        if not resolved_norm <= weight:
            dual_scale = min(dual_scale, 1.0 / _compute_entry_alpha(magnitudes, count, weight, l1))
            if l2 == 0.0:
                unscaled_gap = np.inf
    scaled_gap = abs(value - dual_scale * inner_product) + projection_gap
    return GapTerms(
        value, dual_scale, scaled_gap, unscaled_gap + projection_gap, projection_norm, max_violation
    )
