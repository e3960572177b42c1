"""The loss of a family that is a sum over rows and outputs, so that its Hessian is diagonal."""

from collections.abc import Callable
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from spectre.families.base import Derivatives, RowHessian, RowLoss
from spectre.linalg.vector_kernels import add_scaled
from spectre.matrix.block import FeatureBlock
from spectre.runtime.jit import kernel, shared_kernel
from spectre.runtime.types import FloatArray, IndexArray

type EntryFunction = Callable[[float, float, float], tuple[float, float, float]]
"""Maps `(η, y, parameter)` to `d / 2` less its constant, the negative gradient, and the curvature.
The third derivative must be at most the curvature in magnitude."""

# The largest change of a dual variable, relative to its curvature. Up to 1 stays in the domain of
# the conjugate, and the multinomial loss needs the other half to restore a sum of zero.
MAX_DUAL_CHANGE = 0.5


def compute_x_log_x(values: Any) -> Any:
    """Return `values × log(values)`, which is 0 at 0, for an array or tensor."""
    xp = array_namespace(values)
    return values * xp.log(xp.where(values > 0, values, xp.ones_like(values)))


@shared_kernel
def bound_divergence(ratio: float) -> float:
    """Bound `(1 + u) log(1 + u) − u` for `u = ratio ≥ −1`, with an error of order `u⁴`.

    At `−|u|`, it bounds the Fenchel gap of any `EntryFunction` at unit curvature.
    """
    clipped = min(ratio, 0.5)
    return ratio * ratio * (0.5 + clipped * (clipped - 0.5) * (1 / 3))


def compile_row_loop(evaluate_entry: EntryFunction) -> Callable[..., None]:
    """Return the kernel that applies `evaluate_entry` to all rows, for a `SeparableLoss`."""

    def evaluate_rows(
        derivatives: Derivatives,
        target: FloatArray,
        constants: FloatArray,
        weights: FloatArray,
        parameter: float,
    ) -> None:
        for fit in range(len(derivatives.loss)):
            total_loss = total_curvature = 0.0
            for output in range(len(target)):
                values, y = derivatives.residual[fit, output], target[output]
                curvatures, constant = derivatives.curvature[fit, output], constants[output]
                for i in range(len(weights)):
                    loss, residual, curvature = evaluate_entry(values[i], y[i], parameter)
                    values[i], curvatures[i] = weights[i] * residual, weights[i] * curvature
                    total_loss += weights[i] * abs(loss + constant[i])
                    total_curvature += weights[i] * curvature
            derivatives.loss[fit], derivatives.total_curvature[fit] = total_loss, total_curvature

    # The disk cache has one file for each name.
    evaluate_rows.__name__ = evaluate_rows.__qualname__ = f"{evaluate_entry.__name__}_rows"
    return kernel(evaluate_rows)


class SeparableLoss(RowLoss):
    """Its curvature is the diagonal of the Hessian, (m, k, n).

    `evaluate_rows` is from `compile_row_loop`. `constants` (n, k) makes each entry's minimum zero,
    and `magnitudes` (n, k) is the size of its terms there.
    """

    def __init__(
        self,
        evaluate_rows: Callable[..., None],
        target: FloatArray,
        constants: FloatArray,
        magnitudes: FloatArray,
        weights: FloatArray,
        parameter: float = 0.0,
    ) -> None:
        self._evaluate_rows, self._weights = evaluate_rows, weights
        self._arguments = np.array(target.T, order="C"), np.array(constants.T, order="C")
        self._parameter = parameter
        self.roundoff_scale = float((weights @ magnitudes).sum())

    def compute_derivatives(self, linear_predictor: FloatArray) -> Derivatives:
        loss, total_curvature = np.empty((2, len(linear_predictor)))
        curvature = np.empty(linear_predictor.shape)
        derivatives = Derivatives(loss, total_curvature, linear_predictor, curvature)
        self._evaluate_rows(derivatives, *self._arguments, self._weights, self._parameter)
        return derivatives

    def multiply_hessian(self, curvature: FloatArray, vectors: FloatArray) -> FloatArray:
        return curvature * vectors

    def get_row_hessian(self, curvature: FloatArray) -> RowHessian:
        return RowHessian(curvature[0], curvature[0, :0])

    def compute_gram(
        self, curvature: FloatArray, block: FeatureBlock, outputs: IndexArray, columns: IndexArray
    ) -> FloatArray:
        diagonal, coupling, _ = self.get_row_hessian(curvature)
        if len(diagonal) == 1:
            return block.compute_gram(np.sqrt(diagonal), outputs, columns)
        gram = np.zeros((len(columns), len(columns)))
        if len(coupling):
            gram -= block.compute_gram(coupling, outputs, columns)
        starts = outputs.searchsorted(np.arange(len(diagonal) + 1))
        for output, scales in enumerate(np.sqrt(diagonal)):
            part = slice(*starts[output : output + 2])
            gram[part, part] = block.compute_gram(scales[None], 0 * outputs[part], columns[part])
        return gram

    def build_dual_point(
        self, derivatives: Derivatives, curvature: FloatArray, step: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        change, gap = self.multiply_hessian(curvature, step), np.empty(len(step))
        flat_shape = len(step), -1
        self._clip_change(change, derivatives.curvature)
        _sum_divergence(change.reshape(flat_shape), derivatives.curvature.reshape(flat_shape), gap)
        return np.subtract(derivatives.residual, change, out=change), gap

    def _clip_change(self, change: FloatArray, curvature: FloatArray) -> None:
        shape = -1, change.shape[2]
        clip_to_curvature(change.reshape(shape), curvature.reshape(shape), True)


@kernel
def clip_to_curvature(change: FloatArray, curvature: FloatArray, keeps_sums: bool) -> None:
    """Clip each row of `change`, and restore its sum if `keeps_sums`, as an intercept needs."""
    for fit in range(len(change)):
        values, curvatures, excess, total = change[fit], curvature[fit], 0.0, 1e-300
        for i in range(len(values)):
            limit = MAX_DUAL_CHANGE * curvatures[i]
            clipped = min(max(values[i], -limit), limit)
            excess, total = excess + (values[i] - clipped), total + curvatures[i]
            values[i] = clipped
        if keeps_sums and 0.0 < abs(excess) < (1.0 - MAX_DUAL_CHANGE) * total:
            add_scaled(values, excess / total, curvatures)


@kernel
def _sum_divergence(change: FloatArray, curvature: FloatArray, out: FloatArray) -> None:
    for fit in range(len(out)):
        total = 0.0
        for i in range(change.shape[1]):
            divisor = max(curvature[fit, i], 1e-300)
            total += divisor * bound_divergence(-abs(change[fit, i]) / divisor)
        out[fit] = total
