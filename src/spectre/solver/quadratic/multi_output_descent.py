"""Many independent outputs on one Gram matrix, with no Python overhead for each.

If the supports are small, each output is solved separately. If they are large, a block of
coordinates is swept for all outputs at once, and a matrix product updates the gradient.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from spectre.linalg.gram import BLAS_SPEED
from spectre.linalg.vector_kernels import add_four_scaled, add_scaled, copy_vector
from spectre.matrix.dense_kernels import Matrix
from spectre.penalties.bounds import get_interval
from spectre.penalties.kernels import PenaltyArrays, scale_roundoff, solve_coordinate
from spectre.runtime.jit import kernel
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import FloatArray
from spectre.solver import acceleration, cost_model
from spectre.solver.certificate import TOL_MARGIN, compute_subproblem_gap
from spectre.solver.quadratic import hybrid
from spectre.solver.solution import PathProblem, split_alphas

# The coordinates in a block. Within one, a loop that is slower than BLAS updates the gradient.
_BLOCK_SIZE = 64
# The sweeps before the convergence rate is estimated. They also find most of the support.
_INITIAL_SWEEP_COUNT = 8
# The most sweeps between two float64 gradients; float32 could not track more.
_MAX_SWEEP_COUNT = 24
# Squared norms within this factor of 1 keep the smallest steps within the range of float32.
_FLOAT32_RANGE = 1e8


def solve_outputs(
    problem: PathProblem, gram: FloatArray, outputs: slice
) -> Iterator[tuple[int, FloatArray]]:
    """Yield alpha indices and coefficients (m, k, p) that cover the problem's alphas."""
    alphas = problem.alphas
    coef = np.empty((outputs.stop - outputs.start, len(alphas), len(gram)))
    # The cost of the first output decides whether the others are swept together.
    first = _OutputBatch(problem, gram, slice(outputs.start, outputs.start + 1))
    separate_cost = first.solve_separately(first.start_coef, alphas, coef[:1]) / len(alphas)
    others = _OutputBatch(problem, gram, slice(outputs.start + 1, outputs.stop))
    sweeper = Sweeper(gram, problem.unit_arrays, others.y_squared_norms)
    start_coef, solved_count = others.start_coef, 0
    if separate_cost > 2 * _INITIAL_SWEEP_COUNT * sweeper.estimate_cost():
        start_coef, solved_count = others.solve_together(sweeper, separate_cost, coef[1:])
    if solved_count < len(alphas):
        remaining_coef = np.empty(coef[1:, solved_count:].shape)
        others.solve_separately(start_coef, alphas[solved_count:], remaining_coef)
        coef[1:, solved_count:] = remaining_coef
    for part in split_alphas(problem, outputs):
        yield part.start, np.ascontiguousarray(coef[:, part].transpose(1, 0, 2))


class _OutputBatch:
    def __init__(self, problem: PathProblem, gram: FloatArray, outputs: slice) -> None:
        self._problem, self._gram, statistics = problem, gram, problem.model.statistics
        self._xy_products = statistics.xy_products[outputs]
        self.y_squared_norms = statistics.y_squared_norms[outputs]
        self._tol = 0.0 if problem.refine_to_roundoff else TOL_MARGIN * problem.tol
        start = problem.warm_start.select_outputs(outputs)
        self.start_coef = start.select_coef(np.arange(len(gram)))

    def _evaluate_coef(self, coef: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return `coef` (k, p) with its negative gradient and `rss`."""
        gradient = self._xy_products - coef @ self._gram if coef.any() else self._xy_products
        return coef, gradient, self.y_squared_norms - np.vecdot(coef, self._xy_products + gradient)

    def solve_separately(self, coef: FloatArray, alphas: FloatArray, out: FloatArray) -> float:
        """Solve each output from `coef` (k, p) into `out` (k, m, p), and return the cost."""
        state, position = hybrid.SolverState.create_zero(len(self._gram)), (0, -1)
        arguments = self._gram, self._problem.unit_arrays, self.y_squared_norms
        starts = self._evaluate_coef(coef)
        while position[0] < len(coef):
            raise_if_cancelled()
            position = _solve_each_output(
                state, *arguments, starts, alphas, self._tol, out, position
            )
        return state.total_cost

    def solve_together(
        self, sweeper: Sweeper, separate_cost: float, out: FloatArray
    ) -> tuple[FloatArray, int]:
        """Sweep all outputs into `out` (k, m, p), while that costs less than solving separately.

        Returns the last coefficients (k, p), and the number of alphas that are solved.
        """
        alphas, arrays = self._problem.alphas, self._problem.unit_arrays
        previous = current = self.start_coef
        sweep_cost = sweeper.estimate_cost()
        factors = acceleration.compute_path_factors(0.0, 0.0, alphas)
        for i, alpha in enumerate(alphas.tolist()):
            coef = np.empty(current.shape)
            acceleration.extrapolate_coef(previous, current, factors[i], arrays.bounds, coef)
            sweep_count, planned_count, last_log_error = 0, _INITIAL_SWEEP_COUNT // 2, np.inf
            fits = self._evaluate_coef(coef)
            while True:
                fits = self._evaluate_coef(sweeper.run_sweeps(*fits[:2], alpha, planned_count))
                coef, sweep_count = fits[0], sweep_count + planned_count
                log_error = _compute_log_error(fits, self.y_squared_norms, arrays, alpha, self._tol)
                if log_error <= 0.0:
                    break
                remaining: float = planned_count - 1
                if last_log_error < np.inf:
                    progress = last_log_error - log_error
                    remaining = cost_model.estimate_remaining_steps(
                        planned_count, progress, log_error
                    )
                    if i + 1 == len(alphas):  # The last alpha needs only one factorization.
                        support_size = np.count_nonzero(coef) / len(coef)
                        separate_cost = cost_model.estimate_warm_newton_cost(
                            support_size, coef.shape[1]
                        )
                    if not max(remaining, sweep_count / 2) * sweep_cost < separate_cost:
                        return coef, i
                planned_count, last_log_error = int(min(remaining + 1, _MAX_SWEEP_COUNT)), log_error
            out[:, i], previous, current = coef, current, coef
        return current, len(alphas)


class Sweeper:
    """Sweeps all outputs. Only the steps are multiplied by `gram`, so float32 costs no accuracy."""

    def __init__(
        self, gram: FloatArray, arrays: PenaltyArrays, y_squared_norms: FloatArray
    ) -> None:
        self._gram, self._arrays, self._y_squared_norms = gram, arrays, y_squared_norms

    @cached_property
    def _working_gram(self) -> Matrix:
        squares = np.concatenate([self._gram.diagonal(), self._y_squared_norms])
        log_range = np.abs(np.log(squares[squares > 0])).max(initial=0.0)
        return self._gram.astype(np.float32 if log_range < np.log(_FLOAT32_RANGE) else np.float64)

    def estimate_cost(self) -> float:
        """Return the cost per output of one sweep."""
        return self._gram.size / BLAS_SPEED

    def run_sweeps(
        self, coef: FloatArray, negative_gradient: FloatArray, alpha: float, count: int
    ) -> FloatArray:
        """Return `coef` (k, p) after `count` sweeps."""
        gram, coef, gradient = self._working_gram, coef.T.copy(), negative_gradient.T.copy()
        total_step = np.zeros(coef.shape, gram.dtype)
        buffer = np.empty((_BLOCK_SIZE, coef.shape[1]), gram.dtype)
        for _ in range(count):
            raise_if_cancelled()
            for start in range(0, len(gram), _BLOCK_SIZE):
                gram_rows = gram[start : start + _BLOCK_SIZE]
                changes = np.matmul(gram_rows, total_step, out=buffer[: len(gram_rows)])
                _sweep_block(coef, total_step, gram, gradient, changes, start, self._arrays, alpha)
        return coef.T.copy()


@kernel
def _compute_log_error(
    fits: tuple[FloatArray, FloatArray, FloatArray],
    y_squared_norms: FloatArray,
    arrays: PenaltyArrays,
    alpha: float,
    tol: float,
) -> float:
    """Return the logarithm of the factor by which the worst output's error must still shrink."""
    (coef, gradient, rss), max_error = fits, 1.0
    for i in range(len(coef)):
        output_arrays = scale_roundoff(arrays, y_squared_norms[i])
        gap, objective, error = compute_subproblem_gap(
            coef[i], gradient[i], rss[i], alpha, output_arrays
        )
        max_error = max(
            max_error, gap / (tol * objective) if gap < error * tol * objective else error
        )
    return float(np.log(max_error))


@kernel
def _solve_each_output(
    state: hybrid.SolverState,
    gram: FloatArray,
    arrays: PenaltyArrays,
    y_squared_norms: FloatArray,
    starts: tuple[FloatArray, FloatArray, FloatArray],
    alphas: FloatArray,
    tol: float,
    out: FloatArray,
    position: tuple[int, int],
) -> tuple[int, int]:
    """Run `hybrid.solve_alphas` for one output after another, and return the position reached.

    `position` is an output index and its count of solved alphas, or -1 if it has not started.
    """
    (i, solved_count), iterate, counters = position, state.iterate, state.counters[0]
    cost_limit = counters.total_cost + cost_model.KERNEL_COST_LIMIT
    while i < len(out) and counters.total_cost < cost_limit:
        if solved_count < 0:
            copy_vector(iterate.coef, starts[0][i])
            copy_vector(iterate.negative_gradient, starts[1][i])
            iterate.rss[0], solved_count = starts[2][i], 0
            hybrid.reset_state(state)
        output_arrays, is_float64 = scale_roundoff(arrays, y_squared_norms[i]), len(gram) > 0
        solved_count += hybrid.solve_alphas(
            state,
            gram,
            is_float64,
            output_arrays,
            alphas[solved_count:],
            tol,
            out[i, solved_count:],
        )
        if solved_count == len(alphas):
            i, solved_count = i + 1, -1
    return i, solved_count


@kernel
def _sweep_block(
    coef: FloatArray,
    total_step: Matrix,
    gram: Matrix,
    initial_gradient: FloatArray,
    changes: Matrix,
    start: int,
    arrays: PenaltyArrays,
    alpha: float,
) -> None:
    """Sweep the rows of `coef` (p, k) from `start` on, given `changes = gram[block] @ total_step`.

    `total_step` is the change of `coef` since `initial_gradient`. Each row of `changes` is
    overwritten by the step of its coordinate, which the later coordinates need.
    """
    for i in range(len(changes)):
        j = start + i
        row, row_step, change, entries = coef[j], total_step[j], changes[i], gram[j, start:]
        for a in range(0, i - 3, 4):
            scales = (entries[a], entries[a + 1], entries[a + 2], entries[a + 3])
            add_four_scaled(
                change, scales, changes[a], changes[a + 1], changes[a + 2], changes[a + 3]
            )
        for a in range(i - i % 4, i):
            add_scaled(change, entries[a], changes[a])
        l1, l2 = alpha * arrays.l1_weights[j], alpha * arrays.l2_weights[j]
        curvature, gradient, interval = (
            gram[j, j],
            initial_gradient[j],
            get_interval(arrays.bounds, j),
        )
        for output in range(len(row)):
            old_coef = row[output]
            linear_term = gradient[output] - change[output] + curvature * old_coef
            row[output] = solve_coordinate(linear_term, curvature, l1, l2, interval)
            change[output] = row[output] - old_coef
        for output in range(len(row)):
            row_step[output] += change[output]
