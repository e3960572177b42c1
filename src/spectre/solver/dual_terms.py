"""The penalty's terms in a dual over the rows, which a ridge weight makes smooth.

A dual point `θ` has the coefficients `w = clip(soft_threshold(Zᵀθ, l1) / l2)`. Those that are not
at zero or a bound are *active*, and add `Z_S diag(1 / l2) Z_Sᵀ` to the dual's Hessian.
"""

from collections.abc import Callable

import numpy as np

from spectre.matrix.base import DesignMatrix
from spectre.penalties.bounds import clip_to_bounds
from spectre.runtime.types import FloatArray, IndexArray

# Beyond this ratio of the Hessian's trace to its identity term, forming it would lose that term.
MAX_TRACE_RATIO = 1e12

type PrimalMap = Callable[[FloatArray], FloatArray]


def create_primal_map(l1: FloatArray, l2: FloatArray, bounds: FloatArray) -> PrimalMap:
    """Return `w` as a function of `Zᵀθ`. `l1` and `l2` include alpha."""

    def compute_coef(gradient: FloatArray) -> FloatArray:
        return clip_to_bounds((gradient - np.minimum(np.maximum(gradient, -l1), l1)) / l2, bounds)

    return compute_coef


class ActiveRowGram:
    """`Z_S diag(1 / l2_weights) Z_Sᵀ` (n, n), which is updated as the features `S` change."""

    def __init__(self, matrix: DesignMatrix, l2_weights: FloatArray) -> None:
        self._matrix, self._is_active = matrix, np.zeros(matrix.shape[1], bool)
        self.l2_weights = np.where(l2_weights > 0, l2_weights, np.inf)
        self.trace_terms = matrix.squared_norms / self.l2_weights
        self.values = np.zeros((0, 0))
        """Empty until the first update."""

    def update_features(self, active_indices: IndexArray) -> FloatArray:
        """Return `values` for the features `active_indices`."""
        is_active = np.zeros_like(self._is_active)
        is_active[active_indices] = True
        added = np.flatnonzero(is_active > self._is_active)
        removed = np.flatnonzero(is_active < self._is_active)
        # Subtracting more than remains would cost more time, or more digits, than recomputing.
        removes_most = len(removed) > len(active_indices) or (
            len(removed) and self.trace_terms[removed].sum() > self.trace_terms[is_active].sum()
        )
        if removes_most or not self.values.size:
            self.values = self._compute_gram(active_indices)
        else:
            if len(added):
                self.values += self._compute_gram(added)
            if len(removed):
                self.values -= self._compute_gram(removed)
        self._is_active = is_active
        return self.values

    def _compute_gram(self, indices: IndexArray) -> FloatArray:
        return self._matrix.compute_row_gram(indices, self.l2_weights[indices] ** -0.5)


def search_dual_line(
    gradient: FloatArray,
    change: FloatArray,
    compute_coef: PrimalMap,
    curvature: float,
    initial_descent: float,
) -> float:
    """Return a step length in (0, 1] near the dual's minimum along a direction `d`, by bisection.

    `change = Zᵀd`, `curvature` is that of the loss's term along `d`, and `initial_descent` is minus
    the slope at length 0.
    """
    initial_coef = compute_coef(gradient)
    low, high, length = 0.0, 1.0, 1.0
    for _ in range(60):
        coef_change = compute_coef(gradient + length * change) - initial_coef
        slope = length * curvature - initial_descent + np.vdot(change, coef_change)
        if slope <= 1e-3 * initial_descent and (length == 1.0 or slope > -0.3 * initial_descent):
            return length
        low, high = (low, length) if slope > 0 else (length, high)
        length = (low + high) / 2
    return low or length
