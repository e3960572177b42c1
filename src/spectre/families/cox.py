"""The Cox proportional hazards model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.families import risk_flows
from spectre.families.base import Derivatives, Response, RowHessian, RowLoss
from spectre.families.baseline_hazard import BaselineHazard
from spectre.families.poisson import LogLinkFamily
from spectre.families.risk_sets import build_risk_sets
from spectre.matrix.block import FeatureBlock
from spectre.runtime.threads import get_thread_count, run_parallel, split_range
from spectre.runtime.types import FloatArray, IndexArray

# The elements of the columns that are multiplied by the Hessian at a time.
_PANEL_SIZE = 2**19
# The cost of a kernel for each edge and fit.
_EDGE_COST = 40.0


class CoxLoss(RowLoss):
    """Half the partial deviance. Its curvature is the share of each edge of the risk sets."""

    def __init__(self, response: Response, weights: FloatArray, uses_efron: bool) -> None:
        assert response.intervals is not None
        self._event_weights, self._intervals = weights * response.y[:, 0], response.intervals
        self._graph, self._term_rows, saturated_sums = build_risk_sets(
            response.intervals, response.y[:, 0].astype(np.int64), weights, uses_efron
        )
        self._log_saturated_sums = np.log(saturated_sums)
        self.roundoff_scale = float(self._graph.term_weights @ (1 + abs(self._log_saturated_sums)))

    def _run_kernel(self, kernel: Callable[..., None], *arrays: FloatArray) -> None:
        """Divide the fits among threads. An array of length 1 applies to all of them."""
        count = max(map(len, arrays))
        cost = _EDGE_COST * count * len(self._graph.sources)

        def run_part(part: slice) -> None:
            kernel(self._graph, *(array[part] if len(array) > 1 else array for array in arrays))

        run_parallel(run_part, split_range(count, get_thread_count(cost)), cost)

    def _evaluate_fits(self, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Replace `η` (m, n) by the flows. Return the terms' log sums and the edges' shares."""
        shifts, sums = np.empty((2, len(values), len(self._term_rows)))
        shares = np.empty((len(values), len(self._graph.sources)))
        self._run_kernel(risk_flows.evaluate_fits, values, shifts, sums, shares)
        return shifts + np.log(sums), shares

    def compute_baseline(self, linear_predictor: FloatArray) -> BaselineHazard:
        """Return the baseline hazard of each fit, under the tie rule of this loss."""
        log_sums = self._evaluate_fits(linear_predictor[:, 0].copy())[0]
        _, times, strata = self._intervals[self._term_rows].T
        log_hazards = np.log(self._graph.term_weights) - log_sums
        return BaselineHazard(times.copy(), strata.astype(np.int64), log_hazards)

    def compute_derivatives(self, linear_predictor: FloatArray) -> Derivatives:
        values = np.ascontiguousarray(linear_predictor[:, 0])
        event_sums = values @ self._event_weights
        log_sums, shares = self._evaluate_fits(values)
        loss = (log_sums - self._log_saturated_sums) @ self._graph.term_weights - event_sums
        residual = np.subtract(self._event_weights, values, out=values)[:, None]
        return Derivatives(np.abs(loss), np.ones(len(loss)), residual, shares)

    def multiply_hessian(self, curvature: FloatArray, vectors: FloatArray) -> FloatArray:
        products = vectors[:, 0].copy()
        self._run_kernel(risk_flows.multiply_hessian, curvature, products)
        return products[:, None]

    def get_row_hessian(self, curvature: FloatArray) -> RowHessian:
        flows = risk_flows.compute_flows(self._graph, curvature[0])
        diagonal = flows[None, : len(self._event_weights)]
        buffers = np.empty(len(flows)), np.empty(curvature.shape[1])
        risk_sets = risk_flows.RiskHessian(self._graph, curvature[0], flows, *buffers)
        return RowHessian(diagonal, diagonal[:0], risk_sets)

    def compute_gram(
        self, curvature: FloatArray, block: FeatureBlock, outputs: IndexArray, columns: IndexArray
    ) -> FloatArray:
        gram, size = np.empty((len(columns), len(columns))), len(columns) * len(self._event_weights)
        for panel in split_range(len(columns), -(-size // _PANEL_SIZE)):
            products = self.multiply_hessian(
                curvature, block.extract_columns(columns[panel])[:, None]
            )
            gram[panel] = block.multiply_transpose(products[:, 0]).take(columns, axis=1)
        return (gram + gram.T) / 2

    def build_dual_point(
        self, derivatives: Derivatives, curvature: FloatArray, step: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        flows, gaps = step[:, 0].copy(), np.empty(len(step))
        self._run_kernel(risk_flows.build_dual_flows, derivatives.curvature, curvature, flows, gaps)
        return np.subtract(self._event_weights, flows, out=flows)[:, None], gaps


@dataclass(frozen=True)
class Cox(LogLinkFamily):
    """The partial likelihood, in which `exp(η)` is the relative risk. It has no unit deviance."""

    name = "cox"
    is_survival = True
    ties: str

    def explain_degenerate_target(self, target_mean: FloatArray) -> str | None:
        return None if target_mean[0] > 0 else "y has no events"

    def compute_deviance(self, target: Any, linear_predictor: Any) -> Any:
        raise NotImplementedError("The partial deviance of family='cox' is not a sum over rows.")

    def compute_gradient(self, target: Any, linear_predictor: Any) -> Any:
        return self.compute_deviance(target, linear_predictor)

    def compute_curvature(self, target: Any, linear_predictor: Any) -> Any:
        return self.compute_deviance(target, linear_predictor)

    def create_loss(self, response: Response, weights: FloatArray) -> CoxLoss:
        return CoxLoss(response, weights, self.ties == "efron")
