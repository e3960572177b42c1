"""Bounds on coefficients: a (p, 2) array of lower and upper limits, or `UNBOUNDED`."""

import numpy as np

from spectre.runtime.jit import inner_kernel
from spectre.runtime.types import BoolArray, FloatArray, IndexArray

type Interval = tuple[float, float]

# An empty array has the numba type of real bounds, so one compiled kernel serves both.
UNBOUNDED = np.empty((0, 2))


def expand_bounds(bounds: FloatArray, feature_count: int) -> FloatArray:
    """Return a new (p, 2) array of the bounds, even if they are `UNBOUNDED`."""
    return bounds.copy() if len(bounds) else np.tile([-np.inf, np.inf], (feature_count, 1))


def select_bounds(bounds: FloatArray, feature_indices: IndexArray) -> FloatArray:
    return bounds.take(feature_indices, axis=0) if len(bounds) else bounds


def clip_to_bounds(coef: FloatArray, bounds: FloatArray) -> FloatArray:
    return np.minimum(np.maximum(coef, bounds[:, 0]), bounds[:, 1]) if len(bounds) else coef


def is_feasible(coef: FloatArray, bounds: FloatArray) -> bool:
    return bool((clip_to_bounds(coef, bounds) == coef).all())


def is_interior(coef: FloatArray, bounds: FloatArray) -> BoolArray:
    """Return where `coef` (..., p) is strictly within its bounds."""
    if not len(bounds):
        return np.ones(coef.shape, bool)
    return (bounds[:, 0] < coef) & (coef < bounds[:, 1])


def compute_sign_bounds(bounds: FloatArray) -> FloatArray:
    """Return the bounds on the direction in which a coefficient can leave zero: 0 or infinite."""
    return np.asfortranarray(np.where(bounds == 0.0, 0.0, [-np.inf, np.inf]))


@inner_kernel
def get_interval(bounds: FloatArray, j: int) -> Interval:
    return (bounds[j, 0], bounds[j, 1]) if len(bounds) else (-np.inf, np.inf)


@inner_kernel
def clip_to_interval(coef: float, interval: Interval) -> float:
    return min(max(coef, interval[0]), interval[1])


@inner_kernel
def is_at_breakpoint(coef: float, interval: Interval) -> bool:
    """Return whether `coef` is at zero or a bound, where the penalty may have no derivative."""
    return coef == 0.0 or coef <= interval[0] or coef >= interval[1]
