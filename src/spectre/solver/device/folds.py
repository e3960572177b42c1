"""The losses and penalties of several folds of one dataset, stacked on the device."""

from dataclasses import replace

import numpy as np
lazy import torch

from spectre.families.cox import Cox
from spectre.matrix.device_storage import copy_to_device
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.device.loss import BatchLoss, GramLoss, Tensor, sum_fits
from spectre.solver.device.penalty import BatchPenalty
from spectre.solver.device.row_loss import BatchRowLoss
from spectre.solver.device.row_terms import CoxTerms, RiskSums, RowTerms
from spectre.solver.problem import PenalizedProblem
from spectre.subproblem.base import QuadraticModel


class FoldStack:
    """`models` are those of `problems`, or their Gram models if they have no `device_rows`."""

    def __init__(
        self, problems: list[PenalizedProblem], models: list[QuadraticModel], fits_intercept: bool
    ) -> None:
        self._family, self.device = problems[0].family, problems[0].model.device
        self._models, statistics = models, [model.statistics for model in models]
        self.is_coupled = self._family.couples_outputs or problems[0].penalty.couples_outputs
        self.penalty = BatchPenalty.from_penalties(
            [problem.penalty for problem in problems],
            [item.x_squared_norms for item in statistics],
            fits_intercept,
            self.device,
        )
        self._y_means = y_means = np.array([item.y_mean for item in statistics])
        self._y_squared_norms = self._upload([item.y_squared_norms[:, None] for item in statistics])
        self._xy_products = None
        if self._family.is_quadratic:
            products = self._upload([item.xy_products for item in statistics])
            self._xy_products = torch.nn.functional.pad(products, (0, 1))
        scales = np.ones((len(models), 1))
        if self._family.couples_outputs and fits_intercept:
            scales = np.maximum(y_means * (1 - y_means), EPS)
        self.output_scales = self._upload(
            (scales / scales.mean(axis=1, keepdims=True))[:, None, :, None]
        )
        self._loss = self._stack_rows() if models[0].device_rows else self._stack_grams()
        self._null_intercepts = self._estimate_intercepts() * fits_intercept
        rows = models[0].device_rows
        has_offset = fits_intercept and rows is not None and rows.offset is not None
        self.has_exact_null = not (has_offset or len(problems[0].penalty.unpenalized_indices))
        """Whether `create_tasks` returns coefficients that are optimal at the largest alpha."""

    def _upload(self, values: FloatArray | list[FloatArray] | IndexArray) -> Tensor:
        return copy_to_device(values, self.device)

    def _stack_grams(self) -> GramLoss:
        grams = torch.stack([self._upload(model.compute_gram()) for model in self._models])
        grams = torch.nn.functional.pad(grams, (0, 1, 0, 1))
        return GramLoss(grams, None, None, grams.diagonal(dim1=1, dim2=2)[:, None, None])

    def _stack_rows(self) -> BatchRowLoss:
        data, family = self._models[0].device_rows, self._family
        shards = [model.shard for model in self._models if model.shard]
        assert data is not None
        weights = [shard.row_weights.sqrt_weights**2 for shard in shards]
        target_means = self._upload(self._y_means) if family.is_quadratic else None
        fields = family, data.target, target_means, data.offset, self._upload(weights).T, None
        terms = RowTerms(*fields)
        if isinstance(family, Cox):
            response, uses_efron = shards[0].response, family.ties == "efron"
            sums = [
                RiskSums.from_response(response, row, uses_efron, data.storage.device)
                for row in weights
            ]
            terms = CoxTerms(*fields, sums)
        means = self._upload([model.statistics.x_mean for model in self._models])
        origin, raw_weights = (
            data.storage.select_origin(means[0]),
            [shard.row_weights.values for shard in shards],
        )
        return BatchRowLoss(
            data.storage,
            origin,
            (means - origin)[:, None, None],
            raw_weights,
            terms,
            None,
            None,
            {},
        )

    def _estimate_intercepts(self) -> Tensor:
        """Return (F, K, 1): the null model's intercepts, which are exact without an offset."""
        intercepts = self._upload(self._family.apply_link(self._y_means))
        if isinstance(self._loss, BatchRowLoss) and self._loss.terms.offset is not None:
            intercepts = intercepts - self._loss.terms.weights.T @ self._loss.terms.offset
        return intercepts[..., None]

    def _arrange_outputs(self, values: Tensor, outputs: Tensor) -> Tensor:
        """Convert (F, K, ·) to (F, A, k, ·), for tasks that start at `outputs` (A,)."""
        if self.is_coupled:
            return values[:, None].expand(-1, len(outputs), -1, -1)
        return values[:, outputs, None]

    def create_tasks(
        self, alphas: FloatArray, outputs: slice
    ) -> tuple[BatchLoss, BatchPenalty, Tensor]:
        """Return the loss, penalty and null coefficients of each alpha with each of `outputs`."""
        indices = np.arange(outputs.start, outputs.start + 1 if self.is_coupled else outputs.stop)
        task_outputs, loss = self._upload(np.tile(indices, len(alphas))), self._loss
        penalty = replace(
            self.penalty, alphas=self._upload(alphas.repeat(len(indices)))[None, :, None, None]
        )
        loss = replace(
            loss,
            xy_products=None
            if self._xy_products is None
            else self._arrange_outputs(self._xy_products, task_outputs),
            y_squared_norms=sum_fits(self._arrange_outputs(self._y_squared_norms, task_outputs)),
        )
        intercepts = self._arrange_outputs(self._null_intercepts, task_outputs)
        coef = torch.nn.functional.pad(intercepts, (self._models[0].feature_count, 0))
        if not isinstance(loss, BatchRowLoss):
            return loss, penalty, coef
        if not self.is_coupled and self._y_means.shape[1] > 1:
            loss = replace(loss, terms=replace(loss.terms, outputs=task_outputs))
        return loss.convert_if_tall(1.0), penalty, coef

    @property
    def task_size(self) -> int:
        """The elements of the largest array that one output of one alpha needs, in all folds."""
        size = self._models[0].feature_count + 1
        if isinstance(self._loss, BatchRowLoss) and not self._loss.is_blocked:
            size = max(size, self._loss.storage.shape[0])
        return len(self._models) * size
