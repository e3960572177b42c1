"""Extension of a default cross-validation grid toward smaller alphas."""

import numpy as np

from spectre.alpha_grid import find_small_scale_features
from spectre.runtime.types import EPS, IndexArray
from spectre.selection.grid_search import CrossValidationRun
from spectre.solver.solution import gather_coef

# Without noise the error decreases indefinitely. So consecutive extensions are limited in number,
# and each must lower the error by a minimum fraction.
_MAX_EXTENSIONS = 6
_MIN_RELATIVE_IMPROVEMENT = 1e-4
# An error within this fraction of the minimum is on a plateau, and has not started to rise.
_PLATEAU_TOLERANCE = 0.01


def extend_grid(run: CrossValidationRun) -> None:
    """Append a decade of alphas at a time to `run`, while a smaller alpha may lower the error."""
    if len(run.alphas) < 2:
        return
    step_ratio = run.alphas[-1] / run.alphas[-2]
    steps_per_decade = np.ceil(np.log(0.1) / np.log(step_ratio) - 1e-6)
    factors = step_ratio ** np.arange(1, steps_per_decade + 1)
    small_scale_indices = find_small_scale_features(run.full_problem)
    previous_error = np.full_like(run.curve.mean_error[-1], np.inf)
    extension_count = 0
    while not run.is_truncated and run.alphas[-1] * factors[-1] > 0.0:
        last_error = run.curve.mean_error[-1]
        is_min_at_end = run.curve.select_alpha_indices("min") == len(run.alphas) - 1
        has_improved = last_error + _MIN_RELATIVE_IMPROVEMENT * np.abs(last_error) < previous_error
        if len(small_scale_indices) and _has_suppressed_signal(run, small_scale_indices):
            extension_count = 0
        elif extension_count == _MAX_EXTENSIONS or not (is_min_at_end & has_improved).any():
            return
        run.append_alphas(run.alphas[-1] * factors)
        previous_error = last_error
        extension_count += 1


def _has_suppressed_signal(run: CrossValidationRun, feature_indices: IndexArray) -> bool:
    """Return whether the penalty at the last alpha suppresses a signal in these features.

    The error curve is flat, or rises, until alpha reaches their scale. So this tests each feature's
    squared z-score against the residual of the last solution on all rows.
    """
    problem, alpha = run.full_problem, run.alphas[-1]
    statistics, penalty, family = problem.model.statistics, problem.penalty, problem.family
    coef = gather_coef(run.full_blocks, len(run.alphas) - 1, statistics)
    gradient, deviance = problem.compute_residual_gradient(coef)
    # Any gradient beyond the penalty's derivative is the multiplier of an active bound.
    l1_weights, norm_scales, _ = penalty.split_l1_term()
    penalty_derivative = alpha * (l1_weights + norm_scales + penalty.l2_weights * np.abs(coef))
    gradient = np.minimum(np.abs(gradient), penalty_derivative)
    curvatures = problem.curvature * statistics.x_squared_norms[feature_indices]
    deviance_decrease = gradient[:, feature_indices] ** 2 / curvatures
    if family.is_classification or family.is_survival:
        deviance = np.ones(len(deviance))  # Their dispersion is 1.
    if not run.per_output:
        deviance_decrease = deviance_decrease.sum(0, keepdims=True)
        deviance = deviance.sum(keepdims=True)
    min_error = run.curve.mean_error.min(axis=0)
    is_flat = run.curve.mean_error[-1] <= min_error + _PLATEAU_TOLERANCE * np.abs(min_error)
    # Once the error rises, only a z-score beyond the largest expected from noise is a signal.
    threshold = np.where(is_flat, 1.0, 2 * np.log(2 * len(feature_indices)))
    dispersion = min_error if run.scoring.is_squared_error else deviance
    dispersion = dispersion + EPS * (
        statistics.y_squared_norms.sum() if family.is_quadratic else problem.curvature
    )
    has_signal = statistics.sample_count * deviance_decrease.max(axis=1) > threshold * dispersion
    return bool(has_signal.any())
