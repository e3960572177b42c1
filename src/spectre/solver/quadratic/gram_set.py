"""The interface of a working set, and its usual form: a Gram block."""

from abc import ABC, abstractmethod

import numpy as np

from spectre.linalg.gram import allocate_gram
from spectre.penalties.kernels import PenaltyArrays
from spectre.runtime.jit import kernel
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import BoolArray, FloatArray, IndexArray
from spectre.solver.cost_model import estimate_round_cost
from spectre.solver.iterate import Iterate
from spectre.solver.quadratic import hybrid
from spectre.solver.solution import PathProblem, WarmStart
from spectre.subproblem.base import QuadraticModel

# A Gram block's capacity grows by at least this factor, so that it is seldom copied.
_CAPACITY_GROWTH = 1.3
# Extending a Gram block is cheap if it costs less than this fraction of a round.
_CHEAP_COST_FRACTION = 0.6
# With fewer rows per feature than this, a Gram block is too ill-conditioned for float32.
_MIN_FLOAT32_ROW_RATIO = 4
# A set of this size is solved in less time than the Python overhead of a round.
_SMALL_SET_SIZE = 64
# A round on a stream costs two passes, so at least this many features may be added in each.
_MIN_STREAM_GROWTH = 1024


def compute_growth_limit(model: QuadraticModel, size: int) -> int:
    """Allow a set of `size` to double, or more while its Gram block costs less than a round."""
    limit, row_count = max(16, size), model.statistics.row_count
    if model.is_out_of_core:
        return max(2 * limit, _MIN_STREAM_GROWTH, min(row_count // 2, 2 * _MIN_STREAM_GROWTH))
    max_limit = max(row_count // 2, _SMALL_SET_SIZE)
    cheap_cost = _CHEAP_COST_FRACTION * estimate_round_cost(model)
    while limit < max_limit and model.estimate_gram_cost(limit) < cheap_cost:
        limit += limit // 4
    return limit


class WorkingSet(ABC):
    """The features that a subproblem is restricted to, with the data needed to solve it."""

    feature_indices: IndexArray
    arrays: PenaltyArrays
    """Those of all features."""
    is_float64 = True
    """False while the set's data has only the accuracy of float32."""
    screening_margin = 1.0
    """A factor of the distance from 1 at which a screening score adds or prunes a feature."""

    @property
    def has_cheap_gram(self) -> bool:
        """Whether the set has a Gram block that costs less than a round."""
        return False

    @abstractmethod
    def get_growth_limit(self) -> int:
        """Return how many features may be added in one round."""

    @abstractmethod
    def add_features(self, feature_indices: IndexArray) -> None: ...

    @abstractmethod
    def retain_features(self, is_retained: BoolArray) -> None:
        """Remove the other features, except those that the solver's state still needs."""

    def promote_to_float64(self) -> None:  # noqa: B027
        """Recompute the set's data so that `is_float64` holds."""

    @abstractmethod
    def solve_alphas(
        self, alphas: FloatArray, tol: float, current: WarmStart, previous: WarmStart
    ) -> FloatArray:
        """Return the coefficients (m, k, s) at `alphas`, continuing from the last two fits.

        A `tol` of 0 solves to round-off.
        """


class GramSet(WorkingSet):
    """A working set with its Gram block. With `gram_model`, it has all features from the start."""

    def __init__(
        self, problem: PathProblem, gram_model: QuadraticModel | None, outputs: slice
    ) -> None:
        self._model, self.arrays = gram_model or problem.model, problem.get_kernel_arrays(outputs)
        self.allows_float32 = problem.refine_to_roundoff and not self._model.is_out_of_core
        self.feature_indices = np.arange(gram_model.feature_count if gram_model else 0)
        self._gram = gram_model.compute_gram() if gram_model else np.empty((0, 0))
        self._state = hybrid.SolverState.create_zero(capacity=0)
        self._round_cost = estimate_round_cost(self._model)

    @property
    def has_cheap_gram(self) -> bool:
        return self._model.estimate_gram_cost(len(self.feature_indices)) < self._round_cost

    def get_growth_limit(self) -> int:
        return compute_growth_limit(self._model, len(self.feature_indices))

    def add_features(self, feature_indices: IndexArray) -> None:
        model, old_size = self._model, len(self.feature_indices)
        self.feature_indices = np.concatenate([self.feature_indices, feature_indices])
        if (size := len(self.feature_indices)) > len(self._gram):
            capacity = min(max(size, int(_CAPACITY_GROWTH * old_size)), model.feature_count)
            gram = allocate_gram(capacity)
            gram[:old_size, :old_size] = self._gram[:old_size, :old_size]
            self._gram = gram
        # float32 halves the cost, but needs good conditioning and one more round of refinement.
        uses_float32 = (
            self.allows_float32
            and self._state.was_solved_by_descent
            and model.statistics.row_count > _MIN_FLOAT32_ROW_RATIO * size
        )
        if uses_float32 and self.is_float64:
            cost = model.estimate_gram_cost(size) - model.estimate_gram_cost(old_size)
            uses_float32 = cost > _CHEAP_COST_FRACTION * self._round_cost
        dtype = np.float32 if uses_float32 else np.float64
        model.extend_gram(self._gram, self.feature_indices, old_size, dtype)
        self.is_float64 &= not uses_float32

    def retain_features(self, is_retained: BoolArray) -> None:
        factor = self._state.factor
        factor_order = factor.order[: factor.size[0]]
        is_retained[factor_order] = True
        factor_order[:] = np.cumsum(is_retained)[factor_order] - 1
        self.feature_indices = self.feature_indices[is_retained]
        _compact_gram(self._gram, np.flatnonzero(is_retained))

    def promote_to_float64(self) -> None:
        self._model.extend_gram(self._gram, self.feature_indices, 0, np.float64)
        self._state.factor.size[0], self.is_float64 = 0, True

    def solve_alphas(
        self, alphas: FloatArray, tol: float, current: WarmStart, previous: WarmStart
    ) -> FloatArray:
        indices = self.feature_indices
        iterate, previous_iterate = (
            Iterate(fit.select_coef(indices)[0], fit.negative_gradient[0][indices], fit.rss.copy())
            for fit in (current, previous)
        )
        solved_alpha = current.alpha if current.alpha > alphas[0] else 0.0
        self._state = self._state.restart_at(
            iterate, solved_alpha, previous_iterate, previous.alpha
        )
        arguments = self._state, self._gram, self.is_float64, self.arrays.select_features(indices)
        coef, solved_count = np.empty((len(alphas), len(indices))), 0
        while solved_count < len(alphas):
            raise_if_cancelled()
            count = hybrid.solve_alphas(*arguments, alphas[solved_count:], tol, coef[solved_count:])
            if count == hybrid.NEEDS_FLOAT64:
                self.promote_to_float64()
                return self.solve_alphas(alphas, tol, current, previous)
            solved_count += count
        return coef[:, None]


@kernel
def _compact_gram(gram: FloatArray, positions: IndexArray) -> None:
    """Move `gram[positions][:, positions]` to the leading block, for increasing `positions`."""
    for i in range(len(positions)):
        source, destination = gram[positions[i]], gram[i]
        for j in range(len(positions)):
            destination[j] = source[np.uint64(positions[j])]
