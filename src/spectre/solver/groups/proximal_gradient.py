"""Accelerated proximal gradient descent, which needs only products with the Hessian."""

from collections.abc import Callable
from typing import Any

import numpy as np

from spectre.penalties.group_kernels import GroupArrays, can_leave_zero, solve_diagonal_group
from spectre.runtime.jit import kernel
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import FloatArray
from spectre.solver.groups import convergence
from spectre.solver.groups.convergence import PathRequest
from spectre.solver.iterate import Iterate

# The step size shrinks by the first factor after a rejected step, and else grows by the second.
_SHRINK_FACTOR, _GROWTH_FACTOR = 2.0, 1.02


class ProximalGradient:
    """FISTA with restarts, in the metric of a multiple of the Hessian's `diagonal` (s,)."""

    def __init__(self, multiply: Callable[[FloatArray], FloatArray], diagonal: FloatArray) -> None:
        self._multiply, self._curvatures = multiply, diagonal

    def solve_alphas(
        self,
        iterate: Iterate,
        request: PathRequest,
        index: int,
        progress_records: Any,
        max_steps: float,
        arrays: GroupArrays,
    ) -> int:
        """Solve alpha `index`, as `block_descent.solve_alphas` does."""
        progress, alpha = progress_records[0], request.alphas.item(index)
        current = iterate
        if not progress["step_count"] and request.factors[index]:
            convergence.extrapolate_groups(request, index, arrays)
            current = current.move_to(request.coefs[index + 2].copy(), self._multiply)
        point, momentum_count, interval = current, 0, progress["first_interval"]
        while True:
            for _ in range(round(interval)):
                previous, current = current, self._take_step(point, alpha, arrays)
                change = current.coef - previous.coef
                is_aligned = np.vdot(self._curvatures * (current.coef - point.coef), change) > 0
                momentum_count = momentum_count + 1 if is_aligned else 0
                momentum = momentum_count / (momentum_count + 3)
                gradient_change = current.negative_gradient - previous.negative_gradient
                point = current.add_step(momentum * change, -momentum * gradient_change)
                progress["step_count"] += 1
            error = convergence.measure_error(current, alpha, request.tol, arrays)[0]
            interval = convergence.record_error(progress, error)
            if error <= 1.0 or convergence.is_too_slow(progress, max_steps):
                break
        iterate.assign_values(current)
        if not error <= 1.0:
            return index
        request.coefs[index + 2] = current.coef
        convergence.reset_progress(progress)
        return index + 1

    def _take_step(self, point: Iterate, alpha: float, arrays: GroupArrays) -> Iterate:
        curvatures = self._curvatures / _GROWTH_FACTOR
        while True:
            raise_if_cancelled()
            coef = _apply_prox(point.coef, point.negative_gradient, curvatures, alpha, arrays)
            step = coef - point.coef
            product = self._multiply(step)
            if not np.vdot(step, product) > np.vdot(step, curvatures * step):
                self._curvatures = curvatures
                return point.add_step(step, product)._replace(coef=coef)
            curvatures = _SHRINK_FACTOR * curvatures


@kernel
def _apply_prox(
    coef: FloatArray,
    gradient: FloatArray,
    curvatures: FloatArray,
    alpha: float,
    arrays: GroupArrays,
) -> FloatArray:
    """Return the proximal gradient step from `coef` (k, s), of length `1 / curvatures`."""
    result, values = np.empty(coef.shape), np.empty(coef.shape)
    for group in range(len(arrays.norm_weights)):
        start, stop, is_zero = arrays.starts[group], arrays.starts[group + 1], True
        for j in range(start, stop):
            for i in range(len(coef)):
                values[i, j - start] = gradient[i, j] + curvatures[j] * coef[i, j]
                is_zero &= coef[i, j] == 0.0
        is_zero = is_zero and not can_leave_zero(gradient, group, alpha, arrays)
        if not is_zero:
            solve_diagonal_group(values, curvatures[start:stop], group, alpha, arrays)
        for j in range(start, stop):
            for i in range(len(coef)):
                result[i, j] = 0.0 if is_zero else values[i, j - start]
    return result
