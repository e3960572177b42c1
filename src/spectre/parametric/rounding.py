"""The effect of storing a float64 solution in a layer of lower precision."""

import warnings
from typing import Any

import numpy as np
import torch

from spectre.penalties.base import Penalty
from spectre.results.fit import Fit
from spectre.runtime.types import FloatArray
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.loss_requests import LossRequest
from spectre.subproblem.row_shard import WorkingColumns
from spectre.subproblem.statistics import SummaryStatistics

# The warning requires a round-off error above both these fractions: of the fit's RMS error, and of
# the target's standard deviation. The second prevents warnings for nearly perfect fits.
_RESIDUAL_FRACTION, _TARGET_STD_FRACTION = 1e-2, 1e-3


def warn_on_precision_loss(
    dtype: torch.dtype, coef: FloatArray, statistics: SummaryStatistics, objective: float
) -> None:
    """Warn if round-off in `dtype` is significant in the predictions of `coef` (out, in)."""
    if dtype == torch.float64:
        return
    # The round-off error of each term `wⱼ xⱼ` of a prediction is proportional to its magnitude.
    term_squares = np.square(coef).sum(axis=0) * (statistics.x_mean**2 + statistics.x_squared_norms)
    target_mean_square = float(np.square(statistics.y_mean).sum())
    roundoff_variance = (torch.finfo(dtype).eps / 2) ** 2 * (
        term_squares.sum() + target_mean_square
    )
    target_variance = statistics.y_squared_norms.sum()
    threshold = max(
        _RESIDUAL_FRACTION**2 * 2 * objective, _TARGET_STD_FRACTION**2 * target_variance
    )
    if target_variance and roundoff_variance > threshold:
        is_feature = term_squares.max() > target_mean_square
        cause = f"column {term_squares.argmax()}" if is_feature else "the target"
        warnings.warn(
            f"A {dtype} layer cannot hold this solution accurately: round-off in {cause} changes "
            f"each prediction by about {roundoff_variance**0.5:.2g}. Convert the layer to float64 "
            f"with .double(), or center {cause}.",
            stacklevel=2,
        )


def bound_rounded_gap(
    fit: Fit,
    rounded_coef: FloatArray,
    bias_error: FloatArray,
    penalty: Penalty,
    statistics: SummaryStatistics,
) -> float:
    """Return a duality gap for `rounded_coef` (out, in), the coefficients of `fit` as stored.

    With `δ` the rounding error and `w − δ` feasible, `P(w − δ) ≥ min P` gives
    `P(w + δ) − min P ≤ 2 gap + (P(w + δ) − 2 P(w) + P(w − δ))`, which is second order in `δ`.
    Coefficients within `|δ|` of a bound get the first-order Cauchy-Schwarz bound instead.
    `bias_error` (out,) is the distance from the optimal bias for `rounded_coef`.
    """
    coef, bias_term = fit._coef.reshape(rounded_coef.shape), bias_error @ bias_error / 2
    indices = np.flatnonzero(penalty.expand_to_groups(rounded_coef != coef).any(axis=0))
    if not len(indices):
        return float(fit.gap + bias_term)
    coef, penalty = coef[:, indices], penalty.select_features(indices)
    column_norms = np.sqrt(statistics.x_squared_norms[indices])

    def evaluate_penalty(values: FloatArray) -> Any:
        return fit.alpha * penalty.compute_value(values)

    error = interior_error = rounded_coef[:, indices] - coef
    has_bounds = len(penalty.bounds) > 0
    if has_bounds:
        lower, upper = penalty.bounds.T
        is_interior = np.abs(error) <= np.minimum(coef - lower, upper - coef)
        interior_error = np.where(is_interior, error, 0.0)
    interior_norm = np.linalg.norm(np.abs(interior_error) @ column_norms)
    forward = evaluate_penalty(coef + interior_error)
    backward = evaluate_penalty(coef - interior_error)
    gap = 2 * fit.gap + interior_norm**2 + max(forward - 2 * evaluate_penalty(coef) + backward, 0.0)
    if has_bounds:
        boundary_norm = np.linalg.norm(np.abs(error - interior_error) @ column_norms)
        gap += boundary_norm * (np.sqrt(2 * (fit.objective + gap)) + boundary_norm / 2)
        gap += abs(evaluate_penalty(coef + error) - forward)
    return float(gap + bias_term)


def measure_rounded_gap(
    fit: Fit, model: QuadraticModel, coefs: FloatArray, biases: FloatArray, penalty: Penalty
) -> float:
    """Return the gap of `fit` plus the increase of its objective from rounding, for any family.

    `coefs` (2, out, in) and `biases` (2, out), at the features' means, are exact and rounded.
    """
    indices, statistics = np.flatnonzero(coefs.any(axis=(0, 1))), model.statistics
    outputs = slice(0, model.output_count)
    columns = WorkingColumns.from_statistics(statistics, indices, outputs)
    values = np.concatenate([coefs[..., indices], biases[..., None]], axis=2)
    objectives = model.sum_request(LossRequest(columns, values), indices)
    objectives += fit.alpha * penalty.compute_value(coefs)
    return fit.gap + abs(float(objectives[1] - objectives[0]))


def warn_on_gap_increase(dtype: torch.dtype, gap: float, fit: Fit) -> None:
    """Warn if rounding has raised the gap of `fit` to `gap`, and that is significant."""
    if not gap <= 2 * fit.gap + _RESIDUAL_FRACTION**2 * fit.objective + _TARGET_STD_FRACTION**4:
        warnings.warn(
            f"A {dtype} layer cannot hold this solution accurately: round-off raises its objective "
            f"of {fit.objective:.3g} by {gap:.2g}. Convert the layer to float64 with .double(), or "
            "center the features.",
            stacklevel=2,
        )
