"""A working set of sparse features: descent on the residual, or a Gram block if that is slow."""

from typing import NamedTuple

import numpy as np

from spectre.matrix.sparse import SparseMatrix
from spectre.penalties.kernels import PenaltyArrays
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import BoolArray, FloatArray, IndexArray
from spectre.solver import acceleration, cost_model
from spectre.solver.quadratic import residual_descent
from spectre.solver.quadratic.duplicates import Duplicates
from spectre.solver.quadratic.gram_set import GramSet, WorkingSet
from spectre.solver.solution import PathProblem, WarmStart

# Sparse features are so cheap to sweep that this many can be added to a set of any size.
_MIN_GROWTH = 1024
# The most features that get a Gram block: with its factor, 430 MB.
_MAX_GRAM_SIZE = 6000
# Descent has stalled if this many sweeps, plus as many as came before, do not halve its gap.
_STALL_SWEEP_COUNT = 20_000
# The sweeps that refining to round-off may add to a certified fit that is too large to factor.
_MAX_REFINEMENT_SWEEPS = 100
# Duplicate features are merged once an alpha has taken more sweeps than this.
_FAST_SWEEP_COUNT = 20


class _Path(NamedTuple):
    alphas: FloatArray
    factors: FloatArray
    """The extrapolation factor of each alpha."""
    tol: float
    starts: list[FloatArray]
    """The coefficients (1, s) of the two fits before them."""


class SparseSet(WorkingSet):
    def __init__(self, problem: PathProblem, matrix: SparseMatrix, outputs: slice) -> None:
        self._problem, self._matrix, self._outputs = problem, matrix, outputs
        self.feature_indices = np.empty(0, np.int64)
        self.arrays = problem.get_kernel_arrays(outputs)
        self._gram_set: GramSet | None = None
        self._expected_sweeps, self._is_slow = 0.0, False

    def get_growth_limit(self) -> int:
        return max(min(_MIN_GROWTH, self._matrix.shape[0]), len(self.feature_indices))

    def add_features(self, feature_indices: IndexArray) -> None:
        self.feature_indices = indices = np.concatenate([self.feature_indices, feature_indices])
        descent_cost = self._expected_sweeps * self._matrix.estimate_sweep_cost(indices)
        gram_cost = cost_model.estimate_gram_reuse_cost(len(indices))
        if len(indices) > _MAX_GRAM_SIZE or gram_cost > descent_cost:
            self._gram_set = None
        if self._gram_set:
            self._gram_set.add_features(feature_indices)

    def retain_features(self, is_retained: BoolArray) -> None:
        if self._gram_set:
            self._gram_set.retain_features(is_retained)
            self.feature_indices = self._gram_set.feature_indices
        else:
            self.feature_indices = self.feature_indices[is_retained]

    def solve_alphas(
        self, alphas: FloatArray, tol: float, current: WarmStart, previous: WarmStart
    ) -> FloatArray:
        if not self._gram_set:
            indices = self.feature_indices
            factors = acceleration.compute_path_factors(previous.alpha, current.alpha, alphas)
            starts = [fit.select_coef(indices) for fit in (previous, current)]
            path, arrays = _Path(alphas, factors, tol, starts), self.arrays.select_features(indices)
            coef, max_sweeps = None, self._count_gram_sweeps(indices)
            if not self._is_slow:
                coef = self._descend(path, indices, arrays, min(max_sweeps, _FAST_SWEEP_COUNT))
                self._is_slow = coef is None and max_sweeps > 2 * _FAST_SWEEP_COUNT
            if self._is_slow:
                coef = self._descend_merged(path, arrays)
            if coef is not None:
                return coef
            self._expected_sweeps = 4 * max_sweeps
            self._gram_set = GramSet(self._problem, None, self._outputs)
            self._gram_set.allows_float32 = False
            self._gram_set.add_features(indices)
        return self._gram_set.solve_alphas(alphas, tol, current, previous)

    def _count_gram_sweeps(self, indices: IndexArray) -> float:
        """Return the sweeps over `indices` that cost as much as a Gram block of the whole set."""
        if (size := len(self.feature_indices)) > _MAX_GRAM_SIZE:
            return np.inf
        gram_cost = cost_model.estimate_gram_solve_cost(self._problem.model, size)
        return gram_cost / self._matrix.estimate_sweep_cost(indices)

    def _descend_merged(self, path: _Path, arrays: PenaltyArrays) -> FloatArray | None:
        duplicates = Duplicates.from_features(self._matrix, self.feature_indices, arrays)
        indices = self.feature_indices[duplicates.representatives]
        path = path._replace(starts=list(map(duplicates.merge_coef, path.starts)))
        arrays = duplicates.merge_arrays(arrays)
        coef = self._descend(path, indices, arrays, self._count_gram_sweeps(indices))
        return None if coef is None else duplicates.divide_coef(coef)

    def _descend(
        self, path: _Path, indices: IndexArray, arrays: PenaltyArrays, max_sweeps: float
    ) -> FloatArray | None:
        """Return the coefficients of `indices`, or None once one alpha has taken `max_sweeps`."""
        matrix, tol, outputs = self._matrix, path.tol, np.array([self._outputs.start])
        sweeps_per_call = min(
            cost_model.KERNEL_COST_LIMIT / matrix.estimate_sweep_cost(indices), 2000
        )
        columns = matrix.columns, indices
        if self._is_slow:  # Many sweeps amortize a contiguous copy.
            columns = matrix.copy_columns(indices), np.arange(len(indices))
        subproblem = *columns, matrix.squared_norms[indices], arrays
        coefs = np.empty((len(path.alphas) + 2, 1, len(indices)))
        coefs[:2] = path.starts
        for i, alpha in enumerate(path.alphas.tolist()):
            coef = coefs[i + 2]
            acceleration.extrapolate_coef(
                coefs[i], coefs[i + 1], path.factors[i], arrays.bounds, coef
            )
            residual = self._problem.model.compute_residuals(indices, coef, outputs)[0]
            sweep_count, min_gap, last_halving, sweep_limit = 0, np.inf, 0, np.inf
            while sweep_count < min(sweep_limit, 2 * last_halving + _STALL_SWEEP_COUNT):
                raise_if_cancelled()
                max_count = int(6 + min(sweeps_per_call, max_sweeps - sweep_count))
                count, gap, violation = residual_descent.run_sweeps(
                    *subproblem, alpha, tol, coef[0], residual, max_count
                )
                if gap < tol or violation <= 1.0:
                    break
                if (sweep_count := sweep_count + count) >= max_sweeps:
                    return None
                if gap < min_gap / 2:
                    min_gap, last_halving = gap, sweep_count
                if tol == 0.0 and max_sweeps == np.inf and gap < self._problem.tol / 2:
                    sweep_limit = min(sweep_limit, sweep_count + _MAX_REFINEMENT_SWEEPS)
        return coefs[2:]
