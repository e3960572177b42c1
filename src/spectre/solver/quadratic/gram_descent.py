"""Coordinate descent on a Gram block."""

from spectre.linalg.vector_kernels import add_four_scaled
from spectre.penalties.bounds import get_interval
from spectre.penalties.kernels import PenaltyArrays, solve_coordinate
from spectre.runtime.jit import ZERO, inner_kernel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.iterate import Iterate


@inner_kernel
def run_sweep(
    iterate: Iterate, gram: FloatArray, arrays: PenaltyArrays, alpha: float, order: IndexArray
) -> int:
    """Minimize over each coefficient in `order`, in place. Return the cost."""
    coef, gradient, rss = iterate
    step_count, rss_decrease = 0, 0.0
    # The steps of features a, b and c are pending. Four are applied to the gradient at once,
    # because memory serves four Gram rows faster than one.
    a = b = c = ZERO
    step_a = step_b = step_c = 0.0
    for j in order:
        old_coef, l1 = coef[j], alpha * arrays.l1_weights[j]
        roundoff = arrays.gradient_roundoff * arrays.column_norms[j]
        if old_coef == 0.0 and abs(gradient[j]) - l1 <= roundoff:
            continue
        current = gradient[j] - (step_a * gram[a, j] + step_b * gram[b, j] + step_c * gram[c, j])
        curvature, l2 = gram[j, j], alpha * arrays.l2_weights[j]
        interval = get_interval(arrays.bounds, j)
        coef[j] = solve_coordinate(current + curvature * old_coef, curvature, l1, l2, interval)
        step = coef[j] - old_coef
        if step == 0.0:
            continue
        rss_decrease += step * (2.0 * current - step * curvature)
        step_count += 1
        if step_count % 4:
            a, b, c, step_a, step_b, step_c = j, a, b, step, step_a, step_b
        else:
            scales = (-step_a, -step_b, -step_c, -step)
            add_four_scaled(gradient, scales, gram[a], gram[b], gram[c], gram[j])
            step_a = step_b = step_c = 0.0
    if step_count % 4:
        scales = (-step_a, -step_b, -step_c, 0.0)
        add_four_scaled(gradient, scales, gram[a], gram[b], gram[c], gram[c])
    rss[0] -= rss_decrease
    return step_count * len(coef)
