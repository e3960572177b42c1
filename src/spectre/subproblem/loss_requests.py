"""The sums over rows that the proximal Newton solver needs. Coefficients are (m, k, s + 1)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.families.base import Derivatives
from spectre.linalg.gram import BLAS_SPEED, estimate_dense_gram_cost
from spectre.runtime.types import FloatArray, IndexArray
from spectre.subproblem.row_shard import ENTRY_COST, RowPart, RowRequest, RowShard

_SCALAR_COUNT = 4


def estimate_row_cost(coef_shape: tuple[int, ...]) -> float:
    """Return the cost, for each dense row, of the loss and gradient of coefficients of a shape."""
    fit_count, output_count, width = coef_shape
    return 2 * width + fit_count * output_count * (3 * width / BLAS_SPEED + ENTRY_COST)


@dataclass(frozen=True)
class ScaleRequest(RowRequest):
    """The `roundoff_scale` of the loss, followed by the mean offset of each output."""

    def allocate_result(self) -> FloatArray:
        return np.zeros(1 + self.columns.outputs.stop - self.columns.outputs.start)

    def sum_rows(self, shard: RowShard, local_indices: IndexArray) -> FloatArray:
        def sum_part(part: RowPart) -> FloatArray:
            sums = self.allocate_result()
            sums[0] = part.loss.roundoff_scale
            sums[1:] = 0.0 if part.offset is None else part.offset @ part.weights
            return sums

        return shard.sum_parts(self.columns, local_indices, sum_part, 1.0)


@dataclass(frozen=True)
class LossRequest(RowRequest):
    """The loss of each fit."""

    coef: FloatArray

    def allocate_result(self) -> FloatArray:
        return np.zeros(len(self.coef))

    def sum_rows(self, shard: RowShard, local_indices: IndexArray) -> FloatArray:
        def sum_part(part: RowPart) -> FloatArray:
            return part.loss.compute_derivatives(part.compute_linear_predictor(self.coef)).loss

        return shard.sum_parts(
            self.columns, local_indices, sum_part, estimate_row_cost(self.coef.shape)
        )


@dataclass(frozen=True)
class GradientRequest(RowRequest):
    """For each fit: its loss, its total curvature, and its flattened negative gradient."""

    coef: FloatArray

    def allocate_result(self) -> FloatArray:
        return np.zeros((len(self.coef), 2 + self.coef[0].size))

    def sum_rows(self, shard: RowShard, local_indices: IndexArray) -> FloatArray:
        def sum_part(part: RowPart) -> FloatArray:
            derivatives = part.loss.compute_derivatives(part.compute_linear_predictor(self.coef))
            sums = self.allocate_result()
            sums[:, 0], sums[:, 1] = derivatives[:2]
            sums[:, 2:] = part.multiply_transpose(derivatives.residual).reshape(len(sums), -1)
            return sums

        row_cost = estimate_row_cost(self.coef.shape)
        return shard.sum_parts(self.columns, local_indices, sum_part, row_cost)


@dataclass(frozen=True)
class HessianRequest(RowRequest):
    """The Hessian at one fit, in its flattened coefficients at the sorted `coordinates`."""

    coef: FloatArray
    coordinates: IndexArray

    def allocate_result(self) -> FloatArray:
        return np.zeros((len(self.coordinates), len(self.coordinates)))

    def sum_rows(self, shard: RowShard, local_indices: IndexArray) -> FloatArray:
        outputs, columns = np.divmod(self.coordinates, self.coef.shape[2])

        def sum_part(part: RowPart) -> FloatArray:
            derivatives = part.loss.compute_derivatives(part.compute_linear_predictor(self.coef))
            return part.loss.compute_gram(derivatives.curvature, part.block, outputs, columns)

        row_cost = estimate_dense_gram_cost(1, len(columns))
        return shard.sum_parts(self.columns, local_indices, sum_part, row_cost)


@dataclass(frozen=True)
class DualRequest(RowRequest):
    """The loss terms of the duality gap at `target`, for the dual point of the step from `coef`.

    The dual point is the residual that the step's quadratic model predicts. For each fit, the
    result has four scalars: the loss at `target`, its Fenchel gap, the total curvature and the
    squared residual norm. It also has the dual point's products with the columns.
    """

    coef: FloatArray
    target: FloatArray
    reference: FloatArray | None
    """The one fit whose Hessian the steps used, or None if each used its own."""
    scales: FloatArray
    """(m,): the multiple of that Hessian that each step used."""
    feature_mean: FloatArray | None
    """(p,): if given, the products are with all features centered by it, not the working set."""

    @property
    def needs_all_features(self) -> bool:
        return self.feature_mean is not None or super().needs_all_features

    def allocate_result(self) -> FloatArray:
        fit_count, output_count, width = self.coef.shape
        width = width if self.feature_mean is None else len(self.feature_mean) + 1
        return np.zeros(fit_count * (_SCALAR_COUNT + output_count * width))

    def unpack_result(self, sums: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the scalars (4, m), and the products with the intercept (m, k) and features."""
        fit_count, output_count, _ = self.coef.shape
        first, second = fit_count * _SCALAR_COUNT, fit_count * (_SCALAR_COUNT + output_count)
        return (
            sums[:first].reshape(-1, fit_count),
            sums[first:second].reshape(fit_count, output_count),
            sums[second:].reshape(fit_count, output_count, -1),
        )

    def sum_rows(self, shard: RowShard, local_indices: IndexArray) -> FloatArray:
        (fit_count, output_count, width), matrix = self.coef.shape, shard.matrix
        is_working_set = self.feature_mean is None or len(self.feature_mean) == width - 1
        vectors = np.zeros((fit_count, output_count, 0 if is_working_set else matrix.shape[0]))
        references = [] if self.reference is None else [self.reference]
        stack = np.concatenate([self.target - self.coef, self.coef, *references])

        def sum_part(part: RowPart) -> FloatArray:
            dual_point, scalars = self._build_dual_point(part, stack)
            if is_working_set:
                products = part.multiply_transpose(dual_point)
                return np.concatenate([*scalars, products[..., -1], products[..., :-1]], axis=None)
            sqrt_weights = shard.row_weights.sqrt_weights[part.row_indices]
            vectors[..., part.row_indices] = dual_point / sqrt_weights
            return np.concatenate([*scalars, dual_point.sum(axis=2)], axis=None)

        row_cost = 2 * estimate_row_cost(self.coef.shape)
        sums = shard.sum_parts(self.columns, local_indices, sum_part, row_cost)
        if is_working_set:
            return sums
        with np.errstate(over="ignore", invalid="ignore"):
            products = matrix.multiply_transpose(vectors.reshape(-1, matrix.shape[0]))
            if self.feature_mean is not None and matrix.mean is not self.feature_mean:
                products += np.outer(sums[-len(products) :], matrix.mean - self.feature_mean)
        return np.concatenate([sums, products], axis=None)

    def _build_dual_point(self, part: RowPart, stack: FloatArray) -> tuple[FloatArray, Any]:
        count, products = len(self.coef), part.multiply_coef(stack)
        if part.offset is not None:
            products[count:] += part.offset
        step = products[:count].copy()
        products[:count] += products[count : 2 * count]
        evaluated = part.loss.compute_derivatives(products)
        start = Derivatives(*(array[count : 2 * count] for array in evaluated))
        curvature = start.curvature if self.reference is None else evaluated.curvature[-1:]
        dual_point, gap = part.loss.build_dual_point(
            start, curvature, step * self.scales[:, None, None]
        )
        # The dual objective is the same at both ends of the step.
        gap += evaluated.loss[:count] - start.loss + np.vecdot(dual_point, step).sum(axis=1)
        squared_norms = np.vecdot(start.residual, start.residual / part.weights).sum(axis=1)
        scalars = [evaluated.loss[:count], gap, start.total_curvature, squared_norms]
        return dual_point, scalars
