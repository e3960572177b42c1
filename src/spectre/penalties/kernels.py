"""The elastic-net penalty of one coefficient, for compiled solvers.

The penalty is `g(w) = l1 |w| + l2 w² / 2` within the bounds, and infinite outside them. The
arguments `l1` and `l2` include the factor alpha, and `gradient` is always the negative gradient of
the loss.
"""

from math import copysign
from typing import Any, NamedTuple

import numpy as np

from spectre.penalties.bounds import Interval, clip_to_interval, get_interval, select_bounds
from spectre.runtime.jit import inner_kernel, shared_kernel
from spectre.runtime.types import EPS, FloatArray, IndexArray

# The round-off in one gradient element, as a fraction of its largest possible magnitude.
GRADIENT_ROUNDOFF = 16 * EPS


class PenaltyArrays(NamedTuple):
    """The penalty at `alpha = 1` and the gradient's scales, as a tuple that numba can cache."""

    l1_weights: FloatArray
    l2_weights: FloatArray
    bounds: FloatArray
    column_norms: FloatArray
    gradient_roundoff: float
    """The round-off in the gradient of a feature of norm 1."""
    inverse_min_singular_value: float
    """That of the standardized unpenalized features, or 0 if there are none."""

    def select_features(self, feature_indices: IndexArray) -> PenaltyArrays:
        return PenaltyArrays(
            self.l1_weights[feature_indices],
            self.l2_weights[feature_indices],
            select_bounds(self.bounds, feature_indices),
            self.column_norms[feature_indices],
            *self[4:],
        )


class GapTerms(NamedTuple):
    """The penalty's part of a certificate, for one fit or as arrays over fits."""

    value: Any
    dual_scale: Any
    """The largest `t ≤ 1` at which `t * gradient` is within every L1 weight."""
    scaled_gap: Any
    """The penalty term of the gap for the dual point scaled by `dual_scale`."""
    unscaled_gap: Any
    """The penalty term for the unscaled dual point; infinite where that is infeasible."""
    projection_norm: Any
    """A bound on the norm of the residual's projection onto the unpenalized features."""
    max_violation: Any
    """The largest violation of the KKT conditions, in units of its round-off."""


@shared_kernel
def scale_roundoff(arrays: PenaltyArrays, y_squared_norm: float) -> PenaltyArrays:
    """Convert `arrays` from a target of norm 1 to one of the given squared norm."""
    l1_weights, l2_weights, bounds, column_norms, roundoff, inverse_singular_value = arrays
    roundoff *= y_squared_norm**0.5
    return PenaltyArrays(
        l1_weights, l2_weights, bounds, column_norms, roundoff, inverse_singular_value
    )


@inner_kernel
def compute_value(coef: float, l1: float, l2: float) -> float:
    return l1 * abs(coef) + 0.5 * l2 * coef * coef


@inner_kernel
def compute_total_value(coef: FloatArray, arrays: PenaltyArrays) -> float:
    """Return the penalty of feasible coefficients at `alpha = 1`."""
    value = 0.0
    for j in range(len(coef)):
        value += compute_value(coef[j], arrays.l1_weights[j], arrays.l2_weights[j])
    return value


@inner_kernel
def compute_change(coef: float, step: float, l1: float, l2: float) -> float:
    """Return `g(coef + step) − g(coef)`, without cancellation."""
    growth = step * (2.0 * coef + step)
    return growth * (l1 / (abs(coef) + abs(coef + step)) + 0.5 * l2) if growth != 0.0 else 0.0


@inner_kernel
def compute_derivative(coef: float, sign: float, l1: float, l2: float) -> float:
    """Return `g′(coef)` on the side of zero that has the sign of `sign`."""
    return copysign(l1, sign) + l2 * coef


@inner_kernel
def solve_coordinate(
    linear_term: float, curvature: float, l1: float, l2: float, interval: Interval
) -> float:
    """Return the `w` that minimizes `curvature w² / 2 − linear_term w + g(w)`."""
    excess = abs(linear_term) - l1
    if excess > 0.0:
        return clip_to_interval(copysign(excess, linear_term) / (curvature + l2), interval)
    return 0.0


@inner_kernel
def project_gradient(
    coef: float, gradient: float, l1: float, l2: float, interval: Interval
) -> float:
    """Return `gradient` minus the Lagrange multiplier of the bound that is active at `coef`.

    The multiplier adds nothing to the gap, so functions that take the result need no bounds.
    """
    subgradient = compute_derivative(coef, coef, l1, l2) if coef != 0.0 else 0.0
    if coef >= interval[1]:
        gradient = min(gradient, subgradient)
    return max(gradient, subgradient) if coef <= interval[0] else gradient


@inner_kernel
def compute_violation(coef: float, gradient: float, l1: float, l2: float) -> float:
    """Return the distance of `gradient` from the subdifferential of `g`; negative inside it."""
    if coef == 0.0:
        return abs(gradient) - l1
    return abs(gradient - compute_derivative(coef, coef, l1, l2))


@inner_kernel
def compute_penalty_change(
    coef: FloatArray, step: FloatArray, arrays: PenaltyArrays, alpha: float
) -> float:
    """Return the penalty at `coef + step` minus that at `coef`, without cancellation."""
    change = 0.0
    for j in range(len(coef)):
        lower, upper = get_interval(arrays.bounds, j)
        if not lower <= coef[j] + step[j] <= upper:
            return np.inf
        change += compute_change(coef[j], step[j], arrays.l1_weights[j], arrays.l2_weights[j])
    return alpha * change


@inner_kernel
def compute_fenchel_gap(coef: float, gradient: float, l1: float, l2: float) -> float:
    """Return `g(coef) + g*(gradient) − coef gradient`, as a sum of terms that cannot cancel.

    With `l2 = 0`, `g*` is finite only for `|gradient| ≤ l1`, which the caller ensures.
    """
    l1_part = min(max(gradient, -l1), l1) if l2 > 0.0 else gradient
    ridge_gap = (gradient - l1_part - l2 * coef) ** 2 / (2.0 * l2) if l2 > 0.0 else 0.0
    return abs(l1 * abs(coef) - l1_part * coef) + ridge_gap


@inner_kernel
def compute_projection_norm(
    coef: float, gradient: float, interval: Interval, column_norm: float, roundoff: float
) -> float:
    """Return the norm of the residual's projection onto an unpenalized feature, less round-off."""
    gradient = project_gradient(coef, gradient, 0.0, 0.0, interval)
    return max(abs(gradient) / column_norm - roundoff, 0.0) if column_norm > 0.0 else 0.0


@inner_kernel
def compute_gap_terms(
    coef: FloatArray, gradient: FloatArray, alpha: float, arrays: PenaltyArrays
) -> GapTerms:
    """Evaluate `Σⱼ g(wⱼ) + g*(t cⱼ) − t cⱼ wⱼ`, with `c = gradient`, at two dual scales `t`.

    An excess of `|cⱼ|` over its L1 weight counts as zero if it is within the round-off of `cⱼ`.
    Otherwise one feature on a far larger scale than alpha would make every gap infinite.

    Unpenalized features require `cⱼ = 0`, so the dual point is the residual minus its projection
    onto them. That changes each other `cⱼ` by at most `projection_norm` times its column norm.
    """
    l1_weights, l2_weights, bounds, column_norms, roundoff, inverse_singular_value = arrays
    projection_norm = 0.0
    for j in range(len(coef) if inverse_singular_value > 0.0 else 0):
        if l1_weights[j] == 0.0 and l2_weights[j] == 0.0:
            arguments = get_interval(bounds, j), column_norms[j], roundoff
            projection_norm += compute_projection_norm(coef[j], gradient[j], *arguments) ** 2
    projection_norm = inverse_singular_value * np.sqrt(projection_norm)
    dual_scale, unscaled_gap, value, inner_product = 1.0, 0.0, 0.0, 0.0
    projection_gap, max_violation = 0.0, 0.0
    for j in range(len(coef)):
        w, c, l1 = coef[j], gradient[j], alpha * l1_weights[j]
        shift = projection_norm * column_norms[j] if projection_norm > 0.0 else 0.0
        if w == 0.0 and abs(c) + shift <= l1:
            continue
        l2, tolerance = alpha * l2_weights[j], roundoff * column_norms[j]
        interval = get_interval(bounds, j)
        c = project_gradient(w, c, l1, l2, interval)
        violation = compute_violation(w, c, l1, l2)
        if violation > max_violation * tolerance:
            max_violation = violation / tolerance
        if (l1 == 0.0 and l2 == 0.0) or interval[0] == interval[1]:
            continue
        c += np.copysign(shift, c)
        value += compute_value(w, l1, l2)
        inner_product += c * w
        projection_gap += 2.0 * shift * abs(w)
        gap, violation = compute_fenchel_gap(w, c, l1, l2), violation + shift
        unscaled_gap += gap if violation > tolerance else min(gap, abs(w) * violation)
        if abs(c) - tolerance > l1:
            dual_scale = min(dual_scale, l1 / (abs(c) - tolerance))
            if l2 == 0.0:
                unscaled_gap = np.inf
    scaled_gap = abs(value - dual_scale * inner_product) + projection_gap
    return GapTerms(
        value, dual_scale, scaled_gap, unscaled_gap + projection_gap, projection_norm, max_violation
    )
