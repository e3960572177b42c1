"""A fit on a working set, whose gradient is kept consistent as its coefficients change."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spectre.linalg.vector_kernels import add_four_scaled, add_scaled, dot
from spectre.runtime.jit import allocating_kernel
from spectre.runtime.types import FloatArray


class Iterate(NamedTuple):
    """Coefficients `w` and the negative gradient `Zᵀr`, both (s,) or (k, s); and `|r|²` as (1,).

    The last two are updated by differences, so they inherit the accuracy of the last certificate.
    Solving again after a certificate is therefore a step of iterative refinement.
    """

    coef: FloatArray
    negative_gradient: FloatArray
    rss: FloatArray

    @classmethod
    def create_zero(cls, size: int) -> Iterate:
        return cls(np.zeros(size), np.zeros(size), np.zeros(1))

    def copy_values(self) -> Iterate:
        return Iterate(*(array.copy() for array in self))

    def assign_values(self, other: Iterate) -> None:
        for array, values in zip(self, other, strict=True):
            array[:] = values

    def add_step(self, step: FloatArray, product: FloatArray) -> Iterate:
        """Return a new iterate after `step`, whose product with the Gram matrix is `product`."""
        gradient = self.negative_gradient - product
        rss = self.rss - np.vdot(step, self.negative_gradient + gradient)
        return Iterate(self.coef + step, gradient, rss)

    def move_to(self, coef: FloatArray, multiply: Callable[[FloatArray], FloatArray]) -> Iterate:
        """Return a new iterate at `coef` (k, s). `multiply` applies the Gram matrix."""
        step = coef - self.coef
        return Iterate(coef, *self.add_step(step, multiply(step))[1:])


@allocating_kernel
def update_gradient(iterate: Iterate, gram: FloatArray, step: FloatArray) -> int:
    """Update the gradient and `rss` for a `step` that `coef` has taken. Return the cost."""
    gradient = iterate.negative_gradient
    changed, count = np.empty(len(step), np.int64), 0
    for j in range(len(step)):
        if step[j] != 0.0:
            changed[count] = j
            count += 1
    initial_slope = dot(step, gradient)
    for i in range(0, count - 3, 4):
        a, b, c, d = changed[i], changed[i + 1], changed[i + 2], changed[i + 3]
        scales = (-step[a], -step[b], -step[c], -step[d])
        add_four_scaled(gradient, scales, gram[a], gram[b], gram[c], gram[d])
    for i in range(count - count % 4, count):
        add_scaled(gradient, -step[changed[i]], gram[changed[i]])
    iterate.rss[0] -= initial_slope + dot(step, gradient)
    return count * len(step)
