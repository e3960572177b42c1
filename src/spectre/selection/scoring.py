"""The option `scoring`: the error of a fold's fits on its test rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.families.base import Family
from spectre.inputs import scalars
from spectre.runtime.types import FloatArray
from spectre.selection.concordance import compute_auc, compute_concordance
from spectre.selection.fold_models import FoldModels
from spectre.solver.solution import SolutionBlock, flatten_block
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.loss_requests import LossRequest
from spectre.subproblem.prediction_request import PredictionRequest, Predictions
from spectre.subproblem.row_shard import WorkingColumns

type BlockScorer = Callable[[SolutionBlock], FloatArray]
"""Returns the errors (m, k) of a block. Coupled outputs have equal shares of one error."""

ERROR_NAMES = {
    "deviance": "deviance",
    "mse": "mean squared error",
    "mae": "mean absolute error",
    "misclassification": "misclassification rate",
    "auc": "1 − AUC",
    "c_index": "1 − C-index",
}
# The linear predictors that are computed at a time.
_MAX_PREDICTION_SIZE = 2**23


@dataclass(frozen=True)
class Scoring:
    family: Family
    metric: str | Callable[..., Any] = "deviance"

    @classmethod
    def from_option(cls, scoring: Any, family: Family) -> Scoring:
        if callable(scoring):
            return cls(family, scoring)
        choices = ["deviance", *(["c_index"] if family.is_survival else ["mse", "mae"])]
        choices += ["misclassification", "auc"] * family.is_classification
        if scalars.validate_choice("scoring", scoring, ERROR_NAMES) not in choices:
            raise ValueError(
                f"scoring={scoring!r} does not apply to family={family.name!r}. "
                f"Its choices are: {', '.join(choices)}."
            )
        return cls(family, "deviance" if family.is_quadratic and scoring == "mse" else scoring)

    @property
    def is_squared_error(self) -> bool:
        """Whether it is the Gaussian deviance, which moments determine."""
        return self.family.is_quadratic and self.metric == "deviance"

    @property
    def error_name(self) -> str:
        if callable(self.metric):
            return "error"
        return ERROR_NAMES["mse" if self.is_squared_error else self.metric]

    def create_scorer(
        self, fold_models: FoldModels, fold: int, train_model: QuadraticModel
    ) -> BlockScorer:
        if self.family.is_survival and self.metric == "deviance":
            # A test set's own risk sets would be too small (Verweij and van Houwelingen, 1993).
            union, test_weight = fold_models.build_union_model(fold), fold_models.fold_weights[fold]
            return lambda block: (
                (_sum_deviance(union, block) - _sum_deviance(train_model, block)) / test_weight
            )
        model = fold_models.build_test_model(fold, use_moments=self.is_squared_error)
        if self.is_squared_error:
            return lambda block: _compute_squared_errors(model, block)
        if self.metric == "deviance":
            return lambda block: _sum_deviance(model, block) / model.statistics.total_weight
        return lambda block: self._score_predictions(model, block)

    def _score_predictions(self, model: QuadraticModel, block: SolutionBlock) -> FloatArray:
        columns, coef = _center_block(model, block)
        step = max(1, _MAX_PREDICTION_SIZE // (coef.shape[1] * model.statistics.row_count))
        errors = np.empty(block.gap.shape)
        for start in range(0, len(coef), step):
            request = PredictionRequest(columns, coef[start : start + step])
            predictions = Predictions.concatenate(model.sum_request(request, block.feature_indices))
            with np.errstate(over="ignore"):
                errors[start : start + step] = self._compute_errors(predictions)
        return errors

    def _compute_errors(self, predictions: Predictions) -> FloatArray:
        """Return the errors (m, k), or (m, 1) with each output's share."""
        (target, _, intervals), weights, linear_predictor = predictions
        output_count, mean_weights = target.shape[1], weights / weights.sum()
        if callable(self.metric):
            return self._call_metric(self.metric, predictions)
        if intervals is not None:
            concordance = compute_concordance(
                intervals, target[:, 0], weights, linear_predictor[:, 0]
            )
            return 1 - concordance[:, None]
        if self.metric == "misclassification" and self.family.couples_outputs:
            is_wrong = linear_predictor.argmax(axis=1) != target.argmax(axis=1)
            return np.asarray((is_wrong @ mean_weights)[:, None] / output_count)
        if self.metric == "misclassification":
            return np.asarray(np.abs(target.T - (linear_predictor > 0)) @ mean_weights)
        mean = self.family.apply_inverse_link(linear_predictor.transpose(0, 2, 1))
        if self.metric != "auc":
            return np.asarray(
                mean_weights @ np.abs(target - mean) ** (2 if self.metric == "mse" else 1)
            )
        scores = mean.transpose(0, 2, 1) if self.family.couples_outputs else linear_predictor
        errors = (
            1 - np.array([compute_auc(y, weights, scores[:, i]) for i, y in enumerate(target.T)]).T
        )
        if self.family.couples_outputs:  # Each class that has test rows, against the rest.
            return np.asarray(
                errors[:, target.any(axis=0)].mean(axis=1, keepdims=True) / output_count
            )
        return errors

    def _call_metric(self, metric: Callable[..., Any], predictions: Predictions) -> FloatArray:
        (target, _, intervals), weights, linear_predictor = predictions
        if self.family.couples_outputs:
            calls = [[(target.argmax(axis=1), values.T)] for values in linear_predictor]
        else:
            targets = list(target.T)
            if intervals is not None:
                times = intervals[:, 1:2] if np.isinf(intervals[0, 0]) else intervals[:, :2]
                targets = [np.column_stack([times, target])]
            calls = [list(zip(targets, values, strict=True)) for values in linear_predictor]
        errors = np.array(
            [[float(metric(y.copy(), eta, weights.copy())) for y, eta in row] for row in calls]
        )
        if np.isnan(errors).any():
            raise ValueError("The function passed as scoring returned NaN for a fold.")
        return np.asarray(errors * (errors.shape[1] / target.shape[1]))


def _center_block(model: QuadraticModel, block: SolutionBlock) -> tuple[WorkingColumns, FloatArray]:
    """Return the columns and coefficients of a request on `model` for the fits of `block`."""
    columns = WorkingColumns.from_statistics(
        model.statistics, block.feature_indices, block.index_slices[1]
    )
    intercept = block.intercept + block.coef @ columns.center
    return columns, np.concatenate([block.coef, intercept[..., None]], axis=2)


def _sum_deviance(model: QuadraticModel, block: SolutionBlock) -> FloatArray:
    """Return the weighted sum of the deviance, shared equally among the block's outputs."""
    columns, coef = _center_block(model, block)
    loss: FloatArray = model.sum_request(LossRequest(columns, coef), block.feature_indices)
    return np.asarray(loss[:, None] * (2 * columns.total_weight / coef.shape[1]))


def _compute_squared_errors(test_model: QuadraticModel, block: SolutionBlock) -> FloatArray:
    """Return the weighted mean squared errors: the residuals' variance plus their squared mean."""
    feature_indices, outputs = block.feature_indices, block.index_slices[1]
    test_intercept = test_model.statistics.compute_intercept(feature_indices, block.coef, outputs)
    residual_mean = test_intercept - block.intercept
    residual_variance = test_model.compute_rss(
        feature_indices, *flatten_block(block.first_output_index, block.coef)
    )
    return residual_variance.reshape(residual_mean.shape) + residual_mean**2
