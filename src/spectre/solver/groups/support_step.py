"""A Newton step on the selected groups by conjugate gradients, which need only products with `H`.

It takes about the square root of the steps of descent. On the support, a group `w = ‖w‖ u` adds
`(l2 + t) I − t u uᵀ` to the Hessian, with `t = weight / ‖w‖`.
"""

import numpy as np

from spectre.penalties.bounds import clip_to_bounds, is_interior
from spectre.penalties.group_kernels import GroupArrays
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import FloatArray
from spectre.solver.groups.convergence import measure_error
from spectre.solver.groups.hessian import GroupHessian
from spectre.solver.iterate import Iterate

# A step ends once it has reduced the gradient by this factor.
_REDUCTION = 1e-2
_STEP_LENGTHS = (0.4 ** np.arange(8)).tolist()


def take_support_step(
    iterate: Iterate, hessian: GroupHessian, alpha: float, arrays: GroupArrays, max_count: int
) -> tuple[Iterate, int]:
    """Return a better point if one is found, and the number of products, at most `max_count`."""
    coef, starts, sizes = iterate.coef, arrays.starts[:-1], np.diff(arrays.starts)

    def sum_groups(values: FloatArray) -> FloatArray:
        return np.add.reduceat(values.sum(axis=0), starts).repeat(sizes)

    weights, l1, l2 = (
        alpha * array.repeat(sizes)
        for array in (arrays.norm_weights, arrays.l1_weights, arrays.l2_weights)
    )
    norms = np.sqrt(sum_groups(coef * coef))
    is_free = (norms > 0) & ((coef != 0) | (l1 == 0)) & is_interior(coef, arrays.bounds)
    norms[norms == 0] = np.inf
    units, tangents, diagonal = coef / norms, weights / norms, hessian.compute_diagonal() + l2
    ridge, radial = tangents + l2, tangents * units
    # The preconditioner replaces `H` by its diagonal, and is inverted by Sherman and Morrison.
    inverse = is_free / (diagonal + tangents)
    divisors = sum_groups(units * units * np.where(is_free, diagonal * inverse, 1.0)) + 1e-300
    scaled_units = units * inverse
    corrections = tangents * scaled_units / divisors

    gradient = iterate.negative_gradient - ridge * coef - l1 * np.sign(coef)
    step, direction, last_energy, limit = np.zeros(coef.shape), np.zeros(coef.shape), np.inf, 0.0
    count = 0
    while count < max_count:
        raise_if_cancelled()
        scaled = inverse * gradient + corrections * sum_groups(scaled_units * gradient)
        energy = np.vdot(scaled, gradient)
        if not energy > (limit := limit or _REDUCTION**2 * energy):
            break
        direction, last_energy = scaled + energy / last_energy * direction, energy
        product = hessian.multiply_rows(direction) + ridge * direction
        count += 1
        product -= radial * sum_groups(units * direction)
        if not (curvature := np.vdot(direction, product)) > 0:
            break
        step += energy / curvature * direction
        gradient -= energy / curvature * product

    objective = measure_error(iterate, alpha, 0.0, arrays)[1]
    for length in _STEP_LENGTHS:
        target = clip_to_bounds(coef + length * step, arrays.bounds)
        # Groups and coefficients stop at zero, where their penalty has no derivative.
        target[(weights * sum_groups(target * units) < 0) | (l1 * target * coef < 0)] = 0.0
        candidate = iterate.move_to(target, hessian.multiply_rows)
        if measure_error(candidate, alpha, 0.0, arrays)[1] <= objective:
            return candidate, count
    return iterate, count
