"""Nesterov's momentum between sweeps of coordinate descent, with restarts.

Where descent is slow, it needs about the square root of the sweeps. It keeps two earlier iterates,
so it suits sweeps on sparse columns, which cost little more than copying an iterate.
"""

from typing import NamedTuple

import numpy as np

from spectre.linalg.vector_kernels import copy_vector
from spectre.runtime.jit import allocating_kernel, inner_kernel
from spectre.runtime.types import EPS, FloatArray

# Momentum starts once a step has this fraction of the squared length of the one before.
_MIN_STEP_RATIO = 0.2


class Momentum(NamedTuple):
    """A state is any affine function of the coefficients, such as the residual."""

    coef: FloatArray
    """The last accepted iterate, to which `state` belongs."""
    state: FloatArray
    start_coef: FloatArray
    """The point at which the current sweep started."""
    scalars: FloatArray
    """The objective, the squared length of the last step, and the sweeps since a restart."""


@allocating_kernel
def create_momentum(coef: FloatArray, state: FloatArray) -> Momentum:
    size = len(coef)
    momentum = Momentum(np.empty(size), np.empty(len(state)), np.empty(size), np.empty(3))
    momentum.scalars[0], momentum.scalars[1], momentum.scalars[2] = np.inf, np.inf, 0.0
    copy_vector(momentum.coef, coef)
    copy_vector(momentum.start_coef, coef)
    copy_vector(momentum.state, state)
    return momentum


@inner_kernel
def extrapolate_sweep(
    momentum: Momentum,
    coef: FloatArray,
    state: FloatArray,
    objective: float,
    curvatures: FloatArray,
) -> None:
    """Move the result of a sweep, which has `objective`, to the start of the next.

    That start may violate the bounds. The sweep must visit each coefficient that is nonzero in it.
    """
    last_objective, last_length, count = (
        momentum.scalars[0],
        momentum.scalars[1],
        momentum.scalars[2],
    )
    alignment = length = 0.0
    for j in range(len(coef)):
        step = coef[j] - momentum.start_coef[j]
        alignment += curvatures[j] * step * (coef[j] - momentum.coef[j])
        length += curvatures[j] * step * step
    if count and not objective <= last_objective + 16 * EPS * abs(last_objective):
        copy_vector(coef, momentum.coef)
        copy_vector(state, momentum.state)
        objective, alignment = last_objective, 0.0
    is_slow = count > 0.0 or length > _MIN_STEP_RATIO * last_length
    count = count + 1.0 if is_slow and alignment > 0.0 else 0.0
    momentum.scalars[0], momentum.scalars[1], momentum.scalars[2] = objective, length, count
    _extrapolate_vector(coef, momentum.coef, count / (count + 3.0))
    _extrapolate_vector(state, momentum.state, count / (count + 3.0))
    copy_vector(momentum.start_coef, coef)


@inner_kernel
def _extrapolate_vector(values: FloatArray, previous: FloatArray, factor: float) -> None:
    for i in range(len(values)):
        values[i], previous[i] = values[i] + factor * (values[i] - previous[i]), values[i]
