"""The score of a linear predictor on rows, against a null model of those rows."""

from dataclasses import replace

import numpy as np

from spectre.inputs.quadratic_models import build_row_model
from spectre.inputs.rows import ValidatedRows
from spectre.inputs.tensors import move_to_host
from spectre.penalties.bounds import UNBOUNDED
from spectre.penalties.elastic_net import ElasticNetPenalty
from spectre.results.metrics import ErrorSums, compute_explained_fraction
from spectre.runtime.types import FloatArray
from spectre.solver.likelihood.problem import LikelihoodProblem


def compute_score(rows: ValidatedRows, linear_predictor: FloatArray) -> float:
    """Return the mean fraction of deviance explained by `linear_predictor` (n, k).

    It excludes the offset of `rows`. The null model has that offset, and the best intercept.
    """
    family, row_indices = rows.family, np.flatnonzero(rows.row_weights)
    y = move_to_host(rows.y).astype(np.float64)
    rows = replace(rows, X=np.zeros((len(y), 1)), y=y).select_rows(row_indices)
    (y, offset, _), weights, linear_predictor = (
        rows.response,
        rows.row_weights,
        linear_predictor[row_indices],
    )
    if offset is not None and family.is_quadratic:
        y, offset = y - offset, None
    if offset is not None:
        linear_predictor = linear_predictor + offset
    if family.is_survival:
        if not y.any():
            raise ValueError("y has no events, so the partial deviance is undefined.")
        null_predictor = np.zeros(y.shape) if offset is None else offset
        predictors = np.array([linear_predictor.T, null_predictor.T])
        losses = family.create_loss(rows.response, weights).compute_derivatives(predictors).loss
        return float(compute_explained_fraction(losses[:1], losses[1:])[0])
    with np.errstate(over="ignore"):
        sums = ErrorSums.from_predictions(y, linear_predictor, weights, family)
    if offset is not None:
        sums = replace(sums, null_deviance=_compute_null_deviance(rows, sums.target_mean))
    return float(sums.compute_scores().mean())


def _compute_null_deviance(rows: ValidatedRows, target_mean: FloatArray) -> FloatArray:
    """Return the summed deviances (k,) at the best intercepts, given the offset of `rows`."""
    family, (y, offset, _), deviance = rows.family, rows.response, np.zeros(len(target_mean))
    assert offset is not None
    # The intercept of an absent class or an all-zero count tends to −∞, and its deviance to 0.
    is_fitted = np.array(
        [not family.explain_degenerate_target(mean) for mean in target_mean[:, None]]
    )
    if family.couples_outputs:
        is_fitted = (target_mean > 0) & (target_mean < 1)
    if is_fitted.any():
        model = build_row_model(
            replace(rows, y=y[:, is_fitted], offset=offset[:, is_fitted]), rows.weights, True
        )
        problem = LikelihoodProblem(
            model, family, ElasticNetPenalty(np.ones(1), np.ones(1), UNBOUNDED), True
        )
        _, mean_deviance = problem.compute_residual_gradient(np.zeros((model.output_count, 1)))
        deviance[is_fitted] = mean_deviance * rows.row_weights.sum()
    return deviance
