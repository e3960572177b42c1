"""The fallback for a fit that round-off in its Gram matrix left uncertified.

It solves on a QR factor of the standardized features, and tracks the dual point separately from the
coefficients, so that the gradient stays accurate where large coefficients cancel. It is slow.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from spectre.penalties.bounds import clip_to_bounds, expand_bounds, select_bounds
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.certificate import Certificate, compute_certificate, has_diverged, is_certified
from spectre.solver.quadratic.qr_active_set import QRActiveSetSolver
from spectre.solver.solution import PathProblem, SolutionBlock, flatten_block

# The most coefficients in a Newton system. Its QR factorization then takes about 0.3 s.
_MAX_SYSTEM_SIZE = 1500
# The sum of the cubed system sizes after which a fit is abandoned: several seconds.
_MAX_COST = 2e10
# Added to the unit diagonal of the Hessian in successive rounds, times the relative residual norm.
# Less damping resolves more nearly dependent features, but amplifies round-off along dependent
# ones. A round with None uses `_STRONG_DAMPING`, which removes the round-off of a long step.
_DAMPING_SCHEDULE = (1e-19, None, 1e-22, None, *(1e-25, None) * 4)
_STRONG_DAMPING = 1e3 * EPS


def refine_uncertified(
    problem: PathProblem, blocks: Iterator[SolutionBlock]
) -> Iterator[SolutionBlock]:
    """Yield `blocks` of one output, or of coupled outputs, with uncertified fits solved again."""
    previous = None
    for block in blocks:
        if block.certified.all():
            yield (previous := block)
            continue
        for i in range(len(block.coef)):
            fit = block.slice_alphas(i, i + 1)
            if not fit.certified.all():
                fit = _refine_fit(problem, fit, previous).slice_alphas(0, 1)
            yield (previous := fit)


def _refine_fit(
    problem: PathProblem, fit: SolutionBlock, previous: SolutionBlock | None
) -> SolutionBlock:
    """Return a certified fit, or else the one of least objective."""
    feature_count, rank_fit = problem.model.feature_count, partial(_rank_fit, problem)
    arrays = problem.get_kernel_arrays(fit.index_slices[1])
    certify = partial(
        compute_certificate, problem, problem.model, *fit[:2], np.arange(feature_count)
    )
    zero_start = certify(np.zeros((*fit.gap.shape, feature_count)))
    coefs = (block.expand_coef(feature_count)[-1:] for block in (fit, previous) if block)
    starts = [certify(coef) for coef in coefs if not has_diverged(coef, arrays)]
    start = min([zero_start, *starts], key=lambda certificate: rank_fit(certificate.block))
    fit = _refine_from(problem, start)
    if start is zero_start or not rank_fit(fit)[0]:
        return fit
    # Large coefficients that cancel cost nothing in the objective, so no step removes them.
    return min(fit, _refine_from(problem, zero_start), key=rank_fit)


def _rank_fit(problem: PathProblem, fit: SolutionBlock) -> tuple[bool, float]:
    """Return whether `fit` is inaccurate, and an upper bound on its objective."""
    model, statistics = problem.model, problem.model.statistics
    fits = fit.feature_indices, *flatten_block(fit.first_output_index, fit.coef)
    roundoff = (statistics.bound_prediction_roundoff(*fits) ** 2).sum()
    objective = fit.objective.sum() + model.bound_loss_roundoff(*fits).sum()
    y_squared_norm = statistics.y_squared_norms[fit.index_slices[1]].sum()
    is_negligible = is_certified(roundoff, objective, y_squared_norm, problem.tol)
    return not (fit.certified.all() and is_negligible), float(objective + roundoff)


def _refine_from(problem: PathProblem, certificate: Certificate) -> SolutionBlock:
    """Return the best fit that rounds of refinement reach from one fit on all features."""
    model, matrix, best, cost = problem.model, problem.model.matrix, certificate.block, 0.0
    alpha, outputs = problem.alphas[best.first_alpha_index], best.index_slices[1]
    coef, arrays, dual_point = best.coef[0], problem.get_kernel_arrays(outputs), None
    y_squared_norm = model.statistics.y_squared_norms[outputs].sum()
    if matrix:
        dual_point = model.compute_residuals(
            best.feature_indices, coef, model.output_indices[outputs]
        )
    for damping in _DAMPING_SCHEDULE:
        # The gradient at a dual point is accurate in proportion to the norm of that point.
        accuracy = 1.0
        if matrix and y_squared_norm:
            accuracy = max(np.sqrt(certificate.rss.sum() / y_squared_norm), 1e-9)
        gradient, roundoff = (
            certificate.negative_gradient[0],
            accuracy * arrays.gradient_roundoff / 4,
        )
        indices = _select_features(problem, coef, gradient, alpha, roundoff)
        is_affordable = 0 < len(coef) * len(indices) <= _MAX_SYSTEM_SIZE and cost <= _MAX_COST
        if certificate.block.certified.all() or not is_affordable:
            break
        norms = arrays.column_norms[indices]
        bounds = expand_bounds(select_bounds(arrays.bounds, indices), len(indices))
        l1_weights, norm_scales, labels = problem.penalty.select_features(indices).split_l1_term()
        solver = QRActiveSetSolver(
            alpha * l1_weights / norms,
            alpha * norm_scales / norms,
            labels,
            alpha * arrays.l2_weights[indices] / norms**2,
            bounds * norms[:, None],
            model.compute_gram_root(indices),
            damping * accuracy if matrix and damping else _STRONG_DAMPING,
            roundoff,
            coef[:, indices] * norms,
            gradient[:, indices] / norms,
        )
        cost += solver.minimize_objective(_MAX_COST - cost)
        if not solver.total_step.any():
            break
        coef, solution = coef.copy(), clip_to_bounds(solver.coef / norms, bounds)
        for side in (0, 1):  # Scaling back must not move a coefficient off its bound.
            solution = np.where(solver.coef == solver.bounds[:, side], bounds[:, side], solution)
        coef[:, indices] = solution
        if matrix and dual_point is not None:
            dual_point = dual_point - matrix.multiply_coef(indices, solver.total_step / norms)
        certificate = compute_certificate(problem, model, *best[:3], coef[None], dual_point)
        best = min(certificate.block, best, key=partial(_rank_fit, problem))
    return best


def _select_features(
    problem: PathProblem, coef: FloatArray, gradient: FloatArray, alpha: float, roundoff: float
) -> IndexArray:
    """Return the support and the features that most violate the KKT conditions."""
    penalty, norms = problem.penalty, problem.unit_arrays.column_norms
    excess = np.abs(penalty.compute_dual_norms(gradient)[0]) - alpha * penalty.l1_weights
    violations = np.divide(excess, norms, out=np.zeros(len(norms)), where=norms > 0)
    is_selected = (coef.any(axis=0) | (penalty.l1_weights == 0)) & penalty.is_allowed & (norms > 0)
    candidates = np.flatnonzero((violations > roundoff) & penalty.is_allowed & ~is_selected)
    count = max(64, np.count_nonzero(is_selected))
    is_selected[candidates[np.argsort(-violations[candidates])[:count]]] = True
    return np.flatnonzero(penalty.expand_to_groups(is_selected[None])[0] & (norms > 0))
