"""What both descent methods share: the warm start, the stopping test and the convergence rate."""

from typing import Any, NamedTuple

import numpy as np

from spectre.penalties.bounds import clip_to_interval, get_interval
from spectre.penalties.group_kernels import GroupArrays, compute_gap_terms
from spectre.runtime.jit import kernel, shared_kernel
from spectre.runtime.types import FloatArray
from spectre.solver.acceleration import ANDERSON_DEPTH, extrapolate_linearly
from spectre.solver.certificate import add_squared_loss
from spectre.solver.iterate import Iterate

# The gap is evaluated again after this fraction of the steps that are predicted to remain.
_CHECK_FRACTION = 0.8
# The assumed rate rises by this factor with each alpha, so that a slow descent is tried again.
_RATE_RECOVERY = 1.1
_MIN_RATE = 1e-6
# Early rates are unreliable, so descent first runs for this fraction of an alternative's cost.
_MIN_TRIAL_FRACTION = 0.08
# A far smaller error says nothing about the rate: the solution may be exact, or zero.
_MIN_ERROR = 1e-3

PROGRESS_DTYPE = np.dtype(
    [
        ("rate", np.float64),  # The decrease of the error's logarithm in each step.
        ("has_gram", np.float64),  # 1 once Newton's method has computed a Gram matrix.
        ("first_interval", np.float64),  # The steps before the first evaluation of an alpha.
        ("radial_count", np.float64),  # The radial steps that an alpha is expected to take.
        # The rest apply to one alpha.
        ("step_count", np.float64),
        ("first_step_count", np.float64),  # That of the first evaluation, or 0 before it.
        ("first_log_error", np.float64),
        ("remaining_steps", np.float64),
    ]
)


class PathRequest(NamedTuple):
    """m alphas, which are solved in order to a relative gap of `tol`, or to round-off."""

    alphas: FloatArray
    factors: FloatArray
    """The extrapolation factor of each alpha."""
    tol: float
    coefs: FloatArray
    """(m + 2, k, s): two earlier fits, followed by the solutions."""


def create_progress() -> Any:
    progress = np.zeros(1, PROGRESS_DTYPE)
    progress["rate"] = progress["first_interval"] = progress["radial_count"] = 1.0
    return progress


@shared_kernel
def reset_progress(progress: Any) -> None:
    """Prepare the record `progress` for the next alpha."""
    progress["rate"] *= _RATE_RECOVERY
    progress["radial_count"] = max(progress["radial_count"] / _RATE_RECOVERY, 1.0)
    progress["step_count"] = progress["first_step_count"] = 0.0


@shared_kernel
def record_error(progress: Any, error: float) -> float:
    """Update the rate, given the `error` in tolerances. Return the steps until the next check."""
    if not error < np.inf:
        progress["remaining_steps"] = np.inf
        return 1.0
    log_error, span = (
        np.log(max(error, _MIN_ERROR)),
        progress["step_count"] - progress["first_step_count"],
    )
    if progress["first_step_count"] == 0.0:
        progress["first_step_count"], progress["first_log_error"] = (
            progress["step_count"],
            log_error,
        )
    else:
        # A few steps say little about the rate, because acceleration needs a full cycle.
        min_rate = _MIN_RATE if span > 2 * ANDERSON_DEPTH else progress["rate"] / 2
        progress["rate"] = max((progress["first_log_error"] - log_error) / span, min_rate)
    progress["remaining_steps"] = log_error / progress["rate"]
    return max(1.0, min(_CHECK_FRACTION * progress["remaining_steps"], 12 + progress["step_count"]))


@shared_kernel
def is_too_slow(progress: Any, max_steps: float) -> bool:
    """Return whether an alternative that costs `max_steps` is expected to be cheaper."""
    exceeds_limit = progress["step_count"] > 2 * (max_steps + ANDERSON_DEPTH + 1)
    has_rate = progress["step_count"] >= _MIN_TRIAL_FRACTION * max_steps
    return exceeds_limit or not progress["remaining_steps"] <= (max_steps if has_rate else 1e300)


@kernel
def measure_error(
    iterate: Iterate, alpha: float, tol: float, arrays: GroupArrays
) -> tuple[float, float, float]:
    """Return the error, the objective and the KKT violation. The error is at most 1 if solved."""
    terms = compute_gap_terms(iterate.coef, iterate.negative_gradient, alpha, arrays)
    gap, objective, violation = add_squared_loss(terms, iterate.rss[0])
    error = gap / (tol * objective) if gap < violation * tol * objective else violation
    return error, objective, violation


@kernel
def extrapolate_groups(request: PathRequest, index: int, arrays: GroupArrays) -> None:
    """Write the warm start of alpha `index` in place of its solution. It stops at breakpoints."""
    previous, current, out = (
        request.coefs[index],
        request.coefs[index + 1],
        request.coefs[index + 2],
    )
    for group in range(len(arrays.norm_weights)):
        start, stop, alignment = arrays.starts[group], arrays.starts[group + 1], 0.0
        for j in range(start, stop):
            for i in range(len(out)):
                coef = extrapolate_linearly(previous[i, j], current[i, j], request.factors[index])
                alignment += coef * current[i, j]
                is_stopped = arrays.l1_weights[group] > 0.0 and not coef * current[i, j] > 0.0
                out[i, j] = (
                    0.0 if is_stopped else clip_to_interval(coef, get_interval(arrays.bounds, j))
                )
        for j in range(start, stop if alignment <= 0.0 else start):
            for i in range(len(out)):
                out[i, j] = 0.0
