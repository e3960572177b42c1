"""Ridge regression: one eigendecomposition for many fits, or conjugate gradients for one."""

from collections.abc import Iterator

import numpy as np

from spectre.penalties.base import Penalty
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import EPS, FloatArray
from spectre.solver import cost_model
from spectre.solver.solution import PathProblem, split_alphas
from spectre.subproblem.base import QuadraticModel

_MAX_CG_STEPS = 100_000


def compute_feature_scales(penalty: Penalty) -> FloatArray:
    """Return the factors of the features that make a ridge `penalty` uniform."""
    return np.asarray(penalty.l2_weights**-0.5 * penalty.is_allowed)


class SpectralSolver:
    """With `A = Z / √l2_weights`, decomposes `AᵀA` given a Gram model, and otherwise `AAᵀ`."""

    def __init__(self, problem: PathProblem, gram_model: QuadraticModel | None) -> None:
        model, self._problem = problem.model, problem
        self._scales = scales = compute_feature_scales(problem.penalty)
        self._matrix = None if gram_model else model.matrix
        if self._matrix is None:
            gram = (gram_model or model).compute_gram() * scales * scales[:, None]
            right_sides = model.statistics.xy_products * scales
        else:
            gram = model.compute_row_gram(scales)
            right_sides = model.get_target()
        # Constant features, or rows of weight 0, do not affect the solution.
        indices = np.flatnonzero(gram.diagonal())
        eigenvalues, eigenvectors = model.compute_eigenpairs(gram.take(indices, 0).take(indices, 1))
        self._eigenvalues = np.maximum(eigenvalues, 0.0)
        self._eigenvectors = np.zeros((len(gram), len(indices)))
        self._eigenvectors[indices] = eigenvectors
        self._projections = right_sides @ self._eigenvectors

    def solve_outputs(self, outputs: slice) -> Iterator[tuple[int, FloatArray]]:
        """Yield alpha indices and coefficients (m, k, p) that cover the problem's alphas."""
        for part in split_alphas(self._problem, outputs):
            alphas = self._problem.alphas[part, None, None]
            shrunk = self._projections[outputs] / (self._eigenvalues + alphas)
            alpha_count, output_count, rank = shrunk.shape
            coef = shrunk.reshape(alpha_count * output_count, rank) @ self._eigenvectors.T
            if self._matrix is None:
                coef *= self._scales
            else:
                coef = self._matrix.multiply_transpose(coef)
                coef *= self._scales**2
            coef += 0.0  # An excluded feature gets 0.0, not -0.0.
            yield part.start, coef.reshape(alpha_count, output_count, -1)


def solve_conjugate_gradients(
    problem: PathProblem, outputs: slice
) -> Iterator[tuple[int, FloatArray]]:
    """Yield the single fit to round-off, or nothing once a direct solve would cost less."""
    model, penalty, statistics = problem.model, problem.penalty, problem.model.statistics
    matrix, squared_norms = model.matrix, statistics.x_squared_norms
    assert matrix is not None
    max_steps = min(cost_model.estimate_break_even_cg_steps(model), _MAX_CG_STEPS)
    ridge_weights = problem.alphas.item() * penalty.l2_weights
    is_active, is_tall = (
        penalty.is_allowed & (squared_norms > 0),
        matrix.shape[0] >= matrix.shape[1],
    )
    # On wide data most eigenvalues equal the ridge weight, and the variances would spread them.
    preconditioner = is_active / (ridge_weights + squared_norms * is_tall)
    inverse_norms = is_active / np.sqrt(np.where(is_active, squared_norms, 1.0))
    tolerance = 16 * EPS * statistics.y_squared_norms.item() ** 0.5
    all_features, gradient = np.arange(model.feature_count), statistics.xy_products[0].copy()
    coef, direction = np.zeros(len(gradient)), np.zeros(len(gradient))
    squared_gradient, initial_error, step_count = 1.0, abs(gradient * inverse_norms).max(), 0
    while (error := abs(gradient * inverse_norms).max()) > tolerance:
        raise_if_cancelled()
        progress, log_error = np.log(initial_error / error), np.log(error / tolerance)
        remaining = cost_model.estimate_remaining_steps(step_count, progress, log_error)
        if step_count > max_steps / 4 and step_count + remaining > max_steps:
            return
        squared_gradient, last_squared = gradient @ (preconditioner * gradient), squared_gradient
        direction = preconditioner * gradient + squared_gradient / last_squared * direction
        change = matrix.multiply_transpose(matrix.multiply_coef(all_features, direction[None]))[0]
        change += ridge_weights * direction
        length, step_count = squared_gradient / (direction @ change), step_count + 1
        coef += length * direction
        gradient -= length * change
    yield 0, coef[None, None]
