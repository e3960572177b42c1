"""A family's loss as a function of linear predictors (n, F, A, k), on a block of rows."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
lazy import torch

from spectre.families.base import Family, Response
from spectre.families.risk_sets import build_risk_sets, factor_risk_graph
from spectre.matrix.device_storage import copy_to_device, upload_sparse
from spectre.runtime.types import FloatArray
from spectre.solver.device.loss import Tensor

# A risk set with less than this fraction of the largest risk has lost terms to underflow.
_MIN_RISK_SUM = 1e-280


@dataclass(frozen=True)
class RowTerms:
    """A loss that is a sum over the rows."""

    family: Family
    target: Tensor
    """(n, K), for all outputs and of any dtype."""
    target_means: Tensor | None
    """(F, K): what each fold of the squared loss subtracts from the target."""
    offset: Tensor | None
    """(n, K)"""
    weights: Tensor
    """(n, F): they sum to 1 in each fold."""
    outputs: Tensor | None
    """(A,): the one output of each task, or None if each has all."""

    needs_all_rows: ClassVar[bool] = False

    @property
    def output_count(self) -> int:
        return self.target.shape[1] if self.outputs is None else 1

    def select_tasks(self, tasks: Tensor) -> Self:
        return self if self.outputs is None else replace(self, outputs=self.outputs[tasks])

    def _select_outputs(self, values: Tensor) -> Tensor:
        """Convert (·, K) to (·, A or 1, k)."""
        return values[:, None] if self.outputs is None else values[:, self.outputs, None]

    def _read_rows(self, rows: slice, linear_predictor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the target, the predictor with its offset, and the weights, all broadcastable."""
        target = self._select_outputs(self.target[rows])[:, None].double()
        if self.target_means is not None:
            target = target - self._select_outputs(self.target_means)
        if self.offset is not None:
            linear_predictor = linear_predictor + self._select_outputs(self.offset[rows])[:, None]
        weights = self.weights[rows, :, None, None]
        # A row of weight zero may have a predictor whose loss overflows.
        return target, torch.where(weights > 0, linear_predictor, 0.0), weights

    def evaluate_rows(self, rows: slice, linear_predictor: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss (F, A), and its negative gradient in the predictors."""
        target, eta, weights = self._read_rows(rows, linear_predictor)
        loss = (self.family.compute_deviance(target, eta) * weights).sum(dim=(0, 3)) / 2
        return loss, self.family.compute_gradient(target, eta) * -weights

    def measure_rows(self, rows: slice, linear_predictor: Tensor) -> Tensor:
        """Return (3, F, A): the squared residual norm, total curvature and scale of the loss."""
        target, eta, weights = self._read_rows(rows, linear_predictor)
        curvature = self.family.compute_curvature(target, eta)
        terms = (
            self.family.compute_gradient(target, eta) ** 2,
            curvature * (1 - curvature) if self.family.couples_outputs else curvature,
            self.family.compute_loss_scale(target).expand_as(eta),
        )
        return torch.stack([(term * weights).sum(dim=(0, 3)) for term in terms])

    def factor_hessian(
        self, rows: slice, fold: int, linear_predictor: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return `h` (n, A, k) and `V` (A, ·, k c) for the Hessian in `columns` (n, c) of one fold.

        That is `columnsᵀ diag(h) columns` for each output, less `Vᵀ V`.
        """
        target, eta, weights = self._read_rows(rows, linear_predictor)
        curvature, weights = self.family.compute_curvature(target, eta)[:, fold], weights[:, fold]
        if not self.family.couples_outputs:
            return curvature * weights, None
        factor = (curvature * weights.sqrt())[..., None] * columns[:, None, None]
        return curvature * weights, factor.flatten(2).transpose(0, 1)


class RiskSums(NamedTuple):
    """The risk sets of one fold, as a product of two sparse matrices without negative entries."""

    factors: list[Tensor]
    transposed_factors: list[Tensor]
    term_weights: Tensor
    """(T, 1), as is the next."""
    log_saturated_sums: Tensor
    event_weights: Tensor
    """(n, 1)"""

    @classmethod
    def from_response(
        cls, response: Response, weights: FloatArray, uses_efron: bool, device: str
    ) -> RiskSums:
        assert response.intervals is not None
        events, rows = response.y[:, 0].astype(np.int64), weights.nonzero()[0]
        graph, _, saturated_sums = build_risk_sets(
            response.intervals[rows], events[rows], weights[rows], uses_efron, is_shallow=True
        )
        factors = factor_risk_graph(graph, rows, len(weights))
        columns = graph.term_weights, np.log(saturated_sums), weights * events
        term_weights, logs, event_weights = (copy_to_device(c[:, None], device) for c in columns)
        return cls(
            [upload_sparse(factor, device) for factor in factors],
            [upload_sparse(factor.T, device) for factor in factors],
            term_weights,
            logs,
            event_weights,
        )

    def sum_risk_sets(self, values: Tensor) -> Tensor:
        return torch.sparse.mm(self.factors[0], torch.sparse.mm(self.factors[1], values))

    def evaluate_risks(self, eta: Tensor, is_used: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the loss (A,), the scaled risks, their sums and the flows, at `eta` (n, A)."""
        eta = torch.where(is_used, eta, -torch.inf)
        eta = eta - eta.amax(dim=0)
        sums = self.sum_risk_sets(risks := eta.exp())
        loss = (self.term_weights * (sums.log() - self.log_saturated_sums)).sum(dim=0)
        loss -= (self.event_weights * torch.where(is_used, eta, 0.0)).sum(dim=0)
        loss = torch.where(sums.amin(dim=0) > _MIN_RISK_SUM, loss.abs(), torch.inf)
        hazards = self.term_weights / sums
        for factor in self.transposed_factors:
            hazards = torch.sparse.mm(factor, hazards)
        return loss, risks, sums, risks * hazards


@dataclass(frozen=True)
class CoxTerms(RowTerms):
    risk_sums: list[RiskSums]

    needs_all_rows = True

    def _evaluate_fold(self, fold: int, linear_predictor: Tensor) -> tuple[Tensor, ...]:
        eta = linear_predictor[:, fold, :, 0] + (0.0 if self.offset is None else self.offset)
        return self.risk_sums[fold].evaluate_risks(eta, self.weights[:, fold, None] > 0)

    def evaluate_rows(self, rows: slice, linear_predictor: Tensor) -> tuple[Tensor, Tensor]:
        losses, residuals = [], []
        for fold, sums in enumerate(self.risk_sums):
            loss, _, _, flows = self._evaluate_fold(fold, linear_predictor)
            losses.append(loss)
            residuals.append(sums.event_weights - flows)
        return torch.stack(losses), torch.stack(residuals, dim=1)[..., None]

    def measure_rows(self, rows: slice, linear_predictor: Tensor) -> Tensor:
        residuals, weights = (
            self.evaluate_rows(rows, linear_predictor)[1][..., 0],
            self.weights[..., None],
        )
        squared_norms = torch.where(weights > 0, residuals**2 / weights, 0.0).sum(dim=0)
        scales = [(s.term_weights * (1 + s.log_saturated_sums.abs())).sum() for s in self.risk_sums]
        loss_scales = torch.stack(scales)[:, None].expand_as(squared_norms)
        return torch.stack([squared_norms, torch.ones_like(squared_norms), loss_scales])

    def factor_hessian(
        self, rows: slice, fold: int, linear_predictor: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        risk_sums, (_, risks, sums, flows) = (
            self.risk_sums[fold],
            self._evaluate_fold(fold, linear_predictor),
        )
        moments = risk_sums.sum_risk_sets((risks[..., None] * columns[:, None]).flatten(1))
        factor = moments.unflatten(1, (-1, columns.shape[1]))
        return flows[..., None], (
            factor * (risk_sums.term_weights.sqrt() / sums)[..., None]
        ).transpose(0, 1)
