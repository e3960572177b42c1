"""The minimization over the norms of all groups, with their directions fixed.

Descent leaves errors in both, and the gap is of first order in the first but of second order in the
second. So a few sweeps and this step, a non-negative lasso in G variables, replace many sweeps.
"""

import numpy as np

from spectre.penalties.bounds import clip_to_bounds, get_interval
from spectre.penalties.group_kernels import (
    GroupArrays,
    compute_squared_norm,
    get_weights,
    threshold_gradient,
)
from spectre.penalties.kernels import PenaltyArrays
from spectre.runtime.jit import kernel
from spectre.runtime.types import FloatArray
from spectre.solver.groups.hessian import GroupHessian
from spectre.solver.iterate import Iterate
from spectre.solver.quadratic.hybrid import solve_to_tolerance

# A zero group is a variable too if its gradient is this fraction of its threshold.
_ENTRY_FRACTION = 0.98
# The fraction of the tolerance that the norms may use, which leaves the rest to the directions.
_TOL_FRACTION = 0.4
# This fraction of a typical curvature keeps a direction in the Hessian's null space solvable.
_DAMPING = 1e-13


def minimize_over_norms(
    iterate: Iterate, hessian: GroupHessian, alpha: float, tol: float, arrays: GroupArrays
) -> Iterate:
    directions, table = np.zeros(iterate.coef.shape), np.zeros((5, len(arrays.norm_weights)))
    _find_directions(iterate, alpha, arrays, directions, table)
    groups = table[-1].nonzero()[0]
    norms, slopes, l1_weights, max_norms, squared_scales = table.take(groups, axis=1)
    gram = hessian.compute_radial_gram(directions, arrays.starts, groups)
    gram.flat[:: len(gram) + 1] += _DAMPING * squared_scales
    bounds = np.column_stack([np.zeros(len(groups)), max_norms])
    l2_weights = alpha * arrays.l2_weights[groups]
    lasso = PenaltyArrays(l1_weights, l2_weights, bounds, np.sqrt(squared_scales), *arrays[6:])
    start = Iterate(norms, slopes, iterate.rss.copy())
    table[0, groups] = solve_to_tolerance(start, gram, lasso, _TOL_FRACTION * tol)
    coef = directions * table[0].repeat(arrays.starts[1:] - arrays.starts[:-1]) + 0.0
    return iterate.move_to(clip_to_bounds(coef, arrays.bounds), hessian.multiply_rows)


@kernel
def _find_directions(
    iterate: Iterate, alpha: float, arrays: GroupArrays, directions: FloatArray, table: FloatArray
) -> None:
    """Fill in each group's unit direction, which is zero if it is fixed, and its part of `table`.

    The rows are its norm, and along its direction the negative gradient, the L1 weight, the largest
    feasible norm and the curvature that uncorrelated features would have.
    """
    coef, gradient, _ = iterate
    for group in range(len(arrays.norm_weights)):
        start, stop = arrays.starts[group], arrays.starts[group + 1]
        weight, l1, _ = get_weights(arrays, group, alpha)
        norm = np.sqrt(compute_squared_norm(coef, start, stop))
        for j in range(start, stop):
            for i in range(len(coef)):
                excess = threshold_gradient(gradient[i, j], l1, arrays.bounds, j)
                directions[i, j] = coef[i, j] if norm > 0.0 else excess
        length = np.sqrt(compute_squared_norm(directions, start, stop))
        factor = 1.0 / length if norm > 0.0 or length > _ENTRY_FRACTION * weight else 0.0
        slope, max_norm, squared_scale = 0.0, np.inf, 0.0
        for j in range(start, stop):
            lower, upper = get_interval(arrays.bounds, j)
            for i in range(len(coef)):
                unit = directions[i, j] = factor * directions[i, j]
                slope, weight = slope + unit * gradient[i, j], weight + l1 * abs(unit)
                squared_scale += (unit * arrays.column_norms[j]) ** 2
                if len(arrays.bounds) and unit != 0.0:
                    max_norm = min(max_norm, (upper if unit > 0.0 else lower) / unit)
        table[0, group], table[1, group], table[2, group] = norm, slope, weight
        table[3, group], table[4, group] = max(max_norm, norm), squared_scale
