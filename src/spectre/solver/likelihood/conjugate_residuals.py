"""A Newton step on the current support of a row model, by the conjugate residual method.

Where descent is slow, this needs about the square root of its sweeps. Unlike conjugate gradients,
it minimizes the gradient, to which the duality gap of a lasso is proportional.
"""

import numpy as np

from spectre.linalg.vector_kernels import add_scaled, copy_vector, dot
from spectre.penalties.bounds import get_interval, is_at_breakpoint
from spectre.penalties.kernels import PenaltyArrays, compute_derivative, compute_penalty_change
from spectre.runtime.jit import allocating_kernel, inner_kernel
from spectre.runtime.types import FloatArray
from spectre.solver.acceleration import project_coef
from spectre.solver.likelihood import row_quadratic
from spectre.solver.likelihood.row_quadratic import RowModelArrays

# A projected step that does not lower the objective is shortened by this factor, this many times.
_BACKTRACKING_FACTOR, _MAX_BACKTRACKS = 0.4, 3


@allocating_kernel
def take_step(
    model: RowModelArrays,
    arrays: PenaltyArrays,
    alpha: float,
    coef: FloatArray,
    change: FloatArray,
    scratch: FloatArray,
    reduction: float,
    max_count: int,
) -> tuple[int, bool]:
    """Move `coef` and `change` until the gradient on the support has shrunk by `reduction`.

    Returns the number of products, at most `max_count`, and whether the full step was taken.
    """
    vectors, extra = np.empty((7, len(coef))), np.empty(change.shape)
    inverse_diagonal, gradient, scaled = vectors[0], vectors[1], vectors[2]
    product, direction, direction_product, step = vectors[3], vectors[4], vectors[5], vectors[6]
    for i in range(len(coef)):
        is_fixed = arrays.l1_weights[i] > 0.0 or len(arrays.bounds) > 0
        is_fixed &= is_at_breakpoint(coef[i], get_interval(arrays.bounds, i))
        inverse_diagonal[i] = (not is_fixed) / (model.curvatures[i] + alpha * arrays.l2_weights[i])
        direction[i] = direction_product[i] = step[i] = 0.0
    _compute_gradient(model, change, 1.0, inverse_diagonal, scratch, gradient)
    for i in range(len(coef)):
        l1, l2 = alpha * arrays.l1_weights[i], alpha * arrays.l2_weights[i]
        gradient[i] -= compute_derivative(coef[i], coef[i], l1, l2)
        scaled[i] = inverse_diagonal[i] * gradient[i]
    count, last_energy, limit = 0, np.inf, reduction * reduction * dot(scaled, gradient)
    while count < max_count and dot(scaled, gradient) > limit:
        row_quadratic.multiply_step(model, scaled, extra)
        _compute_gradient(model, extra, 0.0, inverse_diagonal, scratch, product)
        for i in range(len(coef)):
            product[i] = alpha * arrays.l2_weights[i] * scaled[i] - product[i]
        energy, squared_norm, count = dot(scaled, product), 0.0, count + 1
        for i in range(len(coef)):
            direction[i] = scaled[i] + energy / last_energy * direction[i]
            direction_product[i] = product[i] + energy / last_energy * direction_product[i]
            squared_norm += inverse_diagonal[i] * direction_product[i] * direction_product[i]
        if not (energy > 0.0 and squared_norm > 0.0):
            break
        add_scaled(step, energy / squared_norm, direction)
        add_scaled(gradient, -energy / squared_norm, direction_product)
        for i in range(len(coef)):
            scaled[i] = inverse_diagonal[i] * gradient[i]
        last_energy = energy

    length, new_coef, new_step = 1.0, direction, direction_product
    for _ in range(_MAX_BACKTRACKS + 1):
        for i in range(len(coef)):
            candidate = coef[i] + length * step[i]
            # Only an L1 term makes a coefficient stop at zero.
            orthant = coef[i] if arrays.l1_weights[i] > 0.0 else candidate
            new_coef[i] = project_coef(orthant, candidate, arrays.bounds, i)
            new_step[i] = new_coef[i] - coef[i]
        row_quadratic.multiply_step(model, new_step, extra)
        decrease = row_quadratic.compute_decrease(model, change, extra, scratch)
        if compute_penalty_change(coef, new_step, arrays, alpha) < decrease:
            copy_vector(coef, new_coef)
            for output in range(len(change)):
                add_scaled(change[output], 1.0, extra[output])
            break
        length *= _BACKTRACKING_FACTOR
    return count, length == 1.0


@inner_kernel
def _compute_gradient(
    model: RowModelArrays,
    change: FloatArray,
    scale: float,
    mask: FloatArray,
    scratch: FloatArray,
    out: FloatArray,
) -> None:
    """Write the products of `scale × residual − H δ` with the columns, or 0 where `mask` is 0."""
    sums, residual = scratch[0], scratch[1]
    row_quadratic.sum_coupling(model, change, sums)
    for output in range(len(change)):
        row_quadratic.compute_model_residual(model, output, change, sums, scale, residual)
        residual_sum = dot(residual, model.matrix.sqrt_weights)
        for i in range(model.output_starts[output], model.output_starts[output + 1]):
            out[i] = 0.0
            if mask[i] != 0.0:
                out[i] = row_quadratic.multiply_column(model.matrix, model.columns[i], residual)
                out[i] -= model.means[i] * residual_sum
