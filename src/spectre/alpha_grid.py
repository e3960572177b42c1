"""Validation of `alphas`, and the default alpha grid."""

from numbers import Integral
from typing import Any

import numpy as np

from spectre.inputs.arrays import to_real_array, validate_finite
from spectre.runtime.memory import check_memory
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.problem import PenalizedProblem
from spectre.subproblem.statistics import SummaryStatistics

# A ridge path starts at this multiple of the features' total variance, which shrinks every
# principal component of the least-squares solution by at least this factor.
_RIDGE_MAX_ALPHA_FACTOR = 1e3
# The memory that a path needs for an all-zero solution.
_BYTES_PER_ALPHA = 150.0
# Features whose scales are within this ratio share the grid of standardized data.
_MAX_SCALE_RATIO = 10.0
# A feature whose standard deviation is below this fraction of its mean varies by round-off only.
_MIN_RELATIVE_STD = 16 * EPS


def validate_alphas(alphas: Any) -> int | FloatArray:
    """Return `alphas` as a positive count, or as a 1-D array of non-negative values."""
    if isinstance(alphas, Integral) and not isinstance(alphas, bool):
        if int(alphas) < 1:
            raise ValueError(f"alphas must be a count of at least 1, not {alphas}.")
        check_memory(_BYTES_PER_ALPHA * int(alphas), f"A path of {alphas} alphas", "Reduce alphas.")
        return int(alphas)
    values = to_real_array("alphas", alphas).astype(np.float64)
    if values.ndim != 1:
        raise TypeError(f"alphas must be a count or a list of values, not {alphas!r}.")
    if not len(values):
        raise ValueError("alphas is empty; pass at least one value, or a count.")
    validate_finite("alphas", values)
    if (values < 0).any():
        index = (values < 0).argmax()
        raise ValueError(f"alphas must not be negative, but alphas[{index}] is {values[index]}.")
    return values


def count_alphas(alphas: int | FloatArray) -> int:
    """Return the length of the grid that `alphas` specifies."""
    return alphas if isinstance(alphas, int) else len(alphas)


def build_alpha_grid(alphas: int | FloatArray, problem: PenalizedProblem) -> FloatArray:
    """Return `alphas` if it is an array, and otherwise the default grid of that length."""
    if not isinstance(alphas, int):
        return alphas
    max_alpha, min_alpha = compute_alpha_range(problem)
    if len(feature_indices := find_small_scale_features(problem)):
        min_alpha = min(min_alpha, _compute_small_scale_alpha(problem, feature_indices))
    return build_geometric_grid(max_alpha, min_alpha, alphas)


def build_geometric_grid(max_alpha: float, min_alpha: float, count: int) -> FloatArray:
    """Return `count` log-spaced alphas from `max_alpha` down to `min_alpha`."""
    return max_alpha * np.exp(np.linspace(0.0, np.log(min_alpha) - np.log(max_alpha), count))


def compute_alpha_range(problem: PenalizedProblem) -> tuple[float, float]:
    """Return the first and last alpha of a grid that suits the features of the largest scale."""
    statistics, penalty = problem.model.statistics, problem.penalty
    has_ridge = penalty.is_allowed & (penalty.l2_weights > 0)
    # The alpha at which each feature's ridge weight equals its curvature.
    ridge_alphas = problem.curvature * statistics.x_squared_norms[has_ridge]
    ridge_alphas /= penalty.l2_weights[has_ridge]
    if penalty.l1_weights.any():
        max_alpha = problem.max_alpha
    else:
        max_alpha = _RIDGE_MAX_ALPHA_FACTOR * float(ridge_alphas.sum())
    max_alpha = min(max_alpha, 1e300) or 1.0  # If no feature can enter, any grid is valid.
    ridge_alpha = float(ridge_alphas.max(initial=0.0)) or max_alpha
    return max_alpha, _get_min_alpha_ratio(statistics) * min(max_alpha, ridge_alpha)


def find_small_scale_features(problem: PenalizedProblem) -> IndexArray:
    """Return the features whose scale is below `1 / _MAX_SCALE_RATIO` of the largest.

    A feature's scale is its standard deviation over its penalty weight, so there is none with
    `standardize=True` and equal penalty factors.
    """
    statistics, penalty = problem.model.statistics, problem.penalty
    weights = penalty.l1_weights**2 if penalty.l1_weights.any() else penalty.l2_weights
    is_varying = statistics.x_squared_norms > (_MIN_RELATIVE_STD * statistics.x_mean) ** 2
    feature_indices = np.flatnonzero(penalty.is_allowed & is_varying & (weights > 0))
    with np.errstate(over="ignore"):
        squared_scales = statistics.x_squared_norms[feature_indices] / weights[feature_indices]
    return feature_indices[squared_scales < squared_scales.max(initial=0.0) / _MAX_SCALE_RATIO**2]


def _compute_small_scale_alpha(problem: PenalizedProblem, feature_indices: IndexArray) -> float:
    """Return the alpha that penalizes these features as a standardized path's last alpha does."""
    statistics, penalty = problem.model.statistics, problem.penalty
    feature_std = np.sqrt(statistics.x_squared_norms)
    # With n <= p the smallest alphas interpolate y, which is slow and uninformative: stop earlier.
    scales = feature_std[feature_indices] * (1.0 if _is_tall(statistics) else _MAX_SCALE_RATIO)
    group_std = penalty.pool_within_groups(feature_std)
    max_gradient = (problem.null_gradient_norms / np.where(group_std, group_std, 1.0)).max()
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        alphas = np.fmin(
            max_gradient * scales / penalty.l1_weights[feature_indices],
            problem.curvature * scales**2 / penalty.l2_weights[feature_indices],
        )
    min_alpha = _get_min_alpha_ratio(statistics) * float(alphas.min())
    return min_alpha or np.inf


def _is_tall(statistics: SummaryStatistics) -> bool:
    return statistics.sample_count > len(statistics.x_mean)


def _get_min_alpha_ratio(statistics: SummaryStatistics) -> float:
    return 1e-3 if _is_tall(statistics) else 1e-2
