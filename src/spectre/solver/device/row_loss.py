"""The loss of any family on the rows of `X`. A fold is a set of row weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

lazy import torch

from spectre.matrix.device_storage import RowBlock, RowStorage
from spectre.runtime import devices
from spectre.runtime.types import EPS, FloatArray
from spectre.solver.device.fold_grams import compute_fold_grams
from spectre.solver.device.loss import (
    STEP_OVERHEAD,
    BatchLoss,
    GramLoss,
    LossScales,
    Point,
    Tensor,
    append_intercept,
    embed_blocks,
    find_fit_maxima,
)
from spectre.solver.device.row_terms import RowTerms

# The arrays of linear predictors that a block of rows needs at a time.
_ARRAY_COUNT = 2
# A sparse entry costs as much as this many dense ones.
_SPARSE_ENTRY_COST = 30.0
# The Gram matrices of a batch, with their copies, take this many bytes for each entry.
_GRAM_BYTES = 32.0
# Steps use the metric of the Gram matrix from this many rows per feature on. An inner solve then
# costs this fraction of a pass, within these numbers of iterations.
_MIN_METRIC_ROW_RATIO, _INNER_COST_FRACTION, _MIN_INNER_STEPS, _MAX_INNER_STEPS = 20, 0.5, 10, 40


@dataclass(frozen=True)
class BatchRowLoss(BatchLoss):
    storage: RowStorage
    origin: Tensor
    """(s,): what the blocks of `storage` subtract from the features."""
    shifts: Tensor
    """(F, 1, 1, s): each fold's means, less `origin`."""
    fold_weights: list[FloatArray | None]
    """Those of the rows, on the host."""
    terms: RowTerms
    xy_products: Tensor | None
    """(F, A, k, s + 1), for the squared loss."""
    y_squared_norms: Tensor
    """(F, A, 1, 1)"""
    grams: dict[int, Tensor]
    """A cache of `_get_gram`, which the batches of a path share."""

    @property
    def is_quadratic(self) -> bool:  # type: ignore[override]
        return self.xy_products is not None

    def _iterate_predictors(
        self, coef: Tensor, width: int = 0
    ) -> Iterator[tuple[slice, RowBlock, Tensor]]:
        """Yield blocks with their predictors (n, F, A, k), and room for `width` more of those."""
        intercept = coef[..., -1] - (coef[..., :-1] * self.shifts).sum(dim=3)
        flat_coef = coef[..., :-1].flatten(0, 2).T
        block_width = (
            None if self.terms.needs_all_rows else intercept.numel() * (_ARRAY_COUNT + width)
        )
        for rows, block in self.storage.iterate_blocks(self.origin, block_width):
            yield (
                rows,
                block,
                block.multiply_coef(flat_coef).unflatten(1, intercept.shape) + intercept,
            )

    def evaluate_coef(self, coef: Tensor) -> Point:
        value, gradient = coef.new_zeros(coef.shape[:2]), torch.zeros_like(coef)
        for rows, block, linear_predictor in self._iterate_predictors(coef):
            loss, residual = self.terms.evaluate_rows(rows, linear_predictor)
            value += loss
            products = block.multiply_transpose(residual.flatten(1))
            gradient[..., :-1] += products.T.unflatten(0, coef.shape[:3])
            gradient[..., -1] += residual.sum(dim=0)
        gradient[..., :-1] -= self.shifts * gradient[..., -1:]
        return Point(coef, value[..., None, None], gradient)

    def measure_scales(self, coef: Tensor) -> LossScales:
        if self.is_quadratic:
            norms = self.y_squared_norms.sqrt()
            return LossScales(norms, torch.ones_like(norms), torch.zeros_like(norms))
        sums = coef.new_zeros((3, *coef.shape[:2]))
        for rows, _, linear_predictor in self._iterate_predictors(coef):
            sums += self.terms.measure_rows(rows, linear_predictor)
        squared_norms, curvature, loss_scale = sums[..., None, None]
        # A probability near 1 has an absolute error of eps, however small its residual is.
        scale = squared_norms.sqrt() + curvature + self.terms.family.couples_outputs
        # Moving the intercept from the means to `X = 0` rounds it.
        means = (self.origin + self.shifts).abs()
        error = EPS * find_fit_maxima((coef[..., :-1].abs() * means).sum(dim=3, keepdim=True))
        return LossScales(scale, curvature, 16 * EPS * loss_scale + 2 * curvature * error**2)

    def compute_hessian(self, coef: Tensor, features: Tensor) -> Tensor:
        size = coef.shape[2] * (len(features) + 1)
        hessian = coef.new_zeros((*coef.shape[:2], size, size))
        for rows, block, linear_predictor in self._iterate_predictors(coef, len(features) + 1):
            values = block.extract_columns(features)
            for fold, shifts in enumerate(self.shifts[:, 0, 0, features]):
                columns = torch.nn.functional.pad(values - shifts, (0, 1), value=1.0)
                diagonal, factor = self.terms.factor_hessian(rows, fold, linear_predictor, columns)
                hessian[fold] += embed_blocks(
                    columns.T @ (diagonal.movedim(0, 2)[..., None] * columns)
                )
                if factor is not None:
                    hessian[fold] -= factor.mT @ factor
        return hessian

    def select_tasks(self, tasks: Tensor) -> Self:
        return replace(
            self,
            terms=self.terms.select_tasks(tasks),
            xy_products=None if self.xy_products is None else self.xy_products[:, tasks],
            y_squared_norms=self.y_squared_norms[:, tasks],
        )

    def select_features(self, features: Tensor) -> BatchLoss:
        columns = append_intercept(features, len(self.origin))
        loss = replace(
            self,
            storage=self.storage.select_features(features),
            origin=self.origin[features],
            shifts=self.shifts[..., features],
            xy_products=None if self.xy_products is None else self.xy_products[..., columns],
            grams={},
        )
        return loss.convert_if_tall(0.5)

    def convert_if_tall(self, min_row_ratio: float) -> BatchLoss:
        """Return the same loss from its Gram matrices, given this many rows for each feature."""
        if self.xy_products is None or not self._has_gram(min_row_ratio):
            return self
        gram = self._get_gram()
        scales = gram.diagonal(dim1=1, dim2=2)[:, None, None].clone()
        scales[..., :-1] += self.shifts**2
        return GramLoss(gram, self.xy_products, self.y_squared_norms, scales)

    def _has_gram(self, min_row_ratio: float) -> bool:
        row_count, feature_count = self.storage.shape
        if not self.storage.is_dense or row_count < min_row_ratio * feature_count:
            return False
        byte_count = _GRAM_BYTES * len(self.shifts) * feature_count**2
        return bool(self.grams) or byte_count <= devices.get_free_bytes(self.storage.device)

    def _get_gram(self) -> Tensor:
        if not self.grams:
            arguments = self.storage, self.origin, self.shifts[:, 0, 0], self.fold_weights
            self.grams[0] = compute_fold_grams(*arguments)
        return self.grams[0]

    def estimate_cost(self) -> float:
        return (
            2.0 * self.storage.entry_count * (1.0 if self.storage.is_dense else _SPARSE_ENTRY_COST)
        )

    @property
    def is_blocked(self) -> bool:
        """Whether a pass takes some rows at a time."""
        return self.storage.is_dense and not self.terms.needs_all_rows

    def estimate_hessian_cost(self, size: int) -> float:
        return float(self.storage.shape[0] * size * size)

    def count_hessian_elements(self, size: int) -> int:
        return size * (size + (0 if self.is_blocked else self.storage.shape[0]))

    def build_metric(self) -> tuple[Tensor, int] | None:
        if self.is_quadratic or not self._has_gram(_MIN_METRIC_ROW_RATIO):
            return None
        pass_cost = (
            self.shifts.shape[0]
            * self.y_squared_norms.shape[1]
            * self.terms.output_count
            * self.estimate_cost()
        )
        inner_cost = STEP_OVERHEAD + pass_cost * self.storage.shape[1] / self.storage.shape[0]
        step_count = min(int(_INNER_COST_FRACTION * pass_cost / inner_cost), _MAX_INNER_STEPS)
        return (self._get_gram(), step_count) if step_count >= _MIN_INNER_STEPS else None
