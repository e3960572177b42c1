"""The quadratic model of tensors on an accelerator. `y` and the residuals stay there too."""

from collections.abc import Iterator
from typing import Any

lazy import torch

from spectre.families.base import Family
from spectre.matrix.centering import RowWeights
from spectre.matrix.device import DeviceMatrix
from spectre.matrix.device_storage import DenseStorage, copy_to_host
from spectre.runtime.types import FloatArray, IndexArray
from spectre.subproblem.loss_requests import LossRequest
from spectre.subproblem.row_model import RowModel
from spectre.subproblem.row_shard import RowRequest


class DeviceModel(RowModel):
    """A `RowModel` whose target is a `DeviceMatrix` of shape (n, k)."""

    matrix: DeviceMatrix

    def _center_target(
        self, y: Any, row_weights: RowWeights, center: bool
    ) -> tuple[DeviceMatrix, FloatArray, FloatArray]:
        target = DeviceMatrix(DenseStorage(y, y.device), row_weights, center, None)
        return target, target.squared_norms, target.mean

    def _select_target(self, output_indices: IndexArray) -> DeviceMatrix:
        return self._target.select_columns(output_indices)  # type: ignore[no-any-return]

    def get_target(self) -> FloatArray:
        return self._target.host_transpose  # type: ignore[no-any-return]

    def compute_negative_gradient(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> tuple[FloatArray, FloatArray]:
        negative_gradient, rss = 0, 0
        blocks = self._iterate_residuals(feature_indices, coef, output_indices, self.feature_count)
        for rows, residuals in blocks:
            negative_gradient += residuals.T @ self.matrix.get_device_block(rows)
            rss += (residuals**2).sum(0)
        return copy_to_host(negative_gradient), copy_to_host(rss)

    def compute_rss(
        self, feature_indices: IndexArray, coef: FloatArray, output_indices: IndexArray
    ) -> FloatArray:
        blocks = self._iterate_residuals(feature_indices, coef, output_indices, coef.shape[1])
        return copy_to_host(sum((residuals**2).sum(0) for _, residuals in blocks))

    def sum_request(self, request: RowRequest, local_indices: IndexArray) -> Any:
        assert self.shard is not None
        if isinstance(request, LossRequest) and not self.shard.family.is_survival:
            return self._sum_losses(request, local_indices, self.shard.family)
        return super().sum_request(request, local_indices)

    def _sum_losses(self, request: LossRequest, indices: IndexArray, family: Family) -> FloatArray:
        """Evaluate `request` on the device, which spares the host all linear predictors."""
        assert self.device_rows is not None
        (storage, target, offset), (_, center, outputs, total_weight) = (
            self.device_rows,
            request.columns,
        )
        scaled_weights = self.row_weights.sqrt_weights**2 * (
            self.row_weights.total_weight / total_weight
        )
        columns, origin, weights, coef = map(
            self.matrix.copy_to_device, (indices, center, scaled_weights, request.coef)
        )
        losses, width = coef.new_zeros(len(coef)), 2 * coef.shape[:2].numel()
        for rows, block in storage.select_features(columns).iterate_blocks(origin, width):
            eta = block.multiply_coef(coef[..., :-1].flatten(0, 1).T).unflatten(1, coef.shape[:2])
            eta += coef[..., -1] if offset is None else coef[..., -1] + offset[rows, None, outputs]
            eta = torch.where(weights[rows, None, None] > 0, eta, 0.0)
            deviances = family.compute_deviance(target[rows, None, outputs].double(), eta)
            losses += weights[rows] @ deviances.sum(dim=2) / 2
        return copy_to_host(losses)

    def _iterate_residuals(
        self,
        feature_indices: IndexArray,
        coef: FloatArray,
        output_indices: IndexArray,
        column_count: int,
    ) -> Iterator[tuple[slice, Any]]:
        """Yield row slices and their residuals, sized for blocks of `column_count` features."""
        matrix = self.matrix
        columns, weights, outputs = map(
            matrix.copy_to_device, (feature_indices, coef, output_indices)
        )
        for rows in matrix.iterate_row_slices(column_count + len(coef) + self.output_count):
            target = self._target.get_device_block(rows)[:, outputs]
            yield rows, target - matrix.get_device_block(rows, columns) @ weights.T
