"""Least squares within bounds: `alpha = 0`, the null model, and the refits of `relax`."""

import numpy as np

from spectre.linalg.min_norm import GramEigendecomposition
from spectre.penalties.bounds import clip_to_bounds, is_feasible, is_interior, select_bounds
from spectre.penalties.elastic_net import ElasticNetPenalty
from spectre.runtime import progress
from spectre.runtime.types import FloatArray
from spectre.solver.certificate import compute_certificate, is_certified
from spectre.solver.dispatch import select_gram_model
from spectre.solver.driver import solve_problem
from spectre.solver.quadratic.least_squares import solve_least_squares
from spectre.solver.solution import PathProblem, SolutionBlock, WarmStart, gather_coef
from spectre.subproblem.base import QuadraticModel

# The inverse singular values of features that the rows, or a Gram matrix, only just resolve as
# independent.
_ROW_RESOLUTION, _GRAM_RESOLUTION = 1e13, 1e8
# Ridge weights, as fractions of the smallest variance, that lead to the minimum-norm solution.
_VANISHING_RIDGE = np.array([1e-3, 1e-6, 1e-9])


def bound_inverse_min_singular_value(
    model: QuadraticModel, decomposition: GramEigendecomposition | None
) -> float:
    """Return the value for the certificate, which must hold for whichever features are interior.

    Bounds select a subset of dependent features, which may be as ill-conditioned as is resolvable.
    """
    if decomposition is None or decomposition.is_singular:
        return _ROW_RESOLUTION if model.matrix else _GRAM_RESOLUTION
    return float(decomposition.eigenvalues.min() ** -0.5)


def solve_unpenalized(
    model: QuadraticModel, bounds: FloatArray, tol: float = 1e-9
) -> SolutionBlock:
    """Return the minimum-norm least-squares fits of all outputs within `bounds`."""
    statistics, feature_count = model.statistics, model.feature_count
    zeros, ones, outputs = np.zeros(feature_count), np.ones(feature_count), model.output_indices
    no_penalty = ElasticNetPenalty(zeros, zeros, bounds)
    indices = np.flatnonzero(no_penalty.is_allowed & (statistics.x_squared_norms > 0))
    coef, gap, objective, decomposition = solve_least_squares(model, indices, outputs, tol)
    if is_feasible(coef, select_bounds(bounds, indices)):
        certified = is_certified(gap, objective, statistics.y_squared_norms, tol)
        return SolutionBlock(0, 0, indices, coef[None], gap[None], objective[None], certified[None])

    # A vanishing ridge finds the active bounds. Least squares on the rest then removes its bias.
    ridge, start = ElasticNetPenalty(zeros, ones, bounds), WarmStart.create_zero(statistics)
    alphas = statistics.x_squared_norms[indices].min() * _VANISHING_RIDGE
    blocks = _solve_silently(PathProblem(model, ridge, alphas, 1e-9, False, start))
    coef = gather_coef(blocks, len(alphas) - 1, statistics)
    for i, output_coef in enumerate(coef):
        interior_indices = indices[is_interior(output_coef, bounds)[indices]]
        output_coef[interior_indices] = 0.0
        result = solve_least_squares(
            model, interior_indices, outputs[i : i + 1], tol, coef[i, None]
        )
        output_coef[interior_indices] = result.coef

    inverse = bound_inverse_min_singular_value(model, decomposition)
    problem = PathProblem(model, no_penalty, np.ones(1), tol, True, start, inverse)
    coef = clip_to_bounds(coef, bounds)[None]
    certificate = compute_certificate(problem, model, 0, 0, np.arange(feature_count), coef)
    if not (is_solved := certificate.get_solved_mask(True)[0]).all():
        for block in _solve_silently(problem):
            unsolved = np.flatnonzero(~is_solved[block.index_slices[1]])
            arrays = block.expand_coef(feature_count), *block[4:7]
            for destination, source in zip(certificate.block[3:7], arrays, strict=True):
                destination[:, block.first_output_index + unsolved] = source[:, unsolved]
    return certificate.block.slice_alphas(0, 1)


def _solve_silently(problem: PathProblem) -> list[SolutionBlock]:
    with progress.suspend_progress():
        gram_model = select_gram_model(problem.model, problem.penalty, len(problem.alphas))
        return solve_problem(problem, gram_model)
