"""Extrapolation: along the path for warm starts, and across sweeps by Anderson's method."""

from typing import Any, NamedTuple

import numpy as np

from spectre.linalg.vector_kernels import add_scaled, copy_vector, dot
from spectre.penalties.bounds import clip_to_interval, get_interval
from spectre.penalties.kernels import PenaltyArrays, compute_penalty_change
from spectre.runtime.jit import allocating_kernel, inner_kernel, kernel, shared_kernel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.iterate import Iterate, update_gradient

# The sweeps that one Anderson step combines. More predict better, but delay the step.
ANDERSON_DEPTH = 5
# A lasso path is piecewise linear, so its last segment predicts only about this many steps ahead.
MAX_EXTRAPOLATION_FACTOR = 2.0


@shared_kernel
def compute_extrapolation_factor(
    previous_alpha: float, current_alpha: float, next_alpha: float, limit: float
) -> float:
    """Return `t` for the warm start `current + t * (current − previous)` at `next_alpha`.

    Returns 0 unless `previous_alpha > current_alpha > next_alpha` and `t < limit`.
    """
    if not previous_alpha > current_alpha > next_alpha:
        return 0.0
    factor = (current_alpha - next_alpha) / (previous_alpha - current_alpha)
    return factor if factor < limit else 0.0


def compute_path_factors(
    previous_alpha: float, current_alpha: float, alphas: FloatArray
) -> FloatArray:
    """Return the extrapolation factor for each of `alphas`, from the two alphas before it."""
    return _compute_factors(np.concatenate([(previous_alpha, current_alpha), alphas]))


@kernel
def _compute_factors(path: FloatArray) -> FloatArray:
    factors, limit = np.empty(len(path) - 2), MAX_EXTRAPOLATION_FACTOR
    for i in range(len(factors)):
        factors[i] = compute_extrapolation_factor(path[i], path[i + 1], path[i + 2], limit)
    return factors


@shared_kernel
def extrapolate_linearly(previous: Any, current: Any, factor: float) -> Any:
    return current + factor * (current - previous)


@inner_kernel
def project_coef(current: float, candidate: float, bounds: FloatArray, j: int) -> float:
    """Project `candidate` onto the orthant of `current` and the bounds of feature j."""
    has_same_sign = current != 0.0 and (current > 0.0) == (candidate > 0.0)
    return clip_to_interval(candidate, get_interval(bounds, j)) if has_same_sign else 0.0


@kernel
def extrapolate_coef(
    previous: FloatArray, current: FloatArray, factor: float, bounds: FloatArray, out: FloatArray
) -> None:
    """Write the warm start (k, s) to `out`. A coefficient stops at zero and at its bounds."""
    for i in range(len(out)):
        for j in range(out.shape[1]):
            candidate = extrapolate_linearly(previous[i, j], current[i, j], factor)
            out[i, j] = project_coef(current[i, j], candidate, bounds, j)


@allocating_kernel
def extrapolate_iterate(
    previous: Iterate, current: Iterate, factor: float, bounds: FloatArray, gram: FloatArray
) -> int:
    """Copy `current` to `previous`, and advance it to the warm start in place. Return the cost."""
    correction = np.empty(len(current.coef))
    for j in range(len(correction)):
        coef, gradient = current.coef[j], current.negative_gradient[j]
        new_coef = extrapolate_linearly(previous.coef[j], coef, factor)
        new_gradient = extrapolate_linearly(previous.negative_gradient[j], gradient, factor)
        previous.coef[j], previous.negative_gradient[j] = coef, gradient
        current.rss[0] -= (new_coef - coef) * (gradient + new_gradient)
        current.negative_gradient[j] = new_gradient
        current.coef[j] = project_coef(coef, new_coef, bounds, j)
        correction[j] = current.coef[j] - new_coef
    return update_gradient(current, gram, correction)


class AndersonHistory(NamedTuple):
    """The iterates of one cycle of sweeps. A state is a negative gradient or a residual."""

    coefs: FloatArray
    states: FloatArray
    order: IndexArray
    """The order in which this cycle visits the features."""


@allocating_kernel
def create_history(coef_size: int, state_size: int, feature_count: int) -> AndersonHistory:
    length = ANDERSON_DEPTH + 1
    coefs, states = np.empty((length, coef_size)), np.empty((length, state_size))
    return AndersonHistory(coefs, states, np.empty(feature_count, np.int64))


@allocating_kernel
def begin_sweep(
    history: AndersonHistory,
    depth: int,
    seed: int,
    coef: FloatArray,
    state: FloatArray,
    arrays: PenaltyArrays,
    alpha: float,
) -> tuple[int, float]:
    """Prepare the sweep that follows `depth` sweeps of a cycle; `state` is the negative gradient.

    A full cycle ends with the Anderson step, if that lowers the objective. A sweep must follow it,
    because only a sweep gives exact zeros. Returns the new depth, and the decrease of `rss`.
    """
    rss_decrease = 0.0
    if depth == ANDERSON_DEPTH:
        step, change = compute_anderson_step(history)
        decrease = 2.0 * dot(step, state) + dot(step, change)
        if compute_penalty_change(coef, step, arrays, alpha) < 0.5 * decrease:
            add_scaled(coef, 1.0, step)
            add_scaled(state, 1.0, change)
            rss_decrease = decrease
        depth = 0
    if depth == 0:
        shuffle_order(history.order, seed)
        copy_vector(history.coefs[0], coef)
    return depth, rss_decrease


@allocating_kernel
def compute_anderson_step(history: AndersonHistory) -> tuple[FloatArray, FloatArray]:
    """Return the changes of the coefficients and of the state after a full cycle."""
    weights = _compute_anderson_weights(history.coefs)
    return _combine_steps(history.coefs, weights), _combine_steps(history.states, weights)


@inner_kernel
def record_sweep(history: AndersonHistory, depth: int, coef: FloatArray, state: FloatArray) -> int:
    """Store the result of the sweep that began at `depth`, and return the new depth."""
    copy_vector(history.coefs[depth + 1], coef)
    copy_vector(history.states[depth + 1], state)
    return depth + 1


@inner_kernel
def shuffle_order(order: IndexArray, seed: int) -> None:
    """Fill `order` with a permutation that depends only on `seed`."""
    state = np.uint64(seed)
    for i in range(len(order)):
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        j = np.int64(((state >> np.uint64(32)) * np.uint64(i + 1)) >> np.uint64(32))
        order[i] = order[j]
        order[j] = i


@allocating_kernel
def _compute_anderson_weights(iterates: FloatArray) -> FloatArray:
    """Return the weights with sum 1 that minimize `|weights @ diff(iterates)|`; NaN if singular."""
    depth = len(iterates) - 1
    steps, system = np.empty((depth, iterates.shape[1])), np.empty((depth, depth + 1))
    for i in range(depth):
        copy_vector(steps[i], iterates[i + 1])
        add_scaled(steps[i], -1.0, iterates[i])
        for j in range(i + 1):
            system[i, j] = system[j, i] = dot(steps[i], steps[j])
        system[i, i] *= 1.0 + 1e-10  # Converging steps are nearly dependent.
        system[i, depth] = 1.0
    for i in range(depth):
        for j in range(depth):
            if j != i:
                add_scaled(system[j], -system[j, i] / system[i, i], system[i])
    weights, total = np.empty(depth), 0.0
    for i in range(depth):
        weights[i] = system[i, depth] / system[i, i]
        total += weights[i]
    for i in range(depth):
        weights[i] /= total
    return weights


@allocating_kernel
def _combine_steps(iterates: FloatArray, weights: FloatArray) -> FloatArray:
    """Return `weights @ iterates[1:] − iterates[-1]`."""
    last = iterates[len(weights)]
    step = np.empty(len(last))
    for j in range(len(last)):
        step[j] = 0.0
    for i in range(len(weights) - 1):
        for j in range(len(last)):
            step[j] += weights[i] * (iterates[i + 1, j] - last[j])
    return step
